"""The published rows: a CSV file for each machine, in `benchmarks/results`."""

import csv
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "results"


@dataclass
class Result:
    suite: str
    case: str
    size: int
    ours: float
    unit: str
    peer: str
    ours_over_peer: float | None
    share_of_limit: float | None

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.suite, self.case, self.peer, self.size


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.3g}")


def from_json(row: dict[str, Any]) -> Result:
    share = row["floor"] / row["ours"] if row["floor"] else None
    size, ours, ratio, share = map(_rounded, [row["size"], row["ours"], row["ratio"], share])
    return Result(
        row["suite"], row["case"], int(size), ours, row["unit"], row["peer"], ratio, share
    )


def read(path: Path) -> list[Result]:
    with path.open(newline="") as file:
        _, *lines = csv.reader(file)
    return [
        Result(
            suite,
            case,
            int(size),
            float(ours),
            unit,
            peer,
            *(float(x) if x else None for x in rest),
        )
        for suite, case, size, ours, unit, peer, *rest in lines
    ]


def read_all() -> dict[str, list[Result]]:
    """By machine: the GPUs, and then the CPUs by their threads."""
    paths = sorted(
        FOLDER.glob("*.csv"), key=lambda it: (it.stem.startswith("cpu"), len(it.stem), it)
    )
    return {path.stem: read(path) for path in paths}


def update(machine: str, new: list[Result], whole_suites: bool) -> list[Result]:
    """Adds or replaces the rows given, and returns the other rows of their suites.

    Those stay, unless `whole_suites`.
    """
    path = FOLDER / f"{machine}.csv"
    rows = {row.key: row for row in (read(path) if path.exists() else [])}
    given, suites = {row.key: row for row in new}, {row.suite for row in new}
    older = [row for key, row in rows.items() if row.suite in suites and key not in given]
    for row in older if whole_suites else []:
        del rows[row.key]
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(field.name for field in fields(Result))
        writer.writerows(astuple(row) for _, row in sorted((rows | given).items()))
    return older
