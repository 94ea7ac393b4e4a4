"""What an instance must know of its server: who else runs in it, and whether it may be removed."""

import contextlib
import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._engine.engine import Engine
from ..._log import IS_INSIDE_TRITON
from ..._schedule.board import Board, Owner, board_path
from ..._schedule.neighbours import Neighbours
from ..._tensors.threads import thread_limit


def join_server(engine: Engine, args: Mapping[str, str]) -> Neighbours | None:
    """Triton starts each instance as a child process. Outside Triton, there are no neighbours."""
    if not IS_INSIDE_TRITON:
        return None
    options, gpu = engine.signature.options, ""
    if engine.device.is_asynchronous or args.get("model_instance_kind") == "GPU":
        gpu = str(engine.device.name)
    cores = sum(1 << core for core in os.sched_getaffinity(0))
    model = f"{engine.signature.config.name}, version {args.get('model_version')}"
    owner = Owner(os.getpid(), thread_limit(options), gpu, model, cores % (1 << 1024))
    try:
        return Neighbours(Board.join(board_path(os.getppid()), owner), options.max_wait_ms / 1000)
    except OSError as error:
        engine.log.warning(f"priority holds within this instance only, because: {error}")
        return None


def instances_on_cpu(config: Mapping[str, Any]) -> int:
    groups = config.get("instance_group", ())
    return sum(int(each.get("count", 1)) for each in groups if each.get("kind") == "KIND_CPU")


def guard_against_removal(version_folder: Path) -> bool:
    """Returns whether an instance with siblings may safely hold requests after `execute`.

    When only the instance count is lowered, Triton stops taking an instance's responses before it
    tells that instance. It waits for them only when it reloads the whole model, which it does if a
    file of the model is newer than its last load. So this touches the version's folder.
    """
    server = Path(f"/proc/{os.getppid()}")
    words = [part for word in _command_line(server) for part in word.split("=", 1)]
    if not any(Path(word).name == "tritonserver" for word in words):
        return False  # A program that embeds Triton may do anything.
    flags = list(itertools.pairwise(words))
    mode = dict(flags).get("--model-control-mode", "none").lower()
    if mode != "explicit":
        return mode == "none"  # A server that polls would reload the model again and again.
    # A model from cloud storage, or one that came with the request to load it, is only a copy.
    repositories = [v for name, v in flags if name in ("--model-repository", "--model-store")]
    with contextlib.suppress(OSError):
        if any(version_folder.parents[1].samefile(server / "cwd" / each) for each in repositories):
            os.utime(version_folder)
            return True
    return False


def _command_line(process: Path) -> list[str]:
    return (
        (process / "cmdline")
        .read_bytes()
        .decode(sys.getfilesystemencoding(), "replace")
        .split("\0")
    )
