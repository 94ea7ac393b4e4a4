"""`tb.unpadded` against the same network on each row alone."""

import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from small_networks import (
    ARCHITECTURES,
    DECODERS,
    HEADS,
    MASKS,
    assert_equals_alone,
    batch,
    build,
    distort,
    method_of,
    of_lengths,
    operations,
)

import tritonbatch as tb
from tritonbatch._networks.unpad.unpadded import could_be_unpadded

pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_head_and_mask_equals_the_row_alone(kind, reasons):
    for head in (*HEADS, "ForCausalLM" if kind in DECODERS else "ForMaskedLM"):
        net = build(kind, head)
        wrapped = tb.unpadded(net)
        for rows in (MASKS["right"], MASKS["holes"]) if head else MASKS.values():
            assert_equals_alone(net, wrapped, batch(rows))
    assert reasons() == []


@pytest.mark.parametrize(
    ("kind", "head"), [("bert", "ForMaskedLM"), ("electra", ""), ("gpt2", "ForCausalLM")]
)
def test_no_matrix_product_is_spent_on_padding(kind, head):
    net = build(kind, head)
    alone = sum(operations(net, of_lengths([length])) for length in (40, 3, 7))
    inputs = of_lengths([40, 3, 7])
    assert operations(tb.unpadded(net), inputs) == alone < operations(net, inputs) / 2


def test_attention_costs_each_row_its_own_length():
    wrapped = tb.unpadded(build("bert", num_hidden_layers=1))
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        wrapped(**of_lengths([5, 30, 5]))
    name = "aten::_scaled_dot_product_flash_attention_for_cpu"
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == name]
    assert sorted(shapes) == [[1, 4, 30, 8], [2, 4, 5, 8]]


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", ""),
        ("distilbert/distilgpt2", "ForCausalLM"),
        ("dslim/bert-base-NER", "ForTokenClassification"),
    ],
)
def test_real_checkpoints(name, head, reasons):
    net = getattr(transformers, f"AutoModel{head}").from_pretrained(name)
    # The language model's logits are large enough to be made in pieces, into untouched zeros.
    inputs = of_lengths([90, 88, 1] if head == "ForCausalLM" else [12, 1, 5], 20000)
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    assert_equals_alone(net, tb.unpadded(net), inputs, atol=5e-4)
    assert reasons() == []


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert"])
def test_long_rows_beside_short_ones(kind, reasons):
    net = build(kind)
    inputs = of_lengths([3, 400, 150, 2, 160, 0, 9])
    inputs["input_ids"][1, 5] = 1  # RoBERTa does not count a padding id as a position.
    assert_equals_alone(net, tb.unpadded(net), inputs)
    assert reasons() == []


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "gpt2", "llama"])
@pytest.mark.parametrize("side", ["right", "left", "holes"])
def test_optional_arguments(kind, side, reasons):
    net = build(kind)
    wrapped = tb.unpadded(net)
    inputs = batch(MASKS[side])
    ids, mask = inputs.values()
    for more in (
        {"position_ids": (ids % 20).sort().values},
        {"position_ids": torch.arange(9)[None] * 2},
        {"attention_mask": mask.bool()},
        {"attention_mask": mask.float()},
        {"token_type_ids": ids % 2} if kind in ("bert", "roberta", "gpt2") else {},
    ):
        assert_equals_alone(net, wrapped, inputs | more)
    embedded = {"inputs_embeds": net.get_input_embeddings()(ids), "attention_mask": mask}
    assert_equals_alone(net, wrapped, embedded)
    for _ in range(2):
        assert_equals_alone(net, wrapped, inputs, output_hidden_states=True)
    as_tuple = wrapped(ids, attention_mask=mask, return_dict=False)
    assert type(as_tuple) is tuple
    assert torch.equal(as_tuple[0], wrapped(**inputs).last_hidden_state)
    assert reasons() == []


def test_positional_arguments():
    net = build("bert")
    ids, mask = batch().values()
    wrapped = tb.unpadded(net)
    hidden = wrapped(ids, mask, ids % 2).last_hidden_state
    real = mask.bool()
    torch.testing.assert_close(hidden[real], net(ids, mask, ids % 2).last_hidden_state[real])
    assert not hidden[~real].any()
    with pytest.raises(TypeError):
        wrapped(ids, mask, attention_mask=mask)


