"""Runs a model's `auto_complete_config`, as Triton does before it loads the model."""

import copy
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2

from .._spec.pbtxt import to_dict

# Triton keeps only these fields of what the model returns.
_COMPLETED = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")


class _OpenConfig:
    """Stands in for Triton's `ModelConfig`. A model may add to it, but not contradict it."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        defaults = {"backend": "python", "max_batch_size": 0, "parameters": {}}
        self._config = copy.deepcopy({**defaults, "input": [], "output": [], **config})
        for tensor in self._config["input"]:
            tensor.setdefault("optional", False)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if self._config["max_batch_size"] > max_batch_size:
            raise _conflict("max_batch_size", max_batch_size, self._config["max_batch_size"])
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise _conflict("the scheduler", "dynamic_batching", "sequence_batching")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        is_stated = "model_transaction_policy" in self._config
        policy = self._config.setdefault("model_transaction_policy", {})
        stated = policy.get("decoupled", False)
        if is_stated and (wanted := transaction_policy_dict.get("decoupled", stated)) != stated:
            raise _conflict("decoupled", wanted, stated)
        policy.update(transaction_policy_dict)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, set())

    def _add(self, kind: str, tensor: Mapping[str, Any], optional_keys: set[str]) -> None:
        if tensor.keys() - optional_keys != {"name", "data_type", "dims"}:
            expected = ", ".join(["name", "data_type", "dims", *optional_keys])
            raise ValueError(f"add_{kind} got the keys {list(tensor)}, expected {expected}")
        listed = self._config[kind]
        stated = next((each for each in listed if each.get("name") == tensor["name"]), None)
        if stated is None:
            listed.append(tensor)
            return
        for key, value in tensor.items():
            if stated.setdefault(key, value) != value:
                raise _conflict(f"the {key} of {kind} '{tensor['name']}'", value, stated[key])


def _conflict(what: str, wanted: Any, stated: Any) -> ValueError:
    return ValueError(
        f"auto_complete_config sets {what} to {wanted}, but config.pbtxt says {stated}. "
        "Make them agree"
    )


def auto_completed(config: dict[str, Any], model_class: Any) -> dict[str, Any]:
    if not hasattr(model_class, "auto_complete_config"):
        return config
    returned = model_class.auto_complete_config(_OpenConfig(config))
    if not isinstance(returned, _OpenConfig):
        raise TypeError(f"auto_complete_config returned {returned!r}, expected its argument")
    fields = {key: value for key, value in returned.as_dict().items() if key in _COMPLETED}
    if "dynamic_batching" in config:
        del fields["dynamic_batching"]  # Triton never changes a scheduler that the file states.
    return config | to_dict(json_format.ParseDict(fields, model_config_pb2.ModelConfig()))
