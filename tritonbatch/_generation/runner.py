"""Computes one step: the tokens that each row was given, and then its next token."""

from typing import Any

import numpy as np
import torch

from .._errors import Failure
from .._networks.transfers import upload
from .cache_plan import CachePlan
from .logprobs import StepLogprobs
from .own_cache import OwnCache
from .paged import PagedCache, Run
from .rows import Drawn, Row
from .sampling import NOT_FINITE, choose

_WAIT_SECONDS = 0.002  # A step with nothing to compute waits so long for a grammar.


class Runner:
    """
    Args:
        cache: The paged keys and values, if the network can use them.
    """

    def __init__(self, net: Any, plan: CachePlan, cache: PagedCache | None) -> None:
        self._net, self._plan, self._cache = net, plan, cache

    @torch.inference_mode()  # The engine does not enter it for a model that has NumPy arrays.
    def step(self, rows: list[Row]) -> dict[str, Any]:
        """Returns what each row would say now."""
        due = [row for row in rows if row.scheduled and not row.is_idle]
        paged = [row for row in due if self._plan.is_paged(row)]
        apart = [row for row in due if not self._plan.is_paged(row)]
        if paged:
            self._step_together(paged)
        for row in apart:
            self._step_alone(row)
        for row in rows:
            row.wait_for_grammar(0 if due else _WAIT_SECONDS / len(rows))
        outputs = [row.outputs() for row in rows]
        return {name: [each[name] for each in outputs] for name in outputs[0]}

    def _step_together(self, rows: list[Row]) -> None:
        network, cache = self._plan.network, self._cache
        assert network and cache
        runs: list[Run] = []
        wanted: list[bool] = []
        ends = [self._end_of(row) for row in rows]
        for row, end in zip(rows, ends, strict=True):
            if row.source is not None and not row.cached_source_length:
                keys, values = network.source_keys(row.source)
                cache.write(row.source_block_table, keys, values)
                row.cached_source_length = keys.shape[1]
            # The first beam alone computes the blocks that all beams share.
            shared = (
                row.shared_length(cache.block_size)
                if row.beams[1:] and row.computed + 1 < row.length
                else 0
            )
            for number, (beam, table) in enumerate(zip(row.beams, row.block_tables, strict=True)):
                first = max(row.computed, shared if number else 0)
                if first < end:
                    source = (row.source_block_table, row.cached_source_length)
                    runs.append(Run(beam[first:end], first, table, *source))
                    wanted.append(end == row.length)
        logits = network.step(cache, runs, wanted)
        complete = [row for row, end in zip(rows, ends, strict=True) if end == row.length]
        for row, end in zip(rows, ends, strict=True):
            row.computed, row.scheduled = end, 0
        if complete:
            _advance(complete, logits)

    def _end_of(self, row: Row) -> int:
        """The place up to which this step computes each of the row's beams."""
        assert self._plan.network
        count = 1 if self._plan.network.gathers else max(row.scheduled // len(row.beams), 1)
        return min(row.computed + count, row.length)

    def _step_alone(self, row: Row) -> None:
        goal = min(row.computed + max(row.scheduled // len(row.beams), 1), row.length)
        while row.computed < goal:
            end = row.computed + 1 if row.own_cache else self._plan.first_tokens(row)
            cache = row.own_cache or OwnCache(self._net, row, end)
            # A call that fails leaves the cache half written, so a retry must start without it.
            row.own_cache, row.computed = None, 0
            logits = cache.logits(row, end)
            row.own_cache, row.computed = cache, end
        row.scheduled = 0
        if row.computed == row.length:
            _advance([row], logits)


def _advance(rows: list[Row], logits: torch.Tensor) -> None:
    """`logits` has one row for each beam of each of the rows."""
    draws, samplers, rivals, first = [row.draws() for row in rows], [], {}, 0
    places: list[int] = []
    for row, its_draws in zip(rows, draws, strict=True):
        for beam, sampler in its_draws:
            if sampler and row.job.rivals is not None:
                rivals[len(places)] = row.job.rivals
            places.append(first + beam)
            samplers.append((sampler, row.beams[beam]) if sampler else None)
        first += len(row.beams)
    if len(places) > len(logits):
        logits = logits.index_select(0, upload(logits.device, np.array(places))[0])
    measured = StepLogprobs(logits, rivals) if rivals else None
    tokens = choose(logits.contiguous(), samplers)
    logprobs, first = measured.of(tokens) if measured else {}, 0
    for row, its_draws in zip(rows, draws, strict=True):
        own = range(first, first := first + len(its_draws))
        if NOT_FINITE in tokens[own.start : own.stop]:
            row.failure = _failure_of([each.sampler for each in its_draws])
        else:
            drawn = [Drawn(tokens[number], logprobs.get(number)) for number in own]
            row.advance(logits[own.start : own.stop], drawn)


def _failure_of(samplers: list[Any]) -> Failure:
    for matcher in (each.matcher for each in samplers if each and each.matcher):
        if matcher.problem:
            return Failure("INVALID_ARG", matcher.problem)
    return Failure("INTERNAL", "the network's logits for this prompt are not finite")
