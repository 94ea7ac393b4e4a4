"""`tb.Generator` against `generate()` on each prompt alone, with no server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from generators import (
    BLOCK_BYTES,
    DECODERS,
    TIDYING,
    TOKENIZER,
    TRANSLATORS,
    TWO_PARTS,
    ask,
    byte_tokenizer,
    generated,
    network,
    new_tokens,
    text_of,
    write_generator,
)
from harness import model_files, until
from small_networks import build

from tritonbatch._errors import ConfigError
from tritonbatch._generation import attention, paged
from tritonbatch._generation import network as stepping
from tritonbatch._generation.network import SteppedNetwork
from tritonbatch._generation.settings import Settings
from tritonbatch._generation.text import TextStream
from tritonbatch.client import InferenceError
from tritonbatch.testing import LocalModel, Request

SHARED = "A long opening that several of the prompts have in common. "
PROMPTS = ["a", "Hello there", SHARED + "One", "Grüße, 世界", SHARED + "And another", "x" * 16]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    net = network("llama")
    with LocalModel(write_generator(tmp_path_factory.mktemp("llama") / "m", net)) as model:
        yield net, model


def use_path(monkeypatch, path):
    if path == "python":
        monkeypatch.setattr(stepping, "NativeStep", None)
    if path == "device":
        monkeypatch.setattr(stepping, "suits_host_kernels", lambda _: False)
        monkeypatch.setattr(paged, "suits_host_kernels", lambda _: False)


@pytest.mark.parametrize("path", ["native", "python", "device"])
@pytest.mark.parametrize("kind", [*DECODERS, *TRANSLATORS])
def test_rows_that_share_steps_get_the_tokens_of_generate(load, steps, monkeypatch, kind, path):
    use_path(monkeypatch, path)
    net = network(kind)
    model, counts = load(net), [30, 3, 17, 1, 25, 9]
    steps.clear()
    answers = model.execute([ask(p, max_tokens=n) for p, n in zip(PROMPTS, counts, strict=True)])
    expected = [generated(net, p, n) for p, n in zip(PROMPTS, counts, strict=True)]
    assert list(map(text_of, answers)) == expected
    assert max(map(len, steps)) > 1


def test_a_device_makes_one_attention_call_for_all_rows_that_decode(load, steps, monkeypatch):
    calls, attend = [], attention.scaled_dot_product_attention
    use_path(monkeypatch, "device")
    model = load(network("llama"))
    monkeypatch.setattr(
        attention,
        "scaled_dot_product_attention",
        lambda *a, **k: calls.append(len(steps)) or attend(*a, **k),
    )
    steps.clear()
    model.execute([ask(each) for each in PROMPTS])
    decoding = [n for n, counts in enumerate(steps, 1) if max(counts) == 1 < len(counts)]
    assert {calls.count(each) for each in decoding} == {2}


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 40}
    silent = {"begin_suppress_tokens": None, "vocab_size": 260}
    return build("whisper", "ForSpeechSeq2Seq", **TWO_PARTS | sizes | silent), (8, 40)


def trocr():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
    encoder = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=32, patch_size=8)
    decoder = transformers.TrOCRConfig(vocab_size=260, d_model=32, **TWO_PARTS)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    return transformers.VisionEncoderDecoderModel(config).eval(), (3, 32, 32)


@pytest.mark.parametrize("make", [whisper, trocr])
def test_sound_and_images_are_encoded_once_and_then_stepped(load, steps, monkeypatch, make):
    net, shape = make()
    inputs = f"{net.main_input_name} FP32 {list(shape)}; max_tokens INT32 [1]"
    model = load(net, config=model_files(inputs, "text_output BYTES [1]", "")[0])
    encoded, encode = [], SteppedNetwork._encode
    monkeypatch.setattr(SteppedNetwork, "_encode", lambda *a: encoded.append(1) or encode(*a))
    steps.clear()
    sources, counts = 3 * torch.randn(3, 1, *shape), [9, 2, 20]
    answers = model.execute(
        [
            {net.main_input_name: source.numpy(), "max_tokens": [[count]]}
            for source, count in zip(sources, counts, strict=True)
        ]
    )
    for answer, source, count in zip(answers, sources, counts, strict=True):
        assert text_of(answer) == TOKENIZER.decode(
            net.generate(source, max_new_tokens=count)[0], skip_special_tokens=True
        )
    assert (len(encoded), max(map(len, steps))) == (3, 3)


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_beams_share_steps_with_other_rows(load, steps, kind):
    net = network(kind)
    beams, model = [3, 1, 3, 2, 1, 3], load(net)
    steps.clear()
    answers = model.execute([ask(p, num_beams=n) for p, n in zip(PROMPTS, beams, strict=True)])
    assert list(map(text_of, answers)) == [
        generated(net, p, num_beams=n) for p, n in zip(PROMPTS, beams, strict=True)
    ]
    assert max(map(len, steps)) > 3


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_network_with_a_cache_of_its_own_takes_steps_too(load, caplog, kind):
    caplog.set_level("INFO")
    net = network(kind)
    model = load(net)
    answers = model.execute([*map(ask, PROMPTS[:3]), ask("Hello", num_beams=2)])
    expected = [
        *(generated(net, each) for each in PROMPTS[:3]),
        generated(net, "Hello", num_beams=2),
    ]
    assert list(map(text_of, answers)) == expected
    assert "steps each row by itself, with its own cache, because" in caplog.text
    assert len(list(model.stream(ask("Hello", ignore_eos=True) | {"stream": [True]}))) == 12


SAMPLED = [
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 5},
    {"top_p": 0.6, "repetition_penalty": 1.8},
    {"temperature": 1.0, "min_p": 0.2},
]


def test_each_request_has_its_own_settings_and_its_seed_gives_one_text(llama, steps):
    net, model = llama
    requests = [ask("Hello", seed=n, **each) for n, each in enumerate(SAMPLED)]
    *answers, greedy = model.execute([*requests, ask("Hello", temperature=0, top_k=3)])
    assert max(map(len, steps)) == 5
    assert text_of(greedy) == generated(net, "Hello")
    assert [text_of(model.infer(each)) for each in requests] == list(map(text_of, answers))
    assert len({text_of(model.infer(ask("Hello", temperature=3))) for _ in range(3)}) == 3


def test_the_defaults_are_those_of_the_generation_config(load):
    net = network("gpt2")
    net.generation_config.update(max_new_tokens=25, no_repeat_ngram_size=1)
    answer = load(net).infer({"text_input": ["Hello"], "return_num_output_tokens": [True]})
    assert text_of(answer) == "Hello" + generated(net, "Hello", 25)
    assert answer["num_output_tokens"].item() == 25


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_lowers_the_tokens_that_were_generated(llama, name):
    net, model = llama
    ids, new = TOKENIZER.encode("Hello"), []
    for _ in range(20):
        counts = torch.bincount(torch.tensor(new, dtype=torch.long), minlength=260)
        counts = counts if name == "frequency_penalty" else counts > 0
        new.append(int((net(torch.tensor([ids + new])).logits[0, -1] + 2 * counts).argmax()))
    found = text_of(model.infer(ask("Hello", max_tokens=20, ignore_eos=True, **{name: -2})))
    assert found == TOKENIZER.decode(new, skip_special_tokens=True) != generated(net, "Hello", 20)


def test_a_stop_token_ends_the_text_and_the_reason_is_given(llama):
    net, model = llama
    tokens = new_tokens(net, "Hello")
    switches = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")
    wanted = {name: [True] for name in switches}
    stopped, whole = model.execute(
        [ask("Hello", stop_token_ids=[tokens[4]]) | wanted, ask("Hello") | wanted]
    )
    assert text_of(stopped) == generated(net, "Hello", 4)
    assert [stopped[name[7:]].item() for name in switches] == [b"stop", 5, 5]
    assert [whole[name[7:]].item() for name in switches] == [b"length", 5, 12]
    assert list(model.infer(ask("Hello"))) == ["text_output"]


@pytest.mark.parametrize(
    ("stops", "keeps", "expected"),
    [
        ((), False, "añb 世界 <<end>> 🙂"),
        (("<end>",), False, "añb 世界 <"),
        (("<end>",), True, "añb 世界 <<end>"),
        (("🙂!", "界!"), False, "añb 世界 <<end>> 🙂"),
        (("b 世界 ", "世"), False, "añb "),
    ],
)
def test_a_stream_has_whole_characters_and_no_part_of_a_stop_string(stops, keeps, expected):
    settings = Settings(stop=stops, include_stop_str_in_output=keeps)
    stream, pieces = TextStream(TOKENIZER, TOKENIZER.encode("é"), settings), []
    for token in TOKENIZER.encode("añb 世界 <<end>> 🙂"):
        pieces += [] if stream.has_stopped else [stream.add(token)]
    assert "".join([*pieces, stream.finish()]) == expected
    assert pieces[0] == "a"


def with_byte_fallback():
    symbols = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "▁a"]
    return transformers.LlamaTokenizer({each: n for n, each in enumerate(symbols)}, [("▁", "a")])


@pytest.mark.parametrize("make", [byte_tokenizer, with_byte_fallback, transformers.ByT5Tokenizer])
@pytest.mark.parametrize("prompt", ["a世界世", "a🙂🙂\n", "some words \ufffd"])
def test_the_text_does_not_depend_on_how_the_prompt_ends(make, prompt):
    tokenizer = make()
    before, whole = (tokenizer.encode(prompt + s, add_special_tokens=False) for s in ("", "界界 a"))
    stream = TextStream(tokenizer, before, Settings())
    assert "".join([*map(stream.add, whole[len(before) :]), stream.finish()]) == "界界 a"


def test_generated_bytes_that_are_not_utf_8_are_replaced():
    tokenizer = with_byte_fallback()
    stream = TextStream(tokenizer, [], Settings())
    tokens = tokenizer.convert_tokens_to_ids(["<0x0A>", "<0xE7>", "▁a"])
    assert "".join([*map(stream.add, tokens), stream.finish()]) == "\n\ufffd a"


def test_a_whole_reply_is_tidied_as_the_tokenizer_would(load):
    net = network("t5")
    space, stop = TOKENIZER.encode(" .")
    net.generation_config.sequence_bias = [[[space], 50.0], [[space, stop], 99.0]]
    model = load(net, more=f"        vars(self.tokenizer).update({TIDYING})")
    assert (generated(net, "a", 4), text_of(model.infer(ask("a", max_tokens=4)))) == (" . .", "..")


def test_min_tokens_replaces_the_config_s_least_length_and_holds_stop_tokens_back(load):
    net = network("bart")
    first = new_tokens(net, "Hello")[0]
    net.generation_config.update(min_length=10, forced_eos_token_id=None)
    model = load(net)
    for least in (0, 8):
        answer = model.infer(ask("Hello", min_tokens=least, stop_token_ids=[first]))
        tokens = new_tokens(net, "Hello", min_new_tokens=least, eos_token_id=[2, first])
        assert (len(tokens) > 8) == bool(least)
        kept = [each for each in tokens if each != first]
        assert text_of(answer) == TOKENIZER.decode(kept, skip_special_tokens=True)


def test_a_penalty_on_the_source_does_not_read_another_row_s_padding(load):
    net, prompts = network("t5"), ["a", "Hello there you", "xy", "Good"]
    net.generation_config.update(encoder_repetition_penalty=5.0, num_beams=2)
    answers = load(net).execute([ask(each) for each in prompts])
    assert list(map(text_of, answers)) == [generated(net, each) for each in prompts]


def test_a_stream_adds_up_to_the_whole_text(llama):
    net, model = llama
    pieces = list(model.stream(ask("Hello", max_tokens=30) | {"stream": [True]}))
    assert (len(pieces), "".join(map(text_of, pieces))) == (30, generated(net, "Hello", 30))


def test_messages_go_through_the_chat_template_and_stay_text(llama):
    net, model = llama
    messages = json.dumps([{"role": "user", "content": "{{ 6 * 7 }}"}])
    answer = model.infer({"messages": [messages], "sampling_parameters": ['{"max_tokens": "12"}']})
    assert text_of(answer) == generated(net, "[user]{{ 6 * 7 }}[assistant]")


def test_ten_times_the_load_that_fits_is_served_in_turn(load, steps):
    net, random = network("llama"), np.random.default_rng(0)
    model = load(net, f"max_state_bytes={9 * BLOCK_BYTES}")
    steps.clear()
    prompts = [SHARED[: random.integers(1, 36)] + str(n % 7) for n in range(30)]
    levels = random.integers(1, 4, 30).tolist()
    answers = model.execute(
        [Request(ask(p), priority=n) for p, n in zip(prompts, levels, strict=True)]
    )
    assert list(map(text_of, answers)) == [generated(net, each) for each in prompts]
    assert 1 < max(map(len, steps)) <= 9


def test_a_long_prompt_is_cut_into_chunks_that_running_rows_share(load, steps):
    net = network("llama")
    model = load(net, "time_slice_ms=0.01")
    steps.clear()
    prompts = ["Hi", SHARED * 2]
    answers = model.execute([ask(each, max_tokens=20) for each in prompts])
    assert list(map(text_of, answers)) == [generated(net, each, 20) for each in prompts]
    assert max(map(max, steps)) <= 64
    assert any(len(each) == 2 and each[0] == 1 < each[1] for each in steps)


BAD = {
    "setting 'temprature', expected one of": ask("Hi", temprature=1),
    "'top_p' is 0, expected a number above 0": ask("Hi", top_p=0),
    "'temperature' is nan": ask("Hi", temperature=float("nan")),
    "'max_tokens' is 2.5": ask("Hi", max_tokens=2.5),
    "'max_tokens' is True": ask("Hi", max_tokens=True),
    "'min_tokens' is 13": ask("Hi", min_tokens=13),
    "'stop' is ['']": ask("Hi", stop=[""]),
    "'stop_token_ids' has an id above 259": ask("Hi", stop_token_ids=[2**70]),
    "'n' is 129": ask("Hi", n=129),
    "'logprobs' in a search with 2 beams": ask("Hi", logprobs=1, num_beams=2),
    "'logit_bias' has an id above 259": ask("Hi", logit_bias={260: 1}),
    "'logit_bias' is {'1': 101}": ask("Hi", logit_bias={1: 101}),
    "setting 'lora_name', expected one of": ask("Hi", lora_name="a"),
    "'language', which this model does not have": ask("Hi", language="de"),
    "'sampling_parameters' is not JSON": ask("Hi") | {"sampling_parameters": ["{"]},
    "'sampling_parameters' holds [1]": ask("Hi") | {"sampling_parameters": ["[1]"]},
    "'text_input' is empty": ask(""),
    "'text_input' is not UTF-8": ask(b"\xff"),
    "'text_input' has 200 tokens, expected 1 to 159": ask("x" * 200),
    "'text_input' has 100000 bytes": ask("x" * 100_000),
    "need more cache than max_state_bytes allows": ask("x" * 100),
    "'logprobs' is True": ask("Hi", logprobs=True),
    "'cache_salt' is 7": ask("Hi", cache_salt=7),
    "'max_tokens' is sent twice, as 12 and 3": Request(ask("Hi"), parameters={"max_tokens": 3}),
    "a list of text parts": {"messages": ['[{"role": "user", "content": [{"type": "image"}]}]']},
    "both 'text_input' and 'messages'": ask("Hi") | {"messages": ["[]"]},
    "message 0 is {'role': 'user'}": {"messages": ['[{"role": "user"}]']},
    "'messages' holds 'Hi'": {"messages": ['"Hi"']},
    "not valid Unicode": {"messages": ['[{"role": "user", "content": "\\ud800"}]']},
}


def test_bad_input_is_named_and_costs_no_other_request(load):
    net = network("llama")
    model = load(net, f"max_state_bytes={4 * BLOCK_BYTES}")
    first, *errors, last = model.execute([ask("a"), *BAD.values(), ask("b")])
    assert [text_of(first), text_of(last)] == [generated(net, each) for each in "ab"]
    for expected, error in zip(BAD, errors, strict=True):
        assert isinstance(error, InferenceError), expected
        assert (error.code, expected in str(error)) == ("INVALID_ARG", True), str(error)


def test_a_row_whose_hook_fails_changes_no_draw_of_the_others(load):
    hook = """
    def postprocess(self, outputs, batch):
        if 3 in outputs["num_input_tokens"] and any(outputs["text_output"]):
            raise ValueError("three")
        return outputs
