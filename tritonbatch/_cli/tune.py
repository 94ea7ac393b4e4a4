"""Find the settings with the most throughput within a latency.

It tries batch sizes, queue delays, instances, threads and budgets on a real server, measures the
best again, and prints the lines to change in the config. Run it on the machine that will serve.
With several instance groups it leaves instances and threads alone. Under sequence_batching or
join= it varies only those two, and fewer instances then hold fewer open sequences.

  tritonbatch tune models/embed --p95-ms 200 --samples texts.jsonl
"""

import argparse
import difflib
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .._errors import ToolError
from .._strategy import imports_tritonbatch
from .tools import report, strategy
from .tools.workload import add_input_flags, check_input_flags

if TYPE_CHECKING:
    from .._spec.pbtxt import ConfigFile
    from .tools.rig import Rig
    from .tools.search import Point, Search

_SEARCH_SHARE = 0.75  # The rest of the time limit is for measuring the best again.
_CLOSING_SECONDS = 2  # For stopping the server and drawing the plot.
_FIRST_CALLERS = 8  # A slow model starts with fewer.


def _above(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least < float(text) < math.inf:
            raise argparse.ArgumentTypeError(f"got {text}, expected a number above {least:g}")
        return float(text)

    return number


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="MODEL_DIR")
    add("--p95-ms", type=_above(0), required=True, metavar="N", help="the latency to stay within")
    add_input_flags(parser)
    add("--time-limit", type=_above(9), default=300, metavar="S", help="default: %(default)s s")
    add("--write", action="store_true", help="change the model's config.pbtxt")
    add("--output", type=Path, default="tune", metavar="DIR", help="for the plot (default: tune)")


def probe_seconds(p95_ms: float, time_limit: float) -> float:
    """One measurement spans several latencies, as far as the time limit allows."""
    return min(max(1.2, 6 * p95_ms / 1000), time_limit / 40)


def _cores() -> int:
    """A container sees all the cores of its machine, but may have a quota of fewer."""
    cores, limit = len(os.sched_getaffinity(0)), Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def choices_for(config: "ConfigFile", rig: "Rig", p95_ms: float) -> list[list[dict[str, int]]]:
    from .tools.setting import choices

    kinds = {group.get("kind") for group in config.config.get("instance_group", ())}
    on_gpu = "KIND_GPU" in kinds or ("KIND_CPU" not in kinds and Path("/dev/nvidiactl").exists())
    arrays = [array for request in rig.requests for array in request.values()]
    # What a file or a text decodes to cannot be told from the samples.
    is_raw = any(array.dtype in (object, "uint8") for array in arrays)
    return choices(
        config.config,
        p95_ms,
        0 if on_gpu else _cores(),
        0 if is_raw else max(math.prod(array.shape[1:]) for array in arrays),
        any(map(imports_tritonbatch, strategy.version_folders(config.path.parent))),
        max(len(array) for array in arrays if array.ndim)
        if config.config.get("max_batch_size")
        else 1,
    )


def tune(
    config: "ConfigFile", rig: "Rig", p95_ms: float, started: float, time_limit: float
) -> tuple["Search", "Point", "Point"]:
    """Returns the search, and the second measurements of today's setting and of the best."""
    from tqdm import tqdm

    from .tools.search import Search
    from .tools.setting import Setting

    def measure(setting: Setting, callers: int) -> "Point | None":
        bar.set_description_str(f"{callers} callers, {setting}")
        begun = time.monotonic()
        point = rig.measure(setting, callers, seconds)
        durations.append(time.monotonic() - begun)
        bar.update(min(time.monotonic() - started, time_limit) - bar.n)
        return point

    def has_time() -> bool:
        # A model may take long to load, and each setting that is still to be measured loads it.
        trial_seconds = load_seconds + statistics.median(durations or [0])
        reserve = max((1 - share) * time_limit, loads_to_come * trial_seconds)
        return time.monotonic() - started + reserve < time_limit

    durations: list[float] = []
    load_seconds = time.monotonic() - started
    seconds, share, loads_to_come = probe_seconds(p95_ms, time_limit), _SEARCH_SHARE, 3
    search, today = Search(measure, p95_ms, has_time), Setting.of(config.text)
    with tqdm(total=time_limit, bar_format="{elapsed} |{bar:20}| {desc}", leave=False) as bar:
        alone = rig.measure_alone()
        callers = min(max(int(p95_ms / alone.p50_ms), 1), _FIRST_CALLERS)
        first = search.best_of(today, callers, probes=4)
        if first is None and today in rig.problems:
            raise ToolError(rig.problems[today])
        first = first or alone
        found = search.climb(first, choices_for(config, rig, p95_ms))
        # What is reported comes from longer measurements.
        seconds, share, loads_to_come = 3 * seconds, 1, 1
        before, best = search.confirm(first, found)
    return search, before, best


