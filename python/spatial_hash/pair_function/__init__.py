"""A user's function over neighbours: the module, and the tracer that makes its program."""

from .module import NeighborReduce

__all__ = ["NeighborReduce"]
