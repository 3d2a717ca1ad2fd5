"""The memory behind offloaded tensors, which PyTorch sees only while it is lent."""

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable

import numpy
import torch
from torch.utils.dlpack import from_dlpack

from .._native import Device, Tensor
from ._convert import exporting, on_storage, upload

# Blocks start at multiples of this, and some kernels are chosen by a pointer's alignment.
ALIGNMENT = 256
# A view of at most this fraction of an absent tensor, such as one expert of many, moves alone.
SMALL_PART = 4
# The dtypes that packing has a code for. Others are kept as bytes.
PACKED_DTYPES = (torch.bfloat16, torch.float32)


class Pool:
    """A device and its budget, as the tensors that share them see it."""

    def __init__(self, device: Device, place: torch.device) -> None:
        self.device = device
        self.place = place
        # One operation borrows at a time, so that no thread finds the budget lent to another.
        self.lock = threading.RLock()
        # Stores whose memory is outside the budget, although nobody has its address any more.
        self.to_reclaim: deque[weakref.ref[Store]] = deque()

    def stream(self) -> int:
        if self.place.type == "cpu":
            return 0
        return torch._C._cuda_getCurrentRawStream(self.place.index)

    def store(self, storage: torch.UntypedStorage, span: range, dtype: torch.dtype) -> "Store":
        """Copies some bytes of a storage, which are mostly of `dtype`."""
        if dtype not in PACKED_DTYPES or span.start % dtype.itemsize or len(span) % dtype.itemsize:
            dtype = torch.uint8
        width = dtype.itemsize
        flat = on_storage(storage, dtype, span.start // width, [len(span) // width], [1])
        return Store(self, upload(self.device, flat))

    def reclaim(self) -> None:
        while self.to_reclaim:
            if (store := self.to_reclaim[0]()) is not None:
                store.reclaim()
            self.to_reclaim.popleft()


class Placeholder(torch.UntypedStorage):
    """Tells libraries which tensors share memory. It has none, and its address is no real one."""

    _addresses = itertools.count(1 << 62, 1 << 40)

    @functools.cached_property
    def _address(self) -> int:
        return next(self._addresses)

    def data_ptr(self) -> int:
        return self._address


class Store:
    """What a storage is to a plain tensor: flat bytes, which all views of a weight share.

    A loan ends when the last PyTorch tensor over it is gone, so no alias can outlive its memory.
    While there is a loan for writing, every use goes through that one.
    """

    def __init__(self, pool: Pool, tensor: Tensor) -> None:
        self.pool = pool
        self.tensor = tensor
        self.nbytes = tensor.nbytes
        self._width = self.nbytes // tensor.shape[0]
        self._writable: Callable[[], torch.UntypedStorage | None] = lambda: None
        self._is_exposed = False
        # Keeps the loans whose address was handed out.
        self.exposed: set[torch.UntypedStorage] = set()

    @staticmethod
    def behind(tensor: torch.Tensor) -> "Store | None":
        """The store that a plain tensor borrows for writing."""
        return getattr(tensor.untyped_storage(), "_tensorferry_store", None)

    @functools.cached_property
    def placeholder(self) -> Placeholder:
        return Placeholder(self.nbytes, device="meta")  # type: ignore[no-untyped-call]

    def is_lent(self) -> bool:
        return self._writable() is not None

    def lend(self, span: Callable[[], range]) -> tuple[torch.UntypedStorage, int]:
        """Memory that the current stream may read `span` in, and the byte that it starts at."""
        if (storage := self._writable()) is not None:
            return storage, 0
        tensor = self.tensor
        start = 0
        if not tensor.is_on_device() and len(part := span()) * SMALL_PART <= self.nbytes:
            start = part.start - part.start % ALIGNMENT
            tensor = tensor.view_rows(start // self._width, -(-part.stop // self._width)).copy()
        capsule = tensor.__dlpack__(stream=self.pool.stream(), max_version=(1, 0))
        return from_dlpack(capsule).untyped_storage(), start

    def lend_mut(self) -> torch.UntypedStorage:
        if (storage := self._writable()) is None:
            storage = from_dlpack(self.tensor._lend_mut(self.pool.stream())).untyped_storage()
            storage._tensorferry_store = self  # type: ignore[attr-defined]
            self._writable = weakref.ref(storage)
        return storage

    def expose(self) -> torch.UntypedStorage:
        """As `lend_mut`, but outside the budget, since nobody knows how long it will last."""
        if not self.is_lent() and not self._is_exposed:
            dtype = {1: torch.uint8, 2: torch.bfloat16, 4: torch.float32}[self._width]
            with exporting(self.pool.place):
                self.tensor = self.pool.device.from_dlpack(self.read(self.pool.place).view(dtype))
            self._is_exposed = True
        if self.is_lent():
            return self.lend_mut()
        storage = self.lend_mut()
        weakref.finalize(storage, self.pool.to_reclaim.append, weakref.ref(self))
        return storage

    def reclaim(self) -> None:
        if self._is_exposed and not self.is_lent():
            self.tensor = self.tensor.copy()
            self._is_exposed = False

    def read(self, place: torch.device) -> torch.Tensor:
        """A copy of the bytes. It needs no room in the budget."""
        if (storage := self._writable()) is not None:
            return on_storage(storage, torch.uint8, 0, [self.nbytes], [1]).to(place, copy=True)
        copy = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        self.tensor._read_into(numpy.from_dlpack(copy))
        return copy.to(place)

    def snapshot(self) -> "Store":
        """The value of a store that is not lent. Whichever of the two is written is copied then."""
        return Store(self.pool, self.tensor.reshape(self.tensor.shape))


class Computed(Store):
    """A cast of a weight, which is made anew for each use until it is written.

    Autocast keeps its casts while it is on, and autograd until the backward pass. As plain tensors,
    those would add up to the whole model.
    """

    def __init__(self, pool: Pool, nbytes: int, compute: Callable[[], torch.Tensor]) -> None:
        self.pool = pool
        self.nbytes = nbytes
        self.exposed = set()
        self._compute = compute
        self._written: torch.UntypedStorage | None = None

    def is_lent(self) -> bool:
        return True

    def lend(self, span: Callable[[], range]) -> tuple[torch.UntypedStorage, int]:
        return self._value(), 0

    def lend_mut(self) -> torch.UntypedStorage:
        self._written = self._value()
        return self._written

    expose = lend_mut

    def read(self, place: torch.device) -> torch.Tensor:
        return on_storage(self._value(), torch.uint8, 0, [self.nbytes], [1]).to(place, copy=True)

    def _value(self) -> torch.UntypedStorage:
        return self._compute().untyped_storage() if self._written is None else self._written
