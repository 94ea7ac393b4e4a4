"""Several texts for one request, log probabilities and biases."""

import json

import pytest
import torch
from generators import BLOCK_BYTES, TOKENIZER, ask, generated, network, new_tokens, text_of
from harness import failed

PROMPT = "A prompt that is longer than two blocks of the cache."
LETTER = TOKENIZER.encode("a")[0]
# With these, the choices of one request end at different steps.
UNEVEN = {"temperature": 1.5, "seed": 3, "max_tokens": 30, "stop": list("abcdefghijklmnop")}


def texts(answer):
    return [each.decode() for each in answer["text_output"]]


@pytest.mark.parametrize("kind", ["llama", "t5", "mamba"])
def test_each_choice_has_the_probabilities_of_its_own_text(load, kind):
    """That holds only if every choice has read its own keys, whichever others have ended."""
    net = network(kind)
    model = load(net, f"max_state_bytes={20 * BLOCK_BYTES}" if kind == "llama" else "")
    request = ask(PROMPT, n=4, logprobs=0, **UNEVEN) | {"return_num_output_tokens": [True]}
    found, again, single = model.execute([request, request, ask(PROMPT, **UNEVEN)])
    assert texts(found) == texts(again)
    assert (len(set(texts(found))), texts(found)[0]) == (4, text_of(single))
    assert len(set(found["num_output_tokens"])) > 1
    prompt = TOKENIZER.encode(PROMPT)
    for listed in map(json.loads, found["logprobs"]):
        tokens = [int(next(iter(each))) for each in listed]
        inputs = {"input_ids": [prompt + tokens[:-1]]}
        if kind == "t5":
            inputs = {"input_ids": [prompt], "decoder_input_ids": [[1, *tokens[:-1]]]}
        with torch.no_grad():
            logits = net(**{name: torch.tensor(each) for name, each in inputs.items()}).logits
        expected = logits[0, -len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens]
        ours = [next(iter(each.values()))["logprob"] for each in listed]
        assert ours == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_pieces_of_streamed_choices_add_up(load):
    model, request = load(network("llama")), ask(PROMPT, n=3, **UNEVEN)
    pieces = list(model.stream(request | {"stream": [True], "return_finish_reason": [True]}))
    assert ["".join(each) for each in zip(*map(texts, pieces), strict=True)] == texts(
        model.infer(request)
    )
    assert set(pieces[-1]["finish_reason"]) <= {b"stop", b"length"}


def test_the_best_tokens_are_those_before_any_setting_applies(load):
    net = network("llama")
    request = ask("Hi", max_tokens=2, logprobs=3, logit_bias={LETTER: 100}, top_k=1)
    answer = load(net).infer(request | {"return_cumulative_logprob": [True]})
    first, second = json.loads(answer["logprobs"].item())
    with torch.no_grad():
        expected = net(torch.tensor([TOKENIZER.encode("Hi")])).logits[0, -1].log_softmax(-1)
    assert list(map(int, first)) == [LETTER, *expected.topk(3).indices.tolist()]
    assert [each["rank"] for each in first.values()] == [
        (expected >= expected[LETTER]).sum(),
        1,
        2,
        3,
    ]
    own = [each[str(LETTER)] for each in (first, second)]
    assert (text_of(answer), own[0]["decoded_token"], own[0]["bytes"]) == ("aa", "a", [97])
    assert answer["cumulative_logprob"].item() == pytest.approx(sum(e["logprob"] for e in own))


def test_the_bytes_of_the_tokens_make_up_the_text(load):
    answer = load(network("llama")).infer(ask("Hi", logprobs=0, max_tokens=20))
    entries = [next(iter(each.values())) for each in json.loads(answer["logprobs"].item())]
    data = bytes(byte for each in entries for byte in each["bytes"])
    assert (len(data), data.decode(errors="replace")) == (20, text_of(answer))


def test_a_bias_is_that_of_generate_and_touches_no_other_row(load):
    net = network("llama")
    best = new_tokens(net, "Hi")[0]
    biased, plain, both = load(net).execute(
        [
            ask("Hi", logit_bias={best: -100, LETTER: 1.5}),
            ask("Hi", max_tokens=None, max_completion_tokens=12),
            ask("Hi", max_completion_tokens=3),
        ]
    )
    bias = [[[best], -100.0], [[LETTER], 1.5]]
    assert text_of(biased) == generated(net, "Hi", sequence_bias=bias) != text_of(plain)
    assert text_of(plain) == generated(net, "Hi")
    failed(both, "INVALID_ARG", "'max_tokens' is sent twice")


def test_what_triton_s_own_front_end_sends_to_a_vllm_model(load):
    grammar = dict.fromkeys(("regex", "choice", "grammar", "json_object", "whitespace_pattern"))
    grammar |= {"json": '{"enum": ["yes"]}', "disable_any_whitespace": False, "_backend": None}
    usual = {"temperature": 0.7, "top_p": 1.0, "n": 1, "ignore_eos": False, "stop": []}
    usual |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "seed": 1, "min_tokens": 0}
    switches = {"stream": [False], "return_num_input_tokens": [True], "return_logprobs": [True]}
    request = ask("Hi", **usual, logprobs=1, structured_outputs=json.dumps(grammar)) | switches
    answer = load(network("llama")).infer(request)
    assert (text_of(answer), answer["num_input_tokens"].item()) == ('"yes"', 2)
    assert len(json.loads(answer["logprobs"].item())) == 5
