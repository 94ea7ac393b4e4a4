"""`tb.optimized`: tries the ways to run a network, and keeps the fastest that gives its answers."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from .._current import switched_on
from .._log import log
from .comparing import race
from .convolution import is_convolution
from .copies import copy_tree, is_opaque, trial, wrapper_of
from .interruptible import is_marked, mark_layers
from .packed_network import Method
from .projection import PACKED, PANELS, TORCH
from .rebuilding import Builder, Copy, Recipe
from .samples import Sample, find_sample
from .unpadded import method_of, wrapped_network

Module = TypeVar("Module", bound=nn.Module)

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_RACE_SECONDS = 0.8
# What to give up, one after another, while a copy fails or differs. The user's wishes go last.
_RETREAT: tuple[dict[str, Any], ...] = (
    {"merged": False},
    {"fused": False},
    {"convolutions": ""},
    {"unpadded": False},
    {"products": False},
)


def optimized(
    net: Module, *, dtype: Literal["bf16", "fp16"] | None = None, compile: bool = False
) -> Module:
    """Returns any torch module in the form that runs fastest on this machine, with its answers.

        self.net = tb.optimized(net.to(self.device).eval())

    The result is of the class of `net` and shares its weights. `net` itself is not changed. One
    line of the log says what was chosen, and how much memory it takes.

    Args:
        net: The network, on the device where it will run.
        dtype: "bf16" or "fp16" multiplies in that type, which trades precision for speed. Inputs
            and outputs keep their types.
        compile: Whether to apply `torch.compile` too, now and not while serving.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"tb.optimized got a {type(net).__name__}, expected a torch.nn.Module")
    if dtype not in tuple(_PRECISIONS):
        raise ValueError(f'tb.optimized got dtype={dtype!r}, expected "bf16", "fp16" or None')
    if not isinstance(compile, bool):
        raise TypeError(f"tb.optimized got compile={compile!r}, expected True or False")
    is_interruptible = any(map(is_marked, net.modules()))
    while (inner := wrapped_network(net)) is not None:
        net = inner  # type: ignore[assignment]
    name = f"tb.optimized: {type(net).__name__}"
    if is_opaque(net) or any(map(nn.parameter.is_lazy, net.parameters())):
        log.warning(f"{name} runs as it is, because it is compiled, scripted, patched or lazy")
        return net

    search = _Search(net)
    copy = search.fastest(_PRECISIONS[dtype], compile)
    log.info(f"{name} runs {search.summary(copy)}")
    for warning in search.warnings:
        log.warning(f"{name} {warning}")
    wrapper: Module = wrapper_of(copy.net, _OptimizedForward(net, copy, search.sample))
    if is_interruptible:
        mark_layers(wrapper)
    return wrapper