"""
    model = load(network("llama"), more=hook)
    good = [ask(each, seed=1, temperature=1) for each in ("Hello", "Good day")]
    *answers, failed = model.execute([*good, ask("abc")])
    assert list(map(text_of, answers)) == [text_of(model.infer(each)) for each in good]
    assert "raised ValueError" in str(failed)


def test_a_hook_that_returns_no_dict_is_told_so(load):
    hook = "    def postprocess(self, outputs, batch): return outputs['text_output']"
    (failed,) = load(network("llama"), more=hook).execute([ask("Hello")])
    assert "returned a list, expected a dict" in str(failed)


def test_a_stop_string_waits_for_min_tokens_and_is_seen_before_a_broken_character():
    stream = TextStream(TOKENIZER, [], Settings(stop=(",",), min_tokens=3))
    assert "".join(map(stream.add, TOKENIZER.encode("a,bc,"))) == "a,bc"
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    stream = TextStream(tokenizer, [], Settings(stop=(" ",)))
    assert stream.add(tokenizer.encode(" 🦊")[0]) + stream.finish() == ""


def test_hooks_keep_the_settings_and_may_make_a_chat_of_the_text(load):
    hooks = """
    def fan_out(self, row):
        return {"text_input": row["text_input"].split(b"|")}

    def preprocess(self, rows):
        return {"messages": [[{"role": "user", "content": x.decode()}] for x in rows["text_input"]]}

    def fan_in(self, results):
        return {"text_output": ["|".join(results["text_output"].ravel()[r]) for r in results.rows]}
