"""Turns what a model call returned into each request's outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._errors import OutputError
from .._spec.fields import OutputField
from .._spec.signature import Signature
from .._tensors.arrays import as_array, cast, dense_copy
from .._tensors.batch import Batch
from .._tensors.split import check_mapping, conform, join, open_outputs, split_output
from .copies import own
from .hooks import Hooks, with_parameters
from .isolation import Isolator
from .job import Job, Piece

_OBJECT = np.dtype(object)
# An output, and which pieces of the call want it (None: all).
Wish = tuple[OutputField, list[bool] | None]


class Answers:
    def __init__(self, signature: Signature, hooks: Hooks, isolator: Isolator) -> None:
        self._signature = signature
        self._hooks = hooks
        self._isolator = isolator
        self._plain = signature.batched and not hooks.write

    def select(
        self, results: Any, pieces: list[Piece], batch: Batch
    ) -> tuple[list[Wish], dict[str, Any]]:
        """The outputs that some request wants, and only the results that are needed for them."""
        filler = [False] * (len(batch._shapes[0]) - len(pieces))
        wishes: list[Wish] = []
        if self._signature.results is None:
            wanted = [True] * len(pieces) + filler
            wishes = [(field, wanted) for field in self._open_fields(results, batch)]
        else:
            choosy = filler or any(piece.job.wanted is not None for piece in pieces)
            for name, field in self._signature.results.items():
                if not choosy:
                    wishes.append((field, None))
                    continue
                wanted = [p.job.wanted is None or name in p.job.wanted for p in pieces] + filler
                if any(wanted):
                    wishes.append((field, wanted))
        names = [field.name for field, _ in wishes]
        names += [key for f, _ in wishes if (key := f.declared.lengths or f.declared.counts)]
        check_mapping(results, names)
        if self._signature.batched:
            return wishes, {name: results[name] for name in names}
        return wishes, {name: _with_row(results[name]) for name in names}

    def _open_fields(self, results: Any, batch: Batch) -> list[OutputField]:
        declared = self._signature.outputs
        fields = open_outputs(check_mapping(results, list(declared)), declared)
        padded = [each.name for each in batch._layout.fields if each.axes]
        for field in fields:
            ranked = _has_inner_axes(results[field.name])
            if self._signature.pads and padded and ranked and field.name not in declared:
                raise OutputError(
                    f"input '{padded[0]}' is padded, so say how output '{field.name}' is cut. "
                    f'Add to outputs: "{field.name}": tb.Output(like="{padded[0]}"), or '
                    "tb.Output() to trim nothing"
                )
        return fields

    def deliver(
        self,
        wishes: list[Wish],
        results: Mapping[str, Any],
        pieces: list[Piece],
        batch: Batch,
        borrow: bool,
    ) -> None:
        """Gives each piece its parts. If it raises, no request has been touched."""
        answers: list[dict[str, Any]] = [{} for _ in pieces]
        faults = []
        borrow = borrow and not self._hooks.write  # which may change what it is given
        for field, wanted in wishes:
            name = field.name
            parts = split_output(field, results, batch, wanted, borrow)
            if field.dtype is None:  # then it may hold any objects, and the parts only references
                parts = [
                    own(each) if getattr(each, "dtype", None) == _OBJECT else each for each in parts
                ]
            for piece, answer, part in zip(pieces, answers, parts, strict=False):
                if type(part) is OutputError:
                    faults.append((piece.job, part))
                elif part is not None:
                    answer[name] = part
        for job, fault in faults:
            job.fail("INTERNAL", str(fault))
        fields = {field.name: field for field, _ in wishes}
        for piece, answer in zip(pieces, answers, strict=True):
            job = piece.job
            if job.error:
                continue
            if self._plain and piece.rows == job.rows:
                job.outputs = answer
                continue
            if job.parts is None:
                job.parts = []
            job.parts.append((piece.start, answer))
            job.answered_rows += piece.rows
            if job.answered_rows == job.rows:
                self._isolator.alone(
                    "the output function", job, lambda job: self._finish(job, fields, batch)
                )

    def _finish(self, job: Job, fields: Mapping[str, OutputField], batch: Batch) -> None:
        parts = [answer for _, answer in sorted(job.parts or (), key=lambda part: part[0])]
        job.parts = None
        if any(answer.keys() != parts[0].keys() for answer in parts):
            raise OutputError("the model returned different outputs for rows of one request")
        outputs = {}
        for name in parts[0]:
            declared = fields[name].declared
            if declared.like:
                side = batch._layout.fields[batch._layout.index[declared.like]].declared.side
            else:
                side = declared.side
            outputs[name] = join(fields[name], [answer[name] for answer in parts], side == "left")
        if self._hooks.write:
            outputs = self._written(
                job, self._hooks.write(with_parameters(outputs, job.parameters))
            )
        if not self._signature.batched:
            outputs = {name: value[0, ...] for name, value in outputs.items()}
        job.outputs = outputs

    def _written(self, job: Job, written: Mapping[str, Any]) -> dict[str, Any]:
        """What a per-request output function returned, checked against the config."""
        if not self._signature.answers:
            return {name: own(value) for name, value in written.items()}
        names = [
            name for name in self._signature.answers if job.wanted is None or name in job.wanted
        ]
        check_mapping(written, names)
        outputs = {}
        for name in names:
            field = self._signature.answers[name]
            try:
                array = conform(
                    field, as_array(written[name], field.dtype), job.sent_rows or job.rows
                )
                array = cast(array, field.dtype) if field.dtype else array
            except OutputError:
                raise
            except (TypeError, ValueError) as error:
                raise OutputError(f"output '{name}' {error}") from None
            outputs[name] = dense_copy(array)
        return outputs


def _with_row(value: Any) -> Any:
    """Gives the result of a model without batching the row axis that splitting expects."""
    return value[None] if isinstance(value, np.ndarray | torch.Tensor) else [value]


def _has_inner_axes(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return getattr(value, "ndim", 0) > 1
    return any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in value)
