"""Blocks that run as native programs, against their own code."""

import random

import pytest
import torch
import transformers
from small_networks import assert_equals_alone, batch, build, of_lengths
from torch import nn
from torch.nn import functional

import tritonbatch as tb
from tritonbatch._networks.errors import UnsupportedError
from tritonbatch._networks.native import block_calls, blocks, programs
from tritonbatch._networks.native.addresses import TOKENS
from tritonbatch._networks.native.panels import Format, pack
from tritonbatch._networks.native.recorder import Recorder

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def native_calls(monkeypatch):
    """The recordings that have run."""
    calls, run = [], block_calls.Recording.run

    def counted(self, *arguments):
        calls.append(self)
        return run(self, *arguments)

    monkeypatch.setattr(block_calls.Recording, "run", counted)
    return calls


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "albert", "modernbert", "llama"])
def test_each_block_is_one_program_with_and_without_padding(kind, native_calls):
    net = build(kind, use_cache=False)
    fast = tb.optimized(net)
    for inputs in (of_lengths([150, 33, 2]), batch(["111", "111"]), batch(["1"])):
        assert_equals_alone(net, fast, inputs)
        native_calls.clear()
        fast(**inputs)
        # ModernBERT's window needs a mask even on rows with no padding.
        assert len(native_calls) == 2 or (kind, inputs["attention_mask"].all()) == (
            "modernbert",
            True,
        )


def test_the_encoders_of_sound_images_and_t5(native_calls):
    sizes = {"encoder_layers": 2, "decoder_layers": 1, "decoder_attention_heads": 4}
    sizes |= {"encoder_ffn_dim": 48, "max_source_positions": 20, "decoder_start_token_id": 3}
    t5 = transformers.T5EncoderModel(build("t5", d_kv=8, d_ff=48).config).eval()
    for net, given, count in (
        (build("whisper", **sizes).encoder, torch.randn(2, 80, 40), 2),
        (build("vit", image_size=32, patch_size=8), torch.randn(3, 3, 32, 32), 2),
        (t5, batch(["1" * 20] * 2)["input_ids"], 1),  # Its first block makes the bias in Python.
    ):
        fast = tb.optimized(net)
        fast(given)
        native_calls.clear()
        torch.testing.assert_close(fast(given)[0], net(given)[0], atol=1e-4, rtol=1e-4)
        assert len(native_calls) == count


def test_a_block_with_a_hook_runs_its_own_code_and_the_others_stay_native(native_calls):
    net, seen = build("bert"), []
    fast, inputs = tb.optimized(net), batch(["1111"] * 2)
    attention = net.encoder.layer[0].attention.self
    with attention.query.register_forward_hook(lambda *given: seen.append(1) or 2 * given[2]):
        assert_equals_alone(net, fast, inputs)
        seen.clear(), native_calls.clear()
        fast(**inputs)
        assert (len(seen), len(native_calls)) == (1, 3)  # Two are the rest of the first block.
    attention.scaling, net.encoder.layer[1].output.LayerNorm.eps = 0.9, 0.5
    assert_equals_alone(net, fast, inputs)


def test_a_program_that_differs_on_a_longer_row_is_dropped(monkeypatch, native_calls):
    net = build("bert")
    fast, run = tb.optimized(net), block_calls.Recording.run

    def faulty(self, call, spans, pause):
        found = run(self, call, spans, pause)
        return 2 * found if spans[0].tokens > 110 and self.rest is None else found

    monkeypatch.setattr(block_calls.Recording, "run", faulty)
    for lengths in ([9, 3], [140, 3], [140, 7]):
        assert_equals_alone(net, fast, of_lengths(lengths))


def test_a_long_program_pauses_and_goes_on(monkeypatch):
    monkeypatch.setattr(programs, "_SECONDS_BETWEEN_PAUSES", 0)
    net, pauses = build("bert"), []
    fast, inputs = tb.optimized(net), of_lengths([20, 3])
    expected = fast(**inputs)[0]

    def pause(_):
        pauses.append(1)
        with monkeypatch.context() as patches:
            patches.setattr(blocks, "pause", lambda _: None)
            fast(**of_lengths([5, 9]))

    monkeypatch.setattr(blocks, "pause", pause)
    assert torch.equal(fast(**inputs)[0], expected)
    assert len(pauses) >= 4


def recorded(function, width=12):
    recorder = Recorder()
    with torch.inference_mode(), recorder:
        node, tensor = recorder.input((1, TOKENS, width))
        result = function(tensor, recorder.product)
    return recorder.program([node], result)


def in_place(x, _):
    y = x.clone()
    y[..., ::2] += y[..., 1::2]
    y[..., 3:5] = 0.5 * x[..., :2]
    return y.mul_(2)


WEIGHT = torch.linspace(-1, 1, 144).view(12, 12).sin()
PANELS = pack(WEIGHT, None, Format.FP32)
STEPS = [
    lambda x, product: product(PANELS, x),
    lambda x, product: x + product(PANELS, x.flip(-1)) * product(PANELS, x).sigmoid(),
    lambda x, _: functional.layer_norm(x, (12,), WEIGHT[0], WEIGHT[1]),
    lambda x, _: functional.rms_norm(x.unflatten(-1, (3, 4)), (4,), eps=0.1).flatten(-2),
    lambda x, _: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    lambda x, _: (
        (x.unflatten(-1, (2, 6)).transpose(1, 2) * WEIGHT[0, :6]).transpose(1, 2).flatten(2)
    ),
    lambda x, _: functional.gelu(x) - functional.gelu(x, approximate="tanh") + functional.silu(x),
    lambda x, _: (1 - x.tanh()) / (2 + x.square().mean(-1, keepdim=True)).sqrt(),
    lambda x, _: x.clamp(-1, 0.5).pow(3) + x.relu() + 2 / (1 + x * x),
    lambda x, _: torch.cat([x[..., 6:], x[..., :6].sum(-1, True).expand(-1, -1, 6)], -1),
    lambda x, _: functional.dropout(x.float(), training=False).type_as(x),
    in_place,
]


@pytest.mark.parametrize("seed", range(25))
def test_any_series_of_token_wise_steps_is_repeated_for_other_tokens(seed):
    steps = random.Random(seed).choices(STEPS, k=1 + seed % 6)

    def function(x, product):
        for step in steps:
            x = step(x, product)
        return x

    values = torch.randn(2, 70, 12, generator=torch.Generator().manual_seed(seed))
    expected = function(values, lambda _, x: x @ WEIGHT.T)
    torch.testing.assert_close(recorded(function).run([values]), expected, atol=1e-4, rtol=1e-4)


BUFFER = torch.zeros(1, TOKENS, 12)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x.flip(1),
        lambda x: x + x[:, :1],
        lambda x: x * torch.arange(TOKENS)[:, None],
        lambda x: x * torch.arange(12),
        lambda x: x + torch.ones(TOKENS, 1),
        lambda x: x + torch.rand(12),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.half().float(),
        lambda x: x.softmax(-1),
        lambda x: x.add_(1),
        lambda x: BUFFER.copy_(x),
        lambda x: nn.Linear(12, 12)(x),
    ],
)
def test_what_a_program_could_not_repeat_is_refused(function):
    with pytest.raises(UnsupportedError):
        recorded(lambda x, _: function(x))
