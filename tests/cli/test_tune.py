"""`tritonbatch tune`: its edits, and the command on a real server."""

import pytest
from harness import ROOT, model_files, write_model

from tritonbatch._cli.tools.setting import Setting, choices, rewritten
from tritonbatch._spec.pbtxt import read_config

NEW = Setting(24, 700, 3, 2, 16, 4096)
LAID_OUT = """\
# max_batch_size: 1 was too small
max_batch_size : 8  # count: 5
input [ { name: "x#" data_type: TYPE_FP32 dims: [ -1 ] } ]
dynamic_batching {
  default_queue_policy { max_queue_size: 9 }
  max_queue_delay_microseconds: 5
}
instance_group [
  {
    kind: KIND_CPU
  }
]
parameters: { key: "max_rows" value: { string_value: "4" } }
"""


def test_only_the_setting_changes_in_a_config():
    configs = [*ROOT.glob("configs/*/config.pbtxt"), *ROOT.glob("model_repository/*/config.pbtxt")]
    texts = [text for each in configs if "dynamic_batching" in (text := each.read_text())]
    assert len(texts) > 10
    for text in (*texts, LAID_OUT, LAID_OUT.replace("\n", "\r\n"), "max_batch_size: 4"):
        changed = rewritten(text, NEW)
        assert Setting.of(changed) == NEW
        assert rewritten(text, Setting.of(text)) == text
        assert [each.partition("#")[2] for each in changed.splitlines() if "#" in each] == [
            each.partition("#")[2] for each in text.splitlines() if "#" in each
        ]
    assert "max_queue_size: 9" in rewritten(LAID_OUT, NEW)


def test_batching_is_tried_first_where_it_is_missing_and_no_sample_is_shut_out():
    first, _, sizes, *_ = choices({"max_batch_size": 64}, 50, 2, 0, True, least_rows=20)
    text = "max_batch_size: 64"
    assert rewritten(text, Setting.of(text)._replace(**first[0])).endswith("dynamic_batching { }\n")
    assert sizes == [{"max_batch_size": 32}, {"max_batch_size": 128}]


def test_the_command_advises_and_edits_only_when_asked(command, tmp_path):
    body = """
    options = tb.Options(arrays="numpy")
    def predict(self, batch):
        time.sleep(0.03)
        return {"y": batch["x"]}
    """
    # A call of this model outlasts the windows that so short a time limit would give.
    files = model_files("x FP32 [1]", "y FP32 [1]", body.replace("0.03", "0.15"), max_batch_size=8)
    model = write_model(tmp_path / "slow", *files)
    status, text = command("tune", "slow", "--p95-ms=1", "--time-limit=10", "--write")
    assert (status, "No setting that was tried meets a p95 of 1 ms" in text) == (1, True), text
    assert "Skipped" not in text
    assert (model / "config.pbtxt").read_text() == files[0]

    files = model_files("x FP32 [1]", "y FP32 [1]", body, max_batch_size=2, batching="")
    model = write_model(tmp_path / "m", *files)
    (model / "config.pbtxt").write_text(files[0], newline="\r\n")
    status, text = command("tune", "m", "--p95-ms=400", "--time-limit=30", "--write")
    assert (status, "The config has been changed." in text) == (0, True), text
    changed = read_config(model).text
    assert (model / "config.pbtxt").read_bytes() == changed.replace("\n", "\r\n").encode()
    assert Setting.of(changed) != Setting.of(files[0])
    assert "instance_threads" in text
    for line in set(changed.splitlines()) - set(files[0].splitlines()):
        assert f"+ {line}" in text
    assert (tmp_path / "tune/latency.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", ["load", "predict"])
def test_a_model_that_hangs_does_not_hold_the_command_beyond_its_limit(command, tmp_path, method):
    body = f"def {method}(self, *_): time.sleep(120)"
    write_model(tmp_path / "stuck", *model_files("x FP32 [1]", "y FP32 [1]", body, batching=""))
    status, text = command("tune", "stuck", "--p95-ms=5", "--time-limit=10")
    assert (status, "not measured within 10 s. Raise --time-limit" in text) == (1, True), text


def test_mistakes_are_named(command, tmp_path):
    command("new", "wide")
    config = tmp_path / "wide/config.pbtxt"
    config.write_text(config.read_text(), "utf-16")
    assert "UTF-16" in command("tune", "wide", "--p95-ms=5")[1]
    command("new", "models/chain", "--template", "ensemble")
    assert "Tune each of its steps" in command("tune", "models/chain", "--p95-ms=5")[1]
    assert "absent" in command("tune", "absent", "--p95-ms=5")[1]
    assert command("tune", "models/chain", "--p95-ms=0")[0] == 2
    assert command("tune", "models/chain")[0] == 2
