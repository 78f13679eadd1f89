"""`ShardedHashMap`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import checked_arguments, plain_number
from .container import Device, Shape
from .exchange import Exchange, agree, deduplicate
from .hashmap import HashMap
from .key_index import check_format_version, format_version
from .rows import read_rows

T = TypeVar("T")
Values = Tensor | list[Tensor]
_Route = tuple[Tensor, Tensor, Tensor, Tensor, list[Tensor]]

# Keys fall into a fixed number of partitions, which are dealt out to the ranks. A checkpoint has an
# entry for each, so any number of ranks can ask for theirs by name, without knowing their sizes.
# The count and `partition_of` are therefore part of the checkpoint format.
PARTITIONS = 1024


def partition_of(keys: Tensor) -> Tensor:
    """For keys `[N, key_dim]`, by a hash that has nothing in common with the table's."""
    mixed = torch.zeros(len(keys), dtype=torch.int64, device=keys.device)
    for column in keys.unbind(dim=1):
        mixed.add_(column).mul_(0x2545F4914F6CDD1D)
        mixed ^= mixed >> 31
    return (mixed.mul_(0x5851F42D4C957F2D) >> 54).bitwise_and_(PARTITIONS - 1).to(torch.int16)


@dataclass
class _Delivery:
    """The keys of every rank's batch, at their owner. Repeats come only to be accumulated."""

    keys: Tensor
    values: list[Tensor]
    reply: Exchange
    # For each key of this rank's batch: its place among the answers, and whether it comes first.
    places: Tensor
    first: Tensor

    def answer(self, answers: Tensor) -> Tensor:
        """Returns an answer for each delivered key to its sender, in the order of its batch."""
        return read_rows(self.reply.send(answers), self.places, 0)


