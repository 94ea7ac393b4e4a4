"""Marked requests under both schedulers, with bad ones, cancels, priorities and reloads.

SOAK_REQUESTS in the environment sets their number.
"""

import functools
import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import tritonclient.grpc as triton

from tritonbatch._cli.tools.server import Server

from .callers import inputs_of
from .raw_http import Reply, exchange, message
from .rounds import Figure, mixed_lengths, progress, sized
from .serving import Memory, add_files, memory, memory_figures, serve, workspace

CONFIG = """
backend: "python"
max_batch_size: 128
input { name: "x" data_type: TYPE_INT64 dims: [-1] allow_ragged_batch: true }
output { name: "y" data_type: TYPE_INT64 dims: [-1] }
dynamic_batching { priority_levels: 3 default_priority_level: 3 }
instance_group { kind: KIND_CPU }
parameters { key: "scheduler" value { string_value: "%s" } }
"""
MODEL = """
import tritonbatch as tb

class TritonPythonModel(tb.Model):
    inputs = {"x": tb.Input(bounds=(-1, 10**12), lengths="n")}
    outputs = {"y": tb.Output(like="x")}

    def predict(self, batch):
        if (batch["x"] == -1).any():
            raise tb.RequestError("holds -1")
        return {"y": batch["x"] + batch["n"][:, None]}
"""
HEADER = (
    b'{"id":"%d","parameters":{"priority":%d,"binary_data_output":true},"inputs":[{"name":"x",'
    b'"datatype":"INT64","shape":[%d,%d],"parameters":{"binary_data_size":%d}}]}'
)
# A reload would hide a leak, so most requests go to two models that are never reloaded.
KEPT, RELOADED = ("inline", "preemptive"), ("inline_reloaded", "preemptive_reloaded")
# The models take turns in this order. A preemptive request costs the server three times as much.
TURNS = (*[KEPT[0]] * 16, *[KEPT[1]] * 2, *RELOADED)
RELOADS, CALLERS, RUN = 20, 256, 1000
LENGTHS = mixed_lengths(1009)
# Triton 24.10 can crash if a cancellation comes just as its request arrives or is answered; see
# cancel_race.py. So these requests are of the lowest level and come late in a run, when the queue
# is long. Each is cancelled once a later, more urgent one has been answered.
CANCELLED_IN_RUN = range(540, RUN, 100)


def request(number: int) -> np.ndarray:
    """One in 200 breaks the bounds, and one in 200 makes the model raise."""
    rows, length = 1 + number % 3, LENGTHS[number % len(LENGTHS)]
    x = np.arange(number * 1000, number * 1000 + rows * length).reshape(rows, length)
    if number % 100 == 37:
        x[-1, -1] = -1 - number // 100 % 2
    return x


