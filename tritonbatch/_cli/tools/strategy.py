"""Puts the batch strategy where Triton finds it: in a model's folder, or in a server's backend."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._errors import ToolError
from ..._strategy import FILE_NAME, is_ours, named_path

# Where Triton looks for backends unless it is given --backend-directory.
DEFAULT_BACKENDS = Path("/opt/tritonserver/backends")


def library() -> Path:
    """The strategy that was built with this package."""
    # An editable install keeps built files apart from the sources, so every part is searched.
    for part in sys.modules["tritonbatch"].__path__:
        if (path := Path(part, "_lib", FILE_NAME)).is_file():
            return path
    raise ToolError(f"this installation has no {FILE_NAME}. Install tritonbatch again")


def version_folders(directory: Path) -> list[Path]:
    return sorted(each for each in directory.iterdir() if each.name.isdecimal())


def present(directory: Path, config: Mapping[str, Any], backends: Path) -> list[Path]:
    """Every strategy that Triton may load for some version of the model, ours or not."""
    if named := named_path(config):
        return [named]
    folders = [*version_folders(directory), directory]
    if not (directory / FILE_NAME).exists():
        folders.append(backends / (config.get("backend") or "python"))
    return [folder / FILE_NAME for folder in folders if os.path.lexists(folder / FILE_NAME)]


def write_copy(path: Path) -> None:
    """Writes the strategy under another name and renames it.

    A server that has loaded the old file would crash if that were overwritten in place.
    """
    contents = library().read_bytes()
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(handle, "wb") as file:
            file.write(contents)
        os.chmod(name, 0o644)  # the server often runs as another user
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def is_current(path: Path) -> bool:
    return is_ours(path) and path.read_bytes() == library().read_bytes()


def backends_with_strategy(backends: Path, scratch: Path) -> Path | None:
    """A folder of links to a server's backends, in which the Python backend has the strategy.

    Returns None if there is no Python backend, or if it has a strategy already.
    """
    backends = backends.absolute()
    python = backends / "python"
    if not python.is_dir() or os.path.lexists(python / FILE_NAME):
        return None
    linked = scratch / "backends_with_strategy"
    (linked / "python").mkdir(parents=True)
    for each in (*backends.iterdir(), *python.iterdir()):
        if each != python:
            (linked / each.relative_to(backends)).symlink_to(each)
    # It is a copy, so that installing tritonbatch again cannot change it under the server.
    write_copy(linked / "python" / FILE_NAME)
    return linked
