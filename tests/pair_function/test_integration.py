"""`NeighborReduce` in torch's compilers and files, and with bad input."""

import copy
import io
from functools import partial

import pytest
import torch

from spatial_hash import NeighborReduce
from spatial_hash._library import native
from support import needs_torchscript, no_waiting, run_python

ops = torch.ops.spatial_hash


def weighted(offset, mass, kind, table):
    return table[kind] * mass * offset.square().sum().sin(), offset * mass, kind > 0


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sums, self.reach = (
            NeighborReduce(weighted, "mean"),
            NeighborReduce(lambda x: x.norm(), "max"),
        )
        self.table = torch.nn.Parameter(torch.tensor([0.5, 2.0]))

    def forward(self, points: torch.Tensor, mass: torch.Tensor, kind: torch.Tensor):
        a, b, c = self.sums(points, 0.3, values=[mass, kind], params=[self.table])
        return (
            a
            + b.square().sum(1)
            + c
            + self.reach(points, 0.3, cell=torch.eye(3, device=points.device))
        )


def inputs(device, count=70):
    points, mass = torch.rand(count, 3, device=device), torch.rand(count, device=device)
    return points.requires_grad_(), mass, torch.randint(2, (count,), device=device)


def derivatives(model, given, twice=True):
    result = model(*given)
    (forces,) = torch.autograd.grad(result.square().sum(), given[0], create_graph=twice)
    return [
        result,
        forces,
        *(torch.autograd.grad(forces.square().sum(), list(model.parameters())) if twice else ()),
    ]


def assert_near(results, expected):
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@needs_torchscript
def test_a_saved_script_has_its_derivatives_and_refuses_other_shapes(device):
    model, given = Model().to(device), inputs(device)
    expected = derivatives(model, given)
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    for _ in range(3):
        assert_near(derivatives(loaded, given), expected)
    with pytest.raises(torch.jit.Error, match="was not traced with these shapes"):
        loaded(given[0][:, :2], *given[1:])


def test_a_module_that_was_never_called_compiles_once(device):
    model = Model().to(device)
    compiled = torch.compile(
        copy.deepcopy(model), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for count, stance in [(70, "default"), (90, "fail_on_recompile")]:
        given = inputs(device, count)
        with torch.compiler.set_stance(stance):
            found = derivatives(compiled, given, twice=False)
        assert_near(found, derivatives(model, given, twice=False))


def test_two_compiled_modules_keep_their_own_functions(device):
    points = torch.rand(30, 3, device=device)
    for module in (NeighborReduce(lambda x: x.sum()), NeighborReduce(lambda x: x.amax())):
        compiled = torch.compile(module, fullgraph=True, backend="eager")
        assert torch.equal(compiled(points, 0.5), module(points, 0.5))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["export", pytest.param("trace", marks=needs_torchscript)])
def test_recorded_programs(device, how):
    model, example, given = Model().to(device), inputs(device), inputs(device)
    if how == "export":
        recorded = torch.export.export(model, example).module()
    else:
        recorded, given = torch.jit.trace(model, example, check_trace=False), inputs(device, 45)
    assert_near(derivatives(recorded, given), derivatives(model, given))


def test_transforms_and_what_has_no_derivative(device):
    points, module = torch.rand(30, 3, device=device), NeighborReduce(lambda x: x.sum() ** 4)

    def total(points):
        return module(points, 0.5).sum()

    expected = torch.autograd.functional.vjp(total, points)[1]
    assert_near(torch.func.grad(total)(points), expected)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(total, (points,), (points,))
    found = total(points.requires_grad_())
    with pytest.raises(NotImplementedError, match="no third derivative"):
        for _ in range(3):
            found = torch.autograd.grad(found, points, create_graph=True)[0].square().sum()


@pytest.mark.caching_allocator
def test_a_step_never_waits_and_replays_in_a_graph(cuda):
    model, given = Model().to(cuda), inputs(cuda)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        derivatives(model, given)
        with no_waiting():
            derivatives(model, given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = derivatives(model, given)
    given[0].detach().uniform_()
    graph.replay()
    assert_near(found, derivatives(model, given))


def branches(x):
    return x if x.sum() > 0 else -x


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.floor())
    backward = staticmethod(lambda _, gradient: gradient)


class RoundedWithGrad(Rounded):
    forward = staticmethod(torch.enable_grad()(Rounded.forward))


