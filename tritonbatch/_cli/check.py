"""Check a model with no server: its config, its answers alone and in batches, and this machine.

This runs the model's code. --samples takes a JSON list or a JSON Lines file of requests, such as
{"input_ids": [101, 7592, 102]}. For a model with one BYTES input it also takes a .txt file with a
sample on each line, or a folder with a sample in each file.
"""

import argparse
import logging
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from .._tools.server import ToolError

if TYPE_CHECKING:
    from .._tools.pbtxt import ConfigFile


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="MODEL_DIR", help="the folder that holds config.pbtxt")
    add("--samples", type=Path, metavar="PATH", help="real input; the default is generated")
    add(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help="of an output's largest value (default: 1e-4)",
    )
    add("--device", default="cpu", help="where to run the model (default: %(default)s)")
    add("--config-only", action="store_true", help="do not load the model")
    add("--verbose", action="store_true", help="show the model's log, with its tracebacks")


class _Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.counts = {"ok": 0, "warning": 0, "error": 0}
        self._seen: set[Path] = set()

    def say(self, verdict: str, text: str, place: str = "") -> None:
        self.counts[verdict] += 1
        print(f"{verdict}: {place}{text}".replace("\n", "\n    "), flush=True)

    def model(self, directory: Path, samples: Path | None) -> None:
        from .._spec.config import ModelConfig
        from .._tools import environment, lint, pbtxt

        self._seen.add(directory.resolve())
        path = directory / "config.pbtxt"
        try:
            file = pbtxt.read_config(directory)
        except pbtxt.SyntaxProblem as problem:
            self.say("error", problem.finding.problem, f"{path}:{problem.finding.line}: ")
            return
        findings = lint.lint(file)
        for line, problem_text, is_error in findings:
            self.say("error" if is_error else "warning", problem_text, f"{path}:{line or 1}: ")
        if not findings:
            self.say("ok", f"{path} is sound")
        if any(each.is_error for each in findings if each not in file.findings):
            return
        for name in lint.steps_of(file):
            step = directory.resolve().parent / name
            if step not in self._seen:
                self.model(step, None)
        if lint.is_python(file) and not self.options.config_only:
            self._answers(file, samples)
            groups = file.config.get("instance_group") or [{}]
            instances = sum(group.get("count", 1) for group in groups)
            for verdict, text in environment.report(ModelConfig.read(file.config), instances):
                self.say(verdict, text)

    def _answers(self, file: "ConfigFile", path: Path | None) -> None:
        from .._spec.config import ModelConfig
        from .._tools.samples import read_samples
        from ..testing import LocalModel, assert_batched_equals_alone

        directory = file.path.parent
        samples = read_samples(path, ModelConfig.read(file.config)) if path else None
        if samples is not None and len(samples) < 2:
            raise ToolError(f"{path} holds one sample, expected two or more of different lengths")
        log = _LastError(self.options.verbose)
        logger = logging.getLogger("tritonbatch.testing")
        logger.setLevel(logging.INFO)
        logger.addHandler(log)
        try:
            with LocalModel(directory, device=self.options.device) as model:
                self.say("ok", "; ".join(["the model loads", *log.notes]))
                assert_batched_equals_alone(model, samples, tolerance=self.options.tolerance)
        except Exception as error:
            if self.options.verbose:
                traceback.print_exc()
            self.say("error", *_explained(error, directory.resolve(), log.last))
        else:
            given = f"{len(samples)} samples" if samples else "generated input"
            self.say("ok", f"answers in a batch equal answers alone, on {given}")
        finally:
            logger.removeHandler(log)


class _LastError(logging.Handler):
    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose
        self.last = ""
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if self._verbose:
            print(text)
        if record.levelno >= logging.ERROR:
            self.last = text.strip().splitlines()[-1]
        elif " batches run " in text:
            self.notes.append(text.rpartition(": ")[2])


def _explained(error: Exception, directory: Path, logged: str) -> tuple[str, str]:
    """The text, and the place in the user's own code if there is one."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if directory in Path(frame.filename).parents]
    if isinstance(error, AssertionError) and not own:
        return f"{error}\nThe log says: {logged}" if logged and "log" in str(error) else str(
            error
        ), ""
    place = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
    return f"{type(error).__name__}: {error}", place


def run(options: argparse.Namespace) -> int:
    check = _Check(options)
    directory = options.directory
    check.model(
        directory.parent if directory.name == "config.pbtxt" else directory, options.samples
    )
    print(f"errors: {check.counts['error']}, warnings: {check.counts['warning']}")
    return 1 if check.counts["error"] else 0
