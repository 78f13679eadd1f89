import math

import numpy as np
import pytest
import torch

from segments.cases import (
    assert_equal,
    each_index_dtype,
    each_layout,
    each_row_shape,
    misaligned,
    padded_index,
    whole_numbers,
)
from spatial_hash import gather


def expected_gather(values, index, fill=0):
    filled = torch.full([1, *values.shape[1:]], fill, dtype=values.dtype)
    return torch.cat([values, filled])[index]


def check(device, values, index, layout=torch.clone):
    """The result and the gradient, which whole numbers make exact."""
    leaf, plain = values.to(device, copy=True).requires_grad_(), values.clone().requires_grad_()
    found = gather(layout(leaf), layout(index.to(device)), 7)
    expected = expected_gather(plain, index, 7)
    assert_equal(found, expected)
    upstream = whole_numbers(*expected.shape, dtype=values.dtype)
    upstream[index < 0] = math.nan
    found.backward(layout(upstream.to(device)))
    expected.backward(upstream)
    assert_equal(leaf.grad, plain.grad)


@each_row_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rows_of_every_shape(device, algorithms, dtype, row_shape):
    check(device, whole_numbers(700, *row_shape, dtype=dtype), padded_index([1201, 5], 700).int())


@each_index_dtype
@pytest.mark.parametrize(("length", "size"), [(600_001, 100_000), (50_000, 2), (300, 200_000)])
def test_many_tiles(device, algorithms, length, size, index_dtype):
    check(device, whole_numbers(size, 3), padded_index([length], size).to(index_dtype))


@each_layout
@pytest.mark.parametrize("row_shape", [(), (4,), (2, 4)], ids=str)
def test_views(device, algorithms, row_shape, layout):
    check(device, whole_numbers(50, *row_shape), padded_index([90, 3], 50), layout)


def test_views_that_repeat_negate_or_conjugate(device):
    index, values = padded_index([40], 6), torch.randn(6, 4, dtype=torch.complex64)
    views = [
        lambda it: it[:1].expand(6, 4),
        lambda it: it[:, :1].expand(6, 4),
        lambda it: it.flatten().unfold(0, 5, 2),
        lambda it: it[:, 1:],
        lambda it: it.conj(),
        lambda it: it.conj().imag,
    ]
    for view in views:
        found = gather(view(values.to(device)), index.to(device))
        assert_equal(found, expected_gather(view(values), index))


FILLS = {
    torch.bool: True,
    torch.int8: -3,
    torch.uint8: 200,
    torch.int16: -0x1234,
    torch.float16: -math.inf,
    torch.bfloat16: 1.5,
    torch.int32: 0x12345678,
    torch.float32: math.nan,
    torch.int64: -0x123456789ABCDEF,
    torch.float64: 0.1,
    torch.complex64: 0.1,
    torch.complex128: 0.1,
}


@pytest.mark.parametrize("layout", [torch.clone, misaligned])
@pytest.mark.parametrize("dtype", FILLS, ids=str)
def test_fills_of_every_element_size(device, dtype, layout):
    index = padded_index([1500], 20)
    for channels in (1, 2, 3, 4, 8, 16, 17):
        values = whole_numbers(20, channels, dtype=dtype)
        found = gather(layout(values.to(device)), index.to(device), FILLS[dtype])
        assert_equal(found, expected_gather(values, index, FILLS[dtype]))


def test_fills_that_are_no_plain_number(device):
    values, index = torch.tensor([1j, 2], device=device), torch.tensor([1, -1], device=device)
    assert gather(values, index, 3 - 1j).tolist() == [2, 3 - 1j]
    assert gather(values.real, index, torch.tensor(5.0)).tolist() == [2, 5]
    for fill in (np.float32(0.5), np.int64(3), np.bool_(True), 1 << 63):
        assert gather(values.real, index, fill).tolist() == [2, fill]


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantized_values():
    values = torch.quantize_per_tensor(torch.tensor([[1.0, 2], [3, 4]]), 0.5, 7, torch.quint8)
    found = gather(values, torch.tensor([[1, -1]]), 1.5)
    assert found.dequantize().tolist() == [[[3, 4], [1.5, 1.5]]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64], ids=str)
def test_gradients_of_half_and_complex_types(device, algorithms, dtype):
    values = torch.zeros(2, 3, dtype=dtype, device=device, requires_grad=True)
    term = 1 - 2j if dtype.is_complex else 1
    # Summed in a half type, the count would stop at 256 or 2048.
    rows = gather(values, torch.tensor([1, -1] * 4096, device=device))
    rows.backward(torch.full_like(rows, term))
    assert_equal(values.grad, torch.tensor([[0] * 3, [4096 * term] * 3], dtype=dtype))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (4,)], ids=str)
@pytest.mark.parametrize("values_shape", [(0,), (0, 4), (5, 0), (5, 4)], ids=str)
def test_nothing_to_gather(device, algorithms, values_shape, shape):
    check(device, torch.ones(values_shape), torch.full(shape, -1))
