"""The models of a Triton server, and a client for each."""

import asyncio
from collections.abc import Collection
from typing import Any, NamedTuple

import tritonclient.grpc.aio
from starlette.requests import Request
from tritonclient.utils import InferenceServerException

from .._spec.config import ModelConfig
from ..client import AsyncClient, InferenceError
from ..client._protocols import CHANNEL_OPTIONS, Address, from_status
from .replies import ApiError

_INDEX_SECONDS = 30


class Kind(NamedTuple):
    """The tensors that a route needs of a model."""

    purpose: str
    inputs: Collection[str]
    outputs: Collection[str]

    def missing_in(self, config: ModelConfig) -> list[str]:
        missing = [f"input '{name}'" for name in self.inputs if name not in config.inputs]
        return missing + [f"output '{name}'" for name in self.outputs if name not in config.outputs]


class Served(NamedTuple):
    name: str
    client: AsyncClient
    config: ModelConfig

    def level(self, in_body: int | None, request: Request) -> int:
        """As in vLLM, a lower number goes first. As in Triton, 0 stands for the default level."""
        header = request.headers.get("x-priority") or request.headers.get("priority", "")
        priority = in_body
        if in_body is None and header and "=" not in header and header != "i":
            try:  # The other forms are those in which browsers rank their downloads.
                priority = int(header)
            except ValueError:
                problem = f"the priority header is {header!r:.80}, expected a whole number"
                raise ApiError(problem, "priority") from None
        if priority and not (self.config.levels or self.config.ensemble):
            raise ApiError(f"got 'priority', but model '{self.name}' has no levels", "priority")
        return min(max(priority, 1), self.config.levels or 1 << 31) if priority else 0


class Catalog:
    def __init__(self, url: str) -> None:
        self._url, self._address = url, Address.parse(url)
        if not self._address.grpc:
            raise ValueError(f"the URL is {url!r}, expected grpc://host:port, since models stream")
        self._clients: dict[str, AsyncClient] = {}
        self._server: Any = None

    async def names(self) -> list[str]:
        """Those of the models that are ready now."""
        return sorted({each.name for each in await self._index() if each.state == "READY"})

    async def _index(self) -> Any:
        self._server = self._server or tritonclient.grpc.aio.InferenceServerClient(
            self._address.place, ssl=self._address.secure, channel_args=CHANNEL_OPTIONS
        )
        try:
            index = await self._server.get_model_repository_index(client_timeout=_INDEX_SECONDS)
        except InferenceServerException as error:
            raise from_status(error.status(), error.message()) from None
        return index.models

    async def find(self, name: str | None, kind: Kind) -> Served:
        """With no name, it is the server's only model of that kind."""
        if name is None:
            found = [await self._served(each) for each in await self.names()]
            names = [each.name for each in found if not kind.missing_in(each.config)]
            if len(names) != 1:
                problem = f"got no 'model', and the models for {kind.purpose} are {names}"
                raise ApiError(problem, "model")
            name = names[0]
        if name not in self._clients:
            await self.require(name)
        served = await self._served(name)
        if kind.missing_in(served.config):  # The model may have been replaced.
            served = await self._served(name, is_fresh=True)
        if missing := kind.missing_in(served.config):
            problem = f"model '{name}' is not for {kind.purpose}: it has no {', '.join(missing)}"
            raise ApiError(problem, "model")
        return served

    async def require(self, name: str) -> None:
        if name not in (names := await self.names()):
            if any(each.name == name and each.state for each in await self._index()):
                raise ApiError(f"model '{name}' is not ready", "model", 503)
            problem = f"got the model {name!r:.80}, expected one of {names}"
            raise ApiError(problem, "model", 404, "model_not_found")

    async def aclose(self) -> None:
        connections = filter(None, (self._server, *self._clients.values()))
        await asyncio.gather(*(each.close() for each in connections))

    async def _served(self, name: str, is_fresh: bool = False) -> Served:
        if name not in self._clients:
            self._clients[name] = AsyncClient(self._url, name)
        client = self._clients[name]
        client._retries.may_have_new_config |= is_fresh
        try:
            return Served(name, client, await client._current_config())
        except InferenceError:
            await self.require(name)  # It may have been unloaded.
            raise
