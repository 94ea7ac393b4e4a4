"""A model that costs almost nothing, so that the library's own work shows."""

import statistics
from collections.abc import Iterator

from tritonbatch._cli.tools.perf_analyzer import Load

from .rounds import Figure, mixed_lengths, ratio, sized
from .serving import (
    add_model,
    input_file,
    race,
    require_same_answers,
    serve,
    token_rows,
    workspace,
)

# Two processes of the same model can differ by 5% for as long as they live, so each start of
# the server counts as one round, with the mean of its turns.
STARTS, TURNS = 6, 2
NAMES = ("ours", "unmetered", "pad", "empty")


def run() -> Iterator[Figure]:
    with workspace() as home:
        add_model(home, "ours", "tiny", rows=128)
        add_model(home, "unmetered", "tiny", rows=128, metrics="false")
        for style in ("pad", "empty"):
            add_model(home, style, "tiny", "tokens.py", rows=128, net="tiny", style=style)
        samples = token_rows(mixed_lengths(256))
        found: dict[str, list[float]] = {name: [] for name in NAMES}
        for _ in range(sized(STARTS, 1)):
            with serve(home) as server:
                url = server.url("grpc")
                require_same_answers([(url, "pad"), (url, "ours")], samples[:16], "embedding")
                mixed = input_file(home, url, "ours", samples)
                loads = {name: Load(url, name, mixed, 128) for name in NAMES}
                for name, rates in race(loads, TURNS, 1).items():
                    found[name].append(statistics.mean(rates))
        yield ratio("tiny model, against hand-written pad_sequence", found["ours"], found["pad"], 1)
        yield ratio("tiny model, against an empty model", found["ours"], found["empty"])
        yield ratio("tiny model, metrics on against off", found["ours"], found["unmetered"], 0.98)
