"""Every optimizer of torch, on buffers that grow."""

import inspect

import pytest
import torch
from torch import optim

from containers.helpers import keys_of
from spatial_hash import HashEmbedding, HashMap
from spatial_hash.containers import optimizers, row_state

DENSE = [
    each
    for each in vars(optim).values()
    if isinstance(each, type) and issubclass(each, optim.Optimizer)
    if each not in (optim.Optimizer, optim.SparseAdam)
]
# Their steps depend on the number of rows, so free rows change them.
WHOLE_TENSOR = ["Adafactor", "Muon"]


def train(make_optimizer, capacity, shape, dtype, device):
    """Returns the vectors, and the ratio of the loss after to that before each set of keys."""
    learned = HashMap(capacity, torch.int32, 3, dtype, shape, device)
    # A second parameter, since LBFGS keeps one state for all.
    other = torch.zeros(2, 2, dtype=dtype, device=device, requires_grad=True)
    optimizer = make_optimizer([learned.value_tensor().requires_grad_(), other])
    ratios = []
    for count in (1, 5, 30):
        keys = keys_of(range(count), device)
        target = (keys[:, 0] % 3 + 1).view(-1, *[1] * len(shape)) * (
            1 + 1j if dtype.is_complex else 1
        )

        def closure(keys=keys, target=target):
            optimizer.zero_grad()
            learned.activate(keys)
            loss = (learned.lookup(keys) - target).abs().square().sum()
            loss.backward()
            return loss.detach()

        losses = [optimizer.step(closure) for _ in range(3)]
        ratios.append(float(losses[-1] / losses[0]))
    return learned.lookup(keys), ratios


