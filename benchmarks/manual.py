"""Rewrites the tables of docs/performance.md, and draws the charts, from docs/results."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.case import NO_READ
from benchmarks.fusion import UNTUNED_NETWORKS
from benchmarks.report import NetworkResults, format_markdown, get_times
from benchmarks.run import BASELINES, INTERFACES, OURS, OURS_FUNCTION, Row

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# For each table of an operator, the title of each of its groups of rows.
OPERATOR_GROUPS = {
    "batch norm": {
        "abn": "batch norm, contiguous",
        "abn-channels-last": "batch norm, channels-last",
        "abn-fused": "batch norm with a residual, SiLU, GELU or Hardswish",
        "abn-more": "batch norm, other modes and shapes",
    },
    "PrRoI pooling": {"prroi": "PrRoI pooling", "prroi-more": "PrRoI pooling, other shapes"},
    "cubic sampling": {"cubic": "cubic sampling", "cubic-more": "cubic sampling, other shapes"},
    "point clouds": {
        "chamfer": "Chamfer distance",
        "chamfer-more": "Chamfer distance, small clouds",
        "gridding": "gridding",
    },
}
RANDOM_GROUPS = {
    "random-abn": "batch norm",
    "random-prroi": "PrRoI pooling",
    "random-cubic": "cubic sampling",
    "random-chamfer": "Chamfer distance",
}
# The prefixes of the files that hold each kind of time.
TIME_KINDS = {"kernel": "GPU kernel time", "wall": "GPU wall time", "cpu": "CPU"}
NETWORK_TABLES = {"GPU networks": "networks-gpu", "CPU networks": "networks-cpu"}
# A slow case has a lower speed-up than this, over a peer that takes at least this long.
MAX_SLOW_SPEEDUP, MIN_PEER_MICROSECONDS = 0.9, 20
# A form of a network, its peer, and the figure that is compared.
NETWORK_COMPARISONS = (
    ("fused", "eager", "wall"),
    ("fused", "eager", "kernel"),
    ("fused, save_memory", "eager", "wall"),
    ("fused, save_memory", "eager", "memory"),
    ("triops", "compile", "wall"),
    ("triops", "compile", "kernel"),
    ("triops, save_memory", "compile, budget", "wall"),
    ("triops, save_memory", "compile, budget", "memory"),
)
Runs = Mapping[str, Sequence[Row]]


def read_results(docs_directory: Path, prefix: str) -> tuple[str, list[Any]]:
    """The machine and the rows of the files whose names start with `prefix`."""
    paths = sorted(docs_directory.glob(f"results/{prefix}*.json"))
    runs = [json.loads(path.read_text()) for path in paths]
    machines = sorted({run["machine"] for run in runs})
    if len(machines) > 1:
        raise ValueError(f"results/{prefix}*.json: expected one machine, got {machines}")
    return "".join(machines), [row for run in runs for row in run["rows"]]


def _select_group(rows: Sequence[Row], group: str) -> list[Row]:
    return [row for row in rows if row.group == group]


def _format_summary(runs: Runs) -> str:
    subjects = [
        (title, group, OURS) for each in OPERATOR_GROUPS.values() for group, title in each.items()
    ]
    subjects[2:2] = [(f"{title}, `{NO_READ}`", group, NO_READ) for title, group, _ in subjects[:2]]
    subjects += [
        (f"random shapes: {title}, {name}", group, interface)
        for group, title in RANDOM_GROUPS.items()
        for name, interface in (("the original's API", OURS), ("function", OURS_FUNCTION))
    ]

    def format_cells(group: str, interface: str) -> Iterator[str]:
        for kind, rows in runs.items():
            if kind == "wall" and group not in RANDOM_GROUPS:
                yield ""  # That run has only a few of the group's rows.
            else:
                yield report.format_mean_speedup(
                    map(get_times, _select_group(rows, group)), interface
                )

    lines = ([title, *format_cells(group, interface)] for title, group, interface in subjects)
    header = ["rows", *(TIME_KINDS[kind] for kind in runs)]
    return format_markdown(header, (cells for cells in lines if any(cells[1:])))


def _format_operator(runs: Runs, groups: Mapping[str, str]) -> str:
    names = (OURS, *BASELINES)
    lines = []
    for group in groups:
        cpu_rows = _select_group(runs["cpu"], group)
        for index, row in enumerate(_select_group(runs["kernel"], group)):
            lines.append(
                [
                    row.name,
                    *(report.format_times(row, name) for name in names),
                    report.format_number(row.bandwidth_bound[1]),
                    report.format_speedup(get_times(row)),
                    report.format_comparison(row.memory),
                    report.format_speedup(cpu_rows[index].wall) if cpu_rows else "",
                ]
            )
    return format_markdown(["row", *names, "bound", "speed-up", "peak MiB", "CPU speed-up"], lines)


def _format_wall_times(runs: Runs) -> str:
    rows = [row for row in runs["wall"] if row.group not in RANDOM_GROUPS]
    names = list(dict.fromkeys(name for row in rows for name in row.wall))
    return format_markdown(
        ["row", *names, "peak MiB"],
        (
            [
                row.name,
                *(report.format_times(row, name) for name in names),
                report.format_comparison(row.memory),
            ]
            for row in rows
        ),
    )


def _format_slow_cases(runs: Runs) -> str:
    lines = []
    for kind, rows in runs.items():
        for row in rows:
            times = get_times(row)
            times = times | {OURS: max(times[name] for name in INTERFACES if name in times)}
            peer = report.get_best_peer(times)
            if peer and MIN_PEER_MICROSECONDS <= times[peer] < MAX_SLOW_SPEEDUP * times[OURS]:
                cells = report.format_comparison(times), peer, report.format_speedup(times)
                lines.append([f"{row.group} {row.name}", TIME_KINDS[kind], *cells])
    lines.sort(key=lambda cells: cells[-1])
    return format_markdown(["row", "measure", "µs", "peer", "speed-up"], lines)


def _format_network_summary(networks: NetworkResults) -> str:
    def format_mean(names: Sequence[str], form: str, peer: str, key: str) -> str:
        compared = [it for name, it in networks.items() if name in names and {form, peer} <= {*it}]
        ratios = [results[peer][key] / results[form][key] for results in compared]
        return f"{statistics.geometric_mean(ratios):.2f} / {min(ratios):.2f}" if ratios else ""

    inference = [name for name in networks if "inference" in name]
    training = [name for name in networks if name not in (*inference, *UNTUNED_NETWORKS)]
    return format_markdown(
        ["form", "peer", "figure", "training", "untuned networks", "inference"],
        (
            [
                *each,
                *(format_mean(names, *each) for names in (training, UNTUNED_NETWORKS, inference)),
            ]
            for each in NETWORK_COMPARISONS
        ),
    )


def _read_runs(docs_directory: Path) -> Runs:
    """The rows of each kind of time that has results."""
    runs = {kind: read_results(docs_directory, kind)[1] for kind in TIME_KINDS}
    return {kind: [Row(**row) for row in rows] for kind, rows in runs.items() if rows}


def _format_table(docs_directory: Path, name: str) -> str:
    if name in NETWORK_TABLES:
        networks = read_results(docs_directory, NETWORK_TABLES[name])[1]
        return report.format_network_table(dict(networks))
    if name == "network summary":
        return _format_network_summary(dict(read_results(docs_directory, "networks-gpu")[1]))
    runs = _read_runs(docs_directory)
    if name in OPERATOR_GROUPS:
        return _format_operator(runs, OPERATOR_GROUPS[name])
    formatters = {
        "summary": _format_summary,
        "wall times": _format_wall_times,
        "slow cases": _format_slow_cases,
    }
    return formatters[name](runs)


def render_page(docs_directory: Path) -> str:
    """performance.md, with the table after each `<!-- generated: name -->` line replaced."""
    return re.sub(
        r"(<!-- generated: (.+) -->\n)(\|.*\n)*",
        lambda match: f"{match[1]}{_format_table(docs_directory, match[2])}\n",
        (docs_directory / "performance.md").read_text(encoding="utf-8"),
    )


def update_manual(docs_directory: Path) -> None:
    """Rewrite the page, and draw each chart that has results."""
    from benchmarks import chart

    (docs_directory / "performance.md").write_text(render_page(docs_directory), encoding="utf-8")
    machine, networks = read_results(docs_directory, "networks-gpu")
    if networks:
        title = f"ResNet-50 training step, batch 128, bf16, channels-last. {machine}"
        chart.draw_network(title, dict(networks)["resnet50"], docs_directory / "networks.svg")
    machine, rows = read_results(docs_directory, "kernel")
    if rows:
        chart.draw_operators(machine, [Row(**row) for row in rows], docs_directory / "speed.svg")


if __name__ == "__main__":
    update_manual(DOCS_DIRECTORY)
