"""Private copies of a Hugging Face network, whose attention calls come to this library."""

import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from .copies import is_opaque, shallow_copy
from .errors import UnsupportedError

_NAME = "tritonbatch"


class AttentionCall(NamedTuple):
    """The query, key and value are `[rows, heads, tokens, size]`.

    Attributes:
        mask: The network's rule for its mask, if the network made the mask within the copy.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: Any
    scale: float
    softcap: float
    bias: torch.Tensor | None
    is_causal: bool


class _Active(threading.local):
    attend: Any = None  # The network's own code stands between its caller and its attention.


_active = _Active()


@contextmanager
def attending(attend: Callable[[AttentionCall], torch.Tensor]) -> Iterator[None]:
    """`attend` returns `[rows, tokens, heads, size]`."""
    before, _active.attend = _active.attend, attend
    try:
        yield
    finally:
        _active.attend = before


def copy_with(net: Any, replaced: Mapping[nn.Module, nn.Module], redirects: bool) -> Any:
    """A copy with some modules replaced. If it `redirects`, it must run within `attending`."""
    configs: dict[int, Any] = {}

    def copy_of(module: Any) -> Any:
        if module in replaced or module is None or (module is not net and is_opaque(module)):
            return replaced.get(module, module)
        made = shallow_copy(module)
        vars(made)["_modules"] = {name: copy_of(each) for name, each in module._modules.items()}
        if redirects and hasattr(config := vars(made).get("config"), "_attn_implementation"):
            if id(config) not in configs:
                configs[id(config)] = _redirected(config)
            made.config = configs[id(config)]
            # It reads the ids, only to warn of padding, which these copies never get.
            made.warn_if_padding_and_no_attention_mask = lambda *_: None
        return made

    made = copy_of(net)
    vars(made).pop("forward", None)
    return made


def _redirected(config: Any) -> Any:
    """A network may read its masks' settings from a config within its own, as Gemma 3 does."""
    _register()
    made = copy.copy(config)
    made._attn_implementation_internal = _NAME
    for name in made.sub_configs:
        if hasattr(inner := getattr(made, name, None), "_attn_implementation"):
            setattr(made, name, _redirected(inner))
    return made


@functools.cache
def _register() -> None:
    """Only these copies ask for this name, so no other network sees a change."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, lambda *_, mask_function, **__: mask_function)


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **more: Any
) -> tuple[torch.Tensor, None]:
    if more.get("s_aux") is not None or more.get("dropout"):
        raise UnsupportedError("its attention has sinks or dropout")
    scale, is_causal = more.get("scaling"), more.get("is_causal")
    call = AttentionCall(
        query,
        key,
        value,
        attention_mask,
        query.shape[-1] ** -0.5 if scale is None else float(scale),
        more.get("softcap") or 0.0,
        more.get("position_bias"),
        getattr(module, "is_causal", True) if is_causal is None else is_causal,
    )
    return _active.attend(call), None
