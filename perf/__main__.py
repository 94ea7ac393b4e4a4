"""Runs the benchmarks: `python -m perf [SECTION ...]`. The results go to build/perf/."""

import dataclasses
import importlib
import json
import os
import re
import sys
from pathlib import Path

from tritonbatch._cli.tools.report import table

from .rounds import HEADING, Figure, progress

SECTIONS = ("kernel", "decoding", "minilm", "tiny", "raw", "priority", "soak", "hosts")


def plot(figures: list[Figure], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    shown = [each for each in figures if each.unit == "x" and not each.at_most][::-1]
    canvas = Canvas(figsize=(11, 1.2 + 0.3 * len(shown)), layout="constrained")
    axes = canvas.subplots()
    for row, each in enumerate(shown):
        colour = "tab:red" if each.met is False else "tab:blue"
        axes.plot([min(each.values), max(each.values)], [row, row], color=colour)
        axes.plot(each.median, row, "o", color=colour)
        if each.target:
            axes.plot(each.target, row, "|", color="black", markersize=12)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(shown)), [each.work for each in shown], fontsize=8)
    axes.set(xscale="log", xlabel="ratio to the peer: median and range; the bar is the target")
    canvas.savefig(path, dpi=110)


def main() -> int:
    sections = sys.argv[1:] or SECTIONS
    if not set(sections) <= set(SECTIONS):
        sys.exit(f"the sections are: {' '.join(SECTIONS)}")
    figures: list[Figure] = []
    for section in sections:
        progress(f"== {section}")
        for figure in importlib.import_module(f"perf.{section}").run():
            progress("   " + "  ".join(filter(None, figure.cells())))
            figures.append(figure)
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{named[1] if named else 'unknown processor'}, {len(os.sched_getaffinity(0))} cores"
    text = f"{machine}\n\n{table([HEADING, *(figure.cells() for figure in figures)])}\n"
    output = Path("build/perf")
    output.mkdir(parents=True, exist_ok=True)
    (output / "results.md").write_text(text)
    (output / "results.json").write_text(json.dumps([dataclasses.asdict(f) for f in figures]))
    plot(figures, output / "results.png")
    print(f"{text}\nThe table and a plot are in {output}/")
    return 0


sys.exit(main())
