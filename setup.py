"""Builds the Rust library against the user's torch. Metadata is in pyproject.toml."""

import os
import sys
from pathlib import Path

from setuptools import setup
from setuptools_rust import RustExtension, build_rust

sys.path.insert(0, str(Path(__file__).parent / "build_support"))
from with_torch import cargo_environment, require_torch


class BuildForTorch(build_rust):
    def run_for_extension(self, extension: RustExtension) -> None:
        torch = require_torch()
        os.environ.update(cargo_environment(torch))
        super().run_for_extension(extension)
        # The package compares this with the running torch before it loads the library.
        library = Path(self.get_dylib_ext_path(extension, extension.name))
        library.with_name("_built_for.py").write_text(f'TORCH_VERSION = "{torch.version}"\n')


setup(
    rust_extensions=[RustExtension("spatial_hash._native", features=["python"], debug=False)],
    cmdclass={"build_rust": BuildForTorch},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
