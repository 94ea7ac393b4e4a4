"""Takes the padded arguments of a Hugging Face network, and returns its padded outputs."""

from collections.abc import Collection
from typing import Any

import torch

from .packed_network import PackedCall
from .packing import Alignment, Packing, UnsupportedError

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


def run_without_padding(
    net: Any, arguments: dict[str, Any], token_outputs: Collection[str], makes_cache: bool
) -> Any:
    """The network's outputs, as a `ModelOutput`, for a batch that has padding and real tokens.

    Args:
        net: The network.
        arguments: Its arguments by name, which `require_supported` has accepted.
        token_outputs: The names of the outputs that have a value for each token.
        makes_cache: Whether the network makes a key-value cache unless it is told not to.
    """
    mask = arguments["attention_mask"]
    tokens = arguments.get("input_ids")
    device = (arguments.get("inputs_embeds", mask) if tokens is None else tokens).device
    alignment = Alignment((mask != 0).cpu().numpy(), device)
    aligned = {
        name: alignment.align(value) if name in _PER_TOKEN else value
        for name, value in arguments.items()
        if value is not None
    }
    aligned |= {"attention_mask": alignment.mask.to(mask.dtype), "return_dict": True}
    if makes_cache:
        aligned["use_cache"] = False
    pad = getattr(net.config, "pad_token_id", None)
    if tokens is not None and isinstance(pad, int) and 0 <= pad < net.config.vocab_size:
        # A decoder's sequence head finds a row's last token by this id, and not by the mask.
        aligned["input_ids"] = aligned["input_ids"].where(alignment.mask, pad)

    packing = Packing(alignment.lengths, mask.shape[1], device)
    hidden_states = setting(net, arguments, "output_hidden_states") not in (None, False)
    output = PackedCall(packing, hidden_states).run(net, aligned)
    if alignment.moved_rows:
        restored: dict[int, torch.Tensor] = {}  # The last hidden state is in the output twice.

        def restore(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(restore, value))
            if value is not None and id(value) not in restored:
                restored[id(value)] = alignment.restore(value)
            return restored.get(id(value))

        for name, value in list(output.items()):
            if name in token_outputs:
                output[name] = restore(value)
    return output
