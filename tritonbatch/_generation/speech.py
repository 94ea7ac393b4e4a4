"""A row of Whisper, which first listens for the language or for silence, and may go over its
recording more than once."""

import copy
import itertools
import zlib
from dataclasses import replace
from typing import Any

import torch

from .languages import UNKNOWN_LANGUAGE
from .prompts import Job
from .rows import Row
from .sampling import Sampler

_FRAMES_PER_TIMESTAMP = 2
# No speech takes more tokens than this. A text that does, and that repeats itself, is a loop.
_MOST_TOKENS_A_SECOND, _MOST_EXTRA_TOKENS = 12, 24
_RETRY_TEMPERATURES = (0.3, 0.6)


class SpeechRow(Row):
    def __init__(self, job: Job, net: Any, tokenizer: Any) -> None:
        super().__init__(job, net, tokenizer)
        self._tokenizer, self._prompt = tokenizer, list(job.prompt)
        self._first_timestamp = job.config.no_timestamps_token_id + 1
        self._heard: list[int] = []  # The tokens of this pass, if they may yet be thrown away.
        self._frames_done = 0
        self._temperatures = iter(_RETRY_TEMPERATURES)
        if UNKNOWN_LANGUAGE in job.prompt or job.settings.no_speech_threshold is not None:
            self.beams = [job.prompt[:1]]

    @property
    def sampler(self) -> Sampler | None:
        return super().sampler if self.length >= len(self._prompt) else None

    def advance(self, logits: torch.Tensor, token: int) -> None:
        if self.length >= len(self._prompt):
            return super().advance(logits, token)
        config, threshold = self.job.config, self.job.settings.no_speech_threshold
        # The token for silence comes just before the one that turns timestamps off.
        silence = logits[0].softmax(-1)[config.no_timestamps_token_id - 1]
        if threshold is not None and silence > threshold:
            self.finish_reason = "stop"
        elif UNKNOWN_LANGUAGE in self._prompt:
            languages = list(config.lang_to_id.values())
            language = languages[int(logits[0, languages].argmax())]
            self._prompt[self._prompt.index(UNKNOWN_LANGUAGE)] = language
        self.beams = [list(self._prompt)]

    def _take(self, tokens: list[int], finish_reason: str | None) -> None:
        job = self.job
        if not (job.config.return_timestamps or job.settings.compression_ratio_threshold):
            return super()._take(tokens, finish_reason)
        self._heard += [each for each in tokens if each not in job.stop_ids]
        if self._is_in_a_loop(finish_reason):
            if temperature := next(self._temperatures, None):
                return self._start_over(temperature)
            super()._take(_up_to_the_first_repeat(self._words(self._heard)), "stop")
        elif finish_reason:
            self._end_pass(finish_reason)

    def _words(self, tokens: list[int]) -> list[int]:
        return [each for each in tokens if each < self._first_timestamp]

    def _is_in_a_loop(self, finish_reason: str | None) -> bool:
        threshold, words = self.job.settings.compression_ratio_threshold, self._words(self._heard)
        most = _MOST_TOKENS_A_SECOND * self.job.seconds + _MOST_EXTRA_TOKENS
        if not threshold or not (len(words) > most or finish_reason == "length"):
            return False
        text = self._tokenizer.decode(words).encode()
        return len(text) > threshold * len(zlib.compress(text))

    def _end_pass(self, finish_reason: str) -> None:
        """Two timestamps in a row end a segment. If more follows the last such pair, the network
        has broken off, and hears the rest of the recording again from there."""
        assert self.job.source is not None
        is_time = [each >= self._first_timestamp for each in self._heard]
        pairs = [n for n, pair in enumerate(itertools.pairwise(is_time)) if all(pair)]
        kept, frames = self._heard, 0
        if pairs and is_time[-2:] != [False, True]:
            kept = self._heard[: pairs[-1]]
            frames = (self._heard[pairs[-1]] - self._first_timestamp) * _FRAMES_PER_TIMESTAMP
        self._frames_done += frames
        goes_on = frames and self._frames_done < self.job.source.shape[-1]
        super()._take(self._words(kept), None if goes_on else finish_reason)
        if goes_on:
            rest = self.job.source[..., self._frames_done :]
            self.source = torch.nn.functional.pad(rest, (0, self._frames_done))
            self._start_over()

    def _start_over(self, temperature: float | None = None) -> None:
        job = replace(self.job, prompt=self._prompt)
        if temperature:
            config = copy.copy(job.config)
            vars(config).update(do_sample=True, temperature=temperature, num_beams=1)
            # The seed is fixed, so that one recording always gets one text.
            job = replace(job, config=config, settings=replace(job.settings, seed=0))
        self._begin(job)
        self._heard, self.has_started_over = [], True


def _up_to_the_first_repeat(tokens: list[int]) -> list[int]:
    """Cuts the text after the first turn of the loop in which it ends."""

    def repeated(period: int) -> int:
        pairs = zip(reversed(tokens), reversed(tokens[:-period]), strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    return tokens[: len(tokens) - max(map(repeated, range(1, len(tokens))), default=0)]
