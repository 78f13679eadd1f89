"""``python -m spatial_hash`` prints versions and devices, and checks the install on each device."""

import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from . import HashMap, __version__, radius_search
from ._library import LIBRARIES, native


def _check_map(device: torch.device) -> None:
    keys = torch.arange(3000, dtype=torch.int32, device=device).view(1000, 3)
    values = torch.arange(1000, device=device)
    squares = HashMap(16, torch.int32, 3, torch.int64, (), device)
    squares.insert(keys, values**2)
    squares.erase(keys[500:])
    if not torch.equal(squares.lookup(keys, -1), (values**2).where(values < 500, -1)):
        raise RuntimeError("a hash map gave wrong values")


def _check_search(device: torch.device) -> None:
    points = torch.cartesian_prod(*[torch.arange(8.0, device=device)] * 3)
    within = (points[:, None] - points).square().sum(dim=2) < 1.5**2
    found = radius_search(points, 1.5, sort="index")
    if not torch.equal(found.index.long(), within.nonzero()[:, 1]):
        raise RuntimeError("a search gave wrong neighbours")


def _check(device: torch.device) -> str:
    _check_map(device)
    _check_search(device)
    if device.type == "cpu":
        return f"ok ({platform.machine()}, {torch.get_num_threads()} threads)"
    major, minor = torch.cuda.get_device_capability(device)
    return f"ok ({torch.cuda.get_device_name(device)}, sm_{major}{minor})"


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"{name:<14}{check()}")
    except RuntimeError as error:
        print(f"{name:<14}FAILED: {error}")
        return False
    return True


def _main() -> int:
    print(f"{'spatial_hash':<14}{__version__}, in {Path(__file__).parent}")
    print(f"{'python':<14}{platform.python_version()}")
    print(f"{'torch':<14}{torch.__version__} (built for {', '.join(LIBRARIES)})")
    checks = {"cpu": partial(_check, torch.device("cpu"))}
    if torch.cuda.is_available():
        _report("NVRTC", lambda: "{}.{}".format(*native.nvrtc_version()))
        for index in range(torch.cuda.device_count()):
            checks[f"cuda:{index}"] = partial(_check, torch.device("cuda", index))
    passed = [_report(name, check) for name, check in checks.items()]
    if not torch.cuda.is_available():
        reason = "torch sees no GPU" if torch.version.cuda else "this torch has no CUDA"
        print(f"{'cuda':<14}not checked: {reason}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(_main())
