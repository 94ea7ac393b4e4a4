"""The asyncio client."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any

import grpc
import tenacity
from tritonclient.utils import InferenceServerException

from .._spec.config import ModelConfig, SequencePlace
from ._arrays import Arrays
from ._protocols import (
    CHANNEL_OPTIONS,
    InferenceError,
    Message,
    from_status,
    from_stream,
    is_final,
    timed_out,
)
from ._retrying import Call
from ._sequence import AsyncSequence, as_one_answer
from ._settings import CONFIG_SECONDS, Priority, Settings


class AsyncClient(Settings):
    """`Client` for asyncio. It connects, and reads the model's config, on the first call."""

    _retrying_class = tenacity.AsyncRetrying
    _config: ModelConfig

    def _setup(self) -> None:
        self._client: Any = None

    async def infer(
        self,
        inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        priority: Priority = None,
        *,
        timeout: float | None = None,
        parameters: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Any:
        """As `Client.infer`. Over gRPC, cancelling the task cancels its requests."""
        call = Call(self._retries)
        while True:
            with call.attempt():
                config = call.under(await self._current_config())
                return await self._infer(config, (inputs, priority, timeout, parameters, outputs))

    async def stream(
        self,
        inputs: Mapping[str, Any],
        priority: Priority = None,
        *,
        timeout: float | None = None,
        parameters: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> AsyncIterator[dict[str, Any]]:
        """As `Client.stream`, for `async for`. Closing it, or its task, cancels the request."""
        config = await self._current_config()
        if not config.decoupled:
            yield await self.infer(
                inputs, priority, timeout=timeout, parameters=parameters, outputs=outputs
            )
            return
        message = self._stream_message(config, inputs, priority, timeout, parameters, outputs)
        responses = 0
        async for attempt in self._retries.attempts(lambda: not responses):  # noqa: B023
            with attempt:
                async with contextlib.aclosing(self._stream(message)) as stream:
                    async for response in stream:
                        responses += 1
                        yield response

    async def _stream(self, message: Message) -> AsyncGenerator[dict[str, Any], None]:
        async def only_request() -> AsyncIterator[dict[str, Any]]:
            names = {"model_name": self._model, "model_version": self._version}
            yield names | message.arguments(self._protocol) | {"enable_empty_final_response": True}

        headers = self._headers | message.headers()
        responses = self._client.stream_infer(only_request(), message.timeout, headers)
        try:
            result = None
            while result is None or not is_final(result):
                result, error = await self._answer(anext(responses), None)
                if message.place and (error or is_final(result)):
                    # To cancel a request of a sequence, even an answered one, may end the sequence.
                    await self._answer(anext(responses, None), None)
                if error:
                    raise from_stream(error.status(), error.message())
                if found := message.read(result):
                    yield found
        finally:
            responses.cancel()

    def sequence(self, sequence_id: int | str | None = None) -> AsyncSequence:
        """As `Client.sequence`, for `async with`."""
        return AsyncSequence(self._in_sequence, sequence_id)

    async def _in_sequence(
        self,
        inputs: Mapping[str, Any],
        place: SequencePlace,
        timeout: float | None = None,
        parameters: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Any:
        config = await self._current_config()
        call = (inputs, None, timeout, parameters, outputs, place)
        if not config.decoupled:
            return await self._infer(config, call)
        message = self._stream_message(config, *call)
        return as_one_answer([each async for each in self._stream(message)])

    async def _infer(self, config: ModelConfig, call: tuple[Any, ...]) -> Any:
        messages, finish = self._prepare(config, *call)
        slots = asyncio.Semaphore(self._concurrency)

        async def send(message: Message) -> Any:
            async with slots:
                return await self._retries.send(self._send_once, message, is_safe=not message.place)

        tasks = [asyncio.ensure_future(send(message)) for message in messages]
        try:
            return finish(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _send_once(self, message: Message) -> Arrays:
        sending = self._client.infer(
            self._model,
            model_version=self._version,
            headers=self._headers | message.headers(),
            **message.arguments(self._protocol),
        )
        return message.read(await self._answer(sending, message.timeout))

    async def close(self) -> None:
        client, self._client = self._client, None
        self._retries.may_have_new_config = True
        if client is not None:
            await client.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _current_config(self) -> ModelConfig:
        if self._retries.may_have_new_config:
            self._config = ModelConfig.read(await self._retries.send(self._ask_for_config))
            self._retries.may_have_new_config = False
        return self._config

    async def _ask_for_config(self) -> Any:
        address = self._address
        # Imported here, since aiohttp is slow to load and blocking callers never need it.
        import tritonclient.grpc.aio
        import tritonclient.http.aio

        self._protocol: Any = tritonclient.grpc.aio if address.grpc else tritonclient.http.aio
        if self._client is None:
            extra: dict[str, Any] = {"conn_timeout": None, "conn_limit": 0}
            if self._tls:
                extra["ssl_context"] = self._tls
            if address.grpc:
                extra = {"channel_args": CHANNEL_OPTIONS, "root_certificates": self._ca_file}
            self._client = self._protocol.InferenceServerClient(
                address.place, ssl=address.secure, **extra
            )
        form = {"as_json": True} if address.grpc else {}
        asking = self._client.get_model_config(
            self._model, self._version, dict(self._headers), **form
        )
        found = await self._answer(asking, CONFIG_SECONDS)
        return found["config"] if address.grpc else found

    async def _answer(self, pending: Awaitable[Any], timeout: float | None) -> Any:
        from aiohttp import ClientError

        try:
            return await asyncio.wait_for(pending, timeout)
        except InferenceServerException as error:
            raise from_status(error.status(), error.message()) from None
        except grpc.RpcError as error:
            raise from_status(error.code(), error.details() or "") from None
        except asyncio.TimeoutError:
            raise timed_out(timeout) from None
        except ClientError as error:
            raise InferenceError(
                "UNAVAILABLE", f"cannot reach {self._address.place}: {error}"
            ) from None