class Soak:
    def __init__(self, server: Server, total: int) -> None:
        self._server, self._total = server, total
        self._grpc = triton.InferenceServerClient(server.url("grpc").removeprefix("grpc://"))
        self.answers = np.zeros(total, np.uint8)
        self.sent: Counter[str] = Counter()
        self.wrong: list[tuple[int, str]] = []
        self.cancelled = self.reloads = self.unasked = 0
        self._to_cancel: deque[tuple[int, Any]] = deque()
        self.memory: list[Memory] = []

    def run(self) -> None:
        for reply in exchange(self._server.ports["http"], self._messages(), CALLERS):
            self._judge(reply)
        time.sleep(1)  # The last cancellations are still on their way.
        if self._server.process.poll() is not None:
            answered, log = np.count_nonzero(self.answers), self._server.log[-3000:]
            raise RuntimeError(f"the server ended after {answered:,} answers:\n{log}")
        self.memory.append(memory(self._server))

    def _messages(self) -> Iterator[tuple[Any, bytes]]:
        """Requests go to one model in runs, so that its lists fill up."""
        period = self._total // RELOADS
        with ThreadPoolExecutor(1) as pool:
            reloading = pool.submit(int)
            for number in range(self._total):
                is_reloading, model = not reloading.done(), TURNS[number // RUN % len(TURNS)]
                if is_reloading:
                    model = RELOADED[self.reloads % 2]  # A reload must happen under traffic.
                if number % period == period // 4 and not is_reloading:
                    reloading.result()
                    reloading = pool.submit(self._reload, RELOADED[self.reloads % 2])
                    progress(f"   ({number:,} requests, {len(self.wrong)} wrong)")
                elif number >= self._total // 5 and not (self.memory or is_reloading):
                    self.memory.append(memory(self._server))
                x, level = request(number), (1, 2, 3, 3, 3, 3, 0)[number % 7]
                self.sent[model] += 1
                if number % RUN in CANCELLED_IN_RUN:
                    done = functools.partial(self._judge_cancelled, number, x)
                    call = self._grpc.async_infer(model, inputs_of({"x": x}), done, priority=3)
                    self._to_cancel.append((number, call))
                    continue
                header = HEADER % (number, level, *x.shape, x.nbytes)
                yield (number, x), message(model.encode(), header, x.tobytes())
            reloading.result()

    def _reload(self, model: str) -> None:
        (self._server.repository / model / "1" / "model.py").touch()
        self._grpc.load_model(model)
        server, deadline = psutil.Process(self._server.process.pid), time.monotonic() + 60
        while len(server.children()) > len(KEPT + RELOADED) and time.monotonic() < deadline:
            time.sleep(0.1)  # The old instance takes a moment to end.
        self.reloads += 1

    def _judge(self, reply: Reply) -> None:
        if reply.tag is None:
            self.unasked += 1
        if not reply.status:
            return
        number, x = reply.tag
        while self._to_cancel and self._to_cancel[0][0] < number:
            self._to_cancel.popleft()[1].cancel()
        if x[-1, -1] < 0:
            right = reply.status == 400 and b"holds %d" % x[-1, -1] in reply.body
        else:
            right = b'"shape":[%d,%d]' % x.shape in reply.body
            right = right and reply.body.endswith(b"}" + (x + x.shape[1]).tobytes())
        self._count(number, right, reply.body[:200])

    def _judge_cancelled(self, number: int, x: np.ndarray, result: Any, error: Any) -> None:
        """A request that is cancelled too late gets its answer."""
        in_time = error is not None and "CANCELLED" in error.status()
        self.cancelled += in_time
        right = in_time or (not error and np.array_equal(result.as_numpy("y"), x + x.shape[1]))
        self._count(number, right, error)

    def _count(self, number: int, right: bool, answer: object) -> None:
        self.answers[number] += 1
        if not right:
            self.wrong.append((number, repr(answer)))

    def doubled(self) -> int:
        """Second answers that reached the client, that the server counted, or that it refused."""
        found = self.unasked + int((self.answers > 1).sum())
        for model in KEPT:
            counted = self._grpc.get_inference_statistics(model).model_stats[0].inference_stats
            found += max(0, counted.success.count + counted.fail.count - self.sent[model])
        return found + self._server.log.count("a response could not be sent")


def run() -> Iterator[Figure]:
    total = int(os.environ.get("SOAK_REQUESTS", sized(500_000, 40_000)))
    with workspace() as home:
        for name in (*KEPT, *RELOADED):
            add_files(home, name, CONFIG % name.partition("_")[0], MODEL)
        with serve(home, supply_strategy=True) as server:
            soak = Soak(server, total)
            soak.run()
            faults = {
                "wrong": len(soak.wrong),
                "lost": int((soak.answers == 0).sum()),
                "doubled": soak.doubled(),
            }
    for number, answer in soak.wrong[:10]:
        progress(f"   request {number} got {answer}")
    detail = ", ".join(f"{count} {kind}" for kind, count in faults.items())
    detail += f"; {soak.cancelled:,} cancelled in time, {soak.reloads} reloads"
    yield Figure(f"faulty answers in {total:,}", [sum(faults.values())], 0, True, detail, "")
    yield from memory_figures("soak", soak.memory[0], soak.memory[-1])
