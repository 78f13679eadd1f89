"""Packs the libraries that wheel.mk has built. Metadata is in pyproject.toml."""

from setuptools import Distribution, setup


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(distclass=BinaryDistribution, options={"bdist_wheel": {"py_limited_api": "cp310"}})
