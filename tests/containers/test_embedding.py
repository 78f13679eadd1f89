import copy
import functools

import pytest
import torch
from torch import func, optim

from containers.helpers import keys_of, through_jit_save, through_torch_save, too_many_wide_rows
from spatial_hash import HashEmbedding
from support import ROOT, needs_torchscript, no_waiting, run_python

ADAM = functools.partial(optim.Adam, lr=0.1)
MOMENTUM = functools.partial(optim.SGD, lr=0.05, momentum=0.9)
ADAGRAD = functools.partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.5)
OPTIMIZERS = {
    "adam": (False, ADAM),
    "fused_adamw": (False, functools.partial(optim.AdamW, lr=0.1, amsgrad=True, fused=True)),
    "momentum": (False, MOMENTUM),
    "adagrad": (False, ADAGRAD),
    "rmsprop": (False, functools.partial(optim.RMSprop, centered=True, momentum=0.5)),
    "rprop": (False, optim.Rprop),
    "sparse_adam": (True, functools.partial(optim.SparseAdam, lr=0.1)),
    "sparse_momentum": (True, MOMENTUM),
    "sparse_adagrad": (True, ADAGRAD),
}
each_optimizer = pytest.mark.parametrize(
    ("sparse", "make_optimizer"), OPTIMIZERS.values(), ids=OPTIMIZERS
)


class Reference(torch.nn.Embedding):
    """Torch's own embedding, with a dict that gives each key a row that was never used."""

    def __init__(self, sparse, device):
        super().__init__(400, 2, sparse=sparse, _weight=torch.zeros(400, 2, device=device))
        self.rows, self.used = {}, 0

    def forward(self, keys):
        for key in map(tuple, keys.tolist()):
            if key not in self.rows:
                self.rows[key], self.used = self.used, self.used + 1
        rows = [self.rows[key] for key in map(tuple, keys.tolist())]
        return super().forward(torch.tensor(rows, device=keys.device))

    def erase(self, keys):
        for key in map(tuple, keys.tolist()):
            self.rows.pop(key, None)


def loss_of(embedding, keys):
    return (embedding(keys) - keys[:, 1:2] - 0.3).square().mean()


def train(embedding, optimizer, device, steps):
    """Grows and evicts at each awkward moment: between forwards, backwards and the step."""
    for step in steps:
        first, second, third = (
            keys_of(range(n, 3 * n + 2), device) for n in (step, 2 * step, 4 * step)
        )
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        loss = loss_of(embedding, first)
        embedding.erase(first[:1])
        (loss + loss_of(embedding, second)).backward()
        embedding.erase(second[-2:])
        loss_of(embedding, third).backward()
        optimizer.step()
        embedding.erase(third[1:2])


def assert_same_vectors(embedding, reference, device):
    keys = torch.tensor(list(reference.rows), dtype=torch.int32, device=device)
    assert embedding.size() == len(keys)
    torch.testing.assert_close(embedding(keys, False), reference(keys))


def test_training_adds_keys_and_evaluation_does_not(device, backend):
    embedding = HashEmbedding(4, 3, capacity=2, device=device, backend=backend)
    keys = keys_of([5, 6, 5, 7, 8, 9], device).view(2, 3, 3)
    assert torch.equal(embedding(keys), torch.zeros(2, 3, 4, device=device))
    with torch.no_grad():
        embedding.weight += torch.arange(1, 6, device=device)[:, None]
    embedding.eval()
    assert embedding(keys_of([7, 1], device))[:, 0].tolist() == [3, 0]
    assert embedding(keys[0, 1]).tolist() == [2] * 4
    assert embedding(keys[:, :0]).shape == (2, 0, 4)
    assert embedding.size() == 5
    embedding(keys_of([1], device), insert=True)
    embedding.train()(keys_of([2], device), insert=False)
    assert embedding.size() == 6
    assert embedding.erase(keys).tolist() == [[True, True, False], [True] * 3]


