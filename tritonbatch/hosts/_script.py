"""Makes hooks from a script of plain functions, under the names that SageMaker uses."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from .._engine.awaiting import blocking
from .._engine.definition import Hooks, refuse_generator
from .._errors import ConfigError, RequestError
from .._tensors.arrays import is_array, torch_module
from .._tensors.batch import Batch, hook_argument

DEFAULT_CONTENT_TYPE = "application/json"
CONTENT_TYPE = "content_type"  # a request parameter, and a key of what `output_fn` wrote
_TEXT_TYPES = (DEFAULT_CONTENT_TYPE, "text/csv")  # SageMaker gives `input_fn` these as str.
_BARE_INPUT = "input"  # the name of what `input_fn` returns, if that is no dict
_ARGUMENTS = {
    "pre_model_fn": "model_dir",
    "model_fn": "model_dir",
    "model_warmup_fn": "model_dir, model",
    "check_fn": "request",
    "batch_input_fn": "rows",
    "batch_predict_fn": "batch, model",
    "batch_output_fn": "outputs, batch",
    "batch_transform_fn": "model, rows",
    "input_fn": "body, content_type",
    "predict_fn": "data, model",
    "output_fn": "prediction, accept",
}


def namespace_of(script: ModuleType | Mapping[str, Any]) -> Mapping[str, Any]:
    return vars(script) if isinstance(script, ModuleType) else script


def _check_script(script: Mapping[str, Any]) -> None:
    if "model_fn" not in script:
        raise ConfigError("the script has no model_fn. Add: def model_fn(model_dir): ...")
    for name in _ARGUMENTS.keys() & script.keys():
        try:
            with contextlib.suppress(ValueError):  # a built-in function may have no signature
                inspect.signature(script[name]).bind(*_ARGUMENTS[name].split(","))
        except TypeError:
            raise ConfigError(
                f"{name} has other arguments. Write: def {name}({_ARGUMENTS[name]})"
            ) from None
    steps = [
        name for name in ("batch_input_fn", "batch_predict_fn", "batch_output_fn") if name in script
    ]
    if "batch_transform_fn" in script and steps:
        raise ConfigError(f"the script has batch_transform_fn and {steps[0]}, expected one of them")
    if "transform_fn" in script and not steps and "batch_transform_fn" not in script:
        raise ConfigError(
            "transform_fn cannot be batched. Write: def batch_transform_fn(model, rows)"
        )


def load_script(
    script: Mapping[str, Any], model_dir: str, device: Any, outputs: Sequence[str]
) -> Hooks:
    """Calls `model_fn`. A result that is no mapping goes by the name of the only output."""
    _check_script(script)
    script = {name: blocking(script[name]) for name in _ARGUMENTS.keys() & script.keys()}
    for name in script.keys() & {"predict_fn", "batch_predict_fn", "batch_transform_fn"}:
        refuse_generator(script[name])
    if "pre_model_fn" in script:
        script["pre_model_fn"](model_dir)
    model = script["model_fn"](model_dir)
    if "torch" in sys.modules:
        model = torch_module().for_inference(model, device)
    if "model_warmup_fn" in script:
        script["model_warmup_fn"](model_dir, model)
    transform = script.get("batch_transform_fn")
    preprocess, postprocess = script.get("batch_input_fn"), script.get("batch_output_fn")
    reader = _Reader(script["input_fn"]) if "input_fn" in script and not preprocess else None
    writer = (
        _Writer(script["output_fn"], outputs) if "output_fn" in script and not postprocess else None
    )

    def predict(batch: Batch) -> Any:
        if transform:
            return transform(model, _kept_rows(batch))
        if "batch_predict_fn" in script:
            return script["batch_predict_fn"](batch, model)
        data = _sole(batch) if reader is None or _BARE_INPUT in batch else batch
        if "predict_fn" in script:
            return script["predict_fn"](data, model)
        return model(**batch) if data is batch else model(data)

    def finish(result: Any, batch: Batch) -> Any:
        if writer:
            return writer.name(result)
        result = postprocess(result, batch) if postprocess else result
        bare = is_array(result) or isinstance(result, list)
        return {outputs[0]: result} if bare and len(outputs) == 1 else result

    return Hooks(
        check=script.get("check_fn"),
        read=reader,
        preprocess=_keep_rows if transform else preprocess,
        predict=predict,
        postprocess=finish,
        write=writer,
    )


def _sole(values: Mapping[str, Any]) -> Any:
    return next(iter(values.values())) if len(values) == 1 else values


class _Reader:
    """A per-request `input_fn`."""

    def __init__(self, input_fn: Callable[[Any, str], Any]) -> None:
        self._input_fn = input_fn

    def __call__(self, request: Batch) -> Mapping[str, Any]:
        data = _sole(request)
        if isinstance(data, np.ndarray) and data.dtype == object:
            if data.ndim == 2 and data.shape[1] == 1 < len(data):
                raise RequestError(
                    f"input '{next(iter(request))}' has {len(data)} rows, expected one body"
                )
            data = data.item() if data.size == 1 else data
        try:
            made = self._call(data, request.parameters.get(CONTENT_TYPE))
        except ValueError as error:
            # SageMaker scripts know no RequestError, and reject input this way.
            raise RequestError(f"the input could not be read ({type(error).__name__})") from error
        columns = made if isinstance(made, Mapping) else {_BARE_INPUT: made}
        for name, rows in columns.items():
            if not isinstance(rows, str | bytes | list | tuple) and not getattr(rows, "ndim", 0):
                raise RequestError(f"input '{name!s:.80}' is {type(rows).__name__}, expected rows")
        return {k: [v] if isinstance(v, str | bytes) else v for k, v in columns.items()}

    def _call(self, body: Any, sent_type: Any) -> Any:
        """Scripts expect text as str, as SageMaker's toolkit gives it, or as bytes. One that fails
        on the first form gets the other."""
        content_type = DEFAULT_CONTENT_TYPE if sent_type is None else sent_type
        forms = [body]
        if isinstance(body, bytes) and str(content_type).partition(";")[0].strip() in _TEXT_TYPES:
            with contextlib.suppress(UnicodeDecodeError):
                forms.insert(0, body.decode("utf-8-sig"))
        try:
            return self._input_fn(forms[0], content_type)
        except Exception as first:
            if len(forms) == 1:
                raise
            try:
                return self._input_fn(forms[1], content_type)
            except (TypeError, AttributeError):
                raise first from None


class _Writer:
    """A per-request `output_fn`, which gets its rows in the form that the prediction had."""

    def __init__(self, output_fn: Callable[[Any, str], Any], outputs: Sequence[str]) -> None:
        self._output_fn = output_fn
        self._outputs = outputs
        self._form: type = dict
        self._types: dict[str, type] = {}

    def name(self, result: Any) -> Mapping[str, Any]:
        named: Mapping[str, Any] = result
        if isinstance(result, tuple):
            named = {f"output_{index}": part for index, part in enumerate(result)}
        elif not isinstance(result, Mapping):
            named = {"output": result}
        self._form = type(result)
        self._types = {name: type(value) for name, value in named.items()}
        return named

    def _restored(self, name: str, rows: Any) -> Any:
        kind = self._types.get(name)
        if kind is list or kind is np.ndarray:
            return rows.tolist() if kind is list else rows
        return torch_module().to_tensor(rows) if "torch" in sys.modules else rows

    def __call__(self, outputs: Batch) -> Mapping[str, Any]:
        prediction: Any = {name: self._restored(name, rows) for name, rows in outputs.items()}
        if not issubclass(self._form, Mapping):
            prediction = (
                tuple(prediction.values()) if issubclass(self._form, tuple) else _sole(prediction)
            )
        accept = outputs.parameters.get("accept", DEFAULT_CONTENT_TYPE)
        body = self._output_fn(prediction, accept)
        if isinstance(body, tuple) and len(body) == 2 and isinstance(body[1], str):
            body, accept = body
        if isinstance(body, bytes | str):
            return {self._outputs[0]: [body], CONTENT_TYPE: accept}
        return body if isinstance(body, Mapping) else {self._outputs[0]: body}


def _keep_rows(rows: Batch) -> Mapping[str, Any]:
    """Carries raw rows past planning, which then has only their number to go by."""
    for index, context in enumerate(rows.context):
        context[__name__] = {name: column[index] for name, column in rows.items()}
    return {"rows": np.zeros(len(rows.context), np.uint8)}


def _kept_rows(batch: Batch) -> Batch:
    kept = [context.pop(__name__) for context in batch.context]
    columns = {name: [row[name] for row in kept] for name in kept[0]}
    return hook_argument(columns, batch.parameters, batch.context)