OUTER = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, r"reads a tensor's value(?s:.*)test_integration.py, line \d+: return x if"),
        (lambda x: x.cumsum(0), r"cannot use cumsum\n.*line \d+: .*x.cumsum"),
        (lambda x: x * OUTER, "closes over a tensor of shape"),
        (lambda x: OUTER, "closes over"),
        (lambda x: x + torch.rand(3), "cannot use rand"),
        (lambda x: x[x > 0], "cannot use index here, since a mask"),
        (lambda x: x.double(), "cannot compute in torch.float64"),
        (torch.func.grad(lambda x: x @ x), "cannot take a derivative itself"),
        (torch.no_grad()(lambda x: x * 2), "cannot use no_grad"),
        (Rounded.apply, "cannot use an autograd.Function"),
        (RoundedWithGrad.apply, "cannot use an autograd.Function"),
        (torch.inference_mode()(lambda x: x * 2), "nor inference_mode"),
        (lambda x: x.clone().detach().mul_(2), "one side of a detach"),
        (lambda x: x * torch.tensor([*OUTER]), "closes over"),
        (lambda x: torch.tensor([x[0], x[1]]), "use stack"),
        (lambda x: 1.0, "must return a tensor"),
        (lambda x: x.repeat(43), "at most 128 numbers, got 129"),
        (
            lambda x: (x.repeat(50)[:, None] * x.repeat(50)).sum(),
            "at most 20,000 scalar operations",
        ),
    ],
)
def test_a_bad_function_is_named(function, message):
    with pytest.raises(RuntimeError, match=message):
        NeighborReduce(function)(torch.rand(4, 3), 1.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": [torch.zeros(5)]}, r"values\[0\] must have 4 rows"),
        ({"query_values": [torch.zeros(())]}, r"query_values\[0\] must have 4 rows"),
        ({"params": [torch.zeros(2).double()]}, r"params\[0\] must hold .* the points' dtype"),
        ({"values": torch.zeros(4)}, "values must be a list"),
        ({"params": [0.5]}, "params must be a list of Tensor"),
        ({"values": [torch.zeros(4, 129)]}, "at most 128 numbers in all, got 129"),
        ({"points": torch.zeros(4, 4)}, "must have shape"),
        ({"points": torch.zeros(4, 3).long()}, "points must be float16"),
        ({"radius": 0}, "radius must be positive"),
        ({"radius": torch.ones(4), "cell": torch.eye(3)}, "radius must be a number with a cell"),
    ],
)
def test_bad_arguments_are_named(device, change, message):
    arguments = {"points": torch.zeros(4, 3), "radius": 1.0} | change
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda it: it.to(device), arguments)
    with pytest.raises((RuntimeError, ValueError), match=message):
        NeighborReduce(lambda x, *_: x)(**moved)
    with pytest.raises(ValueError, match="reduce must be"):
        NeighborReduce(abs, "first")


@pytest.mark.parametrize("kind", [-1, 2])
def test_a_bad_index_raises(kind):
    kinds, table = torch.tensor([0, 1, kind]), torch.ones(2, 2)
    for function in (
        lambda x, k, w: w[1, k],
        lambda x, k, w: w.exp()[k],
        lambda x, k, w: 5 // (k + 1) // (k - 2),
    ):
        with pytest.raises(IndexError, match="indices must be in range"):
            NeighborReduce(function)(torch.zeros(3, 1), 1.0, values=[kinds], params=[table])


def test_a_bad_index_is_a_device_side_assertion(cuda):
    code = """if True:
        import torch, spatial_hash
        one = torch.ones(1, device="cuda")
        module = spatial_hash.NeighborReduce(lambda x, k, w: w[k])
        found = module(one[None], 1, None, [one.long()], None, [one])
        try:
            found.cpu()
        except RuntimeError as error:
            print(error)
    """
    assert "device-side assert" in run_python("-c", code)


def test_a_bad_cell(device):
    points, cell = torch.rand(5, 3, device=device), torch.zeros(3, 3, device=device)
    call = partial(NeighborReduce(lambda x: x), points, 1, cell=cell)
    if device == "cpu":
        with pytest.raises(RuntimeError, match="cell"):
            call()
    else:
        assert call().isnan().all()


def run_program(program, device="cpu", **tables):
    names = [
        "values",
        "query_values",
        "params",
        "query_cells",
        "integers",
        "query_integers",
        "integer_params",
    ]
    search = (
        torch.tensor([[0.0], [1.0]], device=device),
        1.0,
        None,
        None,
        None,
        None,
        False,
        None,
        [1],
        None,
    )
    return ops._neighbor_reduce(*search, program, "sum", *map(tables.get, names))


