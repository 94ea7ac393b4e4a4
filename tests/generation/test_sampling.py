"""The sampler of a whole step, against the logits processors of transformers."""

import pytest
import torch
from generators import TOKENIZER, network

from tritonbatch._generation.prompts import JobMaker
from tritonbatch._generation.sampling import NOT_FINITE, Sampler, choose
from tritonbatch._generation.settings import Settings

PROMPT, TEXT, DRAWS = [5, 6, 7], [5, 6, 7, 9, 9, 11], 3000
SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 5},
    {"top_p": 0.6, "repetition_penalty": 1.8},
    {"temperature": 1.0, "min_p": 0.2},
    {"temperature": 2.0, "top_k": 9, "top_p": 0.7, "frequency_penalty": 1.0, "min_tokens": 5},
    {"temperature": 0, "presence_penalty": 2.0},
    {"temperature": 1.0, "top_k": 1000, "top_p": 0.001},
]


def samplers(net, all_settings):
    jobs = JobMaker(net, TOKENIZER)
    made = (Settings(max_tokens=9, seed=n, **each) for n, each in enumerate(all_settings))
    return [Sampler(jobs.job(PROMPT, None, each), net) for each in made]


@pytest.fixture
def logits():
    values = torch.randn(260, generator=torch.Generator().manual_seed(0))
    values[[2, 5, 9, 11, 40, 259]] = torch.tensor([6.0, 5.5, 6.5, 5.0, 5.2, 4.0])
    return values


@pytest.mark.parametrize("config", [{"suppress_tokens": [40, 999]}, {"typical_p": 0.5}])
def test_each_row_draws_from_the_distribution_of_generate(logits, config):
    net = network("llama")
    net.generation_config.update(**config, do_sample=True)
    rows = samplers(net, SETTINGS)
    assert {each.is_batched for each in rows[:5]} == {"typical_p" not in config}
    for row in rows:
        scores = row.scores([TEXT], logits[None].clone())[0]
        expected = scores.softmax(0) if row.warping else (scores == scores.max()).float()
        count = DRAWS if row.is_batched else DRAWS // 10
        drawn = torch.tensor(choose(logits.repeat(count, 1), [(row, TEXT)] * count))
        assert expected[drawn].all()
        assert (drawn.bincount(minlength=260) / count - expected).abs().max() < 2 / count**0.5


def test_a_row_s_token_does_not_depend_on_its_neighbours_or_on_rounding(logits):
    net = network("llama")
    together, alone = samplers(net, SETTINGS), samplers(net, SETTINGS)
    for _ in range(30):
        rounded = logits.repeat(len(SETTINGS), 1) + 1e-5 * torch.randn(len(SETTINGS), 260)
        expected = [choose(logits[None].clone(), [(each, TEXT)])[0] for each in alone]
        assert choose(rounded, [(each, TEXT) for each in together]) == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_fail_their_own_row(logits, value):
    rows = [(each, TEXT) for each in samplers(network("llama"), SETTINGS)]
    for number in range(len(rows)):
        given = logits.repeat(len(rows), 1)
        given[number, 100] = value
        failed = [n for n, token in enumerate(choose(given, rows)) if token == NOT_FINITE]
        assert failed == [number]
