"""Timing, and the rows that benchmarks report."""

import ctypes
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

# A device-to-device copy, counting bytes read and written.
H100_BYTES_PER_MS = 3.0e9


def is_h100(device: str) -> bool:
    return device == "cuda" and "H100" in torch.cuda.get_device_name()


@dataclass
class Row:
    """One measurement of ours beside a peer's. Lower is better for both."""

    case: str
    size: int
    ours: float
    peer: str = ""
    theirs: float | None = None
    unit: str = "ms"
    # The time that the hardware's limit allows, where that is known.
    floor: float | None = None

    @property
    def ratio(self) -> float | None:
        return self.ours / self.theirs if self.theirs else None


def median_ms(
    call: Callable[[], object],
    device: str,
    prepare: Callable[[], object] = lambda: None,
    budget_s: float = 0.25,
) -> float:
    """The median wall time of whole calls, with the device idle before and after each.

    `prepare` runs untimed before each call. After a warm-up, calls repeat 3 to 101 times, until
    the budget is spent.
    """
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    prepare()
    call()
    times: list[float] = []
    deadline = time.perf_counter() + budget_s
    while len(times) < 3 or (len(times) < 101 and time.perf_counter() < deadline):
        prepare()
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def once_ms(call: Callable[[], Any], device: str) -> tuple[float, Any]:
    """The wall time and the result of one call, for a peer that takes seconds."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return 1e3 * (time.perf_counter() - start), result


def peak_mib(call: Callable[[], object], device: str) -> float:
    """The most memory that a call holds at once, beyond what was held before it."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def status_kib(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    # The process's own peak, which also counts what Rust allocates. Freed memory would hide some.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_kib("VmRSS")
    call()
    return (status_kib("VmHWM") - before) / 2**10


def note_absent(what: str) -> None:
    print(f"skipped: {what}", file=sys.stderr)


def load_cloud(name: str) -> torch.Tensor | None:
    """A real cloud from the reference data, or None where that is absent."""
    folder = Path(os.environ.get("SPATIAL_HASH_DATA", Path(__file__).parents[2] / "shared/data"))
    path = folder / "clouds" / f"{name}.npy"
    if not path.exists():
        note_absent(f"{name}, since SPATIAL_HASH_DATA does not hold it")
        return None
    return torch.from_numpy(np.load(path))


def tile(cloud: torch.Tensor, count: int) -> torch.Tensor:
    """`count` points: copies of the cloud side by side in x and y, each in its own point order."""
    finite = cloud[cloud.isfinite().all(dim=1)]
    pitch = (finite.amax(dim=0) - finite.amin(dim=0)).ceil() + 1
    copy = torch.arange(-(-count // len(cloud)), device=cloud.device)
    side = int(len(copy) ** 0.5) + 1
    steps = torch.stack([copy % side, copy // side, torch.zeros_like(copy)], dim=1)
    return (cloud + (steps * pitch)[:, None]).reshape(-1, 3)[:count].contiguous()
