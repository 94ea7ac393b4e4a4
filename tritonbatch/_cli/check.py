"""Check a model with no server: its config, its answers alone and in batches, and this machine.

This runs the model's code. --samples takes a JSON list or a JSON Lines file of requests, such as
{"input_ids": [101, 7592, 102]}. For a model with one BYTES input it also takes a .txt file with a
sample on each line, or a folder with a sample in each file.
"""

import argparse
import contextlib
import dataclasses
import functools
import logging
import math
import os
import re
import signal
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import ToolError
from .tools.server import logged_error
from .tools.workload import own_samples

if TYPE_CHECKING:
    from .._spec.config import ModelConfig
    from .._spec.pbtxt import ConfigFile, Finding


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"got '{text}', expected a number from 0 up, as in 1e-3")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="MODEL_DIR", help="the folder that holds config.pbtxt")
    source = parser.add_mutually_exclusive_group().add_argument
    source(
        "--samples",
        type=Path,
        metavar="PATH",
        help="real input; the default is MODEL_DIR/samples.jsonl, or generated",
    )
    source("--lengths", help="sizes of generated input, as in uniform:8000,16000; see `bench`")
    add(
        "--tolerance",
        type=_share,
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
        self._configs: dict[Path, dict[str, Any] | None] = {}  # It is None unless it is valid.

    def say(self, verdict: str, text: str, place: str = "") -> None:
        self.counts[verdict] += 1
        print(f"{verdict}: {place}{text}".replace("\n", "\n    "), flush=True)

    def model(self, directory: Path, given: bool = True, cached: bool = False) -> None:
        """`given` tells whether the command's samples are meant for this model, and `cached`
        whether it is a step of an ensemble with a response cache."""
        from .._spec import pbtxt
        from .._spec.config import ModelConfig
        from .tools import environment, lint

        self._configs[directory.resolve()] = None
        if not (file := self._config_file(directory)):
            return
        findings = lint.lint(file)
        self._report(file, findings)
        if any(each.is_error for each in findings if each not in file.findings):
            return
        self._configs[directory.resolve()] = file.config
        config = ModelConfig.read(file.config)
        findings += self._steps(file, cached or config.response_cache)
        if not findings:
            self.say("ok", f"{file.path if file.text else 'the completed config'} is sound")
        if self.options.config_only or "ensemble_scheduling" in file.config:
            return
        if not lint.is_python(file):
            self.say("warning", "the model was not run, because its backend is not python")
            return
        samples, lengths = self._input(config, directory) if given else (None, None)
        for version in pbtxt.served_versions(directory, file.config):
            self._answers(directory, version, samples, lengths, cached)
        groups = file.config.get("instance_group") or [{}]
        instances = sum(group.get("count", 1) for group in groups)
        for verdict, text in environment.report(
            config, instances, max(lengths or [_longest(samples)])
        ):
            self.say(verdict, text)
        if (
            any(group.get("kind") == "KIND_GPU" for group in groups)
            and self.options.device == "cpu"
        ):
            self.say(
                "warning", "the config asks for a GPU. To check it on one, add --device cuda:0"
            )

    def _report(self, file: "ConfigFile", findings: list["Finding"]) -> None:
        for line, problem, is_error in findings:
            self.say("error" if is_error else "warning", problem, f"{file.path}:{line or 1}: ")

    def _config_file(self, directory: Path) -> "ConfigFile | None":
        """The config as Triton completes it. If that is not to be had, this says why."""
        from .._spec import pbtxt
        from ..testing._local import complete_config
        from .tools.lint import is_whole, may_auto_complete, preferred_sizes

        try:
            file = pbtxt.read_config(directory, may_be_absent=True)
        except pbtxt.SyntaxProblem as problem:
            place = f"{directory / 'config.pbtxt'}:{problem.finding.line}: "
            self.say("error", problem.finding.problem, place)
            return None
        if not may_auto_complete(file) or (self.options.config_only and is_whole(file)):
            return file
        if early := list(preferred_sizes(file)):  # Triton checks these before it asks the model.
            self._report(file, early)
            return None
        if self.options.config_only:
            self._report(file, file.findings)
            self.say("warning", f"{directory} completes its config in code. Drop --config-only")
            return None
        try:
            file.config = complete_config(directory, file.config)
        except (Exception, SystemExit) as error:
            self.say("error", *_explained(error, directory.resolve(), ""))
            return None
        return file

    def _steps(self, file: "ConfigFile", cached: bool) -> list["Finding"]:
        """Checks each step of an ensemble, and then how they are joined."""
        from .._spec.pbtxt import Finding
        from .tools.ensemble_lint import lint_ensemble, steps_of

        findings, configs = [], {}
        for name in steps_of(file):
            step = (file.path.parent.resolve().parent / name).resolve()
            try:
                if step not in self._configs:
                    self.model(step, False, cached)
            except ToolError as error:
                problem = f"step '{name}' cannot be read: {error}"
                findings.append(Finding(file.line_of("model_name", name), problem))
            if config := self._configs[step]:
                configs[name] = config
        findings += lint_ensemble(file, configs)
        self._report(file, findings)
        return findings

    def _input(
        self, config: "ModelConfig", directory: Path
    ) -> tuple[list[Any] | None, list[int] | None]:
        """The user's samples, or the user's lengths for generated ones."""
        from ..testing._samples import draw_lengths, read_samples

        path, lengths = self.options.samples, self.options.lengths
        path = path or (None if lengths else own_samples(directory))
        samples = read_samples(path, config) if path else None
        if samples is not None and len(samples) < 2:
            raise ToolError(f"{path} holds one sample, expected two or more of different lengths")
        return samples, draw_lengths(lengths, 6) if lengths else None

    def _answers(
        self,
        directory: Path,
        version: int,
        samples: list[Any] | None,
        lengths: list[int] | None,
        cached: bool,
    ) -> None:
        from .._spec.signature import cache_refusal
        from ..testing import LocalModel
        from ..testing._compare import Comparison, SamplesNeeded
        from ..testing._loss import losses, noting_dtypes
        from ..testing._variant import find_instance

        log = _Log(self.options.verbose)
        logger = logging.getLogger("tritonbatch.testing")
        logger.setLevel(logging.INFO)
        logger.addHandler(log)
        load = functools.partial(LocalModel, directory, device=self.options.device, version=version)
        try:
            with noting_dtypes() as dtypes, load() as model:
                self.say("ok", "; ".join([f"version {version} loads", *log.notes]))
                instance = find_instance(model)
                if cached and instance and (users := instance.engine.signature.parameter_users):
                    self.say("error", f"in the ensemble, {cache_refusal(users[0])}")
                elif cached and instance:  # A hook that reads parameters then fails, and says why.
                    signature = instance.engine.signature
                    signature.config = dataclasses.replace(signature.config, response_cache=True)

                def report(fault: str) -> None:
                    text = logged_error(fault, "\n".join(log.errors))[0]
                    print(f"note: {text}\n    Trying longer input ...", flush=True)

                compare = Comparison(model, self.options.tolerance, report)
                given = compare.on_samples(samples) if samples else compare.on_generated(lengths)
                avoidable = compare.trial.padding_to_skip()
                unbounded = compare.trial.unbounded_ids()
            loss = "; ".join(losses(compare.trial, load)) if dtypes else ""
        except SamplesNeeded as error:
            self.say("warning", f"{error}\nGive one with --samples")
        except (Exception, SystemExit) as error:
            if self.options.verbose:
                traceback.print_exc()
            self.say("error", *_explained(error, directory.resolve(), "\n".join(log.errors)))
            for name in _helpers_named_as_hooks(directory / str(version)):
                print(
                    f"note: the model calls self.{name}, but tb.Model also calls a method of that "
                    "name, as a hook. If yours is a helper, rename it"
                )
        else:
            self.say("ok", f"answers in a batch equal answers alone, on {given}")
            if compare.was_interrupted:
                self.say("ok", "answers stay the same when a call is paused for another")
            if loss:
                print(f"note: in {dtypes[0]}, against the network's own type, output {loss}")
            if avoidable:
                print(
                    f"note: in one call of these samples, {avoidable[1]:.0%} of the work of "
                    f"{avoidable[0]} is padding. To save it, write: self.net = tb.optimized(...)"
                )
            for name, most in unbounded.items():
                self.say(
                    "warning",
                    f"the model fails if input '{name}' holds an id above {most}. On a GPU that "
                    f"kills the CUDA context. Add to its tb.Input: bounds=(0, {most})",
                )
            for gap in compare.gaps:
                self.say("warning", logged_error(gap, "\n".join(log.errors))[0])
        finally:
            logger.removeHandler(log)


def _helpers_named_as_hooks(folder: Path) -> list[str]:
    code = "".join(each.read_text(errors="replace") for each in folder.glob("*.py"))
    if not re.search(r"class TritonPythonModel\((\w+\.)?(Model|Generator)\)", code):
        return []
    hooks = ("check", "fan_out", "preprocess", "postprocess", "fan_in")
    return [name for name in hooks if f"def {name}(" in code and f"self.{name}(" in code]


def _longest(samples: list[Any] | None) -> int:
    arrays = [array for sample in samples or () for array in sample.values()]
    items = [item for array in arrays if array.dtype == object for item in array.flat]
    return max([512, *(max(array.shape) for array in arrays), *map(len, items)])


class _Log(logging.Handler):
    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose
        self.errors: list[str] = []
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if self._verbose:
            print(text)
        if record.levelno >= logging.ERROR:
            self.errors.append(text)
        elif " batches run " in text:
            self.notes.append(text.rpartition(": ")[2])


def _explained(error: BaseException, directory: Path, log: str) -> tuple[str, str]:
    """The text, and the place in the user's own code if there is one."""
    text, trace = (
        f"{type(error).__name__}: {error}",
        "".join(traceback.format_tb(error.__traceback__)),
    )
    if isinstance(error, AssertionError) and str(directory) not in trace:
        text, trace = logged_error(str(error), log)
    own = re.findall(rf'File "({re.escape(str(directory))}/[^"]+)", line (\d+)', trace)
    return text, "{}:{}: ".format(*own[-1]) if own else ""


def run(options: argparse.Namespace) -> int:
    # There is no server to stop, and a model that is busy in native code would delay a handler.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    check = _Check(options)
    directory = options.directory
    sys.path.insert(0, here := os.getcwd())  # A server that is started here imports from it too.
    try:
        check.model(directory.parent if directory.name == "config.pbtxt" else directory)
    finally:
        sys.path.remove(here)
    print(f"errors: {check.counts['error']}, warnings: {check.counts['warning']}")
    return 1 if check.counts["error"] else 0
