"""The log for what the library decides or warns of, wherever no host is at hand to take it."""

import contextlib
import importlib
import io
import locale
import logging
import sys

log = logging.getLogger("tritonbatch")
# Only the process that Triton starts for a model has this module built in.
IS_INSIDE_TRITON = "c_python_backend_utils" in sys.builtin_module_names


def printable(text: str) -> str:
    """Triton takes C strings in UTF-8: no lone surrogates, and nothing after a NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


class _ToTriton(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger = importlib.import_module("triton_python_backend_utils").Logger
        write = logger.log_info if record.levelno < logging.WARNING else logger.log_warn
        write(printable(f"tritonbatch: {record.getMessage()}"))


def _use_utf_8() -> None:
    """Triton may start Python in the ASCII locale, where reading or printing any other text fails.
    It also holds back what a model prints, since its output is no terminal."""
    if locale.setlocale(locale.LC_CTYPE) == "C":
        with contextlib.suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)


if IS_INSIDE_TRITON:
    _use_utf_8()
    log.addHandler(_ToTriton())
    log.setLevel(logging.INFO)
    log.propagate = False
