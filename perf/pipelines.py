"""Models of `new --from` through a real Triton, against a loop over their pipeline with no
server."""

import io
import json
from collections.abc import Iterator
from typing import Any

import soundfile
import torch
import transformers
from matplotlib import cbook
from PIL import Image

from tritonbatch.client import Client

from .callers import post_all
from .rounds import Figure, interleave, mixed_lengths, ratio, sized
from .serving import SPEECH, add_pretrained, sentence, serve, workspace

LABELS = {"candidate_labels": ["travel", "music", "the weather"]}
# For each task: a model, the number of inputs in a round, and their arguments.
WORK = {
    "fill-mask": ("distilbert/distilbert-base-uncased", 24, {}),
    "zero-shot-classification": ("facebook/bart-large-mnli", 3, LABELS),
    "image-feature-extraction": ("facebook/dinov2-small", 8, {"pool": True}),
    "automatic-speech-recognition": ("facebook/wav2vec2-base-960h", 4, {}),
}


def mixed_inputs(task: str, count: int) -> Iterator[tuple[Any, Any]]:
    """Each as the pipeline takes it, and as a client sends it."""
    for number, length in enumerate(mixed_lengths(count)):
        file = io.BytesIO()
        if task.startswith("image"):
            portrait = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
            (value := portrait.crop((0, 0, 200 + length, 400))).save(file, "PNG")
        elif task.startswith("automatic"):
            value = soundfile.read(SPEECH, dtype="float32")[0][: 16000 + 500 * length]
            soundfile.write(file, value, 16000, "FLOAT", format="WAV")
        else:
            value = sentence(length, number) + " [MASK]." * (task == "fill-mask")
        yield value, file.getvalue() or value


def measure(task: str, name: str, count: int, arguments: dict[str, Any]) -> Figure:
    values, files = zip(*mixed_inputs(task, sized(count, 1)), strict=True)
    pipeline = transformers.pipeline(task, name)
    with workspace() as home:
        add_pretrained(home, "ours", name)
        with (
            serve(home, supply_strategy=True) as server,
            Client(server.url("grpc"), "ours") as client,
        ):

            def ours(file: Any) -> Any:
                return client.infer({"input": file, "arguments": json.dumps(arguments)})

            ways = {
                "ours": lambda: post_all(ours, files, len(files)),
                "loop": lambda: post_all(lambda each: pipeline(each, **arguments), values, 1),
            }
            # The first calls of each kind are checked against lone runs, which later ones rarely
            # are.
            first, *_ = (ways["ours"]() for _ in range(sized(10, 1)))
            ways["loop"]()
            found = interleave(ways, 3)
    figure = ratio(f"{task} by {name}, against its loop", *found.values(), 1)
    figure.detail += f"; {first:.1f} /s in the first round after the load"
    return figure


def run() -> Iterator[Figure]:
    torch.set_num_threads(1)  # As many as the served model has.
    return (measure(task, *work) for task, work in WORK.items())
