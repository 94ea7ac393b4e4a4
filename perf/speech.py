"""whisper-tiny as `new --from` writes it, through Triton, against faster-whisper in INT8."""

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from tritonbatch.client import Client

from . import engines
from .generator import ask_all
from .rounds import Figure, interleave, ratio
from .serving import SPEECH, add_pretrained, serve, workspace

WHISPER = "openai/whisper-tiny"


def recordings(home: Path) -> list[str]:
    """In each, the speech comes again after a pause."""
    (sound, rate), paths = soundfile.read(SPEECH, dtype="float32"), []
    for seconds in range(6):
        paths.append(str(home / f"{seconds}.flac"))
        soundfile.write(paths[-1], np.concatenate([sound, np.zeros(seconds * rate), sound]), rate)
    return paths


def race(title: str, client: Client, peer: Any, paths: list[str], target: float) -> Figure:
    def ours() -> tuple[float, list[str]]:
        requests = [{"audio": Path(each).read_bytes(), "language": "en"} for each in paths]
        started = time.perf_counter()
        texts = ask_all(client.infer, requests, "text")
        return time.perf_counter() - started, texts

    ways = {"ours": ours} | {
        name: functools.partial(peer, (paths, name == "batched")) for name in ("batched", "loop")
    }
    texts = {name: [text.strip() for text in each()[1]] for name, each in ways.items()}
    found = interleave({n: lambda way=way: len(paths) / way()[0] for n, way in ways.items()}, 3)
    best = max(("batched", "loop"), key=lambda name: np.median(found[name]))
    figure = ratio(f"{title}, against faster-whisper", found["ours"], found[best], target)
    same = sum(a == b for a, b in zip(texts["ours"], texts[best], strict=True))
    figure.detail += f" ({best}); {same} of {len(paths)} texts are the same"
    return figure


def run() -> Iterator[Figure]:
    folder = engines.ctranslate2_whisper(WHISPER)
    with workspace() as home:
        paths = recordings(home)
        add_pretrained(home, "int8", WHISPER, "--dtype", "int8")
        for threads in (1, 2):
            os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
            with (
                serve(home, supply_strategy=True) as server,
                Client(server.url("grpc"), "int8") as client,
                engines.library("faster_whisper", folder, threads) as peer,
            ):
                title = f"whisper-tiny in INT8, {threads} threads"
                yield race(f"{title}, one recording", client, peer, paths[:1], 1.0)
                yield race(f"{title}, six recordings", client, peer, paths, 1.5)
