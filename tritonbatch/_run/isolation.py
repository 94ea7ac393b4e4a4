"""Keeps one request's failure from costing the others their answers."""

import secrets
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from .._errors import ConfigError, Failure, ForwardedError, OutputError, RequestError, RowCountError
from .job import Job, Log, Piece
from .stats import Stats

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "failed to allocate memory",
    "status_alloc_failed",
)
# After any of these, every further CUDA call in the process fails.
_STICKY = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "launch failure",
    "uncorrectable",
)
FATAL = Failure("UNAVAILABLE", "fatal: the CUDA context is dead, and the model must be reloaded")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    from_library = isinstance(error, RuntimeError) or "onnxruntime" in type(error).__module__
    return from_library and any(sign in _text(error).lower() for sign in _OUT_OF_MEMORY)


def is_fatal(error: BaseException) -> bool:
    """Whether the error says that the calling thread's CUDA context is dead."""
    if isinstance(error, RequestError | ForwardedError):
        return False
    if torch.cuda.is_initialized():
        # The device's own word decides, since a message may quote a client's text.
        try:
            torch.cuda.synchronize()
        except RuntimeError as again:
            return not is_out_of_memory(again)
        return False
    text = _text(error) if isinstance(error, RuntimeError) else ""
    return text.startswith("CUDA error: ") and any(sign in text for sign in _STICKY)


def _has_cuda() -> bool:
    return "libcuda.so" in Path("/proc/self/maps").read_text(errors="replace")


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


class Memory(Protocol):
    """Remembers what size of call the model has memory for."""

    def fits_memory(self, pieces: list[Piece]) -> bool: ...
    def stay_within(self, halves: list[list[Piece]]) -> None: ...


@dataclass
class _Search:
    stage: str
    work: Callable[[list[Piece]], None]
    memory: Memory | None
    retries: int  # that are left


class Isolator:
    """Runs user code, and turns what it raises into errors for the requests at fault."""

    def __init__(self, max_retries: int, log: Log, stats: Stats) -> None:
        self.max_retries = max_retries
        self.dead = False
        self._log = log
        self._stats = stats

    def alone(self, stage: str, job: Job, work: Callable[[Job], None]) -> None:
        """Runs code that serves one request."""
        try:
            work(job)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            job.fail(*self._explain(stage, error, True, is_fatal(error)))

    def together(
        self,
        stage: str,
        pieces: list[Piece],
        work: Callable[[list[Piece]], None],
        memory: Memory | None = None,
    ) -> None:
        """Runs code that serves many requests, and on halves of them if it raises.

        `memory` hears of each call that ran out of memory by its size, not by one row's fault.
        """
        self._attempt(_Search(stage, work, memory, self.max_retries), pieces)

    def _attempt(self, search: _Search, pieces: list[Piece]) -> bool:
        """Returns whether memory sufficed, in the end, for every row."""
        if self.dead:
            _fail(pieces, FATAL)
            return True
        try:
            search.work(pieces)
            return True
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            fatal, exhausted = is_fatal(error), is_out_of_memory(error)
            halves = _halve_rows(pieces) if exhausted else _halve_requests(pieces)
            if fatal or not halves or search.retries < 2 or not _worth_halving(error):
                alone = all(piece.job is pieces[0].job for piece in pieces)
                _fail(pieces, self._explain(search.stage, error, alone, fatal))
                if exhausted and halves and search.memory and self.max_retries < 2:
                    search.memory.stay_within(halves)  # there is no other way to find out
                return not exhausted
            if search.retries == self.max_retries and not isinstance(error, RequestError):
                self._log.warning(f"{search.stage} raised; trying halves\n{traceback.format_exc()}")
        # The exception is gone by now, and with it the memory that its frames held.
        search.retries -= 2
        sufficed = self._retry(search, halves)
        if exhausted and sufficed and search.memory:
            search.memory.stay_within(halves)
        return sufficed

    def _retry(self, search: _Search, halves: list[list[Piece]]) -> bool:
        sufficed = True
        for half in halves:
            live = [piece for piece in half if piece.job.error is None]
            if not live:
                continue
            # The first half may have shown that this one is too large, which needs no new proof.
            if search.memory and not search.memory.fits_memory(live) and (cut := _halve_rows(live)):
                sufficed &= self._retry(search, cut)
            else:
                self._stats.retries += 1
                sufficed &= self._attempt(search, live)
        return sufficed

    def _explain(self, stage: str, error: BaseException, alone: bool, fatal: bool) -> Failure:
        """What a client may read. A foreign exception's text may hold paths or others' data."""
        if alone and isinstance(error, RequestError):
            return Failure("INVALID_ARG", _text(error))
        if alone and isinstance(error, ForwardedError) and error.code == "INVALID_ARG":
            return Failure(error.code, f"model '{error.model}' refused the input: {error}")
        mark = secrets.token_hex(4)
        self._log.error(f"error {mark}: {stage} failed\n{traceback.format_exc()}")
        if fatal:
            self.dead = _has_cuda()  # without it, the words alone must not disable the model
            self._log.error(FATAL.message)
            return FATAL
        if isinstance(error, OutputError | ConfigError):
            return Failure("INTERNAL", str(error))
        code, what = "INTERNAL", f"{stage} raised {type(error).__name__}"
        if isinstance(error, ForwardedError):
            what = f"model '{error.model}' answered {error.code}"
            code = code if error.code == "INVALID_ARG" else error.code
        elif is_out_of_memory(error):
            what = f"{stage} ran out of memory"
        shared = "" if alone else " on a batch that held this request"
        return Failure(code, f"{what}{shared}; see error {mark} in the server's log")


def _worth_halving(error: BaseException) -> bool:
    """A wrong output is the model's fault. Halving would only hide it, at the loop's speed."""
    if isinstance(error, ForwardedError):
        return error.code in ("INVALID_ARG", "INTERNAL", "UNKNOWN")
    return isinstance(error, RowCountError) or not isinstance(error, OutputError | ConfigError)


def _fail(pieces: list[Piece], failure: Failure) -> None:
    for piece in pieces:
        piece.job.fail(*failure)


def _halve_requests(pieces: list[Piece]) -> list[list[Piece]]:
    jobs = list(dict.fromkeys(piece.job for piece in pieces))
    first = set(jobs[: len(jobs) // 2])
    halves = [[piece for piece in pieces if (piece.job in first) == side] for side in (True, False)]
    return halves if first else []


def _halve_rows(pieces: list[Piece]) -> list[list[Piece]]:
    room = sum(piece.rows for piece in pieces) // 2
    first, second = [], []
    for piece in sorted(pieces, key=lambda piece: piece.size):
        taken = min(piece.rows, room)
        room -= taken
        if taken:
            first.append(piece.cut(0, taken))
        if taken < piece.rows:
            second.append(piece.cut(taken, piece.rows))
    return [first, second] if first else []
