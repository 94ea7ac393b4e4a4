"""Records a block as a native program, for the CPU."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..._schedule.pauses import using
from ..copies import with_forward
from ..errors import UnsupportedError
from ..own_attention import AttentionCall, attending, copy_with
from ..twins import class_forward
from .addresses import TOKENS
from .block_calls import BlockCall, Recording, Role
from .graph import Node
from .programs import Attention
from .projection import Projection
from .recorder import Recorder
from .snapshots import Snapshot


@contextlib.contextmanager
def recording_copy(
    module: nn.Module,
    projections: Mapping[nn.Module, Projection],
    recorder: Recorder,
    replaced: Mapping[nn.Module, nn.Module],
) -> Iterator[Any]:
    """A copy of the module to call on the recorder's tensors. Its products use the panels of the
    `projections`, and its attention goes to whoever is `attending`."""

    def multiply(_: Any, projection: Projection, values: torch.Tensor) -> Any:
        return recorder.product(panels[projection], values)

    layers = {each: projections[each] for each in module.modules() if each in projections}
    panels = {each: each.panels() for each in layers.values()}
    products = {layer: with_forward(layer, multiply, each) for layer, each in layers.items()}
    made = copy_with(module, {**products, **replaced}, True)
    before = Snapshot(made)
    with torch.inference_mode(), using(None), recorder:
        yield made
    if not before.holds():
        raise UnsupportedError("its calls write to its attributes")


def record_program(
    projections: Mapping[nn.Module, Projection], block: nn.Module, call: BlockCall
) -> Recording:
    """Calls the block on one row of addresses."""
    recorder, inputs, biases = Recorder(), list[Node](), list[torch.Tensor]()
    if not call.inputs[0].is_cpu or call.inputs[0].dtype != torch.float32:
        raise UnsupportedError("it does not compute in FP32 on the CPU")

    def stand_in(role: Role) -> Any:
        if role.name == "positions":
            return torch.arange(TOKENS)[None]  # The recorder knows that it varies.
        if role.name == "bias":
            biases.append(torch.zeros(1, role.size, TOKENS, TOKENS))
            recorder.varying.add(biases[-1])
            return biases[-1]
        node, tensor = recorder.input((1, TOKENS, *role.size[0]))
        inputs.append(node)
        return tensor

    def number_of(bias: Any) -> int:
        for number, each in enumerate(biases):
            if each is bias and not call.packed:
                return number
        raise UnsupportedError("it computes a bias for its attention")

    def attend(given: AttentionCall) -> Any:
        bias = -1 if given.bias is None else number_of(given.bias)
        attention = Attention(given.scale, call.reach_in(given), given.softcap, bias=bias)
        return recorder.attend(attention, given.key.shape[1], given.query, given.key, given.value)

    with recording_copy(block, projections, recorder, {}) as made, attending(attend):
        args, kwargs = call.arguments(stand_in)
        output = class_forward(made, *args, **kwargs)
    hidden, *rest = output if type(output) is tuple else (output,)
    if hidden.shape[:-1] != (1, TOKENS):
        raise UnsupportedError("it does not return a vector for each token")
    numbers = [None if each is None else number_of(each) for each in rest]
    return Recording(recorder.program(inputs, hidden), numbers if type(output) is tuple else None)
