"""A generator's steps as native programs: who gets them, what they give, and what they hold."""

import pytest
import torch
from generators import TRANSLATORS, ask, generated, network, text_of
from harness import model_files
from test_architectures import LONG, LONG_ROPE, SHORT, assert_like_generate
from test_generator import whisper

from tritonbatch._generation import native_step
from tritonbatch._networks.derived import ReleasedWeight

GROUPED = {"head_dim": 16, "num_key_value_heads": 2}
FAMILIES = {
    **{kind: {} for kind in ("llama", "qwen2", "mistral", "gpt2", "phi", "gpt_neox", *TRANSLATORS)},
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 8, "attn_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | {"sliding_window": 8, "sliding_window_pattern": 2},
    "phi3": {"original_max_position_embeddings": 128, "rope_parameters": LONG_ROPE},
    "cohere": {},
    "olmo2": {},
}


@pytest.fixture
def native_steps(monkeypatch):
    calls, call = [], native_step.NativeStep.__call__
    monkeypatch.setattr(
        native_step.NativeStep, "__call__", lambda *given: calls.append(1) or call(*given)
    )
    return calls


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_takes_native_steps_and_gets_the_tokens_of_generate(
    load, kind, steps, native_steps, caplog
):
    caplog.set_level("INFO")
    net = network(kind, **FAMILIES[kind])
    assert_like_generate(load(net), net, [SHORT, LONG, "a"], 20)
    assert len(native_steps) == len(steps), caplog.text


def test_whisper_does(load, caplog):
    caplog.set_level("INFO")
    config, _ = model_files("input_features FP32 [8, 40]", "text_output BYTES [1]", "")
    load(whisper()[0], config=config)
    assert "takes native steps" in caplog.text


def test_a_hook_or_a_changed_weight_is_followed(load, native_steps):
    net = network("llama")
    model = load(net)
    served = model.model.net
    with torch.no_grad():
        for each in (net, served):
            each.model.layers[0].mlp.up_proj.weight.mul_(-1)
            each.model.norm.weight[::2] = 0.2
    native_steps.clear()
    assert text_of(model.infer(ask(SHORT))) == generated(net, SHORT)
    assert len(native_steps) == 12
    for each in (net, served):
        each.model.layers[1].mlp.register_forward_hook(lambda *given: given[2] * 3)
    assert text_of(model.infer(ask(SHORT))) == generated(net, SHORT)
    assert len(native_steps) == 12


def test_a_recording_that_is_wrong_is_not_used(load, monkeypatch, caplog):
    caplog.set_level("INFO")
    call = native_step.NativeStep.__call__
    monkeypatch.setattr(native_step.NativeStep, "__call__", lambda *given: call(*given) * 1.01)
    net = network("llama")
    assert_like_generate(load(net), net, [SHORT, "a"])
    assert "takes steps in Python, because natively its logits differ" in caplog.text


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_weights_are_held_once_and_come_back_whole(load, kind):
    net = network(kind)
    model = load(net)
    model.infer(ask(SHORT))
    served = model.model.net
    matrices = [w for name, w in served.named_parameters() if w.ndim == 2 and ".0." in name]
    assert {isinstance(each, ReleasedWeight) for each in matrices} == {True}
    torch.testing.assert_close(served.state_dict(), net.state_dict(), atol=0, rtol=0)
    assert {type(each) for each in matrices} == {torch.nn.Parameter}
    assert text_of(model.infer(ask(SHORT))) == generated(net, SHORT)


def test_a_network_in_bf16_is_multiplied_exactly_on_a_cpu(load, native_steps):
    net = network("llama").bfloat16()
    model = load(net)
    exact = network("llama")
    exact.load_state_dict(net.state_dict())
    assert_like_generate(model, exact, [SHORT, "a"])
    assert native_steps


@pytest.mark.parametrize("dtype", ["int8", "bf16"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_lower_precision_gives_each_row_its_text_alone(load, kind, dtype, steps, native_steps):
    more = f"        self.net = tb.optimized(self.net, dtype={dtype!r})"
    model = load(network(kind), more=more)
    requests = [ask(each, seed=1, temperature=1) for each in (SHORT, LONG, "a", "Hello")]
    together = list(map(text_of, model.execute(requests)))
    assert together == [text_of(model.infer(each)) for each in requests]
    assert len(native_steps) == len(steps)