@pytest.mark.parametrize("kind", ["bert", "modernbert", "llama"])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_half_precision_before_or_after_wrapping(kind, dtype, atol, reasons):
    net = build(kind)
    for wrapped in (tb.unpadded(net).to(dtype), tb.unpadded(net)):
        assert wrapped(**batch()).last_hidden_state.dtype == dtype
        assert_equals_alone(net, wrapped, batch(MASKS["holes"]), atol)
    assert reasons() == []


def test_autocast_inference_mode_and_gradients(reasons):
    net = build("gpt2", "ForCausalLM")
    wrapped, inputs = tb.unpadded(net), batch()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_equals_alone(net, wrapped, batch(MASKS["left"]), 0.1)
    real = inputs["attention_mask"].bool()
    with torch.enable_grad():
        found, expected = (
            torch.autograd.grad(each(**inputs).logits[real].square().mean(), net.lm_head.weight)
            for each in (wrapped, net)
        )
        assert_equals_alone(net, wrapped, batch(MASKS["left"]))
    torch.testing.assert_close(found, expected)
    assert reasons() == []


@pytest.mark.parametrize("rows", [["111", "111"], ["1"], ["000"]])
def test_a_batch_with_nothing_to_gain_runs_the_original(rows):
    net = build("bert")
    assert torch.equal(tb.unpadded(net)(**batch(rows))[0], net(**batch(rows))[0])


def test_training_mode_is_kept_and_runs_the_original(reasons):
    net = build("bert").train()
    state = torch.get_rng_state()
    wrapped = tb.unpadded(net)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in wrapped.modules())
    assert reasons() == []
    assert operations(wrapped, batch()) == operations(net, batch())
    assert "training mode" in reasons()[0]
    assert operations(wrapped.eval(), batch()) < operations(net, batch())


@pytest.mark.parametrize("wrap", [tb.unpadded, tb.optimized])
def test_a_network_that_reads_its_padding_runs_rows_of_different_lengths_apart(wrap, reasons):
    net = build("convbert", embedding_size=32)
    assert not could_be_unpadded(net)
    wrapped = wrap(net)
    for rows in MASKS.values():
        assert_equals_alone(net, wrapped, batch(rows))
    (reason,) = reasons()
    assert "ConvBertModel runs rows of different lengths apart" in reason


def test_what_is_not_a_text_network(reasons):
    for net in (torch.nn.Linear(2, 2), build("t5", d_kv=8, d_ff=8)):
        assert tb.unpadded(net) is net
        assert not could_be_unpadded(net)
    assert len(reasons()) == 2
    with pytest.raises(TypeError, match="got a str"):
        tb.unpadded("bert-base-uncased")


def test_a_layer_that_mixes_packed_rows_keeps_its_padding(reasons):
    net = build("bert")
    distort(net.encoder.layer[1].output.dense, lambda out: out + out.cumsum(1) / 20)
    wrapped = tb.unpadded(net)
    assert_equals_alone(net, wrapped, batch(MASKS["holes"]))
    assert not method_of(wrapped).packs_layers


def test_a_layer_that_mixes_rows_with_no_padding_runs_each_alone(reasons):
    net = build("bert")
    distort(net.encoder.layer[1].output.dense, lambda out: out + out.mean((0, 1)))
    wrapped, full = tb.unpadded(net), batch(["1111"] * 3)
    assert_equals_alone(net, wrapped, full)
    assert_equals_alone(net, wrapped, batch())
    assert torch.equal(wrapped(full["input_ids"])[0], wrapped(**full)[0])
    assert "runs its rows apart" in reasons()[0]


def test_the_self_check_is_repeated_for_a_new_type(reasons):
    net = build("bert")
    distort(
        net.encoder.layer[1].output.dense,
        lambda out: out + out.mean(1, True) if out.dtype == torch.float64 else out,
    )
    wrapped = tb.unpadded(net)
    assert reasons() == []
    assert_equals_alone(net, wrapped.double(), batch())
    assert "differs" in reasons()[0]


