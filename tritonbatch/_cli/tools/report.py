"""Tables and plots of measurements."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the GPU benchmark makes tables where tritonclient is not installed
    from .perf_analyzer import Result


def table(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also reads well in a terminal. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot_latency(results: Sequence["Result"], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for model, priority in dict.fromkeys((each.model, each.priority) for each in results):
        points = [each for each in results if (each.model, each.priority) == (model, priority)]
        label = f"{model}, priority {priority}" if priority else model
        axes.plot([p.throughput for p in points], [p.p95_ms for p in points], "o-", label=label)
        for point in points:
            place = (point.throughput, point.p95_ms)
            axes.annotate(str(point.concurrency), place, xytext=(5, 4), textcoords="offset points")
    axes.set(xlabel="requests per second", ylabel="p95 latency (ms)", yscale="log")
    axes.set_title("Latency against throughput; the numbers are concurrent callers", fontsize=10)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=120)
