"""KL against size and against position, for several evaluated folders."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")

Points = Sequence[Mapping[str, Any]]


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


def _finish(axes: Any, kls: Sequence[float], title: str, xlabel: str) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    # A lossless folder's KL of zero has no place on a logarithmic axis.
    if min(kls) > 0 and max(kls) > 5 * min(kls):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(kls) < 1e4 * min(kls) else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.12)
    axes.set(xlabel=xlabel, ylabel="KL from the source (nats a token)")
    axes.set_title(title, loc="left")
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_sizes(axes: Any, results: Points, plain: Points) -> None:
    unit, scale = ("GB", 1e9) if max(result["bytes"] for result in results) >= 2e9 else ("MB", 1e6)
    points, others = ([(r["bytes"] / scale, r["kl"]) for r in some] for some in (results, plain))
    axes.plot(*zip(*_frontier(points), strict=True), color="#afd7ff")
    errors = [result["kl_stderr"] for result in results]
    axes.errorbar(*zip(*points, strict=True), errors, fmt="o", color="#005faf", capsize=3, label="mlxq")
    if others:
        axes.plot(*zip(*sorted(others), strict=True), "s--", color="#999999", label="plain rounding")
        axes.legend(frameon=False, loc="upper right")
    _finish(
        axes, [kl for _, kl in points + others], "Loss against size: lower left is better", f"Size ({unit})"
    )
    _place_labels(axes, [f"{r['folder']} ({r['bits_per_weight']:.2f} bits)" for r in results], points)


def _draw_positions(axes: Any, results: Points) -> None:
    kls, lines = [], []
    for result in results:
        ends, kl, errors = ([s[key] for s in result["kl_by_position"]] for key in ("end", "kl", "kl_stderr"))
        lines.append(axes.errorbar(ends, kl, errors, fmt="o-", capsize=3))
        kls += kl
    axes.set_xscale("log", base=2)
    axes.set_xticks(ends, [f"{end:,}" for end in ends])
    _finish(axes, kls, "Loss by position", "Position (the end of each span)")
    for label in axes.legend(lines, [result["folder"] for result in results], frameon=False).get_texts():
        label.set_parse_math(False)


def plot_evaluations(results: Points, file: Path, plain: Points = ()) -> None:
    """Draw results of `mlxq.evaluate`, with bars of one standard error, beside those of `plain` rounding."""
    from matplotlib.figure import Figure  # slow to import

    check_plot_file(file)
    panels = 2 if results[0].get("kl_by_position") else 1
    figure = Figure(figsize=(7.5, 4.6 * panels), dpi=150, layout="constrained")
    sizes, *positions = figure.subplots(panels, squeeze=False)[:, 0]
    for axes in positions:
        _draw_positions(axes, results)
    _draw_sizes(sizes, results, plain)
    try:
        figure.savefig(file)
    except OSError as error:
        raise MlxqError(f"Cannot write the plot {file}: {error.strerror}. Choose another file.") from error
