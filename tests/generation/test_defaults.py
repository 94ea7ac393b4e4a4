"""A setting comes from the client, then from the network's own files, and then from vLLM."""

import json

import pytest
import torch
import transformers
from generators import (
    BLOCK_BYTES,
    TIDYING,
    TOKENIZER,
    ask,
    byte_tokenizer,
    generated,
    network,
    text_of,
    write_generator,
)

from tritonbatch._generation.settings import Settings
from tritonbatch._generation.text import TextStream
from tritonbatch.testing import LocalModel, Request

COUNTED = {"return_num_output_tokens": [True], "return_finish_reason": [True]}
OPEN_ENDED = ask("Hello", max_tokens=None, ignore_eos=True) | COUNTED


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    net = network("llama")
    with LocalModel(write_generator(tmp_path_factory.mktemp("llama") / "m", net)) as model:
        yield net, model


def test_a_text_with_no_stated_length_runs_to_the_end_of_the_context(llama):
    answer = llama[1].infer(OPEN_ENDED)
    assert (answer["num_output_tokens"].item(), answer["finish_reason"].item()) == (155, b"length")


@pytest.mark.parametrize(
    ("stated", "options", "count"),
    [({"max_length": 30}, "", 25), ({}, f"max_state_bytes={4 * BLOCK_BYTES}", 59)],
)
def test_the_network_s_own_length_or_the_cache_ends_it_sooner(load, stated, options, count):
    net = network("llama")
    net.generation_config.update(**stated)
    assert load(net, options).infer(OPEN_ENDED)["num_output_tokens"].item() == count


@pytest.mark.parametrize("stated", [None, 3])
@pytest.mark.parametrize("settings", [{"temperature": 100}, {"top_p": 1, "temperature": 50}])
def test_sampling_keeps_every_token_unless_the_network_states_a_top_k(load, settings, stated):
    net = network("llama")
    net.generation_config.update(do_sample=True, top_k=stated)
    ranked = net(torch.tensor([TOKENIZER.encode("Hello")])).logits[0, -1].argsort(descending=True)
    best = {TOKENIZER.decode([each], skip_special_tokens=True) for each in ranked[: stated or 50]}
    answers = load(net).execute([ask("Hello", max_tokens=1, seed=n, **settings) for n in range(30)])
    assert (set(map(text_of, answers)) <= best) == bool(stated)


def test_a_seed_of_minus_one_is_no_seed(llama):
    assert len({text_of(llama[1].infer(ask("Hi", temperature=3, seed=-1))) for _ in range(3)}) == 3


def test_settings_that_ask_for_nothing_pass(llama):
    net, model = llama
    answer = model.infer(ask("Hello", logprobs=False, lora_name=None, structured_outputs=None))
    assert text_of(answer) == generated(net, "Hello")


def test_parameters_are_read_beside_sampling_parameters(llama):
    net, model = llama
    request = ask("Hello") | {"sampling_parameters": ['{"temperature": 0}']}
    answer = model.infer(Request(request, parameters={"max_tokens": 3}))
    assert text_of(answer) == generated(net, "Hello", 3)


def test_the_text_parts_of_a_message_are_joined_by_newlines(llama):
    net, model = llama
    parts = [{"type": "text", "text": each} for each in ("One", "Two")]
    request = {"messages": [json.dumps([{"role": "user", "content": parts}])]}
    answer = model.infer(request | {"sampling_parameters": ['{"max_tokens": 12}']})
    assert text_of(answer) == generated(net, "[user]One\nTwo[assistant]")


@pytest.mark.parametrize(
    ("stop", "expected"), [("<unk>", "ab"), ("b<unk>", "a"), ("x<unk>", "abc")]
)
def test_a_special_token_may_be_a_stop_string(stop, expected):
    stream, pieces = TextStream(TOKENIZER, [], Settings(stop=(stop,))), []
    for token in TOKENIZER.encode("ab<unk>c"):
        pieces += [] if stream.has_stopped else [stream.add(token)]
    assert "".join([*pieces, stream.finish()]) == expected


@pytest.mark.parametrize(
    "make",
    [byte_tokenizer, lambda: transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")],
)
def test_a_tokenizer_that_tidies_spaces_gives_its_own_text_in_a_stream(make):
    tokenizer = make()
    vars(tokenizer).update(TIDYING)
    text = "It 's late . We do n't know , and they 've left ! ' Why ' ? I 'm here " * 3
    tokens = tokenizer.encode(text, add_special_tokens=False)
    stream = TextStream(tokenizer, [], Settings())
    assert "".join([*map(stream.add, tokens), stream.finish()]) == tokenizer.decode(tokens) != text
