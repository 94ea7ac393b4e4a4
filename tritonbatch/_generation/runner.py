"""Computes one step: the tokens that each row was given, and then its next token."""

from typing import Any

import torch

from .cache_plan import CachePlan
from .own_cache import OwnCache
from .paged import PagedCache, Run
from .rows import Row
from .sampling import NOT_FINITE, choose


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
        due = [row for row in rows if row.scheduled and not row.finish_reason]
        paged = [row for row in due if self._plan.is_paged(row)]
        apart = [row for row in due if not self._plan.is_paged(row)]
        if paged:
            self._step_together(paged)
        for row in apart:
            self._step_alone(row)
        return {
            "text_output": [row.unsent_text if row.has_news else "" for row in rows],
            "token": [row.beams[0][-1] for row in rows],
            "finish_reason": [str(row.finish_reason) for row in rows],
            "num_input_tokens": [row.job.input_tokens for row in rows],
            "num_output_tokens": [row.unsent_tokens for row in rows],
            "done": [row.finish_reason is not None for row in rows],
        }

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
    samplers = [(row.sampler, beam) if row.sampler else None for row in rows for beam in row.beams]
    tokens, first = choose(logits.contiguous(), samplers), 0
    for row in rows:
        beams = slice(first, first := first + len(row.beams))
        if NOT_FINITE in tokens[beams]:
            row.failure = "the network's logits for this prompt are not finite"
        else:
            row.advance(logits[beams], tokens[beams][0])
