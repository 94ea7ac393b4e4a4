"""One row's progress: its tokens so far, where their keys lie, and what it has to say."""

import os
from collections.abc import Hashable
from typing import Any

import torch

from .blocks import Prefix
from .prompts import Job
from .sampling import Sampler
from .search import BeamSearch
from .text import TextStream


class Row:
    """
    Attributes:
        beams: The prompt with what has been generated. Only a beam search has more than one.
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
        # These are what its next response will say.
        self.unsent_text, self.unsent_tokens = job.echo, 0
        self.finish_reason: str | None = None
        self.failure: str | None = None
        self._text = TextStream(tokenizer, job.prompt if job.source is None else (), job.settings)
        self._begin(job)

    def _begin(self, job: Job) -> None:
        self.beams = [list(job.prompt)]
        self.parents: list[int] | None = None
        self._sampler = Sampler(job, self._net)
        self._search = BeamSearch(job, self._sampler) if job.beams > 1 else None
        self._taken = len(job.prompt)  # The tokens before this place have been turned into text.

    @property
    def length(self) -> int:
        return len(self.beams[0])

    @property
    def has_news(self) -> bool:
        """Whether it is to send a response now."""
        return bool(self.finish_reason or (self.job.streams and self.unsent_tokens))

    def shared_length(self, block_size: int) -> int:
        """The tokens in the whole blocks that all beams have in common, which one computes."""
        return (
            min(len(os.path.commonprefix(self.beams)), self.length - 1) // block_size * block_size
        )

    @property
    def sampler(self) -> Sampler | None:
        """It chooses the next token, unless the row needs the logits themselves."""
        return None if self._search else self._sampler

    def advance(self, logits: torch.Tensor, token: int) -> None:
        """Takes the logits of each beam, and the token that its sampler has chosen."""
        if self._search:
            beams, self.parents = self._search.advance(self.beams, logits)
            settled = self._search.settled(beams or self.beams)
            self.beams = [settled] if self._search.is_done else beams
        else:
            settled = self.beams[0]
            settled.append(token)
        new, self._taken = settled[self._taken :], max(len(settled), self._taken)
        if new and new[-1] in self.job.stop_ids:
            self._take(new, "stop")
        else:
            is_full = len(settled) - len(self.job.prompt) >= self.job.max_tokens
            self._take(
                new, "length" if is_full or (self._search and self._search.is_done) else None
            )

    def _take(self, tokens: list[int], finish_reason: str | None) -> None:
        """Turns tokens that are final into text."""
        for token in tokens:
            self.unsent_tokens += 1
            self.unsent_text += "" if token in self.job.stop_ids else self._text.add(token)
            if self._text.has_stopped:
                break
        if finish_reason or self._text.has_stopped:
            self.unsent_text += self._text.finish()
            self.finish_reason = "stop" if self._text.has_stopped else finish_reason
