"""Builds the Rust library against the torch that is installed. Metadata is in pyproject.toml."""

import os
from pathlib import Path

import torch
from setuptools import setup
from setuptools_rust import RustExtension

# Left to itself, torch-sys would ask whichever `python` is first on PATH.
os.environ["LIBTORCH"] = str(Path(torch.__file__).parent)
os.environ["LIBTORCH_CXX11_ABI"] = str(int(torch.compiled_with_cxx11_abi()))

# The package compares this with the running torch before it loads the library.
Path("python/spatial_hash/_built_for.py").write_text(f'TORCH_VERSION = "{torch.__version__}"\n')

setup(
    rust_extensions=[RustExtension("spatial_hash._native", features=["python"], debug=False)],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
