"""Reads the command line and runs one command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from .._errors import ToolError
from . import bench, check, new, openai, plugin, probe, serve, tune

_COMMANDS = {
    "new": new,
    "check": check,
    "plugin": plugin,
    "serve": serve,
    "openai": openai,
    "probe": probe,
    "bench": bench,
    "tune": tune,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tritonbatch",
        description="Fast, correct batching for NVIDIA Triton's Python backend.",
        epilog="Exit status: 0 on success, 1 if a problem was found, 2 for a wrong command line.",
    )
    parser.add_argument("--version", action="version", version=version("tritonbatch"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.configure(
            commands.add_parser(
                name,
                help=summary,
                description=module.__doc__,
                formatter_class=argparse.RawDescriptionHelpFormatter,
                allow_abbrev=False,
            )
        )
    options, others = parser.parse_known_args(arguments)
    if others and options.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.flags = [flag for flag in others if flag != "--"]
    # Each of these unwinds like Ctrl-C, so that a server that was started is stopped.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        status: int = _COMMANDS[options.command].run(options)
    except (ToolError, OSError) as error:
        print(f"tritonbatch {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
