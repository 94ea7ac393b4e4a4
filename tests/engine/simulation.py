"""Drives the engine through a seeded story of arrivals, faults, cancels and an unload.

Most events happen inside `predict`, which is where they would catch the engine half way.
"""

import logging
import random
import threading
import time
from collections import defaultdict

import numpy as np

import tritonbatch as tb
from tritonbatch._current import current
from tritonbatch._engine.definition import Definition, Hooks
from tritonbatch._engine.inline import run_inline
from tritonbatch._engine.loop import Engine
from tritonbatch._engine.preemptive import Preemptive
from tritonbatch._engine.records import Request, Server
from tritonbatch._spec.config import ModelConfig

TENSOR = {"data_type": "TYPE_INT64", "dims": [-1], "allow_ragged_batch": True}
CONFIG = ModelConfig.read(
    {
        "max_batch_size": 16,
        "input": [{"name": "x", **TENSOR}],
        "output": [{"name": "y", **TENSOR}],
        "dynamic_batching": {"priority_levels": 3, "default_priority_level": 2},
    }
)
# A request that holds one of these values gets this code, whatever else happens.
RAISES, REFUSED, MISSHAPEN, EXHAUSTS, OUT_OF_BOUNDS = -1, -2, -3, -4, -9
CODES = {RAISES: "INTERNAL", MISSHAPEN: "INTERNAL", EXHAUSTS: "INTERNAL"}
CODES |= {REFUSED: "INVALID_ARG", OUT_OF_BOUNDS: "INVALID_ARG"}
QUIET = logging.Logger("simulation", logging.CRITICAL)


class Simulation:
    def __init__(self, seed, scheduler):
        self.draw = draw = random.Random(seed)
        self.options = tb.Options(
            scheduler=scheduler,
            max_rows=draw.choice([2, 5, 16]),
            max_elements=draw.choice([None, 40]),
            allowed_rows=draw.choice([(), (), (1, 2, 4)]),
            max_queue_rows=draw.choice([20, 4096]),
            max_wait_ms=draw.choice([0.01, 1000]),
            group_by=("scale",),
        )
        self.sent, self.cancelled = [], set()
        self.responses = defaultdict(list)
        self.violations = []
        self.memory_rows = 99
        self.buffer = np.zeros((16, 12), np.int64)  # The model writes every result into it.
        self.arrivals_left = 8
        self.unload_due = threading.Event()
        self.unloaded = False
        self.engine = Engine(self.definition(), Server(self.send, self.is_cancelled, True), QUIET)
        self.policy = Preemptive(self.engine) if scheduler == "preemptive" else None

    def definition(self):
        hooks = Hooks(predict=self.predict, preprocess=self.draw.choice([None, self.preprocess]))
        inputs = {"x": tb.Input(lengths="n", bounds=(-4, 10**9))}
        return Definition(CONFIG, hooks, inputs, {"y": tb.Output(like="x")}, self.options)

    def preprocess(self, rows):
        self.meanwhile()
        if any(REFUSED in row for row in rows["x"]):
            raise tb.RequestError("refused")
        return rows

    def predict(self, batch):
        x = batch["x"].numpy().copy()
        batch["x"].zero_()  # A retry must not see this.
        if len(x) > self.options.max_rows or x.size > (self.options.max_elements or x.size):
            self.violations.append(f"a call of shape {x.shape} broke a budget")
        self.meanwhile()
        if current.call.pauses:
            current.call.pauses.between_layers()  # As `tb.interruptible` does.
        if RAISES in x:
            raise ValueError
        if REFUSED in x:
            raise tb.RequestError("refused")
        if EXHAUSTS in x or len(x) > self.memory_rows:
            raise MemoryError
        y = self.buffer[: len(x), : x.shape[1]]
        y[:] = x * batch.parameters["scale"] + batch["n"].numpy()[:, None]
        return {"y": y[:, 1:] if MISSHAPEN in x else y}

    def alone(self, request):
        x = request.inputs["x"]
        return x * request.parameters["scale"] + x.shape[1]

    def meanwhile(self):
        chance = self.draw.random()
        if chance < 0.15:
            self.cancelled.add(self.draw.choice(self.sent))
        elif chance < 0.3:
            self.memory_rows = self.draw.choice([1, 3, 99])
        elif chance < 0.6 and self.policy and self.arrivals_left > 0:
            self.arrive()
        elif chance > 0.99:
            self.unload_due.set()

    def request(self):
        draw = self.draw
        shape = (draw.choice([1, 1, 2, 7]), draw.randint(1, 10))
        x = 1000 * (len(self.sent) + 1) + np.arange(shape[0] * shape[1]).reshape(shape)
        if draw.random() < 0.2:
            x[draw.randrange(shape[0]), 0] = draw.choice(list(CODES))
        parameters = {"scale": draw.choice([2, 2, 3]), "priority_level": draw.randint(0, 3)}
        # It has waited for a second, which makes it worth asking whether it is cancelled.
        self.sent.append(Request(None, {"x": x}, time.monotonic() - 1, parameters))
        return self.sent[-1]

    def arrive(self):
        self.arrivals_left -= 1
        requests = [self.request() for _ in range(self.draw.randint(1, 8))]
        if self.policy:
            self.policy.submit(requests)
        else:
            for response in run_inline(self.engine, requests).values():
                self.send(response)

    def send(self, response):
        outputs = response.outputs and response.outputs["y"].copy()  # As the server does.
        self.responses[response.request].append(response.error or outputs)

    def is_cancelled(self, request):
        if request in self.responses:
            self.violations.append("an answered request was asked about")
        return request in self.cancelled

    def run(self):
        """Plays the story, and returns what went wrong."""
        while self.arrivals_left > 0 and not (self.policy and self.unload_due.is_set()):
            self.arrive()
            deadline = time.monotonic() + 2
            while len(self.responses) < len(self.sent) and not self.unload_due.is_set():
                if not self.policy or time.monotonic() > deadline:
                    self.violations.append("a request was left unanswered")
                    self.arrivals_left = 0
                    break
                time.sleep(0.0005)
        if self.policy:
            self.unloaded = self.unload_due.is_set()
            self.policy.close()
        return self.violations + list(filter(None, map(self.fault_in_answer, self.sent)))

    def fault_in_answer(self, request):
        responses = self.responses.get(request, [])
        if len(responses) != 1:
            return f"a request got {len(responses)} responses"
        (response,) = responses
        codes = {CODES[value] for value in CODES if value in request.inputs["x"]}
        if isinstance(response, np.ndarray):
            right = not codes and np.array_equal(response, self.alone(request))
            return None if right else "a request got another answer than it gets alone"
        if request in self.cancelled:
            codes.add("CANCELLED")
        if self.unloaded or (self.policy and self.options.max_queue_rows < 4096):
            codes.add("UNAVAILABLE")
        return None if response.code in codes else f"a request was failed with {response}"
