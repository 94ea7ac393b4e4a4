"""Networks that are hard to unpad: each row must get its answer alone."""

import copy

import pytest
import torch
import transformers
from small_networks import MASKS, assert_equals_alone, batch, build, distort, method_of, of_lengths

import tritonbatch as tb
from tritonbatch._networks.unpad import attention, varlen

pytestmark = pytest.mark.usefixtures("inference")

DEBERTA = {"relative_attention": True, "position_buckets": 8, "share_att_key": True}
UNPACKABLE = {
    "mpnet": ("", {}),
    "deberta-v2": ("ForSequenceClassification", {"pos_att_type": "p2c|c2p", **DEBERTA}),
    "t5": ("ForTextEncoding", {"d_kv": 8, "d_ff": 48}),
    "bert": ("ForMaskedLM", {"attn_implementation": "eager"}),
    "llama": ("ForCausalLM", {"attn_implementation": "eager"}),
}


@pytest.mark.parametrize("kind", UNPACKABLE)
def test_where_attention_keeps_its_padding_the_rest_does_not(kind, reasons):
    head, settings = UNPACKABLE[kind]
    net = build(kind, head, **settings)
    *_, widest = (m for m in net.modules() if getattr(m, "out_features", 0) == 48)
    tokens = []
    distort(widest, lambda out: tokens.append(out.shape[:2]) or out)
    wrapped = tb.unpadded(net)
    for inputs in (batch(MASKS["holes"]), of_lengths([3, 200, 60, 0, 58, 9, 9])):
        assert_equals_alone(net, wrapped, inputs)
        tokens.clear()
        wrapped(**inputs)
        assert sum(each.numel() for each in tokens) == inputs["attention_mask"].sum()
    assert_equals_alone(net, wrapped, of_lengths([150, 4, 3]), output_hidden_states=True)
    assert reasons() == []


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_head_that_takes_the_last_position_of_embedded_rows(kind, reasons):
    net = build(kind, "ForSequenceClassification")
    ids, mask = batch(MASKS["left"]).values()
    inputs = {"inputs_embeds": net.get_input_embeddings()(ids), "attention_mask": mask}
    wrapped = tb.unpadded(net)
    assert_equals_alone(net, wrapped, inputs)
    assert "logits differs" in reasons()[0]
    assert_equals_alone(net, wrapped, batch(MASKS["left"]))


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_layers_that_number_tokens_by_themselves(dtype, atol, reasons):
    settings = {"head_dim": 8, "num_key_value_heads": 2, "intermediate_size_mlp": 48}
    settings |= {"no_rope_layers": [1, 0], "floor_scale": 64, "attn_scale": 1.0, "moe_layers": []}
    net = build("llama4_text", **settings).to(dtype)
    assert_equals_alone(net, tb.unpadded(net), of_lengths([40, 39, 38, 37, 5]), atol)
    assert reasons() == []


def test_a_fault_that_only_a_large_call_has_is_found_by_the_first_one(reasons):
    net = build("bert")
    distort(net.encoder.layer[0].output.dense, lambda x: x * 1.01 if x.shape[1] > 1500 else x)
    wrapped = tb.unpadded(net)
    assert_equals_alone(net, wrapped, of_lengths([300, 290, 8]))
    assert reasons() == []
    for _ in range(2):
        assert_equals_alone(net, wrapped, of_lengths([300] * 6 + [20, 8]))
    (reason,) = reasons()
    assert "1828 tokens share a call, so it now takes 598 at a time" in reason


@pytest.mark.parametrize("shift", [1, -1])
def test_a_leak_between_rows_that_is_smaller_than_rounding(shift):
    net = build("bert").bfloat16()
    distort(net.encoder.layer[0].output.dense, lambda out: out + out.roll(shift, 1) / 100)
    wrapped, inputs = tb.unpadded(net), batch()
    before = wrapped(**inputs)[0]
    inputs["input_ids"][1] = 50
    assert torch.equal(wrapped(**inputs)[0][[0, 2, 3, 4]], before[[0, 2, 3, 4]])


