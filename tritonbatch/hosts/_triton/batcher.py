"""`tb.Batcher`: batching for a `model.py` that keeps its own class."""

from collections.abc import Callable, Mapping
from typing import Any

from ..._engine.definition import Definition, Hooks
from ..._errors import ConfigError
from ..._spec.declarations import Input, Output, State
from ..._spec.options import Options
from ..._tensors.batch import Batch, Results
from .instance import Instance, instance_config, instance_device


class Batcher:
    """Build it in `initialize`, return its `execute` from yours, and `close` it in `finalize`.

    Args:
        args: What Triton passed to `initialize`.
        predict: A function of one batch that returns a mapping of outputs.
        inputs: `tb.Input` by name.
        outputs: `tb.Output` by name.
        options: `tb.Options`.
        device: Overrides the instance group's device, as `KIND_MODEL` needs.
        check: As `tb.Model.check`.
        preprocess: As `tb.Model.preprocess`.
        postprocess: As `tb.Model.postprocess`.
        fan_out: As `tb.Model.fan_out`.
        fan_in: As `tb.Model.fan_in`.
        state: `tb.State` by name.

    Attributes:
        device: Where the batches arrive.
    """

    def __init__(
        self,
        args: Mapping[str, str],
        predict: Callable[[Batch], Any],
        inputs: Mapping[str, Input] | None = None,
        outputs: Mapping[str, Output] | None = None,
        options: Options | None = None,
        *,
        device: Any = None,
        check: Callable[[Batch], Any] | None = None,
        preprocess: Callable[[Batch], Mapping[str, Any]] | None = None,
        postprocess: Callable[[Any, Batch], Any] | None = None,
        fan_out: Callable[[Batch], Mapping[str, Any]] | None = None,
        fan_in: Callable[[Results], Mapping[str, Any]] | None = None,
        state: Mapping[str, State] | None = None,
    ) -> None:
        if not callable(predict):
            raise ConfigError(f"predict is {predict!r}, expected a function of one batch")
        hooks = Hooks(
            predict=predict,
            check=check,
            preprocess=preprocess,
            postprocess=postprocess,
            fan_out=fan_out,
            fan_in=fan_in,
        )
        device = instance_device(args, options) if device is None else device
        definition = Definition(
            instance_config(args), hooks, inputs, outputs, options, device, state
        )
        self._instance = Instance(definition, args)
        self._instance.finish_loading()
        self.device = self._instance.engine.device.name

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """Answers every request exactly once, and never raises."""
        return self._instance.execute(requests)

    def is_ready(self) -> bool:
        """False once the CUDA context is dead. Triton 26.03 and later ask a model's `is_ready`."""
        return not self._instance.engine.isolator.dead

    def close(self) -> None:
        """Answers the requests that are still held, and stops the background threads."""
        self._instance.close()
