"""What differs between gRPC and HTTP, apart from the sending itself."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from .._spec.config import ERROR_OUTPUT, ModelConfig
from ._arrays import Arrays

_HTTP_CODES = {
    "400": "INVALID_ARG",
    "404": "NOT_FOUND",
    "499": "CANCELLED",
    "501": "UNSUPPORTED",
    "503": "UNAVAILABLE",
}
_GRPC_CODES = {"INVALID_ARGUMENT": "INVALID_ARG", "UNIMPLEMENTED": "UNSUPPORTED"}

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
    if name.startswith("StatusCode."):
        name = name.removeprefix("StatusCode.")
        if "Socket closed" in message or "HTTP/1" in message:
            message += WRONG_PORT
        return InferenceError(_GRPC_CODES.get(name, name), message)
    return InferenceError(_HTTP_CODES.get(name, "INTERNAL"), message)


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


class Message(NamedTuple):
    """One request, in neither protocol's form yet."""

    arrays: Arrays
    outputs: list[str]
    priority: int
    timeout: float | None
    parameters: dict[str, Any]

    def arguments(self, protocol: Any, config: ModelConfig) -> dict[str, Any]:
        """The keywords that all of tritonclient's `infer` functions take."""
        inputs = []
        for name, array in self.arrays.items():
            tensor = protocol.InferInput(name, list(array.shape), config.inputs[name].dtype.name)
            tensor.set_data_from_numpy(array)
            inputs.append(tensor)
        return {
            "inputs": inputs,
            "outputs": [protocol.InferRequestedOutput(name) for name in self.outputs],
            "priority": self.priority,
            "timeout": self.timeout and max(1, round(self.timeout * 1e6)),
            "parameters": self.parameters or None,
        }

    def read(self, result: Any) -> Arrays:
        found = {name: result.as_numpy(name) for name in self.outputs}
        if (failure := found.pop(ERROR_OUTPUT, None)) is not None:
            raise InferenceError(*failure.item().decode().split(": ", 1))
        # tritonclient's arrays are read-only views of the message.
        return {name: np.require(a, requirements="W") for name, a in found.items() if a is not None}
