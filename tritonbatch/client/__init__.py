"""A client for Triton that knows about priorities, ragged samples and `max_batch_size`."""

from ._asyncio import AsyncClient
from ._blocking import Client
from ._protocols import InferenceError

__all__ = ["AsyncClient", "Client", "InferenceError"]
