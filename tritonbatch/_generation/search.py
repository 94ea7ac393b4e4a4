"""Chooses a row's next token from its logits: the best, a sampled one, or by beam search."""

import functools
import os
from typing import Any, NamedTuple

import torch
from transformers import LogitsProcessorList, WhisperTimeStampLogitsProcessor

from .prompts import Job

_NO_SCORE = -1e9  # That of a beam that only repeats the first, before the search has branched.


class Sampler:
    """Applies the logits processors that `generate()` would, and draws with the row's own seed."""

    def __init__(self, job: Job, net: Any) -> None:
        self._job, self._net = job, net

    @property
    def is_plain(self) -> bool:
        """Whether the next token is simply the one with the highest logit."""
        return not (self._job.config.do_sample or self._processors)

    def scores(self, texts: list[list[int]], logits: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self._processors(torch.tensor(texts, device=logits.device), logits)
        return scores

    def best(self, scores: torch.Tensor, count: int) -> list[int]:
        """The places of so many scores: the highest, or else drawn ones."""
        if not self._job.config.do_sample:
            return (
                list(scores.topk(count).indices.tolist()) if count > 1 else [int(scores.argmax())]
            )
        drawn = torch.multinomial(scores.softmax(-1), count, generator=self._random)
        return list(drawn[scores[drawn].argsort(descending=True)].tolist())

    @functools.cached_property
    def _random(self) -> torch.Generator:
        random, seed = torch.Generator(self._net.device), self._job.settings.seed
        return random.manual_seed(random.seed() if seed is None else seed)

    @functools.cached_property
    def _processors(self) -> Any:
        job, config, device = self._job, self._job.config, self._net.device
        self._net._prepare_special_tokens(config, True, device)
        is_text = job.source is not None and not job.source.is_floating_point()
        source = job.source if is_text else torch.tensor([job.prompt])
        assert source is not None
        own = job.settings.penalties(len(job.prompt))
        if getattr(config, "return_timestamps", None):
            own.append(WhisperTimeStampLogitsProcessor(config, len(job.prompt)))
        return self._net._get_logits_processor(
            config,
            len(job.prompt),
            source.to(device),
            logits_processor=LogitsProcessorList(own),
            device=device,
        )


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
        places = self._sampler.best(scores, max(2, 1 + len(job.stop_ids)) * width)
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

    def _cannot_improve(self, length: int) -> bool:
        config = self._job.config
        if len(self._finished) < self._width:
            return False
        if config.early_stopping == "never" and config.length_penalty > 0:
            length = self._job.max_tokens
        best_possible = self._scores[0] / length**config.length_penalty
        return config.early_stopping is True or best_possible <= self._finished[-1].score
