"""Times the operators beside eager PyTorch, torch.compile and the originals."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import os
import random
import re
import sys
from pathlib import Path

import torch

from benchmarks import abn, cubic, measure, network, point_cloud, prroi, report
from benchmarks.case import Case
from benchmarks.run import BASELINES, INTERFACES, OURS, Row, import_originals, run_case

_QUICK_ROWS = r"^abn 12x256.*fp32|^prroi AiATrack|^cubic \d+x64x"


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rows", default="", help="a regular expression over '<group> <row>'")
    add("--list", action="store_true", help="print the chosen rows and stop")
    add("--quick", action="store_true", help="one row for each operator, without torch.compile")
    add(
        "--implementations",
        "--contenders",
        nargs="+",
        choices=[*INTERFACES, *BASELINES],
        default=[OURS, *BASELINES],
    )
    add(
        "--originals",
        type=Path,
        help="the directory, such as site-packages, that has the originals",
    )
    add(
        "--random-shapes",
        "--unseen",
        type=int,
        default=12,
        help="how many shapes to draw at random",
    )
    add("--seed", type=int, default=0, help="of those shapes")
    add("--shrink", type=int, default=1, help="divide the batch sizes by this")
    add("--threads", type=int, help="for torch.set_num_threads")
    add("--seconds", type=float, default=0.2, help="to spend timing each implementation of a row")
    add("--wall", action="store_true", help="no kernel times: their profiler slows later launches")
    add("--json", type=Path, help="write every figure here")
    arguments = parser.parse_args(argv)
    if arguments.quick:
        arguments.rows = arguments.rows or _QUICK_ROWS
        arguments.implementations = [
            name for name in arguments.implementations if "compile" not in name
        ]
    return arguments


def select_cases(arguments: argparse.Namespace) -> list[Case]:
    cases = [
        case
        for part in (abn, prroi, cubic, point_cloud, network)
        for case in part.list_cases(arguments.shrink)
    ]
    rng = random.Random(arguments.seed)
    for index in range(arguments.random_shapes):
        size = 10 ** rng.uniform(-3, 1) / arguments.shrink  # From tiny to ten times the usual.
        cases.append((abn, prroi, cubic, point_cloud)[index % 4].make_random_case(rng, size))
    return [case for case in cases if re.search(arguments.rows, f"{case.group} {case.name}")]


def main(argv: list[str]) -> None:
    arguments = parse_arguments(argv)
    cases, device = select_cases(arguments), arguments.device
    if arguments.list:
        print("\n".join(f"{case.group} {case.name}" for case in cases))
        return
    originals = import_originals(arguments.originals) if arguments.originals else {}
    torch.set_num_threads(arguments.threads or torch.get_num_threads())
    torch.backends.cudnn.benchmark = True
    os.environ.setdefault("TRIOPS_BACKEND", "native")  # A fall-back must not pass for a kernel.
    # So that ATEN_CPU_CAPABILITY=avx2 holds back every implementation.
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        importlib.import_module("_triops_cpu").set_tuning_override("simd_level", 1)

    bandwidth = measure.get_copy_bandwidth(device)
    machine = f"{measure.describe_device(device)}, torch {torch.__version__}"
    rows: list[Row] = []
    profiles = device == "cuda" and not arguments.wall
    for case in cases:
        print(f"{len(rows) + 1}/{len(cases)} {case.group} {case.name}", file=sys.stderr)
        rows.append(
            run_case(
                case,
                arguments.implementations,
                originals,
                device,
                bandwidth,
                arguments.seconds,
                profiles,
            )
        )
        if arguments.json:
            figures = [dataclasses.asdict(row) for row in rows]
            summary = {"machine": machine, "copy_bytes_per_us": bandwidth, "rows": figures}
            report.write_json(arguments.json, summary)

    unit = "kernel µs, forward / with backward" if profiles else "wall µs"
    print(f"{machine}, copying at {bandwidth / 1000:.0f} GB/s. Times are {unit}.")
    for group in dict.fromkeys(row.group for row in rows):
        print(
            f"\n### {group}\n\n{report.format_table([row for row in rows if row.group == group])}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
