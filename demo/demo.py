"""Starts Triton, sends it sentences from concurrent callers, and shows what the batching did."""

import json
import shutil
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from tritonbatch._cli.tools.server import Server
from tritonbatch._errors import ToolError

HERE = Path(__file__).parent
MODELS = HERE.parent / "model_repository"
NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Good morning.",
    "Where is the nearest train station?",
    "The committee postponed its decision until the auditors had seen last year's accounts.",
    "Batching keeps a model busy.",
    "A river runs through the old town, past the market, the mill and the school, to the sea.",
    "Thanks!",
    "How long should I boil an egg?",
    "Padding is wasted work, so rows of like length belong together.",
]
# Added to a copy of the example's model.py, to write down each call.
WATCH = """

import json
_predict = TritonPythonModel.predict

def _watched(self, batch):
    with open(self.directory / "calls", "a") as file:
        print(json.dumps(list(batch["input_ids"].shape)), file=file)
    return _predict(self, batch)

TritonPythonModel.predict = _watched
"""
# Added to another copy, so that an urgent request may pause a call between the network's layers.
INTERRUPTIBLE = """

_load = TritonPythonModel.load

def _load_interruptible(self):
    _load(self)
    self.net = tb.interruptible(self.net)

TritonPythonModel.load = _load_interruptible
"""
LEVELS = {"urgent": 1, "bulk": 3}


def choose_model() -> tuple[str, Callable[[str], list[int]]]:
    try:
        from transformers import AutoModel, AutoTokenizer, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        AutoModel.from_pretrained(NAME)
    except Exception as error:
        print(f"{NAME} is out of reach ({type(error).__name__}), so this uses the small model.")
        return "tiny", lambda text: [zlib.crc32(word.encode()) % 30522 for word in text.split()]
    print(f"The model is {NAME}.")
    return "embed", tokenizer.encode


def copy_model(name: str, folder: Path, old: str, new: str) -> Path:
    shutil.copytree(MODELS / name, folder)
    config = folder / "config.pbtxt"
    config.write_text(config.read_text().replace(old, new))
    return folder


def token_input(rows: list[list[int]]) -> list[triton.InferInput]:
    ids = np.array(rows, np.int64)
    return [triton.InferInput("input_ids", ids.shape, "INT64").set_data_from_numpy(ids)]


def show_batching(server: Server, calls: Path, rows: list[list[int]]) -> bool:
    def ask(row: list[int]) -> np.ndarray:
        with triton.InferenceServerClient(server.url("grpc").removeprefix("grpc://")) as client:
            return client.infer("batching", token_input([row])).as_numpy("embedding")

    with ThreadPoolExecutor(len(rows)) as pool:
        together = list(pool.map(ask, rows))
    ran = [json.loads(line) for line in calls.read_text().splitlines()]
    print(f"\n{len(rows)} callers at once")
    print("  came in:", *([1, len(row)] for row in rows))
    print("  ran as: ", *ran)
    print("\nEach answer beside the answer to the same request alone")
    equal = True
    for sentence, row, answer in zip(SENTENCES, rows, together, strict=True):
        difference = np.abs(answer - ask(row)).max()
        equal &= bool(difference < 1e-5)
        verdict = "equal" if difference < 1e-5 else "DIFFERENT"
        print(f"  {verdict} (within {difference:.0e})  {sentence[:60]}")
    return equal


def show_priority(server: Server, rows: list[list[int]]) -> None:
    with triton.InferenceServerClient(server.url("grpc").removeprefix("grpc://")) as client:

        def median_ms(priority: int) -> float:
            times = []
            for _ in range(5):
                started = time.perf_counter()
                client.infer("priority", token_input([rows[1]]), priority=priority)
                times.append(1000 * (time.perf_counter() - started))
            return float(np.median(times))

        def flood() -> None:
            while not enough.is_set():
                client.infer("priority", token_input([rows[4] * 3] * 32), priority=LEVELS["bulk"])

        enough = threading.Event()
        with ThreadPoolExecutor(4) as pool:
            floods = [pool.submit(flood) for _ in range(4)]
            try:
                time.sleep(1)
                waits = {name: median_ms(priority) for name, priority in LEVELS.items()}
            finally:
                enough.set()
        for each in floods:
            each.result()
    print("\nOne short request, while 128 rows of bulk work are in flight")
    for name, wait in waits.items():
        print(f"  as {name}, by client.infer(..., priority={LEVELS[name]}): {wait:.0f} ms")


def main() -> int:
    name, tokenize = choose_model()
    rows = [tokenize(sentence) for sentence in SENTENCES]
    with tempfile.TemporaryDirectory() as scratch:
        # The delay makes these few callers meet. Under real load, batches form without one.
        block = "dynamic_batching {"
        delay = f"{block} max_queue_delay_microseconds: 100000"
        version = copy_model(name, Path(scratch, "batching"), block, delay) / "1"
        with open(version / "model.py", "a") as file:
            file.write(WATCH)
        levels = "priority_levels: 3 default_priority_level: 2"
        preemptive = 'parameters { key: "scheduler" value { string_value: "preemptive" } }'
        other = copy_model(
            name, Path(scratch, "priority"), block, f"{preemptive}\n{block} {levels}"
        )
        with open(other / "1" / "model.py", "a") as file:
            file.write(INTERRUPTIBLE if name == "embed" else "")
        print("Starting Triton ...", flush=True)
        with Server(
            Path(scratch), flags=["--disable-auto-complete-config"], supply_strategy=True
        ) as server:
            equal = show_batching(server, version / "calls", rows)
            show_priority(server, rows)
    print("\nTriton has stopped.")
    return 0 if equal else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ToolError as problem:
        sys.exit(str(problem))
