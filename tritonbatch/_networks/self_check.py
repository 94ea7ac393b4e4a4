"""Finds how a network can leave out its padding, by comparing it with each row alone.

A small batch shows gross faults. Three further tests find those that rounding would hide, or that
only a large batch has: `_is_independent`, the `Watcher`, and `agrees_with_last_row`.
"""

import bisect
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._current import switched_on
from .comparing import is_close
from .copies import trial
from .packed_network import Method, layer_stacks
from .packing import Packing, UnsupportedError
from .padded_call import rows_of, run_without_padding, tensors_in
from .token_wise import find_token_wise
from .watching import Watcher

# The rows are padded on the right, not padded, padded on the left, and of one token. They hold 19
# tokens, a number that no other size in a network is likely to have.
_MASK = ("111110000", "111111111", "000001111", "100000000")
# Once packed, each of the first two rows lies beside one of the other two.
_HALVES = ([1, 2], [0, 3])


def self_check(net: Any, hidden_states: bool, embedded: bool) -> Method | str:
    """The method, or the reason why the network must keep its padding. It never raises.

    `hidden_states` and `embedded` tell whether the calls ask for those, and give `inputs_embeds`.
    """
    try:
        with trial(net), switched_on("plain"):
            return _SelfCheck(net, hidden_states, embedded).find_method()
    except UnsupportedError as error:
        return str(error)
    except Exception as error:
        return f"a trial on a small batch raised {type(error).__name__}: {error}"


def trial_ids(net: Any, shape: tuple[int, ...], seed: int = 0) -> torch.Tensor:
    """Random tokens. Special ones, which some heads look for, are at the ends of a vocabulary."""
    table = net.get_input_embeddings().weight
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(len(table) // 4, len(table) * 3 // 4, shape, generator=random)
    return ids.to(table.device)


class _SelfCheck:
    def __init__(self, net: Any, hidden_states: bool, embedded: bool) -> None:
        self._net = net
        self._embedded = embedded
        self._settings = {"output_hidden_states": hidden_states, "return_dict": True}
        self._mask = torch.tensor([list(map(int, row)) for row in _MASK], device=net.device)
        self._ids = trial_ids(net, self._mask.shape)

    def find_method(self) -> Method:
        net, arguments = self._net, self._arguments(self._ids)
        # These calls come first for a second reason. transformers installs the hooks that record
        # hidden states on first use, and must note that on the network, not on a call's copy of it.
        rows, parts = enumerate(self._mask.bool()), list(net.modules())
        alone = [net.forward(**rows_of(arguments, [row], real)) for row, real in rows]
        if parts != list(net.modules()):  # BigBird does. The trial would say nothing of long rows.
            raise UnsupportedError("it replaces its own layers when a row is short")
        shapes = {
            name: {tensors_in(each[name])[0].shape for each in alone}
            for name, value in alone[0].items()
            if tensors_in(value)
        }
        lengths = self._mask.sum(1)
        aligned = torch.arange(self._mask.shape[1], device=net.device) < lengths[:, None]
        packing = Packing(lengths.cpu().numpy(), self._mask.shape[1], net.device)
        method = Method(
            token_wise=find_token_wise(
                net, arguments | {"attention_mask": aligned.long()}, packing
            ),
            token_outputs=frozenset(name for name, found in shapes.items() if len(found) > 1),
            makes_cache=len(shapes) < len(alone[0]),
        )
        method.packs_layers = len(layer_stacks(net)) == 1 and self._layers_can_be_packed(method)
        self._compare(method, alone)
        if not all(self._is_independent(method, kept) for kept in _HALVES):
            raise UnsupportedError("the output for one row differs with another's tokens")
        method.shared_length = self._shared_length(method)
        return method

    def _layers_can_be_packed(self, method: Method) -> bool:
        try:
            self._run(replace(method, packs_layers=True), self._arguments(self._ids))
        except Exception:  # Each architecture has its own way to refuse packed tokens.
            return False
        return True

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
        if not all(t.isfinite().all() for each in together.values() for t in tensors_in(each)):
            raise UnsupportedError("its outputs are not finite")

    def _run(self, method: Method, arguments: dict[str, Any]) -> tuple[Any, bool]:
        with Watcher(int(self._mask.sum())) as watcher:
            return run_without_padding(self._net, arguments, method), watcher.has_routed

    def _is_independent(self, method: Method, kept: list[int], reach: int = 0) -> bool:
        """Whether the rows `kept` are unchanged when the others get other tokens or, given a
        `reach`, move to the positions just before it.

        Both calls have the same shapes, and so round alike. Any change at all is then a leak.
        """
        others = torch.ones_like(self._mask, dtype=torch.bool)
        others[kept] = False
        before = self._arguments(self._ids)
        if reach:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            moved = (positions + reach - self._mask.shape[1]).where(others, positions)
            before, after = before | {"position_ids": positions}, before | {"position_ids": moved}
        else:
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

    def _shared_length(self, method: Method) -> int:
        """The furthest position that a row can reach without changing its neighbours."""
        net = self._net
        limit = getattr(net.config.get_text_config(), "max_position_embeddings", None)
        if not isinstance(limit, int) or limit < 1:
            return method.shared_length
        # Learned positions do not depend on the length, and a GPU cannot bear one beyond the table.
        is_learned = sum(isinstance(each, nn.Embedding) for each in net.modules()) > 1
        if is_learned or "position_ids" not in inspect.signature(net.forward).parameters:
            return limit

        def disturbs(reach: int) -> bool:
            return not self._is_independent(method, _HALVES[1], reach)

        reaches = range(self._mask.shape[1], limit + 1)
        if not reaches or not disturbs(limit):
            return limit
        return reaches[bisect.bisect_left(reaches, True, key=disturbs)] - 1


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
