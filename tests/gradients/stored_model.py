"""Writes a trainable model and its derivatives, as a release computes them. Run it once for each:

PYTHONPATH=tests python -m gradients.stored_model
"""

import torch

import spatial_hash
from containers.write_stored import STORED, save_without_source_paths
from spatial_hash import (
    HashEmbedding,
    HashGrid,
    edge_index,
    gather,
    neighbor_list,
    radius_knn,
    radius_search,
    voxelize,
)
from spatial_hash.compat.pytorch3d import ball_query


class Losses(torch.nn.Module):
    """A number from each result that has a gradient."""

    def __init__(self):
        super().__init__()
        self.grid = HashGrid()
        self.embedding = HashEmbedding(3, 3, capacity=64, grow=False).double()
        self.embedding(torch.cartesian_prod(*[torch.arange(3, dtype=torch.int32)] * 3))
        self.embedding.weight.data.normal_()
        self.embedding.eval()

    def forward(self, points: torch.Tensor, queries: torch.Tensor, cell: torch.Tensor):
        self.grid.build(points, 0.4)
        listed = radius_search(points, 0.4, return_distances=True)
        nearest = radius_knn(points, 0.4, 3, queries, metric="L1")
        results = [
            listed.distances,
            gather(points, edge_index(listed)[0]),
            nearest.distances.clamp(max=1),
            gather(points, nearest.index),
            self.grid.search(0.4, queries, return_distances=True, squared=True).distances,
            self.grid.knn(0.4, 2, exclude_self=True).distances.clamp(max=1),
            ball_query(queries[None], points[None], K=3, radius=0.4).dists,
            neighbor_list(points, 0.4, cell).vectors,
            voxelize(points, 0.5, None, points).features,
            voxelize(points, 0.5, None, points, "max").features,
            self.embedding((points.detach() * 4).int()) * points,
        ]
        return torch.stack([result.cos().sum() for result in results])


def derivatives(model, inputs):
    """For each loss, its gradient in all inputs, and that of the gradient's squared length."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]

    def gradient(loss):
        parts = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    firsts = [gradient(loss) for loss in model(*inputs)]
    seconds = [gradient(first.square().sum()) for first in firsts]
    return torch.stack(firsts).detach(), torch.stack(seconds).detach()


if __name__ == "__main__":
    torch.manual_seed(0)
    folder, model = STORED / spatial_hash.__version__, torch.jit.script(Losses())
    inputs = [torch.rand(30, 3), torch.rand(8, 3), torch.eye(3) + 0.1 * torch.rand(3, 3)]
    inputs = [tensor.double() for tensor in inputs]
    save_without_source_paths(model, folder / "losses_scripted.pt")
    torch.save([inputs, derivatives(model, inputs)], folder / "losses_derivatives.pt")
