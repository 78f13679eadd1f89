import math

import pytest
import torch

from segments.cases import (
    assert_equal,
    each_index_dtype,
    each_layout,
    each_row_shape,
    padded_index,
    splits_of,
    uneven_lengths,
    whole_numbers,
)
from spatial_hash import gather_sum
from support import deterministic, threads


def expected_sums(values, index, weights, row_splits):
    """In float64, on the CPU."""
    lengths = torch.full([len(index)], index.shape[-1]) if row_splits is None else row_splits.diff()
    kept = index.flatten() >= 0
    terms = values.double().index_select(0, index.flatten()[kept])
    if weights is not None:
        terms = terms * weights.flatten()[kept].view(-1, *[1] * (values.dim() - 1))
    sums = terms.new_zeros(len(lengths), *values.shape[1:])
    return sums.index_add(0, torch.repeat_interleave(lengths)[kept], terms).to(values.dtype)


def sums_and_gradients(function, arguments, upstream, device="cpu", layout=torch.clone):
    arguments = [None if it is None else it.to(device, copy=True) for it in arguments]
    leaves = [it.requires_grad_() for it in arguments[::2] if it is not None]
    sums = function(*(None if it is None else layout(it) for it in arguments))
    return [sums, *torch.autograd.grad(sums, leaves, layout(upstream.to(device)))]


def check(device, values, index, row_splits=None, layout=torch.clone):
    """With and without weights. Whole numbers make the sums and their gradients exact."""
    rows = len(index) if row_splits is None else len(row_splits) - 1
    upstream = whole_numbers(rows, *values.shape[1:], dtype=values.dtype)
    weights = whole_numbers(*index.shape, dtype=values.dtype).masked_fill(index < 0, math.nan)
    for arguments in ([values, index, weights, row_splits], [values, index, None, row_splits]):
        expected = sums_and_gradients(expected_sums, arguments, upstream)
        for is_on in (False, True):
            with deterministic(is_on):
                found = sums_and_gradients(gather_sum, arguments, upstream, device, layout)
            assert_equal(found, expected)


@each_row_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rows_of_every_shape_and_length(device, dtype, row_shape):
    row_splits = splits_of(uneven_lengths(1500 if math.prod(row_shape) < 10 else 50))
    index = padded_index([int(row_splits[-1])], 400).int()
    check(device, whole_numbers(400, *row_shape, dtype=dtype), index, row_splits)


@each_index_dtype
@pytest.mark.parametrize("channels", [1, 7, 32])
@pytest.mark.parametrize("width", [1, 9, 255, 256, 257, 600])
def test_a_padded_index(device, width, channels, index_dtype):
    index = padded_index([6000 // width, width], 300).to(index_dtype)
    check(device, whole_numbers(300, channels), index)


@pytest.mark.parametrize(("channels", "pairs"), [(1, 600_000), (4, 600_000), (32, 70_000)])
@pytest.mark.parametrize("form", ["padded", "split"])
def test_many_tiles(device, form, channels, pairs):
    values, rows = whole_numbers(40_000, channels), pairs // 11
    if form == "padded":
        check(device, values, padded_index([rows, 11], 40_000).int())
    else:
        row_splits = splits_of(uneven_lengths(2 * rows))
        check(device, values, padded_index([int(row_splits[-1])], 40_000), row_splits.int())


@each_layout
def test_views(device, layout):
    values, index = whole_numbers(50, 8), padded_index([90, 3], 50)
    check(device, values, index, layout=layout)
    check(device, values, index.flatten(), torch.arange(0, 271, 27), layout)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_summed_in_float32(device, dtype):
    check(device, whole_numbers(30, 5, dtype=dtype).abs(), padded_index([4, 3000], 30))


def test_nan_reaches_only_its_own_rows(device, algorithms):
    values, index = whole_numbers(200, 4), padded_index([500, 6], 200)
    values[0], values[-1, 1] = math.nan, math.inf
    upstream = whole_numbers(500, 4)
    upstream[0], upstream[-1, 2] = math.nan, -math.inf
    index[0, 0] = index[-1, 0] = -1
    arguments = [values, index, whole_numbers(500, 6), None]
    expected = sums_and_gradients(expected_sums, arguments, upstream)
    assert_equal(sums_and_gradients(gather_sum, arguments, upstream, device), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_same_bits_on_each_run_and_thread_count(device, dtype):
    row_splits = splits_of(uneven_lengths(20_000))
    index = padded_index([int(row_splits[-1])], 5000)
    weights, upstream = torch.randn(len(index)).to(dtype), torch.randn(len(row_splits) - 1, 8)
    arguments = [torch.randn(5000, 8, dtype=dtype), index, weights, row_splits]
    runs = []
    for count in (1, 2, 5):
        with threads(count), deterministic(device == "cuda"):
            runs.append(sums_and_gradients(gather_sum, arguments, upstream.to(dtype), device))
    assert_equal(runs[1:], runs[:-1])
    expected = sums_and_gradients(expected_sums, arguments, upstream.to(dtype))
    tolerance = 1e4 * torch.finfo(dtype).eps
    torch.testing.assert_close(runs[0], expected, rtol=0, atol=tolerance, check_device=False)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (3, 2)], ids=str)
@pytest.mark.parametrize("values_shape", [(0, 4), (5, 0), (5, 4)], ids=str)
def test_nothing_to_sum(device, values_shape, shape):
    values, index = torch.ones(values_shape), torch.full(shape, -1)
    check(device, values, index)
    check(device, values, index.flatten(), torch.arange(shape[0] + 1) * shape[1])
