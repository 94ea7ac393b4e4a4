"""Takes the padded arguments of a Hugging Face network, and returns its padded outputs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import UnsupportedError
from ..twins import overlay
from .packed_network import Method, PackedCall
from .packing import Alignment, Packing, similar_lengths, zeros
from .rotary import private_tables

# The arguments that have a value for each token, and the number of axes of each.
_PER_TOKEN = {"input_ids": 2, "inputs_embeds": 3, "token_type_ids": 2, "position_ids": 2}
_UNDERSTOOD = {*_PER_TOKEN, "attention_mask", "output_hidden_states", "return_dict"}


def setting(net: Any, arguments: dict[str, Any], name: str) -> Any:
    """The caller's value for a setting, or else the config's."""
    value = arguments.get(name)
    return getattr(net.config, name, None) if value is None else value


def require_supported(arguments: dict[str, Any]) -> None:
    """Raises `UnsupportedError` unless every argument is understood, or is switched off."""
    mask = arguments["attention_mask"]
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise UnsupportedError("attention_mask is not a tensor of [rows, tokens]")
    rows, width = mask.shape
    for name, value in arguments.items():
        if value is None:
            continue
        if name in _PER_TOKEN:
            shapes = [(rows, width), (1, width)] if name.endswith("_ids") else [(rows, width)]
            if getattr(value, "ndim", 0) != _PER_TOKEN[name] or value.shape[:2] not in shapes:
                raise UnsupportedError(f"{name} does not have the shape of attention_mask")
        elif name not in _UNDERSTOOD and not (isinstance(value, int) and value == 0):
            raise UnsupportedError(f"the argument {name} is not supported")


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors of one output, which may be a tuple with a tensor for each layer."""
    items = value if isinstance(value, tuple) else (value,)
    return [item for item in items if isinstance(item, torch.Tensor)]


def without_mask(arguments: dict[str, Any]) -> dict[str, Any]:
    """For rows with no padding, the network need not spend time on the mask either. But given
    positions and no mask, transformers would look for several texts in each row."""
    has_positions = arguments.get("position_ids") is not None
    return arguments if has_positions else arguments | {"attention_mask": None}


def run_without_padding(
    net: Any,
    arguments: dict[str, Any],
    method: Method,
    hosted_mask: Any = None,
    hooked: Sequence[str] = (),
) -> Any:
    """The network's outputs, as a `ModelOutput`, for a batch that has real tokens.

    The arguments are given by name, and `require_supported` has accepted them. `hosted_mask`
    is their mask as a NumPy array, if the caller has it. `hooked` holds
    the paths of modules with hooks, which run as twins so that `current` hears what those return.
    """
    net = overlay(net, dict.fromkeys(hooked)) if hooked else net
    mask = arguments["attention_mask"]
    tokens = arguments.get("input_ids")
    device = (arguments.get("inputs_embeds", mask) if tokens is None else tokens).device
    hosted_mask = (mask != 0).cpu().numpy() if hosted_mask is None else hosted_mask
    alignment = Alignment(hosted_mask, mask.to(device))
    aligned = {
        name: alignment.align(value) if name in _PER_TOKEN else value
        for name, value in arguments.items()
        if value is not None
    }
    aligned |= {"attention_mask": alignment.mask, "return_dict": True}
    if method.makes_cache:
        aligned["use_cache"] = False
    if hasattr(net.config, "use_mems_eval"):  # This is XLNet's cache.
        aligned["use_mems"] = False
    pad: Any = getattr(net.config, "pad_token_id", None)
    is_token = isinstance(pad, int) and 0 <= pad < getattr(net.config, "vocab_size", 0)
    if tokens is not None and is_token and (method.packs or method.makes_cache):
        # A decoder's sequence head finds a row's last token by this id, and not by the mask.
        aligned["input_ids"] = aligned["input_ids"].where(alignment.mask.bool(), pad)
    lengths = reaches = alignment.lengths
    if "position_ids" in aligned:
        aligned["position_ids"] = aligned["position_ids"].where(alignment.mask.bool(), 0)
        reaches = aligned["position_ids"].amax(1).cpu().numpy() + 1

    groups = list(_groups(lengths, reaches, method, device.type == "cpu"))
    is_whole = len(groups) == 1 and not method.reason_to_run_apart
    if is_whole and mask.shape[1] <= method.shared_length:
        output = _run_group(net, aligned, lengths, method)
    else:
        output = _run_groups(net, aligned, lengths, groups, method)
    if alignment.moved_rows:
        # The last hidden state is in the output twice.
        per_token = (each for name in method.token_outputs for each in tensors_in(output.get(name)))
        restored = {key: alignment.restore(each) for key, each in _by_id(per_token).items()}
        _replace_tensors(output, restored)
    return output


