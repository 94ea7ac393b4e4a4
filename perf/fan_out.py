"""Requests that become many rows, or come padded, against models that take one at a time."""

from collections.abc import Iterator

import numpy as np

from .callers import race_samples
from .rounds import Figure, mixed_lengths, ratio
from .serving import (
    add_model,
    edit_model,
    require_same_answers,
    sentence,
    serve,
    token_rows,
    workspace,
)

PADDED_TO = 128


def rerank() -> Iterator[Figure]:
    counts = np.linspace(1, 100, 4).astype(int)
    samples = [
        {
            "query": np.array([[sentence(8, count)]], object),
            "passages": np.array([[sentence(n, n) for n in mixed_lengths(count, count)]], object),
        }
        for count in counts
    ]
    with workspace() as home:
        add_model(home, "ours", "rerank")
        add_model(home, "loop", "rerank", "rerank.py")
        with serve(home) as server:
            url = server.url("grpc")
            require_same_answers([(url, "loop"), (url, "ours")], samples[1:2], "scores")
            found = race_samples(url, ("ours", "loop"), samples, len(samples), 6)
    work = "rerank, 1 to 100 passages, against a padded call for each request"
    yield ratio(work, found["ours"], found["loop"], 1.8)


def padded_by_clients() -> Iterator[Figure]:
    samples = []
    for row in token_rows(np.minimum(mixed_lengths(65), PADDED_TO)):
        ids = np.pad(row["input_ids"], ((0, 0), (0, PADDED_TO - row["input_ids"].size)))
        samples.append({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)})
    with workspace() as home:
        add_model(home, "ours", "embed")
        edit_model(home, "ours", "1/model.py", 'mask="attention_mask"', 'trim="attention_mask"')
        add_model(home, "loop", "embed", "prepadded.py")
        mask = 'input { name: "attention_mask" data_type: TYPE_INT64 dims: [-1] }\noutput {'
        for name in ("ours", "loop"):
            edit_model(home, name, "config.pbtxt", "output {", mask)
        with serve(home) as server:
            url = server.url("grpc")
            require_same_answers([(url, "loop"), (url, "ours")], samples[:8], "embedding")
            found = race_samples(url, ("ours", "loop"), samples, 64, 6)
    work = f"MiniLM for clients that pad to {PADDED_TO}, against a call for each request"
    yield ratio(work, found["ours"], found["loop"], 2.5)


def run() -> Iterator[Figure]:
    yield from rerank()
    yield from padded_by_clients()
