"""The published figures are those of the results, and a lost row stays in sight."""

import json
import shutil
from importlib import import_module

import pytest

from support import ROOT


@pytest.fixture
def report(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(ROOT)
    return import_module("benchmarks.report.__main__")


def test_the_pages_show_the_results(report):
    for page in report.PAGES:
        assert report.rewritten(page.read_text(), report.results.read_all()) == page.read_text()


def test_new_rows_replace_only_their_suite_and_size(report, tmp_path, monkeypatch):
    folder = shutil.copytree(report.results.FOLDER, tmp_path / "results")
    (page := tmp_path / "page.md").write_text("<!-- Hash map -->\n\n| old |\n\nThe rest.\n")
    monkeypatch.setattr(report.results, "FOLDER", folder)
    monkeypatch.setattr(report, "PAGES", [page])
    monkeypatch.setattr(report, "CHART", tmp_path / "chart.png")
    before = report.results.read_all()

    row = {"suite": "hashmap", "case": "erase", "size": 10**6, "ours": 2.0, "unit": "ms"}
    for peer, ratio in [("fast", 4.0), ("slow", 0.1)]:
        rows = [row | {"peer": peer, "ratio": ratio, "floor": None}]
        (tmp_path / peer).write_text(json.dumps({"rows": rows}))
    monkeypatch.setattr("sys.argv", ["", f"h100={tmp_path}/fast", f"h100={tmp_path}/slow"])
    report.main()

    after = report.results.read_all()
    others = [row for row in before["h100"] if (row.suite, row.size) != ("hashmap", 10**6)]
    assert [row for row in after["h100"] if row.peer not in ["fast", "slow"]] == others
    assert after | {"h100": []} == before | {"h100": []}
    line = next(line for line in page.read_text().splitlines() if "H100 | erase" in line)
    assert "fast" in line and "slow" not in line and "| **0.25** |" in line
    assert page.read_text().endswith("|\n\nThe rest.\n") and (tmp_path / "chart.png").exists()
