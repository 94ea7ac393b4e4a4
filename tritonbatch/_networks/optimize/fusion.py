"""Joins a convolution with the steps that follow it, in a block with wiring."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from ..derived import may_replace
from ..native.projection import Projection, is_linear
from ..pausing import is_pausing, pause
from ..twins import class_forward
from .convolution import Convolution, is_convolution, is_foldable
from .layouts import to_channels_last, to_usual_layout
from .wiring import Step, Wiring


class Chain(NamedTuple):
    """What one operator does: a layer, its batch norm, a sum with a shortcut, and a ReLU."""

    layers: tuple[Any, ...]
    has_shortcut: bool = False
    has_relu: bool = False


class FusedBlock:
    """The operator of a block. It runs the block's own code whenever the wiring does not hold.

    Images are channels-last between its steps only, so the author's code never meets that layout.

    Args:
        replace: Makes the one operator for a chain, or declines.
        channels_last: Whether its convolutions and pools are to work in that layout.
    """

    def __init__(
        self, wiring: Wiring, replace: Callable[[Chain], Any], channels_last: bool
    ) -> None:
        self._wiring = wiring
        steps = _fused_steps(wiring, replace)
        places = {step: place for place, step in enumerate([*wiring.inputs, *steps])}
        last_reader = {each: step for step, new in steps.items() for each in new.inputs}
        last_reader.pop(wiring.output, None)
        # For each step: its action, the places of its inputs, and those that it may then free.
        self._program = [
            (
                new.action,
                [places[each] for each in new.inputs],
                [places[each] for each in new.inputs if last_reader.get(each) is step],
            )
            for step, new in steps.items()
        ]
        self._output = places[wiring.output]
        actions = [each.action for each in steps.values()]
        self.operators = [each for each in actions if isinstance(each, Projection | Convolution)]
        self._convolutions = [each.layers[0] for each in actions if isinstance(each, Convolution)]
        pools = channels_last and any(type(each) is nn.MaxPool2d for each in actions)
        self.changes_layout = bool(self._convolutions) or pools
        # The caller must still see a write to its tensor, so such an input cannot be copied.
        written = {each.inputs[0] for each in wiring.steps if _writes_in_place(each)}
        self._copies_inputs = self.changes_layout and not {*written, wiring.output} & {
            *wiring.inputs
        }

    def __call__(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not self.applies_to(block, args):
            return class_forward(block, *args, **kwargs)
        return self.run(*args, is_reentrant=is_pausing(block.forward))

    def applies_to(self, block: nn.Module, args: tuple[Any, ...]) -> bool:
        if len(args) != len(self._wiring.inputs) or not all(map(may_replace, args)):
            return False
        if any(each.dtype != args[0].dtype for each in args[1:]):
            return False
        return self._wiring.holds_for(block) and (not self.changes_layout or self._has_layout(args))

    def _has_layout(self, args: tuple[torch.Tensor, ...]) -> bool:
        """Whether the block's own code would give its result the layout of its input."""
        if all(each.is_contiguous(memory_format=torch.channels_last) for each in args):
            return True
        weights = [each.weight for each in self._convolutions]
        return all(each.is_contiguous() for each in (*args, *weights))

    def run(self, *args: torch.Tensor, is_reentrant: bool = False) -> Any:
        values: list[Any] = list(map(to_channels_last, args) if self._copies_inputs else args)
        for action, inputs, spent in self._program:
            pause(is_reentrant)
            arguments = [values[each] for each in inputs]
            is_layer = isinstance(action, nn.Module)
            values.append(class_forward(action, *arguments) if is_layer else action(*arguments))
            del arguments
            for each in spent:
                values[each] = None
        result = values[self._output]
        return (
            to_usual_layout(result) if self.changes_layout and args[0].is_contiguous() else result
        )


def _fused_steps(wiring: Wiring, replace: Callable[[Chain], Any]) -> dict[Step, Step]:
    """The steps that remain, in order, each with what runs in its place."""
    readers: dict[Step, list[Step | None]] = defaultdict(list, {wiring.output: [None]})
    for reader in wiring.steps:
        for each in reader.inputs:
            readers[each].append(reader)
    steps, taken = {step: step for step in wiring.steps}, set[Step]()

    def following(step: Step) -> Step | None:
        """A chain runs in the place of its last step. So it ends before any other step that
        might write to its input."""
        if len(readers[step]) != 1 or (reader := readers[step][0]) is None or reader in taken:
            return None
        between = wiring.steps[wiring.steps.index(step) + 1 : wiring.steps.index(reader)]
        return None if any(map(_writes_in_place, between)) else reader

    for first in wiring.steps:
        if not (is_linear(first.action) or is_convolution(first.action)):
            continue
        members, layers, inputs = [first], [first.action], first.inputs
        step = following(first) if is_convolution(first.action) else None
        if step and is_foldable(step.action):
            members.append(step)
            layers.append(step.action)
            step = following(step)
        if step and _adds_shortcut(step, members[-1]):
            inputs += tuple(each for each in step.inputs if each is not members[-1])
            members.append(step)
            step = following(step)
        has_relu = bool(step and _is_relu(step.action))
        if step and has_relu:
            members.append(step)
        if fused := replace(Chain(tuple(layers), len(inputs) > 1, has_relu)):
            taken.update(members)
            steps[members[-1]] = Step(fused, inputs)
            for each in members[:-1]:
                del steps[each]
    return steps


def _writes_in_place(step: Step) -> bool:
    return step.action is operator.iadd or getattr(step.action, "inplace", False)


def _adds_shortcut(step: Step, value: Step) -> bool:
    """The sum may overwrite the chain's own value, but not the shortcut."""
    return step.action is operator.add or (step.action is operator.iadd and step.inputs[0] is value)


def _is_relu(action: Any) -> bool:
    return type(action) is nn.ReLU or action is functional.relu or action is torch.relu
