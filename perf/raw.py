"""Raw text and JPEGs through Triton, against a model.py that runs request by request."""

from collections.abc import Iterator

import numpy as np

from tritonbatch.client import Client
from tritonbatch.testing._samples import generate

from .callers import race_samples
from .decoding import photos
from .rounds import Figure, mixed_lengths, ratio
from .serving import add_model, require_same_answers, serve, workspace


def run() -> Iterator[Figure]:
    with workspace() as home:
        for kind, example in (("text", "text_embed"), ("image", "image_class")):
            add_model(home, kind, example)
            add_model(home, f"{kind}_loop", example, f"{kind}.py", optimized=1)
        with serve(home) as server:
            url = server.url("grpc")
            with Client(url, "text") as client:
                texts = generate(client._config, mixed_lengths(96))
            require_same_answers([(url, "text_loop"), (url, "text")], texts[:16], "embedding")
            images = [{"image": np.array([[file]], object)} for file in photos(32)]
            for kind, samples, callers, work in (
                ("text", texts, 64, "text to embedding (MiniLM)"),
                ("image", images, 16, "JPEG to class (ResNet-50, optimized on both sides)"),
            ):
                found = race_samples(url, (kind, f"{kind}_loop"), samples, callers, 6)
                yield ratio(f"{work}, against the loop", found[kind], found[f"{kind}_loop"], 1.3)
