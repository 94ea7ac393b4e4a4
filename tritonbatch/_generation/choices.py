"""One of the texts that a request gets, and what its next response will say of it."""

import json
from collections.abc import Sequence
from typing import Any

from .logprobs import Logprob, described
from .prompts import Job
from .text import TextStream
from .tools import CallReader


class Choice:
    def __init__(self, job: Job, tokenizer: Any) -> None:
        self.unsent_text, self.unsent_tokens = job.echo, 0
        self.finish_reason: str | None = None
        self._job, self._tokenizer = job, tokenizer
        self._text = TextStream(tokenizer, job.prompt if job.source is None else (), job.settings)
        self._call_reader = job.tools and CallReader(job.tools, job.call_opening, tokenizer)
        self._tokens: list[int] = []
        self._calls: list[Any] = []
        self._unsent_logprobs: list[Any] = []
        self._cumulative_logprob = 0.0

    def take(self, tokens: Sequence[int], finish_reason: str | None) -> None:
        """Turns tokens that are final into text."""
        text = ""
        for token in tokens:
            self._tokens.append(token)
            self.unsent_tokens += 1
            text += "" if token in self._job.stop_ids else self._text.add(token)
            if self._text.has_stopped:
                break
        if finish_reason or self._text.has_stopped:
            text += self._text.finish()
            self.finish_reason = "stop" if self._text.has_stopped else finish_reason
        self.unsent_text += self._call_reader.add(text) if self._call_reader else text
        if self._call_reader and self.finish_reason:
            rest, self._calls = self._call_reader.finish(self._job.prompt, self._tokens)
            self.unsent_text += rest
            self.finish_reason = "tool_calls" if self._calls else self.finish_reason

    def add_logprobs(self, logprobs: list[Logprob]) -> None:
        self._cumulative_logprob += logprobs[0].logprob
        if self._job.settings.logprobs is not None:
            self._unsent_logprobs.append(described(logprobs, self._tokenizer))

    def outputs(self, is_sent: bool) -> dict[str, Any]:
        """The long ones stay empty at a step that sends no response."""
        has_logprobs = is_sent and self._job.settings.logprobs is not None
        return {
            "text_output": self.unsent_text if is_sent else "",
            "finish_reason": str(self.finish_reason),
            "num_output_tokens": self.unsent_tokens,
            "cumulative_logprob": self._cumulative_logprob,
            "logprobs": json.dumps(self._unsent_logprobs) if has_logprobs else "null",
            "tool_calls": json.dumps(self._calls) if self._calls else "[]",
        }

    def mark_sent(self) -> None:
        self.unsent_text, self.unsent_tokens, self._unsent_logprobs, self._calls = "", 0, [], []
