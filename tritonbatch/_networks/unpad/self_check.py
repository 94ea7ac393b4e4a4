"""Finds how a network can leave out its padding, by comparing it with each row alone.

A small batch shows gross faults. Three further tests find those that rounding would hide, or that
only a large batch has: `_is_independent`, the `Watcher`, and `agrees_with_last_row`.
"""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..comparing import is_close
from ..copies import SMALL_BYTES, scratch_copy, trial
from ..errors import UnsupportedError, reason_for
from ..modes import switched_on
from ..tables import guessing
from ..twins import is_compiled
from .packed_network import Method
from .packing import Packing
from .padded_call import rows_of, run_without_padding, tensors_in
from .rotary import is_rotary, rescaling_tables, shared_length
from .token_wise import find_token_wise
from .watching import Watcher

# The rows are padded on the right, not padded, padded on the left, and of one token. They hold 19
# tokens, a number that no other size in a network is likely to have.
_MASK = ("111110000", "111111111", "000001111", "100000000")
# A network that pools its tokens needs longer rows.
_LONG_MASK = tuple(("1" * length).ljust(23, "0") for length in (17, 23, 16, 13))
# Once packed, each of the first two rows lies beside one of the other two.
_HALVES = ([1, 2], [0, 3])
_CHARACTERS = 128


def self_check(
    net: Any,
    hidden_states: bool,
    embedded: bool,
    reason_for_padding: str = "",
    hooks: Collection[int] = (),
) -> Method | str:
    """The fastest method that is right, or the reason why none can be tried. It never raises.

    Args:
        hidden_states: Whether the calls ask for those.
        embedded: Whether the calls give `inputs_embeds`.
        reason_for_padding: Why the network's modules must not get packed tokens, if they must not.
        hooks: The ids of those of the user's hooks that are to run.
    """
    for rows in (_MASK, _LONG_MASK):
        try:
            scratch = scratch_copy(net, hooks)
            with trial(scratch), switched_on("plain"), guessing(scratch):
                check = _SelfCheck(scratch, rows, hidden_states, embedded)
                return check.find_method(reason_for_padding)
        except Exception as error:
            reason = reason_for(error)
    return reason


