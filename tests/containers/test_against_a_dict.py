"""Random sequences of every method, with saves, loads and moves in between."""

import copy
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from containers.helpers import contents, through_torch_save
from spatial_hash import HashMap
from support import BACKENDS

AXIS = st.sampled_from([-(2**15), -2, -1, 0, 1, 2, 2**15 - 1])
KEYS = st.lists(st.tuples(AXIS, AXIS), max_size=12)


class MapAndDict(RuleBasedStateMachine):
    def __init__(self, device, backend, grow):
        super().__init__()
        self.devices, self.grow = sorted({"cpu", device}), grow
        self.map = self.new_map(2 if grow else 14, device, backend)
        # Never saved or moved, so it gives the rows that the original would have given.
        self.original = self.new_map(self.map.capacity(), "cpu", "flat")
        self.expected = {}
        self.next_value = 1

    def new_map(self, capacity, device, backend):
        layout = [torch.int64, torch.bfloat16], [(), (2,)]
        return HashMap(capacity, torch.int16, 2, *layout, device, backend=backend, grow=self.grow)

    def call(self, method, *arguments):
        def on(device, argument):
            return (
                [on(device, a) for a in argument]
                if isinstance(argument, list)
                else argument.to(device)
            )

        getattr(self.original, method)(*arguments)
        result = getattr(self.map, method)(*(on(self.map.device, a) for a in arguments))
        return result.tolist() if torch.is_tensor(result) else [part.tolist() for part in result]

    def rows(self, keys):
        return [self.expected.get(key, [-1])[0] for key in keys]

    @rule(keys=KEYS, method=st.sampled_from(["insert", "assign", "activate"]))
    def write(self, keys, method):
        numbers = torch.arange(len(keys)) + self.next_value
        self.next_value += len(keys)
        values = [numbers, torch.stack([numbers % 100, numbers % 3], dim=1).bfloat16()]
        indices, inserted = self.call(method, tensor(keys), *[values][: method != "activate"])

        new = set(keys) - set(self.expected)
        fits = self.grow or len(self.expected) + len(new) <= self.map.capacity()
        assert inserted == [fits and k in new and keys.index(k) == i for i, k in enumerate(keys)]
        for i, key in enumerate(keys if fits else []):
            value = [0, [0, 0]] if method == "activate" else [v[i].tolist() for v in values]
            if inserted[i] or method == "assign":
                self.expected[key] = [self.expected.get(key, [indices[i]])[0], *value]
        assert indices == self.rows(keys)

    @rule(keys=KEYS)
    def erase(self, keys):
        erased = self.call("erase", tensor(keys))
        assert erased == [self.expected.pop(key, None) is not None for key in keys]

    @rule(keys=KEYS, default=st.sampled_from([0, -1, 2.0]))
    def read(self, keys, default):
        assert self.call("find", tensor(keys)) == [
            self.rows(keys),
            [k in self.expected for k in keys],
        ]
        numbers, pairs = self.map.lookup(tensor(keys).to(self.map.device), default)
        expected = [self.expected.get(key, [-1, default, [default] * 2]) for key in keys]
        assert numbers.tolist() == [entry[1] for entry in expected]
        assert pairs.tolist() == [entry[2] for entry in expected]

    @rule(keys=KEYS, offsets=KEYS)
    def find_neighbors(self, keys, offsets):
        expected = [self.rows([(x + dx, y + dy) for dx, dy in offsets]) for x, y in keys]
        assert self.call("find_neighbors", tensor(keys), tensor(offsets)) == expected

    @rule(capacity=st.integers(0, 30))
    def reserve(self, capacity):
        self.map.reserve(capacity)
        self.original.reserve(capacity)

    @rule()
    def clear(self):
        self.map.clear()
        self.original.clear()
        self.expected.clear()

    @rule(choice=st.integers(0, 1))
    def move(self, choice):
        self.map.to(self.devices[choice % len(self.devices)]).half()

    @rule(way=st.sampled_from([copy.deepcopy, HashMap.clone, through_torch_save, None]))
    def replace_by_copy(self, way):
        self.map = way(self.map) if way else pickle.loads(pickle.dumps(self.map))

    @rule(capacity=st.integers(0, 60), backend=st.sampled_from(BACKENDS))
    def load_state_dict(self, capacity, backend):
        state = through_torch_save(self.map.state_dict(), map_location="cpu")
        self.map = self.new_map(capacity, self.map.device, backend)
        self.map.load_state_dict(state)

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.map.save(Path(folder) / "map.npz")
            loaded = HashMap.load(Path(folder) / "map.npz", self.map.device)
        assert contents(loaded, with_rows=False) == {k: v[1:] for k, v in self.expected.items()}

    @invariant()
    def agrees(self):
        assert contents(self.map) == self.expected == contents(self.original)
        assert len(self.map) == len(self.expected) == self.map.bucket_sizes().sum()
        assert self.map.capacity() == self.original.capacity()
        assert self.map.refused_inserts() == self.original.refused_inserts()


def tensor(keys):
    return torch.tensor(keys, dtype=torch.int16).view(-1, 2)


@pytest.mark.parametrize("grow", [True, False])
def test_every_method_agrees_with_a_dict(device, backend, grow):
    run_state_machine_as_test(
        lambda: MapAndDict(device, backend, grow),
        settings=settings(max_examples=25, stateful_step_count=30),
    )
