"""What searches are compared with: brute force, and Open3D's own outputs."""

from types import SimpleNamespace

import numpy as np
import torch

OPEN3D_CASES = [
    "batch_empty_items",
    "duplicates",
    "far_f32",
    "far_f64",
    "lattice_exact",
    "lattice_missed_f32",
    "lattice_missed_f64",
    "max_size",
    "missed_minimal",
    "negative_l1",
    "negative_linf",
    "tiny_tables",
    "uniform_f32",
    "uniform_f64",
]


def load_open3d_case(data, name, device):
    """The file's scalars and tensors. The splits of batch items stay on the CPU."""
    case = SimpleNamespace()
    for field, array in np.load(data / "open3d" / f"search_{name}.npz").items():
        on_host = field in ("points_row_splits", "queries_row_splits", "hash_table_splits")
        place = "cpu" if on_host else device
        setattr(case, field, torch.from_numpy(array).to(place) if array.ndim else array.item())
    return case


def splits_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)
