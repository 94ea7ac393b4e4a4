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
        line = printable(f"tritonbatch: {record.getMessage()}")
        logger = getattr(importlib.import_module("triton_python_backend_utils"), "Logger", None)
        if logger is None:
            # Triton adds its logger only after it has imported model.py. Its log goes here too.
            print(line, file=sys.stderr, flush=True)
        elif record.levelno < logging.WARNING:
            logger.log_info(line)
        else:
            logger.log_warn(line)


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
