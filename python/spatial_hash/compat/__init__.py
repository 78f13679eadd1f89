"""Drop-ins for other libraries' searches: change the import, and keep the calls."""

from . import open3d, pyg, pytorch3d, torch_cluster

__all__ = ["open3d", "pyg", "pytorch3d", "torch_cluster"]
