"""`HashEmbedding`."""

import math
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .._arguments import checked_arguments
from ..indexing import gather_sum
from .atomic import atomic, uninterrupted
from .container import Container, Device
from .erased_rows import drop_sparse_rows, list_erased
from .optimizers import follow_rows
from .pickling import postponed
from .replicated import Replicated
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
class HashEmbedding(Replicated, torch.nn.Embedding):
    """A learned vector for each integer-vector key, with no collisions.

    >>> features = HashEmbedding(8, 3)
    >>> optimizer = torch.optim.Adam(features.parameters())
    >>> features(torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.int32)).shape
    torch.Size([2, 8])

    `find`, `find_neighbors`, `size`, `capacity`, `reserve`, `clear`, `key_tensor`,
    `active_buf_indices`, `active_mask` and the diagnostics are those of :class:`HashMap`, so they
    take keys as `[N, key_dim]`.

    Args:
        embedding_dim: the length of each vector.
        key_dim: the elements of a key, 1 to 6.
        key_dtype: int16, int32 or int64.
        capacity: the number of rows to start with.
        grow: whether to grow when new keys do not fit. Otherwise they are refused and give zeros.
        sparse: whether the gradient of `weight` is sparse, for `SparseAdam`, `Adagrad` or `SGD`. A
            lookup that may miss then waits for the device.
        device: the CPU or a CUDA device. `None` is torch's default device.
        backend: `"flat"` or `"slab"`.
        init_std: the deviation of a new key's vector, which is normal. A missing key gives zeros.
        seed: a new vector depends on this and its key alone, so ranks agree, and devices within
            rounding. A state dict holds neither this nor `init_std`.

    Attributes:
        weight: the `[capacity, embedding_dim]` parameter. `find` gives each key's row of it.
            Unlike a map's values, it follows casts of the model.
    """

    __constants__ = [*Container.__constants__, "embedding_dim", "key_dim", "sparse"]  # noqa: RUF012
    __jit_unused_properties__ = [*Container.__jit_unused_properties__, "num_embeddings"]  # noqa: RUF012

    # Not zero at rows whose optimizer state awaits its reset. The value dates the erase.
    erased_at: Tensor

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
        init_std: float = 0.0,
        seed: int = 0,
    ) -> None:
        if not 0 <= init_std < math.inf:
            raise ValueError(f"init_std must be finite and not negative, got {init_std}")
        if not -(2**63) <= operator.index(seed) < 2**64:
            raise RuntimeError(f"seed must fit 64 bits, got {seed}")
        if embedding_dim < 1:
            raise ValueError(f"embedding_dim must be positive, got {embedding_dim}")
        if not 1 <= key_dim <= 6:
            raise ValueError(f"key_dim must be 1 to 6, got {key_dim}")
        super().__init__(capacity, key_dtype, key_dim, device, backend, grow)
        self.embedding_dim = operator.index(embedding_dim)
        self.key_dim = operator.index(key_dim)
        self.sparse = bool(sparse)
        self.init_std = float(init_std)
        self.seed = (operator.index(seed) + 2**63) % 2**64 - 2**63
        self.padding_idx = self.max_norm = None
        self.norm_type, self.scale_grad_by_freq = 2.0, False
        with torch.inference_mode(False):
            self.weight = torch.nn.Parameter(torch.zeros(capacity, embedding_dim, device=device))
            self.register_buffer("erased_at", self.key_index.table.new_zeros(capacity))
        self._wrapper = None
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
        made._add(keys.to(made.device), None)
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
            rows, complete = self._add(keys, None)
        else:
            rows, complete = self.find(self._listed(keys))[0], False
        vectors = self._vectors(rows, complete)
        return vectors.view(self._leading_shape(keys) + [self.embedding_dim])  # noqa: RUF005

    @torch.jit.export
    @atomic
    def interpolate(self, points: Tensor, insert: bool | None = None) -> Tensor:
        """The multilinear blend `[..., embedding_dim]` of the vectors around each point.

        The corners are `floor(p) + {0, 1}^key_dim`. They are added as in `forward`, even at weight
        0, and a missing one is zeros. The result has the dtype of `weight`, and is twice
        differentiable in it and in `points`.

        Args:
            points: floats `[..., key_dim]`, in units of keys. One that is not finite, or has a
                corner beyond `key_dtype`, gives zeros, adds nothing and gets no gradient.
            insert: as in `forward`.
        """
        if not points.is_floating_point():
            raise TypeError(f"points must be floats, got {points.dtype}")
        listed = self._listed(points if points.element_size() >= 4 else points.float(), "points")
        keys, mask, shares = torch.ops.spatial_hash._cell_corners(listed, self.key_index.key_buffer)
        adding = self.training if insert is None else insert
        rows = self._add(keys, mask)[0] if adding else self._find_rows(keys, mask)
        vectors, rows = self._corner_vectors(rows, shares.requires_grad)
        vectors = vectors if vectors.element_size() >= 4 else vectors.float()
        blend = gather_sum(vectors, rows.view_as(shares), shares.to(vectors.dtype))
        shape = self._leading_shape(points) + [self.embedding_dim]  # noqa: RUF005
        return blend.to(self.weight.dtype).view(shape)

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
        options = f"embedding_dim={self.embedding_dim}, sparse={self.sparse}"
        random = f", init_std={self.init_std}, seed={self.seed}" if self.init_std else ""
        return f"{super().extra_repr()}, {options}{random}"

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

    def _listed(self, keys: Tensor, name: str = "keys") -> Tensor:
        scalars = self.key_dim == 1 and keys.dim() == 1
        if not scalars and (keys.dim() == 0 or keys.size(-1) != self.key_dim):
            raise RuntimeError(
                f"{name} must have shape [..., {self.key_dim}], got {list(keys.shape)}"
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

    def _corner_vectors(self, rows: Tensor, points_need_gradient: bool) -> tuple[Tensor, Tensor]:
        """Vectors to blend, and the place of each of `rows` among them.

        The backward pass must not read `weight` itself, which growth and eviction may change before
        it. So it gets a copy of all rows or of those named, whichever is the smaller.
        """
        weight, is_traced = self.weight, torch.jit.is_tracing()
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        if not (is_trained or points_need_gradient or is_traced) and weight.element_size() >= 4:
            return weight, rows
        if is_traced or (is_trained and self.sparse) or weight.size(0) > rows.size(0):
            places = torch.arange(rows.size(0), dtype=torch.int32, device=rows.device)
            return self._vectors(rows, False), torch.where(rows >= 0, places, -1)
        vectors = weight.clone()
        if not is_scripting() and not torch.compiler.is_compiling() and vectors.requires_grad:
            _drop_gradient_if_erased(vectors, None, self.erased_at)
        return vectors, rows

    # Writing. Through `weight.data`, since a graph that saved `weight` is still good afterwards.

    def _writable_weight(self) -> Tensor:
        # A recorded program would keep `data` as a constant, which growth leaves behind.
        if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
            if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
                return self.weight.detach()
        return self.weight.detach() if torch.jit.is_tracing() else self.weight.data

    def _insert_or_refuse(
        self,
        table: Tensor,
        key_buffer: Tensor,
        keys: Tensor,
        values: list[Tensor],
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
            if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
                # Otherwise the compiler adds a dense gradient for the weight that was written.
                with torch.no_grad():
                    return self._insert_or_refuse(table, key_buffer, keys, values, mask)
        if self.init_std > 0:
            return self._insert_at_random(table, key_buffer, keys, mask)
        indices, inserted = torch.ops.spatial_hash.hashmap_insert(
            table, key_buffer, keys, self._writable_weight(), None, mask
        )
        return indices, inserted

    @uninterrupted
    def _insert_at_random(
        self, table: Tensor, key_buffer: Tensor, keys: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weight = self._writable_weight()
        if not weight.is_floating_point() or weight.element_size() < 2:
            raise RuntimeError(
                f"weight must be floats of 16 bits or more for init_std, got {weight.dtype}"
            )
        # The insert zeroes new rows, and so checks `weight` before any key is in.
        indices, inserted = torch.ops.spatial_hash.hashmap_insert(
            table, key_buffer, keys, weight, None, mask
        )
        torch.ops.spatial_hash._hashmap_random_rows(
            weight, key_buffer, indices, inserted, self.init_std, self.seed
        )
        return indices, inserted

    @uninterrupted
    def _erase(self, keys: Tensor) -> Tensor:
        rows = self.find(keys)[0]
        dates = torch.full_like(rows, self._date())
        erased = self._remove_keys(keys, None)
        torch.ops.spatial_hash.hashmap_store(self._writable_weight(), rows, erased)
        torch.ops.spatial_hash.hashmap_store(self.erased_at, rows, erased, dates)
        if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
            if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
                list_erased(self.erased_at, rows)
        gradient = gradient_of(self.weight)
        if gradient is not None:
            if gradient.is_sparse:
                drop_sparse_rows(gradient, rows, erased)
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
        # Pickles of 0.1.0 lack these two.
        super().__setstate__({"init_std": 0.0, "seed": 0, **state})
        self.erased_at.clamp_(0, 1)
        follow_rows(self.weight, self.erased_at)
        _instances.add(weakref.ref(self, _instances.discard))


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


def _drop_gradient_if_erased(vectors: Tensor, rows: Tensor | None, erased_at: Tensor) -> None:
    """For keys erased since their lookup, whose rows may by then be another's. `None` is all."""
    version = version_of(erased_at)

    def drop(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or version_of(erased_at) == version:
            return None
        dates = erased_at[: len(gradient)] if rows is None else read_rows(erased_at, rows, 0)
        return fill_rows(gradient, dates > version, 0)

    vectors.register_hook(drop)


torch.serialization.add_safe_globals([HashEmbedding])
