"""KL against size, for several evaluated folders."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def check_plot_file(file: Path) -> None:
    """Stop unless a plot can go to `file`: for use before the slow evaluation."""
    if file.suffix.lower() not in FORMATS:
        raise MlxqError(
            f"Cannot tell the format of the plot {file}. End its name in one of {', '.join(FORMATS)}."
        )
    if not file.parent.is_dir():
        raise MlxqError(f"Cannot write the plot {file}: there is no folder {file.parent}. Make it first.")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise MlxqError(f"Cannot write the plot {file}: it is a folder, or read-only. Choose another file.")


def _frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The points that nothing smaller beats."""
    best: list[tuple[float, float]] = []
    for size, kl in sorted(points):
        if not best or kl < best[-1][1]:
            best.append((size, kl))
    return best


def _place_labels(axes: Any, labels: Sequence[str], points: Sequence[tuple[float, float]]) -> None:
    """Give each label the nearest corner where it covers no point and no other label."""
    from matplotlib.transforms import Bbox

    axes.figure.draw_without_rendering()
    taken = [Bbox([xy - 6, xy + 6]) for xy in axes.transData.transform(points)]
    frame = axes.get_window_extent()
    for text, point in zip(labels, points, strict=True):
        label = axes.annotate(text, point, (0, 0), textcoords="offset points", fontsize=9, parse_math=False)
        label.set_in_layout(False)
        for dx, dy in [(dx, dy) for dy in (3, -11, 15, -23, 27, -35) for dx in (7, -7)] + [(7, 3)]:
            label.set(position=(dx, dy), horizontalalignment="left" if dx > 0 else "right")
            box = label.get_window_extent()
            if frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken):
                break
        taken.append(box)


def plot_evaluations(results: Sequence[Mapping[str, Any]], file: Path) -> None:
    """Draw the results of `mlxq.evaluate`, with bars of one standard error."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    check_plot_file(file)
    unit, scale = ("GB", 1e9) if max(result["bytes"] for result in results) >= 2e9 else ("MB", 1e6)
    points = [(result["bytes"] / scale, result["kl"]) for result in results]
    sizes, kls = zip(*points, strict=True)
    figure = Figure(figsize=(7.5, 4.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*_frontier(points), strict=True), color="#afd7ff")
    axes.errorbar(
        sizes, kls, [result["kl_stderr"] for result in results], fmt="o", color="#005faf", capsize=3
    )
    # A lossless folder's KL of zero has no place on a logarithmic axis.
    if min(kls) > 0 and max(kls) > 5 * min(kls):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(kls) < 1e4 * min(kls) else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.12)
    axes.set(xlabel=f"Size ({unit})", ylabel="KL from the source (nats a token)")
    axes.set_title("Loss against size: lower left is better", loc="left")
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    _place_labels(
        axes, [f"{result['folder']} ({result['bits_per_weight']:.2f} bits)" for result in results], points
    )
    try:
        figure.savefig(file)
    except OSError as error:
        raise MlxqError(f"Cannot write the plot {file}: {error.strerror}. Choose another file.") from error
