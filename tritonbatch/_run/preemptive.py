"""The preemptive scheduler: a queue of its own, and a worker that computes in time slices."""

import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .._plan.queue import Entry, Queue
from .job import Job, Piece
from .runner import Runner

_WINDOW_ROWS = 256  # how far the worker looks for rows of like size
_CLOSE_SECONDS = 10.0  # how long unloading waits for the call that is running


@dataclass
class _Held:
    job: Job
    pieces: list[Piece]  # not yet computed


class Preemptive:
    """Answers every job through `send`, exactly once: by whoever takes it out of the queue."""

    def __init__(
        self,
        runner: Runner,
        send: Callable[[Job], None],
        is_cancelled: Callable[[Job], bool] | None,
    ) -> None:
        self._runner = runner
        self._send = send
        self._is_cancelled = is_cancelled
        options = runner.options
        self._queue: Queue[_Held] = Queue(
            options.max_queue_rows,
            options.max_queue_bytes,
            options.max_wait_ms / 1000,
            time.monotonic,
        )
        self._changed = threading.Condition()
        self._closed = False
        self._worker = threading.Thread(target=self._work, name="tritonbatch", daemon=True)
        self._worker.start()

    def submit(self, jobs: list[Job]) -> None:
        """Checks and decodes on the caller's thread, and queues what is good."""
        held = {job: _Held(job, []) for job in jobs}
        for piece in self._runner.admit(jobs):
            held[piece.job].pieces.append(piece)
        entries = [self._entry(each) for each in held.values() if not each.job.done]
        options = self._runner.options
        limits = (
            f"max_queue_rows={options.max_queue_rows}, max_queue_bytes={options.max_queue_bytes}"
        )
        for entry in entries:
            if entry.rows > options.max_queue_rows or entry.bytes > options.max_queue_bytes:
                size = f"{entry.rows} rows of {entry.bytes} bytes in all"
                entry.item.job.fail("INVALID_ARG", f"got {size}, expected at most {limits}")
        entries = [entry for entry in entries if not entry.item.job.done]
        refused = [job for job in jobs if job.done]
        with self._changed:
            closed = self._closed
            shed = entries if closed else [s for entry in entries for s in self._queue.add(entry)]
            self._changed.notify()
        for job in refused:
            self._send(job)
        full = f"the queue is full ({limits})"
        self._refuse(shed, "UNAVAILABLE", "the model is being unloaded" if closed else full)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._worker.join(_CLOSE_SECONDS)
        self._refuse(self._drain(), "UNAVAILABLE", "the model is being unloaded")

    def _entry(self, held: _Held) -> Entry[_Held]:
        job, config = held.job, self._runner.signature.config
        job.level = job.level or config.default_level
        configured = config.timeouts.get(job.level, config.timeouts.get(0, 0.0))
        timeout = min(filter(None, (job.timeout, configured)), default=0.0)
        size = sum(_bytes(piece.inputs.values()) for piece in held.pieces)
        if self._runner.signature.prepared:
            size += _bytes(job.inputs.values())
        return Entry(held, job.level, job.rows, size, timeout)

    def _refuse(self, entries: list[Entry[_Held]], code: str, message: str) -> None:
        for entry in entries:
            entry.item.job.fail(code, message)
            self._send(entry.item.job)

    def _drain(self) -> list[Entry[_Held]]:
        with self._changed:
            return [entry for entry in list(self._queue) if self._queue.remove(entry)]

    def _work(self) -> None:
        while not self._closed:
            try:
                self._step()
            except BaseException:
                self._runner.log.error(f"the worker failed\n{traceback.format_exc()}")
                self._refuse(self._drain(), "INTERNAL", "the worker failed; see the server's log")

    def _step(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return
            expired = self._queue.expire()
            entries, call = self._next_slice() if self._queue and not expired else ([], [])
        self._refuse(expired, "UNAVAILABLE", "the request's timeout expired in the queue")
        if not call:
            return
        self._runner.device.activate()
        if self._is_cancelled:
            self._runner.drop_cancelled(call, self._is_cancelled)
        self._runner.run(call)
        with self._changed:
            done = [e.item.job for e in entries if e.item.job.done and self._queue.remove(e)]
        for job in done:
            self._send(job)

    def _next_slice(self) -> tuple[list[Entry[_Held]], list[Piece]]:
        """Plans all rows in the window, and takes the call that holds the oldest of them."""
        started = time.perf_counter()
        planner = self._runner.planner
        room = max(_WINDOW_ROWS, 2 * planner.max_rows)
        window: list[Piece] = []
        owners: list[Entry[_Held]] = []
        for entry in self._queue.turn():
            for piece in entry.item.pieces:
                room -= piece.rows
                if not window or piece.group == window[0].group:
                    window.append(piece)
                    owners.append(entry)
            if room <= 0:
                break
        plan = planner.slices(window, window[0].group.layout.geometry)
        call = []
        chosen = list(zip(*plan[0], strict=True))
        for index, first, end in chosen:
            piece, entry = window[index], owners[index]
            call.append(piece.cut(first, end))
            rest = [piece.cut(a, b) for a, b in ((0, first), (end, piece.rows)) if a < b]
            at = entry.item.pieces.index(piece)
            entry.item.pieces[at : at + 1] = rest
            entry.started = True
        self._runner.stats.stage_seconds["plan"] += time.perf_counter() - started
        return list(dict.fromkeys(owners[index] for index, _, _ in chosen)), call


def _bytes(arrays: Iterable[object]) -> int:
    total = 0
    for array in arrays:
        total += getattr(array, "nbytes", 0)
        if getattr(array, "dtype", None) == object:  # noqa: E721 (a dtype, not a type)
            items = getattr(array, "flat", ())
            total += sum(len(item) for item in items if isinstance(item, bytes | str))
    return total
