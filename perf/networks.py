"""A larger encoder and a decoder on mixed lengths, in the model that otherwise serves MiniLM."""

from collections.abc import Iterator

from .lengths import race_mixed
from .peers.tokens import NAMES
from .rounds import Figure, ratio
from .serving import add_model, edit_model, require_same_answers, serve, token_rows, workspace

# Triton starts on the first request at once, and the others then make one full list.
ROUNDS, REQUESTS = 9, 33


def run() -> Iterator[Figure]:
    for net in ("roberta-base", "distilgpt2"):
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
        work = f"{net}, mixed lengths, unpadded, against the no-padding limit"
        yield ratio(work, found["ours"], found["limit"], 0.9)
