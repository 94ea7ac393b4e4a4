"""Drives an instance through a seeded story of arrivals, faults, floods, cancels and an unload.

Each story draws its features and options in combination. Most events happen inside the model's
hooks, which is where they would catch the engine half way.
"""

import gc
import json
import random
import sys
import threading
import time
import weakref
from dataclasses import dataclass, field

import numpy as np

import tritonbatch as tb
from tritonbatch._engine.definition import Definition, Hooks
from tritonbatch._schedule.pauses import running, using
from tritonbatch._spec.config import ModelConfig
from tritonbatch.decode._base import Decoder
from tritonbatch.hosts._triton.instance import Instance
from tritonbatch.testing import _backend

# A request that holds one of these values gets this code, whatever else happens.
RAISES, REFUSED, MISSHAPEN, EXHAUSTS, OUT_OF_BOUNDS = -1, -2, -3, -4, -9
CODES = {RAISES: "INTERNAL", MISSHAPEN: "INTERNAL", EXHAUSTS: "INTERNAL"}
CODES |= {REFUSED: "INVALID_ARG", OUT_OF_BOUNDS: "INVALID_ARG"}
KINDS = ("plain", "plain", "steps", "stream", "sequence")
STATE_ROW = 8 * 32  # The bytes by which a row's state grows at each step.
MOST_STEPS = 4
FLOOD, CALLERS = 150, 3  # The requests and callers of a flood. A probe must not wait for its end.


@dataclass(eq=False)
class Sent:
    """What the story remembers of a request. The request itself must be free to go."""

    x: np.ndarray
    scale: int
    sequence: tuple = (0, False, False)
    is_cancelled: bool = False
    responses: list = field(default_factory=list)
    finals: int = 0


class Handle(_backend.InferenceRequest):
    def send(self, response=None, flags=0):
        self.story.receive(self.sent, response, flags)

    def is_cancelled(self):
        if self.sent.finals:
            self.story.violations.append("an answered request was asked about")
        return self.sent.is_cancelled


