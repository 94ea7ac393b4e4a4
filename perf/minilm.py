"""MiniLM on token ids, through perf_analyzer, against the loop and against pad-to-longest."""

import statistics
from collections.abc import Iterator

from tritonbatch._cli.tools.perf_analyzer import Load
from tritonbatch.testing._samples import draw_lengths

from .rounds import Figure, mixed_lengths, ratio
from .serving import add_model, input_file, race, require_same_answers, serve, token_rows, workspace

ROUNDS, REQUESTS = 7, 320


def run() -> Iterator[Figure]:
    with workspace() as home:
        add_model(home, "ours", "embed")
        add_model(home, "packed", "embed_packed")
        for style in ("loop", "pad"):
            add_model(home, style, "embed", "tokens.py", net="minilm", style=style)
        with serve(home) as server:
            url = server.url("grpc")
            places = [(url, name) for name in ("loop", "ours", "pad", "packed")]
            require_same_answers(places, token_rows(mixed_lengths(16)), "embedding")
            # Each round draws new lengths, and the first draw is for the warm-up.
            draws = [mixed_lengths(REQUESTS, seed) for seed in range(ROUNDS + 1)]
            mixed = [input_file(home, url, "ours", token_rows(each)) for each in draws]
            means = [statistics.mean(each) for each in draws[1:]]
            width = round(statistics.mean(means))
            level, equal, short = (
                input_file(home, url, "ours", token_rows(each))
                for each in ([width] * 64, [64] * 64, draw_lengths("uniform:4,16", 256))
            )

            loads = {name: Load(url, name, mixed[0], 64, requests=REQUESTS) for _, name in places}
            loads["limit"] = Load(url, "pad", level, 64, requests=REQUESTS)
            found = race(loads, ROUNDS, files=mixed)
            yield ratio(
                "MiniLM, mixed lengths, against the loop", found["ours"], found["loop"], 1.3
            )
            yield ratio("the same, against pad-to-longest", found["ours"], found["pad"], 4)
            packed = [rate * mean for rate, mean in zip(found["packed"], means, strict=True)]
            limit = [rate * width for rate in found["limit"]]
            yield ratio("packed, against the no-padding limit", packed, limit, 0.85, "tokens/s")

            for work, path, callers, count in (
                ("equal lengths", equal, 64, 65),
                ("short queries", short, 64, 321),
                ("one request at a time", mixed[0], 1, 40),
            ):
                names = ("ours", "loop", "pad")
                found = race({n: Load(url, n, path, callers, requests=count) for n in names}, 24)
                better = max(names[1:], key=lambda name: statistics.median(found[name]))
                work = f"MiniLM, {work}, against the better peer ({better})"
                yield ratio(work, found["ours"], found[better], 0.97)
