"""The one check that the host kernel cannot make: the bounds of tensors on a GPU."""

from typing import Any

import torch

from .layout import Layout, Request


def outside_bounds(layout: Layout, requests: list[Request], verdicts: list[Any]) -> list[Any]:
    """The kernel's verdicts on the requests, with a complaint for each that breaks its bounds.

    All the extremes of an input come to the host in one copy, whatever the number of requests.
    """
    for field in layout.fields:
        if field.bounds is None:
            continue
        extremes = {
            index: torch.stack(_widened(value).aminmax())
            for index, request in enumerate(requests)
            if isinstance(value := request.get(field.name), torch.Tensor)
            and value.is_cuda
            and value.numel()
            and not isinstance(verdicts[index], str)
        }
        if not extremes:
            continue
        low, high = field.bounds
        for index, pair in zip(
            extremes, torch.stack(list(extremes.values())).tolist(), strict=True
        ):
            for value in pair:
                if not low <= value <= high:
                    verdicts[index] = (
                        f"input '{field.name}' holds {value}, expected values from {low} to {high}"
                    )
    return verdicts


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """torch has no reductions for the wider unsigned types."""
    return tensor.double() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor
