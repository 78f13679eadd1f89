"""A message-passing network on a scan's radius graph, trained to tell its surfaces apart."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Linear, ReLU, Sequential
from tqdm import trange

import common
import lidar
from spatial_hash import edge_index, gather, gather_sum, radius_search, scatter, voxelize

VOXEL_SIZE, RADIUS = 0.4, 0.9


class Graph(NamedTuple):
    """E edges, sorted by their target: `row_splits` says where each target's begin."""

    source: Tensor
    target: Tensor
    row_splits: Tensor
    # [E, 2]: how far away and how far up the source is, in radii.
    geometry: Tensor


def radius_graph(points: Tensor) -> Graph:
    found = radius_search(points, RADIUS, return_distances=True)
    source, target = edge_index(found)
    rise = gather(points[:, 2], source) - gather(points[:, 2], target)
    return Graph(source, target, found.row_splits, torch.stack([found.distances, rise], 1) / RADIUS)


class Attention(torch.nn.Module):
    """Mixes in the neighbours' features, by a learned weight for each edge."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = Linear(2, 1)
        norm = BatchNorm1d(width, track_running_stats=False)
        self.update = Sequential(Linear(2 * width, width), norm, ReLU())

    def forward(self, features: Tensor, graph: Graph) -> Tensor:
        weights = self.score(graph.geometry).squeeze(1).sigmoid()
        # No row of features is ever held for an edge.
        sums = gather_sum(features, graph.source, weights, graph.row_splits)
        totals = scatter(weights, graph.target, len(features))
        return features + self.update(torch.cat([features, sums / totals[:, None]], dim=1))


class Segmenter(torch.nn.Module):
    """It sees only the edges, and so neither where a point is nor which way the street runs."""

    def __init__(self, width: int = 16, depth: int = 3, classes: int = 3) -> None:
        super().__init__()
        self.message = Sequential(Linear(2, width // 2), ReLU())
        self.layers = torch.nn.ModuleList(Attention(width) for _ in range(depth))
        self.classify = Linear(width, classes)

    def forward(self, graph: Graph) -> Tensor:
        messages, size = self.message(graph.geometry), len(graph.row_splits) - 1
        pooled = [scatter(messages, graph.target, size, reduce) for reduce in ("mean", "max")]
        features = torch.cat(pooled, dim=1)
        for layer in self.layers:
            features = layer(features, graph)
        return self.classify(features)


def labelled_scan(x: float, beams: int, device: str) -> tuple[Tensor, Tensor]:
    """Centroids of voxels, and a class for each: ground, building, or tree or car."""
    scan = lidar.scan(x, beams).to(device)
    points = voxelize(scan, VOXEL_SIZE, features=scan).features
    return points, torch.where(points[:, 2] < 0.19, 0, torch.where(points[:, 1].abs() > 13, 1, 2))


def main() -> None:
    parser = common.parser(__doc__, "message_passing")
    parser.add_argument("--beams", type=int, default=96, help="of the simulated scans")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.manual_seed(0)

    points, labels = labelled_scan(0, options.beams, options.device)
    model = Segmenter().to(options.device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, max(options.steps, 1))
    for _ in trange(options.steps, desc="training"):
        # The search is cheap enough to shake the points anew in each step.
        graph = radius_graph(points + 0.01 * torch.randn_like(points))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(graph), labels).backward()
        optimizer.step()
        schedule.step()

    points, labels = labelled_scan(200, options.beams, options.device)
    graph = radius_graph(points)
    guesses = model(graph).argmax(dim=1)
    accuracy = (guesses == labels).float().mean()
    summary = (
        f"{len(points):,} points and {len(graph.source):,} edges of an unseen scan, "
        f"{accuracy:.1%} labelled correctly"
    )
    print(summary)
    common.save_labelled(points, guesses, summary, options.out)


if __name__ == "__main__":
    main()
