"""`tb.Model`: the base class for a `model.py`."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..._engine.awaiting import blocking
from ..._engine.definition import Definition, Hooks
from ..._errors import ConfigError
from ..._log import IS_INSIDE_TRITON
from ..._spec.config import ModelConfig
from ..._spec.declarations import Input, Output, State
from ..._spec.options import Options
from ..._tensors.batch import Batch, Results
from ..._tensors.threads import limit_threads
from .._script import load_script, namespace_of
from .heap import exempt_loaded_objects
from .instance import Instance, instance_config, instance_device, instance_options


class _ReadinessHook:
    """The method `is_ready`, which turns false once the CUDA context is dead.

    Triton 26.03 and later look for it once, right after `initialize`. If it is there, every call
    from another model waits for each instance's GIL. So a model without a GPU hides it until then.
    """

    def __get__(self, model: "Model | None", owner: type) -> Callable[..., bool]:
        if model is None:
            return self._is_ready
        is_triton_looking = IS_INSIDE_TRITON and vars(model).get("_has_just_loaded")
        is_overridden = getattr(owner, "is_ready", None) is not self._is_ready
        if is_triton_looking and not is_overridden and not model._tritonbatch.may_use_a_gpu():
            raise AttributeError("is_ready")
        return functools.partial(self._is_ready, model)

    @staticmethod
    def _is_ready(model: "Model") -> bool:
        return not model._tritonbatch.engine.isolator.dead


class Model:
    """Subclass it as `TritonPythonModel`, and write `predict`.

    Attributes:
        inputs: `tb.Input` by name. An input that is not listed gets the defaults.
        outputs: `tb.Output` by name, likewise.
        state: `tb.State` by name, for a model that takes steps or serves sequences.
        options: `tb.Options`.
        device: The instance group's device. Batches arrive on it.
        directory: The folder of this version of the model, which holds `model.py`.
        args: What Triton passed to `initialize`.

    `load` may still set `inputs`, `outputs`, `options` and `device`. It and every hook may be
    an `async def`.
    """

    inputs: Mapping[str, Input] = {}
    outputs: Mapping[str, Output] = {}
    state: Mapping[str, State] = {}
    options: Options = Options()
    device: Any
    directory: Path
    args: Mapping[str, str]

    if not TYPE_CHECKING:  # where it would hide misspelt attributes

        def __getattr__(self, name: str) -> Any:
            if name == "device" and "args" in vars(self):
                # It waits until it is needed, because `load` may still choose NumPy arrays.
                self.device = instance_device(self.args, self.options)
                return self.device
            if name in ("device", "directory", "_tritonbatch"):
                raise AttributeError(
                    f"self.{name} is set by tb.Model.initialize. If you have written "
                    "an initialize, rename it: def load(self)"
                )
            return object.__getattribute__(self, name)

    def load(self) -> None:
        """Called once for each instance. Put the weights on `self.device` here."""

    def check(self, request: Batch) -> None:
        """Optional. Sees one request's arrays and `parameters`, and may raise `tb.RequestError`."""

    def fan_out(self, row: Batch) -> Mapping[str, Any]:
        """Optional. Maps one decoded row of a request to lists of any number of rows."""
        return {name: [value] for name, value in row.items()}

    def preprocess(self, rows: Batch) -> Mapping[str, Any]:
        """Optional. Maps lists of rows from many requests to the rows that are to be padded."""
        return rows

    def predict(self, batch: Batch) -> Any:
        """Returns a mapping from output name to a tensor, an array or a list, rows first."""
        raise NotImplementedError

    def postprocess(self, outputs: Any, batch: Batch) -> Any:
        """Optional. Maps what `predict` returned to the config's outputs, before they are cut."""
        return outputs

    def fan_in(self, results: Results) -> Mapping[str, Any]:
        """Optional. Maps the results of all rows of one request, in order, to its response."""
        return results

    def _hooks(self) -> Hooks:
        def overridden(name: str) -> Any:
            method = getattr(self, name)
            return None if getattr(method, "__func__", None) is getattr(Model, name) else method

        if overridden("predict") is None:
            raise ConfigError("the model has no predict. Add: def predict(self, batch): ...")
        names = ("check", "fan_out", "preprocess", "predict", "postprocess", "fan_in")
        return Hooks(**{name: overridden(name) for name in names})

    def _definition(self, config: ModelConfig) -> Definition:
        declared = (self.inputs, self.outputs, self.options, self.device, self.state)
        return Definition(config, self._hooks(), *declared)

    # Triton calls the methods below.

    def initialize(self, args: Mapping[str, str]) -> None:
        self.args = args
        if IS_INSIDE_TRITON:  # A load sets off many collections, which need not visit the imports.
            exempt_loaded_objects()
        vars(self).pop("device", None)
        if args.get("model_instance_kind") == "GPU" or hasattr(type(self), "device"):
            self.device = instance_device(args, self.options)
        self.directory = Path(args.get("model_repository", ""), args.get("model_version", ""))
        # `load` may time a network or make a session, so it needs the final number of threads.
        limit_threads(instance_options(args, self.options))
        blocking(self.load)()
        self._tritonbatch = Instance(self._definition(instance_config(args)), args)
        self._tritonbatch.finish_loading()
        self._has_just_loaded = True

    def execute(self, requests: list[Any]) -> list[Any] | None:
        self._has_just_loaded = False
        return self._tritonbatch.execute(requests)

    is_ready = _ReadinessHook()

    def finalize(self) -> None:
        self._tritonbatch.close()


def script(functions: ModuleType | Mapping[str, Any]) -> type[Model]:
    """A model made of plain functions: `TritonPythonModel = tb.script(globals())`.

    It takes `model_fn`, the `batch_*_fn` functions or their per-request forms, `check_fn`, and
    `inputs`, `outputs` and `options`.
    """
    found = namespace_of(functions)

    class Script(Model):
        def load(self) -> None:
            names = list(instance_config(self.args).outputs)
            self.options = found.get("options", self.options)
            self._loaded = load_script(found, str(self.directory), self.device, names)
            for name in ("inputs", "outputs", "state", "options"):
                setattr(self, name, found.get(name, getattr(self, name)))

        def _hooks(self) -> Hooks:
            return self._loaded

    return Script
