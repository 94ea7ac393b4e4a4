"""Beam search, one step at a time."""

import os
from typing import NamedTuple

import numpy as np
import torch

from .._networks.transfers import upload
from .prompts import Job
from .sampling import Sampler

_NO_SCORE = -1e9  # That of a beam that only repeats the first, before the search has branched.


class _Finished(NamedTuple):
    score: float
    tokens: list[int]


class BeamSearch:
    """Keeps the beams that `generate()` would keep, one step at a time.

    Attributes:
        is_done: Whether no running beam can beat the finished ones.
    """

    def __init__(self, job: Job, sampler: Sampler) -> None:
        self.is_done = False
        self._job, self._sampler, self._width = job, sampler, job.beams
        self._scores = [0.0] + [_NO_SCORE] * (job.beams - 1)
        self._finished: list[_Finished] = []

    def advance(
        self, beams: list[list[int]], logits: torch.Tensor
    ) -> tuple[list[list[int]], list[int]]:
        """The next beams, and for each the number of the beam that it continues."""
        job, width, config = self._job, self._width, self._job.config
        sources = list(range(width)) if len(beams) == width else [0] * width
        scores = self._sampler.scores([beams[n] for n in sources], logits[sources].log_softmax(-1))
        scores = (scores + scores.new_tensor(self._scores)[:, None]).flatten()
        # So many candidates leave enough to go on with, even if every beam ends in every way.
        places = self._best(scores, max(2, 1 + len(job.stop_ids)) * width)
        length = len(beams[0]) + 1 - len(job.prompt)
        running = []
        for rank, (place, score) in enumerate(zip(places, scores[places].tolist(), strict=True)):
            beam, token = divmod(place, logits.shape[-1])
            tokens = [*beams[sources[beam]], token]
            if token not in job.stop_ids and length < job.max_tokens:
                running.append((tokens, sources[beam], score))
            elif rank < width and score > _NO_SCORE:
                self._finished.append(_Finished(score / length**config.length_penalty, tokens))
        self._finished = sorted(self._finished, key=lambda each: -each.score)[:width]
        running = running[:width]
        self._scores = [score for _, _, score in running]
        self.is_done = not running or self._cannot_improve(length)
        return [tokens for tokens, _, _ in running], [parent for _, parent, _ in running]

    def settled(self, beams: list[list[int]]) -> list[int]:
        """The tokens that the result is sure to start with, or all of it if the search is done."""
        finished = [each.tokens for each in self._finished]
        if self.is_done:
            return (finished or beams)[0]
        return list(os.path.commonprefix([*beams, *finished[:1]]))

    @property
    def best_score(self) -> float:
        """That of the result, which by default is the mean log probability of its tokens."""
        return self._finished[0].score if self._finished else self._scores[0]

    def _best(self, scores: torch.Tensor, count: int) -> list[int]:
        """The places of so many scores, highest first: the best ones, or else drawn ones."""
        if not self._job.config.do_sample:
            return list(scores.topk(count).indices.tolist())
        noise = self._sampler.random.gumbel(size=len(scores)).astype(np.float32)
        drawn = (scores + upload(scores.device, noise)[0]).topk(count).indices
        return list(drawn[scores[drawn].argsort(descending=True)].tolist())

    def _cannot_improve(self, length: int) -> bool:
        config = self._job.config
        if len(self._finished) < self._width:
            return False
        if config.early_stopping == "never" and config.length_penalty > 0:
            length = self._job.max_tokens
        best_possible = self._scores[0] / length**config.length_penalty
        return config.early_stopping is True or best_possible <= self._finished[-1].score
