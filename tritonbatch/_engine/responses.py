"""Makes one request's response from the outputs of all its rows."""

from collections.abc import Mapping
from typing import Any

from .._errors import OutputError
from .._spec.declarations import Output
from .._spec.fields import OutputField
from .._spec.signature import Signature
from .._tensors.arrays import as_array, cast
from .._tensors.batch import hook_argument
from .._tensors.copies import copy_value
from .._tensors.layout import Layout
from .._tensors.split import check_mapping, conform, join
from .definition import Hooks
from .isolation import Isolator
from .records import Outcome, Request

# The place of some rows, their layout and their outputs. It does not keep their inputs alive.
Part = tuple[tuple[int, ...], Layout, dict[str, Any]]


class ResponseBuilder:
    def __init__(self, signature: Signature, hooks: Hooks, isolator: Isolator) -> None:
        self._signature = signature
        self._write = hooks.write
        self._isolator = isolator
        self._sent_as_split = signature.batched and not hooks.write

    def build(self, request: Request, parts: list[Part]) -> Outcome:
        if self._sent_as_split and len(parts) == 1:
            return Outcome(request, None, parts[0][2])
        return self._isolator.alone(
            "the output function",
            request,
            lambda: Outcome(request, None, self._outputs(request, parts)),
        )

    def _outputs(self, request: Request, parts: list[Part]) -> dict[str, Any]:
        outputs = self._joined(sorted(parts, key=lambda part: part[0]))
        if self._write:
            written = self._write(hook_argument(outputs, request.parameters))
            outputs = self._checked(request, written)
        if not self._signature.batched:
            outputs = {name: value[0, ...] for name, value in outputs.items()}
        return outputs

    def _joined(self, parts: list[Part]) -> dict[str, Any]:
        _, layout, first = parts[0]
        if any(outputs.keys() != first.keys() for _, _, outputs in parts):
            raise OutputError("the model returned different outputs for rows of one request")
        joined = {}
        for name in first:
            declared = self._signature.outputs.get(name, Output())
            side = declared.side
            if declared.like:
                side = layout.fields[layout.index[declared.like]].declared.side
            arrays = [outputs[name] for _, _, outputs in parts]
            joined[name] = join(OutputField(name, declared), arrays, side == "left")
        return joined

    def _checked(self, request: Request, written: Mapping[str, Any]) -> dict[str, Any]:
        """Copies of what the output function returned, checked against the config."""
        fields = self._signature.answers
        if not fields:
            return {name: copy_value(value) for name, value in written.items()}
        names = [name for name in fields if request.wanted is None or name in request.wanted]
        check_mapping(written, names)
        sent = request.inputs.values() if self._signature.batched else ()
        rows = next((len(value) for value in sent), 1)
        outputs = {}
        for name in names:
            field = fields[name]
            try:
                array = conform(field, as_array(written[name], field.dtype), rows)
                outputs[name] = copy_value(cast(array, field.dtype) if field.dtype else array)
            except OutputError:
                raise
            except (TypeError, ValueError) as error:
                raise OutputError(f"output '{name}' {error}") from None
        return outputs
