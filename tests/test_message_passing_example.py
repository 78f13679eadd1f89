"""The message-passing example, at a small size."""

import importlib
import re
import sys

import pytest
import torch

from support import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("message_passing")


def test_the_network_learns(example, device, tmp_path, monkeypatch, capsys):
    picture = tmp_path / "picture.png"
    options = ["--beams", "32", "--steps", "30", "--device", device, "--out", str(picture)]
    monkeypatch.setattr(sys, "argv", ["message_passing", *options])
    example.main()
    # The largest class has 46% of the points.
    assert float(re.search(r"([\d.]+)% labelled", capsys.readouterr().out)[1]) > 70
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_attention_equals_a_dense_one(example, device):
    points, features = (torch.rand(150, it).double().to(device) * 3 for it in (3, 4))
    layer = example.Attention(4).to(device, torch.float64)
    offsets = (points - points[:, None]) / example.RADIUS
    geometry = torch.stack([offsets.norm(dim=2), offsets[..., 2]], dim=2)
    weights = layer.score(geometry).squeeze(2).sigmoid() * (geometry[..., 0] <= 1)
    means = weights @ features / weights.sum(1, keepdim=True)
    expected = features + layer.update(torch.cat([features, means], dim=1))
    torch.testing.assert_close(layer(features, example.radius_graph(points)), expected)