class Simulation:
    def __init__(self, seed, scheduler):
        self.draw = draw = random.Random(seed)
        self.kind = kind = KINDS[seed % len(KINDS)]
        self.is_preemptive = scheduler == "preemptive"
        self.decoder = draw.choice([None, None, "own", "built-in"])
        self.reads = kind == "plain" and not self.decoder and draw.random() < 0.4
        self.fans_out = kind in ("plain", "steps") and not self.reads and draw.random() < 0.3
        self.preprocesses = draw.random() < 0.4
        self.has_state = kind != "plain"
        self.options = tb.Options(
            arrays="numpy",
            metrics=False,
            plan=draw.choice(["auto", "single"]),
            max_rows=draw.choice([2, 5, 16]),
            max_elements=draw.choice([None, 40]),
            allowed_rows=draw.choice([(), (), (1, 2, 4)]),
            max_queue_rows=draw.choice([20, 4096]),
            max_wait_ms=draw.choice([0.01, 1000]),
            max_state_bytes=draw.choice(
                [1 << 30, 1 << 30 if kind == "sequence" else 3 * STATE_ROW]
            ),
            until="done" if kind in ("steps", "stream") else None,
            group_by=("scale",),
        )
        self.sent, self.violations, self.handles = [], [], weakref.WeakSet()
        self.memory_rows = 99
        self.buffer = np.zeros((16, 12), np.int64)  # The model writes every result into it.
        self.arrivals_left, self.flood_left, self.probe = 6, 0, None
        self.open_sequences, self.state_bytes = set(), {}
        self.unload_due = threading.Event()
        self.unloaded = False
        self.lock = threading.RLock()  # Triton calls `execute` from one thread at a time.
        sys.modules.setdefault("triton_python_backend_utils", _backend)
        config = self.config()
        args = {"model_config": json.dumps(config)}
        self.instance = Instance(self.definition(ModelConfig.read(config)), args, scheduler)

    # The model.

    def config(self):
        numbers = {"data_type": "TYPE_INT64", "dims": [-1], "allow_ragged_batch": True}
        x = {"data_type": "TYPE_STRING", "dims": [1]} if self.decoder else numbers
        config = {"max_batch_size": 64, "input": [{"name": "x", **x}]}
        config["output"] = [{"name": "y", **numbers}]
        config["model_transaction_policy"] = {"decoupled": self.kind == "stream"}
        if self.kind == "sequence":
            return config | {"sequence_batching": {"max_sequence_idle_microseconds": 10**9}}
        return config | {"dynamic_batching": {"priority_levels": 3, "default_priority_level": 2}}

    def definition(self, config):
        hooks = Hooks(
            predict=self.predict,
            read=self.read if self.reads else None,
            fan_out=self.fan_out if self.fans_out else None,
            preprocess=self.preprocess if self.preprocesses else None,
        )
        decode = None
        if self.decoder == "own":
            decode = lambda items: list(map(self.decode, items))  # noqa: E731
        elif self.decoder:
            decode = Decoder(self.decode, 1000)
            decode._dims, decode._runs_on_own_thread = (-1,), True
        inputs = {"x": tb.Input(lengths="n", bounds=(-4, 10**9), decode=decode)}
        past = tb.State(dims=(-1, STATE_ROW // 8), dtype="INT64", side="left", lengths="kept")
        state = {"past": past} if self.has_state else None
        outputs = {"y": tb.Output(like="x")}
        return Definition(config, hooks, inputs, outputs, self.options, state=state)

    def decode(self, text):
        self.meanwhile()
        return self.unless_refused(np.array(json.loads(text)))

    def read(self, request):
        """Its result depends on all of the request's rows, so the request may not be cut."""
        self.meanwhile()
        x = self.unless_refused(request["x"])
        return {"x": np.where(x > 0, x + len(x), x)}

    def fan_out(self, row):
        return {"x": [row["x"], np.where(row["x"] > 0, row["x"] + 500, row["x"])]}

    def preprocess(self, rows):
        self.meanwhile()
        return {"x": list(map(self.unless_refused, rows["x"]))}

    def unless_refused(self, x):
        if REFUSED in x:
            raise tb.RequestError("refused")
        return x

    def predict(self, batch):
        x = batch["x"].copy()
        batch["x"][:] = 0  # Neither a retry nor the next step may see this.
        if len(x) > self.options.max_rows or x.size > (self.options.max_elements or x.size):
            self.violations.append(f"a call of shape {x.shape} broke a budget")
        results, added = self.step(batch, x) if self.has_state else ({}, 0)
        self.meanwhile()
        if running.pauses:
            running.pauses.between_layers(True)  # As `tb.interruptible` does.
        if RAISES in x:
            raise ValueError
        self.unless_refused(x)
        if EXHAUSTS in x or len(x) > self.memory_rows:
            raise MemoryError
        y = self.buffer[: len(x), : x.shape[1]]
        y[:] = x * batch.parameters["scale"] + (batch["n"] + added)[:, None]
        if self.options.until:
            self.count_state(x[:, 0], results)
        return {"y": y[:, 1:] if MISSHAPEN in x else y, **results}

    def step(self, batch, x):
        """The state gains the row's first value. The answer shows its sum, and a count of steps
        that is kept in the context."""
        first = np.broadcast_to(x[:, :1, None], (len(x), 1, STATE_ROW // 8))
        past, kept = np.concatenate([batch["past"], first], 1), batch["kept"] + 1
        batch["past"][:] = 7
        counts = [0] * len(x)
        for row, context in enumerate(batch.context):
            counts[row] = context["steps"] = context.get("steps", 0) + 1
        done = kept > x[:, 0] % MOST_STEPS
        return {"past": past, "kept": kept, "done": done}, past[..., 0].sum(1) + counts

    def count_state(self, markers, results):
        with self.lock:
            for marker, kept, done in zip(markers, results["kept"], results["done"], strict=True):
                self.state_bytes[marker] = 0 if done or marker < 0 else kept * STATE_ROW
            live = (
                n for m, n in self.state_bytes.items() if n and not self.sent[m // 1000 - 1].finals
            )
            # One row may always go on, so that a full store cannot stand still.
            if (held := sum(live)) > self.options.max_state_bytes + MOST_STEPS * STATE_ROW:
                self.violations.append(f"{held} bytes of state broke the budget")

    def alone(self, sent, earlier):
        """The responses to a request by itself. `earlier` holds its sequence's first values."""
        x = sent.x + len(sent.x) * self.reads
        if self.fans_out:
            x = np.stack([x, x + 500], 1).reshape(-1, x.shape[1])
        plain = x * sent.scale + x.shape[1]
        if self.kind == "plain":
            return [plain]
        if self.kind == "sequence":
            return [plain + sum(earlier) + x[0, 0] + len(earlier) + 1]
        rows = [
            [row + step * (first + 1) for step in range(1, first % MOST_STEPS + 2)]
            for row, first in zip(plain, x[:, 0], strict=True)
        ]
        if self.kind == "stream":
            return [step[None] for step in rows[0]]
        rows = list(map(np.concatenate, rows))
        return [np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])]

    # The story.

    def meanwhile(self):
        if self.flood_left:
            time.sleep(0.0002)  # A decoding thread lets the others run, as a real decoder does.
        with self.lock:
            chance = self.draw.random()
            if self.flood_left and not self.probe.finals:
                if sum(not each.finals for each in self.sent) <= CALLERS:
                    self.flood_left -= 1
                    self.execute([self.request(*self.flood)])
            elif chance < 0.1:
                self.draw.choice(self.sent).is_cancelled = True
            elif chance < 0.2:
                self.memory_rows = self.draw.choice([1, 3, 99])
            elif chance < 0.5 and self.is_preemptive and self.arrivals_left > 0:
                self.arrive()
            elif chance > 0.996:
                self.unload_due.set()

    def request(self, level=None, fault=None):
        draw = self.draw
        rows = 1 if level or self.kind in ("stream", "sequence") else draw.choice([1, 1, 2, 7])
        shape = (rows, draw.randint(1, 10))
        x = 1000 * (len(self.sent) + 1) + np.arange(shape[0] * shape[1]).reshape(shape)
        x += draw.randrange(MOST_STEPS)
        if fault or (not level and draw.random() < 0.2):
            x[draw.randrange(rows), 0] = fault or draw.choice(list(CODES))
        self.sent.append(sent := Sent(x, draw.choice([2, 2, 3])))
        if self.kind == "sequence":
            name, ends = draw.randint(1, 4), draw.random() < 0.3
            sent.sequence = (name, name not in self.open_sequences, ends)
            (self.open_sequences.discard if ends else self.open_sequences.add)(name)
        data = np.array([[json.dumps(row).encode()] for row in x.tolist()], object)
        parameters = {"scale": sent.scale, "priority_level": level or draw.randint(0, 3)}
        tensors = [_backend.Tensor("x", data if self.decoder else x.copy())]
        handle = Handle("model", tensors, ["y"], parameters=parameters)
        handle.story, handle.sent, handle.sequence = self, sent, sent.sequence
        self.handles.add(handle)
        return handle

    def arrive(self):
        self.arrivals_left -= 1
        self.execute([self.request() for _ in range(self.draw.randint(1, 8))])

    def execute(self, handles):
        with using(None):  # Triton's thread is never inside a call.
            responses = self.instance.execute(handles)
        for handle, response in zip(handles, responses or (), strict=False):
            if response:
                handle.send(response, _backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def receive(self, sent, response, flags):
        if sent.finals and not flags:
            self.violations.append("a response came after the final one")
        if response:  # The server copies it now.
            sent.responses.append(
                response.error() or response.output_tensors()[0].as_numpy().copy()
            )
        sent.finals += bool(flags)

    def wait(self):
        deadline = time.monotonic() + 60
        while not (all(each.finals for each in self.sent) or self.unload_due.is_set()):
            if not self.is_preemptive or time.monotonic() > deadline:
                self.violations.append("a request was left unanswered")
                self.unload_due.set()
            time.sleep(0.0005)

    def starve(self):
        """Bad or urgent requests keep coming, one from each call, until a probe is answered."""
        is_prepared = self.decoder or self.reads or self.preprocesses
        floods = [(3, REFUSED)] * bool(is_prepared) + [(1, None)] * (self.options.max_wait_ms < 1)
        if not floods or self.options.max_queue_rows < 4096:
            return
        with self.lock:
            self.flood, self.flood_left, self.memory_rows = self.draw.choice(floods), FLOOD, 99
            handles = [self.request(3), self.request(*self.flood)]
            self.probe = handles[0].sent
            self.execute(handles)
        del handles
        self.wait()
        if not self.flood_left:
            self.violations.append("a good request starved")

    def run(self):
        """Plays the story, and returns what went wrong."""
        while self.arrivals_left > 0 and not self.unload_due.is_set():
            with self.lock:
                self.arrive()
            self.wait()
        if self.is_preemptive and self.kind != "sequence" and not self.unload_due.is_set():
            self.starve()
        with self.lock:
            self.unloaded, self.arrivals_left, self.flood_left = self.unload_due.is_set(), 0, 0
        self.instance.stop()
        if self.handles and gc.collect() is not None and self.handles:
            self.violations.append("a request was left behind")
        if self.options.until and self.instance.engine.steps.held()[1]:
            self.violations.append("state was left behind")
        histories = {}
        faults = [self.fault_in_answer(sent, histories) for sent in self.sent]
        return self.violations + list(filter(None, faults))

    def fault_in_answer(self, sent, histories):
        if sent.finals != 1:
            return f"a request got {sent.finals} final responses"
        name, starts, ends = sent.sequence
        *arrays, last = sent.responses
        error = None if isinstance(last, np.ndarray) else last
        is_shed = error and error.code() == "UNAVAILABLE"
        if starts and not is_shed:
            histories[name] = []
        earlier = histories.pop(name, None) if ends else histories.get(name)
        codes = {CODES[value] for value in CODES if value in sent.x}
        if error is None:
            arrays.append(last)
            if codes:
                return "a bad request got an answer"
        expected = self.alone(sent, earlier or []) if arrays else []
        if not all(map(np.array_equal, arrays, expected)) or (
            not error and len(arrays) != len(expected)
        ):
            return None if self.has_lost_a_link(sent) else "a request got another answer than alone"
        if error is None:
            (earlier if earlier is not None else []).append(sent.x[0, 0])
            return None
        codes |= {"CANCELLED"} if sent.is_cancelled else set()
        if self.is_preemptive and (self.unloaded or self.options.max_queue_rows < 4096):
            codes.add("UNAVAILABLE")
        if error.code() in codes or self.has_lost_a_link(sent):
            return None
        return f"a request was failed with {error.code()}: {error.message()}"

    def has_lost_a_link(self, sent):
        """Whether a full queue has refused the start or the end of this request's sequence."""
        return any(
            each.sequence[0] == sent.sequence[0] and any(each.sequence[1:])
            for each in self.sent[: self.sent.index(sent)]
            if getattr(each.responses[-1], "code", str)() == "UNAVAILABLE"
        )
