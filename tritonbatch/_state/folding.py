"""Folds the outputs of a row's steps into one, for a model that does not stream."""

from typing import Any

from .._engine.records import Outputs
from .._errors import OutputError
from .._spec.declarations import Output
from .._spec.fields import OutputField
from .._spec.signature import Signature
from .._tensors.joining import join


class Folder:
    """An output with a variable first axis has its steps end to end. Of any other, only the last
    step is kept."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature

    def add(self, earlier: dict[str, list[Any]], outputs: Outputs) -> None:
        for name, array in outputs.items():
            if name in earlier and self._grows(name, array):
                earlier[name].append(array)
            else:
                earlier[name] = [array]

    def joined(self, steps: dict[str, list[Any]]) -> Outputs:
        outputs = {}
        for name, arrays in steps.items():
            outputs[name] = arrays[0]
            if arrays[1:] or arrays[0].ndim == 1:
                pad = self._signature.outputs.get(name, Output()).pad
                arrays = [each if each.ndim > 1 else each[:, None] for each in arrays]
                outputs[name] = join(OutputField(name, Output(flat=True, pad=pad)), arrays, False)
        return outputs

    def _grows(self, name: str, array: Any) -> bool:
        signature = self._signature
        declared = signature.outputs.get(name, Output())
        tensor = signature.results and signature.config.outputs[name]
        dims = tensor.dims if tensor and declared.dims is None else declared.dims
        if declared.flat or dims is not None:
            return declared.flat or tuple(dims or ())[:1] == (-1,)
        if declared.like or declared.lengths or declared.counts or array.shape[1:2] in ((), (1,)):
            return True
        shape = tuple(array.shape[1:])
        raise OutputError(
            f"output '{name}' has shape {list(shape)} at each step, so say what is kept. Add to "
            f'outputs: "{name}": tb.Output(dims={shape}) for the last step, or '
            f"tb.Output(dims={(-1, *shape[1:])}) for all of them end to end"
        )
