"""Put the batch strategy into a model's folder, or into every tritonbatch model of a repository.

The strategy is a small library that Triton runs inside its own queue. It shows a model each
request's priority, and ends a list of requests before max_list_elements. An old copy is replaced,
and someone else's strategy never is. A running server keeps the old copy until it restarts.

Ensembles and models with sequence_batching use no strategy. In a repository, a model gets it if a
.py file in its version folder imports tritonbatch. Name any other model's folder yourself.
"""

import argparse
import sys
from pathlib import Path

from .._errors import ToolError
from .._strategy import FILE_NAME, imports_tritonbatch, is_ours, named_path
from .tools import strategy


class _NotApplicable(ToolError):
    """The model is sound, but is not to get the strategy."""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="DIR", help="a model's folder, or a folder of models")
    add(
        "--backend-directory",
        type=Path,
        default=strategy.DEFAULT_BACKENDS,
        metavar="DIR",
        help="the server's backends, which may have a strategy too (default: %(default)s)",
    )


def _place(directory: Path, backends: Path) -> None:
    from .._spec.pbtxt import read_config

    config = read_config(directory).config
    if "ensemble_scheduling" in config:
        raise _NotApplicable("an ensemble has no queue. Name its steps, or the whole repository")
    if "sequence_batching" in config:
        raise _NotApplicable("Triton uses no strategy with sequence_batching")
    present = strategy.present(directory, config, backends)
    home = directory.resolve()
    inside = [each for each in present if each.parent.resolve().is_relative_to(home)]
    for path in filter(is_ours, inside):
        if strategy.is_current(path):
            print(f"{path} is up to date")
        else:
            strategy.write_copy(path)
            print(f"refreshed {path}")
    if foreign := [each for each in present if not is_ours(each)]:
        raise _NotApplicable(f"its strategy {foreign[0]} is not tritonbatch's, and stays as it is")
    if named := named_path(config):
        if not inside:
            raise _NotApplicable(f"its config names {named}, which lies outside its folder")
    elif directory / FILE_NAME not in present:
        strategy.write_copy(directory / FILE_NAME)
        print(f"wrote {directory / FILE_NAME}")


def _place_in_repository(repository: Path, backends: Path) -> int:
    models = sorted(config.parent for config in repository.glob("*/config.pbtxt"))
    if not models:
        raise ToolError(f"there is no config.pbtxt in {repository} or in the folders in it")
    status = 0
    for model in models:
        try:
            if not any(map(imports_tritonbatch, strategy.version_folders(model))):
                raise _NotApplicable("it does not import tritonbatch")
            _place(model, backends)
        except _NotApplicable as reason:
            print(f"skipped {model}: {reason}")
        except (ToolError, OSError) as error:
            print(f"tritonbatch plugin: {error}", file=sys.stderr)
            status = 1
    return status


def run(options: argparse.Namespace) -> int:
    directory = options.directory
    if not directory.is_dir():
        raise ToolError(f"{directory} is not a folder")
    if not (directory / "config.pbtxt").exists():
        return _place_in_repository(directory, options.backend_directory)
    try:
        _place(directory, options.backend_directory)
    except _NotApplicable as reason:
        raise ToolError(f"{directory}: {reason}") from None
    return 0
