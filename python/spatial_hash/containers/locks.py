"""Each module's lock. A fork waits for all of them, so a child gets every module whole and free."""

import os
import threading
import weakref

import torch

# Not a `WeakSet`, which cannot be listed while another thread adds to it.
_locks: "set[weakref.ref[threading.RLock]]" = set()
_held_for_fork = threading.local()


def new_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def give_lock(module: torch.nn.Module) -> None:
    """Sets what `atomic` needs: the lock, and the threads that have taken it."""
    # A compiled graph cannot make a lock, and takes none.
    if not torch.compiler.is_dynamo_compiling():
        vars(module).update(_lock=new_lock(), _threads=set())


def _take_all() -> None:
    held = _held_for_fork.locks = set()
    patience = 0.05
    while others := {lock for ref in _locks.copy() if (lock := ref()) is not None} - held:
        for lock in others:
            if not lock.acquire(timeout=patience):
                # Its holder may be waiting for one of ours.
                _release_all()
                patience *= 2
                break
            held.add(lock)


def _release_all() -> None:
    while _held_for_fork.locks:
        _held_for_fork.locks.pop().release()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
