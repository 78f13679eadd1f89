"""Makes containers right under `DistributedDataParallel`, with no call from the user.

That wrapper overwrites every buffer with rank 0's, unless the outermost module lists it. A
submodule cannot add to the list, so a global hook does, as the wrapper takes its module.
"""

import torch
from torch.nn.parallel import DistributedDataParallel

from .._wrappers import on_wrapping
from .container import Container, is_scripted_container
from .embedding import HashEmbedding, embeddings_of


def _prepare(parent: DistributedDataParallel, child: torch.nn.Module) -> None:
    if isinstance(child, torch.nn.ParameterList):
        # `replicate` gives the wrapper the parameters alone.
        for embedding in embeddings_of(child):
            embedding._replicate(parent)
    for path, module in child.named_modules():
        if not isinstance(module, Container) and not is_scripted_container(module):
            continue
        parent.parameters_to_ignore.update(name for name, _ in module.named_buffers(path))
        if f"{path}.weight".lstrip(".") in parent.parameters_to_ignore:
            continue
        if isinstance(module, HashEmbedding):
            module._replicate(parent)
        elif hasattr(module, "erased_at"):
            raise RuntimeError(
                f"{path or 'the module'} is a scripted HashEmbedding, whose replicas cannot agree "
                "on rows: give DistributedDataParallel the module before scripting"
            )


on_wrapping(DistributedDataParallel, _prepare)
