"""Runs a function of one pair on symbolic tensors, and writes down what torch would compute.

It listens below torch's Python layer, where every spelling of an operation has one name.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .formulas import ELEMENTWISE, REDUCTIONS, TESTS, total
from .refusals import NoTensorsInLists, TracingError, ensure_plain_autograd, refusal
from .scalars import Program, Scalar
from .symbolic import FIRST_PARAM, Symbolic, indexed

MAX_NUMBERS, MAX_OPERATIONS = 128, 20_000
# Picking by an index takes scalars that no operation is charged for.
_MAX_SCALARS = 1 << 18

_MOVES = {
    *["view", "_unsafe_view", "reshape", "expand", "squeeze", "unsqueeze", "permute", "transpose"],
    *["t", "select", "slice", "split", "split_with_sizes", "unbind", "diagonal", "alias", "clone"],
    *["flip", "roll", "repeat", "tril", "triu", "diag_embed", "cat", "stack", "as_strided"],
}
_OF_SHAPES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OTHER_NAMES = {"max.default": "amax", "min.default": "amin"}
_OTHER_NAMES |= {"empty_like.default": "zeros_like", "new_empty.default": "new_zeros"}
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "vdot"}

# A dtype and a shape.
Spec = tuple[torch.dtype, tuple[int, ...]]


def _stand_in(tensor: Tensor) -> Tensor:
    """For torch to check the arguments, and to give the result's shape and dtype."""
    return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)


