"""Runs a model's engine in this process. It needs neither Triton nor its client library."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

import tritonbatch as tb
from tritonbatch._engine.inline import Inline
from tritonbatch._engine.records import HostCapabilities
from tritonbatch._networks.modes import switched_on
from tritonbatch._schedule.records import Request
from tritonbatch._spec.config import ModelConfig
from tritonbatch.hosts._engines import build_engine


def tensor(name: str, kind: str, *dims: int) -> dict[str, Any]:
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": dims, "allow_ragged_batch": True}


class Direct:
    """It loads the model as `initialize` does, and answers lists as `execute` does."""

    def __init__(self, model: tb.Model, config: dict[str, Any], device: torch.device) -> None:
        model.args, model.device = {"model_config": json.dumps(config)}, device
        with switched_on("stepping" if isinstance(model, tb.Generator) else "warming_up"):
            model.load()
            definition = model._definition(ModelConfig.read(config))
        self.model, self.engine = model, build_engine(definition, HostCapabilities())
        self._inline = Inline(self.engine)

    def execute(self, all_inputs: Sequence[Mapping[str, Any]]) -> list[Any]:
        requests = [Request(None, dict(each), 0.0, {}) for each in all_inputs]
        return list(map(self._inline.answer(requests).get, requests))


class _Numbers:
    """A tokenizer that writes each token as its number, so that nothing has to be downloaded."""

    chat_template, clean_up_tokenization_spaces = None, False

    def decode(self, ids: Sequence[int], **_: object) -> str:
        return "".join(f"{each} " for each in ids)


class DirectGenerator(Direct):
    def __init__(self, net: Any, dtype: Any = None, **options: Any) -> None:
        class Model(tb.Generator):
            def load(self) -> None:
                self.net, self.tokenizer = tb.optimized(net, dtype=dtype), _Numbers()

        model = Model()
        model.options = tb.Options(**options)
        inputs = [tensor("input_ids", "INT64", -1), tensor("sampling_parameters", "STRING", 1)]
        outputs = [tensor("text_output", "STRING", 1)]
        super().__init__(
            model, {"max_batch_size": 256, "input": inputs, "output": outputs}, net.device
        )

    def generate(self, work: Sequence[tuple[Sequence[int], Mapping[str, Any]]]) -> list[Any]:
        """Takes each prompt with its settings. Returns each row's new tokens, or its failure."""
        answers = self.execute(
            [
                {
                    "input_ids": np.array([ids]),
                    "sampling_parameters": np.array([[json.dumps(settings).encode()]], object),
                }
                for ids, settings in work
            ]
        )
        return [
            list(map(int, each["text_output"].item().split())) if isinstance(each, dict) else each
            for each in answers
        ]
