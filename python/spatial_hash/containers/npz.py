"""Open3D's container files: a zip of the arrays `key`, `n_values`, `value_000`, `value_001`, ...

A file that needs a newer reader says so in a member `format_version`, which version 1 leaves out.
"""

import math
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FORMAT_VERSION = 1
_KEY_DTYPES = (torch.int16, torch.int32, torch.int64)
# The most that each kind of zip member can expand.
_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def write(path: str | os.PathLike[str], keys: Tensor, values: list[Tensor]) -> None:
    """Writes CPU tensors beside `path`, then renames the file into place."""
    arrays: dict[str, Any] = {"key": keys.numpy(), "n_values": np.array([len(values)], np.int64)}
    arrays |= {_value_name(i): _to_array(value) for i, value in enumerate(values)}
    target = _with_suffix(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        # Private from the start, since whoever opens a file may read it after its mode has changed.
        partial.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], with_values: bool) -> tuple[Tensor, list[Tensor]]:
    """Returns keys and values of equal length, or raises a `ValueError` that names the fault."""
    source = Path(path) if Path(path).is_file() else _with_suffix(path)
    with source.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _Reader(archive, source.stat().st_size).container(with_values)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError) as error:
            cause = f"it is truncated, damaged or not an .npz file ({error})"
            raise ValueError(f"cannot load {source}: {cause}") from error
        except ValueError as error:
            raise ValueError(f"cannot load {source}: {error}") from error


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, file_bytes: int) -> None:
        self.archive = archive
        # Shared by all members, which a crafted zip can point at the same bytes.
        self.unread_bytes = file_bytes
        self.names = {name.removesuffix(".npy") for name in archive.namelist()}

    def container(self, with_values: bool) -> tuple[Tensor, list[Tensor]]:
        version = self.count("format_version") if "format_version" in self.names else 1
        if version > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version}, and this spatial_hash reads up to "
                f"{FORMAT_VERSION}: a newer one needs an upgrade"
            )
        value_count = self.count("n_values")
        if with_values and value_count == 0:
            raise ValueError("it holds a set, not a map: use HashSet.load")
        if not with_values and value_count > 0:
            raise ValueError("it holds a map, not a set: use HashMap.load")
        keys = self.tensor("key")
        if keys.dtype not in _KEY_DTYPES:
            raise ValueError(f"key must be int16, int32 or int64, got {keys.dtype}")
        if keys.dim() == 0 or not 1 <= math.prod(keys.shape[1:]) <= 6:
            raise ValueError(f"key must have rows of 1 to 6 elements, got shape {list(keys.shape)}")
        values = []
        for name in map(_value_name, range(value_count)):
            values.append(value := self.tensor(name))
            if value.shape[:1] != keys.shape[:1] or 0 in value.shape[1:]:
                raise ValueError(
                    f"{name} must have a row for each of the {len(keys)} keys, "
                    f"got shape {list(value.shape)}"
                )
        return keys, values

    def count(self, name: str) -> int:
        array = self.array(name)
        if array.size != 1 or array.dtype.kind not in "iu" or array.item() < 0:
            raise ValueError(f"{name} must be one integer, 0 or more, got {array!r}")
        return int(array.item())

    def tensor(self, name: str) -> Tensor:
        array = self.array(name)
        array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
        try:
            return _to_tensor(array)
        except TypeError:
            raise ValueError(f"{name} has dtype {array.dtype}, which torch lacks") from None

    def array(self, name: str) -> NDArray[Any]:
        """Checks what a member declares against what the file holds, before allocating for it."""
        try:
            member = self.archive.getinfo(f"{name}.npy")
        except KeyError:
            held = ", ".join(sorted(self.names)[:8]) or "nothing"
            raise ValueError(
                f"it is not a whole hash container: {name} is missing, and it holds {held}"
            ) from None
        if member.compress_type not in _EXPANSION or member.flag_bits & 1:
            raise ValueError(f"{name} is encrypted, or compressed in a way that NumPy does not use")
        with self.archive.open(member) as stream:
            version = np.lib.format.read_magic(stream)
            if version not in _HEADER_READERS:
                raise ValueError(f"{name} has .npy format version {version}, which is too new")
            shape, _, dtype = _HEADER_READERS[version](stream)
            if dtype.hasobject:
                raise ValueError(f"{name} holds pickled Python objects, which are never loaded")
            declared = math.prod(shape) * dtype.itemsize
            self.unread_bytes -= member.compress_size
            most = member.compress_size * _EXPANSION[member.compress_type]
            if (
                self.unread_bytes < 0
                or declared > most
                or stream.tell() + declared != member.file_size
            ):
                raise ValueError(
                    f"{name} declares shape {list(shape)}, or {declared} bytes, which is not what "
                    "it holds: the file is truncated or damaged"
                )
            stream.seek(0)
            return np.lib.format.read_array(stream, allow_pickle=False)


def _with_suffix(path: str | os.PathLike[str]) -> Path:
    name = os.fspath(path)
    return Path(name if name.endswith(".npz") else f"{name}.npz")


def _value_name(i: int) -> str:
    return f"value_{i:03}"


def _to_array(tensor: Tensor) -> NDArray[Any]:
    try:
        return tensor.numpy()
    except TypeError:
        # NumPy lacks bfloat16 and the like. Their bits go in a record with one field, named for
        # the dtype, so that no reader takes them for integers.
        bits = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()]).numpy()
        return bits.view([(str(tensor.dtype).removeprefix("torch."), bits.dtype)])


def _to_tensor(array: NDArray[Any]) -> Tensor:
    fields = array.dtype.names or ()
    dtype = vars(torch).get(fields[0]) if len(fields) == 1 else None
    if isinstance(dtype, torch.dtype) and dtype.itemsize == array.dtype.itemsize:
        bits = torch.from_numpy(array[fields[0]])
        if bits.shape == array.shape:
            return bits.view(dtype)
    return torch.from_numpy(array)
