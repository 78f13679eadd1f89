"""Other threads, forks and Ctrl-C find every container and grid whole."""

import copy
import itertools
import multiprocessing
import pickle
import signal
import threading
import time

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from containers.helpers import contents, keys_of, through_torch_save, used_map, values_of
from spatial_hash import HashEmbedding, HashGrid
from support import ROOT, run_python


class AfterOperator(TorchDispatchMode):
    """Calls `event` once, as this thread's operator of the given number returns."""

    def __init__(self, number, event):
        super().__init__()
        self.left, self.event = number + 1, event

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        self.left -= 1
        if self.left == 0:
            self.event()
        return result


def new_grid(device):
    grid = HashGrid((4, 4, 4))
    grid.build(cloud(0, device), 0.3, torch.arange(40, device=device) % 2)
    return grid


def cloud(seed, device):
    return torch.rand(40, 3, generator=torch.Generator().manual_seed(seed)).to(device)


def new_embedding(device):
    embedding = HashEmbedding(2, 3, capacity=8, device=device)
    embedding(keys_of(range(6), device)).sum().backward()
    embedding.weight.data[:6] = torch.arange(1.0, 7, device=device)[:, None]
    return embedding


def observed(module):
    if isinstance(module, HashGrid):
        found = module.search(0.3, sort="index", return_distances=True)
        return [tensor.tolist() for tensor in (*found, module.point_ids, module.cell_ends)]
    if isinstance(module, HashEmbedding):
        assert len(module.weight) == module.capacity()
        return contents(module), module.weight.tolist(), module.erased_at.bool().tolist()
    assert {len(buffer) for buffer in module.value_tensors()} == {module.capacity()}
    return contents(module)


def writing(method, numbers):
    def prepare(module, device):
        keys = keys_of(numbers, device)
        values = [value + 1 for value in values_of(keys)]
        return lambda: getattr(module, method)(*[keys, values][: 1 + (method != "erase")])

    return prepare


def calling(method, make_arguments):
    def prepare(module, device):
        arguments = make_arguments(device)
        return lambda: getattr(module, method)(*arguments)

    return prepare


def other_state(device):
    other = used_map(device)
    other.clear()
    other.activate(keys_of([70, 71], device))
    return [other.state_dict()]


WRITES = {
    "insert": (used_map, writing("insert", range(35, 45))),
    "insert and grow": (used_map, writing("insert", range(35, 99))),
    "assign": (used_map, writing("assign", range(35, 45))),
    "load": (used_map, calling("load_state_dict", other_state)),
    "evict": (new_embedding, writing("erase", [1, 2])),
    "clear": (new_embedding, calling("clear", lambda _: [])),
    "grow an embedding": (new_embedding, calling("reserve", lambda _: [30])),
    "build": (new_grid, calling("build", lambda device: [cloud(1, device), 0.2])),
}


def at_each_operator(write, device, make_event):
    """Yields the module after each run of a write, with its states before and after a whole one."""
    make, prepare = WRITES[write]
    before = observed(module := make(device))
    prepare(module, device)()
    ends = [before, observed(module)]
    for number in itertools.count():
        module = make(device)
        call, mode = prepare(module, device), AfterOperator(number, make_event(module))
        was_interrupted = False
        try:
            with mode:
                call()
        except KeyboardInterrupt:
            was_interrupted = True
        if mode.left > 0:
            assert number > 1
            return
        yield module, ends, was_interrupted


@pytest.fixture
def ctrl_c():
    # A shell starts a background job with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("write", WRITES)
def test_ctrl_c_leaves_a_write_undone_or_done(device, write, ctrl_c):
    for module, ends, was_interrupted in at_each_operator(write, device, lambda _: ctrl_c):
        assert was_interrupted
        assert observed(module) in ends


def in_thread(function, results):
    """Starts `function`, and gives it the time to end unless it has to wait for a lock."""
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join(0.005)
    return thread


READS = {
    "in place": lambda module: module,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
}


@pytest.mark.parametrize(
    ("write", "read"),
    [("build", "in place"), *itertools.product(["build", "insert", "evict"], list(READS)[1:])],
)
def test_another_thread_never_sees_a_write_half_done(device, write, read):
    seen, threads = [], []

    def make_event(module):
        def look():
            if read == "in place":
                return [tensor.tolist() for tensor in module.search(0.3, sort="index")[:2]]
            return observed(READS[read](module))

        return lambda: threads.append(in_thread(look, seen))

    for _, ends, _ in at_each_operator(write, device, make_event):
        threads.pop().join()
        assert seen.pop() in ([end[:2] for end in ends] if read == "in place" else ends)


class RunsWhenPickled:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        self.function()
        return set, ()


@pytest.mark.parametrize("write", ["insert and grow", "assign", "evict", "grow an embedding"])
def test_a_write_while_torch_saves_is_not_in_the_file(device, write):
    """Torch writes the tensors only after it has pickled everything."""
    make, prepare = WRITES[write]
    module, may_write = make(device), threading.Event()
    before, call = observed(module), prepare(module, device)
    writer = threading.Thread(target=lambda: may_write.wait(60) and call())
    writer.start()
    trigger = RunsWhenPickled(lambda: (may_write.set(), writer.join()))
    loaded, parameters, _ = through_torch_save([module, list(module.parameters()), trigger])
    assert observed(loaded) == before
    assert list(map(id, loaded.parameters())) == list(map(id, parameters))
    assert (observed(module), module.capacity()) != (before, loaded.capacity())


def test_a_shallow_copy_shares_its_keys_whatever_threads_there_are():
    original = new_embedding("cpu")
    in_thread(original.size, []).join()
    shallow = copy.copy(original)
    shallow(keys_of(range(50)))
    assert observed(original) == observed(shallow) and len(original) == 50


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("write", ["insert", "build"])
def test_a_fork_during_a_write_gives_the_child_a_whole_module(write):
    make, prepare = WRITES[write]
    module, finished, is_inside = make("cpu"), make("cpu"), threading.Event()
    prepare(finished, "cpu")()
    call, expected = prepare(module, "cpu"), observed(finished)

    def write_slowly():
        with AfterOperator(0, lambda: (is_inside.set(), time.sleep(0.2))):
            call()

    def look():
        assert observed(module) == expected

    writer = threading.Thread(target=write_slowly)
    writer.start()
    assert is_inside.wait(60)
    child = multiprocessing.get_context("fork").Process(target=look)
    child.start()
    child.join(20)
    child.kill()
    writer.join()
    assert child.exitcode == 0
    look()


class Holder(torch.utils.data.Dataset):
    def __init__(self):
        self.modules = [new_grid("cpu"), used_map(), new_embedding("cpu")]

    def __len__(self):
        return len(self.modules)

    def __getitem__(self, i):
        return repr(observed(self.modules[i]))


def test_a_spawned_worker_gets_what_its_dataset_holds():
    program = """if True:
        import threading, torch
        from containers.test_interruptions import Holder
        dataset = Holder()
        # With another thread, containers are copied as grids always are.
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 120}
        loaded = list(torch.utils.data.DataLoader(dataset, batch_size=None, **options))
        print(loaded == [dataset[i] for i in range(3)])"""
    path = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n"
    assert run_python("-c", path + program) == "True\n"
