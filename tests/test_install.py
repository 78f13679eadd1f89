"""What a user meets before the first result: the build, the import, the check and the help."""

import inspect
import os
import pkgutil
import runpy
import shutil
import subprocess
import sys
import tarfile
from importlib import import_module
from pathlib import Path

import pytest
import torch

import spatial_hash
from spatial_hash._library import native
from support import ROOT, run_python

PACKAGE = Path(spatial_hash.__file__).parent
BUILD_SUPPORT = ROOT / "build_support"

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")
needs_sources = pytest.mark.skipif(not BUILD_SUPPORT.is_dir(), reason="needs the whole checkout")


def test_the_module_checks_each_device():
    lines = dict(line.split(maxsplit=1) for line in run_python("-m", "spatial_hash").splitlines())
    assert lines["spatial_hash"].startswith(spatial_hash.__version__)
    assert lines["torch"].startswith(torch.__version__)
    devices = ["cpu"] + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    assert all(lines[device].startswith("ok") for device in devices)


def test_the_module_fails_on_a_wrong_answer(monkeypatch, capsys):
    search = spatial_hash.radius_search
    monkeypatch.setattr(spatial_hash, "radius_search", lambda points, *_, **__: search(points, 1.0))
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module("spatial_hash", run_name="__main__")
    assert "FAILED: a search gave wrong neighbours" in capsys.readouterr().out


