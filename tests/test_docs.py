"""The manual's snippets run as written, and its links lead somewhere."""

import re

import pytest
import torch

import spatial_hash
from support import ROOT, run_python

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def snippets(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if snippets(name)])
def test_snippets_run_in_order(name, tmp_path, monkeypatch):
    if "torch_geometric" in "".join(snippets(name)) and not hasattr(torch.jit, "script"):
        pytest.skip("PyG needs TorchScript")
    monkeypatch.chdir(tmp_path)
    # In a file, since TorchScript reads the source of what it compiles.
    (tmp_path / "page.py").write_text("\n".join([*snippets(name), "print('the end')"]))
    assert run_python("page.py").endswith("the end\n")


def test_the_readme_makes_no_voxel_of_a_nan_point(device):
    points = torch.tensor([[0.01, 0.02, 0.03], [torch.nan] * 3, [torch.inf, 0, 0]], device=device)
    names = {"given": points}
    exec(re.sub(r"(?m)^points = .*", "points = given", snippets("README.md")[0]), names)
    assert len(names["voxels"]) == 1
    assert torch.equal(names["voxels"].value_tensor()[0], points[0])


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    prose = re.sub(r"```.*?```", "", PAGES[name].read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_headings(name):
    page = PAGES[name]
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        text = (page.parent / (target or name)).read_text().lower()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_no_page_is_overwritten_by_one_of_sphinxs_own():
    assert not PAGES.keys() & {"search.md", "genindex.md", "py-modindex.md"}


def test_the_reference_has_each_public_name():
    listed = re.findall(r"auto(?:class|function):: (\w+)", PAGES["reference.md"].read_text())
    assert sorted([*listed, "compat"]) == sorted(spatial_hash.__all__)


def test_the_version_is_the_same_everywhere():
    version = spatial_hash.__version__
    assert f'version = "{version}"' in (ROOT / "pyproject.toml").read_text()
    assert re.findall(r"## (.*)", PAGES["changelog.md"].read_text())[0] == version
