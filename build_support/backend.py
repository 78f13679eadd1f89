"""setuptools' build backend, which asks pip for a torch only where the user has none.

Were torch a fixed requirement of the build, pip would fetch the newest and build against that.
"""

from setuptools.build_meta import *  # noqa: F403  Every other hook.

from with_torch import find_torch, require_torch


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    if find_torch() is None:
        # pip is about to install this same torch, as the package's dependency.
        return ["torch"]
    require_torch()
    return []


get_requires_for_build_editable = get_requires_for_build_wheel