def _plot(search: "Search", before: "Point", best: "Point", p95_ms: float, path: Path) -> None:
    with report.latency_axes(path, "p95 latency against throughput, for each trial") as axes:
        for points, style, label in (
            (search.points, {"marker": ".", "color": "grey"}, "tried"),
            ([before], {"marker": "s", "color": "tab:blue", "s": 60}, "today"),
            ([best] * search.meets(best), {"marker": "*", "color": "tab:green", "s": 200}, "best"),
        ):
            rates, latencies = [p.throughput for p in points], [p.p95_ms for p in points]
            if points:
                axes.scatter(rates, latencies, label=label, **style)
        axes.axhline(p95_ms, color="tab:red", linestyle="--", label=f"{p95_ms:g} ms")


def _advise(config: "ConfigFile", before: "Point", best: "Point", gain: str, write: bool) -> None:
    from .tools.setting import rewritten

    text, old, new = rewritten(config.text, best.setting), before.setting, best.setting
    print(f"\n{gain}, change these lines of {config.path}:\n")
    for line in difflib.ndiff(config.text.splitlines(), text.splitlines()):
        if line[0] in "+-":
            print(f"  {line}")
    if new.max_batch_size < old.max_batch_size:
        print(f"\nTriton will then refuse a request of more than {new.max_batch_size} rows.")
        print("An ensemble with this step needs a max_batch_size that is no larger.")
    if new.max_elements != old.max_elements:
        print(f"\nA single row of more than {new.max_elements} elements will then be refused.")
    if write:
        newline = "\r\n" if b"\r\n" in config.path.read_bytes() else "\n"
        config.path.write_text(text, "utf-8", newline=newline)
    print("\nThe config has been changed." if write else "\nNothing was changed. --write does it.")


def run(options: argparse.Namespace) -> int:
    from .._spec.pbtxt import read_config
    from .tools import perf_analyzer
    from .tools.rig import serving_copy

    check_input_flags(options, options.directory)
    config, p95_ms = read_config(options.directory), options.p95_ms
    for finding in config.findings:
        raise ToolError(f"{config.path}: {finding.problem}")
    if "ensemble_scheduling" in config.config:
        raise ToolError("an ensemble has no settings of its own. Tune each of its steps")
    perf_analyzer.find()  # A first download is not part of the time limit.
    options.output.mkdir(parents=True, exist_ok=True)
    print("Starting Triton ...", file=sys.stderr)
    started, limit = time.monotonic(), options.time_limit
    deadline = started + limit - _CLOSING_SECONDS
    try:
        with serving_copy(options.directory.resolve(), config.text, options, deadline) as rig:
            search, before, best = tune(config, rig, p95_ms, started, limit)
    except TimeoutError:
        too_slow = f"the model was not measured within {limit:g} s. Raise --time-limit"
        raise ToolError(too_slow) from None
    for setting, problem in rig.problems.items():
        print(f"Skipped {setting}: {problem}", file=sys.stderr)
    rows = [["", "setting", "callers", "per s", "p50 ms", "p95 ms"]]
    for name, point in {"today": before, "best" if search.meets(best) else "nearest": best}.items():
        figures = (f"{each:.1f}" for each in (point.throughput, point.p50_ms, point.p95_ms))
        rows.append([name, str(point.setting), str(point.callers), *figures])
    print(report.table(rows))
    if report.can_plot():
        _plot(search, before, best, p95_ms, options.output / "latency.png")
        print(f"The plot is {options.output / 'latency.png'}", file=sys.stderr)
    tried = len({point.setting for point in search.points}) - 1
    if search.is_cut_short:
        print(f"\nTime ran out. Other settings tried: {tried}. A longer --time-limit tries more.")
    if not search.meets(best):
        verdict = f"No setting that was tried meets a p95 of {p95_ms:g} ms"
        if any(map(search.meets, search.points)):
            verdict += " when it is measured again. Try a longer --time-limit"
        print(f"\n{verdict}. Nothing was changed.")
        return 1
    if best is before:
        keep = "No setting was clearly better than today's, so keep the config as it is."
        print(f"\n{keep if tried else 'Only the current setting was measured.'}")
    else:
        gain = f"For {best.throughput / before.throughput:.2f}x today's throughput"
        gain = gain if search.meets(before) else f"Today's setting misses {p95_ms:g} ms. To meet it"
        _advise(config, before, best, gain, options.write)
    return 0