def test_scalar_keys_and_bad_shapes():
    ids = HashEmbedding(4, 1, key_dtype=torch.int64)
    for shape, leading in [((5,), (5,)), ((1,), (1,)), ((2, 5, 1), (2, 5))]:
        assert ids(torch.ones(shape, dtype=torch.int64)).shape == (*leading, 4)
    with pytest.raises(RuntimeError, match=r"keys must have shape \[..., 1\], got \[2, 5\]"):
        ids(torch.ones(2, 5, dtype=torch.int64))


@each_optimizer
def test_training_through_growth_and_eviction_equals_a_plain_embedding(
    device, sparse, make_optimizer
):
    embedding = HashEmbedding(2, 3, capacity=1, sparse=sparse, device=device)
    reference, weight = Reference(sparse, device), embedding.weight
    for each in (embedding, reference):
        train(each, make_optimizer(each.parameters()), device, range(8))
    assert embedding.weight is weight
    assert weight.grad.is_sparse == sparse
    assert_same_vectors(embedding, reference, device)


@each_optimizer
@pytest.mark.parametrize("capacity", [1, 300])
def test_a_checkpoint_resumes_exactly(device, sparse, make_optimizer, capacity):
    def new(capacity):
        embedding = HashEmbedding(2, 3, capacity=capacity, sparse=sparse, device=device)
        return embedding, make_optimizer(embedding.parameters())

    original, resumed = new(1), new(capacity)
    train(*original, device, range(3))
    # Growth and an eviction that the optimizer has not yet seen.
    original[0](keys_of(range(100, 140), device))
    for source, target in zip(original, resumed, strict=True):
        target.load_state_dict(through_torch_save(source.state_dict()))
    for each in (original, resumed):
        train(*each, device, range(3, 7))
    # On CUDA, torch's SGD adds a sparse gradient in no fixed order.
    rounding = 1e-6 if device == "cuda" and sparse and make_optimizer is MOMENTUM else 0
    torch.testing.assert_close(resumed[0].weight, original[0].weight, rtol=0, atol=rounding)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_growth_inside_a_closure(device, by_keyword):
    embedding, reference = HashEmbedding(2, 3, capacity=1, device=device), Reference(False, device)
    for each in (embedding, reference):
        optimizer = ADAM(each.parameters())
        for count in (2, 9, 40):

            def closure(each=each, count=count):
                each.zero_grad()
                each.erase(keys_of([1], device))
                loss_of(each, keys_of(range(count), device)).backward()

            optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert_same_vectors(embedding, reference, device)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copied_moved_and_cast_embedding_trains(device, duplicate):
    embedding = duplicate(HashEmbedding(2, 3, capacity=1)).to(device, torch.float64)
    reference = Reference(False, device).double()
    for each in (embedding, reference):
        train(each, ADAM(each.parameters()), device, range(5))
    assert_same_vectors(embedding, reference, device)


def test_an_embedding_made_on_the_meta_device_loads_and_trains(device):
    embedding, reference = HashEmbedding(2, 3, device="meta"), Reference(False, device)
    state = HashEmbedding(2, 3, capacity=3, device=device).state_dict()
    embedding.load_state_dict(state, assign=True)
    for each in (embedding, reference):
        train(each, ADAM(each.parameters()), device, range(5))
    assert_same_vectors(embedding, reference, device)


