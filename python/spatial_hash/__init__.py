"""Exact, deterministic hash maps and neighbour search for PyTorch, on CPU and CUDA.

Importing the package registers its operators as ``torch.ops.spatial_hash``.
"""

from . import _fakes as _fakes
from .containers import HashEmbedding, HashMap, HashSet, ShardedHashMap

__all__ = ["HashEmbedding", "HashMap", "HashSet", "ShardedHashMap"]

__version__ = "0.1.0"
