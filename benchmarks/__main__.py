"""Times this library beside the peers that are installed: `python -m benchmarks --help`.

Each module of `benchmarks/suites` has `run(device, sizes)`, which checks that the answers agree
and yields rows. `sizes` is None for the suite's own.
"""

import argparse
import dataclasses
import importlib
import json
import os
import pkgutil
import platform
from pathlib import Path

import torch

from . import suites
from .harness import Row

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def format_row(row: Row) -> str:
    line = f"{row.case:<46}{row.size:>12,}{row.ours:>11.4g} {row.unit:<6}"
    if row.ratio is None:
        return line
    verdict = "  we lose" if row.ratio > 1 else ""
    return f"{line}{row.peer:<30}{row.theirs:>10.4g}{row.ratio:>11.3f}{verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--sizes", type=int, nargs="+", help="numbers of keys or points")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--json", type=Path, default=Path("out/benchmarks.json"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(options.threads)

    cpu = f"{platform.machine()}, {options.threads} of {os.cpu_count()} threads"
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu
    print(f"{hardware}; torch {torch.__version__}")
    print(
        f"{'case':<46}{'size':>12}{'ours':>11} {'':<6}{'peer':<30}{'theirs':>10}{'ours/peer':>11}"
    )
    rows = []
    for name in options.suites or SUITES:
        torch.manual_seed(0)
        for row in importlib.import_module(f"{suites.__name__}.{name}").run(device, options.sizes):
            print(format_row(row), flush=True)
            rows.append({"suite": name, **dataclasses.asdict(row), "ratio": row.ratio})

    options.json.parent.mkdir(parents=True, exist_ok=True)
    report = {"hardware": hardware, "torch": torch.__version__, "rows": rows}
    options.json.write_text(json.dumps(report, indent=1))
    print(f"wrote {options.json}")


if __name__ == "__main__":
    main()
