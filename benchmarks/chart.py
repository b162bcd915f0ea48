"""The charts of the manual."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import get_times
from benchmarks.run import OURS, Row

SUBJECTS = {
    "in-place ABN": ("abn", "abn-channels-last"),
    "PrRoI pooling": ("prroi",),
    "cubic sampling": ("cubic",),
    "Chamfer distance": ("chamfer",),
}
IMPLEMENTATIONS = {
    OURS: ("triops", "#0969da"),
    "compile": ("torch.compile", "#e69f00"),
    "eager": ("eager PyTorch", "#57606a"),
    "original": ("the original", "#afb8c1"),
}


def draw_bars(axes: Axes, figures: Mapping[str, Sequence[Mapping[str, float]]]) -> None:
    """For each subject and implementation, the geometric mean of its figure over ours."""
    for offset, (name, (label, color)) in enumerate(IMPLEMENTATIONS.items()):
        means = {
            5 * index + offset: statistics.geometric_mean(row[name] / row[OURS] for row in rows)
            for index, rows in enumerate(figures.values())
            if all(name in row for row in rows)
        }
        bars = axes.barh(list(means), list(means.values()), 0.9, color=color, label=label)
        axes.bar_label(bars, fmt="{:.1f}\N{MULTIPLICATION SIGN}", padding=3, fontsize=9)
    axes.set_yticks([5 * index + 1.5 for index in range(len(figures))], list(figures))
    axes.set_xticks([])
    axes.margins(x=0.15)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def save_figure(figure: Figure, path: Path) -> None:
    """The same figure gives the same bytes, and an SVG keeps its text as text."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "triops"}):
        figure.savefig(path, metadata={"Date": None})


def draw_network(title: str, results: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Step time against peak memory, with a point for each form."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for form, figures in results.items():
        point = figures["memory"], figures["wall"]
        is_peer = form.startswith(("eager", "compile"))
        axes.scatter(*point, color=IMPLEMENTATIONS["eager" if is_peer else OURS][1])
        # Our forms with and without Inductor nearly coincide.
        rise = -3 if is_peer else -11 if form.startswith("triops") else 4
        axes.annotate(form, point, (6, rise), textcoords="offset points", fontsize=9)
    axes.set(xlabel="peak memory, MiB", ylabel="step time, ms")
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(0.2)
    axes.spines[["top", "right"]].set_visible(False)
    save_figure(figure, path)


def draw_operators(machine: str, rows: Sequence[Row], path: Path) -> None:
    subjects = {
        subject: chosen
        for subject, groups in SUBJECTS.items()
        if (chosen := [row for row in rows if row.group in groups])
    }

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    draw_bars(speed, {name: [get_times(row) for row in each] for name, each in subjects.items()})
    draw_bars(memory, {name: [row.memory for row in each] for name, each in subjects.items()})
    speed.invert_yaxis()
    speed.set_title("Time, forward and backward", loc="left")
    memory.set_title("Peak memory", loc="left")
    speed.legend(frameon=False, loc="upper right")
    figure.supxlabel(f"Relative to triops: shorter is better. {machine}", fontsize=9)
    save_figure(figure, path)
