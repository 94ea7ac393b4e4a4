"""What differs between gRPC and HTTP, apart from the sending itself."""

import ssl
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import numpy as np

from .._spec.config import ERROR_OUTPUT, ModelConfig, SequencePlace
from ._arrays import Arrays

_HTTP_CODES = {
    "400": "INVALID_ARG",
    "404": "NOT_FOUND",
    "499": "CANCELLED",
    "501": "UNSUPPORTED",
    "502": "UNAVAILABLE",  # A proxy says this when it has lost the server.
    "503": "UNAVAILABLE",
    "504": "DEADLINE_EXCEEDED",
}
_GRPC_CODES = {"INVALID_ARGUMENT": "INVALID_ARG", "UNIMPLEMENTED": "UNSUPPORTED"}

# gRPC waits longer after each failure to connect, up to two minutes. A server that is back should
# be used at once. tritonclient drops its own limits on a message's size when it gets any options.
CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_send_message_length", 2**31 - 1),
    ("grpc.max_receive_message_length", 2**31 - 1),
]

# A proxy cannot read the id in a request's body. It keeps a sequence on one replica by this header.
SEQUENCE_HEADER = "sequence-id"

WRONG_PORT = " (is the port that of the other protocol? HTTP is usually on 8000, and gRPC on 8001)"


class InferenceError(Exception):
    """A request failed.

    Attributes:
        code: Triton's name for the error (INVALID_ARG, UNAVAILABLE, INTERNAL, ...), or
            DEADLINE_EXCEEDED. It is the same over both protocols, as far as HTTP can tell.
        message: The server's text.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def from_status(status: object, message: str) -> InferenceError:
    """For an HTTP status or a gRPC status code."""
    name = str(status)
    if "support models with decoupled" in message:
        message += " (call stream(), over gRPC)"
    if name.startswith("StatusCode."):
        name = name.removeprefix("StatusCode.")
        if "Socket closed" in message or "HTTP/1" in message:
            message += WRONG_PORT
        return InferenceError(_GRPC_CODES.get(name, name), message)
    return InferenceError(_HTTP_CODES.get(name, "INTERNAL"), message)


def from_stream(status: object, message: str) -> InferenceError:
    """An error within a stream has no status, so a model that takes steps puts its code first.

    Triton's header `triton_grpc_error` would bring the status, but with it an error now and then
    crashes Triton 24.10.
    """
    code, _, text = message.partition(": ")
    if status is None and code in ("INVALID_ARG", "UNAVAILABLE", "CANCELLED", "INTERNAL"):
        return InferenceError(code, text)
    return from_status(status, message)


def timed_out(seconds: float | None) -> InferenceError:
    return InferenceError("DEADLINE_EXCEEDED", f"there was no answer within {seconds} s")


class Address(NamedTuple):
    grpc: bool
    secure: bool
    place: str  # host:port, and for HTTP any path before /v2

    @classmethod
    def parse(cls, url: str) -> "Address":
        parts = urlsplit(url)
        if parts.scheme not in ("grpc", "grpcs", "http", "https") or not parts.netloc:
            raise ValueError(f"the URL is {url!r}, expected grpc://host:port or http://host:port")
        place = parts.netloc + parts.path.rstrip("/")
        return cls(parts.scheme.startswith("grpc"), parts.scheme.endswith("s"), place)

    def tls_context(self, ca_file: str | None) -> ssl.SSLContext | None:
        if ca_file and not self.secure:
            raise ValueError("a CA file is given, so the URL must start with grpcs:// or https://")
        try:
            return ssl.create_default_context(cafile=ca_file) if self.secure else None
        except OSError as error:
            problem = f"the CA file {ca_file} cannot be read ({error.strerror})"
            raise ValueError(f"{problem}, expected certificates in PEM form") from None

    @property
    def most_bytes(self) -> int:
        """Of the tensors in one request. From 25.06, Triton refuses more than 64 MiB over HTTP."""
        return 1 << 30 if self.grpc else 63 << 20


class Message(NamedTuple):
    """One request, in neither protocol's form yet."""

    config: ModelConfig
    arrays: Arrays
    outputs: list[str]
    priority: int
    timeout: float | None
    parameters: dict[str, Any]
    place: SequencePlace | None

    def arguments(self, protocol: Any) -> dict[str, Any]:
        """The keywords that all of tritonclient's `infer` functions take."""
        inputs = []
        for name, array in self.arrays.items():
            tensor = protocol.InferInput(
                name, list(array.shape), self.config.inputs[name].dtype.name
            )
            tensor.set_data_from_numpy(array)
            inputs.append(tensor)
        names = ("sequence_id", "sequence_start", "sequence_end")
        return dict(zip(names, self.place or (), strict=False)) | {
            "inputs": inputs,
            "outputs": [protocol.InferRequestedOutput(name) for name in self.outputs],
            "priority": self.priority,
            "timeout": self.timeout and max(1, round(self.timeout * 1e6)),
            "parameters": self.parameters or None,
        }

    def headers(self) -> dict[str, str]:
        return {SEQUENCE_HEADER: quote(str(self.place.id))} if self.place else {}

    def read(self, result: Any) -> Arrays:
        found = {name: result.as_numpy(name) for name in self.outputs}
        if (failure := found.pop(ERROR_OUTPUT, None)) is not None:
            raise InferenceError(*failure.item().decode().split(": ", 1))
        # tritonclient's arrays are read-only views of the message.
        return {name: np.require(a, requirements="W") for name, a in found.items() if a is not None}


def is_final(result: Any) -> bool:
    return bool(result.get_response().parameters["triton_final_response"].bool_param)
