"""Programs that follow the released manual still run, and released files still open."""

import json
import re
import shlex
import shutil

import pytest
from harness import ROOT, Served, failed, model_files, same, until

from tritonbatch._spec.options import Options, with_parameters
from tritonbatch.testing import Request, assert_batched_equals_alone

RELEASE = ROOT / "tests" / "released"
DATA = RELEASE / "data"


@pytest.mark.filterwarnings("ignore:every sample gets the same answer")  # Made-up sound is short.
@pytest.mark.parametrize("model", sorted(RELEASE.glob("models/*")), ids=lambda path: path.name)
def test_the_models(model):
    assert_batched_equals_alone(model)


def test_the_command_lines_and_the_files_they_read_and_write(command, triton, tmp_path):
    shutil.copy(DATA / "samples.jsonl", tmp_path)
    served = shutil.copytree(RELEASE / "models" / "priority", tmp_path / "served" / "mine")
    with triton.copy_of(served):
        for line in (DATA / "commands.txt").read_text().splitlines():
            status, text = command(*shlex.split(line.replace("URL", triton.server.url("grpc"))))
            assert status == 0, (line, text)
    then, now = (
        json.loads((each / "results.json").read_text()) for each in (DATA, tmp_path / "out")
    )
    assert now["format"] == then["format"]
    for old, new in zip(then["results"], now["results"], strict=True):
        assert {key: type(new[key]) for key in old} == {key: type(old[key]) for key in old}
        assert all(new[key] == old[key] for key in ("model", "concurrency", "priority"))


def test_the_config_keys_and_the_metric_names(triton):
    settings = (DATA / "parameters.pbtxt").read_text()
    keys = dict(re.findall(r'key: "(\w+)" value { string_value: "(.*)" }', settings))
    options = with_parameters(Options(metrics=False, keep_on_device=True), keys)
    assert options == Options(
        plan="single",
        max_rows=8,
        max_elements=4096,
        max_bytes=1_000_000,
        max_retries=4,
        allowed_rows=(2, 8),
        allowed_lengths=(16, 64),
        group_by=("language", "tone"),
        scheduler="preemptive",
        time_slice_ms=2.5,
        max_wait_ms=500,
        max_queue_rows=100,
        max_queue_bytes=65536,
    )
    body = "def predict(self, b): return note(b, **b.parameters) or {'y': b['x'].sum(1)}"
    files = model_files("x FP32 [-1]", "y FP32 [1]", body, extra=settings)
    model = Served(triton, triton.load(*files))
    good, long = model.execute([Request({"x": [1, 2]}, parameters={"tone": 1}), {"x": [1] * 65}])
    same(good["y"], [[3]])
    failed(long, "INVALID_ARG", "at most 64")
    assert model.calls() == [{"x": [2, 16], "tone": 1}]
    for name, *labels in map(str.split, (DATA / "metrics.txt").read_text().splitlines()):
        found = until(lambda name=name: [each for each in model.metrics() if each.name == name])
        assert set(labels) <= found[0].labels.keys()
    triton.control.unload_model(model.name)
