"""The routes for chats and for plain completions."""

import contextlib
import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from . import bodies
from .generating import Generation, Piece
from .replies import ApiError, EventStream, json_reply

router = APIRouter()

_OPENING = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None, "logprobs": None}


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = bodies.Chat.read(await request.body())
    if body.top_logprobs and not body.logprobs:
        raise ApiError("got 'top_logprobs', expected it with 'logprobs': true", "top_logprobs")
    messages = [each.model_dump(exclude_none=True) for each in body.messages]
    for each in (each for each in messages if each["role"] == "developer"):
        each["role"] = "system"  # Chat templates know that role by its older name.
    generation = Generation(
        body,
        "messages",
        [json.dumps(messages, ensure_ascii=False)],
        max_completion_tokens=body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        tools=body.tools or None,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
    )

    def choice(piece: Piece) -> dict[str, Any]:
        message: dict[str, Any] = {} if body.stream else {"role": "assistant"}
        message["content"] = piece.text or (None if piece.calls else "")
        if piece.calls:
            message["tool_calls"] = [
                {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": each}
                | ({"index": number} if body.stream else {})
                for number, each in enumerate(piece.calls)
            ]
        tokens = [_chat_logprobs(each, body.top_logprobs) for each in piece.logprobs]
        logprobs = {"content": tokens} if body.logprobs else None
        return {"delta" if body.stream else "message": message, "logprobs": logprobs}

    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await _reply(request, body, generation, choice, _head("chatcmpl", kind, body))


@router.post("/v1/completions")
async def complete(request: Request) -> Response:
    body = bodies.Completion.read(await request.body())
    if body.best_of not in (None, body.n or 1):
        raise ApiError(f"'best_of' is {body.best_of}, expected it to equal 'n'", "best_of")
    if body.echo and body.logprobs is not None:
        raise ApiError("got 'echo' with 'logprobs', but a prompt's tokens have none", "echo")
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    generation = Generation(body, "text_input", prompts, logprobs=body.logprobs)
    begun: set[int] = set()
    offsets: Counter[int] = Counter()

    def choice(piece: Piece) -> dict[str, Any]:
        is_first = piece.index not in begun
        echo = prompts[piece.index // (body.n or 1)] if body.echo and is_first else ""
        begun.add(piece.index)
        logprobs: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        logprobs["text_offset"] = []
        for entries in piece.logprobs:
            logprobs["tokens"].append(entries[0]["decoded_token"])
            logprobs["token_logprobs"].append(entries[0]["logprob"])
            logprobs["top_logprobs"].append({e["decoded_token"]: e["logprob"] for e in entries})
            logprobs["text_offset"].append(offsets[piece.index])
            offsets[piece.index] += len(entries[0]["decoded_token"])
        return {"text": echo + piece.text, "logprobs": None if body.logprobs is None else logprobs}

    return await _reply(request, body, generation, choice, _head("cmpl", "text_completion", body))


def _head(prefix: str, kind: str, body: bodies.Generation) -> dict[str, Any]:
    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind}
    return head | {"created": int(time.time()), "model": body.model}


def _chat_logprobs(entries: list[dict[str, Any]], count: int) -> dict[str, Any]:
    def shown(entry: dict[str, Any]) -> dict[str, Any]:
        token = entry["decoded_token"]
        return {"token": token, "logprob": entry["logprob"], "bytes": entry.get("bytes")}

    best = sorted(entries, key=lambda each: each["rank"])[:count]
    return shown(entries[0]) | {"top_logprobs": list(map(shown, best))}


async def _reply(
    request: Request,
    body: bodies.Generation,
    generation: Generation,
    own_fields: Callable[[Piece], dict[str, Any]],
    head: dict[str, Any],
) -> Response:
    pieces = generation.pieces(request.app.state.catalog, request)

    def choice(piece: Piece) -> dict[str, Any]:
        return {"index": piece.index, "finish_reason": piece.finish_reason} | own_fields(piece)

    async def events() -> AsyncGenerator[list[Any], None]:
        opened: set[int] = set()
        async with contextlib.aclosing(pieces):
            async for some in pieces:
                # OpenAI's client expects each choice of a chat to open with only its role.
                new = {each.index for each in some if isinstance(body, bodies.Chat)} - opened
                opened |= new
                choices = [*({"index": index} | _OPENING for index in new), *map(choice, some)]
                yield [head | {"choices": [each]} for each in choices]
        if body.stream_options.include_usage:
            yield [head | {"choices": [], "usage": generation.usage.body()}]

    if body.stream:
        return EventStream(events())
    choices = [choice(each) async for some in pieces for each in some]
    choices.sort(key=lambda each: each["index"])
    return json_reply(head | {"choices": choices, "usage": generation.usage.body()})
