"""The tables of the README and of docs/performance.md, in Markdown."""

import math
import re

from .lines import COSTS, JOBS, THREADS, beside_ourselves, beside_rivals
from .results import Result

Machines = dict[str, list[Result]]

# A size counts in the column that is nearest to it.
SIZES = {"10k": 10**4, "100k": 10**5, "1M": 10**6, "10M": 10**7}
VERSIONS = {
    "cuCollections": "of RAFT 25.12",
    "fpsample": "0.3.3",
    "Open3D": "0.20",
    "scikit-learn": "1.9",
    "SciPy": "1.17",
    "spconv": "2.3.8",
    "vesin": "0.7.0",
    "Warp": "1.5.1",
}
# The README's lines. Each sums up these of the page.
HEADLINES = {
    "insert keys": ["insert random keys", "insert a scan's voxels"],
    "find keys, or their 27 neighbours": ["find", "find 27 neighbours"],
    "erase keys": ["erase"],
    "every neighbour in a radius": [
        "`radius_search`, uniform",
        "`radius_search`, scans",
        "`HashGrid`",
    ],
    "the 32 nearest in a radius": ["`radius_knn`"],
    "the k nearest": ["`knn`"],
    "periodic lists": [
        "`neighbor_list`, half",
        "`neighbor_list`, full",
        "`neighbor_list`, 256 small cells",
    ],
    "your own sum over neighbours": ["`NeighborReduce`", "`NeighborReduce` step"],
    "farthest point sampling": ["`farthest_points`", "`farthest_points`, 32 clouds"],
    "voxelize": ["`voxelize`"],
    "kernel maps": ["`kernel_map`, submanifold", "`kernel_map`, strided"],
}


def machine_name(machine: str) -> str:
    threads = machine.removeprefix("cpu")
    return machine.upper() if threads == machine else f"{threads} thread{'s' * (threads != '1')}"


def speedups(rows: list[Result]) -> list[float]:
    return [1 / row.ours_over_peer for row in rows]


def headlines(machines: Machines, on_cpu: bool) -> dict[str, list[Result]]:
    chosen = [
        beside_rivals(rows) for name, rows in machines.items() if name.startswith("cpu") == on_cpu
    ]
    return {
        headline: [row for groups in chosen for line in lines for row in groups[line]]
        for headline, lines in HEADLINES.items()
    }


def _number(value: float) -> str:
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def _speedup(value: float) -> str:
    # A loss is not rounded up to a draw.
    return f"**{_number(min(value, 0.99))}**" if value < 1 else _number(value)


def _span(values: list[float], show=_number) -> str:
    return "–".join(dict.fromkeys(map(show, [min(values), max(values)]))) if values else ""  # noqa: RUF001


def _peers(rows: list[Result]) -> str:
    return "; ".join(sorted({row.peer for row in rows}))


def _peers_with_versions(rows: list[Result]) -> str:
    names = {
        re.sub(r", half list|'s tape| cKDTree|(?<=HashSet's table), recorded", "", row.peer)
        for row in rows
    }
    text = "; ".join(sorted(names))
    return re.sub("|".join(VERSIONS), lambda name: f"{name[0]} {VERSIONS[name[0]]}", text)


def _column(row: Result) -> str:
    return min(SIZES, key=lambda name: abs(math.log(SIZES[name] / row.size)))


def _markdown(header: list[str], body: list[list[str]]) -> str:
    used = [at for at in range(len(header)) if any(line[at] for line in body)]
    lines = [header, ["---"] * len(header), *body]
    return "".join(f"| {' | '.join(line[at] for at in used)} |\n" for line in lines)


def _job(lines: list[str], machines: Machines) -> str:
    body = []
    for machine, results in machines.items():
        groups = beside_rivals(results)
        for line in filter(groups.get, lines):
            columns = {
                name: [row for row in groups[line] if _column(row) == name] for name in SIZES
            }
            ratios = [_span(speedups(rows), _speedup) for rows in columns.values()]
            times = _span([row.ours for row in columns["1M"]])
            body.append([machine_name(machine), line, _peers(groups[line]), *ratios, times])
    return _markdown(["on", "call", "beside", *SIZES, "our ms at 1M"], body)


def _costs(machines: Machines) -> str:
    groups = [beside_ourselves(rows) for rows in machines.values()]
    body = [
        [line, *(_span([row.ours_over_peer for row in each.get(line, [])]) for each in groups)]
        for line in [*COSTS, THREADS]
    ]
    return _markdown(
        ["what", *map(machine_name, machines)], [line for line in body if any(line[1:])]
    )


def _summary(machines: Machines) -> str:
    body = [[headline] for headline in HEADLINES]
    for on_cpu in [False, True]:
        for line, rows in zip(body, headlines(machines, on_cpu).values(), strict=True):
            line += [_span(speedups(rows), _speedup), _peers_with_versions(rows)]
    return _markdown(["job", "GPU", "beside", "CPU", "beside"], body)


def tables(machines: Machines) -> dict[str, str]:
    """Each by the name in the comment that it follows."""
    jobs = {job: _job(list(lines), machines) for job, lines in JOBS.items()}
    return jobs | {"Costs": _costs(machines), "Summary": _summary(machines)}
