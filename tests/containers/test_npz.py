import importlib.util
import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from containers.helpers import contents, keys_of, used_map
from spatial_hash import HashMap, HashSet

KEY = np.arange(12, dtype=np.int32).reshape(4, 3)
GOOD = {"key": KEY, "n_values": np.array([1]), "value_000": KEY[:, :2] / 2}
GOOD_CONTENTS = {tuple(k): [[k[0] / 2, k[1] / 2]] for k in KEY.tolist()}


@pytest.mark.parametrize("name", ["set_int32", "map_int64", "multi_int16"])
def test_files_of_open3d_load(device, backend, data, name):
    kind = HashSet if name.startswith("set") else HashMap
    loaded = kind.load(data / f"open3d/container_{name}.npz", device, backend)
    inputs = np.load(data / f"open3d/container_{name}.inputs.npz")
    values = [inputs[member] for member in sorted(inputs) if "value" in member]
    expected = {
        tuple(key): [value[i].tolist() for value in values]
        for i, key in enumerate(inputs["inserted_keys"].tolist())
        if key not in inputs["erased_keys"].tolist()
    }
    assert contents(loaded, with_rows=False) == expected
    for i, value in enumerate(values):
        assert loaded.value_tensor(i).cpu().numpy().dtype == value.dtype


OPEN3D_ROUND_TRIP = """
import sys
from open3d.core import HashMap, HashSet
HashMap.load(sys.argv[1] + "/map.npz").save(sys.argv[1] + "/map_again.npz")
HashSet.load(sys.argv[1] + "/set.npz").save(sys.argv[1] + "/set_again.npz")
"""


def test_open3d_opens_our_files(tmp_path):
    python = os.environ.get("OPEN3D_PYTHON")
    if not python and not importlib.util.find_spec("open3d"):
        pytest.skip("needs open3d, here or in the interpreter named by OPEN3D_PYTHON")
    dtypes = [torch.bool, torch.uint16, torch.int64, torch.float32]
    saved = {"map": HashMap(2, torch.int16, (2, 3), dtypes, [1, 3, (), (2, 2)])}
    keys = torch.randint(-99, 99, (40, 2, 3), dtype=torch.int16)
    values = [
        torch.randint(3, (40, *b.shape[1:])).to(b.dtype) for b in saved["map"].value_tensors()
    ]
    saved["map"].insert(keys, values)
    saved["map"].erase(keys[::3])
    saved["set"] = HashSet(2, torch.int32, 3)
    saved["set"].insert(keys_of(range(9)))
    for name, container in saved.items():
        container.save(tmp_path / name)
    subprocess.run([python or sys.executable, "-c", OPEN3D_ROUND_TRIP, tmp_path], check=True)
    for name, container in saved.items():
        again = type(container).load(tmp_path / f"{name}_again.npz")
        assert contents(again, with_rows=False) == contents(container, with_rows=False)


