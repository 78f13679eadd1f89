"""Rewrites the tables and the chart of docs/performance*.md from benchmark results.

    python -m benchmarks.report NAME=results.json ...

A line `<!-- NAME suite ... -->` in a page is followed by the table of those suites' rows in the
results called NAME. The results called `h100` also give the chart.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "images/performance.png"
CHART_PEERS = {"cuCollections": 16_000_000, "Warp": 1_000_000}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def size_name(size: int) -> str:
    if size >= 10**6:
        return f"{size / 10**6:.3g}M"
    return f"{size / 10**3:.3g}k" if size >= 1000 else str(size)


def cell(row: dict) -> str:
    text = number(row["ours"]) + ("" if row["unit"] == "ms" else f" {row['unit']}")
    if (ratio := row["ratio"]) is not None:
        shown = f"{ratio:.2f}" if ratio >= 0.095 else f"{ratio:.2g}"
        text += f" · **{shown}**" if ratio > 1 else f" · {shown}"
    if row["floor"]:
        share = row["floor"] / row["ours"]
        text += f" · {share:.0%}" if share >= 0.01 else " · <1%"
    return text


def table(rows: list[dict]) -> str:
    """A column for each size that most cases have; any other size is named in its cell."""
    lines = defaultdict(dict)
    for row in rows:
        lines[row["case"], row["peer"]][row["size"]] = row
    sizes = sorted({size for line in lines.values() if len(line) > 1 for size in line})
    has_other = any(line.keys() - sizes for line in lines.values())
    header = ["case", "beside", *map(size_name, sizes), *["size: result"] * has_other]
    body = []
    for (case, peer), line in lines.items():
        cells = [cell(line[size]) if size in line else "" for size in sizes]
        other = [f"{size_name(size)}: {cell(line[size])}" for size in line.keys() - sizes]
        body.append([case, peer, *cells, *other, *[""] * (has_other and not other)])
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def draw_chart(rows: list[dict]) -> None:
    figure, panels = plt.subplots(1, len(CHART_PEERS), figsize=(12, 4), layout="constrained")
    for panel, (peer, size) in zip(panels, CHART_PEERS.items(), strict=True):
        chosen = [row for row in rows if row["peer"] == peer and row["size"] == size]
        speedups = [1 / row["ratio"] for row in chosen]
        colours = ["#2a7ab0" if speedup >= 1 else "#d1793a" for speedup in speedups]
        bars = panel.barh([row["case"] for row in chosen], speedups, color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xlabel(f"times as fast as {peer}; H100, {size_name(size)}")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.15)
        panel.invert_yaxis()
    figure.savefig(CHART, dpi=110)


def main() -> None:
    results = defaultdict(list)
    for argument in sys.argv[1:]:
        name, path = argument.split("=", 1)
        results[name] += json.loads(Path(path).read_text())["rows"]

    def rewrite(match: re.Match) -> str:
        name, *suites = match[1].split()
        rows = [row for row in results.get(name, []) if row["suite"] in suites]
        return f"<!-- {match[1]} -->\n{table(rows)}" if rows else match[0]

    for page in DOCS.glob("performance*.md"):
        page.write_text(re.sub(r"<!-- (.+) -->\n(?:\|.*\n)*", rewrite, page.read_text()))
    if set(CHART_PEERS) <= {row["peer"] for row in results["h100"]}:
        draw_chart(results["h100"])


if __name__ == "__main__":
    main()
