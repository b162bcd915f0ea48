"""Runs every Python sample in the README and the docs."""

import re

import pytest

from tests.support import ROOT


def find_samples(page):
    return re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if find_samples(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run(cpu, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in find_samples(page):
        exec(compile(sample, str(page), "exec"), names)


def test_links_between_pages_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
