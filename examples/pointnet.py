"""Trains a small PointNet++ to tell generated shapes apart."""

import math

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

import common
from spatial_hash import farthest_points, gather, radius_knn

SHAPES = ["sphere", "cube", "torus", "cone"]


def shapes(labels: Tensor, size: int) -> Tensor:
    """`[B, size, 3]`: noisy surfaces, each stretched and turned about z at random."""
    count = len(labels)
    u, v = (2 * math.pi * torch.rand(2, count, size)).unbind()
    sphere, height = normalize(torch.randn(count, size, 3), dim=2), (v / (2 * math.pi)).sqrt()

    def of_revolution(radius: Tensor, z: Tensor) -> Tensor:
        return torch.stack([radius * u.cos(), radius * u.sin(), z], dim=2)

    kinds = [
        sphere,
        0.75 * sphere / sphere.abs().amax(2, keepdim=True),
        of_revolution(0.75 + 0.25 * v.cos(), 0.25 * v.sin()),
        of_revolution(0.9 * height, 1 - 1.8 * height),
    ]
    points = torch.stack(kinds)[labels, torch.arange(count)] * (0.8 + 0.4 * torch.rand(count, 1, 3))
    turns = torch.polar(torch.ones(count, 1), 2 * math.pi * torch.rand(count, 1))
    flat = torch.view_as_real(torch.complex(points[..., 0], points[..., 1]) * turns)
    return torch.cat([flat, points[..., 2:]], dim=2) + 0.01 * torch.randn_like(points)


class SetAbstraction(nn.Module):
    """Keeps `count` points of each cloud, each with a summary of the ball around it."""

    def __init__(self, count: int, radius: float, inputs: int, outputs: int) -> None:
        super().__init__()
        self.count, self.radius = count, radius
        self.network = nn.Sequential(
            nn.Linear(inputs + 3, outputs), nn.ReLU(), nn.Linear(outputs, outputs), nn.ReLU()
        )

    def forward(
        self, points: Tensor, features: Tensor, batch: Tensor, clouds: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Told the number of clouds, neither call waits for the GPU.
        samples = farthest_points(points, self.count, batch, clouds).flatten()
        centres, centre_batch = points[samples], batch[samples]
        near = radius_knn(points, self.radius, 16, centres, batch, centre_batch, keep="first").index
        offsets = (gather(points, near) - centres[:, None]) / self.radius
        messages = self.network(torch.cat([offsets, gather(features, near)], dim=2))
        return centres, (messages * (near >= 0)[..., None]).amax(1), centre_batch


class PointNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            [SetAbstraction(64, 0.4, 3, 32), SetAbstraction(16, 0.8, 32, 64)]
        )
        self.head = nn.Sequential(nn.BatchNorm1d(64, momentum=0.4), nn.Linear(64, len(SHAPES)))

    def forward(self, clouds: Tensor) -> Tensor:
        count, size, _ = clouds.shape
        points = features = clouds.flatten(0, 1)
        batch = torch.arange(count * size, device=clouds.device) // size
        for level in self.levels:
            points, features, batch = level(points, features, batch, count)
        return self.head(features.unflatten(0, (count, -1)).amax(1))


def main() -> None:
    parser = common.parser(__doc__, "pointnet")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--points", type=int, default=1024, help="of each shape; at least 64")
    options = parser.parse_args()
    if options.points < 64:
        parser.error("--points must be at least 64")

    torch.manual_seed(0)
    model = PointNet().to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    labels = torch.arange(16) % len(SHAPES)
    for step in range(options.steps):
        scores = model(shapes(labels, options.points).to(options.device))
        loss = cross_entropy(scores, labels.to(options.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    labels = labels.repeat(4)
    clouds = shapes(labels, options.points)
    with torch.no_grad():
        guesses = model.eval()(clouds.to(options.device)).argmax(1).cpu()
    summary = (
        f"{(guesses == labels).float().mean():.0%} of {len(labels)} new shapes are named right"
    )
    print(summary)

    figure, panels = plt.subplots(1, len(SHAPES), figsize=(12, 3.8), layout="constrained")
    figure.suptitle(f"{summary}; the first level's samples are orange")
    for panel, cloud, guess in zip(panels, clouds, guesses, strict=False):
        samples = cloud[farthest_points(cloud, model.levels[0].count)]
        orange = torch.tensor([[1.0, 0.7, 0.3]]).expand(len(samples), 3)
        common.draw_cloud(panel, samples, orange, "", s=28, zorder=2)
        common.draw_cloud(panel, cloud, cloud[:, 2], f"named a {SHAPES[guess]}", cmap="winter")
        panel.set(xlim=(-1.35, 1.35), ylim=(-1.35, 1.35))
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
