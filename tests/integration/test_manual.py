"""The manual's figures are those of the committed results."""

import dataclasses

import pytest

from benchmarks import manual, report
from benchmarks.run import Row


def test_the_tables_are_up_to_date():
    page = (manual.DOCS_DIRECTORY / "performance.md").read_text(encoding="utf-8")
    assert page == manual.render_page(manual.DOCS_DIRECTORY), "run python -m benchmarks.manual"


def test_a_speedup_is_over_the_fastest_peer():
    times = [{"ours": 1, "eager": 2, "roi_align": 1}, {"ours": 3, "eager": 99, "compile": 24}]
    assert report.format_mean_speedup(times) == "4.00 / 2.00"


def test_tables_and_charts_from_results(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "results").mkdir()
    rows = [
        dataclasses.asdict(Row("cubic", name, (0, 0), wall=figures, memory=figures))
        for name, figures in (("a", {"ours": 40, "eager": 20}), ("b", {"ours": 3, "eager": 96}))
    ]
    forms = {"eager": 30, "fused": 20}
    network = {form: {"wall": time, "kernel": time, "memory": 7} for form, time in forms.items()}
    results = dict.fromkeys(manual.TIME_KINDS, rows) | {"networks-gpu": [("resnet50", network)]}
    for name, each in results.items():
        report.write_json(tmp_path / f"results/{name}.json", {"machine": "a GPU", "rows": each})
    expected_lines = {
        "summary": "| cubic sampling | 4.00 / 0.50 |  | 4.00 / 0.50 |",
        "cubic sampling": "| b | 3.0 |  | 96.0 |  |  | 32.00 | 3.0 vs 96.0 | 32.00 |",
        "wall times": "| a | 40.0 | 20.0 | 40.0 vs 20.0 |",
        "slow cases": "| cubic a | CPU | 40.0 vs 20.0 | eager | 0.50 |",
        "GPU networks": "| resnet50 | 30.0 / 30.0 / 7.0 | 20.0 / 20.0 / 7.0 |",
        "network summary": "| fused | eager | wall | 1.50 / 1.50 |  |  |",
    }
    page = tmp_path / "performance.md"
    page.write_text(
        "".join(f"<!-- generated: {name} -->\n| stale |\n\n" for name in expected_lines)
    )
    manual.update_manual(tmp_path)

    lines = page.read_text(encoding="utf-8").splitlines()
    assert set(expected_lines.values()) <= set(lines) and "| stale |" not in lines
    chart = (tmp_path / "speed.svg").read_text(encoding="utf-8")
    assert chart.count("4.0\N{MULTIPLICATION SIGN}") == 2
    assert ">fused<" in (tmp_path / "networks.svg").read_text(encoding="utf-8")
