"""Sending rows between ranks, so that a fault on one rank is an error on all and not a hang."""

import contextlib
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
_FAILED = -1


@dataclass(frozen=True)
class Exchange:
    """How many rows this rank sends to each rank, and receives from each."""

    group: "dist.ProcessGroup | None"
    sent: list[int]
    received: list[int]

    def reversed(self) -> "Exchange":
        """The exchange that returns an answer for each row."""
        return Exchange(self.group, self.received, self.sent)

    def send(self, rows: Tensor) -> Tensor:
        """Takes and returns rows in rank order. The backward pass is a collective too."""
        received: Tensor = _Send.apply(rows, self)
        return received


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        received = rows.new_empty((sum(exchange.received), *rows.shape[1:]))
        width = math.prod(rows.shape[1:]) * rows.element_size()
        dist.all_to_all_single(
            _bytes(received),
            _bytes(rows.resolve_conj().resolve_neg().contiguous()),
            [width * count for count in exchange.received],
            [width * count for count in exchange.sent],
            exchange.group,
        )
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.reversed().send(gradient), None


def _bytes(tensor: Tensor) -> Tensor:
    # Each backend lacks some dtypes, int16 among them.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def agree(
    group: "dist.ProcessGroup | None",
    device: torch.device,
    call: str,
    prepare: Callable[[], tuple[Tensor | int, T]],
) -> tuple[Exchange, T]:
    """Runs `prepare` on every rank, which returns its counts of rows to send, and a result.

    Every rank raises if one `prepare` does, or if the ranks describe their `call` differently.
    Waits for the device once.
    """
    header = torch.zeros(dist.get_world_size(group), 2, dtype=torch.int64, device=device)
    failure = None
    try:
        counts, result = prepare()
        header[:, 0] = zlib.crc32(call.encode())
        header[:, 1] = counts
    except Exception as error:
        failure = error
        header[:, 0] = _FAILED
    replies = torch.empty_like(header)
    dist.all_to_all_single(replies, header, group=group)
    _, sent, calls, received = torch.cat([header, replies], dim=1).T.tolist()
    if _FAILED not in calls and len(set(calls)) == 1:
        return Exchange(group, sent, received), result

    reports: list[Any] = [None] * len(calls)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(reports, call if failure is None else str(failure), group)
    if failure is not None:
        raise failure
    if _FAILED in calls:
        rank = calls.index(_FAILED)
        raise RuntimeError(f"rank {rank} failed: {reports[rank]}")
    rank = next(rank for rank, code in enumerate(calls) if code != calls[0])
    raise RuntimeError(
        f"every rank must make the same call, but rank 0 called {reports[0]} "
        f"and rank {rank} called {reports[rank]}"
    )


def deduplicate(keys: Tensor, key_buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks `keys` against a container's buffer, and numbers the distinct ones.

    Returns the key with each number, each key's number, and a mask of first occurrences.
    """
    operators = torch.ops.spatial_hash
    table, distinct = operators.hashmap_create(
        keys.size(0), key_buffer.size(1), key_buffer.dtype, key_buffer.device
    )
    numbers, first = operators.hashmap_insert(table, distinct, keys)
    return distinct, numbers, first
