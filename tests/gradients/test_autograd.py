"""Derivatives of any order and mode, against finite differences and each other."""

import pytest
import torch
from torch import func
from torch.autograd import functional, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradients.cases import each_case, gradients, inputs, loss_of
from spatial_hash import (
    gather,
    gather_sum,
    group_indices,
    neighbor_list,
    radius_knn,
    radius_search,
    scatter,
)

QUICKLY = {"fast_mode": True, "nondet_tol": 1e-12, "check_batched_grad": True}


@each_case
def test_first_second_and_third_derivatives(device, case):
    given = inputs(device)
    assert gradcheck(case, given, check_forward_ad=True, **QUICKLY)
    assert gradgradcheck(case, given, check_fwd_over_rev=True, **QUICKLY)
    assert gradgradcheck(
        lambda *given: gradients(case, given, True), given, check_fwd_over_rev=True, **QUICKLY
    )


@pytest.mark.filterwarnings("error:There is a performance drop.*spatial_hash")
@each_case
def test_torch_func(device, case):
    given, loss, both = inputs(device, False), loss_of(case), (0, 1)
    jacobian, hessian = functional.jacobian(case, given), functional.hessian(loss, given)
    assert_close(func.grad(loss, both)(*given), functional.jacobian(loss, given))
    assert_close(func.jacrev(case, both)(*given), jacobian)
    assert_close(func.jacfwd(case, both)(*given), jacobian)
    assert_close(func.hessian(loss, both)(*given), hessian)
    assert_close(func.jacrev(func.jacfwd(loss, both), both)(*given), hessian)
    assert_close(func.jacfwd(func.jacfwd(loss, both), both)(*given), hessian)
    assert_close(functional.jacobian(case, given, vectorize=True), jacobian)


@each_case
def test_the_jacobian_of_an_empty_result(device, case):
    jacobian = func.jacrev(lambda x, y: case(x, y).flatten()[:0], (0, 1))(*inputs(device, False))
    assert [part.shape for part in jacobian] == [(0, 9, 3), (0, 3, 3)]


def knn_distances(points, queries):
    return radius_knn(points, 0.7, 3, queries).distances.clamp(max=9)


def vectors(positions, cell):
    cell = 0.1 * cell + torch.eye(3, device=cell.device)
    return neighbor_list(positions, 0.5, cell, max_pairs=50).vectors


