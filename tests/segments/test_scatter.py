import math

import pytest
import torch

from segments.cases import (
    assert_equal,
    each_index_dtype,
    each_layout,
    each_row_shape,
    padded_index,
    shuffled_index,
    uneven_lengths,
    whole_numbers,
)
from spatial_hash import scatter
from support import threads

REDUCTIONS = ["sum", "mean", "max", "min"]
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


def expected_scatter(values, index, size, reduce):
    """In float64, on the CPU. The first of equal extremes gets the gradient."""
    kept = index.flatten() >= 0
    row_shape = values.shape[index.dim() :]
    terms = values.double().reshape(index.numel(), math.prod(row_shape))[kept]
    rows = index.flatten()[kept].long().unsqueeze(1).expand_as(terms)
    result = terms.new_zeros(size, terms.shape[1])
    if reduce in ("sum", "mean"):
        counts = rows[:, 0].bincount(minlength=size).clamp(min=1).unsqueeze(1)
        result = result.scatter_add(0, rows, terms) / (counts if reduce == "mean" else 1)
    else:
        best = result.scatter_reduce(0, rows, terms.detach(), "a" + reduce, include_self=False)
        loses = (terms != best.gather(0, rows)) & ~terms.isnan()
        places = torch.arange(len(terms)).unsqueeze(1).masked_fill(loses, len(terms))
        firsts = torch.full(result.shape, len(terms)).scatter_reduce(0, rows, places, "amin")
        result = torch.cat([terms, result[:1]]).gather(0, firsts)
    return result.view(size, *row_shape)


def check(device, values, index, size, reduce, layout=torch.clone):
    """The result, exactly, and the gradient."""
    leaf, plain = values.to(device, copy=True).requires_grad_(), values.clone().requires_grad_()
    found = scatter(layout(leaf), layout(index.to(device)), size, reduce)
    expected = expected_scatter(plain, index, size, reduce).to(values.dtype)
    assert_equal(found, expected)
    upstream = whole_numbers(*expected.shape, dtype=values.dtype)
    found.backward(layout(upstream.to(device)))
    expected.backward(upstream)
    torch.testing.assert_close(leaf.grad.cpu(), plain.grad)


@each_reduction
@each_row_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rows_of_every_shape_and_length(device, dtype, row_shape, reduce):
    lengths = uneven_lengths(1500 if math.prod(row_shape) < 10 else 50)
    index = shuffled_index(lengths).int()
    check(device, whole_numbers(len(index), *row_shape, dtype=dtype), index, len(lengths), reduce)


@each_reduction
@each_index_dtype
@pytest.mark.parametrize("order", ["random", "sorted", "one row"])
@pytest.mark.parametrize("channels", [3, 8])
def test_many_tiles(device, channels, order, index_dtype, reduce):
    index = padded_index([70_001], 20_000).to(index_dtype)
    index = {"random": index, "sorted": index.sort().values, "one row": index * 0 + 7}[order]
    check(device, whole_numbers(len(index), channels), index, 20_000, reduce)


@each_reduction
@each_layout
@pytest.mark.parametrize("channels", [4, 8])
def test_views(device, channels, layout, reduce):
    check(device, whole_numbers(900, channels), padded_index([900], 50), 50, reduce, layout)


@each_reduction
@pytest.mark.parametrize("shape", [(), (40, 5), (3, 4, 5)], ids=str)
@pytest.mark.parametrize("row_shape", [(), (8,)], ids=str)
def test_an_index_of_any_shape(device, row_shape, shape, reduce):
    index = padded_index(shape, 9) if shape else torch.tensor(2)
    check(device, whole_numbers(*shape, *row_shape), index, 9, reduce)


@each_reduction
@pytest.mark.parametrize("channels", [2, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nan_and_infinities(device, dtype, channels, reduce):
    lengths = uneven_lengths()
    index = shuffled_index(lengths)
    values = whole_numbers(len(index), channels, dtype=dtype)
    for special in (math.nan, math.inf, -math.inf):
        values[torch.rand(values.shape) < 0.003] = special
    values[index < 0] = math.nan
    check(device, values, index, len(lengths), reduce)


@each_reduction
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_summed_in_wider_ones(device, dtype, reduce):
    index = padded_index([30_000], 5)
    check(device, whole_numbers(30_000, 3, dtype=dtype).abs() / 4, index, 6, reduce)


@each_reduction
@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
def test_integers(device, dtype, channels, reduce):
    index, values = padded_index([4000], 30), whole_numbers(4000, channels, dtype=dtype)
    result_dtype = {"sum": torch.int64, "mean": torch.float32}.get(reduce, dtype)
    found = scatter(values.to(device), index.to(device), 32, reduce)
    assert_equal(found, expected_scatter(values, index, 32, reduce).to(result_dtype))


def test_large_integers_are_exact(device):
    index = torch.tensor([0, 0, 2], device=device)
    signed = torch.tensor([2**62, 1, -(2**63)], device=device)
    assert scatter(signed, index, 3).tolist() == [2**62 + 1, 0, -(2**63)]
    assert scatter(signed, index, 3, "max").tolist() == [2**62, 0, -(2**63)]
    unsigned = torch.tensor([2**64 - 1, 1, 2**63], dtype=torch.uint64).to(device)
    assert scatter(unsigned, index, 3, "max").tolist() == [2**64 - 1, 0, 2**63]
    assert scatter(unsigned, index, 3, "min").tolist() == [1, 0, 2**63]


@pytest.mark.parametrize("channels", [3, 8])
def test_float32_sums_are_rounded_once(device, channels):
    index, values = padded_index([50_000], 20), torch.randn(50_000, channels) + 1000
    found = scatter(values.to(device), index.to(device), 20).cpu().double()
    expected = expected_scatter(values, index, 20, "sum")
    torch.testing.assert_close(found, expected, rtol=2**-23, atol=0)


@each_reduction
@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_same_bits_on_any_device_and_thread_count(device, dtype, channels, reduce):
    index = padded_index([70_000], 300)
    values = torch.randn(70_000, channels, dtype=dtype) * torch.randn(70_000, 1).mul(5).exp()
    with threads(1):
        expected = scatter(values, index, 300, reduce)
    for count in (2, 5):
        with threads(count):
            assert_equal(scatter(values.to(device), index.to(device), 300, reduce), expected)


@each_reduction
@pytest.mark.parametrize("channels", [0, 3, 8])
@pytest.mark.parametrize(("length", "size"), [(0, 0), (0, 4), (5, 0), (5, 4)])
def test_nothing_to_reduce(device, length, size, channels, reduce):
    values = torch.ones(length, channels, device=device, requires_grad=True)
    result = scatter(values, torch.full([length], -1, device=device), size, reduce)
    assert_equal(result, torch.zeros(size, channels))
    result.sum().backward()
    assert_equal(values.grad, torch.zeros(length, channels))
