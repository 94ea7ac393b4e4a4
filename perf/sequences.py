"""Streaming audio features for many sequences, against a model with a dict of states."""

from collections.abc import Iterator

import numpy as np

from tritonbatch._cli.tools.perf_analyzer import Load
from tritonbatch.client import Client

from .rounds import Figure, ratio
from .serving import add_model, edit_model, input_file, race, serve, workspace

SEQUENCES = 64
NOTHING = 'pb_utils.InferenceResponse([pb_utils.Tensor("features", SILENCE)])'


def run() -> Iterator[Figure]:
    random = np.random.default_rng(0)
    sizes = random.integers(640, 2560, 50)  # From 40 to 160 ms at 16 kHz.
    chunks = [{"samples": random.normal(size=(1, size)).astype(np.float32)} for size in sizes]
    with workspace() as home:
        add_model(home, "ours", "stream_features")
        add_model(home, "loop", "stream_features", "features.py")
        add_model(home, "empty", "stream_features", "features.py")
        edit_model(home, "empty", "1/model.py", "self.answer(request)", NOTHING)
        with serve(home) as server:
            url, answers = server.url("grpc"), []
            for name in ("ours", "loop"):
                with Client(url, name) as client, client.sequence() as sequence:
                    replies = [sequence.infer(each, last=each is chunks[-1]) for each in chunks]
                answers.append(np.concatenate([each["features"] for each in replies], 1))
            np.testing.assert_allclose(*answers, atol=1e-3)
            recording = input_file(home, url, "ours", chunks)
            loads = {n: Load(url, n, recording, SEQUENCES) for n in ("ours", "loop", "empty")}
            found = race(loads, 7, 1.5)
    work = f"audio features, {SEQUENCES} sequences, against a loop with a dict of states"
    yield ratio(work, found["ours"], found["loop"], 1.8)
    yield ratio("the same, for a model that computes nothing", found["empty"], found["loop"])
