"""The operators behind fusion and feature grids, given tensors that do not belong together."""

import pytest
import torch

from support import assert_identical

ops = torch.ops.spatial_hash

WRONG = {
    "short": lambda tensor: tensor[1:],
    "scalar": lambda tensor: tensor.flatten()[0],
    "more axes": lambda tensor: tensor[None, None],
    "complex": lambda tensor: tensor.to(torch.complex64),
    "meta": lambda tensor: tensor.to("meta"),
}


def good_calls(device):
    """Each operator, with arguments that it takes."""
    floats = torch.rand(4, 2, device=device)
    rows = {"indices": torch.tensor([2, 0, 2, 1], dtype=torch.int32, device=device)}
    rows["inserted"] = mask = torch.tensor([True, False, False, True], device=device)
    buffer, keys = floats[:3].clone(), torch.arange(6, device=device).view(3, 2)
    accumulate = {"value_buffer": buffer, **rows, "values": floats, "reduce": "sum", "mask": mask}
    draw = {"weight": buffer, "key_buffer": keys, **rows, "std": 1.0, "seed": 0}
    return [
        (ops._hashmap_accumulate, accumulate),
        (ops._hashmap_accumulate, {**accumulate, "reduce": "max"}),
        (ops._hashmap_random_rows, draw),
        (ops._hashmap_last_occurrences, {"indices": rows["indices"], "capacity": 3, "mask": mask}),
        (ops._cell_corners_backward, {"gradient": floats.repeat(1, 2), "points": floats}),
    ]


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_tensor_raises_and_nothing_changes(device, kind):
    for operator, arguments in good_calls(device):
        tensors = {name: it for name, it in arguments.items() if torch.is_tensor(it)}
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            # A shorter buffer is a smaller map, to which this batch's rows are refusals.
            if (name, kind) != ("value_buffer", "short"):
                with pytest.raises(RuntimeError, match=r" must |Meta"):
                    operator(**{**arguments, name: WRONG[kind](tensor)})
        assert_identical(tensors, before)


@pytest.mark.parametrize("row", [-1, -(2**31), 3, 2**31 - 1])
def test_a_row_outside_the_buffer_is_never_written(device, row):
    for operator, arguments in good_calls(device)[:3]:
        name = next(iter(arguments))
        whole = torch.zeros(5, 2, device=device)
        arguments["indices"][0] = row
        operator(**{**arguments, name: whole[1:4]})
        assert whole.any(dim=1).tolist() == [False, False, name == "weight", False, False]


def test_opcheck(device):
    for operator, arguments in good_calls(device):
        torch.library.opcheck(operator.default, tuple(arguments.values()))
