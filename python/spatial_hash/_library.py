"""Loads the Rust library, which registers the operators as it loads."""

import torch

from ._built_for import TORCH_VERSION


def _release(version: str) -> list[str]:
    return version.split(".")[:2]


# libtorch's C++ ABI changes with each minor release, and a mismatch may crash rather than fail.
if _release(torch.__version__) != _release(TORCH_VERSION):
    raise ImportError(
        f"spatial_hash was built for torch {TORCH_VERSION}, but this is torch {torch.__version__}. "
        "Build it again from its source: "
        "pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall <source>"
    )

from . import _native as native

__all__ = ["native"]