def test_a_file_holds_the_members_of_open3d(tmp_path, device):
    used_map(device).save(str(tmp_path / "map"))
    with np.load(tmp_path / "map.npz") as file:
        layout = {name: (array.dtype.str, array.shape) for name, array in file.items()}
    assert layout == {
        "key": ("<i4", (30, 3)),
        "n_values": ("<i8", (1,)),
        "value_000": ("<f4", (30, 2)),
        "value_001": ("<i8", (30,)),
    }
    assert len(HashMap.load(tmp_path / "map")) == 30


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint64]
)
def test_one_value_array_loads_as_a_tensor_of_its_dtype(tmp_path, device, dtype, count):
    saved = HashMap(4, torch.int32, 3, [dtype], [2], device)
    keys = keys_of(range(count), device)
    values = torch.arange(2 * count).view(count, 2).to(dtype).to(device)
    saved.insert(keys, [values])
    saved.save(tmp_path / "map.npz")
    found = HashMap.load(tmp_path / "map.npz", device).lookup(keys)
    assert (found.dtype, found.shape, found.tolist()) == (dtype, (count, 2), values.tolist())


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_other_byte_and_column_orders_load(tmp_path, write):
    odd = {"key": np.asfortranarray(KEY.astype(">i4")), "n_values": np.int32(1)}
    write(tmp_path / "odd.npz", **GOOD | odd)
    assert contents(HashMap.load(tmp_path / "odd.npz"), with_rows=False) == GOOD_CONTENTS


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"points": KEY}, "not a whole hash container: n_values is missing, and it holds points"),
        (GOOD | {"n_values": np.array([10**15])}, "value_001 is missing"),
        (GOOD | {"n_values": np.array([-1])}, "n_values must be one integer"),
        (GOOD | {"n_values": np.array([0])}, "use HashSet.load"),
        (GOOD | {"format_version": np.array([2])}, "format version 2"),
        (GOOD | {"key": KEY / 2}, "key must be int16, int32 or int64"),
        (GOOD | {"key": np.tile(KEY, 3)}, "rows of 1 to 6 elements"),
        (GOOD | {"key": KEY[[0, 1, 1, 0]]}, "2 of its keys repeat"),
        (GOOD | {"value_000": KEY[:3]}, "a row for each of the 4 keys"),
        (GOOD | {"value_000": np.array(list("abcd"))}, "which torch lacks"),
        (GOOD | {"value_000": np.array([Trap()] * 4)}, "pickled Python objects"),
    ],
)
def test_a_wrong_file_gets_its_cause_named(tmp_path, members, message):
    np.savez(tmp_path / "wrong.npz", **members)
    with pytest.raises(ValueError, match=f"wrong.npz: .*{message}"):
        HashMap.load(tmp_path / "wrong.npz")


def test_a_set_does_not_load_a_map(tmp_path):
    np.savez(tmp_path / "map.npz", **GOOD)
    with pytest.raises(ValueError, match=r"use HashMap\.load"):
        HashSet.load(tmp_path / "map.npz")


def test_every_truncation_and_damaged_byte_is_refused_or_harmless(tmp_path):
    path = tmp_path / "map.npz"
    np.savez(path, **GOOD)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            HashMap.load(path)
    harmless = 0
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :])
        try:
            loaded = HashMap.load(path)
        except ValueError as error:
            assert "cannot load" in str(error)
        else:
            assert contents(loaded, with_rows=False) == GOOD_CONTENTS
            harmless += 1
    # Nothing reads the time and date of a member: 4 bytes in each of its two headers.
    assert harmless >= 8 * len(GOOD)


def write_with_key_member(path, member, compression=zipfile.ZIP_STORED, declared_size=None):
    np.savez(path, n_values=np.array([0]))
    with zipfile.ZipFile(path, "a", compression) as archive:
        archive.writestr("key.npy", member)
        archive.getinfo("key.npy").file_size = declared_size or len(member)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip_agrees", [False, True])
def test_a_small_file_that_declares_a_huge_array_is_refused(tmp_path, compression, zip_agrees):
    header = io.BytesIO()
    fields = {"descr": "<i4", "fortran_order": False, "shape": (10**14, 3)}
    np.lib.format.write_array_header_1_0(header, fields)
    size = header.tell() + 12 * 10**14 if zip_agrees else None
    write_with_key_member(tmp_path / "huge.npz", header.getvalue() + bytes(99), compression, size)
    with pytest.raises(ValueError, match=r"key declares shape \[100000000000000, 3\]"):
        HashSet.load(tmp_path / "huge.npz")


def test_a_newer_array_format_is_named(tmp_path):
    write_with_key_member(tmp_path / "new.npz", np.lib.format.magic(9, 0) + bytes(99))
    with pytest.raises(ValueError, match=r"version \(9, 0\), which is too new"):
        HashSet.load(tmp_path / "new.npz")


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "map.npz"
    np.savez(path, **GOOD)
    path.chmod(mode)
    used_map().save(path)
    assert (path.stat().st_mode & 0o777, len(HashMap.load(path))) == (mode, 30)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "map.npz"
    np.savez(path, **GOOD)

    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        used_map().save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert contents(HashMap.load(path), with_rows=False) == GOOD_CONTENTS
