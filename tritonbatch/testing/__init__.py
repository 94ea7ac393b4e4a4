"""Runs a `model.py` with no server, under pytest or a debugger."""

from ._compare import assert_batched_equals_alone
from ._local import LocalModel, Request

__all__ = ["LocalModel", "Request", "assert_batched_equals_alone"]
