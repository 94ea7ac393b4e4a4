"""Builds a twin of a network in which faster operators stand in for torch's own."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..cuda_graphs import GraphPool
from ..errors import UnsupportedError
from ..modes import modes
from ..native.block_graphs import record_graphs
from ..native.block_programs import record_program
from ..native.blocks import RecordedBlock
from ..native.panels import format_for
from ..native.programs import check_products
from ..native.projection import Projection, as_matrix, is_linear, suits_panels
from ..samples import Sample
from ..tables import checked_lookup
from ..twins import Operator, class_forward, is_open, twin_tree
from ..unpad.packed_network import Method
from ..unpad.unpadded import Unpadded
from ..unpad.verdicts import Verdicts
from .convolution import Convolution, Kernel, is_convolution
from .fusion import Chain, FusedBlock
from .lowering import Lowered, has_weights_to_lower
from .regions import Region, find_regions
from .wiring import wiring_of

_WORD_TABLES = ("embed_tokens", "word_embeddings", "token_embedding", "wte")


@dataclass(frozen=True)
class Recipe:
    """What a twin may change. With the defaults it changes nothing."""

    unpadded: bool = False
    products: bool = False  # Linear layers use the library's kernel, and blocks run natively.
    convolutions: Kernel | None = None  # One for all of them, since they must agree on a layout.
    fused: bool = False  # Norms, shortcuts and ReLUs join the convolution before them.
    precision: torch.dtype | None = None
    lowers_convolutions: bool = False  # Whether they use that precision too.
    lowers_all: bool = False  # Whether every layer does, as suits a GPU.
    least_saved_tokens: int = 0  # A call with less padding than this keeps it.
    compiled: bool = False


@dataclass
class Candidate:
    """One way to run the network. `operators` are those that run while nothing is changed."""

    net: Any
    recipe: Recipe
    unpadded: list[Unpadded] = field(default_factory=list)
    operators: list[Projection | Convolution] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    blocks: list[RecordedBlock] = field(default_factory=list)
    lowered: Lowered | None = None

    def describe(self) -> list[str]:
        """A phrase for each kind of change."""
        phrases = []
        for each in self.unpadded[:1]:
            method = each.verdicts.method({})
            if isinstance(method, Method) and method.packs_layers:
                phrases.append("no padding")
            elif isinstance(method, Method) and method.packs:
                phrases.append("no padding outside attention")
            elif isinstance(method, Method) and method.reason_to_run_apart:
                phrases.append("its rows apart")
        phrases += ["all its layers"] * bool(self.lowered)
        is_on_gpu = any(each.is_cuda for each in self.net.parameters())
        kind = "{} blocks as CUDA graphs" if is_on_gpu else "{} native blocks"
        counts = Counter({kind: sum(each.is_recorded for each in self.blocks)})
        for operator in self.operators:
            if isinstance(operator, Convolution):
                counts[f"{operator.kernel.value} kernel for {{}} channels-last convolutions"] += 1
                counts["{} fused activations"] += operator.has_relu
            else:
                kernel = Kernel.TORCH if operator.uses_torch else Kernel.OWN
                counts[f"{kernel.value} kernel for {{}} matrix products"] += 1
        counts["{} compiled blocks"] = len(self.regions)
        return phrases + [text.format(count) for text, count in counts.items() if count]


class Builder:
    """Builds any number of twins of one network, and makes each self-check and each packed weight
    once.

    Attributes:
        verdicts: Those of the outermost text networks within it.
    """

    def __init__(self, net: nn.Module, sample: Sample | None) -> None:
        self._net = net
        self._projection = functools.cache(_projection)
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
                if block.changes_layout or (block.operators and recipe.compiled):
                    operators[module], used = block, block.operators
            if not is_covered:
                candidate.operators += [each for each in used if each not in candidate.operators]
            for child in filter(is_open, module.children()):
                visit(child, is_covered or bool(used))

        visit(net, False)
        texts = self.verdicts if recipe.unpadded else []
        if recipe.compiled:
            candidate.regions = self._compile(operators, texts, recipe.precision)
        elif recipe.products:
            candidate.blocks = self._record_programs(operators, candidate.operators)
        for each in texts:
            unpadded = Unpadded(each, recipe.products, recipe.precision, recipe.least_saved_tokens)
            operators[each.net] = unpadded
            candidate.unpadded.append(unpadded)
            if recipe.products and each.net.device.type == "cuda" and not modes.stepping:
                candidate.blocks += _record_graphs(each, operators, recipe.precision)
        if not modes.stepping:
            operators |= dict.fromkeys(_unchecked_tables(net, texts), checked_lookup)
        operators.setdefault(net, class_forward)  # An operator shows torch.compile the original.
        # A call can be paused before any operator, so each block of a list gets one.
        for holder in _open_modules(net):
            blocks = holder.children() if isinstance(holder, nn.ModuleList | nn.Sequential) else ()
            for block in blocks:
                if is_open(block) and next(block.parameters(), None) is not None:
                    operators.setdefault(block, class_forward)
        plain_twins: dict[nn.Module, Operator | None] = {}
        if recipe.lowers_all and recipe.precision:
            operators[net] = candidate.lowered = Lowered(net, operators[net], recipe.precision)
            plain_twins = dict.fromkeys(filter(has_weights_to_lower, _open_modules(net)))
        candidate.net = twin_tree(net, {**plain_twins, **operators})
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
        regions = {each: Region(operators.get(each), each in token_wise) for each in blocks}
        for outer, operator in list(operators.items()):
            if isinstance(operator, FusedBlock) and not regions.keys().isdisjoint(outer.modules()):
                del operators[outer]  # Its steps would bypass the regions within it.
        operators.update(regions)
        return list(regions.values())

    def _record_programs(
        self, operators: dict[nn.Module, Operator], used: list[Any]
    ) -> list[RecordedBlock]:
        """Puts the native blocks among the `operators`. A block's parts get one too, for the calls
        that the block cannot take as a whole."""
        packed = [each for each in used if isinstance(each, Projection) and not each.uses_torch]
        projections = {each.layers[0]: each for each in packed}

        def record(module: nn.Module) -> RecordedBlock | None:
            own = {each: projections[each] for each in module.modules() if each in projections}
            if own and is_open(module) and module not in operators:
                operators[module] = block = RecordedBlock(
                    module, functools.partial(record_program, own), packed[0].precision
                )
                return block
            return None

        blocks = {block: record(block) for block in _blocks(self._net)}
        for part in (each for block in blocks for each in block.children()):
            record(part)
        return list(filter(None, blocks.values()))

    def _replace_chain(self, recipe: Recipe, chain: Chain) -> Projection | Convolution | None:
        layer = chain.layers[0]
        if recipe.convolutions and is_convolution(layer):
            lowers = recipe.lowers_convolutions and layer.weight.dtype != recipe.precision
            precision = recipe.precision if lowers else None
            return Convolution(chain.layers, recipe.convolutions, precision, *chain[1:])
        if recipe.products and is_linear(layer) and not recipe.lowers_all:
            return self._projection(layer, recipe.precision)
        return None


def _projection(layer: Any, precision: torch.dtype | None) -> Projection | None:
    """Intel's AMX multiplies many rows in BF16 faster than any vector instruction. A generator's
    steps have few, and need their weights packed."""
    weight = layer.weight
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)() and not modes.stepping
    if suits_panels(weight) and not (has_amx and (precision or weight.dtype) == torch.bfloat16):
        check_products(format_for(as_matrix(layer, weight)[:1], precision))
        return Projection(layer, precision)
    return (
        None
        if precision in (None, weight.dtype, torch.int8)
        else Projection(layer, precision, True)
    )


def _record_graphs(
    text: Verdicts, operators: dict[nn.Module, Operator], precision: torch.dtype | None
) -> list[RecordedBlock]:
    """Puts those of a text network's layers among the `operators`, if they take packed rows."""
    layers = [text.net.get_submodule(path) for path in getattr(text.method({}), "layers", ())]
    record = functools.partial(record_graphs, GraphPool(text.net.device))
    blocks = {
        each: RecordedBlock(each, record, precision) for each in layers if each not in operators
    }
    operators |= blocks
    return list(blocks.values())


def _unchecked_tables(module: Any, texts: list[Verdicts]) -> Iterator[nn.Module]:
    """A text network checks its own ids. In any other of transformers, clients give only words."""
    if any(module is each.net for each in texts):
        return
    if type(module) in (nn.Embedding, nn.EmbeddingBag):
        yield module
    is_theirs = type(module).__module__.startswith("transformers.")
    for name, child in module.named_children():
        if is_open(child) and (not is_theirs or child._modules or name in _WORD_TABLES):
            yield from _unchecked_tables(child, texts)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, in the parts of a network that transformers has made."""
    for child in filter(is_open, module.children()):
        is_theirs = type(child).__module__.startswith("transformers.")
        yield from [child] if is_theirs and isinstance(module, nn.ModuleList) else _blocks(child)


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
