"""`tb.optimized`: tries the ways to run a network, and keeps the fastest that gives its answers."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from ..._log import log
from ..comparing import race
from ..copies import scratch_copy, trial
from ..interruptible import is_marked, mark_layers
from ..modes import switched_on
from ..samples import Sample, find_sample
from ..twins import is_opaque, original_of
from .convolution import is_convolution
from .projection import PACKED, PANELS, TORCH
from .rebuilding import Builder, Candidate, Recipe

Module = TypeVar("Module", bound=nn.Module)

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_RACE_SECONDS = 0.8
# What to give up, one after another, while a candidate fails or differs. The user's wishes go last.
_RETREAT: tuple[dict[str, Any], ...] = (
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

    The result is an instance of the class of `net` with the very same attributes, so a change to
    either is a change to both. `net` itself runs as it did before. One line of the log says
    what was chosen, and how much memory it takes.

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
    net = original_of(net)
    name = f"tb.optimized: {type(net).__name__}"
    if is_opaque(net) or any(map(nn.parameter.is_lazy, net.parameters())):
        log.warning(f"{name} runs as it is, because it is compiled, scripted, patched or lazy")
        return net

    search = _Search(net)
    candidate = search.fastest(_PRECISIONS[dtype], compile)
    log.info(f"{name} runs {search.summary(candidate)}")
    for warning in search.warnings:
        log.warning(f"{name} {warning}")
    for each in candidate.unpadded:
        each.verdicts.report(each.verdicts.method({}))
    twin: Module = candidate.net
    if candidate.regions:
        candidate.net._tb_warm_up = _WarmUp(candidate, search.sample)
    if is_interruptible:
        mark_layers(twin)
    return twin


class _Search:
    """
    Attributes:
        sample: An input that the network accepts, if one could be made up.
        warnings: Each continues a sentence about the network.
    """

    def __init__(self, net: nn.Module) -> None:
        self.warnings: list[str] = []
        self._original = net
        self._device = next(net.parameters(), torch.empty(0)).device
        with trial(net):
            found = find_sample(scratch_copy(net))
        self.sample: Sample | None = found[0] if found else None
        self._expected = found[1] if found else None
        self._builder = Builder(net, self.sample)
        self._problem = ""

    def fastest(self, precision: torch.dtype | None, compiled: bool) -> Candidate:
        # A linear layer is checked by itself. Every other change needs a sample to check it.
        has_sample = self.sample is not None
        recipe = Recipe(unpadded=True, products=True, fused=has_sample)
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
        if compiled and (candidate := self._attempt(recipe)):
            best = candidate
            if not has_sample:
                self.warnings.append("has inputs that cannot be guessed, so it is not compiled yet")
        elif compiled:
            self.warnings.append(f"is not compiled, because then {self._problem}")
        return best

    def summary(self, candidate: Candidate) -> str:
        if not (changes := candidate.describe()):
            return "as it is, since no other way was faster"
        copied = sum(each.copied_bytes() for each in candidate.operators)
        in_precision = (
            f" in {_spelling(candidate.recipe.precision)}" if candidate.recipe.precision else ""
        )
        memory = f"{copied / 2**20:.0f} MiB of extra weights"
        return f"with {', '.join(changes)}{in_precision}; {memory}"

    def _retreats(self, recipe: Recipe) -> Iterator[Recipe]:
        """The last of them changes nothing, and so cannot fail."""
        yield recipe
        for step in _RETREAT:
            if recipe != (recipe := replace(recipe, **step)):
                yield recipe

    def _lowered(
        self, exact: Candidate, precision: torch.dtype, kernels: tuple[str, ...]
    ) -> Candidate:
        recipe = replace(exact.recipe, products=True, precision=precision)
        candidates = (self._attempt(replace(recipe, convolutions=each)) for each in kernels or [""])
        if not (working := list(filter(None, candidates))):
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

    def _slowdown(self, lowered: Candidate, exact: Candidate) -> float:
        if self.sample:
            seconds = self._seconds([lowered, exact])
            return seconds[0] / seconds[1]
        largest = max(lowered.operators, key=lambda each: each.copied_bytes(), default=None)
        if largest is None:
            return 1.0
        with trial(self._original):
            speeds = [
                self._builder.choice(largest.layers[0], each.recipe.precision).speed
                for each in (exact, lowered)
            ]
        return speeds[0] / speeds[1]

    def _attempt(self, recipe: Recipe) -> Candidate | None:
        """The candidate, if it can be built and gives the original's answers."""
        try:
            with trial(self._original):
                candidate = self._builder.build(recipe)
            if self.sample and recipe != Recipe() and not self._is_right(candidate, self.sample):
                self._problem = "its answers differ"
                return None
            return candidate
        except Exception as error:
            self._problem = f"it raises {type(error).__name__}: {error}".partition("\n")[0]
            return None

    def _is_right(self, candidate: Candidate, sample: Sample) -> bool:
        with trial(self._original), switched_on("checking"):
            found = _warm_up(candidate, sample)
        if sample.agree(found, self._expected, candidate.recipe.precision):
            return True
        # The original may be the one that errs, on its padding. Without the faster operators, an
        # unpadded network is what the self-check has found equal to each row alone.
        if not any(each.verdicts.decides_for(self._original) for each in candidate.unpadded):
            return False
        with trial(self._original), switched_on("plain"):
            expected = sample.run(scratch_copy(candidate.net))
        return sample.agree(found, expected, candidate.recipe.precision)

    def _winner(self, candidates: list[Candidate], repeats: int = 1) -> Candidate:
        seconds = self._seconds(candidates, repeats) if candidates[1:] else {0: 0.0}
        return candidates[min(seconds, key=seconds.__getitem__)]

    def _seconds(self, candidates: list[Candidate], repeats: int = 1) -> dict[int, float]:
        assert self.sample
        sample = self.sample.changed(lambda each: torch.cat([each] * repeats))
        with trial(self._original):
            nets = (scratch_copy(each.net) for each in candidates)
            runs = {n: functools.partial(sample.run, net) for n, net in enumerate(nets)}
            return race(runs, self._device, _RACE_SECONDS * repeats)


def _spelling(precision: torch.dtype) -> str:
    return next(str(name) for name, each in _PRECISIONS.items() if each == precision)


def _warm_up(candidate: Candidate, sample: Sample) -> Any:
    """Returns the output for the sample. torch compiles apart for one row and for more."""
    net = scratch_copy(candidate.net)
    if not candidate.regions:
        return sample.run(net)
    with switched_on("warming_up"):
        sample.first_row().run(net)
        output = sample.run(net)
    for region in candidate.regions:
        region.is_warm = True  # One that the sample has not reached stays uncompiled.
    return output


class _WarmUp:
    """What a host looks for in a model, to compile it before the first request."""

    compiles = True

    def __init__(self, candidate: Candidate, sample: Sample | None) -> None:
        self._candidate, self._sample = candidate, sample

    def warm_up(self) -> bool:
        """Compiles again what a change of device or threads has made invalid, if it knows how."""
        if self._sample:
            with trial(self._candidate.net):
                _warm_up(self._candidate, self._sample.like(self._candidate.net))
        return bool(self._sample)
