"""Asks a generator for texts, through the tensors of Triton's vLLM backend."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from . import bodies
from .catalog import Catalog, Kind

_COUNTS = ("finish_reason", "num_input_tokens", "num_output_tokens")
_INPUTS = ("sampling_parameters", "stream", "exclude_input_in_output")


@dataclass
class Piece:
    """What one response has added to one choice.

    Attributes:
        logprobs: For each token, a list that has its own entry and then those of its rivals.
    """

    index: int
    text: str
    finish_reason: str | None
    logprobs: list[list[dict[str, Any]]]
    calls: list[dict[str, str]]


@dataclass
class Usage:
    prompts: dict[int, int] = field(default_factory=dict)
    completion_tokens: int = 0

    def body(self) -> dict[str, int]:
        sent, made = sum(self.prompts.values()), self.completion_tokens
        return {"prompt_tokens": sent, "completion_tokens": made, "total_tokens": sent + made}


class Generation:
    """One request of a client's, which makes a request to the model for each of its prompts.

    Args:
        tensor: The name of the input that takes a prompt.
        settings: Those that the route adds to the body's own.
    """

    def __init__(
        self, body: bodies.Generation, tensor: str, prompts: Sequence[str], **settings: Any
    ) -> None:
        self.usage = Usage()
        self._body, self._tensor, self._prompts = body, tensor, prompts
        own = {name: getattr(body, name) for name in bodies.Settings.model_fields}
        self._settings = {k: each for k, each in (own | settings).items() if each is not None}
        if body.top_p == 0:  # OpenAI takes it to keep only the best token.
            self._settings["top_p"] = 1e-9
        self._finished: set[int] = set()

    async def pieces(self, catalog: Catalog, request: Request) -> AsyncGenerator[list[Piece], None]:
        """Those of each response. A reply that is not streamed has one piece for each choice."""
        body, settings = self._body, self._settings | self._cache_salt(request.state.cache_owner)
        outputs = [*_COUNTS, *["logprobs"] * ("logprobs" in settings)]
        needed = ["text_output", *outputs, *["tool_calls"] * ("tools" in settings)]
        purpose = "chats" if self._tensor == "messages" else "completions"
        model = await catalog.find(body.model, Kind(purpose, (self._tensor, *_INPUTS), needed))
        inputs: dict[str, Any] = {f"return_{name}": True for name in outputs}
        inputs = {name: each for name, each in inputs.items() if name in model.config.inputs}
        inputs |= dict(zip(_INPUTS, (json.dumps(settings), body.stream, True), strict=True))
        level = model.level(body.priority, request)
        streams = [model.client.stream(inputs | {self._tensor: p}, level) for p in self._prompts]
        async with contextlib.aclosing(_merged(streams)) as responses:
            async for number, response in responses:
                if found := self._read(number, response):
                    yield found

    def _cache_salt(self, owner: str) -> dict[str, str]:
        """No salt that the holder of one key can choose equals any of another key's."""
        salt = self._body.cache_salt or self._body.prompt_cache_key
        if owner:
            salt = hashlib.sha256(f"{owner}:{salt}".encode()).hexdigest()
        return {"cache_salt": salt} if salt else {}

    def _read(self, number: int, response: Mapping[str, Any]) -> list[Piece]:
        columns = {name: each.ravel().tolist() for name, each in response.items()}
        self.usage.prompts[number] = columns["num_input_tokens"][0]
        self.usage.completion_tokens += sum(columns["num_output_tokens"])
        pieces, texts = [], columns["text_output"]
        for place, (text, reason) in enumerate(zip(texts, columns["finish_reason"], strict=True)):
            if (index := number * len(texts) + place) in self._finished:
                continue
            logprobs, calls = (
                (json.loads(columns[name][place]) if name in columns else None) or []
                for name in ("logprobs", "tool_calls")
            )
            ending = None if reason == b"None" else reason.decode()
            if ending:
                self._finished.add(index)
            if text or ending or logprobs:
                entries = [list(each.values()) for each in logprobs]
                pieces.append(Piece(index, text.decode(), ending, entries, calls))
        return pieces


async def _merged(streams: Sequence[Any]) -> AsyncGenerator[tuple[int, Any], None]:
    """The responses of all the streams as they come, each with its stream's number."""
    if len(streams) == 1:  # A task for each response would only cost time.
        async with contextlib.aclosing(streams[0]):
            async for response in streams[0]:
                yield 0, response
        return
    waiting = {asyncio.ensure_future(anext(each, None)): n for n, each in enumerate(streams)}
    try:
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                number = waiting.pop(task)
                if (response := task.result()) is not None:
                    waiting[asyncio.ensure_future(anext(streams[number], None))] = number
                    yield number, response
    finally:
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        for each in streams:
            await each.aclose()
