"""Tell whether a model's process has died in a Triton server on this machine.

Triton does not start such a process again, and before release 26.04 it still says that it is ready.
Use this as a container's liveness probe. Its exit status is 1 if a process has died.
"""

import argparse

from .._errors import ToolError
from .._schedule.board import boards_of_running_servers, dead_models


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    if dead := [model for path in boards_of_running_servers() for model in dead_models(path)]:
        raise ToolError(f"the process of {' and of '.join(dead)} has died")
    return 0