class _Search:
    """
    Attributes:
        sample: An input that the network accepts, if one could be made up.
        warnings: Each continues a sentence about the network.
    """

    def __init__(self, net: nn.Module) -> None:
        self.warnings: list[str] = []
        self._original = copy_tree(net)  # Even a network that keeps notes on itself is unchanged.
        self._device = next(net.parameters(), torch.empty(0)).device
        with trial(self._original):
            found = find_sample(self._original)
        self.sample: Sample | None = found[0] if found else None
        self._expected = found[1] if found else None
        self._builder = Builder(net, self.sample)
        self._problem = ""

    def fastest(self, precision: torch.dtype | None, compiled: bool) -> Copy:
        # A linear layer is checked by itself. Every other change needs a sample to check it.
        has_sample = self.sample is not None
        recipe = Recipe(unpadded=True, products=True, fused=has_sample, merged=has_sample)
        best = next(filter(None, map(self._attempt, self._retreats(recipe))))
        convolutions = sum(map(is_convolution, self._original.modules()))
        kernels = (TORCH, PACKED) if has_sample and convolutions > 1 else ()
        rivals = (self._attempt(replace(best.recipe, convolutions=each)) for each in kernels)
        best = self._winner([best, *filter(None, rivals)])
        if best.recipe.convolutions and not precision:
            # Winograd's larger weights pay only when several images share them, as under load.
            rival = self._attempt(replace(best.recipe, convolutions=PANELS))
            best = self._winner([best, rival], repeats=3) if rival else best
        if precision:
            best = self._lowered(best, precision, kernels)
        recipe = replace(best.recipe, compiled=True)
        if recipe.convolutions == PANELS:  # torch cannot trace the library's own convolutions.
            recipe = replace(recipe, convolutions=PACKED)
        if compiled and (copy := self._attempt(recipe)):
            best = copy
            if not has_sample:
                self.warnings.append("has inputs that cannot be guessed, so it is not compiled yet")
        elif compiled:
            self.warnings.append(f"is not compiled, because then {self._problem}")
        for reason in self._builder.reasons_for_padding:
            self.warnings.append(f"runs with its padding, because {reason}")
        return best

    def summary(self, copy: Copy) -> str:
        if not (changes := copy.describe()):
            return "as it is, since no other way was faster"
        copied = sum(each.copied_bytes() for each in copy.operators)
        in_precision = f" in {_spelling(copy.recipe.precision)}" if copy.recipe.precision else ""
        memory = f"{copied / 2**20:.0f} MiB of extra weights"
        return f"with {', '.join(changes)}{in_precision}; {memory}"

    def _retreats(self, recipe: Recipe) -> Iterator[Recipe]:
        """The last of them changes nothing, and so cannot fail."""
        yield recipe
        for step in _RETREAT:
            if recipe != (recipe := replace(recipe, **step)):
                yield recipe

    def _lowered(self, exact: Copy, precision: torch.dtype, kernels: tuple[str, ...]) -> Copy:
        recipe = replace(exact.recipe, products=True, precision=precision)
        copies = (self._attempt(replace(recipe, convolutions=each)) for each in kernels or [""])
        if not (working := list(filter(None, copies))):
            self.warnings.append(
                f"does not use {_spelling(precision)}, because then {self._problem}"
            )
            return exact
        lowered = self._winner(working)
        if (slowdown := self._slowdown(lowered, exact)) > 1:
            self.warnings.append(
                f"is slower in {_spelling(precision)} on this processor, and takes {slowdown:.1f} "
                "times as long. Leave out dtype="
            )
        return lowered

    def _slowdown(self, lowered: Copy, exact: Copy) -> float:
        if self.sample:
            seconds = self._seconds([lowered, exact])
            return seconds[0] / seconds[1]
        largest = max(lowered.operators, key=lambda each: each.copied_bytes(), default=None)
        if largest is None:
            return 1.0
        with trial(self._original):
            speeds = [
                self._builder.choice(largest.layers, each.recipe.precision).speed
                for each in (exact, lowered)
            ]
        return speeds[0] / speeds[1]

    def _attempt(self, recipe: Recipe) -> Copy | None:
        """The copy, if it can be built and gives the original's answers."""
        try:
            with trial(self._original):
                copy = self._builder.build(recipe)
            if self.sample and recipe != Recipe() and not self._is_right(copy, self.sample):
                self._problem = "its answers differ"
                return None
            return copy
        except Exception as error:
            self._problem = f"it raises {type(error).__name__}: {error}".partition("\n")[0]
            return None

    def _is_right(self, copy: Copy, sample: Sample) -> bool:
        with trial(copy.net), switched_on("checking"):
            found = _warm_up(copy, sample)
        if sample.agree(found, self._expected, copy.recipe.precision):
            return True
        if wrapped_network(copy.net) is None:
            return False
        # The original may be the one that errs, on its padding. Without the faster operators, an
        # unpadded copy is what the self-check has found equal to each row alone.
        with trial(copy.net), switched_on("plain"):
            return sample.agree(found, sample.run(copy.net), copy.recipe.precision)

    def _winner(self, copies: list[Copy], repeats: int = 1) -> Copy:
        seconds = self._seconds(copies, repeats) if copies[1:] else {0: 0.0}
        return copies[min(seconds, key=seconds.__getitem__)]

    def _seconds(self, copies: list[Copy], repeats: int = 1) -> dict[int, float]:
        assert self.sample
        sample = self.sample.changed(lambda each: torch.cat([each] * repeats))
        with contextlib.ExitStack() as trials:
            for each in copies:
                trials.enter_context(trial(each.net))
            runs = {n: functools.partial(sample.run, each.net) for n, each in enumerate(copies)}
            return race(runs, self._device, _RACE_SECONDS * repeats)


