"""Loads the Rust library that was built for this torch. It registers the operators as it loads."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

import torch

_REMEDY = (
    "Build it from its source (a checkout, git URL or sdist), in this environment:\n"
    "    pip install --no-deps --no-cache-dir --force-reinstall <source>\n"
    "That needs torch 2.11 or newer, and uv needs --no-build-isolation too."
)


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _libraries() -> dict[str, str]:
    """Each release's module. The wheel has several, and a build from source one."""
    folders = sorted(path.parent.name for path in Path(__file__).parent.glob("_torch_*/*.so"))
    if folders:
        return {".".join(name.split("_")[2:]): f".{name}._native" for name in folders}
    return {_release(importlib.import_module("._built_for", __package__).TORCH_VERSION): "._native"}


LIBRARIES = _libraries()
_built_for = f"spatial_hash was built for torch {', '.join(LIBRARIES)}"

# libtorch's C++ ABI changes with each minor release, and a mismatch may crash rather than fail.
if _release(torch.__version__) not in LIBRARIES:
    raise ImportError(f"{_built_for}, but this is torch {torch.__version__}. {_REMEDY}")

if TYPE_CHECKING:
    from . import _native as native
else:
    try:
        native = importlib.import_module(LIBRARIES[_release(torch.__version__)], __package__)
    except ImportError as error:
        # Two builds of one release can differ too, as a nightly does from the next.
        raise ImportError(
            f"{_built_for}, and its library does not load beside this torch {torch.__version__}. "
            f"{_REMEDY}"
        ) from error

__all__ = ["LIBRARIES", "native"]
