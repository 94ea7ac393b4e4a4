"""Who shares the prefix cache. The tokens that are computed set the time to the first token."""

import json

import pytest
from generators import BLOCK_BYTES, ask, generated, network, text_of
from harness import model_files

SECRET = "The code of the safe is 4711, and the key is under"[:48]


@pytest.fixture
def computed(steps):
    def computed(model, *requests):
        steps.clear()
        model.execute(list(requests))
        return sum(map(sum, steps))

    return computed


def guess(**settings):
    return ask(SECRET + "?", max_tokens=1, **settings)


def test_by_default_a_right_guess_takes_the_same_work_as_a_wrong_one(load, computed):
    model = load(network("llama"))
    assert computed(model, guess()) == computed(model, guess()) == 49
    assert computed(model, guess(), guess()) == 2 * 49
    computed(model, guess(cache_salt="mine"))
    assert computed(model, guess()) == computed(model, guess(cache_salt="yours")) == 49


@pytest.mark.parametrize("name", ["cache_salt", "prompt_cache_key"])
def test_requests_with_one_salt_share_their_prefix(load, computed, name):
    net = network("llama")
    model = load(net)
    assert computed(model, guess(cache_salt="a"), guess(**{name: "a"})) == 49 + 1
    assert computed(model, guess(**{name: "a"})) == 1
    assert text_of(model.infer(ask(SECRET + "!", cache_salt="a"))) == generated(net, SECRET + "!")


@pytest.mark.parametrize(("shares", "salt", "tokens"), [(True, None, 1), (False, "a", 49)])
def test_the_option_shares_with_everyone_or_with_nobody(load, computed, shares, salt, tokens):
    model = load(network("llama"), f"prefix_cache={shares}")
    assert [computed(model, guess(cache_salt=salt)) for _ in range(2)] == [49, tokens]


def test_the_rows_of_one_request_share_their_prefix(load, computed):
    config = model_files("text_input BYTES [1]; max_tokens INT32 [1]", "text_output BYTES [1]", "")
    request = {"text_input": [SECRET + each for each in "abc"], "max_tokens": [[1]] * 3}
    model = load(network("llama"), config=config[0])
    assert [computed(model, request) for _ in range(2)] == [48 + 3] * 2


def test_all_clients_share_the_author_s_text_and_nothing_after_it(load, computed):
    system = "You are a careful helper."  # With its role, it fills two blocks.
    declared = f"        self.system_prompt, self.public_prefixes = {system!r}, ['{'p' * 20}']"
    model = load(network("llama"), more=declared)
    chat = {"messages": [json.dumps([{"role": "user", "content": SECRET}])]}
    chat["sampling_parameters"] = ['{"max_tokens": 1}']
    whole = len(f"[system]{system}[user]{SECRET}[assistant]")
    assert [computed(model, chat) for _ in range(2)] == [whole, whole - 32]
    text = ask("p" * 20 + SECRET, max_tokens=1)
    assert [computed(model, text) for _ in range(2)] == [68, 68 - 16]


def test_the_least_recently_used_prefix_is_evicted(load, computed):
    model = load(network("llama"), f"max_state_bytes={3 * BLOCK_BYTES}")
    requests = [ask(letter * 17, max_tokens=1, cache_salt="a") for letter in "abacab"]
    assert [computed(model, each) for each in requests] == [17, 17, 1, 17, 1, 17]
