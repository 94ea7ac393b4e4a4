"""The step policy with the real key-value store, in seeded stories on a pretend clock.

Only the network is pretend: a step takes a fixed time and a time for each token, and a row's next
token follows from all its tokens as they lie in the cache.
"""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from tritonbatch._generation.blocks import BLOCK
from tritonbatch._generation.cache_plan import CachePlan
from tritonbatch._generation.rows import Row
from tritonbatch._generation.store import KeyValueStore
from tritonbatch._schedule.step_policy import Demand, Limits, StepPolicy
from tritonbatch._spec.options import Options
from tritonbatch._state.store import Slot

SEEDS = range(60)
FIXED, PER_TOKEN, SLICE_TOKENS, SPARE_TOKENS = 0.01, 0.001, 60, 10
LONGEST_STEP = FIXED + PER_TOKEN * SLICE_TOKENS
MAX_WAIT, LEVELS, ARRIVAL_STEPS = 0.2, 3, 250


class Entry:
    """One row, with as much of `Rows` as the store looks at."""

    def __init__(self, number, level, group, prompt, new_tokens, beams, now):
        settings = SimpleNamespace(cache_salt="one tenant")
        job = SimpleNamespace(prompt=prompt, beams=beams, source=None, settings=settings)
        vars(job).update(public_tokens=0, input_tokens=len(prompt), max_tokens=new_tokens)
        self.row = row = Row.__new__(Row)
        vars(row).update(job=job, source=None, beams=[list(prompt)], parents=None, own_cache=None)
        vars(row).update(computed=0, cached_source_length=0, allotted_tokens=0, prefixes=[])
        vars(row).update(block_tables=[], source_block_table=[], has_started_over=False)
        vars(row).update(_grammar=None, failure=None, choices=[SimpleNamespace(finish_reason=None)])
        row.cache_scope = ("salt", "one tenant")
        self.level, self.group, self.arrived = level, group, now
        self.slot = Slot(number, now, now, state=row)
        self.end, self.first_step_at = len(prompt) + new_tokens, None


