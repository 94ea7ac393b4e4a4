"""`tb.optimized` on a GPU, real or pretend. The networks have random weights."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from small_networks import assert_equals_alone, batch, build, fix_races, of_lengths
from torch import nn

import tritonbatch as tb
from perf.direct import Direct, tensor
from tritonbatch._networks.native import block_graphs

pytestmark = pytest.mark.usefixtures("inference")
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.25}
LENGTHS = [70, 1, 33, 33, 9]


@pytest.fixture(autouse=True)
def quick_loads(monkeypatch, caplog):
    fix_races(monkeypatch, first=True)
    monkeypatch.setattr(block_graphs, "_TOKEN_COUNTS", (64, 256))
    caplog.set_level(logging.INFO, "tritonbatch")


def on_gpu(inputs):
    return {name: each.to("cuda") for name, each in inputs.items()}


def counted(cuda, net, inputs):
    net(**inputs)
    cuda.reset()
    net(**inputs)
    return cuda.launches, cuda.syncs


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("bert", torch.float32),
        ("llama", torch.float16),
        ("modernbert", torch.bfloat16),
        ("gpt2", torch.float32),
    ],
)
def test_each_row_equals_the_row_alone(cuda, kind, dtype, caplog):
    net = build(kind).to("cuda", dtype)
    fast = tb.optimized(net)
    left = {name: each.flip(1) for name, each in of_lengths(LENGTHS).items()}
    for inputs in (of_lengths(LENGTHS), left, of_lengths([9, 2]), of_lengths([200, 90, 5])):
        assert_equals_alone(net, fast, on_gpu(inputs), TOLERANCES[dtype])
    assert "no padding, 2 blocks as CUDA graphs" in caplog.text


@pytest.mark.parametrize("lengths", [[9], [20, 7, 3], [250, 100, 3]], ids=["one", "few", "many"])
@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_minilm_waits_twice_and_launches_no_more_than_the_plain_network(cuda, dtype, lengths):
    net = build("bert", num_hidden_layers=6).to("cuda")
    fast, inputs = tb.optimized(net, dtype=dtype), on_gpu(of_lengths(lengths))
    plain_launches, _ = counted(cuda, net, inputs)
    launches, waits = counted(cuda, fast, inputs)
    assert (waits <= 2, launches <= plain_launches) == (True, True), (
        waits,
        launches,
        plain_launches,
    )
    assert (cuda.replays, cuda.math_attention) == (6 * (sum(lengths) <= 256), {})


@pytest.mark.parametrize("packing_wins", [True, False])
def test_a_network_that_pads_its_attention_packs_only_where_that_pays(
    cuda, monkeypatch, packing_wins
):
    fix_races(monkeypatch, first=packing_wins)
    net = build("mpnet").to("cuda")
    fast = tb.optimized(net)
    for lengths, packs in (([20, 7, 3], False), ([100, *[2] * 20], packing_wins)):
        inputs = on_gpu(of_lengths(lengths))
        assert_equals_alone(net, fast, inputs, 2e-3)
        # Two launches bring the ids to the host, where they are checked.
        assert (counted(cuda, fast, inputs)[0] > counted(cuda, net, inputs)[0] + 2) == packs


def test_half_precision_runs_from_end_to_end_and_follows_changes(cuda, caplog):
    net, inputs = (
        build("bert", "ForSequenceClassification", initializer_range=0.1).to("cuda"),
        on_gpu(batch()),
    )
    fast, seen = tb.optimized(net, dtype="bf16"), []
    assert_equals_alone(net, fast, inputs, 0.05)
    net.bert.encoder.layer[0].output.dense.weight.mul_(-3)
    assert_equals_alone(net, fast, inputs, 0.05)
    with net.bert.encoder.layer[1].output.register_forward_hook(
        lambda *each: seen.append(each[2].dtype)
    ):
        assert (fast(**inputs).logits.dtype, seen) == (torch.float32, [torch.bfloat16])
    net.classifier = nn.Linear(32, 5).to("cuda")
    assert_equals_alone(net, fast, inputs, 0.05)
    assert {each.dtype for each in fast.parameters()} == {torch.float32}


def test_int8_is_refused_with_the_reason(cuda):
    with pytest.raises(ValueError, match="for the CPU only"):
        tb.optimized(nn.Linear(2, 2).to("cuda"), dtype="int8")


def test_graphs_serve_other_threads_and_follow_a_write_to_the_weights(cuda):
    net, inputs = build("bert").to("cuda"), on_gpu(batch())
    fast = tb.optimized(net)
    net.encoder.layer[0].output.dense.weight.mul_(-1)
    cuda.reset()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.inference_mode()(assert_equals_alone), net, fast, inputs, 2e-3).result()
    assert cuda.replays == 2


def test_a_graph_that_cannot_be_recorded_leaves_the_plain_blocks(cuda, monkeypatch, caplog):
    monkeypatch.setattr(block_graphs, "find_kernel", lambda query, *_: query.sum().item() and None)
    net = build("bert").to("cuda")
    assert_equals_alone(net, tb.optimized(net), on_gpu(batch()), 2e-3)
    assert "a block runs in Python" in caplog.text


class Tagger(nn.Module):
    def __init__(self, positions):
        super().__init__()
        self.words, self.kinds = nn.Embedding(1000, 8), nn.Embedding(2, 8)
        self.positions, self.head = nn.Embedding(positions, 8), nn.Linear(8, 3)

    def forward(self, ids, kinds=None):
        places = torch.arange(ids.shape[1], device=ids.device)
        # With 20 positions the guess is too long, and with more it is taken for the kinds.
        kinds = ids * (len(self.positions.weight) > 20) if kinds is None else kinds
        return self.head(self.words(ids) + self.positions(places) + self.kinds(kinds))


@pytest.mark.parametrize("positions", [20, 64])
def test_no_guess_and_no_id_kills_the_context(cuda, positions):
    net = Tagger(positions).to("cuda").eval()
    fast, ids = tb.optimized(net), torch.tensor([[1, 999]], device="cuda")
    with pytest.raises(tb.RequestError, match="holds 999, expected values from 0 to 1"):
        fast(ids, ids)
    torch.testing.assert_close(fast(ids, ids % 2), net(ids, ids % 2))


@pytest.mark.parametrize("kind", ["roberta", "gpt2"])
def test_a_bad_id_or_length_fails_alone_with_no_bounds(cuda, kind):
    class Model(tb.Model):
        inputs = {"x": tb.Input(mask="mask")}

        def load(self):
            self.net = tb.optimized(build(kind, max_position_embeddings=34).to(self.device))

        def predict(self, batch):
            return {"y": self.net(input_ids=batch["x"], attention_mask=batch["mask"])[0][:, 0]}

    config = {"input": [tensor("x", "INT64", -1)], "output": [tensor("y", "FP32", 32)]}
    model, most = (
        Direct(Model(), config | {"max_batch_size": 8}, torch.device("cuda", 0)),
        32 if kind == "roberta" else 34,
    )
    rows = [[5] * most, [5, 99], [5] * (most + 1), [-1], [7, 8]]
    longest, high, long, low, short = model.execute([{"x": np.array([each])} for each in rows])
    assert longest["y"].shape == short["y"].shape == (1, 32)
    assert {each.code for each in (high, long, low)} == {"INVALID_ARG"}
    assert "'input_ids' holds 99, expected values from 0 to 98" in high.message
    assert f"{most + 1} tokens, expected at most {most}" in long.message


def test_images(cuda):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    net, images = (
        transformers.ResNetModel(config).to("cuda").eval(),
        torch.randn(2, 3, 32, 32).to("cuda"),
    )
    for dtype, tolerance in ((None, 5e-3), ("fp16", 0.1)):
        found = tb.optimized(net, dtype=dtype)(images).pooler_output
        torch.testing.assert_close(found, net(images).pooler_output, atol=tolerance, rtol=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the pretend GPU cannot compile")
@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.filterwarnings("ignore")
def test_compiled_blocks_serve_any_shape_on_another_thread(dtype, caplog):
    net = build("bert", initializer_range=0.05).to("cuda")
    fast = tb.optimized(net, dtype=dtype, compile=True)
    with ThreadPoolExecutor(1) as thread:
        for lengths in (LENGTHS, [400, 3], [1]):
            given = (net, fast, on_gpu(of_lengths(lengths)), 0.1 if dtype else 2e-3)
            thread.submit(torch.inference_mode()(assert_equals_alone), *given).result()
    assert "not compiled" not in caplog.text
