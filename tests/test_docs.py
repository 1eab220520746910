import re
from pathlib import Path

import pytest

from brgemm.isa.capabilities import TABLE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_manual_has_the_capability_table():
    rows = (
        [row.src, row.weights, row.accumulator, ", ".join(row.outputs), "<br>".join(map(str, row.ways))]
        for row in TABLE.values()
    )
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    assert f"|---|\n{table}\n" in (ROOT / "docs/types.md").read_text(), f"docs/types.md should have:\n{table}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_example_runs(capsys):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1], names)
    assert names["y"].shape == (len(names["src"]), len(names["wei"]))
    assert "packed" in capsys.readouterr().out


def test_the_example_of_a_cache_runs(capsys):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/attention.md").read_text(), re.DOTALL)[1], names)
    assert names["y"] == pytest.approx(1, rel=1e-5)
    assert capsys.readouterr().out == "22\n"


def test_the_example_of_a_program_runs(capsys):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/programs.md").read_text(), re.DOTALL)[1], names)
    assert names["y"] == pytest.approx(1 + 256 * 64 * 64, rel=1e-5)
    assert "+ gate" in capsys.readouterr().out