def test_a_compiled_optimizer_follows_growth(device):
    embedding, reference = HashEmbedding(2, 3, capacity=1, device=device), Reference(False, device)
    optimizer = ADAM(embedding.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(embedding, optimizer, device, range(4))
    train(reference, ADAM(reference.parameters()), device, range(4))
    assert_same_vectors(embedding, reference, device)


def test_torch_func_differentiates_lookups(device):
    embedding, keys = HashEmbedding(2, 3, capacity=3, device=device), keys_of([1, 9, 2, 1], device)
    embedding(keys_of([1, 2], device))
    embedding.eval()

    def ours(weight, keys=keys):
        return func.functional_call(embedding, {"weight": weight}, keys).pow(3).sum()

    def plain(weight):
        return weight[[0, 1, 0]].pow(3).sum()

    weights = torch.rand(2, 3, 2, device=device)
    for derive, given in [
        (func.grad, weights[0]),
        (func.jacfwd, weights[0]),
        (func.hessian, weights[0]),
        (lambda loss: func.vmap(func.grad(loss)), weights),
        (lambda loss: func.grad(lambda each: func.vmap(loss)(each).sum()), weights),
    ]:
        torch.testing.assert_close(derive(ours)(given), derive(plain)(given))
    for_each_key = func.vmap(func.grad(ours), in_dims=(None, 0))(weights[0], keys[:, None])
    torch.testing.assert_close(for_each_key.sum(0), func.grad(plain)(weights[0]))


def test_torch_func_differentiates_another_input_beside_a_lookup(device):
    embedding, keys = HashEmbedding(2, 3, device=device), keys_of([1, 2], device)
    embedding(keys)
    torch.nn.init.normal_(embedding.eval().weight)
    gradient = func.grad(lambda scale: (embedding(keys) * scale).sum())(
        torch.ones(2, device=device)
    )
    torch.testing.assert_close(gradient, embedding.weight[:2].sum(0))


def test_a_substitute_for_the_weight_does_not_grow(device):
    embedding, keys = HashEmbedding(2, 3, capacity=1, device=device), keys_of([1, 2], device)

    def loss(weight):
        return func.functional_call(embedding, {"weight": weight}, keys).sum()

    for call in (loss, func.grad(loss)):
        with pytest.raises(RuntimeError, match="insert=False"):
            call(torch.ones(1, 2, device=device))
    assert (embedding.size(), embedding.capacity()) == (0, 1)


def test_a_missing_key_is_not_in_a_sparse_gradient(device):
    embedding = HashEmbedding(2, 3, sparse=True, device=device)
    embedding(keys_of([1, 2], device))
    embedding(keys_of([9, 2], device), insert=False).sum().backward()
    assert embedding.weight.grad.coalesce().indices().tolist() == [[1]]


def test_new_and_cleared_rows_start_at_zero(device):
    embedding = HashEmbedding(2, 3, capacity=4, device=device)
    torch.nn.init.ones_(embedding.weight)
    penalty = embedding.weight.square().sum()
    vectors = embedding(keys_of([1], device))
    assert not vectors.any()
    (vectors.add_(1).sum() + penalty).backward()
    embedding.clear()
    assert not embedding.weight.any()
    assert not embedding.weight.grad.any()


def test_a_full_fixed_embedding_gives_zeros(device):
    embedding = HashEmbedding(2, 3, capacity=2, grow=False, device=device)
    embedding(keys_of([1], device))
    torch.nn.init.ones_(embedding.weight)
    assert embedding(keys_of([1, 2, 3], device))[:, 0].tolist() == [1, 0, 0]
    assert embedding.refused_inserts() == 1


def test_running_out_of_memory_leaves_the_embedding_whole(device):
    embedding = HashEmbedding(1 << 24, 1, capacity=1, device=device)
    keys = too_many_wide_rows(device)
    embedding(keys[:1]).sum().backward()
    with pytest.raises(RuntimeError, match="memory"):
        embedding(keys)
    assert (embedding.size(), embedding.capacity(), len(embedding.weight.grad)) == (1, 1, 1)


def simple_training(forward, embedding, device):
    optimizer = ADAM(embedding.parameters())
    for step in range(6):
        optimizer.zero_grad()
        loss_of(forward, keys_of(range(5 * step, 5 * step + 12), device)).backward()
        optimizer.step()
        embedding.erase(keys_of([5 * step + 7], device))


@needs_torchscript
def test_a_scripted_embedding_trains_grows_and_is_saved(device):
    scripted = torch.jit.script(HashEmbedding(2, 3, capacity=1)).to(device)
    reference = Reference(False, device)
    for each in (scripted, reference):
        simple_training(each, each, device)
    loaded = through_jit_save(scripted)
    assert_same_vectors(loaded, reference, device)
    assert not loaded(keys_of(range(100, 200), device)).any()
    assert loaded.size() == len(reference.rows) + 100


@pytest.mark.parametrize(
    ("grow", "compiler"), [(True, "aot_eager"), (False, "aot_eager"), (False, "inductor")]
)
def test_a_compiled_embedding_trains(device, grow, compiler):
    embedding = HashEmbedding(2, 3, capacity=1 if grow else 50, grow=grow, device=device)
    reference = Reference(False, device)
    embedding.erase = torch.compile(embedding.erase, fullgraph=not grow, backend=compiler)
    simple_training(
        torch.compile(embedding, fullgraph=not grow, backend=compiler), embedding, device
    )
    simple_training(reference, reference, device)
    assert_same_vectors(embedding, reference, device)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_sparse_embedding_compiles_whole(device, compiler):
    embedding = HashEmbedding(2, 3, capacity=3, grow=False, sparse=True, device=device)
    compiled = torch.compile(embedding, fullgraph=True, backend=compiler)
    plain = Reference(True, device)
    optimizers = [optim.SparseAdam(each.parameters(), lr=0.1) for each in (embedding, plain)]
    # Keys above 2 are refused, and must not make the optimizer step any row.
    for numbers in ([0, 1, 2, 1], [7, 2, 8, 2], [7, 8, 9, 7], [1, 7, 8, 9]):
        keys = keys_of(numbers, device)
        is_kept = keys[:, 0] <= 2
        vectors = compiled(keys)
        assert not vectors[~is_kept].any()
        (vectors - keys[:, :2] - 0.5).square().sum().backward()
        if is_kept.any():
            (plain(keys[is_kept]) - keys[is_kept, :2] - 0.5).square().sum().backward()
        else:
            plain.weight.grad = torch.zeros_like(plain.weight).to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(embedding.weight, plain.weight[:3])


@pytest.mark.parametrize("freeze", [True, False])
def test_from_pretrained_gives_each_key_its_vector(device, freeze):
    keys, vectors = keys_of([5, 3, 9], device).long(), torch.rand(3, 4, device=device).double()
    embedding = HashEmbedding.from_pretrained(vectors, freeze, keys=keys, capacity=1)
    assert torch.equal(embedding(keys.flip(0)), vectors.flip(0))
    assert not embedding(keys + 100).any() and embedding.weight.requires_grad != freeze
    with pytest.raises(ValueError, match="1 repeat an earlier one"):
        HashEmbedding.from_pretrained(vectors, keys=keys[[0, 1, 0]])
    with pytest.raises(TypeError, match="'keys'"):
        HashEmbedding.from_pretrained(vectors)


@pytest.mark.parametrize(
    ("option", "value"), [("max_norm", 1.0), ("padding_idx", 0), ("scale_grad_by_freq", True)]
)
def test_an_inherited_option_that_would_do_nothing_is_refused(option, value):
    with pytest.raises(ValueError, match=f"does not support {option}"):
        setattr(HashEmbedding(2, 3), option, value)


def test_a_training_step_does_not_wait(cuda):
    embedding = HashEmbedding(2, 3, capacity=100, device=cuda)
    optimizer, keys = ADAM(embedding.parameters()), keys_of(range(20), cuda)
    with no_waiting():
        for _ in range(2):
            loss_of(embedding, keys).backward()
            optimizer.step()
            embedding.erase(keys[:5])
    assert embedding.size() == 15


def test_the_feature_grid_example_learns(tmp_path, device):
    picture = tmp_path / "grid.png"
    options = ["--size", 48, "--steps", 120, "--device", device, "--out", picture]
    output = run_python(ROOT / "examples/feature_grid.py", *options)
    assert float(output.split("PSNR ")[1].split()[0]) > 18
    assert picture.read_bytes().startswith(b"\x89PNG")
