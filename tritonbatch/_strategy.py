"""Tells what the batch strategy will do for a model, from the model's files and config.

The strategy is a library that Triton runs inside its own queue. Its source is in csrc/strategy/,
and the rules here are the same as there. A `config` is the JSON form that Triton gives a model.
"""

import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._errors import ConfigError

FILE_NAME = "batchstrategy.so"
BUDGET_KEY = "max_list_elements"
_PATH_KEY = "TRITON_BATCH_STRATEGY_PATH"
_SIGNATURE = b"This is the batch strategy of tritonbatch."
_IMPORT = re.compile(
    rb"(?m)^(\xef\xbb\xbf)?[ \t]*(import|from)[ \t]([^#\n]*[ \t,])?tritonbatch(?!\w)"
)


def max_list_elements(parameters: Mapping[str, str]) -> int | None:
    """The budget in a config's parameters, or None if they set none.

    It bounds the sum, over a list's requests and all their inputs, of the product of the input's
    shape. A list's first request is admitted whatever its size. With several instances, Triton
    now and then adds to a list that it has just handed out, which can take it past the budget.
    """
    if (text := parameters.get(BUDGET_KEY)) is None:
        return None
    if not re.fullmatch(r" *[0-9]{1,18} *", text) or int(text) == 0:
        raise ConfigError(
            f"{BUDGET_KEY} is {text[:40]!r}, expected a whole number from 1 up. "
            f'Write: parameters {{ key: "{BUDGET_KEY}" value {{ string_value: "4096" }} }}'
        )
    return int(text)


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def is_ours(path: Path) -> bool:
    """Whether the file is tritonbatch's strategy, of any release."""
    return _SIGNATURE in _contents(path)


def imports_tritonbatch(version_folder: Path) -> bool:
    return any(_IMPORT.search(_contents(file)) for file in version_folder.glob("*.py"))


def running_backend() -> Path | None:
    """The Python backend's folder, when this process is a model's. Otherwise None."""
    file = getattr(sys.modules.get("triton_python_backend_utils"), "__file__", None)
    return Path(file).parent if file else None


def named_path(config: Mapping[str, Any]) -> Path | None:
    """The strategy that the config names. Triton then looks nowhere else."""
    entry = config.get("parameters", {}).get(_PATH_KEY)
    return None if entry is None else Path(entry.get("string_value", ""))


def find(version_folder: Path, config: Mapping[str, Any], backend: Path | None) -> Path | None:
    """The strategy, ours or not, that Triton loads for one version of a model.

    `backend` is the folder of the model's backend, if it is known.
    """
    if "sequence_batching" in config or "ensemble_scheduling" in config:
        return None
    folders = filter(None, (version_folder, version_folder.parent, backend))
    found = (folder / FILE_NAME for folder in folders if (folder / FILE_NAME).exists())
    return named_path(config) or next(found, None)


def is_active(version_folder: Path, config: Mapping[str, Any], backend: Path | None) -> bool:
    """Whether requests to this version of a model pass through our strategy."""
    path = find(version_folder, config, backend)
    if path is None or "dynamic_batching" not in config or not is_ours(path):
        return False
    is_its_own = named_path(config) or path.parent in (version_folder, version_folder.parent)
    # A copy in the backend's folder acts only on models that use tritonbatch.
    return bool(is_its_own) or imports_tritonbatch(version_folder)


def absence_advice(
    version_folder: Path, config: Mapping[str, Any], backend: Path | None
) -> str | None:
    """What a model loses for lack of our strategy, and the fix. None if it loses nothing."""
    if "dynamic_batching" not in config or is_active(version_folder, config, backend):
        return None
    losses = []
    if int(config["dynamic_batching"].get("priority_levels", 0)) > 1:
        losses.append("the model cannot see a request's priority")
    if BUDGET_KEY in config.get("parameters", {}):
        losses.append(f"{BUDGET_KEY} has no effect")
    if not losses:
        return None
    loss = " and ".join(losses)
    command = f"tritonbatch plugin {shlex.quote(str(version_folder.parent))}"
    path = find(version_folder, config, backend)
    if path is None or is_ours(path):
        return f"without the batch strategy, {loss}. Run: {command}"
    obstacle = f"the parameter {_PATH_KEY}" if named_path(config) else "that file"
    return (
        f"the batch strategy {path} is not tritonbatch's, so {loss}. "
        f"To use tritonbatch's instead, remove {obstacle} and run: {command}"
    )


def budget_advice(config: Mapping[str, Any]) -> str | None:
    """Why the config's budget cannot hold even with the strategy, and the fix. None if it can."""
    if BUDGET_KEY not in config.get("parameters", {}):
        return None
    if "sequence_batching" in config or "ensemble_scheduling" in config:
        return f"{BUDGET_KEY} has no effect on sequences or on an ensemble itself. Remove it"
    levels = "priority_levels: 1 default_priority_level: 1"
    if (batching := config.get("dynamic_batching")) is None:
        return f"{BUDGET_KEY} has no effect by itself. Add: dynamic_batching {{ {levels} }}"
    policy = batching.get("default_queue_policy", {})
    limits = ("default_timeout_microseconds", "allow_timeout_override", "max_queue_size")
    if int(batching.get("priority_levels", 0)) or any(int(policy.get(key, 0)) for key in limits):
        return None
    return (
        "with no levels and no queue policy, Triton forms lists ahead of time and adds to them "
        f"later, past {BUDGET_KEY}. Add to dynamic_batching: {levels}"
    )
