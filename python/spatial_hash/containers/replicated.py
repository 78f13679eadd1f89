"""What a `HashEmbedding` does under `DataParallel` and `DistributedDataParallel`."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.jit import is_scripting
from torch.nn.parallel import DistributedDataParallel

from .atomic import uncompiled
from .container import Container
from .exchange import agree, deduplicate


class Replicated(Container):
    """Adds keys so that all replicas agree on their rows. Keys where `mask` is false get -1."""

    # `DataParallel` sets it on the copies that it makes for one pass.
    _is_replica = False
    if TYPE_CHECKING:  # TorchScript would try to read these annotations.
        _wrapper: weakref.ref[DistributedDataParallel] | None
        weight: Tensor

        def _listed(self, keys: Tensor) -> Tensor: ...

        def _erase(self, keys: Tensor) -> Tensor: ...

    def _add(self, keys: Tensor, mask: Tensor | None) -> tuple[Tensor, bool]:
        """The keys' rows, and whether all that count are sure to have one."""
        if not is_scripting() and self._was_wrapped():
            return self._add_if_replicated(keys, mask)
        if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
            if self._is_replica:
                return self._find_in_replica(keys, mask), True
        return self._insert(self._listed(keys), [], mask)[0], self.grow

    def _find_rows(self, keys: Tensor, mask: Tensor | None) -> Tensor:
        rows = self.find(self._listed(keys))[0]
        return rows if mask is None else torch.where(mask, rows, -1)

    def _are_missing(self, keys: Tensor, mask: Tensor | None) -> Tensor:
        missing = ~self.find(self._listed(keys))[1]
        return missing if mask is None else missing & mask

    def _find_in_replica(self, keys: Tensor, mask: Tensor | None) -> Tensor:
        if self._are_missing(keys, mask).any():
            raise RuntimeError(
                "a HashEmbedding cannot add keys under DataParallel, whose replicas would give one "
                "row to different keys: add them first, or use DistributedDataParallel"
            )
        return self._find_rows(keys, mask)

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
    def _add_if_replicated(self, keys: Tensor, mask: Tensor | None) -> tuple[Tensor, bool]:
        if (wrapper := self._live_wrapper()) is None:
            return self._insert(self._listed(keys), [], mask)[0], self.grow

        def new_keys() -> Tensor:
            listed = self._listed(keys)
            missing = listed[self._are_missing(listed, mask)]
            distinct, _, first = deduplicate(missing, self.key_index.key_buffer)
            return distinct[: int(first.sum())]

        everyones, _ = self._share(wrapper, "insert", new_keys)
        index = self.key_index
        if (
            self._insert_or_refuse(index.table, index.key_buffer, everyones, [], None)[0] < 0
        ).any():
            raise self._fixed_capacity("which the new keys exceed")
        return self._find_rows(keys, mask), True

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
