"""Puts the routes together, and serves them."""

import contextlib
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..client import InferenceError
from . import audio, completions, retrieval
from .catalog import Catalog
from .gate import Gate
from .replies import ApiError, json_reply

router = APIRouter()
_STARTED = int(time.time())


@router.get("/health")
async def health(request: Request) -> Response:
    await request.app.state.catalog.names()
    return Response()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    names = await request.app.state.catalog.names()
    return json_reply({"object": "list", "data": list(map(_described, names))})


@router.get("/v1/models/{name}")
async def show_model(request: Request, name: str) -> Response:
    await request.app.state.catalog.require(name)
    return json_reply(_described(name))


def _described(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "tritonbatch"}


async def _error_reply(_: Request, error: Exception) -> Response:
    if isinstance(error, InferenceError):
        error = ApiError.of(error)
    elif isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError("the front end has failed, and its log says why", status=500)
    return error.reply()


def make_app(triton_url: str, keys: Sequence[str], most_bytes: int) -> Gate:
    catalog = Catalog(triton_url)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with contextlib.aclosing(catalog):
            yield

    kinds = (ApiError, InferenceError, HTTPException, Exception)
    handlers: Any = dict.fromkeys(kinds, _error_reply)
    app = FastAPI(openapi_url=None, lifespan=lifespan, exception_handlers=handlers)
    app.state.catalog = catalog
    for each in (completions.router, retrieval.router, audio.router, router):
        app.include_router(each)
    return Gate(app, keys, most_bytes)


@contextlib.contextmanager
def serving(app: Gate, listener: socket.socket, grace_seconds: int) -> Iterator[threading.Thread]:
    """Serves on another thread. At the end, open requests have so long to finish."""
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=grace_seconds)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