class _Tracer(TorchDispatchMode):
    def __init__(self, real: torch.dtype) -> None:
        super().__init__()
        self.program, self.real, self.operations = Program(), real, 0
        # Both sides of each `detach`, which in torch share their memory.
        self.detached: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        ensure_plain_autograd()
        if name == "lift_fresh":
            return self.constants(args[0])
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and not isinstance(tensor, Symbolic):
                raise refusal(
                    f"closes over a tensor of shape {list(tensor.shape)}: pass it in params"
                )
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        try:
            result = self.dispatch(func, _OTHER_NAMES.get(func.__name__, name), args, kwargs)
        except NotImplementedError as error:
            raise refusal(f"cannot use {name} here, since {error}") from None
        self.charge(MAX_OPERATIONS * (len(self.program.scalars) > _MAX_SCALARS))
        return result

    def dispatch(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        def on_stand_ins(operator: Any = func) -> Any:
            given, named = tree_map_only(Symbolic, _stand_in, (args, kwargs))
            return operator(*given, **named)

        tensors = [each for each in tree_leaves(args) if isinstance(each, Symbolic)]
        if torch.Tag.nondeterministic_seeded in func.tags or "out" in kwargs:
            raise refusal(f"cannot use {name}{' with out' * ('out' in kwargs)}")
        if name in ("copy_", "fill_", "zero_"):
            return self.assign(args[0], args[1] if args[1:] else 0)
        if name.endswith("_") and (plain := name[:-1]) in ELEMENTWISE | TESTS:
            return self.assign(
                args[0],
                self.elementwise(plain, args, kwargs, on_stand_ins(getattr(torch.ops.aten, plain))),
            )
        if name in ELEMENTWISE | TESTS and func.__name__ != "where.default":
            result = self.elementwise(name, args, kwargs, on_stand_ins())
            self.detached += [args[0].numbers, result.numbers] if name == "detach" else []
            return result
        if name in _MOVES and func.__name__ != "view.dtype":
            dtype = (
                tree_leaves(on_stand_ins())[0].dtype
                if name in ("cat", "stack")
                else tensors[0].dtype
            )
            given = tree_map_only(Symbolic, lambda it: self.cast(it, dtype).numbers, args)
            return tree_map_only(
                Tensor, lambda it: Symbolic(self.program, it, dtype), func(*given, **kwargs)
            )
        if name == "_to_copy":
            converted = self.cast(args[0], kwargs.get("dtype") or args[0].dtype)
            return Symbolic(self.program, converted.numbers.clone(), converted.dtype)
        if name in REDUCTIONS:
            names = [argument.name for argument in func._schema.arguments]
            return self.reduction(
                name, dict(zip(names, args, strict=False)) | kwargs, on_stand_ins()
            )
        if name in _PRODUCTS:
            return self.product(args[0], args[1], on_stand_ins())
        if name in ("index", "index_select", "embedding"):
            return self.indexed(name, args)
        if name in _OF_SHAPES:
            return self.constants(on_stand_ins(getattr(torch.ops.aten, name)))
        with self:
            composed = _COMPOSED.get(name, func.decompose)(*args, **kwargs)
        return (
            self.of_constants(func, name, args, kwargs) if composed is NotImplemented else composed
        )

    def of_constants(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        def constant(tensor: Symbolic) -> Tensor:
            if (
                (values := tensor.as_constant()) is not None
                and not func._schema.is_mutable
                and not func.is_view
            ):
                return values
            if name == "_local_scalar_dense":
                raise refusal(
                    "reads a tensor's value, as `if`, `item` and `float` do: use torch.where"
                )
            raise refusal(f"cannot use {name}")

        given, named = tree_map_only(Symbolic, constant, (args, kwargs))
        result = func(*given, **named)
        return tree_map_only(
            Tensor, self.constants, result.zero_() if name.startswith("empty") else result
        )

    def charge(self, operations: int) -> None:
        self.operations += operations
        if self.operations > MAX_OPERATIONS:
            raise refusal(f"must take at most {MAX_OPERATIONS:,} scalar operations")

    def constants(self, values: Tensor) -> Symbolic:
        self.charge(MAX_OPERATIONS * (values.numel() > _MAX_SCALARS))
        if values.is_complex():
            raise refusal(f"cannot compute in {values.dtype}")
        return Symbolic.of(
            self.program, map(self.program.constant, values.flatten().tolist()), values
        )

    def coerced(self, scalar: Scalar, dtype: torch.dtype) -> Scalar:
        """What is left of it in a tensor of this dtype."""
        if dtype == torch.bool:
            return scalar.flag()
        if dtype == self.real:
            return scalar.real()
        if dtype == torch.float32:
            if scalar.constant is not None:
                return self.program.constant(
                    torch.tensor(float(scalar.constant), dtype=dtype).item()
                )
            return scalar.real() if scalar.is_flag else scalar.real().apply("single")
        if dtype.is_floating_point or dtype.is_complex:
            raise refusal(f"cannot compute in {dtype} with points in {self.real}")
        scalar, limits = scalar.integer(), torch.iinfo(dtype)
        if limits.bits == 64 or scalar.real().is_flag:
            return scalar
        if scalar.constant is not None:
            return self.program.constant(
                (scalar.constant - limits.min) % 2**limits.bits + limits.min
            )
        return (scalar - limits.min).apply("int_and", (1 << limits.bits) - 1) + limits.min

    def result(self, scalars: Sequence[Scalar], like: Tensor) -> Symbolic:
        return Symbolic.of(self.program, (self.coerced(it, like.dtype) for it in scalars), like)

    def cast(self, tensor: Symbolic, dtype: torch.dtype) -> Symbolic:
        if tensor.dtype == dtype:
            return tensor
        self.charge(tensor.numel())
        return self.result(tensor.scalars(), _stand_in(tensor).to(dtype))

    def assign(self, target: Symbolic, source: Any) -> Symbolic:
        if not isinstance(source, Symbolic):
            source = self.constants(torch.tensor(source, dtype=target.dtype))
        memory = target.numbers.untyped_storage().data_ptr()
        if any(each.untyped_storage().data_ptr() == memory for each in self.detached):
            raise NotImplementedError("it writes to one side of a detach")
        target.numbers.copy_(self.cast(source, target.dtype).numbers)
        return target

    def operands(self, given: Any, shape: Sequence[int], dtype: torch.dtype) -> list[Any]:
        """For each element of the result, in the type that `dtype` is computed in."""
        if isinstance(given, Symbolic):
            scalars = given.scalars(shape)
        elif isinstance(given, int | float):
            scalars = [self.program.constant(given)] * math.prod(shape)
        else:
            return [given] * math.prod(shape)
        if dtype != torch.bool and getattr(given, "dtype", None) != dtype:
            return [self.coerced(it, dtype) for it in scalars]
        is_real = dtype.is_floating_point or dtype == torch.bool
        return [it.real() if is_real else it.integer() for it in scalars]

    def elementwise(self, name: str, args: Any, kwargs: dict[str, Any], like: Tensor) -> Symbolic:
        self.charge(like.numel())
        dtype = like.dtype
        if name in TESTS:
            given = tree_map_only(Symbolic, _stand_in, args)
            dtype = torch.result_type(given[0], given[-1])
        columns = [self.operands(each, like.shape, dtype) for each in args]
        formula = (ELEMENTWISE | TESTS)[name]
        return self.result([formula(*row, **kwargs) for row in zip(*columns, strict=True)], like)

    def reduction(self, name: str, named: dict[str, Any], like: Tensor) -> Symbolic:
        source, dims = named["self"], named.get("dim")
        if source.numel() == 0:
            return self.constants(like)
        self.charge(source.numel())
        dims = [dims] if isinstance(dims, int) else dims or range(source.dim())
        numbers = (
            source.numbers.movedim(list(dims), list(range(-len(dims), 0)))
            if source.dim()
            else source.numbers
        )
        dtype = source.dtype if name in ("any", "all") else like.dtype
        terms = self.operands(Symbolic(self.program, numbers, source.dtype), numbers.shape, dtype)
        length = len(terms) // like.numel()
        rows = (terms[first : first + length] for first in range(0, len(terms), length))
        return self.result([REDUCTIONS[name](row, named) for row in rows], like)

    def product(self, a: Symbolic, b: Symbolic, like: Tensor) -> Symbolic:
        """A multiplication with its addition is one operation."""
        length = a.shape[-1]
        if length == 0:
            return self.constants(like)
        self.charge(like.numel() * length)
        rows = torch.atleast_2d(a.numbers).unsqueeze(-2)
        columns = (b.numbers[None] if b.dim() == 1 else b.numbers.mT).unsqueeze(-3)
        shape = torch.broadcast_tensors(rows, columns)[0].shape
        left, right = (
            self.operands(Symbolic(self.program, it, like.dtype), shape, like.dtype)
            for it in (rows, columns)
        )
        terms = [x * y for x, y in zip(left, right, strict=True)]
        return self.result(
            [total(terms[at : at + length]) for at in range(0, len(terms), length)], like
        )

    def indexed(self, name: str, args: Any) -> Symbolic:
        source, indices = args[0], args[1] if name == "index" else [args[1]]
        if name == "embedding" and args[2:] and args[2] >= 0:
            raise NotImplementedError("it has a padding_idx")
        if name == "index_select":
            with self:
                indices = [None] * (args[1] % source.dim()) + [args[2].reshape(-1)]

        def stand_in(index: Symbolic) -> Tensor:
            known = index.as_constant()
            return torch.zeros(index.shape, dtype=index.dtype) if known is None else known

        like = torch.ops.aten.index(_stand_in(source), tree_map_only(Symbolic, stand_in, indices))
        self.charge(MAX_OPERATIONS * (like.numel() > _MAX_SCALARS))
        return indexed(source, indices, like)


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    if a.shape[dim] != 3 or b.shape[dim] != 3:
        raise NotImplementedError("its vectors are not of length 3")
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


_COMPOSED: dict[str, Callable[..., Any]] = {
    "linalg_cross": _cross,
    "linear": lambda x, weight, bias=None: (
        x @ weight.t() if bias is None else x @ weight.t() + bias
    ),
    "addmm": lambda bias, a, b, beta=1, alpha=1: beta * bias + alpha * (a @ b),
    "diagonal_copy": lambda *given: torch.diagonal(*given).clone(),
    "trace": lambda matrix: matrix.diagonal().sum(),
    "norm": lambda x, p=2, dim=None, keepdim=False: torch.linalg.vector_norm(
        x, 2 if p is None else p, dim or None, keepdim
    ),
}


def trace(
    function: Callable[..., Any],
    real: torch.dtype,
    dims: int,
    lists: Sequence[Sequence[Spec]],
    counts: bool,
) -> tuple[str, list[Spec], bool]:
    """The program, each result's dtype and shape, and whether the function gave several.

    `lists` are the query values, the values and the parameters. With `counts`, the program's last
    integer is 1.
    """
    # A new thread is free of the caller's modes, transforms and tracers.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_run_traced, function, real, dims, lists, counts).result()


@torch.inference_mode()
def _run_traced(
    function: Callable[..., Any],
    real: torch.dtype,
    dims: int,
    lists: Sequence[Sequence[Spec]],
    counts: bool,
) -> tuple[str, list[Spec], bool]:
    if (taken := sum(math.prod(shape) for _, shape in [*lists[0], *lists[1]])) > MAX_NUMBERS:
        raise TracingError(
            f"values and query_values must have at most {MAX_NUMBERS} numbers in all, got {taken}"
        )
    tracer = _Tracer(real)
    program = tracer.program
    # In the order of the stored form.
    tables = ["values", "query_values", "params", "integers", "query_integers", "integer_params"]
    widths = dict.fromkeys(["offset", *tables], 0)

    def argument(table: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Symbolic:
        columns = range(widths[table], widths[table] + math.prod(shape))
        widths[table] = columns.stop
        if table in FIRST_PARAM:
            numbers = FIRST_PARAM[table] - torch.arange(columns.start, columns.stop)
            return Symbolic(program, numbers.view(shape), dtype)
        scalars = (program.add(table, literal=column) for column in columns)
        return Symbolic.of(program, scalars, torch.empty(shape, dtype=dtype))

    arguments = [argument("offset", real, (dims,))]
    for specs, kind in zip(lists, [1, 0, 2], strict=True):
        arguments += [
            argument(tables[kind + 3 * (not it.is_floating_point)], it, shape)
            for it, shape in specs
        ]
    # Only so that turning them off shows.
    with torch.enable_grad(), _set_fwd_grad_enabled(True), NoTensorsInLists(), tracer:
        returned = function(*arguments)

    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or not all(isinstance(result, Tensor) for result in results):
        raise TracingError(
            f"NeighborReduce's function must return a tensor or a tuple of them, got {returned!r}"
        )
    if not all(isinstance(result, Symbolic) for result in results):
        raise TracingError(
            "NeighborReduce's function closes over a tensor that it returns: pass it in params"
        )
    if (given := sum(result.numel() for result in results)) > MAX_NUMBERS:
        raise TracingError(
            f"NeighborReduce's function must return at most {MAX_NUMBERS} numbers, got {given}"
        )
    outputs = [
        scalar.real() if result.is_floating_point() else scalar.integer()
        for result in results
        for scalar in result.scalars()
    ]
    text = program.stored(list(widths.values()), outputs + [program.constant(1)] * counts)
    return text, [(it.dtype, tuple(it.shape)) for it in results], isinstance(returned, tuple | list)