def test_a_state_space_model_beside_attention(reasons):
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8}
    net = build("falcon_h1", num_key_value_heads=2, mamba_chunk_size=8, **mamba).bfloat16()
    wrapped, inputs = tb.unpadded(net), batch()
    before = wrapped(**inputs)[0]
    inputs["input_ids"][1] = 50
    assert torch.equal(wrapped(**inputs)[0][[0, 2, 3, 4]], before[[0, 2, 3, 4]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mixture_of_experts_is_not_taken_for_a_leak(dtype, reasons):
    net = build("mixtral", num_key_value_heads=2, num_local_experts=4).to(dtype)
    wrapped = tb.unpadded(net)
    assert method_of(wrapped).packs_layers
    if dtype == torch.float32:
        assert_equals_alone(net, wrapped, batch())
    assert reasons() == []


@pytest.mark.parametrize("wrap", [tb.unpadded, tb.optimized])
@pytest.mark.parametrize("whole", [False, True], ids=["encoder", "encoder and decoder"])
def test_rows_do_not_share_the_capacity_of_an_expert(wrap, whole):
    sizes = {"d_kv": 8, "d_ff": 48, "num_experts": 2, "num_sparse_encoder_layers": 2}
    sizes |= {"num_decoder_layers": 1, "num_sparse_decoder_layers": 1, "expert_capacity": 24}
    net, inputs = build("switch_transformers", **sizes), of_lengths([40, 38, 9, 30])
    if whole:
        found = wrap(net)(**inputs, decoder_input_ids=inputs["input_ids"][:, :3])[0]
        ids = inputs["input_ids"][3:, :30]
        alone = net(ids, decoder_input_ids=ids[:, :3])[0]
        torch.testing.assert_close(found[3:], alone, atol=1e-4, rtol=1e-4)
    else:
        net = transformers.SwitchTransformersEncoderModel(net.config).eval()
        assert_equals_alone(net, wrap(net), inputs)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
SCALED = {
    "longrope": (256, {**LONGROPE, "original_max_position_embeddings": 40, "factor": 6.4}),
    "dynamic": (40, {"rope_type": "dynamic", "factor": 8.0}),
}


@pytest.mark.parametrize("attention_kind", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", SCALED)
def test_a_long_row_does_not_change_its_neighbours_positions(kind, attention_kind, reasons):
    positions, rope = SCALED[kind]
    rope = {"rope_theta": 100.0, **rope}
    settings = {"max_position_embeddings": positions, "attn_implementation": attention_kind}
    net = build("llama", rope_parameters=rope, **settings)
    pristine, wrapped = copy.deepcopy(net), tb.unpadded(net)

    def alone(**inputs):  # A dynamic table remembers the longest row that it has seen.
        return copy.deepcopy(pristine)(**inputs)

    for lengths in ([12, 90, 41, 40, 90, 3], [60, 60], [50]):
        assert_equals_alone(alone, wrapped, of_lengths(lengths))
    assert_equals_alone(alone, wrapped, batch(["1" * 9 + "0" * 50, "0" * 30 + "1" * 29]))
    late = torch.arange(9) + torch.tensor([[0], [100]])
    assert_equals_alone(alone, wrapped, of_lengths([9, 9]) | {"position_ids": late})
    assert reasons() == []


VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "image_size": 28}
VISION |= {"num_attention_heads": 2, "crop_size": 28}
AUDIO = {"hidden_size": 8, "intermediate_size": 8, "num_blocks": 1, "num_attention_heads": 2}
AUDIO |= {"ext_pw_out_channel": 8, "depthwise_separable_out_channel": 8, "nemo_conv_channels": 8}
PHI = {
    "phi4_multimodal": ({"vision_config": VISION, "audio_config": AUDIO}, {}),
    "phimoe": ({"num_local_experts": 2}, {"short_mscale": 1.0, "long_mscale": 1.3}),
}


@pytest.mark.parametrize("kind", PHI)
def test_a_long_row_of_phi_does_not_rescale_its_neighbours(kind):
    settings, scales = PHI[kind]
    rope = {"rope_theta": 100.0, **SCALED["longrope"][1], **scales}
    sizes = {"max_position_embeddings": 256, "original_max_position_embeddings": 40}
    net = build(
        kind, "ForCausalLM", rope_parameters=rope, num_key_value_heads=2, **sizes | settings
    )
    wrapped = tb.unpadded(net)
    assert method_of(wrapped).shared_length == 40
    assert_equals_alone(net, wrapped, of_lengths([12, 90, 41, 40]))


def test_a_gpu_without_a_kernel_makes_one_padded_launch_for_each_layer(monkeypatch, reasons):
    net = build("mistral")
    wrapped = tb.unpadded(net)
    monkeypatch.setattr(attention, "launches_are_costly", lambda _: True)
    attention._report_padded_attention.cache_clear()
    assert_equals_alone(net, wrapped, batch(MASKS["holes"]))
    with torch.profiler.profile(acc_events=True) as profile:
        wrapped(**of_lengths([9, 5, 4, 2]))
    assert [each.name for each in profile.events()].count("aten::scaled_dot_product_attention") == 2
    (reason,) = reasons()
    assert "attention keeps its padding" in reason


def test_under_autocast_a_kernel_is_sought_for_the_lower_type(monkeypatch):
    wrapped, asked = tb.unpadded(build("llama")), set()
    monkeypatch.setattr(
        attention, "find_kernel", lambda *parts: asked.update(p.dtype for p in parts[:3])
    )
    with torch.autocast("cpu"):
        wrapped(**batch())
    assert asked == {torch.bfloat16}


def test_cudnn_s_attention_is_off_during_a_call_on_a_gpu(monkeypatch):
    net, seen = build("bert"), []
    distort(net.pooler, lambda out: seen.append(torch.backends.cuda.cudnn_sdp_enabled()) or out)
    wrapped = tb.unpadded(net)
    monkeypatch.setattr(varlen, "launches_are_costly", lambda _: True)
    seen.clear()
    with torch.nn.attention.sdpa_kernel(
        list(torch.nn.attention.SDPBackend.__members__.values())[1:]
    ):
        wrapped(**batch()), wrapped(**of_lengths([4, 4])), net(**batch())
    assert seen == [False, False, True]
