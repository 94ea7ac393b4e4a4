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
from ..modes import modes, switched_on
from ..remembering import Choices
from ..samples import Sample, find_sample
from ..twins import is_opaque, original_of
from .convolution import Kernel, is_convolution
from .rebuilding import Builder, Candidate, Recipe

Module = TypeVar("Module", bound=nn.Module)

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
_RACE_SECONDS = 0.8
_GPU_REPEATS = 32  # So many copies of the sample make a batch of a size that is usual on a GPU.
_KERNELS = (Kernel.TORCH, Kernel.ONEDNN, Kernel.OWN)
# What to give up, one after another, while a candidate fails or differs. The user's wishes go last.
_RETREAT: tuple[dict[str, Any], ...] = (
    {"fused": False},
    {"convolutions": None},
    {"unpadded": False},
    {"products": False},
)


def optimized(
    net: Module, *, dtype: Literal["int8", "bf16", "fp16"] | None = None, compile: bool = False
) -> Module:
    """Returns any torch module in the form that runs fastest on this machine, with its answers.

        self.net = tb.optimized(net.to(self.device).eval())

    The result is an instance of the class of `net` with the very same attributes, so a change to
    either is a change to both. `net` itself runs as it did before. One line of the log says
    what was chosen, and how much memory it takes.

    Args:
        net: The network, on the device where it will run.
        dtype: "int8", "bf16" or "fp16" multiplies in that type, which trades precision for speed.
            Inputs and outputs keep their types, and no row's answer depends on another row.
        compile: Whether to apply `torch.compile` too, now and not while serving.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"tb.optimized got a {type(net).__name__}, expected a torch.nn.Module")
    if dtype not in tuple(_PRECISIONS):
        raise ValueError(f"tb.optimized got dtype={dtype!r}, expected one of {list(_PRECISIONS)}")
    if not isinstance(compile, bool):
        raise TypeError(f"tb.optimized got compile={compile!r}, expected True or False")
    dtype = None if modes.exact else dtype
    if dtype and modes.dtypes is not None:
        modes.dtypes.append(dtype)
    is_interruptible = any(map(is_marked, net.modules()))
    net = original_of(net)
    name = f"tb.optimized: {type(net).__name__}"
    if is_opaque(net) or any(map(nn.parameter.is_lazy, net.parameters())):
        log.warning(f"{name} runs as it is, because it is compiled, scripted, patched or lazy")
        return net

    if dtype == "int8" and not all(each.is_cpu for each in net.parameters()):
        raise ValueError(
            'tb.optimized has dtype="int8" for the CPU only, since torch has no faster integer '
            'product for a GPU that scales each token by itself. Use dtype="bf16" there'
        )

    # A generator checks its steps by itself, and has no use for the forms of a whole batch.
    is_stepped = modes.stepping and hasattr(net, "generate")
    if is_stepped and dtype and any(each.is_cuda for each in net.parameters()):
        for weight in (each for each in net.parameters() if each.is_floating_point()):
            weight.data = weight.data.to(_PRECISIONS[dtype])  # A generator holds its weights once.
        dtype = None
    search = _Search(net, tries_it=not is_stepped)
    candidate = search.fastest(_PRECISIONS[dtype], compile and not is_stepped)
    if not is_stepped:
        log.info(f"{name} runs {search.summary(candidate)}")
        for each in candidate.unpadded:
            each.verdicts.report(each.verdicts.method({}))
    for warning in search.warnings:
        log.warning(f"{name} {warning}")
    if any(each.is_cuda for each in net.parameters()):
        torch.cuda.synchronize()  # It raises if a trial has killed the context after all.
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

    def __init__(self, net: nn.Module, tries_it: bool) -> None:
        self.warnings: list[str] = []
        self._original = net
        self._device = next(net.parameters(), torch.empty(0)).device
        with trial(net):
            found = find_sample(scratch_copy(net)) if tries_it else None
        self.sample: Sample | None = found[0] if found else None
        self._expected = found[1] if found else None
        self._builder = Builder(net, self.sample)
        self._problem = ""

    def fastest(self, precision: torch.dtype | None, compiled: bool) -> Candidate:
        # The kernel of the linear layers is checked by itself. Any other change needs a sample.
        has_sample = self.sample is not None
        if precision == torch.float16 and self._device.type == "cpu":
            self.warnings.append("does not use fp16, because a CPU multiplies faster without it")
            precision = None
        is_on_gpu = self._device.type == "cuda"
        if is_on_gpu and all(each.dtype == precision for each in self._original.parameters()):
            precision = None
        best = None
        if is_on_gpu and precision and has_sample and not compiled:
            best = self._attempt(Recipe(True, True, precision=precision, lowers_all=True))
        best = best or self._attempt(Recipe(True, True, fused=has_sample, precision=precision))
        if not best:
            problem, exact = self._problem, self._retreats(Recipe(True, True, fused=has_sample))
            best = next(filter(None, map(self._attempt, exact)))
            if precision and (lowered := self._attempt(replace(best.recipe, precision=precision))):
                best = lowered
            elif precision:
                self.warnings.append(f"does not use {_spelling(precision)}, because then {problem}")
        if has_sample and sum(map(is_convolution, self._original.modules())) > 1:
            best = self._with_convolutions(best)
        if has_sample and is_on_gpu and best.unpadded:
            best = self._with_or_without_padding(best)
        recipe = replace(best.recipe, compiled=True)
        if recipe.convolutions == Kernel.OWN:  # torch cannot trace the library's own convolutions.
            recipe = replace(recipe, convolutions=Kernel.ONEDNN)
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
        holders = filter(None, (*candidate.operators, candidate.lowered))
        copied = sum(each.copied_bytes() for each in holders)
        in_precision = (
            f" in {_spelling(candidate.recipe.precision)}" if candidate.recipe.precision else ""
        )
        memory = f"{copied / 2**20:.0f} MiB of extra weights"
        problem = next((each.problem for each in candidate.blocks if not each.is_recorded), "")
        python = f"; a block runs in Python, because {problem}" if problem else ""
        return f"with {', '.join(changes)}{in_precision}; {memory}{python}"

    def _retreats(self, recipe: Recipe) -> Iterator[Recipe]:
        """The last of them changes nothing, and so cannot fail."""
        yield recipe
        for step in _RETREAT:
            if recipe != (recipe := replace(recipe, **step)):
                yield recipe

    def _with_convolutions(self, plain: Candidate) -> Candidate:
        """The best two meet again on a larger batch, since Winograd's larger weights pay only when
        several images share them, as under load."""
        base = (
            replace(plain.recipe, fused=True, lowers_all=False) if plain.lowered else plain.recipe
        )
        rivals = {"plain": plain.recipe} | {k.name: replace(base, convolutions=k) for k in _KERNELS}
        if base.precision in (torch.bfloat16, torch.float16):
            for each in (Kernel.TORCH, Kernel.ONEDNN):
                rivals[f"{each.name} lowered"] = replace(
                    rivals[each.name], lowers_convolutions=True
                )
        return self._raced(plain, rivals, (1, 3))

    def _with_or_without_padding(self, packed: Candidate) -> Candidate:
        """The race on one size of batch says roughly from what size on packing pays."""
        assert self.sample
        mask, texts = self.sample.kwargs.get("attention_mask"), packed.unpadded
        if mask is None or not all(each.padded_method({}) for each in texts):
            return packed
        saved = _GPU_REPEATS * int((mask == 0).sum())
        packs_layers = all(getattr(each.verdicts.method({}), "layers", ()) for each in texts)
        limits = {"packed": 0 if packs_layers else saved // 2, "padded": 8 * saved}
        rivals = {name: replace(packed.recipe, least_saved_tokens=n) for name, n in limits.items()}
        return self._raced(packed, rivals, (_GPU_REPEATS,))

    def _raced(
        self, known: Candidate, rivals: dict[str, Recipe], repeats: tuple[int, ...]
    ) -> Candidate:
        """The fastest of the rivals, which an earlier load may have found already."""

        @functools.cache
        def attempt(name: str) -> Candidate | None:
            recipe = rivals.get(name)
            return known if recipe == known.recipe else self._attempt(recipe) if recipe else None

        choices = Choices(self._original, rivals)
        if not attempt(name := choices.read()):
            working = {each: candidate for each in rivals if (candidate := attempt(each))}
            name = choices.write(self._winner(working, repeats)) if working else ""
        return attempt(name) or known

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

    def _winner(self, candidates: dict[str, Candidate], all_repeats: tuple[int, ...]) -> str:
        """Each race takes so many copies of the sample, and only the best two go on to the next."""
        assert self.sample
        for repeats in all_repeats:
            sample = self.sample.repeated(repeats)
            with trial(self._original):
                nets = {name: scratch_copy(each.net) for name, each in candidates.items()}
                runs = {name: functools.partial(sample.run, net) for name, net in nets.items()}
                with switched_on("checking"):
                    seconds = race(runs, self._device, _RACE_SECONDS * min(repeats, 3))
            ranked = sorted(seconds, key=seconds.__getitem__)
            candidates = {name: each for name, each in candidates.items() if name in ranked[:2]}
        return ranked[0]


def _spelling(precision: torch.dtype) -> str:
    return next(str(name) for name, each in _PRECISIONS.items() if each == precision)


def _warm_up(candidate: Candidate, sample: Sample) -> Any:
    """Returns the output for the sample. torch compiles apart for one row and for more."""
    net = scratch_copy(candidate.net)
    if not candidate.regions:
        if candidate.blocks:
            sample.first_row().run(net)  # A row with no padding is another kind of call.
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
