"""The methods that describe a container's table."""

import torch
from torch import Tensor

from .atomic import atomic, uncompiled
from .key_index import KeyIndex, Registered


class Diagnosed(torch.nn.Module):
    key_index = Registered[KeyIndex]("_modules")

    def size(self) -> int:
        """The number of keys."""
        raise NotImplementedError

    @torch.jit.export
    def bucket_count(self) -> int:
        """The number of buckets in the table."""
        return self.bucket_sizes().size(0)

    @torch.jit.export
    @atomic
    def bucket_sizes(self) -> Tensor:
        """How many keys have each bucket as their home, as int64 `[bucket_count]`."""
        index = self.key_index
        sizes: Tensor = torch.ops.spatial_hash.hashmap_bucket_sizes(index.table, index.key_buffer)
        return sizes

    @torch.jit.export
    @uncompiled
    def load_factor(self) -> float:
        """The size over the bucket count. Waits for the device."""
        return self.size() / self.bucket_count()

    @torch.jit.export
    @uncompiled
    def refused_inserts(self) -> int:
        """How many batches did not fit while `grow` was false. Waits for the device."""
        index = self.key_index
        return int(torch.ops.spatial_hash.hashmap_refusals(index.table, index.key_buffer))

    @torch.jit.export
    @atomic
    def slabs_per_superblock(self) -> Tensor:
        """For the `"slab"` backend, how many slabs of each superblock are in use."""
        index = self.key_index
        counts: Tensor = torch.ops.spatial_hash.hashmap_slabs_per_superblock(
            index.table, index.key_buffer
        )
        return counts
