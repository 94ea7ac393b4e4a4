"""Builds a copy of a network in which faster operators stand in for torch's own."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .attention import host_kernel_is_faster
from .convolution import Convolution, is_convolution
from .copies import copy_tree, is_opaque, open_modules, trial
from .fusion import Chain, fuse
from .merging import find_siblings, merged_forward
from .packed_network import Method
from .packing import UnsupportedError
from .panels import has_zero_halves
from .projection import TORCH, Choice, Projection, choose, is_linear, is_worthwhile, matrix_of
from .regions import Region, find_regions
from .samples import Sample
from .unpadded import UnpaddedForward


@dataclass(frozen=True)
class Recipe:
    """What a copy may change. With the defaults it changes nothing."""

    unpadded: bool = False
    products: bool = False  # Linear layers use the kernel that wins their race.
    convolutions: str = ""  # The kernel for all of them, since they must agree on a layout.
    fused: bool = False  # Activations, norms and shortcuts join the layer before them.
    merged: bool = False
    precision: torch.dtype | None = None
    compiled: bool = False


@dataclass
class Copy:
    net: Any
    recipe: Recipe
    unpadded: list[UnpaddedForward] = field(default_factory=list)
    operators: list[Projection | Convolution] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)

    def describe(self) -> list[str]:
        """A phrase for each kind of change."""
        phrases = []
        for each in self.unpadded[:1]:
            method = each.method({})
            is_whole = isinstance(method, Method) and method.packs_layers
            phrases.append("no padding" if is_whole else "no padding outside attention")
            phrases += ["its own attention kernel"] * (is_whole and each.host_attention)
        counts: Counter[str] = Counter()
        for operator in self.operators:
            if isinstance(operator, Convolution):
                counts[f"{operator.kernel} kernel for {{}} channels-last convolutions"] += 1
            else:
                counts[f"{operator.choice.kernel} kernel for {{}} matrix products"] += 1
                counts["{} merged projections"] += len(operator.layers) > 1
            counts["{} fused activations"] += bool(operator.activation)
        counts["{} compiled blocks"] = len(self.regions)
        return phrases + [text.format(count) for text, count in counts.items() if count]


class Builder:
    """Builds any number of copies of one network, and makes each race and self-check once."""

    def __init__(self, net: nn.Module, sample: Sample | None) -> None:
        self._net, self._sample = net, sample
        self._choices: dict[tuple[Any, ...], Choice] = {}
        self._methods: dict[str, Any] = {}
        self._host_attention = functools.cache(host_kernel_is_faster)
        self.reasons_for_padding: list[str] = []

    def build(self, recipe: Recipe) -> Copy:
        net = copy_tree(self._net)
        copy = Copy(net, recipe)
        modules = dict(open_modules(net))
        unpadded = self._unpadded(modules) if recipe.unpadded else {}
        copy.unpadded = list(unpadded.values())
        methods = {each.original: each.method({}) for each in copy.unpadded}
        token_wise = {
            text.get_submodule(path)
            for text, method in methods.items()
            for path in getattr(method, "token_wise", ())
        }
        blocks = list(find_regions(net, token_wise, methods)) if recipe.compiled else []
        if recipe.compiled and not (blocks or methods):
            blocks = [net]

        if recipe.fused:
            fuse(net, lambda chain: self._replace_chain(copy, chain))
        done = {layer for operator in copy.operators for layer in operator.layers}
        layers = [each for each in modules.values() if each not in done]
        if recipe.merged and self._sample:
            # Where attention keeps its padding, each layer packs its input for itself.
            apart = [net for net, each in methods.items() if not getattr(each, "packs_layers", 0)]
            excluded = {each for block in (*blocks, *apart) for each in block.modules()}
            self._merge(copy, [each for each in layers if is_linear(each) and each not in excluded])
        done = {layer for operator in copy.operators for layer in operator.layers}
        for layer in layers:
            if layer not in done and (operator := self._replace_chain(copy, Chain([], (layer,)))):
                vars(layer)["forward"] = operator.forward

        for block in blocks:
            inner = set(block.modules())
            weights = [each.weights for each in copy.operators if each.layers[0] in inner]
            copy.regions.append(Region(block, weights, block in token_wise))
            vars(block)["forward"] = copy.regions[-1]
        for path, forward in unpadded.items():
            forward.precision = recipe.precision
            if recipe.products and forward.original.device.type == "cpu":
                forward.host_attention = self._host_attention()
            if path:
                parent, _, name = path.rpartition(".")
                net.get_submodule(parent)._modules[name] = forward.wrapper()
            else:
                copy.net = forward.wrapper()
        return copy

    def _unpadded(self, modules: dict[str, nn.Module]) -> dict[str, UnpaddedForward]:
        """The outermost text networks that can leave out their padding, by path.

        One inside another module counts only if a padded sample can show that the rest of the
        module ignores padded positions. The decoder of an encoder-decoder has no use for it.
        """
        found: dict[str, UnpaddedForward] = {}
        is_checked = bool(self._sample and "attention_mask" in self._sample.kwargs)
        for path, module in modules.items():
            is_inner = any(not outer or path.startswith(f"{outer}.") for outer in self._methods)
            if (path and not is_checked) or path.endswith("decoder"):
                continue
            if is_inner and path not in self._methods:
                continue
            try:
                forward = UnpaddedForward(module)
            except UnsupportedError:
                continue
            is_new = path not in self._methods
            forward.methods = self._methods.setdefault(path, {})
            if not isinstance(reason := forward.method({}), str):
                found[path] = forward
            elif is_new:
                self.reasons_for_padding.append(reason)
        return found

    def choice(self, layers: Sequence[Any], precision: Any, activation: str = "") -> Choice:
        shapes = (
            (type(each), each.weight.shape, each.bias is None, has_zero_halves(each.weight))
            for each in layers
        )
        key = (*shapes, layers[0].weight.dtype, layers[0].weight.device, precision, activation)
        if key not in self._choices:
            self._choices[key] = choose(layers, precision, activation)
        return self._choices[key]

    def _replace_chain(self, copy: Copy, chain: Chain) -> Projection | Convolution | None:
        recipe, layer = copy.recipe, chain.layers[0]
        operator: Projection | Convolution | None = None
        if recipe.convolutions and is_convolution(layer) and not is_opaque(layer):
            precision = _lowered(layer, recipe.precision)
            steps = (chain.activation, chain.shortcut is not None)
            operator = Convolution(chain.layers, recipe.convolutions, precision, *steps)
        elif recipe.products and is_linear(layer) and not is_opaque(layer):
            precision = _lowered(layer, recipe.precision)
            choice = self.choice(chain.layers, precision, chain.activation)
            if precision or is_worthwhile(choice):
                operator = Projection(chain.layers, choice, precision, chain.activation)
        copy.operators += [operator] if operator else []
        return operator

    def _merge(self, copy: Copy, layers: list[nn.Module]) -> None:
        assert self._sample
        with trial(copy.net):
            found = find_siblings(layers, functools.partial(self._sample.first_row().run, copy.net))
        for siblings in found:
            precision = _lowered(siblings[0], copy.recipe.precision)
            merged = self.choice(siblings, precision)
            if merged.kernel == TORCH and siblings[0].weight.is_cpu and not precision:
                continue  # It would save two calls, and handing out the results costs more.
            # The time of the separate products, as a share of the time of the original layers.
            sizes = [len(matrix_of(each)) for each in siblings]
            speeds = [self.choice([each], precision).speed for each in siblings]
            apart = sum(size / speed for size, speed in zip(sizes, speeds, strict=True)) / sum(
                sizes
            )
            if is_worthwhile(merged, beside=1 / apart):
                copy.operators.append(projection := Projection(siblings, merged, precision))
                for index, layer in enumerate(siblings):
                    vars(layer)["forward"] = functools.partial(merged_forward, projection, index)


def _lowered(layer: Any, precision: torch.dtype | None) -> torch.dtype | None:
    return None if layer.weight.dtype == precision else precision
