"""A released model adds its own gradients, which the operators must not add again."""

import pytest
import torch

from containers.write_stored import STORED
from gradients.stored_model import Losses, derivatives
from support import needs_torchscript


@needs_torchscript
@pytest.mark.parametrize("form", ["stored", "eager", "scripted"])
@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_derivatives_are_those_of_the_release(device, release, form):
    inputs, expected = torch.load(release / "losses_derivatives.pt", device)
    model = stored = torch.jit.load(release / "losses_scripted.pt", device)
    if form != "stored":
        model = Losses().to(device)
        model.embedding.weight.data.copy_(stored.embedding.weight)
    if form == "scripted":
        model = torch.jit.script(model)
    torch.testing.assert_close(derivatives(model, inputs), expected)
