"""One row's progress: its tokens so far, where their keys lie, and what it has to say."""

import concurrent.futures
import os
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from .._errors import Failure
from .blocks import Prefix
from .choices import Choice
from .logprobs import Logprob
from .prompts import Job
from .sampling import Sampler
from .search import BeamSearch


class Draw(NamedTuple):
    """A token that is to be chosen from the logits of one of a row's beams. With no sampler, the
    row needs the logits themselves."""

    beam: int
    sampler: Sampler | None


class Drawn(NamedTuple):
    token: int
    logprobs: list[Logprob] | None


class Row:
    """
    Attributes:
        beams: The prompt with what has been generated. A beam search has several, and so has a
            request for several choices, which share the prompt's keys in the same way.
        parents: For each beam, the beam that it came from, until the cache has followed.
        computed: How many tokens of each beam are in the cache.
        scheduled: How many tokens the next step is to compute. It is 0 once that is done, so a step
            that is tried again draws no other token.
        source: The encoder's input, with a row axis, if the network has an encoder.
        cached_source_length: The positions of the encoder's output in the cache, or 0.
        has_started_over: Whether what the cache holds for it is of no more use.
    """

    def __init__(self, job: Job, net: Any, tokenizer: Any) -> None:
        self.job, self._net = job, net
        self.source = job.source
        self.computed = self.scheduled = self.cached_source_length = 0
        self.has_started_over = False
        # These are the store's to keep.
        self.block_tables: list[list[int]] = []
        self.source_block_table: list[int] = []
        self.prefixes: list[Prefix] = []
        self.own_cache: Any = None
        self.cache_scope: Hashable = None
        self.allotted_tokens = 0
        self.choices = [Choice(job, tokenizer) for _ in range(job.settings.n)]
        self.failure: Failure | None = None
        self._begin(job)

    def _begin(self, job: Job) -> None:
        self.beams = [list(job.prompt)]
        self.parents: list[int] | None = None
        # These are the choices that have not ended.
        self._open = [(each, Sampler(job, self._net, n)) for n, each in enumerate(self.choices)]
        self._search = BeamSearch(job, self._open[0][1]) if job.searches else None
        self._taken = len(job.prompt)  # The tokens before this place have been turned into text.
        self._grammar = job.grammar

    @property
    def length(self) -> int:
        return len(self.beams[0])

    @property
    def is_finished(self) -> bool:
        return all([each.finish_reason for each in self.choices])

    @property
    def has_news(self) -> bool:
        """Whether it is to send a response now."""
        has_tokens = any([each.unsent_tokens for each in self.choices])
        return (self.job.streams and has_tokens) or self.is_finished

    @property
    def is_idle(self) -> bool:
        """Whether a step has nothing to compute for it, as while its grammar is being compiled."""
        return bool(self._grammar or self.failure or self.is_finished)

    def wait_for_grammar(self, seconds: float) -> None:
        if self._grammar and concurrent.futures.wait([self._grammar], seconds).done:
            matcher, self._grammar = self._grammar.result(), None
            for number, (_, sampler) in enumerate(self._open):
                sampler.matcher = matcher.copy() if number else matcher
            self.failure = Failure("INVALID_ARG", matcher.problem) if matcher.problem else None

    def outputs(self) -> dict[str, Any]:
        """Those of its first choice."""
        own = {"token": self.beams[0][-1], "num_input_tokens": self.job.input_tokens}
        return self.choices[0].outputs(self.has_news) | own | {"done": self.is_finished}

    def shared_length(self, block_size: int) -> int:
        """The tokens in the whole blocks that all beams have in common, which one computes."""
        return (
            min(len(os.path.commonprefix(self.beams)), self.length - 1) // block_size * block_size
        )

    def draws(self) -> list[Draw]:
        """At first, all choices draw from the one beam that holds the prompt."""
        if self._search:
            return [Draw(number, None) for number in range(len(self.beams))]
        last = len(self.beams) - 1
        return [Draw(min(number, last), each[1]) for number, each in enumerate(self._open)]

    def advance(self, logits: torch.Tensor, drawn: list[Drawn]) -> None:
        """Takes the logits and the outcome of each draw."""
        if self._search:
            beams, self.parents = self._search.advance(self.beams, logits)
            settled = self._search.settled(beams or self.beams)
            self.beams = [settled] if self._search.is_done else beams
            new, self._taken = settled[self._taken :], max(len(settled), self._taken)
            self._take(self.choices[0], new, self._finish_reason(settled, self._search.is_done))
            return
        before, parents = len(self.beams), [each.beam for each in self.draws()]
        if before < len(parents):
            self.beams = [list(self.beams[0]) for _ in parents]
        for (choice, sampler), beam, each in zip(self._open, self.beams, drawn, strict=True):
            beam.append(each.token)
            if each.logprobs:
                choice.add_logprobs(each.logprobs)
            is_complete = sampler.matcher and sampler.matcher.is_complete_after(each.token)
            if sampler.matcher and sampler.matcher.problem:
                self.failure = Failure("INVALID_ARG", sampler.matcher.problem)
            self._take(choice, [each.token], "stop" if is_complete else self._finish_reason(beam))
        kept = [number for number, each in enumerate(self._open) if not each[0].finish_reason]
        if kept and not len(kept) == len(parents) == before:
            self._open, self.beams = [self._open[n] for n in kept], [self.beams[n] for n in kept]
            self.parents = [parents[number] for number in kept]

    def _finish_reason(self, text: list[int], is_over: bool = False) -> str | None:
        made = len(text) - len(self.job.prompt)
        if made > 0 and text[-1] in self.job.stop_ids:
            return "stop"
        return "length" if is_over or made >= self.job.max_tokens else None

    def _take(self, choice: Choice, tokens: list[int], finish_reason: str | None) -> None:
        choice.take(tokens, finish_reason)
