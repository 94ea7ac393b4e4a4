"""Makes one request's response from the outputs of all its rows."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._errors import OutputError
from .._schedule.records import Request, Rows
from .._spec.declarations import Output
from .._spec.fields import OutputField
from .._spec.signature import Signature
from .._tensors.arrays import with_row_axis
from .._tensors.batch import Results, hook_argument
from .._tensors.copies import copy_value
from .._tensors.joining import join, no_rows
from .._tensors.layout import Layout
from .._tensors.split import check_mapping, whole_output
from .definition import Hooks
from .isolation import Isolator
from .records import Outputs, Reply


class Part(NamedTuple):
    """The outputs of some rows. Unlike the rows, it does not keep their inputs alive."""

    row_path: tuple[int, ...]
    rows: int
    layout: Layout
    context: Sequence[dict[str, Any]]
    outputs: Outputs

    @classmethod
    def of(cls, rows: Rows, outputs: Outputs) -> "Part":
        return cls(rows.row_path, rows.count, rows.group.layout, rows.context, outputs)


class ResponseBuilder:
    def __init__(self, signature: Signature, hooks: Hooks, isolator: Isolator) -> None:
        self._signature = signature
        self._hooks = hooks
        self._isolator = isolator
        self._flat = {name for name, declared in signature.outputs.items() if declared.flat}
        reshapes = signature.adds_row_axis or signature.trims or self._flat
        self.sends_as_split = not (reshapes or hooks.write or hooks.fan_in)

    def build(self, request: Request, parts: list[Part]) -> Reply:
        if self.sends_as_split and len(parts) == 1:
            return parts[0].outputs
        stage = "fan_in" if self._hooks.fan_in else "the output function"
        return self._isolator.alone(stage, lambda: self._outputs(request, parts))

    def _outputs(self, request: Request, parts: list[Part]) -> dict[str, Any]:
        parts = sorted(parts, key=lambda part: part.row_path)
        outputs = self._joined(request, parts)
        if self._hooks.fan_in:
            made = self._hooks.fan_in(self._results(request, parts, outputs))
            if self._signature.adds_row_axis:
                made = {
                    name: with_row_axis(value) for name, value in check_mapping(made, []).items()
                }
            outputs = self._checked(request, made, None)
        elif self._hooks.write:
            made = self._hooks.write(hook_argument(outputs, request.parameters))
            outputs = self._checked(request, made, self._rows_sent(request))
        if self._signature.adds_row_axis:
            flat = () if self._hooks.fan_in else self._flat
            for name, value in outputs.items():
                # Without fan_in, a request that became several rows gets them all.
                if name not in flat and (self._hooks.fan_in or not self._signature.fans_out):
                    outputs[name] = value[0, ...]
        return outputs

    def _joined(self, request: Request, parts: list[Part]) -> dict[str, Any]:
        if not parts:
            fields = self._wanted(request, self._signature.results or {})
            return {field.name: no_rows(field) for field in fields}
        layout, names = parts[0].layout, parts[0].outputs.keys()
        if any(part.outputs.keys() != names for part in parts):
            raise OutputError("the model returned different outputs for rows of one request")
        joined = {}
        for name in names:
            declared = self._signature.outputs.get(name, Output())
            arrays, side = [part.outputs[name] for part in parts], declared.side
            if declared.like:
                side = layout.fields[layout.index[declared.like]].declared.side
                arrays += self._client_padding(request, layout, name, arrays[0])
            array = join(OutputField(name, declared), arrays, side == "left")
            joined[name] = array[0] if declared.flat else array
        return joined

    def _client_padding(self, request: Request, layout: Layout, name: str, like: Any) -> list[Any]:
        """No rows, in the shape that the client sent. Joining them gives the output that shape."""
        field = (self._signature.results or {}).get(name)
        source = field.declared.like if field and not field.declared.flat else None
        if not (field and source and any(source in trim.axes for trim in self._signature.trims)):
            return []
        if (sent := request.inputs.get(source)) is None:
            return []
        shape = [0, *like.shape[1:]]
        for mine, theirs in field.axes_like(layout.fields[layout.index[source]]):
            shape[mine] = sent.shape[theirs - self._signature.adds_row_axis]
        return [np.empty(shape)]

    def _results(self, request: Request, parts: list[Part], outputs: dict[str, Any]) -> Results:
        results = Results(outputs)
        results.parameters = self._signature.visible(request.parameters).copy()
        results.inputs = dict(request.inputs)
        results.context = [copy_value(row) for part in parts for row in part.context]
        counts: Counter[int] = Counter()
        for part in parts:
            first, fanned = part.row_path[0], len(part.row_path) > 1
            counts.update({first: part.rows} if fanned else range(first, first + part.rows))
        ends = itertools.accumulate(
            (counts[row] for row in range(self._rows_sent(request))), initial=0
        )
        results.rows = list(itertools.starmap(slice, itertools.pairwise(ends)))
        return results

    def _rows_sent(self, request: Request) -> int:
        sent = () if self._signature.adds_row_axis else request.inputs.values()
        return next((len(value) for value in sent), 1)

    def _wanted(self, request: Request, fields: Mapping[str, OutputField]) -> list[OutputField]:
        return [field for name, field in fields.items() if name in (request.wanted or fields)]

    def _checked(self, request: Request, made: Any, rows: int | None) -> dict[str, Any]:
        """Copies of what a hook returned for the response, checked against the config."""
        if not self._signature.config.inputs:
            return {name: copy_value(value) for name, value in check_mapping(made, []).items()}
        fields = self._wanted(request, self._signature.answers)
        if fields:
            check_mapping(made, [field.name for field in fields])
        return {field.name: whole_output(field, made[field.name], rows) for field in fields}
