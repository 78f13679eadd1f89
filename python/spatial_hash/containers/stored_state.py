"""Checks a state dict before a container takes any of it."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .key_index import check_format_version

if TYPE_CHECKING:
    from .container import Container


def checked_state(
    container: "Container", state_dict: dict[str, Any], prefix: str, assign: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns a new table and key buffer, and the row tensors as they are stored.

    With `assign`, they stay on the device of the state dict. Raises `RuntimeError` on any fault.
    """

    def stored(name: str) -> Tensor:
        tensor = state_dict.get(prefix + name)
        if tensor is None:
            raise RuntimeError(f"{name} is missing")
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise RuntimeError(f"{name} must be a dense tensor, got {type(tensor).__name__}")
        # A stride of 0 lets a small file declare a huge tensor.
        if tensor.nbytes > tensor.untyped_storage().nbytes():
            raise RuntimeError(f"{name} declares shape {list(tensor.shape)}, but holds less data")
        return tensor.detach()

    def stored_like(name: str, ours: Tensor, rows: int | None) -> Tensor:
        tensor = stored(name)
        # Like any parameter, an embedding's weight may be loaded from another precision.
        cast = isinstance(ours, torch.nn.Parameter) and tensor.is_floating_point()
        if tensor.dtype != ours.dtype and not cast:
            raise RuntimeError(f"{name} must be {ours.dtype}, got {tensor.dtype}")
        fits = tensor.dim() == ours.dim() and tensor.shape[1:] == ours.shape[1:]
        if not fits or rows not in (None, len(tensor)):
            shape = ", ".join(map(str, ["capacity" if rows is None else rows, *ours.shape[1:]]))
            raise RuntimeError(f"{name} must have shape [{shape}], got {list(tensor.shape)}")
        return tensor

    version_name, table_name, keys_name, *row_names = container._state_names()
    version = stored(version_name)
    if version.numel() != 1 or version.dtype != torch.int32:
        raise RuntimeError(f"{version_name} must be one int32, got {version!r}")
    check_format_version(int(version))

    for name in state_dict:
        if name.startswith(prefix + "value_buffers.") and name[len(prefix) :] not in row_names:
            raise RuntimeError(f"the stored state has more value buffers: {name[len(prefix) :]}")
    table = stored(table_name)
    key_buffer = stored_like(keys_name, container.key_index.key_buffer, None)
    tensors = [
        stored_like(name, ours, len(key_buffer))
        for name, ours in zip(row_names, container._row_tensors(), strict=True)
    ]
    device = table.device if assign else container.device
    table, key_buffer = torch.ops.spatial_hash._hashmap_restore(
        _aligned(table.to(device)), _aligned(key_buffer.to(device)), container.backend
    )
    return table, key_buffer, tensors


def _aligned(tensor: Tensor) -> Tensor:
    """As the operators need it. A view of a file, as safetensors gives, may start anywhere."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
