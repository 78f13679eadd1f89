"""Open3D's hash set on the CPU: `pip install open3d-cpu`. Tensors pass without copies."""

import open3d.core as o3c
import torch


def _share(keys):
    return o3c.Tensor.from_numpy(keys.numpy())


class Open3DSet:
    def __init__(self, capacity: int):
        self.capacity = capacity
        self.clear()

    def clear(self):
        self.set = o3c.HashSet(self.capacity, o3c.int32, (3,))

    def insert(self, keys):
        # It raises on an empty batch.
        return torch.from_numpy(self.set.insert(_share(keys))[1].numpy()) if len(keys) else None

    def find(self, keys):
        """0 or -1 for each key, since the index that it gives a missing key is a valid one."""
        return torch.from_numpy(self.set.find(_share(keys))[1].numpy()).to(torch.int8) - 1

    def erase(self, keys):
        self.set.erase(_share(keys))
