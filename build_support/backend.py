"""setuptools' build backend, which builds against the user's torch or not at all.

Were torch a fixed requirement of the build, an installer would fetch the newest for it.
"""

import os
import sys

from setuptools.build_meta import *  # noqa: F403  Every other hook.

from with_torch import find_torch, require_torch

TORCH_IS_HIDDEN = """\
torch-spatial-hash is built against your torch, but this build's environment has none.
Install torch, and build without isolation:
    uv pip install "setuptools>=77" setuptools-rust
    uv pip install --no-cache --no-build-isolation <source>
For `python -m build`, pass --no-isolation."""


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    if find_torch():
        require_torch()
        return []
    # Only pip's isolation runs the user's own Python, and so shows that there really is no torch.
    if "pip-build-env-" not in os.environ.get("PYTHONPATH", ""):
        sys.exit(TORCH_IS_HIDDEN)
    # pip is about to install this same torch, as the package's dependency.
    return ["torch"]


get_requires_for_build_editable = get_requires_for_build_wheel
