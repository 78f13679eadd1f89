"""cuCollections' `static_map`, on keys that are already packed into 64 bits.

Build it once, with nvcc on PATH and the `include` folder of the wheel libraft-cu13 25.12:

    python -m benchmarks.peers.cuco path/to/libraft/include
"""

import ctypes
import functools
import subprocess
import sys
from pathlib import Path

import torch

LIBRARY = Path(__file__).with_name("libcuco_peer.so")
# Threads for a key and slots in a bucket: (1, 1), (1, 2), (2, 1) and (4, 1).
SCHEMES = range(4)


@functools.cache
def _function(name: str, argument_count: int):
    function = getattr(ctypes.CDLL(str(LIBRARY)), name)
    function.argtypes, function.restype = [ctypes.c_int64] * argument_count, ctypes.c_int64
    return function


def _call(name: str, *arguments: int) -> int:
    return _function(name, len(arguments))(*arguments)


class StaticMap:
    """Half full at its capacity, as our flat map is. It works on the default stream."""

    def __init__(self, scheme: int, capacity: int, erases: bool = False):
        self.handle = _call("map_create", scheme, 2 * capacity, erases)

    def __del__(self):
        _call("map_destroy", self.handle)

    def clear(self):
        _call("map_clear", self.handle)

    def insert(self, keys):
        count = keys.shape[0]
        values = keys.new_empty(count, dtype=torch.int32)
        inserted = keys.new_empty(count, dtype=torch.bool)
        _call(
            "map_insert",
            self.handle,
            keys.data_ptr(),
            count,
            values.data_ptr(),
            inserted.data_ptr(),
        )
        return inserted

    def find(self, keys):
        count = keys.shape[0]
        values = keys.new_empty(count, dtype=torch.int32)
        _call("map_find", self.handle, keys.data_ptr(), count, values.data_ptr())
        return values

    def find_neighbors(self, keys, offsets):
        count = keys.shape[0]
        values = keys.new_empty(count, 27, dtype=torch.int32)
        pointers = offsets.data_ptr(), values.data_ptr()
        _call("map_find_neighbors", self.handle, keys.data_ptr(), count, *pointers)
        return values

    def erase(self, keys):
        _call("map_erase", self.handle, keys.data_ptr(), keys.shape[0])


if __name__ == "__main__":
    include = Path(sys.argv[1])
    flags = "-O3 -std=c++17 -arch=sm_90 --extended-lambda --expt-relaxed-constexpr -shared"
    paths = [f"-I{include}", f"-I{include / 'rapids'}", Path(__file__).with_suffix(".cu")]
    subprocess.run(["nvcc", *flags.split(), "-Xcompiler=-fPIC", *paths, "-o", LIBRARY], check=True)
