"""Makes containers right under `DistributedDataParallel`, with no call from the user.

That wrapper overwrites every buffer with rank 0's, unless the outermost module lists it. A
submodule cannot add to the list, so a global hook does, as the wrapper takes its module.
"""

import torch
from torch.nn.parallel import DistributedDataParallel

from .container import Container
from .embedding import HashEmbedding


def _on_submodule(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    for path, module in child.named_modules():
        # A scripted module keeps only the name of its class.
        parts = dict(module.named_children())
        scripted = getattr(parts.get("key_index"), "original_name", "") == "KeyIndex"
        if not scripted and not isinstance(module, Container):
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


torch.nn.modules.module.register_module_module_registration_hook(_on_submodule)