def _groups(
    lengths: NDArray[Any], reaches: NDArray[Any], method: Method, on_host: bool
) -> Iterator[list[int]]:
    """The rows of each call of the network. Most often one call takes them all."""
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    if method.mixes_rows:
        yield from ([row] for row in order.tolist())
        return
    is_long = (reaches[order] > method.shared_length) | bool(method.reason_to_run_apart)
    long, shared = order[is_long].tolist(), order[~is_long].tolist()
    alike = itertools.groupby(long, lambda row: (reaches[row], lengths[row]))
    yield from (list(rows) for _, rows in alike)
    # Where attention keeps its padding, a CPU gains by running long and short rows apart.
    apart = on_host and shared and method.packs and not method.packs_layers
    for span in similar_lengths(lengths[shared].tolist()) if apart else [slice(None)]:
        group: list[int] = []
        tokens = 0
        for row, length in zip(shared[span], lengths[shared[span]].tolist(), strict=True):
            if group and tokens + length > method.most_tokens:
                yield group
                group, tokens = [], 0
            group.append(row)
            tokens += length
        if group:
            yield group


def _run_group(net: Any, arguments: dict[str, Any], lengths: NDArray[Any], method: Method) -> Any:
    mask = arguments["attention_mask"]
    is_full = lengths.min() == mask.shape[1]
    if is_full or not method.packs:
        twin = overlay(net, private_tables(net, method.rescaling_tables))
        return twin.forward(**without_mask(arguments) if is_full else arguments)
    hidden_states = setting(net, arguments, "output_hidden_states") not in (None, False)
    packing = Packing(lengths, mask.shape[1], mask.device)
    return PackedCall(method, packing, hidden_states).run(net, arguments)


def _run_groups(
    net: Any,
    arguments: dict[str, Any],
    lengths: NDArray[Any],
    groups: list[list[int]],
    method: Method,
) -> Any:
    """Runs each group at its own width, and gathers the outputs in the batch's shape."""
    count, width = arguments["attention_mask"].shape
    joined: Any = None
    for rows in groups:
        longest = int(lengths[rows].max())
        output = _run_group(net, rows_of(arguments, rows, slice(longest)), lengths[rows], method)
        found = {name: tensors_in(value) for name, value in output.items()}
        if joined is None:
            joined = output
            wholes: dict[int, torch.Tensor] = {}
            for name, tensors in found.items():
                axes = (count, width) if name in method.token_outputs else (count,)
                wholes |= {id(each): zeros(each, axes) for each in tensors}
            _replace_tensors(joined, wholes)
        for name, tensors in found.items():
            place = (rows, slice(longest)) if name in method.token_outputs else (rows,)
            for whole, part in zip(tensors_in(joined[name]), tensors, strict=True):
                whole[place] = part
    return joined


def rows_of(arguments: dict[str, Any], rows: list[int], columns: Any) -> dict[str, Any]:
    """The arguments for some rows, at some of their positions."""
    count = len(arguments["attention_mask"])
    return {
        name: value.expand(count, *value.shape[1:])[rows][:, columns]
        if isinstance(value, torch.Tensor)
        else value
        for name, value in arguments.items()
    }


def _by_id(tensors: Iterator[torch.Tensor]) -> dict[int, torch.Tensor]:
    return {id(each): each for each in tensors}


def _replace_tensors(output: Any, replacements: dict[int, torch.Tensor]) -> None:
    """`replacements` goes by the ids of tensors that the output holds."""
    for name, value in list(output.items()):
        if isinstance(value, tuple):
            output[name] = tuple(replacements.get(id(each), each) for each in value)
        else:
            output[name] = replacements.get(id(value), value)
