"""`tb.Pipeline`: a model that gives the answers of a transformers pipeline."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from transformers.pipelines import PipelineException, check_task

from ... import decode
from ..._engine.definition import Definition
from ..._errors import ConfigError, RequestError
from ..._networks.tables import Tables
from ..._pipelines import replay
from ..._pipelines.results import to_json
from ..._pipelines.tasks import TASKS
from ..._spec.config import ModelConfig
from ..._spec.declarations import Input
from ..._tensors.batch import Batch, Results
from .model import Model

_MOST_TEXT_BYTES = 1 << 20  # A text counts once for each label that it is paired with.
_MOST_UNSTATED_TOKENS = 8192
_MOST_STRETCHED = 50  # Resizing a thinner image by its short side could take any amount of memory.
# A shorter sound has no frame, and a longer one would take gigabytes in one call.
_LEAST_SECONDS, _MOST_SECONDS = 0.025, 300


class _Call(NamedTuple):
    """What is kept of a row until its result is made."""

    small_value: Any
    arguments: dict[str, Any]


class Pipeline(Model):
    """Subclass it as `TritonPythonModel`, and set `self.pipeline` in `load`.

    Its tensors are `input`, the optional `arguments`, and `result`.

    Attributes:
        pipeline: One of transformers that takes a text, an image or a recording, on `self.device`.
    """

    pipeline: Any

    def fan_out(self, row: Batch) -> Mapping[str, Any]:
        pipeline, arguments = self.pipeline, row["arguments"]
        self._task.check(arguments)
        value, small_value = self._read(row["input"], arguments)
        try:
            chunks = replay.record(pipeline, value, arguments, self.options.max_fan_out)
        except (PipelineException, ValueError) as error:
            raise RequestError(
                f"the pipeline refused 'input' or 'arguments': {error!s:.300}"
            ) from None
        if not chunks:
            raise RequestError("input 'input' is empty, expected something for the pipeline")
        for chunk in chunks:
            if self._is_batched:
                replay.find_row(pipeline, self._task, chunk)
            self._check_lengths({**chunk.inputs, **chunk.shared})
        row.context[0]["call"] = _Call(small_value, arguments)
        return {"chunk": chunks} | {name: [c.row[name] for c in chunks] for name in chunks[0].row}

    def predict(self, batch: Batch) -> Any:
        chunks = batch["chunk"].ravel()
        outputs = replay.run(self.pipeline, self._task, chunks.tolist(), batch)
        return {"chunk": chunks, "outputs": np.fromiter(outputs, object, len(outputs))}

    def fan_in(self, results: Results) -> Mapping[str, Any]:
        chunks, outputs, made = results["chunk"].ravel(), results["outputs"].ravel(), []
        for part in results.rows:
            value, arguments = results.context[part.start]["call"]
            try:
                result = replay.replay(self.pipeline, value, arguments, chunks[part], outputs[part])
            except (ValueError, RuntimeError) as error:  # It may be asked for more than there is.
                if not arguments:
                    raise
                raise RequestError(f"the pipeline refused 'arguments': {error!s:.300}") from None
            made.append(to_json(result))
        return {"result": made}

    def _read(self, decoded: Any, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
        """The pipeline's input, and a small one of its type. Only a task for text ever gets a text,
        which the others would take for a path or a URL."""
        if self._task.takes == "image":
            if max(sides := decoded.shape[1:]) > _MOST_STRETCHED * min(sides):
                found = f"input 'input' is an image of {list(sides)}"
                raise RequestError(f"{found}, expected at most {_MOST_STRETCHED} to 1")
            return Image.fromarray(decoded.transpose(1, 2, 0)), Image.new("RGB", (1, 1))
        if self._task.takes == "audio":
            seconds = len(decoded) / self.pipeline.feature_extractor.sampling_rate
            if seconds < _LEAST_SECONDS or arguments.get("chunk_length_s", seconds) > _MOST_SECONDS:
                expected = f"expected {_LEAST_SECONDS} to {_MOST_SECONDS} s"
                advice = ", or 'chunk_length_s'" * ("chunk_length_s" in self._task.arguments)
                raise RequestError(f"input 'input' lasts {seconds:.3f} s, {expected}{advice}")
            return decoded, np.zeros(0, np.float32)
        labels = arguments.get("candidate_labels", [""])
        most = _MOST_TEXT_BYTES // len(labels.split(",") if isinstance(labels, str) else labels)
        if len(decoded) > most:
            found = f"input 'input' has {len(decoded)} characters"
            raise RequestError(f"{found}, expected at most {most} with so many labels")
        return decoded, decoded

    def _check_lengths(self, inputs: Mapping[str, Any]) -> None:
        ids, sound = inputs.get("input_ids"), inputs.get("input_values")
        count_frames = getattr(self.pipeline.model, "_get_feat_extract_output_lengths", None)
        if sound is not None and count_frames and count_frames(sound.shape[-1]) < 1:
            found = f"input 'input' leaves a chunk of {sound.shape[-1]} samples"
            raise RequestError(f"{found}, expected enough for one frame")
        if ids is not None and not 0 < ids.shape[-1] <= self._most_tokens:
            name = "input" if self._task.takes == "text" else "arguments"
            found = f"input '{name}' makes {ids.shape[-1]} tokens"
            raise RequestError(f"{found}, expected 1 to {self._most_tokens}")

    def _definition(self, config: ModelConfig) -> Definition:
        pipeline = getattr(self, "pipeline", None)
        if (name := pipeline and pipeline.task and check_task(pipeline.task)[0]) not in TASKS:
            raise ConfigError(
                f"a tb.Pipeline has the task {name}, expected one of {list(TASKS)}. In load, "
                "write: self.pipeline = transformers.pipeline(TASK, NAME, device=self.device)"
            )
        if config.inputs.keys() != {"input", "arguments"} or "result" not in config.outputs:
            raise ConfigError("a tb.Pipeline needs the tensors 'input', 'arguments' and 'result'")
        net, tokenizer = self.pipeline.model, self.pipeline.tokenizer
        self._task = TASKS[str(name)]
        self._is_batched = self._task.is_batched and not net.can_generate()
        self._most_tokens = Tables(net).most_tokens if self._task.takes == "text" else sys.maxsize
        if tokenizer and self._most_tokens == sys.maxsize:
            self._most_tokens = min(tokenizer.model_max_length, _MOST_UNSTATED_TOKENS)
        # A decoder's head finds the end of a row by the pad id, and takes one row if it has none.
        pad = getattr(net.config, "pad_token_id", None)
        self._is_batched &= self._task.takes != "text" or pad is not None
        inputs = {
            "input": Input(decode=self._decoder()),
            "arguments": Input(decode=decode.json(max_bytes=_MOST_TEXT_BYTES), default="{}"),
        }
        names = tokenizer.model_input_names if self._task.takes == "text" else ()
        if self._is_batched and "attention_mask" in names:
            inputs |= {each: Input(dims=(-1,)) for each in names}
            inputs["input_ids"] = Input(dims=(-1,), pad=pad, lengths="lengths")
        options = (
            self.options if self._is_batched else dataclasses.replace(self.options, max_rows=1)
        )
        definition = super()._definition(config)
        return dataclasses.replace(definition, inputs={**inputs, **self.inputs}, options=options)

    def _decoder(self) -> Any:
        if self._task.takes == "audio":
            return decode.audio(self.pipeline.feature_extractor.sampling_rate)
        if self._task.takes == "image":
            return decode.image(as_stored=True)  # A pipeline reads its files so.
        return decode.text(max_bytes=_MOST_TEXT_BYTES)
