"""Text to embedding over HTTP, beside an infinity server at its best batch size."""

import base64
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import urllib3

from tritonbatch.client import Client
from tritonbatch.testing._samples import generate

from .callers import post_all
from .peers.tokens import NAMES
from .rounds import Figure, interleave, mixed_lengths, progress, ratio, sized
from .servers import infinity
from .serving import PEERS, add_model, serve, workspace

ENVIRONMENT = Path(__file__).parents[1] / "build" / "infinity"
REQUIREMENTS = PEERS / "infinity-requirements.txt"
BATCH_SIZES = (4, 8, 16, 32)
CALLERS, ROUNDS, REQUESTS = 64, 9, 128
# infinity closes a connection that was idle during the other's turn, perhaps just as it is used.
HTTP = urllib3.PoolManager(
    maxsize=CALLERS, timeout=120, retries=urllib3.Retry(2, allowed_methods=None)
)

Ask = Callable[[str], np.ndarray]


def install() -> Path:
    """infinity's program. It needs an older transformers, so it has an environment of its own."""
    installed = ENVIRONMENT / REQUIREMENTS.name
    if not installed.exists() or installed.read_text() != REQUIREMENTS.read_text():
        progress(f"   (installing infinity into {ENVIRONMENT})")
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        pip = [ENVIRONMENT / "bin" / "python", "-m", "pip"]
        subprocess.run([*pip, "install", "--quiet", "-r", REQUIREMENTS], check=True)
        installed.write_text(REQUIREMENTS.read_text())
    return ENVIRONMENT / "bin" / "infinity_emb"


def ask_triton(url: str) -> Ask:
    def ask(text: str) -> np.ndarray:
        body = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [text]}]}
        reply = HTTP.request("POST", f"{url}/v2/models/ours/infer", json=body).json()
        return np.array(reply["outputs"][0]["data"], np.float32)

    return ask


def ask_infinity(url: str, batch_size: int) -> Ask:
    def ask(text: str) -> np.ndarray:
        # Its answers cost least in base64.
        body = {"model": str(batch_size), "input": [text], "encoding_format": "base64"}
        reply = HTTP.request("POST", url, json=body).json()
        return np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), np.float32)

    return ask


def race(contenders: dict[str, Ask], draws: list[list[str]]) -> dict[str, list[float]]:
    """Requests per second for each draw of texts."""
    progress(f"   ({', '.join(contenders)})")
    turns = {name: iter(draws) for name in contenders}

    def throughput(name: str) -> float:
        return post_all(contenders[name], next(turns[name]), CALLERS)

    return interleave({name: lambda name=name: throughput(name) for name in turns}, len(draws))


def run() -> Iterator[Figure]:
    program = install()
    yield against(program, "torch", NAMES["minilm"], 2.0)
    yield against(program, "optimum", "Xenova/all-MiniLM-L6-v2", None)


def against(program: Path, engine: str, model: str, target: float | None) -> Figure:
    with workspace() as home:
        add_model(home, "ours", "text_embed")
        with serve(home) as server, infinity(program, home, engine, model, BATCH_SIZES) as url:
            with Client(server.url("grpc"), "ours") as client:
                samples = generate(client._config, mixed_lengths((ROUNDS + 2) * REQUESTS))
            texts = [each["text"].item().decode() for each in samples]
            count = sized(REQUESTS, 8)
            draws = [texts[first : first + count] for first in range(0, len(texts), REQUESTS)]

            ours = ask_triton(server.url("http"))
            peers = {str(size): ask_infinity(url, size) for size in BATCH_SIZES}
            for text in texts[:8]:
                for peer in peers.values():
                    np.testing.assert_allclose(peer(text), ours(text), atol=1e-4)

            trial = race({"ours": ours, **peers}, draws[:2])  # This also warms both servers up.
            best = max(peers, key=lambda size: statistics.mean(trial[size]))
            found = race({"ours": ours, "infinity": peers[best]}, draws[2:])
    work = f"text to embedding over HTTP, against infinity's {engine} engine with batches of {best}"
    return ratio(work, found["ours"], found["infinity"], target)
