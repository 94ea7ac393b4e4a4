"""Gives each model the modules beside its `model.py`, as its own process would in Triton."""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_lock = threading.Lock()
_running: list["ModelImports"] = []  # Only the last one's folders and modules are visible.


class ModelImports:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"there is no {path}")
        self._path = path
        folders = (path.parent, path.parent.parent)
        self._folders = list(map(str, folders))
        self._names = {
            each.stem
            for folder in folders
            for each in folder.iterdir()
            if each != path and (each.suffix in (".py", ".so") or any(each.glob("*.py")))
        } - {path.parent.name, *sys.stdlib_module_names}
        self._set_aside: dict[str, ModuleType] = {}  # Its own modules, or else those they hide.

    def load(self) -> ModuleType:
        """Imports the `model.py` afresh."""
        path = self._path
        name = f"_tritonbatch_model_{id(self)}"
        spec = importlib.util.spec_from_file_location(
            name, path, submodule_search_locations=[str(path.parent)]
        )
        if spec is None:
            raise FileNotFoundError(f"{path} is not a Python file")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # Cached bytecode would miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
        return module

    @contextlib.contextmanager
    def visible(self) -> Iterator[None]:
        with _changing():
            _running.append(self)
        try:
            yield
        finally:
            with _changing():
                del _running[len(_running) - 1 - _running[::-1].index(self)]

    def _swap(self, show: bool) -> None:
        others = [each for each in sys.path if each not in self._folders]
        sys.path[:] = [*self._folders, *others] if show else others
        if self._names:
            present = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
            incoming = self._set_aside
            self._set_aside = {name: sys.modules.pop(name) for name in present}
            sys.modules.update(incoming)


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    with _lock:
        before = _running[-1:]
        yield
        if before != _running[-1:]:
            for each in before:
                each._swap(show=False)
            for each in _running[-1:]:
                each._swap(show=True)
