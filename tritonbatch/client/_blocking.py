"""The blocking client."""

import contextlib
import json
import queue
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, overload
from urllib.parse import quote

import tenacity
import tritonclient.grpc
import tritonclient.http
import urllib3
from tritonclient.utils import InferenceServerException

from .._spec.config import ModelConfig, SequencePlace
from . import _sequence
from ._arrays import Arrays
from ._protocols import (
    CHANNEL_OPTIONS,
    WRONG_PORT,
    InferenceError,
    Message,
    from_status,
    from_stream,
    is_final,
    timed_out,
)
from ._retrying import Call
from ._settings import CONFIG_SECONDS, Priority, Settings


class Client(Settings):
    """Calls one model. It reads the model's config when it is built, and threads may share it."""

    _retrying_class = tenacity.Retrying
    _config: ModelConfig

    def _setup(self) -> None:
        address = self._address
        self._grpc = self._http = None
        if address.grpc:
            self._grpc = self._connect()
        else:
            # tritonclient builds and reads the messages. Its own transport is bound to one thread.
            self._http = urllib3.PoolManager(maxsize=64, retries=False, ssl_context=self._tls)
        try:
            self._level(self._priority, self._current_config())
        except BaseException:
            self.close()
            raise

    @overload
    def infer(
        self, inputs: Mapping[str, Any], priority: Priority = None, **options: Any
    ) -> dict[str, Any]: ...

    @overload
    def infer(
        self, inputs: Sequence[Mapping[str, Any]], priority: Priority = None, **options: Any
    ) -> list[dict[str, Any]]: ...

    def infer(  # type: ignore[misc]
        self,
        inputs: Any,
        priority: Priority = None,
        *,
        timeout: float | None = None,
        parameters: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Any:
        """Returns a dict of arrays for a dict of inputs, and a list of them for a list.

        Values are arrays, lists or strings, with any number of rows. Rows may differ in length; an
        output with a variable axis is then a list of rows. `priority` and `timeout` replace the
        client's own, and `parameters` are added to its own.

        Raises TypeError or ValueError before anything is sent, and InferenceError after.
        """
        call = Call(self._retries)
        while True:
            with call.attempt():
                config = call.under(self._current_config())
                return self._infer(config, (inputs, priority, timeout, parameters, outputs))

    def stream(
        self,
        inputs: Mapping[str, Any],
        priority: Priority = None,
        *,
        timeout: float | None = None,
        parameters: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yields each response to one row as it comes. The arguments are those of `infer`.

        `timeout` is for the whole stream. Leaving the loop early cancels the request.
        """
        if not self._config.decoupled:
            yield self.infer(
                inputs, priority, timeout=timeout, parameters=parameters, outputs=outputs
            )
            return
        message = self._stream_message(self._config, inputs, priority, timeout, parameters, outputs)
        responses = 0
        for attempt in self._retries.attempts(lambda: not responses):  # noqa: B023
            with attempt, contextlib.closing(self._stream(message)) as stream:
                for response in stream:
                    responses += 1
                    yield response

    def _stream(self, message: Message) -> Generator[dict[str, Any], None, None]:
        arrived: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        client = self._connect()  # A client of tritonclient's has room for one stream only.
        is_answered = False
        try:
            client.start_stream(
                lambda result, error: arrived.put((result, error)),
                message.timeout,
                self._headers | message.headers(),
            )
            arguments = message.arguments(tritonclient.grpc)
            client.async_stream_infer(
                self._model,
                model_version=self._version,
                enable_empty_final_response=True,
                **arguments,
            )
            while not is_answered:
                result, error = arrived.get()
                is_answered = bool(error) or is_final(result)
                if error:
                    raise from_stream(error.status(), error.message())
                if found := message.read(result):
                    yield found
        finally:
            # To cancel a request of a sequence, even an answered one, may end the sequence.
            client.stop_stream(cancel_requests=not (is_answered and message.place))
            client.close()

    def sequence(self, sequence_id: int | str | None = None) -> _sequence.Sequence:
        """A context manager whose `infer` calls share their state. The default id is random."""
        return _sequence.Sequence(self._in_sequence, sequence_id)

    def _in_sequence(
        self,
        inputs: Mapping[str, Any],
        place: SequencePlace,
        timeout: float | None = None,
        parameters: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Any:
        call = (inputs, None, timeout, parameters, outputs, place)
        if not self._config.decoupled:
            return self._infer(self._config, call)
        message = self._stream_message(self._config, *call)
        return _sequence.as_one_answer(list(self._stream(message)))

    def _connect(self) -> Any:
        return tritonclient.grpc.InferenceServerClient(
            self._address.place,
            ssl=self._address.secure,
            root_certificates=self._ca_file,
            channel_args=CHANNEL_OPTIONS,
        )

    def _infer(self, config: ModelConfig, call: tuple[Any, ...]) -> Any:
        messages, finish = self._prepare(config, *call)
        if len(messages) <= 1:
            return finish([self._send(message) for message in messages])
        with ThreadPoolExecutor(self._concurrency) as pool:
            return finish(list(pool.map(self._send, messages)))  # an error cancels the rest

    def close(self) -> None:
        if self._grpc is not None:
            self._grpc.close()
        if self._http is not None:
            # An error that the caller keeps would keep its pool open, and so Triton from stopping.
            for key in self._http.pools.keys():  # noqa: SIM118 (urllib3 allows no iteration)
                self._http.pools[key].close()
            self._http.clear()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _current_config(self) -> ModelConfig:
        if self._retries.may_have_new_config:
            self._config = ModelConfig.read(self._retries.send(self._ask_for_config))
            self._retries.may_have_new_config = False
        return self._config

    def _ask_for_config(self) -> Any:
        if self._grpc is None:
            return json.loads(self._request("GET", "config", None, {}, CONFIG_SECONDS).data)
        with _grpc_errors():
            return self._grpc.get_model_config(
                self._model,
                self._version,
                self._headers,
                as_json=True,
                client_timeout=CONFIG_SECONDS,
            )["config"]

    def _send(self, message: Message) -> Arrays:
        answer: Arrays = self._retries.send(self._send_once, message, is_safe=not message.place)
        return answer

    def _send_once(self, message: Message) -> Arrays:
        if self._grpc is not None:
            with _grpc_errors():
                result = self._grpc.infer(
                    self._model,
                    model_version=self._version,
                    headers=self._headers | message.headers(),
                    client_timeout=message.timeout,
                    **message.arguments(tritonclient.grpc),
                )
            return message.read(result)
        codec = tritonclient.http.InferenceServerClient
        body, size = codec.generate_request_body(**message.arguments(tritonclient.http))
        header = "Inference-Header-Content-Length"
        extra = message.headers() | ({} if size is None else {header: str(size)})
        reply = self._request("POST", "infer", body, extra, message.timeout)
        result = codec.parse_response_body(reply.data, header_length=reply.headers.get(header))
        return message.read(result)

    def _request(
        self, method: str, action: str, body: Any, headers: dict[str, str], timeout: float | None
    ) -> Any:
        http: Any = self._http
        version = f"/versions/{quote(self._version)}" if self._version else ""
        scheme = "https" if self._address.secure else "http"
        url = f"{scheme}://{self._address.place}/v2/models/{quote(self._model)}{version}/{action}"
        try:
            reply = http.request(
                method,
                url,
                body=body,
                headers={**self._headers, **headers},
                timeout=urllib3.Timeout(total=timeout),
            )
        except urllib3.exceptions.ReadTimeoutError:
            raise timed_out(timeout) from None
        except urllib3.exceptions.ProtocolError:
            raise InferenceError("UNAVAILABLE", f"{url} broke off{WRONG_PORT}") from None
        except urllib3.exceptions.HTTPError as error:
            raise InferenceError("UNAVAILABLE", f"cannot reach {url}: {error}") from None
        if reply.status == 200:
            return reply
        text = reply.data.decode(errors="replace")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            text = json.loads(text)["error"]
        raise from_status(reply.status, text)


@contextlib.contextmanager
def _grpc_errors() -> Iterator[None]:
    try:
        yield
    except InferenceServerException as error:
        raise from_status(error.status(), error.message()) from None
