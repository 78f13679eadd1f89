"""`HashEmbedding`."""

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.jit import is_scripting
from torch.nn.parallel import DistributedDataParallel

from .._arguments import checked_arguments
from .atomic import atomic, uncompiled, uninterrupted
from .container import Container, Device
from .exchange import agree, deduplicate
from .optimizers import follow_rows, reset_rows
from .pickling import postponed
from .rows import (
    announce_resize,
    fill_rows,
    gradient_of,
    padded,
    read_rows,
    resize_leaf,
    version_of,
)
from .sparse_read import read_with_sparse_gradient

# Options of `torch.nn.Embedding` that have no meaning here, each with the value that turns it off.
_UNSUPPORTED = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}
_instances: "set[weakref.ref[HashEmbedding]]" = set()


# `DistributedDataParallel` accepts a sparse gradient only from an `Embedding`.
class HashEmbedding(Container, torch.nn.Embedding):
    """A learned vector for each integer-vector key, with no collisions.

    >>> features = HashEmbedding(8, 3)
    >>> optimizer = torch.optim.Adam(features.parameters())
    >>> features(torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.int32)).shape
    torch.Size([2, 8])

    A new key's vector starts at zero, with fresh optimizer state. When the embedding grows,
    `weight` stays the same parameter, and its gradient and optimizer state grow with it.
    `find`, `size`, `reserve`, `key_tensor` and the other methods are those of `HashMap`.

    Under `DistributedDataParallel` the capacity is fixed, and calls that insert or erase are
    collective, so that replicas agree on rows.

    Args:
        embedding_dim: the length of each vector.
        key_dim: the elements of a key, 1 to 6.
        key_dtype: int16, int32 or int64.
        capacity: the number of rows to start with.
        grow: whether to grow when new keys do not fit. Otherwise they are refused and give zeros.
        sparse: whether the gradient of `weight` is sparse, as in `torch.nn.Embedding`.
        device: the CPU or a CUDA device. `None` is torch's default device.
        backend: `"flat"` or `"slab"`.

    Attributes:
        weight: the `[capacity, embedding_dim]` parameter. `find` gives each key's row of it.
    """

    __constants__ = [*Container.__constants__, "embedding_dim", "key_dim", "sparse"]  # noqa: RUF012
    __jit_unused_properties__ = [*Container.__jit_unused_properties__, "num_embeddings"]  # noqa: RUF012

    # Not zero at rows whose optimizer state awaits its reset. The value dates the erase.
    erased_at: Tensor
    # `DataParallel` sets it on the copies that it makes for one pass.
    _is_replica = False

    @checked_arguments
    def __init__(
        self,
        embedding_dim: int,
        key_dim: int,
        *,
        key_dtype: torch.dtype = torch.int32,
        capacity: int = 1024,
        grow: bool = True,
        sparse: bool = False,
        device: Device = "cpu",
        backend: str = "flat",
    ) -> None:
        if embedding_dim < 1:
            raise ValueError(f"embedding_dim must be positive, got {embedding_dim}")
        if not 1 <= key_dim <= 6:
            raise ValueError(f"key_dim must be 1 to 6, got {key_dim}")
        super().__init__(capacity, key_dtype, key_dim, device, backend, grow)
        self.embedding_dim = operator.index(embedding_dim)
        self.key_dim = operator.index(key_dim)
        self.sparse = bool(sparse)
        self.padding_idx = self.max_norm = None
        self.norm_type, self.scale_grad_by_freq = 2.0, False
        self.weight = torch.nn.Parameter(torch.zeros(capacity, embedding_dim, device=device))
        with torch.inference_mode(False):
            self.register_buffer("erased_at", self.key_index.table.new_zeros(capacity))
        self._wrapper: weakref.ref[DistributedDataParallel] | None = None
        follow_rows(self.weight, self.erased_at)
        _instances.add(weakref.ref(self, _instances.discard))

    @classmethod
    @checked_arguments
    def from_pretrained(  # type: ignore[override]
        cls, embeddings: Tensor, freeze: bool = True, *, keys: Tensor, **options: Any
    ) -> "HashEmbedding":
        """An embedding in which `keys[i]` has row `i`, with a copy of `embeddings[i]`.

        It has their dtypes and the device of `embeddings`. `options` go to the constructor.
        """
        if embeddings.dim() != 2 or keys.dim() not in (1, 2) or len(keys) != len(embeddings):
            raise ValueError(
                "embeddings and keys must have shapes [N, embedding_dim] and [N, key_dim], "
                f"got {list(embeddings.shape)} and {list(keys.shape)}"
            )
        like = {"key_dtype": keys.dtype, "capacity": len(keys), "device": embeddings.device}
        options = {**like, **options}
        key_dim = keys.size(1) if keys.dim() == 2 else 1
        made = cls(embeddings.size(1), key_dim, **options).to(embeddings.dtype)
        made.reserve(len(keys))
        made._add(keys.to(made.device))
        if repeats := len(keys) - made.size():
            raise ValueError(f"keys must be distinct, but {repeats} repeat an earlier one")
        made.weight.data[: len(keys)] = embeddings.detach()
        made.weight.requires_grad_(not freeze)
        return made

    @atomic
    def forward(self, keys: Tensor, insert: bool | None = None) -> Tensor:
        """The vectors `[..., embedding_dim]` of keys `[..., key_dim]`; zeros for a missing key.

        Unseen keys are added if `insert`, which by default is whether the module is in training.
        Where `key_dim` is 1, a 1-D tensor is that many keys.
        """
        adding = self.training if insert is None else insert
        if adding:
            rows, complete = self._add(keys)
        else:
            rows, complete = self.find(self._listed(keys))[0], False
        vectors = self._vectors(rows, complete)
        return vectors.view(self._leading_shape(keys) + [self.embedding_dim])  # noqa: RUF005

    @torch.jit.export
    @atomic
    def erase(self, keys: Tensor) -> Tensor:
        """Evicts keys `[..., key_dim]`, with their gradients and optimizer state.

        Returns a mask `[...]`, true at the first occurrence of each key removed.
        """
        if not torch.jit.is_scripting() and self._was_wrapped():
            return self._erase_if_replicated(keys).view(self._leading_shape(keys))
        return self._erase(self._listed(keys)).view(self._leading_shape(keys))

    @property
    def num_embeddings(self) -> int:  # type: ignore[override]
        """The capacity, under the name that `torch.nn.Embedding` gives it."""
        return self.capacity()

    def reset_parameters(self) -> None:
        """Removes every key."""
        self.clear()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, embedding_dim={self.embedding_dim}, sparse={self.sparse}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _UNSUPPORTED and value is not _UNSUPPORTED[name]:
            raise ValueError(f"a HashEmbedding does not support {name}, got {value!r}")
        if name == "weight":
            _refuse_sharding(value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight":
            _refuse_sharding(param)
        super().register_parameter(name, param)

    # Reading.

    def _leading_shape(self, keys: Tensor) -> list[int]:
        if self.key_dim == 1 and keys.dim() == 1:
            return [keys.size(0)]
        return list(keys.shape[:-1])

    def _listed(self, keys: Tensor) -> Tensor:
        scalars = self.key_dim == 1 and keys.dim() == 1
        if not scalars and (keys.dim() == 0 or keys.size(-1) != self.key_dim):
            raise RuntimeError(
                f"keys must have shape [..., {self.key_dim}], got {list(keys.shape)}"
            )
        return keys.reshape(-1, self.key_dim)

    def _vectors(self, rows: Tensor, complete: bool) -> Tensor:
        """`complete` promises that no row is -1."""
        weight = self.weight
        if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
            if torch.jit.is_tracing() and not torch.is_grad_enabled():
                # A trace may be trained later, and torch checks it against one made without grad.
                return torch.enable_grad()(self._vectors)(rows, complete)
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return read_rows(weight, rows, 0)
        if complete and self.sparse:
            vectors = torch.embedding(weight, rows, sparse=True)
        elif self.sparse:
            vectors = read_with_sparse_gradient(weight, rows)
        else:
            vectors = read_rows(weight, rows, 0)
        # Inside a `torch.func` transform of something else, the vectors need no gradient.
        if not is_scripting() and not torch.compiler.is_compiling() and vectors.requires_grad:
            _drop_gradient_if_erased(vectors, rows, self.erased_at)
        return vectors

    # Writing. Through `weight.data`, since a graph that saved `weight` is still good afterwards.

    def _writable_weight(self) -> Tensor:
        # A trace would keep `data` as a constant, which growth leaves behind.
        return self.weight.detach() if torch.jit.is_tracing() else self.weight.data

    def _add(self, keys: Tensor) -> tuple[Tensor, bool]:
        if not is_scripting() and self._was_wrapped():
            return self._add_if_replicated(keys)
        if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
            if self._is_replica:
                return self._find_in_replica(keys), True
        return self._insert(self._listed(keys), [])[0], self.grow

    def _find_in_replica(self, keys: Tensor) -> Tensor:
        rows, found = self.find(self._listed(keys))
        if not found.all():
            raise RuntimeError(
                "a HashEmbedding cannot add keys under DataParallel, whose replicas would give one "
                "row to different keys: add them first, or use DistributedDataParallel"
            )
        return rows

    def _insert_or_refuse(
        self, table: Tensor, key_buffer: Tensor, keys: Tensor, values: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
            if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
                # Otherwise the compiler adds a dense gradient for the weight that was written.
                with torch.no_grad():
                    return self._insert_or_refuse(table, key_buffer, keys, values)
        indices, inserted = torch.ops.spatial_hash.hashmap_insert(
            table, key_buffer, keys, self._writable_weight()
        )
        return indices, inserted

    @uninterrupted
    def _erase(self, keys: Tensor) -> Tensor:
        rows = self.find(keys)[0]
        dates = torch.full_like(rows, self._date())
        erased = self._remove_keys(keys)
        torch.ops.spatial_hash.hashmap_store(self._writable_weight(), rows, erased)
        torch.ops.spatial_hash.hashmap_store(self.erased_at, rows, erased, dates)
        gradient = gradient_of(self.weight)
        if gradient is not None:
            if gradient.is_sparse:
                mask = torch.zeros_like(self.erased_at, dtype=torch.bool)
                torch.ops.spatial_hash.hashmap_store(mask, rows, erased, erased)
                reset_rows(gradient, mask, 0.0)
            else:
                torch.ops.spatial_hash.hashmap_store(gradient, rows, erased)
        return erased

    @uninterrupted
    def _clear(self) -> None:
        self._remove_all_keys()
        self._writable_weight().zero_()
        self.erased_at.fill_(self._date())
        gradient = gradient_of(self.weight)
        if gradient is not None:
            gradient.zero_()

    def _date(self) -> int:
        """More than the version that any earlier lookup saw."""
        return 1 if torch.compiler.is_compiling() else max(version_of(self.erased_at) + 1, 1)

    # Growing, moving and loading.

    def _row_tensors(self) -> list[Tensor]:
        return [self.weight, self.erased_at]

    def _row_tensor_names(self) -> list[str]:
        return ["weight", "erased_at"]

    def _set_row_tensors(self, tensors: list[Tensor], gradients: list[Tensor | None]) -> None:
        if not is_scripting():
            self._allow_capacity(len(tensors[0]))
        resize_leaf(self.weight, tensors[0], gradients[0])
        torch.ops.aten.set_(self.erased_at, tensors[1])
        if not is_scripting():
            announce_resize(self, "weight")
            announce_resize(self, "erased_at")

    @uninterrupted
    def _load(self, table: Tensor, key_buffer: Tensor, stored: list[Tensor]) -> None:
        capacity = self.capacity()
        if self._live_wrapper() is not None and len(key_buffer) < capacity:
            table, key_buffer = torch.ops.spatial_hash.hashmap_reserve(table, key_buffer, capacity)
            stored = [padded(tensor, capacity) for tensor in stored]
        if table.device != self.device:
            self.to_empty(device=table.device)
        super()._load(table, key_buffer, stored)
        # Dates from another process mean nothing here.
        self.erased_at.clamp_(0, 1)
        follow_rows(self.weight, self.erased_at)

    # With the marker, `torch.jit.script` copies the method to the scripted module.
    @torch.jit.unused
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HashEmbedding":
        erased_at, was_meta = self.erased_at, self.weight.is_meta
        (Container if isinstance(self, Container) else torch.nn.Module)._apply(self, fn, recurse)
        if was_meta:
            self.weight.data.zero_()
        # A copy, so that its dtype is kept and its version dates later erases.
        if self.erased_at is not erased_at:
            self.erased_at = torch.zeros_like(self.erased_at, dtype=torch.int32)
            if not erased_at.is_meta:
                self.erased_at.copy_(erased_at != 0)
        follow_rows(self.weight, self.erased_at)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wrapper": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if postponed(self, HashEmbedding, state):
            return
        super().__setstate__(state)
        self.erased_at.clamp_(0, 1)
        follow_rows(self.weight, self.erased_at)
        _instances.add(weakref.ref(self, _instances.discard))

    # Under DistributedDataParallel.

    def _replicate(self, wrapper: DistributedDataParallel) -> None:
        """Takes the state of the group's first rank, of whatever capacity, as parameters do."""
        group, state = wrapper.process_group, self.state_dict()
        self._wrapper = None
        for name, tensor in state.items():
            shape = torch.tensor(tensor.shape or [1], device=self.device)
            dist.broadcast(shape, group=group, group_src=0)
            if dist.get_rank(group) != 0:
                state[name] = tensor.new_empty(shape.tolist() if tensor.dim() else [])
            dist.broadcast(state[name].reshape(-1).view(torch.uint8), group=group, group_src=0)
        if dist.get_rank(group) != 0:
            self.load_state_dict(state)
        self._wrapper = weakref.ref(wrapper)

    @torch.jit.unused
    def _was_wrapped(self) -> bool:
        return self._wrapper is not None

    def _live_wrapper(self) -> DistributedDataParallel | None:
        return self._wrapper() if self._wrapper is not None and dist.is_initialized() else None

    def _allow_capacity(self, capacity: int) -> None:
        if self._live_wrapper() is not None:
            raise self._fixed_capacity(f"got {capacity}")
        if not isinstance(self.weight, torch.nn.Parameter):
            raise RuntimeError(
                "a HashEmbedding cannot grow while another tensor stands in for its weight, as in "
                "functional_call: add the keys first, and use eval() or insert=False"
            )

    def _fixed_capacity(self, problem: str) -> RuntimeError:
        return RuntimeError(
            f"under DistributedDataParallel the capacity of a HashEmbedding is fixed at "
            f"{self.capacity()}, {problem}: reserve more before wrapping the model"
        )

    @uncompiled
    def _add_if_replicated(self, keys: Tensor) -> tuple[Tensor, bool]:
        if (wrapper := self._live_wrapper()) is None:
            return self._insert(self._listed(keys), [])[0], self.grow

        def new_keys() -> Tensor:
            listed = self._listed(keys)
            missing = listed[~self.find(listed)[1]]
            distinct, _, first = deduplicate(missing, self.key_index.key_buffer)
            return distinct[: int(first.sum())]

        everyones, _ = self._share(wrapper, "insert", new_keys)
        index = self.key_index
        if (self._insert_or_refuse(index.table, index.key_buffer, everyones, [])[0] < 0).any():
            raise self._fixed_capacity("which the new keys exceed")
        return self.find(self._listed(keys))[0], True

    @uncompiled
    def _erase_if_replicated(self, keys: Tensor) -> Tensor:
        if (wrapper := self._live_wrapper()) is None:
            return self._erase(self._listed(keys))

        def checked_keys() -> Tensor:
            self.find(listed := self._listed(keys))
            return listed.to(self.key_index.key_buffer.dtype)

        everyones, counts = self._share(wrapper, "erase", checked_keys)
        own: Tensor = self._erase(everyones).split(counts)[dist.get_rank(wrapper.process_group)]
        return own

    def _share(
        self, wrapper: DistributedDataParallel, call: str, own_keys: Callable[[], Tensor]
    ) -> tuple[Tensor, list[int]]:
        """Every rank's keys in rank order, as one process would see them, and their counts."""

        def prepare() -> tuple[int, Tensor]:
            keys = own_keys()
            return len(keys), keys.repeat(dist.get_world_size(wrapper.process_group), 1)

        description = f"HashEmbedding.{call}({self.extra_repr()})"
        exchange, copies = agree(wrapper.process_group, self.device, description, prepare)
        return exchange.send(copies), exchange.received


def embeddings_of(parameters: Iterable[Tensor]) -> list[HashEmbedding]:
    """The embeddings whose weights these are, in their order."""
    alive = (each for ref in _instances.copy() if (each := ref()) is not None)
    owners = {id(each._parameters.get("weight")): each for each in alive}
    return [owners[id(parameter)] for parameter in parameters if id(parameter) in owners]


def _refuse_sharding(weight: Any) -> None:
    """`fully_shard` and tensor parallelism set a `DTensor`. The older FSDP sets a view."""
    is_flattened = hasattr(getattr(weight, "_base", None), "_is_flat_param")
    if is_flattened or type(weight).__name__ == "DTensor":
        raise RuntimeError(
            "the weight of a HashEmbedding cannot be sharded, since ranks would give one row to "
            "different keys: use DistributedDataParallel or replicate for it, or a ShardedHashMap"
        )


def _drop_gradient_if_erased(vectors: Tensor, rows: Tensor, erased_at: Tensor) -> None:
    """For keys erased since their lookup, whose rows may by then be another's."""
    version = version_of(erased_at)

    def drop(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or version_of(erased_at) == version:
            return None
        return fill_rows(gradient, read_rows(erased_at, rows, 0) > version, 0)

    vectors.register_hook(drop)


torch.serialization.add_safe_globals([HashEmbedding])
