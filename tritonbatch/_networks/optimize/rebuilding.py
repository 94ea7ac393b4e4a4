"""Builds a twin of a network in which faster operators stand in for torch's own."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..samples import Sample
from ..twins import Operator, class_forward, is_open, twin_tree
from ..unpad.attention import host_kernel_is_faster
from ..unpad.packed_network import Method
from ..unpad.packing import UnsupportedError
from ..unpad.unpadded import Unpadded
from ..unpad.verdicts import Verdicts
from .convolution import Convolution, is_convolution
from .fusion import Chain, FusedBlock
from .panels import is_exact_in_bf16
from .projection import Choice, Projection, choose, is_linear, is_worthwhile
from .regions import Region, find_regions
from .wiring import wiring_of


@dataclass(frozen=True)
class Recipe:
    """What a twin may change. With the defaults it changes nothing."""

    unpadded: bool = False
    products: bool = False  # Linear layers use the kernel that wins their race.
    convolutions: str = ""  # The kernel for all of them, since they must agree on a layout.
    fused: bool = False  # Activations, norms and shortcuts join the layer before them.
    precision: torch.dtype | None = None
    compiled: bool = False


@dataclass
class Candidate:
    """One way to run the network. `operators` are those that run while nothing is changed."""

    net: Any
    recipe: Recipe
    unpadded: list[Unpadded] = field(default_factory=list)
    operators: list[Projection | Convolution] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)

    def describe(self) -> list[str]:
        """A phrase for each kind of change."""
        phrases = []
        for each in self.unpadded[:1]:
            method = each.verdicts.method({})
            if isinstance(method, Method) and method.packs_layers:
                phrases += ["no padding"] + ["its own attention kernel"] * each.host_attention
            elif isinstance(method, Method) and method.packs:
                phrases.append("no padding outside attention")
            elif isinstance(method, Method) and method.reason_to_run_apart:
                phrases.append("its rows apart")
        counts: Counter[str] = Counter()
        for operator in self.operators:
            if isinstance(operator, Convolution):
                counts[f"{operator.kernel} kernel for {{}} channels-last convolutions"] += 1
            else:
                counts[f"{operator.choice.kernel} kernel for {{}} matrix products"] += 1
            counts["{} fused activations"] += bool(operator.activation)
        counts["{} compiled blocks"] = len(self.regions)
        return phrases + [text.format(count) for text, count in counts.items() if count]


class Builder:
    """Builds any number of twins of one network, and makes each race and self-check once.

    Attributes:
        verdicts: Those of the outermost text networks within it.
    """

    def __init__(self, net: nn.Module, sample: Sample | None) -> None:
        self._net = net
        self._choices: dict[tuple[Any, ...], Choice] = {}
        self._host_attention = functools.cache(host_kernel_is_faster)
        # A text network inside another module counts only if a padded sample can show that the
        # rest of the module ignores padded positions.
        self.verdicts = list(
            _text_networks(net, bool(sample and "attention_mask" in sample.kwargs))
        )

    def build(self, recipe: Recipe) -> Candidate:
        candidate, net = Candidate(None, recipe), self._net
        operators: dict[nn.Module, Operator] = {}
        replace = functools.cache(functools.partial(self._replace_chain, recipe))

        def visit(module: nn.Module, is_covered: bool) -> None:
            """The parts of a fused block get operators too, for when its wiring does not hold."""
            used: list[Projection | Convolution] = []
            projection = replace(Chain((module,))) if is_linear(module) else None
            if isinstance(projection, Projection):
                operators[module], used = projection.as_operator, [projection]
            elif (recipe.fused or is_convolution(module)) and (wiring := wiring_of(module)):
                block = FusedBlock(wiring, replace, bool(recipe.convolutions))
                activates = any(each.activation for each in block.operators)
                if block.changes_layout or activates or (block.operators and recipe.compiled):
                    operators[module], used = block, block.operators
            if not is_covered:
                candidate.operators += [each for each in used if each not in candidate.operators]
            for child in filter(is_open, module.children()):
                visit(child, is_covered or bool(used))

        visit(net, False)
        texts = self.verdicts if recipe.unpadded else []
        if recipe.compiled:
            candidate.regions = self._compile(operators, texts, recipe.precision)
        for each in texts:
            is_on_host = recipe.products and each.net.device.type == "cpu"
            unpadded = Unpadded(each, is_on_host and self._host_attention(), recipe.precision)
            operators[each.net] = unpadded
            candidate.unpadded.append(unpadded)
        # A call can be paused before any operator, so each block of a list gets one.
        for holder in _open_modules(net):
            blocks = holder.children() if isinstance(holder, nn.ModuleList | nn.Sequential) else ()
            for block in blocks:
                if is_open(block) and next(block.parameters(), None) is not None:
                    operators.setdefault(block, class_forward)
        candidate.net = twin_tree(net, operators)
        return candidate

    def _compile(
        self, operators: dict[nn.Module, Operator], texts: list[Verdicts], precision: Any
    ) -> list[Region]:
        """Puts the regions among the `operators`."""
        token_wise = {
            each.net.get_submodule(path)
            for each in texts
            for path in getattr(each.method({}), "token_wise", ())
        }
        blocks = list(find_regions(self._net, operators, token_wise, [each.net for each in texts]))
        if not (blocks or texts or precision):
            blocks = [self._net]
        regions = {each: Region(each, operators.get(each), each in token_wise) for each in blocks}
        for outer, operator in list(operators.items()):
            if isinstance(operator, FusedBlock) and not regions.keys().isdisjoint(outer.modules()):
                del operators[outer]  # Its steps would bypass the regions within it.
        operators.update(regions)
        return list(regions.values())

    def choice(self, layer: Any, precision: Any, activation: str = "") -> Choice:
        weight = layer.weight
        form = (type(layer), weight.shape, layer.bias is None, is_exact_in_bf16(weight))
        key = (*form, weight.dtype, weight.device, precision, activation)
        if key not in self._choices:
            self._choices[key] = choose(layer, precision, activation)
        return self._choices[key]

    def _replace_chain(self, recipe: Recipe, chain: Chain) -> Projection | Convolution | None:
        layer = chain.layers[0]
        precision = None if layer.weight.dtype == recipe.precision else recipe.precision
        if recipe.convolutions and is_convolution(layer):
            steps = (chain.activation, chain.has_shortcut)
            return Convolution(chain.layers, recipe.convolutions, precision, *steps)
        if recipe.products and is_linear(layer):
            choice = self.choice(layer, precision, chain.activation)
            if precision or is_worthwhile(choice):
                return Projection(layer, choice, precision, chain.activation)
        return None


def _open_modules(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in filter(is_open, module.children()):
        yield from _open_modules(child)


def _text_networks(module: nn.Module, looks_inside: bool) -> Iterator[Verdicts]:
    """The decoder of an encoder-decoder is left out, as it has no use for skipping padding."""
    try:
        yield Verdicts(module)
    except UnsupportedError:
        for name, child in module.named_children() if looks_inside else ():
            if is_open(child) and not name.endswith("decoder"):
                yield from _text_networks(child, looks_inside)
