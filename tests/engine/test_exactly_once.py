"""Every request gets exactly one final response, equal to what it gets alone."""

import dataclasses
import gc
import math

import pytest
from simulation import Simulation

from tritonbatch._engine import isolation
from tritonbatch._engine.assembler import Assembler
from tritonbatch._engine.prediction import Predictor
from tritonbatch._schedule import scheduler
from tritonbatch._schedule.records import Rows
from tritonbatch._schedule.rotation import LevelRotation
from tritonbatch._state import padded
from tritonbatch._state.steps import Steps

SEEDS = range(100)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each story looks for what is left behind, which need not visit all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("driver", ["inline", "preemptive"])
def test_any_story_ends_with_the_right_answers(driver):
    codes = set()
    for seed in SEEDS:
        simulation = Simulation(seed, driver)
        assert simulation.run() == [], seed
        codes |= {getattr(each.responses[-1], "code", lambda: "OK")() for each in simulation.sent}
    assert codes >= {"OK", "INTERNAL", "INVALID_ARG", "CANCELLED"}
    assert ("UNAVAILABLE" in codes) == (driver == "preemptive")


def test_a_request_is_decoded_when_its_turn_in_a_sequence_comes():
    """The first is refused before any decoding, so only the second can start a decoding thread."""
    simulation = Simulation(644, "preemptive")
    assert (simulation.kind, simulation.decoder) == ("sequence", "built-in")
    simulation.meanwhile = lambda: None
    refused, follower = simulation.request(level=2), simulation.request(level=2)
    refused.sequence, follower.sequence = (1, False, False), (1, True, True)
    simulation.execute([refused, follower])
    simulation.wait()
    simulation.instance.stop()
    assert refused.sent.responses[0].code() == "INVALID_ARG"
    assert (follower.sent.responses[0] == simulation.alone(follower.sent, [])[0]).all()


def answers_again(original):
    return lambda self, replies, respond: (respond(replies), original(self, replies, respond))


def remembers(original):
    def ask(self, requests):
        self.asked = [*getattr(self, "asked", ()), *requests]
        return [each for each in self.asked if self._host.is_cancelled(each) and each in requests]

    return ask


def forgets_the_path(original):
    return lambda self, *span: (
        dataclasses.replace(original(self, *span), row_path=self.row_path)
        if self.count > 1
        else self
    )


def shares_the_model_s_buffer(original):
    def split(self, selection, results, call, batch):
        return original(self, selection, results, dataclasses.replace(call, is_last=True), batch)

    return split


def prepares_whatever_comes(original):
    def prepare(self, level, line, *more):
        line.ready_since = math.inf
        return original(self, level, line, *more)

    return prepare


def returning(value):
    return lambda _: lambda *_: value


@pytest.mark.parametrize(
    ("owner", "name", "plant", "driver", "symptom"),
    [
        (Assembler, "finish", answers_again, "preemptive", "2 final responses"),
        (Assembler, "ask_if_cancelled", remembers, "preemptive", "asked"),
        (Rows, "cut", forgets_the_path, "inline", "another answer"),
        (isolation, "_halve_requests", lambda f: lambda rows: f(rows)[:1], "inline", "unanswered"),
        (isolation, "_worth_halving", returning(False), "inline", "was failed"),
        (Predictor, "_split", shares_the_model_s_buffer, "inline", "another answer"),
        (Assembler, "open_requests", returning([]), "preemptive", "0 final responses"),
        (scheduler.Scheduler, "_prepare", prepares_whatever_comes, "preemptive", "starved"),
        (LevelRotation, "overdue", returning([]), "preemptive", "starved"),
        (padded.PaddedStore, "_growth", returning(0), "inline", "broke the budget"),
        (padded, "copy_value", lambda _: lambda value: value, "inline", "another answer"),
        (Steps, "free_all_but", returning(None), "inline", "left behind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, plant, driver, symptom):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    assert any(symptom in fault for seed in SEEDS for fault in Simulation(seed, driver).run())
