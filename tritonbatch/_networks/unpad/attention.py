"""Attention within each of the rows that are laid end to end.

A layer is handed a `PackedMask` in place of its mask. When the layer passes that on to torch's
`scaled_dot_product_attention`, torch hands the call to the mask, which knows where the rows end.
Nothing global is registered or patched, so other networks and other threads see no change.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from ..._log import log
from ..derived import may_replace
from ..errors import UnsupportedError
from ..native.programs import Attention, Layout, Reach, Span, attend
from .packing import Packing
from .varlen import autocast_type, find_kernel, launches_are_costly

# An additive mask hides a key with a value that is at least this far below zero.
_HIDDEN = -1e4
# What a layer may ask of a mask without reading its values. `__get__` reads any attribute.
_DESCRIPTIONS = ("__get__", "dim", "size")


class RowAttention:
    """What one of the network's own masks allows, applied to each packed row by itself.

    Attributes:
        reach: The mask as a band around the diagonal, or None if it has another form.
    """

    def __init__(
        self, mask: torch.Tensor | Reach, packing: Packing, host_kernel: bool = False
    ) -> None:
        """Takes the mask, or its reach if that is known already."""
        self.packing, self.calls, self._host_kernel = packing, 0, host_kernel
        self._pattern = None if isinstance(mask, Reach) else _shared_pattern(mask, packing)
        self.reach: Reach | None = mask if isinstance(mask, Reach) else _as_band(self._allowed)

    @functools.cached_property
    def _allowed(self) -> torch.Tensor:
        """Which keys each query of the longest row may see."""
        if self._pattern is not None:
            return self._pattern
        assert self.reach
        size, device = self.packing.longest, self.packing.device
        before, after = (size if each < 0 else each for each in self.reach[:2])
        return torch.ones(size, size, dtype=torch.bool, device=device).triu_(-before).tril_(after)

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: object = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """Takes and returns `[1, heads, tokens, size]`, with the arguments of torch's function."""
        packing, reach = self.packing, self.reach
        if dropout_p or is_causal or key.shape[2] != packing.tokens:
            raise UnsupportedError("its attention is not plain self-attention under a mask")
        self.calls += 1
        if autocast := autocast_type(query.device):  # torch's own function would cast them too.
            query, key, value = query.to(autocast), key.to(autocast), value.to(autocast)
        if key.shape[1] != query.shape[1]:
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        if packing.tokens == 1:  # transformers may fold a lone query's heads into its token axis.
            return scaled_dot_product_attention(query, key, value, scale=scale)
        parts = [each[0].transpose(0, 1) for each in (query, key, value)]
        is_on_host = self._host_kernel and query.is_cpu and query.dtype == torch.float32
        if reach and is_on_host and may_replace(query) and query.shape == value.shape:
            attention = Attention(query.shape[3] ** -0.5 if scale is None else scale, reach)
            spans = [Span(each, 0, each) for each in packing.lengths.tolist()]
            mixed = attend(attention, Layout(spans), *parts)
        elif reach and (kernel := find_kernel(query, key, value, reach)):
            mixed = kernel(*parts, packing.offsets, packing.longest, reach, scale)
        elif launches_are_costly(query.device):
            mixed = self._padded(parts, scale)
        else:
            mixed = self._by_groups(parts, scale)
        return mixed.transpose(0, 1)[None]

    def _padded(self, parts: list[torch.Tensor], scale: float | None) -> torch.Tensor:
        """One launch on padded rows, where a launch for each distinct length would cost more."""
        packing, longest = self.packing, self.packing.longest
        _report_padded_attention(parts[0].dtype, parts[0].device)
        query, key, value = (
            packing.unpack(each[None])[:, :longest].transpose(1, 2) for each in parts
        )
        # A padded query may see itself, so that it does not divide by zero.
        own = torch.eye(longest, dtype=torch.bool, device=packing.device)
        mask = self._allowed & packing.real[:, None, None] | own
        mixed = scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return mixed.transpose(1, 2)[packing.places // packing.width, packing.columns]

    def _by_groups(self, parts: list[torch.Tensor], scale: float | None) -> torch.Tensor:
        """Rows of one length share a call, for which they need neither a copy nor padding."""
        groups = self.packing.groups
        sizes = [rows * length for rows, length in groups]
        results = []
        for (rows, length), *pieces in zip(groups, *(p.split(sizes) for p in parts), strict=True):
            query, key, value = (p.view(rows, length, *p.shape[1:]).transpose(1, 2) for p in pieces)
            mask, causal = self._mask_for(length)
            mixed = scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=scale)
            results.append(mixed.transpose(1, 2).flatten(0, 1))
        return torch.cat(results)

    def _mask_for(self, length: int) -> tuple[torch.Tensor | None, bool]:
        """The mask and `is_causal` for a row. Torch is fastest where there is no mask."""
        reach = self.reach
        if reach and not 0 <= reach.before < length - 1:
            if not 0 <= reach.after < length - 1:
                return None, False
            if reach.after == 0:
                return None, True
        return self._allowed[:length, :length], False


@functools.cache
def _report_padded_attention(dtype: torch.dtype, device: torch.device) -> None:
    log.warning(
        f"attention keeps its padding, because torch has no variable-length kernel for this mask "
        f"in {dtype} on {device}. It has more of them in bf16 and fp16"
    )


def _shared_pattern(mask: torch.Tensor, packing: Packing) -> torch.Tensor:
    """The longest row's mask. Shorter rows must follow the same rule."""
    longest = packing.longest
    mask = mask[:, 0, :, :longest].expand(packing.rows, packing.width, longest)[:, :longest]
    if mask.dtype != torch.bool:
        if ((mask != 0) & (mask > _HIDDEN)).any():
            raise UnsupportedError("its attention mask holds a bias")
        mask = mask == 0
    pattern = mask[int(packing.order[0])]
    if packing.device.type == "cpu":
        rows = zip(packing.order.tolist(), packing.lengths.tolist(), strict=True)
        shared = all(torch.equal(mask[row, :n, :n], pattern[:n, :n]) for row, n in rows)
    else:  # One comparison of everything waits for the device once, and not once for each row.
        shared = not ((mask != pattern) & packing.real[:, None] & packing.real[..., None]).any()
    if not shared:
        raise UnsupportedError("its rows have attention masks of different forms")
    return pattern


def _as_band(allowed: torch.Tensor) -> Reach | None:
    before, after = (allowed[[-1, 0]].sum(1) - 1).tolist()
    band = torch.ones_like(allowed).triu_(-before).tril_(after)
    if min(before, after) < 0 or not torch.equal(allowed, band):
        return None
    return Reach(*(-1 if each == len(allowed) - 1 else each for each in (before, after)))


class PackedMask(torch.Tensor):
    """Has the shape of a mask over all the packed tokens, but holds no values."""

    attention: RowAttention

    @classmethod
    def of(cls, attention: RowAttention) -> "PackedMask":
        tokens, device = attention.packing.tokens, attention.packing.device
        empty = torch.empty((), dtype=torch.bool, device=device)
        mask = empty.expand(1, 1, tokens, tokens).as_subclass(cls)
        mask.attention = attention
        return mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs["attn_mask"]
            return mask.attention(*args, **kwargs)
        if getattr(func, "__name__", "") in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
                if not isinstance(result, torch.Tensor):
                    return result
        raise UnsupportedError(
            "its attention is not torch's scaled_dot_product_attention. If the architecture "
            'offers it, load the network with attn_implementation="sdpa"'
        )