VALUES, INDEX = (4, 6, 3), (4, 6, 2)
MAPPED = {
    "gather": (gather, [VALUES, INDEX]),
    "sum": (lambda values, index: scatter(values, index[:, 0], 7), [VALUES, INDEX]),
    "mean": (lambda values, index: scatter(values, index[:, 0], 7, "mean"), [VALUES, INDEX]),
    "max": (lambda values, index: scatter(values[:, 0], index[:, 0], 7, "max"), [VALUES, INDEX]),
    "gather_sum": (gather_sum, [VALUES, INDEX]),
    "weights": (lambda values, index: gather_sum(values, index, values[:, :2]), [VALUES, INDEX]),
    "knn": (knn_distances, [(4, 9, 3), (4, 3, 3)]),
    "vectors": (vectors, [(4, 9, 3), (4, 3, 3)]),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("dims", [(0, 0), (1, None), (None, 2)], ids=str)
@pytest.mark.parametrize("name", MAPPED)
def test_vmap_is_a_loop(device, name, dims):
    function, shapes = MAPPED[name]
    stacks = [torch.randint(-1, 6, it) if it is INDEX else torch.rand(it).double() for it in shapes]
    stacks = [
        it.to(device) if dim is not None else it[:1].to(device).expand_as(it)
        for it, dim in zip(stacks, dims, strict=True)
    ]
    given = [it[0] if d is None else it.movedim(0, d) for it, d in zip(stacks, dims, strict=True)]
    for each in (function, func.grad(loss_of(function))):
        looped = torch.stack([each(*item) for item in zip(*stacks, strict=True)])
        assert_close(func.vmap(each, dims)(*given), looped)
    # Autograd outside the map sees only what the map's rules call.
    given[0].requires_grad_()
    (found,) = torch.autograd.grad(func.vmap(function, dims)(*given).sin().sum(), given[0])
    assert_close(found, looped.sum(0) if dims[0] is None else looped.movedim(0, dims[0]))


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_of_group_indices(device):
    index = torch.randint(-1, 4, [3, 10], device=device)
    found = func.vmap(lambda index: group_indices(index, 4, 2))(index)
    assert_close(found, torch.stack([group_indices(each, 4, 2) for each in index]))


def test_vmap_keeps_an_index_to_its_own_item():
    with pytest.raises(IndexError, match="out of range"):
        func.vmap(gather)(torch.zeros(2, 3), torch.tensor([[3], [0]]))


@each_case
def test_checkpoints_and_hooks_on_saved_tensors(device, case):
    given = inputs(device)
    expected = gradients(case, given)
    assert_close(gradients(lambda *it: checkpoint(case, *it, use_reentrant=False), given), expected)
    with torch.autograd.graph.save_on_cpu():
        assert_close(gradients(case, given), expected)


@each_case
def test_autocast_changes_nothing(device, case):
    given = inputs(device)
    with torch.autocast(device):
        found = gradients(case, given)
    assert_close(found, gradients(case, given))


def of_moving_points(points, queries, cell):
    return [
        radius_search(points, 0.5, return_distances=True).distances,
        radius_knn(points, 0.5, 3, queries).distances.clamp(max=9),
        radius_knn(points, 0.5, 3, queries[:1]).distances.clamp(max=9),
        neighbor_list(points, 0.3, cell).vectors,
        gather(points, torch.arange(3, device=points.device)),
    ]


def moving_inputs(device):
    return [it.double().to(device) for it in (torch.rand(60, 3), torch.rand(9, 3), torch.eye(3))]


def test_inputs_may_move_before_the_backward_pass(device):
    given = [it.requires_grad_() for it in moving_inputs(device)]
    losses = [sum(it.sin().sum() for it in of_moving_points(*given)) for _ in range(2)]
    expected = torch.autograd.grad(losses[0], given)
    with torch.no_grad():
        for tensor in given:
            tensor.normal_()
    assert_close(torch.autograd.grad(losses[1], given), expected)


def test_results_may_change_in_place(device):
    given = [it.requires_grad_() for it in moving_inputs(device)]
    expected = torch.autograd.grad(sum(3 * it.sum() for it in of_moving_points(*given)), given)
    found = torch.autograd.grad(sum(it.mul_(3).sum() for it in of_moving_points(*given)), given)
    assert_close(found, expected)


def test_an_index_that_changed_in_place_raises(device):
    points = torch.rand(30, 3, device=device, requires_grad=True)
    nearest, pairs = radius_knn(points, 0.3, 4), neighbor_list(points, 0.3)
    nearest.index.clamp_(min=0), pairs.j.zero_()
    for result in (nearest.distances, pairs.vectors):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_an_input_from_inference_mode(device, frozen):
    given = moving_inputs(device)
    leaves = [it.requires_grad_() for place, it in enumerate(given) if place != frozen]
    expected = torch.autograd.grad(sum(it.sin().sum() for it in of_moving_points(*given)), leaves)
    with torch.inference_mode():
        given[frozen] = given[frozen].clone()
    found = torch.autograd.grad(sum(it.sin().sum() for it in of_moving_points(*given)), leaves)
    assert_close(found, expected)


def test_an_index_from_inference_mode(device):
    values = torch.ones(3, device=device, requires_grad=True)
    with torch.inference_mode():
        index, weights = torch.tensor([[2, -1, 2]], device=device), values[None] * 10
    total = gather(values, index).sum() + gather_sum(values, index, weights).sum()
    (total + scatter(values, index[0], 3, "max").sum()).backward()
    assert values.grad.tolist() == [1, 0, 22]


@each_case
def test_nothing_is_recorded_without_grad(device, case):
    given = inputs(device)
    expected = case(*given).detach()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = case(*given)
        assert not found.requires_grad and torch.equal(found, expected)


def test_the_backward_pass_keeps_nothing_for_a_pair_but_results(device):
    points = torch.rand(300, 3, device=device, requires_grad=True)
    cell, saved = torch.eye(3, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        listed = radius_search(points, 0.3, return_distances=True)
        results = [*listed, *radius_knn(points, 0.3, 16), *neighbor_list(points, 0.3, cell)]
        gather_sum(points, listed.index, listed.distances, listed.row_splits)
    large = {it.data_ptr() for it in saved if it.numel() > points.numel()}
    assert large and large <= {it.data_ptr() for it in results}
