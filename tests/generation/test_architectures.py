"""Networks that are unlike Llama get the tokens of `generate()`, or are refused at load."""

import peft
import pytest
import torch
import transformers
from generators import COMMON, TWO_PARTS, ask, generated, network, text_of
from small_networks import SIZES, build

import tritonbatch as tb
from tritonbatch._errors import ConfigError

SHORT, LONG = "abc def ghi jk lm", "abcd " * 16
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


def assert_like_generate(model, net, prompts, count=12):
    answers = model.execute([ask(each, max_tokens=count) for each in prompts])
    assert list(map(text_of, answers)) == [generated(net, each, count) for each in prompts]


def test_a_sliding_window_in_a_nested_config_holds_far_into_a_row(load, steps):
    torch.manual_seed(0)
    text = SIZES | COMMON | {"head_dim": 8, "num_key_value_heads": 2, "sliding_window": 24}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"intermediate_size": 16, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    net = transformers.Gemma3ForConditionalGeneration(config).eval()
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model = load(net)
    steps.clear()
    assert_like_generate(model, net, [SHORT, LONG], 30)
    assert max(map(len, steps)) == 2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("phi3", {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE}),
        (
            "phimoe",
            {
                "num_key_value_heads": 2,
                "num_local_experts": 3,
                "rope_parameters": LONG_ROPE
                | {"original_max_position_embeddings": 64, "short_mscale": 1.0, "long_mscale": 2.0},
            },
        ),
    ],
)
def test_a_row_that_rescales_positions_changes_no_other(load, kind, settings):
    net = network(kind, **settings)
    assert_like_generate(load(net), net, [SHORT, LONG])


def test_a_scale_that_grows_with_the_position(load):
    sizes = {"head_dim": 8, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    net = network("llama4_text", **sizes, floor_scale=550, attn_scale=3.0, no_rope_layers=[0, 0])
    assert_like_generate(load(net), net, [SHORT, "abcd " * 120])


def test_experts_with_a_capacity_give_each_row_its_own(load):
    sizes = {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 1}
    sizes |= {"num_experts": 2, "expert_capacity": 2, "num_sparse_decoder_layers": 2}
    net = build("switch_transformers", "ForSeq2SeqLM", **sizes, vocab_size=260)
    assert_like_generate(load(net), net, [SHORT, "a", "Hello there", "xyz", "Good day", "b c"])


ODD = {
    "rwkv": {"attention_hidden_size": 32},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 16},
    "moshi": {"ffn_dim": 48, "num_key_value_heads": 4},
    "xlnet": {"d_head": 8, "d_inner": 48},
    "gemma2": {"head_dim": 8, "num_key_value_heads": 2, "sliding_window": 8},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ODD)
def test_an_odd_network_gets_the_tokens_of_generate_or_is_refused(load, kind):
    net = build(kind, "ForCausalLM", vocab_size=260, **ODD[kind])
    try:
        model = load(net)
    except ConfigError as error:
        assert (kind != "gemma2", "cannot be served step by step" in str(error)) == (True, True)
    else:
        assert_like_generate(model, net, [SHORT, "a", "Hello there"])


@pytest.mark.parametrize(("kind", "task"), [("t5", "SEQ_2_SEQ_LM"), ("llama", "CAUSAL_LM")])
def test_a_network_under_peft_is_served_with_its_adapter(load, tmp_path, kind, task):
    plain = network(kind)
    settings = peft.LoraConfig(task_type=task, init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(network(kind), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    wrap = f"        self.net = peft.PeftModel.from_pretrained(self.net, '{tmp_path}/adapter')"
    model = load(plain, more=f"        import peft\n{wrap}")
    expected = [generated(adapted.get_base_model(), each) for each in (SHORT, "Hello")]
    assert list(map(text_of, model.execute([ask(SHORT), ask("Hello")]))) == expected
    assert expected != [generated(plain, each) for each in (SHORT, "Hello")]


def test_adapter_names_choose_each_row_s_adapter_in_an_optimized_network(inference):
    settings = peft.LoraConfig(init_lora_weights=False)
    net = peft.get_peft_model(build("bert"), settings).eval()
    inputs = {
        "input_ids": torch.tensor([[5, 6, 7]] * 2),
        "attention_mask": torch.tensor([[1, 1, 0]] * 2),
    }
    inputs["adapter_names"] = ["default", "__base__"]
    found, expected = (each(**inputs).last_hidden_state[:, :2] for each in (tb.optimized(net), net))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(*found)


@pytest.mark.parametrize(
    ("kind", "tokenizer", "language", "argument"),
    [
        ("m2m_100", "NllbTokenizer", "fra_Latn", "forced_bos_token_id"),
        ("mbart", "MBart50Tokenizer", "fr_XX", "forced_bos_token_id"),
        ("mbart", "MBartTokenizer", "fr_XX", "decoder_start_token_id"),
    ],
)
def test_language_names_a_translator_s_target(load, kind, tokenizer, language, argument):
    net = build(kind, "ForSeq2SeqLM", **COMMON | TWO_PARTS | {"vocab_size": 300})
    made = getattr(transformers, tokenizer)()
    more = f"""
        self.tokenizer = transformers.{tokenizer}()

    def postprocess(self, outputs, batch):
        self.tokens = [*getattr(self, "tokens", ()), *outputs["token"]]
        return outputs
"""
    model = load(net, more=more)
    model.infer(ask("Hi", language=language, max_tokens=6))
    target = {argument: made.convert_tokens_to_ids(language)}
    expected = net.generate(**made("Hi", return_tensors="pt"), max_new_tokens=6, **target)
    assert model.model.tokens == expected[0, 1:].tolist()
    (refused,) = model.execute([ask("Hi", language="Klingon")])
    assert (refused.code, language in refused.message) == ("INVALID_ARG", True)
