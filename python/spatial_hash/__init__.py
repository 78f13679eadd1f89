"""Exact, deterministic hash maps and neighbour search for PyTorch, on CPU and CUDA.

Importing the package registers its operators as ``torch.ops.spatial_hash``.
"""

from . import _fakes as _fakes
from .containers import HashEmbedding, HashMap, HashSet, ShardedHashMap
from .hash_grid import HashGrid
from .indexing import gather
from .search import NearestNeighbors, Neighbors, edge_index, radius_knn, radius_search

__all__ = [
    "HashEmbedding",
    "HashGrid",
    "HashMap",
    "HashSet",
    "NearestNeighbors",
    "Neighbors",
    "ShardedHashMap",
    "edge_index",
    "gather",
    "radius_knn",
    "radius_search",
]

__version__ = "0.1.0"
