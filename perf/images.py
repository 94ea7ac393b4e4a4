"""ResNet-50 and ViT on pixels, through Triton, against ONNX Runtime on an export of each."""

import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageClassification

from .callers import race_samples
from .rounds import Figure, ratio
from .serving import PEERS, add_files, require_same_answers, serve, workspace

NETWORKS = {"ResNet-50": ("microsoft/resnet-50", 17), "ViT": ("google/vit-base-patch16-224", 5)}
CONFIG = """
backend: "python"
max_batch_size: 16
input {{ name: "pixels" data_type: TYPE_FP32 dims: [3, 224, 224] }}
output {{ name: "logits" data_type: TYPE_FP32 dims: [1000] }}
dynamic_batching {{ }}
instance_group {{ kind: KIND_CPU }}
parameters {{ key: "net" value {{ string_value: "{net}" }} }}
parameters {{ key: "style" value {{ string_value: "{style}" }} }}
"""
OURS = """
import tritonbatch as tb
from transformers import AutoModelForImageClassification

class TritonPythonModel(tb.Model):
    def load(self):
        self.net = tb.optimized(AutoModelForImageClassification.from_pretrained("{net}").eval())

    def predict(self, batch):
        return {{"logits": self.net(batch["pixels"]).logits}}
"""


def export(name: str, file: Path) -> None:
    net = AutoModelForImageClassification.from_pretrained(name).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pixels, axes = torch.zeros(2, 3, 224, 224), {"pixels": {0: "rows"}}
        torch.onnx.export(
            net, (pixels,), file, input_names=["pixels"], dynamic_axes=axes, dynamo=False
        )


def run() -> Iterator[Figure]:
    peer = (PEERS / "pixels.py").read_text()
    for label, (name, requests) in NETWORKS.items():
        pixels = np.random.default_rng(0).standard_normal((requests, 1, 3, 224, 224), np.float32)
        samples = [{"pixels": each} for each in pixels]
        with workspace() as home:
            export(name, file := home / "net.onnx")
            add_files(home, "ours", CONFIG.format(net=name, style=""), OURS.format(net=name))
            add_files(home, "plain", CONFIG.format(net=name, style="loop"), peer)
            for style in ("loop", "batch"):
                add_files(home, style, CONFIG.format(net=file, style=style), peer)
            with serve(home) as server:
                url = server.url("grpc")
                places = [(url, each) for each in ("plain", "ours", "loop", "batch")]
                require_same_answers(places, samples[:2], "logits")
                # A model's first calls are each compared with a lone run, which the detail shows.
                first = race_samples(url, ("ours",), samples, requests, 7)["ours"]
                found = race_samples(url, ("ours", "loop", "batch"), samples, requests, 9)
                lone = race_samples(url, ("ours", "plain"), samples[: requests // 2], 1, 6)
        better = max(("loop", "batch"), key=lambda style: statistics.median(found[style]))
        title = f"{label}, against ONNX Runtime as a {better}"
        figure = ratio(title, found["ours"], found[better], 1.0)
        figure.detail += f"; {statistics.median(first):.1f} /s in the first rounds after the load"
        yield figure
        yield ratio(
            f"{label}, one request at a time, against the plain network", *lone.values(), 1.0
        )
