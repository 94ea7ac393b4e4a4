"""What the comparison with a lone run costs the models that ship, and that none loses its
batching."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from tritonbatch._engine.lone_check import Sharing
from tritonbatch.testing import LocalModel
from tritonbatch.testing._samples import generate

from .rounds import Figure, mixed_lengths, sized

ROOT, LIST, SAMPLES = Path(__file__).parents[1], 32, 2000
FEW = {
    "entities",
    "answer",
    "image_class",
    "image_labels",
    "rerank",
    "text_class",
    "text_embed",
    "text",
}
# A length is also the number of passages, or that of a question, which must fit a window.
LONGEST = {"rerank": 12, "answer": 200}
# Generators have no such check, sequences need ids, and the others need a second model or a GPU.
LEFT_OUT = {
    "chat",
    "generate",
    "transcribe",
    "sequence",
    "stream_features",
    "ensemble",
    "forward",
    "gpu",
}


def measure(folder: Path) -> Figure:
    count = sized(500 if folder.name in FEW else 20_000, LIST)
    count *= sized(10, 1) if folder.name == "tiny" else 1  # It serves so many in 20 s.
    with LocalModel(folder) as model:
        engine, spent = model.model._tritonbatch.engine, [0.0]

        def timed(*arguments: Any, passes: Any = engine.lone_check.passes) -> Any:
            started, verdict = time.perf_counter(), passes(*arguments)
            spent[0] += time.perf_counter() - started
            return verdict

        lengths = [min(n, LONGEST.get(folder.name, n)) for n in mixed_lengths(min(count, SAMPLES))]
        samples = itertools.cycle(generate(model._config, lengths, engine.signature.inputs))
        started = time.perf_counter()
        with mock.patch.object(engine.lone_check, "passes", timed):
            for _ in range(-(-count // LIST)):
                answers = model.execute(list(itertools.islice(samples, LIST)))
                assert not any(isinstance(each, Exception) for each in answers), answers
        share = 100 * spent[0] / (time.perf_counter() - started)
        assert engine.lone_check.sharing is Sharing.ANY, engine.lone_check.finding
        work = f"{folder.name}: time in lone runs, over its first {count:,} requests"
        target = 1 if folder.name in ("embed", "tiny") else None
        return Figure(work, [share], target, True, f"{engine.stats.reruns} runs; not narrowed", "%")


def run() -> Iterator[Figure]:
    configs = sorted(ROOT.glob("model_repository/*/config.pbtxt")) + sorted(
        ROOT.glob("configs/*/config.pbtxt")
    )
    return (measure(each.parent) for each in configs if each.parent.name not in LEFT_OUT)