def trial_ids(net: Any, shape: tuple[int, ...], seed: int = 0) -> torch.Tensor:
    """Random tokens. Special ones, which some heads look for, are at the ends of a vocabulary."""
    try:
        count = len(net.get_input_embeddings().weight)
    except (NotImplementedError, AttributeError):  # Canine hashes characters, and has no table.
        count = getattr(net.config, "vocab_size", _CHARACTERS)
    random = torch.Generator().manual_seed(seed)
    return torch.randint(count // 4, count * 3 // 4, shape, generator=random).to(net.device)


class _SelfCheck:
    def __init__(
        self, net: Any, rows: tuple[str, ...], hidden_states: bool, embedded: bool
    ) -> None:
        self._net = net
        self._embedded = embedded
        self._settings = {"output_hidden_states": hidden_states, "return_dict": True}
        self._mask = torch.tensor([list(map(int, row)) for row in rows], device=net.device)
        self._ids = trial_ids(net, self._mask.shape)

    def find_method(self, reason_for_padding: str) -> Method:
        net, parts = self._net, list(self._net.modules())
        alone = self._each_alone()
        shapes = {
            name: {tensors_in(each[name])[0].shape for each in alone}
            for name, value in alone[0].items()
            if tensors_in(value)
        }
        tables = rescaling_tables(net)
        padded = Method(
            reason_for_padding=reason_for_padding or self._reason_for_padding(),
            rescaling_tables=tables,
            token_outputs=frozenset(name for name, found in shapes.items() if len(found) > 1),
            makes_cache=len(shapes) < len(alone[0]),
            shared_length=shared_length(net),
        )
        if parts != list(net.modules()):  # BigBird does. The trial would say nothing of long rows.
            return self._apart(padded, alone, "it replaces its own layers when a row is short")
        reason = ""
        for method in self._methods(padded):
            if not (problem := self._problem(method, alone)):
                return (
                    method
                    if method.packs or not reason
                    else replace(method, reason_for_padding=reason)
                )
            reason = problem
        return self._apart(padded, alone, reason)

    def _each_alone(self) -> list[Any]:
        arguments, rows = self._arguments(self._ids), enumerate(self._mask.bool())
        return [self._net.forward(**rows_of(arguments, [row], real)) for row, real in rows]

    def _reason_for_padding(self) -> str:
        """What a module notes on itself must come from one call, and have the padded shape."""
        before = _notes(self._net)
        self._net.forward(**rows_of(self._arguments(self._ids), [1], slice(None)))
        after = _notes(self._net)
        is_same = len(before) == len(after) and all(
            one is other and size == other_size
            for (one, size), (other, other_size) in zip(before, after, strict=True)
        )
        return "" if is_same else "its calls write to its attributes"

    def _methods(self, padded: Method) -> Iterator[Method]:
        """The ways in which rows of different lengths might share a call, fastest first."""
        net, lengths, width = self._net, self._mask.sum(1), self._mask.shape[1]
        if not padded.reason_for_padding:
            aligned = torch.arange(width, device=net.device) < lengths[:, None]
            arguments = self._arguments(self._ids) | {"attention_mask": aligned.long()}
            packing = Packing(lengths.cpu().numpy(), width, net.device)
            token_wise = find_token_wise(net, arguments, packing)
            if len(stacks := list(_layer_stacks(net, ""))) == 1:
                names = (path for path, _ in net.named_modules())
                embeddings = [path for path in names if path.rpartition(".")[2] == "embeddings"]
                yield replace(
                    padded,
                    layers=stacks[0],
                    embeddings=tuple(embeddings[:1]),
                    token_wise=token_wise,
                )
            if token_wise:
                yield replace(padded, token_wise=token_wise)
        yield padded

    def _apart(self, padded: Method, alone: list[Any], reason: str) -> Method:
        """Rows of one length may still share a call, unless they too change each other."""
        method = replace(padded, reason_to_run_apart=reason, mixes_rows=True)
        self._compare(method, alone)
        self._mask = torch.ones_like(self._mask)
        shared = replace(method, mixes_rows=False)
        return method if self._problem(shared, self._each_alone()) else shared

    def _problem(self, method: Method, alone: list[Any]) -> str:
        try:
            self._compare(method, alone)
            if not all(self._is_independent(method, kept) for kept in _HALVES):
                return "the output for one row differs with another's tokens"
        except Exception as error:  # Each architecture has its own way to refuse packed tokens.
            return reason_for(error)
        return ""

    def _arguments(self, ids: torch.Tensor) -> dict[str, Any]:
        tokens = {"input_ids": ids}
        if self._embedded:
            tokens = {"inputs_embeds": self._net.get_input_embeddings()(ids)}
        return {**tokens, "attention_mask": self._mask, **self._settings}

    def _compare(self, method: Method, alone: list[Any]) -> None:
        together, _ = self._run(method, self._arguments(self._ids))
        for row, expected in enumerate(alone):
            if name := _differing(together, row, self._mask, expected, method, self._net.dtype):
                raise UnsupportedError(f"its output {name} differs from that of each row alone")
        outputs = (tensor for each in together.values() for tensor in tensors_in(each))
        if not (method.reason_to_run_apart or all(each.isfinite().all() for each in outputs)):
            raise UnsupportedError("its outputs are not finite")

    def _run(self, method: Method, arguments: dict[str, Any]) -> tuple[Any, bool]:
        with Watcher(int(self._mask.sum()), self._mask.numel()) as watcher:
            return run_without_padding(self._net, arguments, method), watcher.has_routed

    def _is_independent(self, method: Method, kept: list[int]) -> bool:
        """Whether the rows `kept` are unchanged when the others get other tokens.

        Both calls have the same shapes, and so round alike. Any change at all is then a leak.
        """
        others = torch.ones_like(self._mask, dtype=torch.bool)
        others[kept] = False
        before = self._arguments(self._ids)
        after = self._arguments(trial_ids(self._net, others.shape, 1).where(others, self._ids))
        (first, routes), (second, _) = self._run(method, before), self._run(method, after)
        for name in first:
            for one, other in zip(tensors_in(first[name]), tensors_in(second[name]), strict=True):
                place = self._mask.bool() & ~others if name in method.token_outputs else kept
                # A mixture of experts makes other batches of other tokens, which round differently.
                rounds = routes and is_close(one[place], other[place], one.dtype, 8)
                if not (rounds or torch.equal(one[place], other[place])):
                    return False
        return True


def _layer_stacks(module: nn.Module, prefix: str) -> Iterator[tuple[str, ...]]:
    """The paths of the members of each outermost list of modules."""
    if not isinstance(module, nn.ModuleList):
        for name, child in module.named_children():
            yield from _layer_stacks(child, f"{prefix}{name}.")
    elif len(module) and not any(map(is_compiled, module)):
        yield tuple(prefix + name for name in module._modules)


def _notes(net: nn.Module) -> list[tuple[object, object]]:
    """Each attribute and buffer, with a number that changes when it is written to in place."""

    def size(value: object) -> object:
        if type(value) is torch.Tensor and value.nbytes <= SMALL_BYTES:
            return value.float().nan_to_num().sum().item()
        return len(value) if isinstance(value, list | dict | set | deque) else None

    modules = (each for each in net.modules() if not is_rotary(each))
    values = (value for each in modules for value in (vars(each) | each._buffers).values())
    return [(value, size(value)) for value in values]


def agrees_with_last_row(
    net: Any, arguments: dict[str, Any], output: Any, method: Method, precision: torch.dtype
) -> bool:
    """Whether the shortest row of a served call has the answer that it gets alone.

    That row is packed last, so it is the one that suffers most if the number of tokens matters.
    """
    mask = arguments["attention_mask"] != 0
    lengths = mask.sum(1).tolist()
    row = min((row for row, n in enumerate(lengths) if n), key=lambda row: (lengths[row], -row))
    alone = run_without_padding(net, rows_of(arguments, [row], mask[row]), method)
    return not _differing(output, row, mask, alone, method, precision)


def _differing(
    together: Any, row: int, mask: torch.Tensor, alone: Any, method: Method, precision: torch.dtype
) -> str | None:
    """The name of an output in which a row of a batch differs from the row alone."""
    for name, value in together.items():
        for found, expected in zip(tensors_in(value), tensors_in(alone[name]), strict=True):
            found = found[row][mask[row].bool()] if name in method.token_outputs else found[row]
            if not is_close(found, expected[0], precision):
                return str(name)
    return None
