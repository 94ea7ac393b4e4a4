"""Runs the benchmarks: `python -m perf [--quick] [SECTION ...]`.

Each section keeps its latest figures in build/perf/, and the table there joins them all.
`--quick` only tries the sections out, at small sizes, and writes to build/perf/quick/.
"""

import dataclasses
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path

from tritonbatch._cli.tools.report import table

from .rounds import HEADING, Figure, progress, sized

SECTIONS = (
    "kernel",
    "engine",
    "heuristics",
    "checking",
    "decoding",
    "pairs",
    "minilm",
    "overhead",
    "networks",
    "images",
    "peak_memory",
    "front_end",
    "infinity",
    "pipelines",
    "tiny",
    "raw",
    "fan_out",
    "without_torch",
    "generation",
    "generator",
    "decoders",
    "large_decoder",
    "encoders",
    "speech",
    "starting",
    "sequences",
    "strategy",
    "priority",
    "urgency",
    "overload",
    "soak",
    "state_soak",
    "cancel_race",
    "hosts",
    "tuning",
)


def plot(figures: list[Figure], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    shown = [each for each in figures if each.unit == "x" and not each.at_most][::-1]
    canvas = Canvas(figsize=(11, 1.2 + 0.3 * len(shown)), layout="constrained")
    axes = canvas.subplots()
    for row, each in enumerate(shown):
        colour = "tab:red" if each.met is False else "tab:blue"
        axes.plot(each.interval or [min(each.values), max(each.values)], [row, row], color=colour)
        axes.plot(each.median, row, "o", color=colour)
        if each.target:
            axes.plot(each.target, row, "|", color="black", markersize=12)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(shown)), [each.work for each in shown], fontsize=8)
    axes.set(xscale="log", xlabel="ratio to the peer: median and interval; the bar is the target")
    canvas.savefig(path, dpi=110)


def measure(section: str, output: Path) -> None:
    progress(f"== {section}")
    started = time.monotonic()
    figures = []
    for figure in importlib.import_module(f"perf.{section}").run():
        progress("   " + "  ".join(filter(None, figure.cells())))
        figures.append(dataclasses.asdict(figure))
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{named[1] if named else 'unknown processor'}, {len(os.sched_getaffinity(0))} cores"
    record = {"machine": machine, "date": time.strftime("%Y-%m-%d %H:%M"), "figures": figures}
    (output / f"{section}.json").write_text(json.dumps(record))
    progress(f"   ({time.monotonic() - started:.0f} s)")


def report(output: Path) -> str:
    """Writes the table and the plot of every section that has been run, and returns the table."""
    lines, figures = [], []
    for section in SECTIONS:
        if (path := output / f"{section}.json").exists():
            record = json.loads(path.read_text())
            lines.append(f"- {section}: {record['machine']}, {record['date']}")
            figures += [Figure(**each) for each in record["figures"]]
    text = "\n".join([*lines, "", table([HEADING, *(each.cells() for each in figures)]), ""])
    (output / "results.md").write_text(text)
    plot(figures, output / "results.png")
    return text


def main() -> int:
    if "--quick" in sys.argv:
        os.environ["PERF_QUICK"] = "1"
    sections = [word for word in sys.argv[1:] if word != "--quick"] or SECTIONS
    if not set(sections) <= set(SECTIONS):
        sys.exit(f"the sections are: {' '.join(SECTIONS)}")
    output = Path(sized("build/perf", "build/perf/quick"))
    output.mkdir(parents=True, exist_ok=True)
    for section in sections:
        measure(section, output)
    print(f"{report(output)}\nThe table and a plot are in {output}/")
    return 0


if __name__ == "__main__":
    sys.exit(main())
