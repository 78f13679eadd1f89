"""Exact, deterministic hash maps and neighbour search for PyTorch, on CPU and CUDA.

Importing the package registers its operators as ``torch.ops.spatial_hash``.
"""

from . import _averaging as _averaging
from . import _fakes as _fakes
from . import _vmap as _vmap
from . import compat
from .clusters import dbscan
from .containers import HashEmbedding, HashMap, HashSet, ShardedHashMap
from .edges import edge_index
from .hash_grid import HashGrid
from .indexing import gather, gather_sum, group_indices, scatter
from .kernel_maps import KernelMap, kernel_map
from .pair_function import NeighborReduce
from .periodic import NeighborList, NeighborMatrix, neighbor_list, neighbor_matrix
from .point_tree import PointTree
from .sampling import farthest_points
from .search import NearestNeighbors, Neighbors, knn, radius_count, radius_knn, radius_search
from .voxels import Voxels, voxelize

__all__ = [
    "HashEmbedding",
    "HashGrid",
    "HashMap",
    "HashSet",
    "KernelMap",
    "NearestNeighbors",
    "NeighborList",
    "NeighborMatrix",
    "NeighborReduce",
    "Neighbors",
    "PointTree",
    "ShardedHashMap",
    "Voxels",
    "compat",
    "dbscan",
    "edge_index",
    "farthest_points",
    "gather",
    "gather_sum",
    "group_indices",
    "kernel_map",
    "knn",
    "neighbor_list",
    "neighbor_matrix",
    "radius_count",
    "radius_knn",
    "radius_search",
    "scatter",
    "voxelize",
]

__version__ = "0.2.0"
