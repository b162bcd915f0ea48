"""Formats results as Markdown tables and as JSON."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.run import BASELINES, INTERFACES, OURS, Row

PEERS = (*BASELINES, "cKDTree")
# For each network and form, the "wall" and "kernel" milliseconds and the "memory" in MiB.
NetworkResults = Mapping[str, Mapping[str, Mapping[str, float]]]


def write_json(path: Path, results: Mapping[str, Any]) -> None:
    """With four significant digits, and a line for each of results["rows"]."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    rows = rounded.pop("rows")
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.write_text(f'{json.dumps(rounded)[:-1]}, "rows": [\n{lines}\n]}}\n')


def format_number(value: float | None) -> str:
    return "" if not value else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def format_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def get_times(row: Row) -> dict[str, float]:
    """What the ratios compare: kernel time where the row has it, and otherwise wall time."""
    return {name: pair[1] for name, pair in row.kernel.items()} or row.wall


def get_best_peer(measured: Mapping[str, float]) -> str | None:
    return min((name for name in PEERS if name in measured), key=measured.__getitem__, default=None)


def compute_speedup(measured: Mapping[str, float], interface: str = OURS) -> float | None:
    """The fastest peer's time over ours."""
    peer = get_best_peer(measured)
    return measured[peer] / measured[interface] if peer and interface in measured else None


def format_speedup(measured: Mapping[str, float]) -> str:
    ratio = compute_speedup(measured)
    return f"{ratio:.2f}" if ratio else ""


def format_mean_speedup(times: Iterable[Mapping[str, float]], interface: str = OURS) -> str:
    """The geometric mean and the lowest."""
    ratios = [ratio for each in times if (ratio := compute_speedup(each, interface))]
    return f"{statistics.geometric_mean(ratios):.2f} / {min(ratios):.2f}" if ratios else ""


def format_times(row: Row, name: str) -> str:
    if name in row.kernel:
        return " / ".join(map(format_number, dict.fromkeys(row.kernel[name])))
    return format_number(row.wall.get(name))


def format_comparison(measured: Mapping[str, float]) -> str:
    """Our figure, beside the best peer's."""
    names = (name for name in (OURS, get_best_peer(measured)) if name in measured)
    return " vs ".join(format_number(measured[name]) or "0" for name in names if name)


def _format_summaries(rows: Sequence[Row]) -> Iterator[str]:
    kinds = {"wall": [row.wall for row in rows]}
    if rows[0].kernel:
        kinds["kernel"] = [get_times(row) for row in rows]
    for interface, (kind, times) in itertools.product(INTERFACES, kinds.items()):
        if summary := format_mean_speedup(times, interface):
            yield f"- {interface}, {kind} time, geometric mean / lowest speed-up: {summary}"
    for row in rows:
        for name, reason in row.skipped.items():
            yield f"- Skipped in {row.name}: {name} ({reason})"


def format_table(rows: Sequence[Row]) -> str:
    """Every figure of one group's rows."""
    names = list(dict.fromkeys(name for row in rows for name in row.wall))
    table = format_markdown(
        ["row", *names, "bandwidth bound", "speed-up", "wall", "peak MiB"],
        (
            [
                row.name,
                *(format_times(row, name) for name in names),
                format_number(row.bandwidth_bound[1]),
                format_speedup(get_times(row)),
                format_comparison(row.wall),
                format_comparison(row.memory),
            ]
            for row in rows
        ),
    )
    return "\n".join([table, "", *_format_summaries(rows)])


def format_network_table(networks: NetworkResults) -> str:
    def format_cell(figures: Mapping[str, float]) -> str:
        keys = (key for key in ("wall", "kernel", "memory") if key in figures)
        return " / ".join(format_number(figures[key]) for key in keys)

    forms = list(dict.fromkeys(itertools.chain.from_iterable(networks.values())))
    return format_markdown(
        ["network", *forms],
        (
            [name, *(format_cell(results.get(form, {})) for form in forms)]
            for name, results in networks.items()
        ),
    )