@pytest.mark.parametrize("shape", [(), (2,), (2, 3), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("make_optimizer", DENSE)
def test_every_optimizer_trains_a_map_through_growth(device, make_optimizer, shape):
    if make_optimizer.__name__ == "Muon" and len(shape) != 1:
        pytest.skip("Muon takes only matrices")
    grown, ratios = train(make_optimizer, 1, shape, torch.float64, device)
    assert max(ratios) < 1
    if make_optimizer.__name__ not in WHOLE_TENSOR:
        reserved, _ = train(make_optimizer, 30, shape, torch.float64, device)
        rounding = 1e-3 if make_optimizer is optim.LBFGS else 1e-12
        torch.testing.assert_close(grown, reserved, rtol=0, atol=rounding)


@pytest.mark.parametrize(
    "make_optimizer",
    [optim.Adam, optim.Rprop, lambda values: optim.Adagrad(values, initial_accumulator_value=2)],
    ids=["Adam", "Rprop", "Adagrad"],
)
def test_new_complex_rows_get_the_optimizers_initial_state(device, make_optimizer):
    grown, reserved = (train(make_optimizer, n, (2,), torch.complex128, device)[0] for n in (1, 30))
    torch.testing.assert_close(grown, reserved)


@pytest.mark.parametrize("make_optimizer", DENSE)
def test_every_optimizer_trains_an_embedding_through_growth_and_eviction(device, make_optimizer):
    embedding = HashEmbedding(2, 3, capacity=1, device=device)
    optimizer = make_optimizer(embedding.parameters())
    for count in (1, 5, 30):
        keys = keys_of(range(count), device)

        def closure(keys=keys):
            optimizer.zero_grad()
            loss = (embedding(keys) - keys[:, :2] - 0.5).square().sum()
            loss.backward()
            return loss.detach()

        losses = [optimizer.step(closure) for _ in range(3)]
        assert losses[-1] < losses[0]
        embedding.erase(keys[:1])


class Factored(optim.Optimizer):
    """Not torch's. It keeps sums for each element, each row, each column and each two columns."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for leaf in self.param_groups[0]["params"]:
            state, squares = self.state[leaf], leaf.grad.square()
            terms = {"each": squares, "rows": squares.sum(1), "columns": squares.sum(0, True)}
            for name, term in {
                **terms,
                "flat": squares.sum(0),
                "pairs": squares.T @ squares,
            }.items():
                state.setdefault(name, torch.zeros_like(term)).add_(term)
            scale = state["each"] + state["rows"][:, None] + state["columns"] + state["flat"]
            leaf -= leaf.grad / (1 + scale + state["pairs"].sum(0)).sqrt()


def test_only_state_by_row_grows_and_is_evicted(device):
    embedding = HashEmbedding(2, 3, capacity=3, device=device)
    plain = torch.zeros(40, 2, device=device, requires_grad=True)
    ours, theirs = Factored(embedding.parameters()), Factored([plain])
    for count in (3, 5, 40):
        keys = keys_of(range(count), device)
        for optimizer, vectors in [(ours, embedding(keys)), (theirs, plain[:count])]:
            optimizer.zero_grad()
            (vectors - keys[:, :2] - 0.5).square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(embedding(keys), plain[:count])
        embedding.erase(keys[:1])
        for tensor in (plain.data, theirs.state[plain]["each"], theirs.state[plain]["rows"]):
            tensor[0] = 0
    torch.testing.assert_close(
        ours.state[embedding.weight]["columns"], theirs.state[plain]["columns"]
    )


def test_state_that_could_be_by_row_or_by_column_is_refused():
    embedding = HashEmbedding(2, 3, capacity=1)
    optimizer = Factored(embedding.parameters())
    embedding(keys_of([1])).sum().backward()
    optimizer.step()
    embedding(keys_of([2])).sum().backward()
    with pytest.raises(RuntimeError, match=r"cannot tell .* start with a capacity above 2"):
        optimizer.step()


@pytest.mark.parametrize("kind", [each for each in DENSE if each is not optim.LBFGS])
def test_torch_names_and_starts_its_state_as_we_expect(kind):
    """Neither is public. A step without a gradient leaves state at or near its first value."""
    wanted = {"momentum": 0.5, "amsgrad": True, "centered": True, "initial_accumulator_value": 3}
    options = {k: v for k, v in wanted.items() if k in inspect.signature(kind).parameters}
    for shape in [(7, 2)] if kind.__name__ == "Muon" else [(7,), (7, 2), (7, 2, 3)]:
        leaf = torch.zeros(shape, requires_grad=True)
        leaf.grad, optimizer = torch.zeros(shape), kind([leaf], lr=0.25, **options)
        optimizer.step()
        by_row = {n: v for n, v in optimizer.state[leaf].items() if v.shape[:1] == (7,)}
        named = optimizer.state[leaf].keys() & row_state.TORCH_NAMES
        assert by_row.keys() == named | ({"col_var"} if "row_var" in named and shape[2:] else set())
        assert by_row
        for name, value in by_row.items():
            first = optimizer.defaults.get(optimizers._INITIAL_OPTION.get(name), 0)
            torch.testing.assert_close(value, torch.full_like(value, first))


def test_lbfgs_keeps_what_a_restart_resets():
    leaf = torch.ones(7, requires_grad=True)
    optimizer = optim.LBFGS([leaf], max_iter=1)
    leaf.grad = torch.ones(7)
    optimizer.step(lambda: 1.0)
    state = optimizer.state[leaf]
    assert (state["n_iter"], len(state["prev_flat_grad"]), optimizer._numel_cache) == (1, 7, 7)


def test_lbfgs_forgets_an_evicted_key(device):
    embedding = HashEmbedding(2, 3, capacity=4, device=device)
    optimizer = optim.LBFGS(embedding.parameters(), max_iter=2)
    keys = keys_of(range(1, 5), device)

    def step(keys):
        def closure():
            optimizer.zero_grad()
            loss = (embedding(keys) - keys[:, :2]).pow(4).sum()
            loss.backward()
            return loss.detach()

        optimizer.step(closure)

    step(keys)
    embedding.erase(keys[:1])
    step(keys[1:])
    assert not embedding.weight[0].any()
