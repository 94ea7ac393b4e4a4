"""Makes hooks from a script of plain functions, under the names that SageMaker uses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .._errors import ConfigError, RequestError
from .._tensors.arrays import to_torch
from .._tensors.batch import Batch
from .hooks import Hooks, with_parameters

DEFAULT_CONTENT_TYPE = "application/json"
_STEPS = ("batch_input_fn", "batch_predict_fn", "batch_output_fn")


def namespace_of(script: ModuleType | Mapping[str, Any]) -> Mapping[str, Any]:
    return vars(script) if isinstance(script, ModuleType) else script


def load_script(
    script: Mapping[str, Any], model_dir: str, device: torch.device, outputs: Sequence[str]
) -> Hooks:
    """Calls `model_fn`. A result that is no mapping goes by the name of the only output."""
    if "model_fn" not in script:
        raise ConfigError("the script has no model_fn. Add: def model_fn(model_dir): ...")
    transform = script.get("batch_transform_fn")
    if transform and (others := [name for name in _STEPS if name in script]):
        raise ConfigError(
            f"the script has batch_transform_fn and {others[0]}, expected one of them"
        )
    model = script["model_fn"](model_dir)
    if isinstance(model, torch.nn.Module):
        model = model.to(device).eval()

    def named(result: Any) -> Any:
        bare = isinstance(result, torch.Tensor | np.ndarray | list)
        return {outputs[0]: result} if bare and len(outputs) == 1 else result

    if transform:
        return Hooks(
            check=script.get("check_fn"),
            preprocess=_keep_rows,
            predict=lambda batch: named(transform(model, _kept_rows(batch))),
        )
    predict = script.get("batch_predict_fn") or functools.partial(
        _predict, script.get("predict_fn")
    )
    preprocess, postprocess = script.get("batch_input_fn"), script.get("batch_output_fn")
    read = None if preprocess else script.get("input_fn")
    write = None if postprocess else script.get("output_fn")

    def finish(result: Any, batch: Batch) -> Any:
        if write:
            return result if isinstance(result, Mapping) else {"output": result}
        return named(postprocess(result, batch) if postprocess else result)

    return Hooks(
        check=script.get("check_fn"),
        read=read and functools.partial(_read, read),
        preprocess=preprocess,
        predict=lambda batch: predict(batch, model),
        postprocess=finish,
        write=write and functools.partial(_write, write, outputs),
    )


def _sole(values: Mapping[str, Any]) -> Any:
    """Per-request functions expect a bare tensor where there is just one."""
    return next(iter(values.values())) if len(values) == 1 else values


def _predict(predict_fn: Callable[[Any, Any], Any] | None, batch: Batch, model: Any) -> Any:
    if predict_fn:
        return predict_fn(_sole(batch), model)
    return model(_sole(batch)) if len(batch) == 1 else model(**batch)


def _read(input_fn: Callable[[Any, str], Any], request: Batch) -> Mapping[str, Any]:
    data = _sole(request)
    if isinstance(data, np.ndarray) and data.dtype == object and data.size == 1:
        data = data.item()
    try:
        made = input_fn(data, request.parameters.get("content_type", DEFAULT_CONTENT_TYPE))
    except ValueError as error:
        # SageMaker scripts know no RequestError, and reject input this way.
        raise RequestError(f"the input could not be read ({type(error).__name__})") from error
    return made if isinstance(made, Mapping) else {"input": made}


def _write(output_fn: Callable[[Any, str], Any], names: Sequence[str], outputs: Batch) -> Any:
    tensors = {name: to_torch(value) for name, value in outputs.items()}
    body = output_fn(_sole(tensors), outputs.parameters.get("accept", DEFAULT_CONTENT_TYPE))
    if isinstance(body, tuple) and len(body) == 2 and isinstance(body[1], str):
        body = body[0]  # SageMaker also allows (body, content type)
    if isinstance(body, Mapping):
        return body
    return {names[0]: [body] if isinstance(body, bytes | str) else body}


def _keep_rows(rows: Batch) -> Mapping[str, Any]:
    """Carries raw rows past planning, which then has only their number to go by."""
    for index, context in enumerate(rows.context):
        context[__name__] = {name: column[index] for name, column in rows.items()}
    return {"rows": np.zeros(len(rows.context), np.uint8)}


def _kept_rows(batch: Batch) -> Batch:
    kept = [context.pop(__name__) for context in batch.context]
    rows = with_parameters(
        {name: [row[name] for row in kept] for name in kept[0]}, batch.parameters
    )
    rows.context = batch.context
    return rows
