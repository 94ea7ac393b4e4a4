"""Compares a network without its padding with the same network on each row alone."""

from dataclasses import dataclass
from typing import Any

import torch

from .packing import UnsupportedError
from .padded_call import run_without_padding

# The rows are padded on the right, not padded, padded on the left, and of one token.
_MASK = ("1111000", "1111111", "0001111", "1000000")


@dataclass(frozen=True)
class Verdict:
    """What the comparison found."""

    problem: str = ""  # Why the network must keep its padding. It is empty if there is no reason.
    token_outputs: frozenset[str] = frozenset()  # The outputs that have a value for each token.
    makes_cache: bool = False


def self_check(net: Any, hidden_states: bool) -> Verdict:
    """Never raises, and leaves the network's mode and torch's random numbers as they were."""
    training = [module for module in net.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.autocast(net.device.type, enabled=False):
            return _compare(net, hidden_states)
    except UnsupportedError as error:
        return Verdict(str(error))
    except Exception as error:
        return Verdict(f"a trial on a small batch raised {type(error).__name__}: {error}")
    finally:
        for module in training:
            module.training = True


def _compare(net: Any, hidden_states: bool) -> Verdict:
    mask = torch.tensor([list(map(int, row)) for row in _MASK], device=net.device)
    vocabulary = net.get_input_embeddings().weight.shape[0]
    random = torch.Generator().manual_seed(0)
    # Special tokens, which some heads look for, are at the ends of a vocabulary.
    ids = torch.randint(vocabulary // 4, vocabulary * 3 // 4, mask.shape, generator=random)
    ids = ids.to(net.device)
    settings = {"output_hidden_states": hidden_states, "return_dict": True}

    # These calls come first for a second reason. transformers installs the hooks that record hidden
    # states on first use, and it must note that on the network itself, not on a call's copy of it.
    alone = [
        net.forward(input_ids=row[real][None], attention_mask=real[real][None].long(), **settings)
        for row, real in zip(ids, mask.bool(), strict=True)
    ]
    names = [name for name, value in alone[0].items() if _tensors(value)]
    token_outputs = frozenset(
        name
        for name in names
        if _tensors(alone[0][name])[0].shape != _tensors(alone[1][name])[0].shape
    )
    makes_cache = len(names) < len(alone[0])
    arguments = {"input_ids": ids, "attention_mask": mask, **settings}
    together = run_without_padding(net, arguments, token_outputs, makes_cache)

    for name in names:
        for index, found in enumerate(_tensors(together[name])):
            expected = torch.cat([_tensors(each[name])[index].flatten() for each in alone])
            real = found[mask.bool()] if name in token_outputs else found
            if not found.isfinite().all() or not _close(real.flatten(), expected, net):
                raise UnsupportedError(f"its output {name} differs from that of each row alone")
    return Verdict("", token_outputs, makes_cache)


def _tensors(value: object) -> list[torch.Tensor]:
    items = value if isinstance(value, tuple) else (value,)
    return [item for item in items if isinstance(item, torch.Tensor)]


def _close(found: torch.Tensor, expected: torch.Tensor, net: Any) -> bool:
    """Allows for the rounding of the network's type, relative to the largest value."""
    tolerance = {torch.bfloat16: 0.06, torch.float16: 0.01}.get(net.dtype, 1e-4)
    if found.is_cuda:  # A GPU may multiply FP32 matrices with the precision of FP16.
        tolerance = max(tolerance, 0.005)
    error = (found.float() - expected.float()).abs().max()
    return bool(error <= tolerance * expected.float().abs().max())
