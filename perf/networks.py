"""Two larger encoders and a decoder on mixed lengths, in the model that otherwise serves MiniLM."""

from collections.abc import Iterator

from .callers import race_samples
from .lengths import race_mixed
from .peers.tokens import NAMES
from .rounds import Figure, mixed_lengths, ratio
from .serving import add_model, edit_model, require_same_answers, serve, token_rows, workspace

# Triton starts on the first request at once, and the others then make one full list.
ROUNDS, REQUESTS = 9, 33


def run() -> Iterator[Figure]:
    for net, target in (("mpnet", 0.85), ("roberta-base", 0.9), ("distilgpt2", 0.9)):
        with workspace() as home:
            add_model(home, "ours", "embed")
            edit_model(home, "ours", "1/model.py", NAMES["minilm"], NAMES[net])
            add_model(home, "pad", "embed", "tokens.py", net=net, style="pad")
            for name in ("ours", "pad"):
                edit_model(home, name, "config.pbtxt", "[384]", "[768]")
            with serve(home) as server:
                url = server.url("grpc")
                places = [(url, "pad"), (url, "ours")]
                require_same_answers(places, token_rows([9, 3, 20, 5]), "embedding")
                found = race_mixed(url, ("ours", "limit"), ROUNDS, REQUESTS)
                lone = race_samples(url, ("ours", "pad"), token_rows(mixed_lengths(8)), 1, 6)
        work = f"{net}, mixed lengths, against the no-padding limit"
        yield ratio(work, found["ours"], found["limit"], target)
        yield ratio(f"{net}, one request at a time, against the plain network", *lone.values(), 1.0)
