"""Publishes benchmark results: python -m benchmarks.report h100=a.json h100=b.json cpu16=c.json

A machine is a GPU's name, or `cpu` and a number of threads. A row given replaces the one in
`benchmarks/results` that has its suite, case, peer and size. The tables and the chart are then
written from all rows.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

from . import results
from .tables import HEADLINES, Machines, headlines, speedups, tables

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]
CHART = ROOT / "docs/images/performance.png"


def rewritten(page: str, machines: Machines) -> str:
    """The page, with the table NAME after each line `<!-- NAME -->`."""
    named = tables(machines)
    return re.sub(r"(<!-- (.+) -->\n\n)(?:\|.*\n)*", lambda it: it[1] + named[it[2]], page)


def draw_chart(machines: Machines) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), sharey=True, layout="constrained")
    for panel, name in zip(panels, ["GPU", "CPU"], strict=True):
        for place, rows in enumerate(headlines(machines, name == "CPU").values()):
            ratios = speedups(rows)
            colours = ["#2a7ab0" if ratio >= 1 else "#d1793a" for ratio in ratios]
            panel.scatter(ratios, [place] * len(ratios), c=colours, alpha=0.6, linewidths=0)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=name, xscale="log", xlabel="times as fast as the fastest peer")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set_yticks(range(len(HEADLINES)), list(HEADLINES))
        panel.grid(axis="y", color="0.92")
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(CHART, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="*", metavar="MACHINE=JSON")
    parser.add_argument("--whole-suites", action="store_true", help="drop their other rows")
    options = parser.parse_args()
    measured = defaultdict(list)
    for argument in options.files:
        machine, _, path = argument.partition("=")
        if not Path(path).is_file():
            parser.error(f"expected a machine, = and a file, got {argument}")
        measured[machine] += map(results.from_json, json.loads(Path(path).read_text())["rows"])
    fate = "dropped" if options.whole_suites else "kept"
    for machine, rows in measured.items():
        for row in results.update(machine, rows, options.whole_suites):
            print(f"{machine}: {fate} the older row {row.key}")

    machines = results.read_all()
    for page in PAGES:
        page.write_text(rewritten(page.read_text(), machines))
    draw_chart(machines)


if __name__ == "__main__":
    main()
