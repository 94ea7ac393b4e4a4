"""Records work on a GPU once, so that it can be started again with a single launch."""

import threading
from collections.abc import Callable

import torch

from .modes import switched_on

# It takes a function that writes the graph's inputs, and returns a copy of the graph's result.
Replay = Callable[[Callable[[], object]], torch.Tensor]


class GraphPool:
    """Graphs that share their working memory, so only one of them runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._handle, self._lock = torch.cuda.graph_pool_handle(), threading.Lock()

    def record(self, work: Callable[[], torch.Tensor]) -> Replay:
        """`work` may not wait for the device. It runs once beforehand, to set itself up."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream), switched_on("capturing"), switched_on("unrecorded"):
            work()
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        current.wait_stream(self._stream)

        def replay(write_inputs: Callable[[], object], inputs: object = work) -> torch.Tensor:
            """It holds on to `work`, since the graph reads the tensors that `work` keeps alive."""
            with self._lock:
                with torch.inference_mode():
                    write_inputs()
                graph.replay()
                return result.clone()

        return replay
