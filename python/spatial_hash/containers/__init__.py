"""Modules that own a hash table and the tensors indexed by its rows."""

from . import data_parallel as data_parallel
from .embedding import HashEmbedding
from .hashmap import HashMap, HashSet
from .sharded import ShardedHashMap

__all__ = ["HashEmbedding", "HashMap", "HashSet", "ShardedHashMap"]
