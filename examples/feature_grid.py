"""Trains a hashed feature grid to draw an image: python examples/feature_grid.py

Each level stores a vector at the grid corners that training touches. No two corners share one.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from tqdm import trange

from spatial_hash import HashEmbedding


class FeatureGrid(torch.nn.Module):
    def __init__(self, finest: int, levels: int = 4, width: int = 4) -> None:
        super().__init__()
        self.levels = torch.nn.ModuleList(HashEmbedding(width, key_dim=2) for _ in range(levels))
        self.finest = finest
        self.head = torch.nn.Sequential(
            torch.nn.Linear(levels * width, 32), torch.nn.GELU(), torch.nn.Linear(32, 3)
        )

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        blends = [it.interpolate(points * self.finest / 3**i) for i, it in enumerate(self.levels)]
        return self.head(torch.cat(blends, dim=1))


def julia_set(points: torch.Tensor) -> torch.Tensor:
    """The colours to learn, at points of the unit square."""
    z = torch.view_as_complex(3 * points - 1.5)
    steps = torch.zeros_like(points[:, 0])
    for _ in range(40):
        z = torch.where(z.abs() < 100, z * z + (-0.8 + 0.156j), z)
        steps += torch.exp(-z.abs())
    return 0.5 - 0.5 * torch.cos(steps[:, None] * points.new_tensor([0.16, 0.22, 0.4]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="pixels along each side")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("out/feature_grid.png"))
    options = parser.parse_args()
    torch.manual_seed(0)

    axis = (torch.arange(options.size, device=options.device) + 0.5) / options.size
    pixels = torch.cartesian_prod(axis, axis).flip(1)
    target = julia_set(pixels)
    model = FeatureGrid(finest=options.size // 2).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in trange(options.steps, desc="training"):
        batch = torch.randint(len(pixels), (4096,), device=options.device)
        optimizer.zero_grad()
        (model(pixels[batch]) - target[batch]).square().mean().backward()
        optimizer.step()

    with torch.no_grad():
        learned = model.eval()(pixels).clamp(0, 1)
    psnr = -10 * (learned - target).square().mean().log10()
    summary = f"{sum(map(len, model.levels)):,} vectors, PSNR {psnr:.1f} dB"
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.8), layout="constrained")
    for panel, image, title in zip(panels, [target, learned], ["target", summary], strict=True):
        panel.imshow(image.view(options.size, options.size, 3).cpu())
        panel.set(title=title, xticks=[], yticks=[])
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out)
    print(f"{summary}; wrote {options.out}")


if __name__ == "__main__":
    main()
