"""Text to embedding through OpenAI's API in INT8, beside an infinity server at its best batch
size."""

import base64
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import urllib3

from tritonbatch._cli.tools.server import LOOPBACK

from .callers import post_all
from .front_end import front_end
from .peers.tokens import NAMES
from .rounds import Figure, interleave, mixed_lengths, progress, ratio, sized
from .servers import infinity
from .serving import PEERS, add_pretrained, sentence, serve, workspace

ENVIRONMENT = Path(__file__).parents[1] / "build" / "infinity"
REQUIREMENTS = PEERS / "infinity-requirements.txt"
BATCH_SIZES = (4, 8, 16, 32)
ENGINES = {"torch": NAMES["minilm"], "optimum": "Xenova/all-MiniLM-L6-v2"}
CALLERS, ROUNDS, REQUESTS = 64, 7, 128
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


def asker(url: str, model: str) -> Ask:
    def ask(text: str) -> np.ndarray:
        body = {"model": model, "input": [text], "encoding_format": "base64"}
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
    with workspace() as home:
        add_pretrained(home, "ours", NAMES["minilm"], "--dtype=int8")
        with serve(home, supply_strategy=True) as server, front_end(server) as port:
            ours = asker(f"http://{LOOPBACK}:{port}/v1/embeddings", "ours")
            for engine, model in ENGINES.items():
                with infinity(program, home, engine, model, BATCH_SIZES) as url:
                    yield against(ours, url, engine)


def against(ours: Ask, url: str, engine: str) -> Figure:
    lengths, count = mixed_lengths((ROUNDS + 2) * REQUESTS), sized(REQUESTS, 8)
    texts = [sentence(min(words, 254), number) for number, words in enumerate(lengths)]
    draws = [texts[first : first + count] for first in range(0, len(texts), REQUESTS)]
    peers = {str(size): asker(url, str(size)) for size in BATCH_SIZES}
    cosine = min(peers["4"](text) @ ours(text) for text in texts[:32])
    trial = race({"ours": ours, **peers}, draws[:2])  # This also warms both servers up.
    best = max(peers, key=lambda size: statistics.mean(trial[size]))
    found = race({"ours": ours, "infinity": peers[best]}, draws[2:])
    work = f"embeddings in INT8, against infinity's engine {engine} with batches of {best}"
    figure = ratio(work, found["ours"], found["infinity"], 2)
    figure.detail += f"; their least cosine is {cosine:.4f}"
    return figure
