"""Fuses a terrain into a voxel map that is spread over ranks, and saves a checkpoint.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_map.py

Each rank scans one stripe, and owns voxels from all over. It uses a GPU each if there are enough.
"""

import argparse
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from tqdm import trange

from spatial_hash import ShardedHashMap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=192, help="voxels along each side")
    parser.add_argument("--frames", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("out/sharded_map.png"))
    options = parser.parse_args()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    if on_gpus:
        torch.cuda.set_device(device)
    rank, ranks, size = dist.get_rank(), dist.get_world_size(), options.size
    torch.manual_seed(rank)

    heights = ShardedHashMap(1024, torch.int32, 2, torch.float32, (), device)
    for _ in trange(options.frames, desc="fusing", disable=rank != 0):
        x, y = torch.rand(2, size * size // 2, device=device)
        x = (x + rank) / ranks
        voxels = (torch.stack([y, x], dim=1) * size).int()
        heights.assign(
            voxels, torch.sin(9 * x + 3 * y) * torch.cos(7 * y) + torch.sin(23 * x * y) / 3
        )
    checkpoint.save({"heights": heights}, checkpoint_id=options.out.with_suffix(""))

    # Every rank makes each call, but only rank 0 asks for anything.
    axis = torch.arange(size if rank == 0 else 0, dtype=torch.int32, device=device)
    everywhere = torch.cartesian_prod(axis, axis)
    found, total = heights.lookup(everywhere, float("nan")), heights.size()
    if rank == 0:
        figure, panels = plt.subplots(1, 2, figsize=(9, 4.8), layout="constrained")
        images = {"height": found, "owner rank": heights.owner(everywhere)}
        for panel, (title, image) in zip(panels, images.items(), strict=True):
            panel.imshow(image.view(size, size).cpu(), interpolation="nearest")
            panel.set(title=title, xticks=[], yticks=[])
        figure.savefig(options.out)
        print(f"{total} voxels, {heights.shard.size()} on rank 0; wrote {options.out}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