def _spelling(precision: torch.dtype) -> str:
    return next(str(name) for name, each in _PRECISIONS.items() if each == precision)


def _warm_up(copy: Copy, sample: Sample) -> Any:
    """Returns the output for the sample. torch compiles apart for one row and for more."""
    if not copy.regions:
        return sample.run(copy.net)
    with switched_on("warming_up"):
        sample.first_row().run(copy.net)
        output = sample.run(copy.net)
    for region in copy.regions:
        region.is_warm = True  # One that the sample has not reached stays uncompiled.
    return output


class _OptimizedForward:
    """The `forward` of an optimized network.

    Attributes:
        original: The network that it was made of.
    """

    def __init__(self, original: nn.Module, copy: Copy, sample: Sample | None) -> None:
        self.original = original
        self._copy, self._sample = copy, sample
        self._drops_nan = any(each.activation == "relu" for each in copy.operators)
        self._changes_layout = bool(copy.recipe.convolutions) or any(
            len(each.layers) > 1 for each in copy.operators
        )

    @property
    def __wrapped__(self) -> Any:
        """`generate` reads the signature of `forward`, which `inspect` finds through this."""
        return self.original.forward

    @property
    def compiles(self) -> bool:
        return bool(self._copy.regions)

    def method(self, _: object) -> Method | str:
        is_unpadded = wrapped_network(self._copy.net) is not None
        return method_of(self._copy.net if is_unpadded else self.original)

    def warm_up(self) -> bool:
        """Compiles again what a change of device or threads has made invalid, if it knows how."""
        if self._sample:
            with trial(self._copy.net):
                _warm_up(self._copy, self._sample.like(self.original))
        return bool(self._sample)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._copy.net.forward
        if not (self._changes_layout or self._drops_nan):
            return forward(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        if self._drops_nan and not all(map(_is_finite, leaves)):
            with switched_on("plain"):  # A fused ReLU would turn a NaN into a plausible zero.
                return forward(*args, **kwargs)
        # A branch that the sample did not take may count on a tensor's usual layout. The call is
        # then repeated, on inputs that the first try has not written to.
        may_repeat = all(isinstance(x, torch.Tensor | int | float | None) for x in leaves)
        spare = [x.clone() if may_repeat and isinstance(x, torch.Tensor) else x for x in leaves]
        try:
            output = forward(*args, **kwargs)
        except RuntimeError as error:
            if not (may_repeat and "view size is not compatible" in str(error)):
                raise
            args, kwargs = tree_unflatten(spare, structure)
            with switched_on("plain"):
                return forward(*args, **kwargs)
        if self._copy.recipe.convolutions:
            return tree_map_only(torch.Tensor, _in_usual_layout, output)
        return output


def _is_finite(value: object) -> bool:
    """The fused operators are for the CPU, so this never waits for a GPU."""
    is_checked = isinstance(value, torch.Tensor) and value.is_cpu and value.is_floating_point()
    return not is_checked or bool(value.sum(dtype=torch.float32).isfinite())  # type: ignore[attr-defined]


def _in_usual_layout(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.layout is torch.strided else tensor