@pytest.mark.parametrize("change", ["part", "hook", "setting"])
def test_the_self_check_is_repeated_after_a_change(change):
    class Centred(torch.nn.Module):
        is_on = True

        def forward(self, hidden):
            return hidden - hidden.mean(1, True) if self.is_on else hidden

    net, centred = build("bert"), Centred()
    if change == "setting":
        net.encoder.layer[0].output.dropout, centred.is_on = centred, False
    wrapped = tb.unpadded(net)
    assert_equals_alone(net, wrapped, batch())
    output = wrapped.encoder.layer[0].output
    if change == "hook":
        output.register_forward_hook(lambda _, args, out: centred(out))
    else:
        output.dropout, centred.is_on = centred, True
    assert_equals_alone(net, wrapped, batch())


@pytest.mark.parametrize(
    "more",
    [
        {"labels": batch()["input_ids"]},
        {"use_cache": True},
        {"output_attentions": True},
        {"logits_to_keep": 1},
        {"attention_mask": torch.ones(5, 1, 9, 9, dtype=torch.bool).tril()},
        {"return_dict": False, "output_hidden_states": True},
    ],
    ids=lambda more: next(iter(more)),
)
def test_an_unsupported_argument_runs_the_original(more, reasons):
    net = build("llama", "ForCausalLM")
    wrapped = tb.unpadded(net)
    for _ in range(2):
        found, expected = wrapped(**batch() | more), net(**batch() | more)
        assert len(found) == len(expected)
        assert torch.equal(found[0], expected[0])
    assert len(reasons()) == 1
    assert operations(wrapped, batch()) < operations(net, batch())


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate(use_cache):
    net = build("gpt2", "ForCausalLM")
    inputs = batch(MASKS["left"]) | {"max_new_tokens": 4, "use_cache": use_cache}
    assert torch.equal(tb.unpadded(net).generate(**inputs), net.generate(**inputs))


def test_the_wrapper_is_the_same_kind_of_network():
    net = build("bert", "ForTokenClassification")
    wrapped = tb.unpadded(net)
    assert (type(wrapped), wrapped.config) == (type(net), net.config)
    assert wrapped.state_dict().keys() == net.state_dict().keys()
    assert inspect.signature(wrapped.forward) == inspect.signature(net.forward)
    assert tb.unpadded(wrapped) is wrapped
    assert (could_be_unpadded(net), could_be_unpadded(wrapped)) == (True, False)
    expected = wrapped(**batch()).logits
    copies = [copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))]
    net.classifier.bias += 1
    assert not torch.equal(wrapped(**batch()).logits, expected)
    assert all(torch.equal(each(**batch()).logits, expected) for each in copies)


def test_the_original_and_a_network_with_its_config_are_unaffected():
    net = build("bert")
    others = (net, transformers.BertModel(net.config).eval())
    before = [each(**batch())[0] for each in others]
    tb.unpadded(net)(**batch())
    assert all(map(torch.equal, before, [each(**batch())[0] for each in others]))


@pytest.mark.parametrize("in_thread", [True, False])
@pytest.mark.parametrize("wrap_first", [True, False])
def test_a_whole_call_may_run_while_another_waits_in_any_module(in_thread, wrap_first):
    net = build("bert", "ForMaskedLM")
    outer, inner = of_lengths([200, 3, 4]), batch(MASKS["left"])
    expected_outer, expected_inner = (tb.unpadded(net)(**each).logits for each in (outer, inner))
    wrapped = tb.unpadded(net) if wrap_first else None
    may_pause, answers = threading.Lock(), []

    def run_inner():
        answers.append(wrapped(**inner).logits)

    def pausing(forward):
        def paused(*args, **kwargs):
            if may_pause.acquire(blocking=False):
                pool.submit(run_inner).result() if in_thread else run_inner()
                may_pause.release()
            return forward(*args, **kwargs)

        return paused

    leaves = [each for each in net.modules() if hasattr(each, "weight")]
    with may_pause:
        for leaf in leaves:
            leaf.forward = pausing(leaf.forward)
        wrapped = wrapped or tb.unpadded(net)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(wrapped(**outer).logits, expected_outer)
    assert len(answers) >= len(leaves)
    for answer in answers:
        torch.testing.assert_close(answer, expected_inner)
