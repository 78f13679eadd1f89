"""Writes a model that holds a tree and a user's function, and calls each of the later jobs.

Run it once for each release: PYTHONPATH=tests python -m containers.stored_jobs
"""

import torch

import spatial_hash
from containers.write_stored import STORED, save_without_source_paths
from spatial_hash import (
    HashEmbedding,
    HashMap,
    NeighborReduce,
    PointTree,
    dbscan,
    farthest_points,
    gather_sum,
    group_indices,
    kernel_map,
    knn,
    neighbor_matrix,
    radius_count,
    scatter,
    voxelize,
)

LINE = torch.tensor([[0.0, 0, 0], [1, 0, 0], [3, 0, 0]])


def spring(offset, kind, stiffness):
    return stiffness[kind] * offset.square().sum()


class Jobs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tree = PointTree()
        self.springs = NeighborReduce(spring)
        self.stiffness = torch.nn.Parameter(torch.zeros(2))
        self.features = HashEmbedding(1, 3, capacity=8, init_std=1.0, seed=7)
        self.totals = HashMap(4, torch.int32, 3, torch.float32, ())

    def forward(self, points: torch.Tensor):
        item = (points[:, 0] > 2).long()
        nearest = self.tree.knn(2, points + 0.25, item).index
        voxels = voxelize(points, 2.0, None, points, "max", ((0, 0, 0), (4, 2, 2)), 3)
        coords = voxels.coords[:2]
        self.totals.accumulate(coords, voxels.features[:2, 0].detach())
        return {
            "tree": nearest,
            "springs": self.springs(points, 2.0, values=[item], params=[self.stiffness]),
            "interpolate": self.features.interpolate(points / 4, insert=False)[:, 0],
            "accumulate": self.totals.items()[1],
            "knn": knn(points, 1, exclude_self=True).index,
            "radius_count": radius_count(points, 1.5),
            "dbscan": dbscan(points, 1.5, 2),
            "farthest_points": farthest_points(points, 2),
            "neighbor_matrix": neighbor_matrix(points, 1.5, 2, torch.eye(3).to(points) * 4).index,
            "kernel_map": kernel_map(coords, 3, submanifold=True).inputs,
            "scatter": scatter(points[:, 0], voxels.inverse, 2),
            "gather_sum": gather_sum(points[:, 0], nearest),
            "group_indices": group_indices(voxels.inverse, 2, 2),
        }


def filled_jobs():
    jobs = Jobs()
    jobs.tree.build(LINE, torch.tensor([0, 0, 1]))
    jobs.stiffness.data += torch.tensor([1.0, 10.0])
    jobs.features.interpolate(LINE / 4)
    jobs.features.weight.data.copy_(8 * jobs.features.key_tensor()[:, :1])
    # TorchScript needs the function traced.
    jobs(LINE)
    return jobs


if __name__ == "__main__":
    folder, jobs = STORED / spatial_hash.__version__, filled_jobs()
    torch.save(jobs.state_dict(), folder / "jobs_state_dict.pt")
    torch.save({"tree": jobs.tree, "features": jobs.features}, folder / "jobs_modules.pt")
    save_without_source_paths(torch.jit.script(jobs), folder / "jobs_scripted.pt")
