"""A model that costs almost nothing, so that the library's own work shows."""

from collections.abc import Iterator

from tritonbatch._cli.tools.perf_analyzer import Load

from .rounds import Figure, mixed_lengths, ratio
from .servers import PYTRITON_HEADERS, pytriton
from .serving import (
    PEERS,
    add_model,
    input_file,
    race,
    require_same_answers,
    serve,
    token_rows,
    workspace,
)

# Two processes of the same model can differ by 5% for as long as they live, so rounds are pooled
# over several starts of the server.
STARTS, ROUNDS = 5, 8
NAMES = ("ours", "unmetered", "pad", "empty")


def run() -> Iterator[Figure]:
    with workspace() as home:
        add_model(home, "ours", "tiny", rows=128)
        add_model(home, "unmetered", "tiny", rows=128, metrics="false")
        for style in ("pad", "empty"):
            add_model(home, style, "tiny", "tokens.py", rows=128, net="tiny", style=style)
        samples = token_rows(mixed_lengths(256))
        found: dict[str, list[float]] = {name: [] for name in NAMES}
        for _ in range(STARTS):
            with serve(home) as server:
                url = server.url("grpc")
                require_same_answers([(url, "pad"), (url, "ours")], samples[:16], "embedding")
                mixed = input_file(home, url, "ours", samples)
                loads = {name: Load(url, name, mixed, 128) for name in NAMES}
                for name, rates in race(loads, ROUNDS, 1.2).items():
                    found[name] += rates
        yield ratio("tiny model, against hand-written pad_sequence", found["ours"], found["pad"], 1)
        yield ratio("tiny model, against an empty model", found["ours"], found["empty"])
        yield ratio("tiny model, metrics on against off", found["ours"], found["unmetered"], 0.98)

        with (
            serve(home) as server,
            pytriton(PEERS / "pytriton_server.py", home, ["stacked"]) as urls,
        ):
            url = server.url("grpc")
            places = [(url, "ours"), (urls["grpc"], "stacked")]
            require_same_answers(places, samples[:16], "embedding")
            # @batch cannot pad, so it gets the equal lengths that let it batch.
            equal = input_file(home, url, "ours", token_rows([40] * 64))
            stacked = Load(urls["grpc"], "stacked", equal, 128, headers=PYTRITON_HEADERS)
            found = race({"ours": Load(url, "ours", equal, 128), "stacked": stacked}, 3, 2.5)
        work = "tiny model, equal lengths, against PyTriton's @batch"
        yield ratio(work, found["ours"], found["stacked"])
