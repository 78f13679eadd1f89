"""Bad arguments raise, or on CUDA assert, and no index reaches outside a tensor."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from segments.cases import assert_equal, each_index_dtype
from spatial_hash import (
    Neighbors,
    edge_index,
    gather,
    gather_sum,
    group_indices,
    radius_search,
    scatter,
    voxelize,
)
from support import run_python

ops = torch.ops.spatial_hash
ERRORS = (TypeError, ValueError, IndexError, RuntimeError)


def good_arguments(device):
    """For each call, by name."""

    def ones(*shape):
        return torch.ones(shape, device=device)

    index = torch.tensor([0, 4, -1, 2], device=device)
    splits = torch.tensor([0, 1, 4], device=device)
    pairs = {"values": ones(5, 3), "index": index, "row_splits": splits}
    vectors = {"gradient": ones(4, 3), "i": index, "size": 5}
    return {
        gather: {"values": ones(5, 3), "index": index},
        scatter: {"values": ones(4, 3), "index": index, "size": 5},
        gather_sum: pairs | {"weights": ones(4)},
        group_indices: {"index": index, "size": 5, "k": 2},
        ops._scatter: {"values": ones(4, 3), "index": index, "size": 5, "reduce": "mean"},
        ops._scatter_backward: {
            "values": ones(5, 3),
            "index": index,
            "detail": ones(5).int(),
            "reduce": "mean",
        },
        ops._gather_sum_transposed: pairs | {"values": ones(2, 3), "weights": ones(4), "size": 5},
        ops._pair_dots: pairs | {"row_values": ones(2, 3)},
        ops._edge_index: {"index": index.abs(), "row_splits": splits},
        ops._edge_index_padded: {"index": index, "rows": index},
        ops._distances_backward: {
            "gradient": ones(4),
            "points": torch.arange(15.0, device=device).view(5, 3).square(),
            "index": index,
            "row_splits": splits,
            "metric": "L1",
            "squared": False,
        },
        ops._vectors_backward: vectors | {"j": index.new_tensor([1, 3, -1, 0])},
        ops._cell_backward: vectors | {"shifts": ones(4, 3).int(), "batch": ones(5).long()},
    }


def long(*shape):
    return torch.zeros(shape, dtype=torch.int64)


BAD = [
    (gather, "values", torch.ones(()), r"values must have shape \[N, ...\], got \[\]"),
    (gather, "values", [1.0], "values must be a torch.Tensor, got list"),
    (gather, "index", torch.ones(4), "index must be int32 or int64"),
    (gather, "fill", "0", "fill must be"),
    (scatter, "values", torch.ones(5, 3), r"values must have a shape that begins .* got \[5, 3\]"),
    (scatter, "values", torch.ones(()), "values must have a shape that begins"),
    (scatter, "values", torch.ones(4) * 1j, "values must be real"),
    (scatter, "index", long(4).short(), "index must be int32 or int64"),
    (scatter, "index", None, "index must be a torch.Tensor, got None"),
    (scatter, "size", -1, "size must be from 0 to .* got -1"),
    (scatter, "size", 1 << 40, "size must be from 0 to"),
    (scatter, "size", 1 << 70, "size must be an int"),
    (scatter, "size", 5.0, "size must be an int"),
    (scatter, "reduce", "first", 'reduce must be .* got "first"'),
    (gather_sum, "values", long(5, 3), "values must be floats"),
    (gather_sum, "values", torch.ones(()), r"values must have shape \[N, ...\]"),
    (gather_sum, "index", long(4).bool(), "index must be int32 or int64"),
    (gather_sum, "index", long(2, 2), r"index must have shape \[E\] with row_splits"),
    (gather_sum, "weights", torch.ones(3), r"weights must have shape \[4\], got \[3\]"),
    (gather_sum, "weights", torch.ones(4, 1), r"weights must have shape \[4\]"),
    (gather_sum, "weights", torch.ones(4).double(), "weights must have the dtype of values"),
    (gather_sum, "row_splits", None, r"index must have shape \[Q, K\], or \[E\] with row_splits"),
    (gather_sum, "row_splits", [0, 4], "row_splits must be a torch.Tensor or None, got list"),
    (gather_sum, "row_splits", torch.tensor([0.0, 4]), "row_splits must be int32 or int64"),
    (gather_sum, "row_splits", long(0), r"row_splits must have shape \[Q \+ 1\]"),
    (gather_sum, "row_splits", long(2, 2), r"row_splits must have shape \[Q \+ 1\]"),
    (gather_sum, "row_splits", long(1), "row_splits must rise from 0"),
    (group_indices, "index", long(2, 2), r"index must have shape \[N\]"),
    (group_indices, "index", torch.ones(4), "index must be int32 or int64"),
    (group_indices, "size", -1, "size must be from 0 to"),
    (group_indices, "k", -1, "k must be from 0 to"),
    (group_indices, "k", 1 << 62, "k must be from 0 to"),
    (ops._scatter, "values", long(4, 3), "values must be floats"),
    (ops._scatter, "values", torch.ones(4, 3).half(), "values must be float32"),
    (ops._scatter, "reduce", "first", "reduce must be"),
    (ops._scatter_backward, "detail", long(4).int(), "detail must be"),
    (ops._scatter_backward, "detail", long(5), "detail must be"),
    (ops._scatter_backward, "reduce", "max", "detail must be"),
    (ops._scatter_backward, "reduce", "sum", "detail must be"),
    (ops._gather_sum_transposed, "values", torch.ones(1, 3), "values must have a shape"),
    (ops._gather_sum_transposed, "weights", torch.ones(3), "weights must have shape"),
    (ops._gather_sum_transposed, "size", -1, "size must be from 0 to"),
    (ops._pair_dots, "row_values", torch.ones(2, 2), "row_values must have shape"),
    (ops._pair_dots, "row_values", torch.ones(2, 3).double(), "row_values must have the dtype"),
    (ops._edge_index, "index", long(2, 2), "index must have shape"),
    (ops._edge_index_padded, "rows", long(3), "i and j must have one shape"),
    (ops._edge_index_padded, "rows", None, r"index must have shape \[Q, K\]"),
    (ops._distances_backward, "gradient", torch.ones(3), "gradient must have shape"),
    (ops._distances_backward, "gradient", torch.ones(4).double(), "gradient must have the dtype"),
    (ops._distances_backward, "points", torch.ones(1, 3), "points must end with a query"),
    (ops._distances_backward, "points", torch.ones(5, 4), "points must have shape"),
    (ops._distances_backward, "points", torch.ones(5, 3).half(), "points must be floats"),
    (ops._distances_backward, "metric", "L3", "metric must be"),
    (ops._vectors_backward, "gradient", torch.ones(3, 3), "gradient must have a shape"),
    (ops._vectors_backward, "gradient", torch.ones(4, 4), "gradient must have 1 to 3 axes"),
    (ops._vectors_backward, "j", long(3), "j must have the shape of i"),
    (ops._vectors_backward, "size", -1, "size must be from 0 to"),
    (ops._cell_backward, "shifts", long(4, 3), "shifts must be int32"),
    (ops._cell_backward, "shifts", long(3, 3).int(), "with the shape of gradient"),
    (ops._cell_backward, "batch", torch.ones(5), "batch must be int32 or int64"),
]


@pytest.mark.parametrize(
    ("call", "name", "value", "message"), BAD, ids=[f"{it[0].__name__}-{it[1]}" for it in BAD]
)
def test_a_bad_argument_is_named(device, call, name, value, message):
    value = value.to(device) if isinstance(value, torch.Tensor) else value
    with pytest.raises(ERRORS, match=message):
        call(**good_arguments(device)[call] | {name: value})


def test_each_tensor_must_be_on_the_device_of_the_others(device):
    other = "meta" if device == "cpu" else "cpu"
    for call, arguments in good_arguments(device).items():
        names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
        for name in names if len(names) > 1 else []:
            with pytest.raises(RuntimeError, match="device"):
                call(**arguments | {name: arguments[name].to(other)})


def test_edge_index_takes_only_the_result_of_a_search(device):
    points = torch.rand(20, 3, device=device)
    found = radius_search(points, 0.5)
    for other in (found.index, found[:2], (1, 2, 3), (points,) * 3, voxelize(points, 0.1), None):
        with pytest.raises(TypeError, match=r"neighbors must (be the result|begin with)"):
            edge_index(other)


def test_a_result_too_large_for_memory(device):
    index, size = torch.zeros(1, dtype=torch.int32, device=device), 1 << 30
    wide = torch.ones(1, 1 << 20, device=device)
    for call in (
        lambda: scatter(wide, index, size),
        lambda: gather(wide, index.expand(1 << 22)),
        lambda: gather_sum(wide, index.expand(1 << 22, 1)),
        lambda: group_indices(index, 1 << 20, size),
    ):
        with pytest.raises(torch.OutOfMemoryError):
            call()


@pytest.mark.parametrize("entry", [-2, 5, 1 << 32, -(1 << 32) - 1, -(1 << 63)])
@pytest.mark.parametrize("call", [gather, scatter, gather_sum, group_indices])
def test_an_index_out_of_range_raises_on_the_cpu(call, entry):
    arguments = good_arguments("cpu")[call]
    arguments["index"][1] = entry
    with pytest.raises(ERRORS, match=f"index must be from -1 to 4, got {entry}"):
        call(**arguments)


BAD_SPLITS = [[1, 1, 4], [0, 1, 3], [0, 1, 5], [0, 5, 4], [0, -1, 4], [0, 1 << 62, 4], [-9, 1, 4]]


@pytest.mark.parametrize("splits", BAD_SPLITS, ids=str)
def test_bad_row_splits_raise_on_the_cpu(splits):
    splits = torch.tensor(splits)
    for call, arguments in good_arguments("cpu").items():
        if "row_splits" in arguments:
            with pytest.raises(RuntimeError, match="row_splits must rise from 0 to the length"):
                call(**arguments | {"row_splits": splits})
    with pytest.raises(RuntimeError, match="row_splits must rise from 0 to the length"):
        edge_index(Neighbors(long(4), splits, torch.empty(0)))


@each_index_dtype
def test_backward_operators_skip_an_entry_that_is_no_row(device, algorithms, index_dtype):
    limits = torch.iinfo(index_dtype)
    for call, name in [
        (ops._scatter_backward, "index"),
        (ops._gather_sum_transposed, "index"),
        (ops._pair_dots, "index"),
        (ops._distances_backward, "index"),
        (ops._vectors_backward, "i"),
        (ops._vectors_backward, "j"),
        (ops._cell_backward, "i"),
        (ops._cell_backward, "batch"),
    ]:
        arguments = good_arguments(device)[call]
        index = arguments[name] = arguments[name].to(index_dtype, copy=True)
        index[0] = -1
        expected = call(**arguments)
        for entry in (-2, 5, limits.min, limits.max):
            index[0] = entry
            assert_equal(call(**arguments), expected)


def test_backward_operators_survive_bad_row_splits(cuda):
    """The forward pass has checked them. Any result will do, in the right shape."""
    for call in (ops._gather_sum_transposed, ops._pair_dots, ops._distances_backward):
        arguments = good_arguments(cuda)[call]
        for splits in BAD_SPLITS:
            found = call(**arguments | {"row_splits": torch.tensor(splits, device=cuda)})
            assert found.shape == call(**arguments).shape and found.isfinite().all()


ASSERTING = {
    "gather(ones(5, 3), tensor([0, 5]))": "index must be",
    "gather(ones(0, 0), tensor([0]))": "index must be",
    "scatter(ones(2, 3), tensor([0, -2]), 5)": "index must be",
    "scatter(ones(2, 8), tensor([0, 1 << 32]), 5, 'max')": "index must be",
    "group_indices(tensor([0, 5]), 5, 2)": "index must be",
    "gather_sum(ones(5, 4), tensor([[0, 1 << 30]]))": "index must be",
    "gather_sum(ones(5, 4), tensor([0] * 600), None, tensor([0, 1 << 40, 600]))": "row_splits must",
    "edge_index(Neighbors(tensor([0, 1]), tensor([0, 3, 1]), ones(0)))": "row_splits must",
}


def test_a_bad_value_is_a_device_side_assertion(cuda):
    def run(call):
        program = f"""if True:
            import os, torch
            from torch import ones, tensor
            from spatial_hash import *
            # The assertion's text goes to either stream.
            os.dup2(1, 2)
            torch.set_default_device("cuda")
            try:
                {call}
                torch.cuda.synchronize()
            except RuntimeError as error:
                print(error, flush=True)"""
        return run_python("-c", program)

    # An assertion ends the use of CUDA in its process.
    with ThreadPoolExecutor(4) as pool:
        for (call, text), output in zip(ASSERTING.items(), pool.map(run, ASSERTING), strict=True):
            assert "assert" in output and text in output, (call, output)