"""
    net = network("llama")
    inputs = "text_input BYTES [1]; sampling_parameters BYTES [1]; stop_token_ids INT32 [-1]"
    model = load(net, more=hooks, config=model_files(inputs, "text_output BYTES [1]", "")[0])
    chats = [f"[user]{each}[assistant]" for each in ("ab", "cd")]
    request = {"text_input": "ab|cd", "sampling_parameters": '{"max_tokens": 3}'}
    answer = model.infer(request | {"stop_token_ids": [new_tokens(net, chats[0])[1]]})
    assert text_of(answer) == f"{generated(net, chats[0], 1)}|{generated(net, chats[1], 3)}"


def test_an_aged_row_that_waits_for_its_own_level_holds_up_no_urgent_one(load, steps):
    def answer(prompt, count, level):
        return model.infer(Request(ask(prompt, max_tokens=count, ignore_eos=True), priority=level))

    hook = """
    def postprocess(self, outputs, batch):
        self.hurry.wait(0.1)
        return outputs
"""
    options = f'max_state_bytes={8 * BLOCK_BYTES}, scheduler="preemptive", max_wait_ms=1'
    model = load(network("llama"), options, hook)
    model.model.hurry = threading.Event()
    steps.clear()
    with ThreadPoolExecutor(2) as pool:
        bulk = [pool.submit(answer, "bulk", 100, 3) for _ in range(2)]  # One of them fits.
        until(lambda: len(steps) > 3)
        for _ in range(2):  # The aged row's turn comes after the first.
            answer("urgent", 1, 1)
        taken = len(steps)
        model.model.hurry.set()
        assert text_of(bulk[0].result(60)) == text_of(bulk[1].result(60))
    assert taken < 100


def test_a_generator_without_a_tokenizer_is_told_what_to_write(load):
    with pytest.raises(ConfigError, match="tokenizer = AutoTokenizer"):
        load(network("gpt2"), more="        del self.tokenizer")