class Story:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.blocks, self.most_rows = draw.choice([20, 40, 4000]), draw.choice([2, 8, 32])
        self.plan = CachePlan(longest_paged=10**6, block_bytes=1, budget=self.blocks)
        self.pool = np.full((self.blocks, BLOCK), -1)  # It holds the tokens themselves.
        signature = SimpleNamespace(options=Options())
        stats = SimpleNamespace(input_tokens=0, cached_tokens=0)
        engine = SimpleNamespace(signature=signature, device=None, stats=stats)
        cache = SimpleNamespace(
            copy_block=lambda old, new: np.copyto(self.pool[new], self.pool[old])
        )
        self.store, self.policy = KeyValueStore(self.plan, cache, engine), StepPolicy(MAX_WAIT)
        self.groups, self.flood_level = draw.choice([1, 1, 2]), draw.choice([0, 0, 1, 2])
        self.rate = draw.choice([0.02, 0.1, 0.3])
        self.entries, self.faults = [], set()
        self.now, self.numbers, self.steps = 0.0, iter(range(10**9)), 0
        self.served_at, self.lone_steps = {}, 0

    def arrive(self, level):
        draw = self.draw
        prompt = [7] * draw.choice([0, 40]) + draw.choices(range(99), k=draw.choice([1, 9, 70]))
        sizes = (draw.choice([1, 4, 60]), draw.choice([1, 1, 1, 2]))
        group = draw.randrange(self.groups)
        self.entries.append(Entry(next(self.numbers), level, group, prompt, *sizes, self.now))
        self.entries[-1].steps_before = self.steps

    def end(self, entry):
        self.store.free(entry)
        self.entries.remove(entry)

    def demand(self, entry):
        slot = entry.slot
        waiting = (entry.level, slot.number, slot.last_step, entry.group, slot.is_running)
        return Demand(*waiting, *self.store.needs(entry))

    def choose(self, demands):
        limits = Limits(self.most_rows, SLICE_TOKENS, SPARE_TOKENS, self.store.free_bytes(), True)
        return self.policy.plan(list(demands), limits, self.now)

    def compute(self, entry, count):
        row, cache = entry.row, self.pool
        entry.slot.tokens, entry.slot.is_running = count, True
        self.store.allot(entry)
        end = min(row.computed + max(count // len(row.beams), 1), row.length)
        for beam, table in zip(row.beams, row.block_tables, strict=True):
            for place in range(row.computed, end):
                cache[table[place // BLOCK], place % BLOCK] = beam[place]
            if cache[table].ravel()[:end].tolist() != beam[:end]:
                self.faults.add("a row's cache holds other tokens than its own")
        row.computed, entry.slot.calls = end, entry.slot.calls + 1
        if end == row.length:
            parents = self.draw.choices(range(len(row.beams)), k=row.job.beams)
            row.beams = [[*row.beams[parent], n] for n, parent in enumerate(parents)]
            row.parents = parents if row.job.beams > 1 else None
        self.store._publish(row)
        self.store._follow(entry)

    def step(self):
        demands = {self.demand(each): each for each in self.entries}
        if not (step := self.choose(demands)):
            return self.faults.add("nothing runs, though rows wait")
        self.look_for_idle_capacity(step, demands)
        for entry in map(demands.get, step.evicted):
            self.store.free(entry)
            entry.slot.is_running = False
        self.now, self.steps = (
            self.now + FIXED + PER_TOKEN * sum(step.tokens.values()),
            self.steps + 1,
        )
        for demand, count in step.tokens.items():
            self.compute(entry := demands[demand], count)
            entry.slot.last_step = self.served_at[entry.level] = self.now
        if self.store.used_bytes > self.blocks or len(step.tokens) > self.most_rows:
            self.faults.add("the budget is broken")
        self.look_for_starvation()
        for entry in [each for each in self.entries if each.row.length >= each.end]:
            self.end(entry)

    def look_for_idle_capacity(self, step, demands):
        """A row that could have joined at no cost must not be left out."""
        (group,) = {each.group for each in step.tokens}
        used, members = sum(step.tokens.values()), [each for each in demands if each.group == group]
        has_room = used < SPARE_TOKENS - 2 and len(members) <= self.most_rows
        has_memory = sum(each.needed_bytes for each in demands) <= self.store.free_bytes()
        left_out = [each for each in members if each not in step.tokens and not each.shared_work]
        if has_room and has_memory and left_out:
            self.faults.add("capacity is idle")

    def look_for_starvation(self):
        """The bounds are for a cache with room. A full one holds a row up until others end."""
        is_roomy = self.blocks > 1000
        for level in {each.level for each in self.entries}:
            rows = [each for each in self.entries if each.level == level]
            since = max(self.served_at.get(level, 0), rows[0].arrived)
            bound = MAX_WAIT + 2 * LEVELS * LONGEST_STEP
            if self.now - since > (bound if is_roomy else 200 * bound):
                self.faults.add(f"level {level} starves")
            # Within its level, a running row waits for at most one turn of each other row.
            waits = (self.now - each.slot.last_step for each in rows if each.slot.is_running)
            if is_roomy and max(waits, default=0) > bound * len(rows):
                self.faults.add("a running row stands still")
            is_new = not rows[0].slot.calls and self.steps - rows[0].steps_before >= 2
            if level == 1 and len(rows) == 1 and is_new and rows[0].is_first_urgent and is_roomy:
                self.faults.add("an urgent row waits for more than two steps")

    def run(self):
        for _ in range(ARRIVAL_STEPS):
            if self.draw.random() < self.rate and len(self.entries) < 40:
                self.arrive(self.draw.randint(1, LEVELS))
            if self.flood_level and sum(e.level == self.flood_level for e in self.entries) < 4:
                self.arrive(self.flood_level)
            urgent = [each for each in self.entries if each.level == 1]
            for each in urgent:
                each.is_first_urgent = getattr(each, "is_first_urgent", True) and len(urgent) == 1
            if self.entries and self.draw.random() < 0.02:
                self.end(self.draw.choice(self.entries))  # It is cancelled.
            if self.entries:
                self.step()
        while self.entries and not self.faults and self.steps < 20_000:
            self.step()
        if not self.faults and (self.entries or self.store.used_bytes):
            self.faults.add("rows or blocks are left behind")
        return self.faults


@pytest.mark.parametrize("seed", SEEDS)
def test_any_story_keeps_the_policy_s_promises(seed):
    assert Story(seed).run() == set()


def only_the_most_urgent_level_runs(choose):
    def planted(story, demands):
        level = min(each.level for each in demands)
        return choose(story, [each for each in demands if each.level == level])

    return planted


def beams_run_first_and_apart(choose):
    def planted(story, demands):
        beams = [demand for demand, entry in demands.items() if entry.row.job.beams > 1]
        return choose(story, beams or demands)

    return planted


def each_row_reserves_its_longest_text(choose):
    def planted(story, demands):
        running = [each for each in demands if each.is_running]
        waiting = sorted(demands.keys() - set(running), key=lambda each: each.seniority)
        return choose(story, running + waiting[: max(2 - len(running), 0)])

    return planted


def only_the_oldest_row_s_level_gets_turns(choose):
    def planted(story, demands):
        levels = {min(each.level for each in demands), min(demands, key=lambda e: e.number).level}
        return choose(story, [each for each in demands if each.level in levels])

    return planted


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (only_the_most_urgent_level_runs, "capacity is idle"),
        (only_the_oldest_row_s_level_gets_turns, "level 2 starves"),
        (beams_run_first_and_apart, "a running row stands still"),
        (beams_run_first_and_apart, "an urgent row waits for more than two steps"),
        (each_row_reserves_its_longest_text, "capacity is idle"),
    ],
)
def test_a_planted_starvation_is_caught(monkeypatch, plant, symptom):
    monkeypatch.setattr(Story, "choose", plant(Story.choose))
    assert any(symptom in story.run() for story in map(Story, SEEDS) if story.blocks > 1000)
