"""Changes the form of a model's tensors.

A tensor *streams* as an `Offloaded`. Or it is *resident*: a plain tensor over a loan that lasts, which
costs nothing to use. Or it is *ordinary*, in PyTorch's own memory.
"""

import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..errors import FullNowError, NeverFitsError
from . import _host, _model
from ._model import Group
from ._offloaded import Offloaded, become, like, wrap
from ._progress import with_progress
from ._store import ALIGNMENT, Memory, Pool, Store

# Small tensors stay resident up to this fraction of the room that the largest one leaves.
SMALL_SHARE = 64
# How many bytes are copied between two trims of the heap.
TRIM_INTERVAL = 64 << 20


def size(group: Group) -> int:
    return -(-len(group.span) // ALIGNMENT) * ALIGNMENT


def check_fit(pool: Pool, groups: Sequence[Group]) -> None:
    budget = pool.device.stats()["effective_budget"]
    largest = max(groups, key=size, default=None)
    if largest and budget is not None and size(largest) > budget:
        raise NeverFitsError(
            f"{largest.name} takes {size(largest):,} bytes, and the budget is {budget:,}: "
            "raise the budget, or exclude= that weight"
        )


def stream(pool: Pool, groups: list[Group], *, progress: bool = False) -> None:
    """Ends the groups' loans, and copies in those that the pool lacks, freeing each in turn."""
    held = []
    for group in groups:
        if isinstance(store := group.store, Store) and pool.holds(store):
            if not all(isinstance(tensor, Offloaded) for tensor in group.tensors):
                _stream(group, store)
            store.kept_loans.clear()
            store.reclaim()
            held += [] if store.value() else [group.name]
    if held:
        warnings.warn(
            f"{_model.listing(held)}: a view, a state dict or an autograd graph keeps this "
            "offloaded weight on the device. Delete that, and call this again",
            stacklevel=3,
        )
    untrimmed = 0
    new = [group for group in groups if not pool.holds(group.store)]
    for group in with_progress(new, size, "Offloading", show=progress):
        _copy_in(pool, group)
        untrimmed += size(group)
        if untrimmed >= TRIM_INTERVAL:
            untrimmed = 0
            _host.trim_heap()


def _copy_in(pool: Pool, group: Group) -> None:
    first = group.tensors[0]
    if group.store:
        old = group.store.pool.device
        _stream(group, group.store.copy_to(pool, first.dtype))
        return old.trim()
    storage = first.untyped_storage()
    store = pool.store(storage, group.span, first.dtype, group.name)
    _host.unmap_file_pages(storage, group.span)
    _stream(group, store)


def _stream(group: Group, store: Memory) -> None:
    _convert(group, lambda tensor: wrap(store, tensor, group.span.start))
    group.store = store


def settle(pool: Pool, groups: list[Group]) -> None:
    """Makes resident all of the groups, which stream, or else the smallest."""
    groups = sorted(groups, key=size)
    budget = pool.device.stats()["effective_budget"] or sys.maxsize
    if sum(map(size, groups)) <= budget:
        with contextlib.suppress(FullNowError):
            return _make_resident(groups[::-1])
    room = (budget - max(map(size, groups), default=0)) // SMALL_SHARE
    small = [group for group in groups if (room := room - size(group)) >= 0]
    # Loans hold their pages still, so they must lie together. A full host leaves them streaming.
    with contextlib.suppress(FullNowError):
        if small:
            pool.device.sleep()
            _make_resident(small)
    pool.device.wake()


def _make_resident(groups: list[Group]) -> None:
    """Changes none of them unless all fit."""
    loans: list[torch.UntypedStorage] = []
    try:
        loans += (group.store.lend_mut() for group in groups if group.store)
        for group, loan in zip(groups, loans, strict=True):
            _point_at(group, loan)
    finally:
        # Otherwise an exception would keep them.
        loans.clear()


def restore(group: Group, place: torch.device) -> None:
    """Makes the group ordinary, and frees what it took."""
    if group.store:
        device = group.store.pool.device
        _point_at(group, group.store.read(place).untyped_storage())
        group.store = None
        device.trim()


def move(tensor: Any, place: torch.device) -> None:
    """Moves an ordinary tensor. A subclass follows its inner tensors."""
    if tensor.device == place:
        return
    if inner := _model.inner_tensors(tensor):
        for part in inner.values():
            move(part, place)
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        moved = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    else:
        moved = tensor.detach().to(place)
    with _uninterrupted():
        become(tensor, moved)


def _point_at(group: Group, storage: torch.UntypedStorage) -> None:
    _convert(group, lambda tensor: like(tensor, storage))


def _convert(group: Group, make: Callable[[torch.Tensor], torch.Tensor]) -> None:
    # A view that a module keeps of its weight must still pass gradients on to that.
    bases = {id(it): it._base for it in group.tensors if not it.is_leaf}
    with _uninterrupted():
        for tensor in sorted(group.tensors, key=lambda it: id(it) in bases):
            value = make(tensor)
            base = bases.get(id(tensor))
            if any(base is it for it in group.tensors) and base is not None:
                with torch.enable_grad():
                    value = base.as_strided(value.shape, value.stride(), value.storage_offset())
            become(tensor, value)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C, which would leave a tensor half changed."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