def test_version_1_of_the_stored_form_runs(device):
    lines = ["1 1 1 0 2 1 0 0", "offset 0", "values 0", "integers 0", "params_at 2", "number 0.5"]
    lines += ["add 0 4", "mul 5 1", "mul 6 3", "out 7", "whole -3", "int_add 2 8", "out 9"]
    tables = {"values": [2.0, 4.0], "params": [10.0, 1.0], "integers": [1, 0]}
    tables = {name: torch.tensor(numbers, device=device) for name, numbers in tables.items()}
    floats, integers, _ = run_program("\n".join(lines), device, **tables)
    assert (floats.tolist(), integers.tolist()) == ([[61], [19]], [[-5], [-5]])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("", "must start with its version"),
        ("2 1 0 0 0 0 0 0", "reads version 1, got 2"),
        ("1 1 200 0 0 0 0 0", "at most 128 numbers"),
        ("1 3 0 0 0 0 0 0", "points must have 3 axes"),
        ("1 1 1 0 0 0 0 0", "values must be given"),
        *(
            (f"1 1 0 0 0 0 0 0\noffset 0\n{line}", f"line 3 is not.*{message}")
            for line, message in [
                ("offset 1", "a column below 1"),
                ("params 0", "a column below 0"),
                ("params_at 0", "not empty"),
                ("add 0 1", "an earlier value"),
                ("add 0", "the number of a value"),
                ("int_add 0 0", "another type"),
                ("number 1); fail(", "a number"),
                ("neg 0 0", "the end of the line"),
                ("asm", "an operation"),
            ]
        ),
        pytest.param(
            "1 1 0 0 0 0 0 0\noffset 0" + "\nout 0" * 130, "must give at most", id="outputs"
        ),
        pytest.param(
            "1 1 0 0 0 0 0 0" + "\noffset 0" * 300_000, "at most 262144 lines", id="lines"
        ),
    ],
)
def test_a_malformed_program_says_why(program, message):
    with pytest.raises(RuntimeError, match=message):
        run_program(program)


def test_a_function_at_the_limits_has_both_derivatives(device):
    def network(offset, features, weights):
        hidden = (weights @ features).tanh()
        return hidden * offset.square().sum()

    points, features, weights = (
        torch.rand(shape, dtype=torch.float64, device=device)
        for shape in [(6, 3), (6, 128), (128, 128)]
    )
    points, weights = points.requires_grad_(), ((weights - 0.5) / 3).requires_grad_()
    offsets = points - points[:, None]
    results = []
    for found in (
        NeighborReduce(network)(points, 2, values=[features], params=[weights]),
        offsets.square().sum(2) @ (features @ weights.T).tanh(),
    ):
        (forces,) = torch.autograd.grad(found.square().sum(), points, create_graph=True)
        results.append([found, forces, *torch.autograd.grad(forces.square().sum(), weights)])
    torch.testing.assert_close(*results)


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU-only torch brings no NVRTC")
def test_every_operation_compiles_for_cuda():
    unary = "neg abs sign floor reciprocal sqrt rsqrt exp expm1 log log1p"
    unary += " sin cos acos tanh sigmoid erf erfc single"
    binary = "add sub mul div fmod pow atan2 max min less at_most equal carry"
    of_integers = "int_add int_sub int_mul int_div int_and int_xor int_less int_equal checked"
    lines = ["offset 0", "integers 0", "params_at 1", "values 0", "query_values 0", "real 1"]
    lines += ["integer 0", "select 0 2 3", "int_select 0 1 6", "number nan", "integer_params_at 1"]
    for names, arguments in [(unary, "0"), (binary, "0 2"), (of_integers, "1 6")]:
        lines += [f"{name} {arguments}" for name in names.split()]
    # A long program is interpreted.
    chain = [f"sin {len(lines) - 1 + it if it else 0}" for it in range(5000)]
    for more, options in [
        ([], ("sum", 0, False, 75)),
        ([], ("max", 2, True, 90)),
        (chain, ("max", 0, False, 90)),
        (chain, ("max", 2, True, 90)),
    ]:
        outputs = [f"out {it}" for it in (*range(len(lines)), len(lines + more) - 1)]
        images = native.compile_pair_function(
            "\n".join(["1 3 1 1 99 1 0 1", *lines, *more, *outputs]), *options
        )
        assert images and all(image.startswith(b"\x7fELF") for image in images)
