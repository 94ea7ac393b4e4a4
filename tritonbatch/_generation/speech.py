"""A row of Whisper, which first listens for the language or for silence, and may go over its
recording more than once."""

import copy
import itertools
import json
import statistics
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from .choices import Choice
from .languages import UNKNOWN_LANGUAGE
from .prompts import Job
from .rows import Draw, Drawn, Row

_FRAMES_PER_TIMESTAMP, _FRAMES_PER_SECOND = 2, 100
# No speech takes more tokens than this. A text that does, and that repeats itself, is a loop.
_MOST_TOKENS_A_SECOND, _MOST_EXTRA_TOKENS = 12, 24
_RETRY_TEMPERATURES = (0.3, 0.6)


class SpeechRow(Row):
    def __init__(self, job: Job, net: Any, tokenizer: Any) -> None:
        is_timed, threshold = job.config.return_timestamps, job.settings.no_speech_threshold
        super().__init__(job, net, tokenizer)
        self._tokenizer, self._prompt = tokenizer, list(job.prompt)
        self._first_timestamp = job.config.no_timestamps_token_id + 1
        self._heard: list[int] = []  # The tokens of this pass, if they may yet be thrown away.
        self._logprobs: list[float] = []
        self._segments: list[dict[str, Any]] = []
        self._frames_done, self._no_speech = 0, 0.0
        self._temperatures = iter(_RETRY_TEMPERATURES)
        self._temperature = job.config.temperature if job.config.do_sample else 0.0
        self._is_listening = UNKNOWN_LANGUAGE in job.prompt or threshold is not None or is_timed
        if self._is_listening:
            self.beams = [[job.config.decoder_start_token_id]]
        if job.is_silent and threshold is not None:
            self.choices[0].take([], "stop")

    def outputs(self) -> dict[str, Any]:
        """A recording's times count from its own start."""
        codes = getattr(self.job.config, "lang_to_id", None) or {}
        code = next((name for name, token in codes.items() if token in self._prompt), "")
        language = LANGUAGES.get(code.strip("<|>"), "") if codes else "english"
        segments = json.dumps(self._segments) if self.is_finished else "[]"
        own = {"segments": segments, "spoken_language": language, "duration": self.job.seconds}
        return super().outputs() | own

    def draws(self) -> list[Draw]:
        return [Draw(0, None)] if self._is_listening else super().draws()

    def advance(self, logits: torch.Tensor, drawn: list[Drawn]) -> None:
        if not self._is_listening:
            if self.job.config.return_timestamps and not self._search:
                # Whisper's own measure counts only the tokens that its rules for times allow.
                self._logprobs.append(float(logits[0].log_softmax(-1)[drawn[0].token]))
            return super().advance(logits, drawn)
        config, threshold = self.job.config, self.job.settings.no_speech_threshold
        # The token for silence comes just before the one that turns timestamps off.
        self._no_speech = float(logits[0].softmax(-1)[config.no_timestamps_token_id - 1])
        if threshold is not None and self._no_speech > threshold:
            self.choices[0].take([], "stop")
        elif UNKNOWN_LANGUAGE in self._prompt:
            languages = list(config.lang_to_id.values())
            language = languages[int(logits[0, languages].argmax())]
            self._prompt[self._prompt.index(UNKNOWN_LANGUAGE)] = language
        if self._prompt[0] != self.beams[0][0]:  # An earlier text goes in front of the start.
            self.computed, self.own_cache = 0, None
        self.beams, self._is_listening = [list(self._prompt)], False

    def _take(self, choice: Choice, tokens: list[int], finish_reason: str | None) -> None:
        job = self.job
        if not (job.config.return_timestamps or job.settings.compression_ratio_threshold):
            return choice.take(tokens, finish_reason)
        self._heard += [each for each in tokens if each not in job.stop_ids]
        if self._is_in_a_loop(finish_reason):
            if temperature := next(self._temperatures, None):
                return self._start_over(temperature)
            self._keep(_up_to_the_first_repeat(self._words(self._heard)), "stop")
        elif finish_reason:
            self._end_pass(finish_reason)

    def _words(self, tokens: list[int]) -> list[int]:
        return [each for each in tokens if each < self._first_timestamp]

    def _compression_ratio(self, tokens: list[int]) -> float:
        text = self._tokenizer.decode(self._words(tokens)).encode()
        return len(text) / len(zlib.compress(text))

    def _is_in_a_loop(self, finish_reason: str | None) -> bool:
        threshold, words = self.job.settings.compression_ratio_threshold, self._words(self._heard)
        most = _MOST_TOKENS_A_SECOND * self.job.seconds + _MOST_EXTRA_TOKENS
        if not threshold or not (len(words) > most or finish_reason == "length"):
            return False
        return self._compression_ratio(words) > threshold

    def _end_pass(self, finish_reason: str) -> None:
        """Two timestamps in a row end a segment. If more follows the last such pair, the network
        has broken off, and hears the rest of the recording again from there."""
        assert self.job.source is not None
        is_time = [each >= self._first_timestamp for each in self._heard]
        pairs = [n for n, pair in enumerate(itertools.pairwise(is_time)) if all(pair)]
        kept, frames, end = self._heard, 0, self.job.source.shape[-1]
        if pairs and is_time[-2:] != [False, True]:
            kept = self._heard[: pairs[-1] + 1]
            frames = (kept[-1] - self._first_timestamp) * _FRAMES_PER_TIMESTAMP
        if self.job.settings.no_speech_threshold is not None:
            end = int(min(end, self.job.seconds * _FRAMES_PER_SECOND))  # Only silence follows.
        goes_on = frames and self._frames_done + frames < end
        self._keep(kept, None if goes_on else finish_reason)
        if goes_on:
            self._frames_done += frames
            rest = self.job.source[..., self._frames_done :]
            self.source = torch.nn.functional.pad(rest, (0, self._frames_done))
            self._start_over()

    def _keep(self, tokens: list[int], finish_reason: str | None) -> None:
        self.choices[0].take(self._words(tokens), finish_reason)
        if not self.job.config.return_timestamps:
            return
        mean = self._search.best_score if self._search else statistics.fmean(self._logprobs)
        of_pass = {"temperature": self._temperature, "avg_logprob": mean}
        of_pass |= {"compression_ratio": self._compression_ratio(tokens)}
        of_pass |= {"no_speech_prob": self._no_speech}
        for start, end, words in self._timed_words(tokens):
            text = self._tokenizer.decode(words, skip_special_tokens=True)
            self._segments.append(
                {"start": start, "end": end, "text": text, "tokens": words} | of_pass
            )

    def _timed_words(self, tokens: list[int]) -> Iterator[tuple[float, float, list[int]]]:
        """Words that no timestamp follows last until the recording's end."""
        assert self.job.source is not None
        last = min(self.job.seconds, self.job.source.shape[-1] / _FRAMES_PER_SECOND)
        start, words = min(self._frames_done / _FRAMES_PER_SECOND, last), []
        for token in tokens:
            if token < self._first_timestamp:
                words.append(token)
                continue
            frames = self._frames_done + (token - self._first_timestamp) * _FRAMES_PER_TIMESTAMP
            seconds = min(frames / _FRAMES_PER_SECOND, last)
            if words:
                yield start, seconds, words
            start, words = seconds, []
        if words:
            yield start, last, words

    def _start_over(self, temperature: float | None = None) -> None:
        job = replace(self.job, prompt=self._prompt)
        if temperature:
            config = copy.copy(job.config)
            vars(config).update(do_sample=True, temperature=temperature, num_beams=1)
            # The seed is fixed, so that one recording always gets one text.
            job = replace(job, config=config, settings=replace(job.settings, seed=0))
        self._begin(job)
        self._temperature = job.config.temperature if job.config.do_sample else 0.0
        self._heard, self._logprobs, self.has_started_over = [], [], True


def _up_to_the_first_repeat(tokens: list[int]) -> list[int]:
    """Cuts the text after the first turn of the loop in which it ends."""

    def repeated(period: int) -> int:
        pairs = zip(reversed(tokens), reversed(tokens[:-period]), strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    return tokens[: len(tokens) - max(map(repeated, range(1, len(tokens))), default=0)]
