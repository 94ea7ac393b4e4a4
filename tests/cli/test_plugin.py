"""`tritonbatch plugin`, and what `check` and `new` do about the batch strategy."""

import shlex
from pathlib import Path

import pytest
from harness import model_files, write_model

from tritonbatch import _strategy
from tritonbatch._cli.tools.strategy import library

NAME = "batchstrategy.so"
LEVELS = "priority_levels: 3 default_priority_level: 2"


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


@pytest.fixture
def model(command):
    def write(name, source="import tritonbatch as tb", batching=LEVELS, extra=""):
        tensors = ("x FP32 [1]", "y FP32 [1]")
        config, _ = model_files(*tensors, "", batching=batching, extra=extra, arrays="torch")
        return write_model(Path("models", name), config, source)

    return write


def copies():
    return sorted(str(each) for each in Path().rglob(f"*{NAME}*"))


def test_a_repository_s_tritonbatch_models_get_it(command, model):
    ours, plain = model("ours"), model("plain", "import numpy")
    model("sequences", batching=None, extra="sequence_batching { }")
    status, text = command("plugin", "models")
    assert (status, copies(), text.count("skipped")) == (0, [f"{ours}/{NAME}"], 2)
    assert (ours / NAME).read_bytes() == library().read_bytes()
    assert (ours / NAME).stat().st_mode & 0o777 == 0o644
    assert command("plugin", plain) == (0, f"wrote {plain}/{NAME}\n")


def test_a_broken_config_does_not_stop_the_other_models(command, model):
    model("broken", extra="{")
    sound = model("sound")
    status, text = command("plugin", "models")
    assert (status, copies()) == (1, [f"{sound}/{NAME}"])
    assert "broken/config.pbtxt:" in text


@pytest.mark.parametrize("place", [NAME, f"1/{NAME}", "named.so"])
def test_an_old_copy_is_replaced_and_not_overwritten(command, model, place):
    named = parameter("TRITON_BATCH_STRATEGY_PATH", f"models/m/{place}")
    copy = model("m", extra=named if place == "named.so" else "") / place
    old = library().read_bytes() + b"an older build"
    copy.write_bytes(old)
    with copy.open("rb") as held_by_a_server:
        assert f"refreshed {copy}" in command("plugin", "models")[1]
        assert held_by_a_server.read() == old
    assert copy.read_bytes() == library().read_bytes()
    before = copy.stat().st_ino
    assert f"{copy} is up to date" in command("plugin", "models/m")[1]
    assert copy.stat().st_ino == before


@pytest.mark.parametrize(
    "place", [f"models/m/{NAME}", f"models/m/1/{NAME}", f"backends/python/{NAME}", "named.so"]
)
def test_someone_else_s_strategy_is_neither_replaced_nor_hidden(command, model, place):
    model("m", extra=parameter("TRITON_BATCH_STRATEGY_PATH", place) if place == "named.so" else "")
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    Path(place).write_text("theirs")
    before = copies()
    for directory, expected in (("models/m", 1), ("models", 0)):
        status, text = command("plugin", directory, "--backend-directory", "backends")
        assert (status, f"{place} is not tritonbatch's" in text) == (expected, True)
    assert (copies(), Path(place).read_text()) == (before, "theirs")


def test_new_leaves_a_strategy_that_is_there(command):
    theirs = Path("models/m", NAME)
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    assert command("new", "models/m", "--template", "priority")[0] == 0
    assert theirs.read_text() == "theirs"
    assert f"{theirs} is not tritonbatch's" in command("check", "models/m", "--config-only")[1]


def test_mistakes_are_named(command):
    assert command("plugin", "nowhere") == (1, "tritonbatch plugin: nowhere is not a folder\n")
    assert "there is no config.pbtxt" in command("plugin", ".")[1]
    command("new", "models/e", "--template", "ensemble")
    status, text = command("plugin", "models/e")
    assert (status, "Name its steps" in text) == (1, True)


@pytest.mark.parametrize(
    ("settings", "line", "loss"),
    [
        ({}, 5, "cannot see a request's priority"),
        ({"extra": parameter("max_list_elements", 64)}, 7, "max_list_elements has no effect"),
    ],
)
def test_check_gives_the_command_that_ends_its_warning(command, model, settings, line, loss):
    folder = model("my model", **settings)
    status, text = command("check", folder, "--config-only")
    warning = text.splitlines()[0]
    assert (status, loss in warning) == (0, True)
    assert warning.startswith(f"warning: {folder}/config.pbtxt:{line}: ")
    command(*shlex.split(warning.partition("Run: tritonbatch ")[2]))
    assert "errors: 0, warnings: 0" in command("check", folder, "--config-only")[1]


@pytest.mark.parametrize(
    ("batching", "key", "value", "verdict", "fix"),
    [
        (LEVELS, "max_list_elements", "4k", "error", 'string_value: "4096"'),
        (LEVELS, "max_list_element", "64", "warning", 'key: "max_list_elements"'),
        ("", "max_list_elements", "64", "warning", "Add to dynamic_batching: priority_levels: 1"),
    ],
)
def test_check_finds_a_budget_that_cannot_work(command, model, batching, key, value, verdict, fix):
    folder = model("m", batching=batching, extra=parameter(key, value))
    command("plugin", folder)
    status, text = command("check", folder, "--config-only")
    finding, _ = text.splitlines()
    assert finding.startswith(f"{verdict}: {folder}/config.pbtxt:7: ")
    assert (status, fix in finding) == (int(verdict == "error"), True)


def test_the_budget_is_read_as_a_number():
    assert _strategy.max_list_elements({"max_list_elements": " 0100 "}) == 100
    assert _strategy.max_list_elements({"max_elements": "100"}) is None