class ShardedHashMap(torch.nn.Module):
    """One `HashMap` spread over the ranks of a process group. Each key has one owner rank.

    `insert`, `assign`, `accumulate`, `find`, `lookup`, `erase` and `size` are collective: every
    rank makes the same call, with its own batch, which may be empty, and gets answers in its own
    order. The effect is that of one map given the batches joined in rank order.

    Args:
        capacity: the rows that each rank starts with. Shards grow.
        key_dtype, key_shape, value_dtypes, value_shapes: as for `HashMap`.
        device: this rank's device, which the group's backend must support.
        group: the process group, of at most 1024 ranks; by default, all of them.
        backend: `"flat"` or `"slab"`.

    Attributes:
        shard: the `HashMap` of the keys that this rank owns.
    """

    shard: HashMap

    def __init__(
        self,
        capacity: int,
        key_dtype: torch.dtype,
        key_shape: Shape,
        value_dtypes: torch.dtype | Sequence[torch.dtype],
        value_shapes: Shape | Sequence[Shape],
        device: Device = "cpu",
        *,
        group: "dist.ProcessGroup | None" = None,
        backend: str = "flat",
    ) -> None:
        super().__init__()
        self.group = group
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        if not 1 <= self.ranks <= PARTITIONS:
            raise ValueError(f"group must hold this rank and at most {PARTITIONS} in all")
        self._layout = key_dtype, key_shape, value_dtypes, value_shapes
        # Not a submodule: its tensors differ between ranks, where a checkpoint and
        # `DistributedDataParallel` would take them for replicas.
        vars(self)["shard"] = HashMap(capacity, *self._layout, device, backend=backend)

    def insert(self, keys: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        """As `HashMap.insert`. Among ranks that bring one new key, the lowest wins.

        An index is a row of the owner's shard.
        """
        return self._write("insert", keys, values)

    def assign(self, keys: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        """As `HashMap.assign`. The last occurrence on the highest rank wins."""
        return self._write("assign", keys, values)

    def accumulate(
        self, keys: Tensor, values: Values, reduce: str = "sum"
    ) -> tuple[Tensor, Tensor]:
        """As `HashMap.accumulate`. Every value goes to its owner, so a sum is rounded once."""
        return self._write("accumulate", keys, values, reduce)

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `(indices, found)`. An index is a row of the owner's shard, or -1."""
        delivery = self._deliver("find", keys)
        indices = delivery.answer(self.shard.find(delivery.keys)[0])
        return indices, indices >= 0

    def lookup(self, keys: Tensor, default: int | float = 0) -> Values:
        """The values of the keys, with `default` for a missing key."""
        shard, default = self.shard, plain_number(default)
        trained = [torch.is_grad_enabled() and b.requires_grad for b in shard.value_tensors()]
        delivery = self._deliver(
            f"lookup with gradients {trained}", keys, check=lambda: self._check_default(default)
        )
        rows, found = shard.find(delivery.keys)
        places = delivery.places.where(delivery.answer(found), -1)
        values = [read_rows(delivery.reply.send(v), places, default) for v in shard._read(rows, 0)]
        return values[0] if shard._one_value else values

    def erase(self, keys: Tensor) -> Tensor:
        """Removes keys. True at the first occurrence, on the lowest rank, of each key removed."""
        delivery = self._deliver("erase", keys)
        return delivery.answer(self.shard.erase(delivery.keys)) & delivery.first

    def size(self) -> int:
        """The number of keys on all ranks. `shard.size()` is this rank's, and not collective."""
        exchange, _ = self._agree("size", lambda: (self.shard.size(), None))
        return sum(exchange.received)

    def capacity(self) -> int:
        """The number of rows on this rank."""
        return self.shard.capacity()

    @checked_arguments
    def owner(self, keys: Tensor) -> Tensor:
        """The rank, within the group, that owns each key, as int32. Not collective."""
        keys = self.shard._flat("keys", keys)
        self.shard.find(self._shaped(keys[:0]))  # Checks their dtype and shape.
        return (partition_of(keys[:, None] if keys.dim() == 1 else keys) % self.ranks).int()

    def value_tensor(self, i: int = 0) -> Tensor:
        """This rank's value buffer `i`. If it requires a gradient, an optimizer can train it."""
        return self.shard.value_tensor(i)

    def value_tensors(self) -> list[Tensor]:
        """This rank's value buffers."""
        return self.shard.value_tensors()

    def extra_repr(self) -> str:
        return f"rank={self.rank}, ranks={self.ranks}, shard={self.shard!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedHashMap":
        # A process group cannot be copied, and the copy's shards are on the same ranks.
        memo[id(self.group)] = self.group
        memo[id(self)] = copied = type(self).__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ShardedHashMap":
        self.shard._apply(fn)
        super()._apply(fn, recurse)
        return self

    # Routing.

    def _shaped(self, flat_keys: Tensor) -> Tensor:
        shape = self.shard._key_shape
        return flat_keys.view(len(flat_keys), *shape) if len(shape) > 1 else flat_keys

    def _agree(
        self, call: str, prepare: Callable[[], tuple[Tensor | int, T]]
    ) -> tuple[Exchange, T]:
        description = f"{call} on a map with {self.shard.extra_repr()}"
        return agree(self.group, self.shard.device, description, prepare)

    # These run inside `_agree`, so that every rank hears which argument was wrong.

    @checked_arguments
    def _check_default(self, default: int | float) -> None:
        self.shard._read(self.shard.key_index.table.new_full((1,), -1), default)

    @checked_arguments
    def _check_reduce(self, reduce: str) -> None:
        self.shard._check_reduce(reduce)

    @checked_arguments
    def _route(self, call: str, keys: Tensor, values: Values | None) -> tuple[Tensor, _Route]:
        """How many keys go to each rank, and which."""
        flat = self.shard._flat("keys", keys)
        distinct, numbers, first = deduplicate(flat, self.shard.key_index.key_buffer)
        accumulates = call.startswith("accumulate")
        writes = accumulates or call in ("insert", "assign")
        given = self.shard._checked_values(flat, values) if writes else []  # type: ignore[arg-type]
        chosen = first
        if call == "assign":
            chosen = torch.ops.spatial_hash._hashmap_last_occurrences(numbers, len(numbers))
        if accumulates:
            # Each occurrence travels as a key of its own.
            distinct, chosen = read_rows(distinct, numbers, 0), torch.ones_like(first)
            numbers = torch.arange(len(numbers), dtype=torch.int32, device=numbers.device)
        # Occurrences that stay behind sort last, as if for a rank past the end.
        owners, order = self.owner(keys).where(chosen, self.ranks).sort(stable=True)
        ranks = torch.arange(self.ranks + 1, dtype=owners.dtype, device=owners.device)
        counts = torch.searchsorted(owners, ranks).diff()
        return counts, (distinct, numbers, first, order, given)

    def _deliver(
        self,
        call: str,
        keys: Tensor,
        values: Values | None = None,
        check: Callable[[], object] = lambda: None,
    ) -> _Delivery:
        def prepare() -> tuple[Tensor, _Route]:
            check()
            return self._route(call, keys, values)

        exchange, (distinct, numbers, first, order, given) = self._agree(call, prepare)
        leaving = order[: sum(exchange.sent)].int()
        leaving_numbers = numbers[leaving]
        place_of_number = torch.empty_like(numbers)
        place_of_number[leaving_numbers] = torch.arange(
            len(leaving), dtype=torch.int32, device=leaving.device
        )
        return _Delivery(
            self._shaped(exchange.send(read_rows(distinct, leaving_numbers, 0))),
            [exchange.send(read_rows(value, leaving, 0)) for value in given],
            exchange.reversed(),
            place_of_number[numbers],
            first,
        )

    def _write(
        self, call: str, keys: Tensor, values: Values, *reduce: str
    ) -> tuple[Tensor, Tensor]:
        described = " ".join([call, *map(str, reduce)])
        delivery = self._deliver(
            described, keys, values, lambda: [*map(self._check_reduce, reduce)]
        )
        write = getattr(self.shard, call)
        # A shard may run out of memory as it grows, which the other ranks must hear of.
        _, (indices, inserted) = self._agree(
            call, lambda: (0, write(delivery.keys, delivery.values, *reduce))
        )
        # Rows are below 2**30, so one int32 carries both answers.
        answers = delivery.answer(2 * indices + inserted)
        return answers >> 1, (answers & 1).bool() & delivery.first

    # Checkpoints.

    def get_extra_state(self) -> dict[str, Any]:
        """This rank's partitions, each as a tuple of its keys and values on the CPU."""
        shard = self.shard
        rows = shard.active_buf_indices()
        partitions, order = partition_of(shard.key_index.key_buffer[rows]).sort(stable=True)
        counts = partitions.bincount(minlength=PARTITIONS).tolist()
        pieces = [
            read_rows(buffer.detach(), rows[order], 0).cpu().split(counts)
            for buffer in [shard.key_index.key_buffer, *shard.value_tensors()]
        ]
        if any(count and p not in self._partitions() for p, count in enumerate(counts)):
            raise RuntimeError("this shard holds keys of another rank, inserted into it directly")
        # Copies, since saving a view saves all of its base. A tuple is one entry of any size.
        own = {str(p): tuple(piece[p].clone() for piece in pieces) for p in self._partitions()}
        return {"format_version": format_version(), "partitions": own}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Replaces this rank's keys and values. Their rows are new."""
        check_format_version(state["format_version"])
        shard = self.shard
        buffers = [shard.key_index.key_buffer, *shard.value_tensors()]
        pieces = [_stored_partition(state["partitions"], p, buffers) for p in self._partitions()]
        keys, *values = (torch.cat(column).to(shard.device) for column in zip(*pieces, strict=True))
        loaded = HashMap(
            max(len(keys), shard.capacity()), *self._layout, shard.device, backend=shard.backend
        )
        loaded.insert(self._shaped(keys), values)
        if loaded.size() != len(keys) or (partition_of(keys) % self.ranks != self.rank).any():
            raise RuntimeError(
                "the checkpoint is damaged: a key is repeated or in a wrong partition"
            )
        shard.load_state_dict(loaded.state_dict())

    def _partitions(self) -> range:
        return range(self.rank, PARTITIONS, self.ranks)


def _stored_partition(
    partitions: dict[str, tuple[Tensor, ...]], number: int, buffers: list[Tensor]
) -> tuple[Tensor, ...]:
    piece = partitions.get(str(number))
    if piece is None:
        raise RuntimeError(
            f"the state lacks partition {number}: to change the number of ranks, "
            "save and load with torch.distributed.checkpoint"
        )
    expected = [(buffer.dtype, [len(piece[0]), *buffer.shape[1:]]) for buffer in buffers]
    got = [(tensor.dtype, list(tensor.shape)) for tensor in piece]
    if got != expected:
        raise RuntimeError(f"partition {number} must hold keys and values {expected}, got {got}")
    if any(tensor.nbytes > tensor.untyped_storage().nbytes() for tensor in piece):
        raise RuntimeError(f"partition {number} declares {got}, but holds less data")
    return piece