def test_another_torch_is_refused_with_the_command(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0+cpu")
    with pytest.raises(ImportError, match=r"(?s)this is torch 2\.99\.0\+cpu.*pip install"):
        runpy.run_module("spatial_hash._library")


def test_another_build_of_the_same_release_is_taken(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.__version__.rsplit(".", 1)[0] + ".9+cpu")
    assert runpy.run_module("spatial_hash._library")["native"] is native


def test_a_library_that_does_not_load_gives_the_command(monkeypatch):
    loaded = next(name for name, module in sys.modules.items() if module is native)
    monkeypatch.setitem(sys.modules, loaded, None)
    with pytest.raises(ImportError, match=r"(?s)does not load.*pip install"):
        runpy.run_module("spatial_hash._library")


def test_a_package_with_several_libraries_takes_that_of_its_torch(tmp_path, monkeypatch):
    (package := tmp_path / "several").mkdir()
    shutil.copy(PACKAGE / "_library.py", package)
    for folder in ["_torch_2_11", "_torch_2_12"]:
        (package / folder).mkdir()
        (package / folder / "library.so").touch()
        (package / folder / "_native.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__version__", "2.12.1+cpu")
    assert runpy.run_module("several._library")["native"].__package__ == "several._torch_2_12"
    monkeypatch.setattr(torch, "__version__", "2.1.2")
    with pytest.raises(ImportError, match=r"for torch 2\.11, 2\.12, but this is torch 2\.1\.2"):
        runpy.run_module("several._library")


# `import torch` would load NVRTC, so this loads only what the library links to.
WITHOUT_NVRTC = """
import ctypes, importlib.util, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
spec = importlib.util.spec_from_file_location("_native", sys.argv[2])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
try:
    native.compile_cuda_program(native.cuda_programs()[0], 90)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU-only torch brings no NVRTC")
def test_torchs_nvrtc_wins_over_a_toolkits(tmp_path):
    source = "int nvrtcVersion(int* major, int* minor) { *major = 11, *minor = 8; return 0; }"
    build = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libnvrtc.so"]
    subprocess.run(build, input=source, text=True, check=True)
    program = "import spatial_hash; print(spatial_hash._library.native.nvrtc_version()[0])"
    major = run_python("-c", program, LD_LIBRARY_PATH=str(tmp_path))
    assert major.strip() == torch.version.cuda.split(".")[0]


@needs_sources
def test_make_leaves_the_library_to_the_build():
    plan = ["make", "--dry-run", "--always-make", "--no-print-directory", "build"]
    commands = subprocess.check_output(plan, cwd=ROOT, text=True).splitlines()
    assert "--editable" in commands[-1]
    assert not [command for command in commands if command.startswith("touch python")]


def test_a_missing_nvrtc_says_what_to_do():
    libtorch = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
    message = run_python("-c", WITHOUT_NVRTC, libtorch, native.__file__, LD_LIBRARY_PATH="")
    if not message:
        pytest.skip("this machine has an NVRTC of its own")
    assert "need NVRTC" in message
    assert "reinstall torch" in message


def public_objects():
    """Each name that the package or a module of `compat` exports, and each method we give it."""
    modules = [spatial_hash] + [
        import_module(module.name)
        for module in pkgutil.iter_modules([str(PACKAGE / "compat")], "spatial_hash.compat.")
        if "._" not in module.name
    ]
    for module in modules:
        yield module.__name__, module
        defined = [
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", "") == module.__name__ and not name.startswith("_")
        ]
        for name in getattr(module, "__all__", defined):
            yield name, (value := getattr(module, name))
            for owner in getattr(value, "__mro__", []):
                for member, method in vars(owner).items():
                    is_ours = owner.__module__.startswith("spatial_hash")
                    is_method = inspect.isfunction(method) or isinstance(
                        method, property | classmethod | staticmethod
                    )
                    is_torchs = member != "forward" and hasattr(torch.nn.Module, member)
                    if is_ours and is_method and not is_torchs and not member.startswith("_"):
                        yield f"{name}.{member}", method


def test_each_public_name_has_a_docstring():
    objects = dict(public_objects())
    assert "HashMap.insert" in objects
    # A named tuple without a docstring gets its signature as one.
    bare = [
        name
        for name, value in objects.items()
        if not (value.__doc__ or "").endswith((".", "\n", " "))
    ]
    assert bare == []


def test_the_types_are_shipped():
    assert (PACKAGE / "py.typed").is_file()
    assert (PACKAGE / "_native.pyi").is_file()


@needs_sources
def test_an_isolated_build_finds_the_users_torch(tmp_path):
    # As pip does, this hides the environment's packages by a sitecustomize on PYTHONPATH.
    hide = "import sys; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]"
    (tmp_path / "sitecustomize.py").write_text(hide)
    code = """
import importlib.util, with_torch
assert importlib.util.find_spec("torch") is None
print(with_torch.require_torch().folder)
"""
    found = run_python("-c", code, PYTHONPATH=f"{tmp_path}{os.pathsep}{BUILD_SUPPORT}")
    assert Path(found.strip()) == Path(torch.__file__).parent


@needs_sources
def test_the_backends_folder_hides_none_of_setuptools_packages():
    vendored = Path(pytest.importorskip("setuptools", "77").__file__).with_name("_vendor")
    assert not [path for path in BUILD_SUPPORT.glob("[!_]*") if (vendored / path.stem).exists()]


@needs_sources
def test_only_pip_may_build_against_a_torch_that_it_brings(monkeypatch):
    pytest.importorskip("setuptools", "77")
    monkeypatch.syspath_prepend(BUILD_SUPPORT)
    monkeypatch.setattr("with_torch.find_torch", lambda: None)
    requirements = runpy.run_path(BUILD_SUPPORT / "backend.py")["get_requires_for_build_wheel"]
    monkeypatch.setenv("PYTHONPATH", "/tmp/pip-build-env-1/site")
    assert requirements() == ["torch"]
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(SystemExit, match="uv pip install --no-cache --no-build-isolation"):
        requirements()


@needs_sources
def test_an_old_torch_is_refused_and_left_in_place(tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.9.1+cpu'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(SystemExit, match=r"needs torch 2\.11 or newer.* has 2\.9\.1\+cpu"):
        runpy.run_path(BUILD_SUPPORT / "with_torch.py")["require_torch"]()


@needs_sources
def test_the_sdist_holds_all_that_the_build_reads(tmp_path):
    pytest.importorskip("setuptools", "77")
    folders = ["build_support", "kernels", "python", "src", "torch_ops"]
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", "_built_for.py")
    for folder in folders:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=junk)
    needed = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, tmp_path)

    build = f"import os, backend; os.chdir({str(tmp_path)!r}); backend.build_sdist('dist')"
    run_python("-c", build, PYTHONPATH=str(BUILD_SUPPORT))
    with tarfile.open(next((tmp_path / "dist").iterdir())) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert shipped >= needed | {"Cargo.toml", "Cargo.lock", "build.rs", "setup.py"}
