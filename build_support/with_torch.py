"""Runs a command in the environment that cargo needs to build against this Python's torch:

    python build_support/with_torch.py cargo build --release

pip's builds use the same environment, so that both share one build of the dependencies.
"""

import importlib.util
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# The one that torch-sys was written for.
OLDEST_RELEASE = (2, 11)


@dataclass
class Torch:
    folder: Path
    version: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.version.split(".")[:2])

    @property
    def prefix(self) -> Path:
        """What holds include/ and lib/: a wheel's own folder, or the conda environment."""
        return (self.folder / "lib/libtorch_cpu.so").resolve().parents[1]


def find_torch() -> Torch | None:
    """The torch of the environment that is being installed into, without importing it."""
    if spec := importlib.util.find_spec("torch"):
        origin = spec.origin
    else:
        # pip isolates a build through PYTHON* variables. With -E the user's packages are back.
        ask = "import importlib.util as u; print(getattr(u.find_spec('torch'), 'origin', ''))"
        origin = subprocess.check_output([sys.executable, "-E", "-c", ask], text=True).strip()
    if not origin:
        return None
    folder = Path(origin).parent
    return Torch(folder, runpy.run_path(str(folder / "version.py"))["__version__"])


def require_torch() -> Torch:
    torch = find_torch()
    if torch is None or torch.release < OLDEST_RELEASE:
        oldest = ".".join(map(str, OLDEST_RELEASE))
        sys.exit(
            f"torch-spatial-hash needs torch {oldest} or newer, but {sys.executable} has "
            f"{torch.version if torch else 'none'}. First run: pip install 'torch>={oldest}'"
        )
    return torch


def cargo_environment(torch: Torch) -> dict[str, str]:
    def extended(name: str, separator: str, addition: object) -> dict[str, str]:
        return {name: separator.join(filter(None, [str(addition), os.environ.get(name)]))}

    environment = {
        # Left to itself, torch-sys would ask whichever `python` is first on PATH.
        "LIBTORCH": str(torch.prefix),
        "LIBTORCH_CXX11_ABI": "1",
        "PYO3_PYTHON": sys.executable,
        "PYO3_BUILD_EXTENSION_MODULE": "1",
        # For test and fuzz programs, which no `import torch` precedes.
        **extended("LD_LIBRARY_PATH", os.pathsep, torch.folder / "lib"),
    }
    if torch.release > OLDEST_RELEASE:
        # Naming the version makes cargo rebuild the C++ after torch is upgraded in place.
        flags = f"-std=c++20 -include removed_operators.h -DBUILT_FOR_TORCH={torch.version}"
        # The `cc` crate puts these after CXXFLAGS, where conda names an older standard.
        environment |= extended("HOST_CXXFLAGS", " ", flags)
        environment |= extended("CPLUS_INCLUDE_PATH", os.pathsep, Path(__file__).resolve().parent)
    return environment


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | cargo_environment(require_torch()))
