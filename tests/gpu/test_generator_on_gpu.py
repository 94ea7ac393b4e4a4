"""`tb.Generator` on a GPU, real or pretend: its tokens, and what a step may spend."""

import logging

import pytest
import torch
import transformers
from small_networks import build

from perf.direct import DirectGenerator
from tritonbatch._generation import ragged_attention, step_graphs
from tritonbatch._generation.paged import Run
from tritonbatch._generation.runner import Runner

PROMPTS = [[5], list(range(3, 40)), [9, 8, 7], list(range(90, 70, -1))]
GREEDY = {"max_tokens": 6, "ignore_eos": True}
SAMPLED = GREEDY | {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "seed": 1}
SAMPLED |= {"repetition_penalty": 1.2, "frequency_penalty": 0.5}
TWO_PARTS = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
TWO_PARTS |= {"encoder_ffn_dim": 48, "decoder_start_token_id": 0, "init_std": 0.3}
FAMILIES = {
    "llama": ({}, "CUDA graphs"),
    "gpt2": ({}, "CUDA graphs"),
    "mistral": ({"sliding_window": 9}, "CUDA graphs"),
    "bart": (TWO_PARTS | {"forced_eos_token_id": None}, "CUDA graphs"),
    "t5": ({"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 1}, "Python"),
    "llama4_text": ({"head_dim": 8, "num_key_value_heads": 2, "attention_chunk_size": 8}, "Python"),
}


@pytest.fixture(autouse=True)
def quick_loads(monkeypatch, caplog):
    monkeypatch.setattr(step_graphs, "_ROW_COUNTS", (1, 4, 32))
    monkeypatch.setattr(ragged_attention.GatheredAttention, "CAPACITIES", (512,))
    caplog.set_level(logging.INFO, "tritonbatch")


@pytest.fixture
def spent(cuda, monkeypatch):
    """For each step, the tokens of its rows and what it has counted up to the start of the next."""
    steps, step = [], Runner.step

    def watched(self, rows):
        if steps:
            names = ("syncs", "launches", "uploads", "replays", "largest_bytes")
            steps[-1] |= {name: getattr(cuda, name) for name in names}
        cuda.reset()
        steps.append({"tokens": [row.scheduled for row in rows]})
        return step(self, rows)

    monkeypatch.setattr(Runner, "step", watched)
    return steps


def network(kind, dtype=torch.float32, **settings):
    head = "ForSeq2SeqLM" if kind in ("bart", "t5") else "ForCausalLM"
    return build(kind, head, **{"max_position_embeddings": 1200} | settings).to("cuda", dtype)


def generated(net, prompt, count=6):
    ids = torch.tensor([prompt], device="cuda")
    found = net.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=count, eos_token_id=None)
    return found[0, -count:].tolist()


def decoding(steps, rows):
    return [each for each in steps[:-1] if each["tokens"] == [1] * rows][1:]


@pytest.mark.parametrize("kind", FAMILIES)
def test_rows_get_the_tokens_of_generate(cuda, kind, caplog):
    settings, way = FAMILIES[kind]
    net = network(kind, **settings)
    found = DirectGenerator(net).generate([(each, GREEDY) for each in PROMPTS])
    assert found == [generated(net, each) for each in PROMPTS]
    assert f"takes steps {'in' if way == 'Python' else 'as'} {way}" in caplog.text


@pytest.mark.parametrize("settings", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("has_graphs", [True, False])
def test_a_step_is_the_same_work_for_one_row_and_for_32(spent, settings, has_graphs, monkeypatch):
    if not has_graphs:
        monkeypatch.setattr(step_graphs, "GraphPool", None)
    model = DirectGenerator(network("llama"), "fp16", time_slice_ms=1e6)
    alone = model.generate([(PROMPTS[2], settings)])
    together = model.generate([(PROMPTS[2], settings), *[([n], settings) for n in range(3, 34)]])
    one, many = decoding(spent, 1), decoding(spent, 32)
    assert together[:1] == alone
    assert max(each["syncs"] for each in spent[:-1]) <= 2
    assert max(each["launches"] for each in many) <= 1.2 * min(each["launches"] for each in one)
    assert {each["replays"] for each in one + many} == {has_graphs}
    assert {each["uploads"] for each in one + many} == {1 if settings is GREEDY else 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_long_prompt_beside_rows_that_decode_takes_memory_for_real_tokens_only(cuda, dtype):
    runner = DirectGenerator(network("llama", dtype)).model._runner
    size, stepped = runner._cache.block_size, runner._plan.network
    runs = [Run([5], 0, [n], [], 0) for n in range(31)]
    runs.append(Run([7] * 1000, 0, list(range(31, 32 + 1000 // size)), [], 0))
    cuda.reset()
    with torch.inference_mode():
        logits = stepped.step(runner._cache, runs, [True] * 32)
        # The widest layer takes this much, and the scores would take far more.
        assert (cuda.largest_bytes <= 1031 * 48 * 4, cuda.math_attention) == (True, {})
        expected = stepped.net(torch.full((1, 1000), 7, device="cuda"))
    torch.testing.assert_close(logits[-1], expected.logits[0, -1].float(), atol=0.03, rtol=0)


def test_half_precision_reads_the_cache_in_place_if_torch_can(cuda, monkeypatch):
    def way():
        model = DirectGenerator(net)
        assert model.generate([(PROMPTS[1], GREEDY)]) == [generated(net, PROMPTS[1])]
        return model.model._runner._plan.network.way.__name__

    net = network("llama", torch.float16)
    assert way() == ("FlashAttention" if torch.__version__ >= "2.12" else "GatheredAttention")
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", None)
    assert way() == "GatheredAttention"


def test_a_row_with_nan_logits_fails_alone(cuda):
    net = network("llama")
    with torch.no_grad():
        net.model.embed_tokens.weight[98] = torch.nan
    model = DirectGenerator(net)
    good = [(PROMPTS[2], SAMPLED), ([5], GREEDY)]
    failed, beams, *others = model.generate(
        [([98], SAMPLED), ([98], SAMPLED | {"num_beams": 2}), *good]
    )
    assert ("not finite" in failed.message, "not finite" in beams.message) == (True, True)
    assert others == model.generate(good)


def test_ids_and_lengths_are_checked_against_the_tables_of_both_parts(cuda):
    parts = (build("roberta", max_position_embeddings=22), build("bert", vocab_size=120))
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        *(p.config for p in parts)
    )
    config.decoder_start_token_id, config.pad_token_id = 0, 1
    model = DirectGenerator(transformers.EncoderDecoderModel(config).to("cuda").eval())
    long, high, good = model.generate([(each, GREEDY) for each in ([5] * 21, [99], [5] * 20)])
    assert ("expected 1 to 20 tokens" in long.message, "0 to 98" in high.message) == (True, True)
    assert len(good) == 6


def test_the_cache_is_sized_from_free_memory_and_leaves_room(cuda, monkeypatch):
    def budget(free, **options):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (free, 2 * free))
        return DirectGenerator(network("llama"), **options).model._runner._plan.budget

    assert budget(8 << 20) == 4 << 20
    assert budget(80 << 30) == 256 * (1200 + 16) * 256  # No more could ever be filled.
    assert budget(8 << 20, max_state_bytes=1 << 20) == 1 << 20
