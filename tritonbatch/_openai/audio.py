"""The routes for transcripts and for translations of speech."""

import json
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from . import bodies
from .catalog import Kind
from .replies import ApiError, EventStream, json_reply

router = APIRouter()

_TIMED_OUTPUTS = ("segments", "spoken_language", "duration")
_FRAMES_PER_SECOND = 100


@router.post("/v1/audio/transcriptions")
async def transcribe(request: Request) -> Response:
    body = bodies.Transcription.read(await _form(request))
    if body.stream and body.response_format not in ("json", "text"):
        raise ApiError("got 'stream', expected it with the format 'json' or 'text'", "stream")
    answer = await _ask(request, body, {"language": body.language})
    if not body.stream:
        return _reply(answer, body.response_format, "transcribe")

    async def events() -> AsyncGenerator[list[Any], None]:
        delta = {"type": "transcript.text.delta", "delta": answer["text"]}
        yield [delta, {"type": "transcript.text.done", "text": answer["text"]}]

    return EventStream(events())


@router.post("/v1/audio/translations")
async def translate(request: Request) -> Response:
    body = bodies.Translation.read(await _form(request))
    answer = await _ask(request, body, {"task": "translate"})
    return _reply(answer | {"spoken_language": "english"}, body.response_format, "translate")


async def _form(request: Request) -> dict[str, Any]:
    """A name that ends in [] stands for a list."""
    fields: dict[str, Any] = {}
    async with request.form(max_files=1, max_fields=64) as form:
        for name, value in form.multi_items():
            if name.endswith("[]"):
                fields[name.removesuffix("[]")] = form.getlist(name)
            else:
                fields[name] = value if isinstance(value, str) else await value.read()
    return fields


async def _ask(request: Request, body: bodies.Translation, own: dict[str, str]) -> dict[str, Any]:
    is_timed = body.response_format not in ("json", "text")
    optional = {"prompt": body.prompt, "return_timestamps": is_timed, **own}
    inputs = {"audio": body.file} | {name: each for name, each in optional.items() if each}
    kind = Kind("such transcripts", inputs, ("text", *_TIMED_OUTPUTS * is_timed))
    model = await request.app.state.catalog.find(body.model, kind)
    parameters = {"temperature": body.temperature} if body.temperature else None
    level = model.level(body.priority, request)
    answer = await model.client.infer(inputs, level, parameters=parameters)
    values = {name: answer[name].item() for name in answer.keys() & {"text", *_TIMED_OUTPUTS}}
    return {name: each.decode() if type(each) is bytes else each for name, each in values.items()}


def _reply(answer: dict[str, Any], form: str, task: str) -> Response:
    usage = {}
    if "duration" in answer:
        usage = {"usage": {"type": "duration", "seconds": round(answer["duration"], 3)}}
    if form == "json":
        return json_reply({"text": answer["text"]} | usage)
    if form == "text":
        return PlainTextResponse(answer["text"] + "\n")
    segments = json.loads(answer["segments"])
    if form != "verbose_json":
        return PlainTextResponse(_subtitles(segments, is_vtt=form == "vtt"))
    numbered = [
        {"id": number, "seek": round(each["start"] * _FRAMES_PER_SECOND)} | each
        for number, each in enumerate(segments)
    ]
    head = {"task": task, "language": answer["spoken_language"], "text": answer["text"]}
    return json_reply(
        head | {"duration": round(answer["duration"], 3), "segments": numbered} | usage
    )


def _subtitles(segments: list[dict[str, Any]], is_vtt: bool) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        fraction = f"{'.' if is_vtt else ','}{milliseconds % 1000:03}"
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{fraction}"

    cues = ["WEBVTT"] * is_vtt
    for number, each in enumerate(segments, 1):
        # An empty line would end the cue, and an arrow would start another.
        text = " ".join(each["text"].split()).replace("-->", "->")
        cue = f"{clock(each['start'])} --> {clock(each['end'])}\n{text}"
        cues.append(cue if is_vtt else f"{number}\n{cue}")
    return "".join(f"{each}\n\n" for each in cues)
