"""Every request gets exactly one final response, equal to what it gets alone."""

import dataclasses

import pytest
from simulation import Simulation

from tritonbatch._engine import isolation
from tritonbatch._engine.assembler import Assembler
from tritonbatch._engine.prediction import Predictor
from tritonbatch._engine.preemptive import Preemptive
from tritonbatch._engine.records import Rows

SEEDS = range(40)


@pytest.mark.parametrize("scheduler", ["inline", "preemptive"])
def test_any_story_ends_with_the_right_answers(scheduler):
    codes = set()
    for seed in SEEDS:
        simulation = Simulation(seed, scheduler)
        assert simulation.run() == [], seed
        codes |= {getattr(each, "code", "OK") for (each,) in simulation.responses.values()}
    assert codes >= {"OK", "INTERNAL", "INVALID_ARG", "CANCELLED"}
    assert ("UNAVAILABLE" in codes) == (scheduler == "preemptive")


def answers_again(original):
    return lambda self, response, respond: (respond(response), original(self, response, respond))


def forgets_the_place(original):
    return lambda self, *span: dataclasses.replace(original(self, *span), place=self.place)


def loses_a_half(original):
    return lambda rows: original(rows)[:1]


def shares_the_model_s_buffer(original):
    def split(self, selection, results, call, batch):
        return original(self, selection, results, dataclasses.replace(call, is_last=True), batch)

    return split


@pytest.mark.parametrize(
    ("owner", "name", "plant", "scheduler", "symptom"),
    [
        (Assembler, "_close", answers_again, "preemptive", "2 responses"),
        (Assembler, "ask", lambda _: lambda s, r, ask: list(filter(ask, r)), "inline", "asked"),
        (Rows, "cut", forgets_the_place, "inline", "another answer"),
        (isolation, "_halve_requests", loses_a_half, "inline", "unanswered"),
        (isolation, "_worth_halving", lambda _: lambda *_: False, "inline", "was failed"),
        (Predictor, "_split", shares_the_model_s_buffer, "inline", "another answer"),
        (Preemptive, "_fail_all", lambda _: lambda *_: None, "preemptive", "0 responses"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, plant, scheduler, symptom):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    assert any(symptom in fault for seed in SEEDS for fault in Simulation(seed, scheduler).run())
