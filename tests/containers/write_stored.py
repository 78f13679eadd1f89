"""Writes the files that every later version must open. Run it once for each release:

PYTHONPATH=tests python -m containers.write_stored
"""

import io
import zipfile
from pathlib import Path

import torch

import spatial_hash
from containers.helpers import keys_of, used_map
from spatial_hash import HashEmbedding, HashGrid, HashSet, neighbor_list, voxelize

STORED = Path(__file__).parent / "stored"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.map = used_map()
        self.set = HashSet(4, torch.int32, 3, backend="slab")
        self.embedding = HashEmbedding(2, 3, capacity=4)

    def forward(self, keys: torch.Tensor):
        rows, _ = self.map.assign(keys, [keys[:, :2].float(), self.map.lookup(keys, -1)[1]])
        return rows, self.map.lookup(keys)[1], self.set.insert(keys)[0], self.embedding(keys)


def filled_model():
    model = Model()
    model.set.insert(keys_of([3, 1]))
    model.embedding(keys_of([1, 5, 3]))
    model.embedding.weight.data[:3] = torch.tensor([[1.0], [5.0], [3.0]])
    model.embedding.erase(keys_of([5]))
    return model


class Scene(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = HashGrid()

    def forward(self, queries: torch.Tensor):
        return (
            self.grid.search(1.0, queries, sort="index").index,
            self.grid.knn(1.0, 1, queries).index,
            voxelize(queries, 2.0, None, queries).features,
            neighbor_list(queries, 3.0).count,
        )


def write_scene(folder):
    scene = Scene()
    scene.grid.build(torch.tensor([[0.0, 0, 0], [1, 0, 0], [3, 0, 0]]), 1.0)
    torch.save(scene.state_dict(), folder / "scene_state_dict.pt")
    save_without_source_paths(torch.jit.script(scene), folder / "scene_scripted.pt")


def save_without_source_paths(scripted, path):
    whole = io.BytesIO(scripted.save_to_buffer())
    with (
        zipfile.ZipFile(whole) as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


if __name__ == "__main__":
    folder = STORED / spatial_hash.__version__
    folder.mkdir(parents=True)
    model = filled_model()
    model.map.save(folder / "map.npz")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    torch.save(dict(model.named_children()), folder / "modules.pt")
    save_without_source_paths(torch.jit.script(model), folder / "scripted.pt")
    write_scene(folder)
