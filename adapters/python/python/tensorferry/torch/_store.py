"""The memory behind offloaded tensors, which PyTorch sees only while it is lent."""

import abc
import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import ClassVar, NoReturn

import numpy
import torch
from torch.utils.dlpack import from_dlpack

from .._native import Device, Tensor
from ..errors import FullNowError, UnsupportedError
from ._convert import HOST, exporting, on_storage, upload

# Blocks start at multiples of this, and some kernels are chosen by a pointer's alignment.
ALIGNMENT = 256
# A view of at most this fraction of an absent tensor, such as one expert of many, moves alone.
SMALL_PART = 4
# The dtypes that packing has a code for, by their width. Others are kept as bytes.
STORED_DTYPES = {1: torch.uint8, 2: torch.bfloat16, 4: torch.float32}


class Pool:
    """A device and its budget, as the tensors that share them see it."""

    all: ClassVar[weakref.WeakSet["Pool"]] = weakref.WeakSet()

    def __init__(self, device: Device, place: torch.device) -> None:
        self.device = device
        self.place = place
        # One operation borrows at a time, so that no thread finds the budget lent to another.
        self.lock = threading.RLock()
        # Stores whose memory is outside the budget, although nobody has its address any more.
        self.to_reclaim: deque[weakref.ref[Store]] = deque()
        self.all.add(self)

    def stream(self) -> int:
        if self.place.type == "cpu":
            return 0
        return torch._C._cuda_getCurrentRawStream(self.place.index)

    def holds(self, memory: "Memory | None") -> bool:
        return isinstance(memory, Store) and memory.pool is self

    def store(
        self, storage: torch.UntypedStorage, span: range, dtype: torch.dtype, name: str
    ) -> "Store":
        """Copies some bytes of a storage, which are mostly of `dtype`."""
        is_whole = span.start % dtype.itemsize == 0 == len(span) % dtype.itemsize
        dtype = dtype if is_whole and dtype in STORED_DTYPES.values() else torch.uint8
        width = dtype.itemsize
        flat = on_storage(storage, dtype, span.start // width, [len(span) // width], [1])
        tensor = upload(self.device, flat)
        tensor.set_name(name)
        return Store(self, tensor, name)

    def reclaim(self) -> None:
        while self.to_reclaim:
            if (store := self.to_reclaim.popleft()()) is not None:
                store.reclaim()


def _renew_locks() -> None:
    """A forked child must get as far as the error that the device gives it."""
    for pool in Pool.all:
        pool.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class Placeholder(torch.UntypedStorage):
    """Tells libraries which tensors share memory. Unless that is lent, its address is no real one."""

    addresses = itertools.count(1 << 62, 1 << 40)
    address: Callable[[], int]

    def data_ptr(self) -> int:
        return self.address()

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise UnsupportedError("an offloaded weight's storage has no bytes: use the tensor")

    fill_ = copy_ = resize_ = __setitem__ = __getitem__ = share_memory_ = _refuse


class Memory(abc.ABC):
    """What a storage is to a plain tensor: flat bytes, which all views of a weight share."""

    def __init__(self, pool: Pool, nbytes: int, name: str) -> None:
        self.pool = pool
        self.nbytes = nbytes
        self.name = name
        # Those whose address was handed out.
        self.kept_loans: set[torch.UntypedStorage] = set()

    @functools.cached_property
    def placeholder(self) -> Placeholder:
        made = Placeholder(self.nbytes, device="meta")  # type: ignore[no-untyped-call]
        token = next(Placeholder.addresses)
        memory = weakref.ref(self)

        def address() -> int:
            storage = it.writable() if (it := memory()) else None
            return token if storage is None else storage.data_ptr()

        made.address = address
        return made

    @abc.abstractmethod
    def writable(self) -> torch.UntypedStorage | None:
        """The memory that PyTorch may be writing. While there is any, every use goes there."""

    @abc.abstractmethod
    def lend(self, span: Callable[[], range]) -> tuple[torch.UntypedStorage, int]:
        """Memory that the current stream may read `span` in, and the byte that it starts at."""

    @abc.abstractmethod
    def lend_mut(self) -> torch.UntypedStorage: ...

    def expose(self) -> torch.UntypedStorage:
        """As `lend_mut`, for an unknown time."""
        return self.lend_mut()

    def value(self) -> Tensor | None:
        """The library's tensor, if that has the current bytes."""
        return None

    def read(self, place: torch.device) -> torch.Tensor:
        """A copy of the bytes."""
        storage, _ = self.lend(lambda: range(self.nbytes))
        return on_storage(storage, torch.uint8, 0, [self.nbytes], [1]).to(place, copy=True)

    def snapshot(self) -> "Store | None":
        """Shares the `value`. Whichever of the two is written is copied then."""
        value = self.value()
        return value and Store(self.pool, value.reshape(value.shape), self.name)

    def copy_to(self, pool: Pool, dtype: torch.dtype) -> "Store":
        return pool.store(self.read(HOST).untyped_storage(), range(self.nbytes), dtype, self.name)


class Store(Memory):
    """A tensor of the library's.

    A loan ends when the last PyTorch tensor over it is gone, so no alias can outlive its memory.
    """

    def __init__(self, pool: Pool, tensor: Tensor, name: str) -> None:
        super().__init__(pool, tensor.nbytes, name)
        self._tensor = tensor
        self._width = self.nbytes // tensor.shape[0]
        self._loan: Callable[[], torch.UntypedStorage | None] = lambda: None
        self._loan_address = 0
        # The tensor that an exposed one is a copy of.
        self._original: Tensor | None = None

    @staticmethod
    def behind(tensor: torch.Tensor) -> "Store | None":
        """The store that a plain tensor borrows for writing."""
        storage = tensor.untyped_storage()
        store: Store | None = getattr(storage, "_tensorferry_store", None)
        return store if store and store.writable() is storage else None

    def writable(self) -> torch.UntypedStorage | None:
        storage = self._loan()
        # `share_memory_` moves a storage's bytes elsewhere, and so ends its loan.
        return None if storage is None or storage.data_ptr() != self._loan_address else storage

    def value(self) -> Tensor | None:
        return self._tensor if self.writable() is None else None

    def lend(self, span: Callable[[], range]) -> tuple[torch.UntypedStorage, int]:
        if (storage := self.writable()) is not None:
            return storage, 0
        tensor = self._tensor
        start = 0
        if not tensor.is_on_device() and 0 < len(part := span()) * SMALL_PART <= self.nbytes:
            start = part.start - part.start % ALIGNMENT
            tensor = tensor.view_rows(start // self._width, -(-part.stop // self._width)).copy()
        capsule = tensor.__dlpack__(stream=self.pool.stream(), max_version=(1, 0))
        return from_dlpack(capsule).untyped_storage(), start

    def lend_mut(self) -> torch.UntypedStorage:
        if (storage := self.writable()) is None:
            storage = from_dlpack(self._tensor._lend_mut(self.pool.stream())).untyped_storage()
            storage._tensorferry_store = self  # type: ignore[attr-defined]
            self._loan = weakref.ref(storage)
            self._loan_address = storage.data_ptr()
        return storage

    def expose(self) -> torch.UntypedStorage:
        """The loan is of a copy outside the budget, which could not wait for it."""
        if (storage := self.writable()) is not None:
            return storage
        if self._original is None:
            copy = self.read(self.pool.place).view(STORED_DTYPES[self._width])
            with exporting(self.pool.place):
                self._original, self._tensor = self._tensor, self.pool.device.from_dlpack(copy)
        storage = self.lend_mut()
        weakref.finalize(storage, self.pool.to_reclaim.append, weakref.ref(self))
        return storage

    def reclaim(self) -> None:
        """Ends an exposure. An unchanged weight takes no new room, and keeps its file."""
        if self._original is None or self.value() is None:
            return
        is_unchanged = torch.equal(_download(self._tensor), _download(self._original))
        # Without room it stays where it is, until the handle's next change.
        with contextlib.suppress(FullNowError):
            self._tensor = self._original if is_unchanged else self._tensor.copy()
            self._original = None

    def read(self, place: torch.device) -> torch.Tensor:
        """It needs no room in the budget."""
        value = self.value()
        return _download(value).to(place) if value else super().read(place)


def _download(tensor: Tensor) -> torch.Tensor:
    copy = torch.empty(tensor.nbytes, dtype=torch.uint8, device=HOST)
    tensor._read_into(numpy.from_dlpack(copy))
    return copy


class Cast(Memory):
    """A cast of a weight, which is made anew for each use until it is written.

    Autocast keeps its casts while it is on, and autograd until the backward pass. As plain tensors,
    those would add up to the whole model.
    """

    def __init__(
        self, pool: Pool, nbytes: int, name: str, compute: Callable[[], torch.Tensor]
    ) -> None:
        super().__init__(pool, nbytes, name)
        self._compute = compute
        self._written: torch.UntypedStorage | None = None

    def writable(self) -> torch.UntypedStorage | None:
        return self._written

    def lend(self, span: Callable[[], range]) -> tuple[torch.UntypedStorage, int]:
        return self._compute().untyped_storage() if self._written is None else self._written, 0

    def lend_mut(self) -> torch.UntypedStorage:
        self._written, _ = self.lend(lambda: range(self.nbytes))
        return self._written
