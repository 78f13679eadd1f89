"""Indices and values that reach each branch of the kernels."""

import pytest
import torch

ROW_SHAPES = [(), (1,), (3,), (4,), (6,), (7,), (32,), (33,), (64,), (260,), (2, 3), (2, 1, 4)]

each_row_shape = pytest.mark.parametrize("row_shape", ROW_SHAPES, ids=str)
each_index_dtype = pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in any order, and many are equal."""
    return torch.randint(-4, 5, shape).to(dtype)


def uneven_lengths(short_rows=1500):
    """Rows around a group of 256 terms, long runs of empty ones, and many short ones."""
    edges = [0, 0, 255, 256, 257, 1, 511, 512, 513, 0, 3000, 256, 256, *[0] * 2500, 700]
    return torch.cat([torch.tensor(edges), torch.randint(12, [short_rows]), torch.zeros(40).long()])


def splits_of(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def shuffled_index(lengths, padding=1000):
    """Names row `r` `lengths[r]` times."""
    index = torch.cat([torch.repeat_interleave(lengths), torch.full([padding], -1)])
    return index[torch.randperm(len(index))]


def padded_index(shape, size):
    """A tenth is padding, and a tenth names row 1."""
    kind = torch.rand(shape)
    return torch.randint(size, shape).masked_fill(kind < 0.1, -1).masked_fill(kind > 0.9, 1)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def spaced_elements(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def spaced_rows(tensor):
    return torch.stack([tensor, tensor], 1)[:, 1]


def column_major(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


each_layout = pytest.mark.parametrize(
    "layout", [misaligned, spaced_elements, spaced_rows, column_major]
)


def assert_equal(found, expected):
    """The same dtype, shape and numbers, on whatever device. NaN equals NaN."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
