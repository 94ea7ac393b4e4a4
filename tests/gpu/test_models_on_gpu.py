"""Whole models on a GPU, real or pretend: state, the comparison with a lone run, and those that
ship."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch

import tritonbatch as tb
from perf.direct import Direct, tensor

ROOT, DEVICE = Path(__file__).parents[2], torch.device("cuda", 0)
CONFIG = {
    "max_batch_size": 8,
    "input": [tensor("x", "FP32", -1)],
    "output": [tensor("y", "FP32", 1)],
}
ROWS = [{"x": np.full((1, length), length, "f")} for length in (2, 5, 3, 5)]
needs_the_client = pytest.mark.skipif(
    not importlib.util.find_spec("tritonclient"), reason="reading a config.pbtxt needs tritonclient"
)


def test_a_model_that_reads_its_padding_is_found_out(cuda):
    class Model(tb.Model):
        inputs = {"x": tb.Input(mask="mask")}

        def predict(self, batch):
            assert batch["x"].is_cuda
            return {"y": batch["x"].mean(1)}

    model = Direct(Model(), CONFIG, DEVICE)
    assert [each["y"].item() for each in model.execute(ROWS)] == [2, 5, 3, 5]
    assert "reads its padding" in model.engine.lone_check.finding


def test_state_stays_on_the_device_and_its_steps_wait_no_more_for_more_rows(cuda):
    class Model(tb.Model):
        inputs, options = {"x": tb.Input(mask="mask")}, tb.Options(until="done", max_retries=0)
        state = {"total": tb.State(dims=(1,), dtype="FP32")}

        def predict(self, batch):
            assert batch["total"].is_cuda
            total = batch["total"] + batch["x"].amax(1, keepdim=True)
            return {"y": total, "total": total, "done": total[:, 0] >= 10}

    def waits(rows):
        cuda.reset()
        model.execute([ROWS[1]] * rows)
        return cuda.syncs

    model = Direct(Model(), CONFIG, DEVICE)
    assert [each["y"].item() for each in model.execute(ROWS)] == [10, 10, 12, 10]
    assert waits(8) <= waits(1) + 2


@needs_the_client
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would end the later tests too")
def test_a_load_that_has_killed_the_context_fails(tmp_path):
    from harness import model_files, write_model
    from pretend_cuda import PretendCuda

    from tritonbatch.testing import LocalModel

    body = """
def load(self):
    try:
        torch.ones(2, device=self.device)[torch.tensor([5], device=self.device)]
    except RuntimeError:
        pass
def predict(self, batch): return {"y": batch["x"]}
"""
    write_model(tmp_path / "m", *model_files("x FP32 [1]", "y FP32 [1]", body))
    with PretendCuda(), pytest.raises(ValueError, match="has killed the CUDA context"):
        LocalModel(tmp_path / "m", device="cuda:0")


@needs_the_client
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["tiny", "stream_features", "text_embed", "rerank"])
def test_a_shipped_model_gives_each_request_its_answer_alone(cuda, name, monkeypatch):
    from small_networks import fix_races

    from tritonbatch.testing import LocalModel, assert_batched_equals_alone

    fix_races(monkeypatch, first=True)
    monkeypatch.setattr("tritonbatch._networks.native.block_graphs._TOKEN_COUNTS", (64,))
    monkeypatch.setattr("tritonbatch._networks.optimize.optimized._GPU_REPEATS", 1)
    folder = ROOT / "model_repository" / name
    with LocalModel(folder, device="cuda:0") as model:
        samples = folder / "samples.jsonl"
        assert_batched_equals_alone(model, samples if samples.exists() else None)
