"""Loads the Rust library, which registers the operators as it loads."""

import torch

from ._built_for import TORCH_VERSION

_REMEDY = (
    "Build it again from its source (a checkout, git URL or sdist), in this environment:\n"
    "    pip install --no-deps --no-cache-dir --force-reinstall <source>\n"
    "With another installer, such as uv, turn off build isolation."
)


def _release(version: str) -> list[str]:
    return version.split(".")[:2]


# libtorch's C++ ABI changes with each minor release, and a mismatch may crash rather than fail.
if _release(torch.__version__) != _release(TORCH_VERSION):
    raise ImportError(
        f"spatial_hash was built for torch {TORCH_VERSION}, but this is torch "
        f"{torch.__version__}. {_REMEDY}"
    )

try:
    from . import _native as native
except ImportError as error:
    # Two builds of one release can differ too, as a nightly does from the next.
    raise ImportError(
        f"spatial_hash was built for torch {TORCH_VERSION}, and its library does not load beside "
        f"this torch {torch.__version__}. {_REMEDY}"
    ) from error

__all__ = ["TORCH_VERSION", "native"]
