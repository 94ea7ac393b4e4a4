"""Errors, sorted by whose fault they are."""

from typing import NamedTuple


class RequestError(Exception):
    """Raise this for the client's fault. Its text reaches that client alone, as INVALID_ARG."""


class ConfigError(ValueError):
    """The config and the declarations are incomplete or disagree. Raised at load."""


class OutputError(ValueError):
    """The model returned something other than it declared. The text names types and shapes only."""


class RowError(OutputError):
    """A wrong output that the data of one request may have caused, so halving is worth a try."""


class Failure(NamedTuple):
    """What a client is told. `code` is the name of one of Triton's error codes."""

    code: str
    message: str
    is_wrong_output: bool = False  # Whether the model returned something other than it declared.


class ForwardedError(Exception):
    """Another model answered with an error whose code the client should get."""

    def __init__(self, model: str, code: str, message: str) -> None:
        super().__init__(message)
        self.model = model
        self.code = code


class ToolError(Exception):
    """A problem that the user of a command can mend. It is shown without a traceback."""


def text_of(error: BaseException) -> str:
    """The text of an exception whose class is not ours, and so may fail to give one."""
    try:
        return str(error)
    except Exception:
        return type(error).__name__
