"""The host for TorchServe. A handler script ends with `handle = handler(globals())`."""

import json
import time
import traceback
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from .._engine.definition import Definition
from .._engine.records import Reply
from .._errors import Failure, RequestError
from .._schedule.records import Request
from .._spec.config import ModelConfig
from .._tensors.arrays import torch_module
from ._bodies import JSON, NPY, read_body, write_body
from ._plain import PlainInstance
from ._script import CONTENT_TYPE, load_script, namespace_of

__all__ = ["handler"]

_DEFAULT_MAX_ROWS = 1024
_STATUS = {"INVALID_ARG": 400, "UNAVAILABLE": 503}
_OUTPUT = "output"


def _accepted(header: str) -> str:
    """NPY if an Accept header leads with it, else the only type that it names, else JSON."""
    kinds = [part.partition(";")[0].strip().lower() for part in header.split(",")]
    named = [kind for kind in kinds if kind and "*" not in kind]
    return named[0] if len(named) == 1 or named[:1] == [NPY] else JSON


class _Handler:
    def __init__(self, script: Mapping[str, Any], context: Any) -> None:
        properties = context.system_properties
        gpu = properties.get("gpu_id")
        pytorch = torch_module()
        name = f"cuda:{gpu}" if gpu is not None and pytorch.has_gpu() else "cpu"
        device = pytorch.activate(pytorch.check_device(name))
        self._hooks = load_script(script, properties["model_dir"], device, [_OUTPUT])
        settings = (context.model_yaml_config or {}).get("tritonbatch") or {}
        config = ModelConfig(
            name=context.model_name,
            max_batch_size=_DEFAULT_MAX_ROWS,
            parameters={key: str(value) for key, value in settings.items()},
        )
        inputs, outputs, options = (script.get(name) for name in ("inputs", "outputs", "options"))
        definition = Definition(config, self._hooks, inputs, outputs, options, device)
        self._instance = PlainInstance(definition, "TorchServe")
        self._engine = self._instance.engine
        names = list(self._engine.signature.inputs)
        self._input = names[0] if len(names) == 1 and not self._hooks.preprocess else "input"

    def __call__(self, data: list[dict[str, Any]], context: Any) -> list[Any]:
        requests = [
            self._read(row, context.get_all_request_header(i)) for i, row in enumerate(data)
        ]
        bodies = []
        for index, reply in enumerate(self._instance.answer(requests)):
            status, body, content_type = self._write(requests[index], reply)
            context.set_response_status(status, "", index)
            context.set_response_content_type(index, content_type)
            bodies.append(body)
        return bodies

    def _read(self, row: dict[str, Any], headers: Mapping[str, Any]) -> Request:
        key = "data" if row.get("data") is not None else "body"
        sent = {name.lower(): value for name, value in headers.items() if isinstance(value, str)}
        own = headers.get(key)  # a part of a form has a content type of its own
        content_type = (own.get("content-type") if isinstance(own, dict) else "") or sent.get(
            "content-type", ""
        )
        content_type = content_type.partition(";")[0].strip().lower()
        parameters = {
            **{
                name: sent[name.lower()]
                for name in self._engine.signature.options.group_by
                if name.lower() in sent
            },
            CONTENT_TYPE: content_type or JSON,
            "accept": _accepted(sent.get("accept", "")),
        }
        inputs, error = {}, None
        try:
            inputs = self._inputs(row.get(key), content_type)
        except RequestError as refusal:
            error = Failure("INVALID_ARG", str(refusal))
        except Exception as fault:  # Whatever escaped would cost the whole list its answers.
            self._engine.log.error(f"a request could not be read\n{traceback.format_exc()}")
            error = Failure("INVALID_ARG", f"the body could not be read ({type(fault).__name__})")
        return Request(row, inputs, time.monotonic(), parameters, error=error)

    def _inputs(self, body: Any, content_type: str) -> dict[str, Any]:
        if not self._hooks.read:
            return read_body(body, content_type, self._input)
        if content_type == JSON and not isinstance(body, bytes | bytearray):
            body = json.dumps(body)  # TorchServe has parsed it, and input_fn expects the text.
        return {"body": np.array([bytes(body) if isinstance(body, bytearray) else body], object)}

    def _write(self, request: Request, reply: Reply) -> tuple[int, Any, str]:
        accept = request.parameters["accept"]
        if not isinstance(reply, Failure):
            try:
                if not self._hooks.write or CONTENT_TYPE not in reply:
                    return 200, *write_body(reply, accept)
                (body,), kind = reply[_OUTPUT], reply[CONTENT_TYPE]
                encoded = body if isinstance(body, bytes) else body.encode()
                return 200, encoded, kind if kind.isascii() else JSON
            except Exception:
                self._engine.log.error(f"a response could not be built\n{traceback.format_exc()}")
                reply = Failure("INTERNAL", "no response; see the server's log")
        code, message, _ = reply
        return _STATUS.get(code, 500), json.dumps({"code": code, "error": message}), JSON


def handler(functions: ModuleType | Mapping[str, Any]) -> Callable[[Any, Any], Any]:
    """TorchServe's `handle` function for a script of plain functions, as `tb.script` takes."""
    script = namespace_of(functions)
    loaded: list[_Handler] = []

    def handle(data: Any, context: Any) -> Any:
        if not loaded:
            loaded.append(_Handler(script, context))
        return None if data is None else loaded[0](data, context)  # None is the call to load

    return handle
