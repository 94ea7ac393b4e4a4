"""Tables and plots of measurements."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the GPU benchmark makes tables where tritonclient is not installed
    from .perf_analyzer import Result


def table(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also reads well in a terminal. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@contextlib.contextmanager
def latency_axes(path: Path, title: str) -> Iterator[Any]:
    """Axes of latency against throughput, which are saved when the block ends."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="requests per second", ylabel="latency (ms)", yscale="log")
    axes.set_title(title, fontsize=10)
    axes.margins(0.1)
    yield axes
    low, high = axes.dataLim.intervaly
    axes.set(xlim=(0, 1.12 * axes.dataLim.x1), ylim=(low / 1.5, high * 1.5))
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=120)


def can_plot() -> bool:
    if not (found := importlib.util.find_spec("matplotlib")):
        print("There is no plot. For one, run: pip install matplotlib", file=sys.stderr)
    return bool(found)


def plot_latency(results: Sequence["Result"], path: Path) -> None:
    if not can_plot():
        return
    with latency_axes(path, "Latency against throughput; the numbers are callers") as axes:
        for model, priority in dict.fromkeys((each.model, each.priority) for each in results):
            points = [each for each in results if (each.model, each.priority) == (model, priority)]
            name = f"{model}, priority {priority}" if priority else model
            rates = [each.throughput for each in points]
            (line,) = axes.plot(rates, [each.p95_ms for each in points], "o-", label=f"{name}: p95")
            medians = [each.p50_ms for each in points]
            axes.plot(rates, medians, ".--", color=line.get_color(), label=f"{name}: p50")
            for each in points:
                label = {"xytext": (-5, 5), "textcoords": "offset points", "ha": "right"}
                axes.annotate(str(each.concurrency), (each.throughput, each.p95_ms), **label)
