"""Stand-ins for the functions of `safetensors.torch`."""

import functools
import itertools
import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch

from .._native import Checkpoint, Device, Entry, Tensor, save
from ..errors import InvalidInputError, UnsupportedError
from ._convert import (
    DTYPE_NAMES,
    HOST,
    DeviceLike,
    Path,
    byte_range,
    exporting,
    resolve,
    torch_layout,
)
from ._offloaded import Offloaded
from ._progress import with_progress

WORD = 4
# How many skipped members a warning names.
SHOWN = 20


@functools.cache
def _open(place: torch.device, process: int) -> Device:
    return Device(str(place))


def _mover(place: torch.device) -> Device:
    """It holds no tensors of its own. A forked child needs another than its parent's."""
    return _open(place, os.getpid())


def read(entries: Sequence[Entry], place: torch.device) -> list[torch.Tensor]:
    """Loads the entries straight into memory of PyTorch's own."""
    if place.type not in ("cpu", "cuda"):
        return [tensor.to(place) for tensor in read(entries, HOST)]
    device = _mover(place)
    layouts = [torch_layout(entry.name, entry.dtype, entry.shape) for entry in entries]
    tensors = []
    uneven = []
    with exporting(place):
        jobs = list(zip(entries, layouts, strict=True))
        for entry, (dtype, shape) in with_progress(jobs, lambda job: job[0].nbytes, "Loading"):
            tensors.append(torch.empty(shape, dtype=dtype, device=place))
            if entry.nbytes % WORD:
                # The library writes whole words.
                padded = torch.empty(entry.nbytes // WORD + 1, dtype=torch.int32, device=place)
                uneven.append((tensors[-1], padded))
                device._load_into(padded, entry)
            elif entry.nbytes:
                device._load_into(_bytes(tensors[-1]), entry)
        device.sync()
        for tensor, padded in uneven:
            _bytes(tensor).copy_(_bytes(padded)[: tensor.nbytes])
    return tensors


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class Slice:
    """A tensor in a file. Indexing it with integers and slices reads only that part."""

    def __init__(self, entry: Entry, place: torch.device) -> None:
        self._entry = entry
        self._place = place

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        entry = self._entry
        parts = list(index) if isinstance(index, tuple) else [index]
        is_basic = all(type(part) in (int, slice) or part is None or part is ... for part in parts)
        if not is_basic or entry.dtype == "F4":
            return read([entry], self._place)[0][index]
        # PyTorch refuses a bad index in its own words.
        shape = torch.empty(entry.shape, device="meta")[index].shape
        parts = [part for part in parts if part is not None]
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (len(entry.shape) - len(parts) + 1)
        for axis, part in enumerate(parts):
            kept = range(entry.shape[axis])[part]
            if isinstance(kept, int):
                kept = range(kept, kept + 1)
            entry = entry.slice(axis, kept.start, max(kept.start, kept.stop), kept.step)
        return read([entry], self._place)[0].resize_(shape)


class safe_open:
    """Opens a file, the index of a sharded set, or a model's folder, to read some of its tensors.

    `backend` is accepted for safetensors' sake. Files are always read, and never mapped.
    """

    def __init__(
        self,
        filename: Path,
        framework: str = "pt",
        device: DeviceLike | None = "cpu",
        *,
        backend: str = "mmap",
    ) -> None:
        if framework not in ("pt", "torch", "pytorch"):
            raise UnsupportedError(f"this gives PyTorch's tensors, and not those of {framework!r}")
        if backend not in ("mmap", "pread"):
            raise InvalidInputError(f"the backend {backend!r} is neither 'mmap' nor 'pread'")
        self._place = resolve("cpu" if device is None else device)
        self._checkpoint: Checkpoint | None = Checkpoint(filename)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._checkpoint = None

    @property
    def _file(self) -> Checkpoint:
        if self._checkpoint is None:
            raise InvalidInputError("the file is closed")
        return self._checkpoint

    def keys(self) -> list[str]:
        return sorted(self._file)

    def offset_keys(self) -> list[str]:
        return self._file.keys()

    def metadata(self) -> dict[str, str] | None:
        return self._file.metadata or None

    def get_tensor(self, name: str) -> torch.Tensor:
        return read([self._file[name]], self._place)[0]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        """Names that PyTorch saved as one tensor are one again."""
        file = self._file
        file.check_complete()
        if skipped := [f"{name!r} is skipped: {why}" for name, why in file.skipped.items()]:
            more = [f"and {len(skipped) - SHOWN} more"] if skipped[SHOWN:] else []
            warnings.warn("\n".join(skipped[:SHOWN] + more), stacklevel=2)
        first_of = {name: name if (tie := file[name].tie) is None else tie for name in file}
        entries = {first: file[name] for name, first in first_of.items()}
        tensors = dict(zip(entries, read(list(entries.values()), self._place), strict=True))
        return {name: tensors[first] for name, first in first_of.items()}

    def get_slice(self, name: str) -> Slice:
        return Slice(self._file[name], self._place)


def load_file(
    filename: Path, device: DeviceLike = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """Loads a file, a sharded set or a model's folder as ordinary tensors, outside any budget."""
    return safe_open(filename, device=device, backend=backend).get_tensors()


def save_file(
    tensors: dict[str, torch.Tensor],
    filename: Path,
    metadata: dict[str, str] | None = None,
    *,
    max_shard_size: int | str | None = None,
) -> None:
    """Writes a safetensors file from any device. After a failure, the old file is as it was.

    With `max_shard_size`, such as "5GB", it writes shards and an index, in place of an earlier set.
    """
    _check(tensors)
    shared = {name: _share(tensors[name]) for name in sorted(tensors)}
    save(shared, filename, metadata, format="safetensors", max_shard_size=max_shard_size)


def _check(tensors: dict[str, torch.Tensor]) -> None:
    """Refuses what safetensors refuses, with the same classes."""
    if not isinstance(tensors, dict):
        raise InvalidInputError(f"expected a dict of tensors, got {type(tensors).__name__}")
    spans = []
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise InvalidInputError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
        if tensor.layout != torch.strided:
            raise InvalidInputError(f"tensor {name!r} is sparse: call to_dense() first")
        if not tensor.is_contiguous():
            raise InvalidInputError(f"tensor {name!r} is not contiguous: call contiguous() first")
        if tensor.is_meta:
            raise InvalidInputError(f"tensor {name!r} is on the meta device, and has no values")
        if tensor.dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"tensor {name!r}: safetensors has no {tensor.dtype}")
        if span := byte_range(tensor):
            spans.append((tensor.untyped_storage()._cdata, span.start, span.stop, name))
    spans.sort(key=operator.itemgetter(0, 1))
    for (storage, _, stop, name), (next_storage, start, _, other) in itertools.pairwise(spans):
        if storage == next_storage and start < stop:
            raise UnsupportedError(
                f"{name!r} and {other!r} share memory, and would be loaded as two tensors: "
                "leave one out, or clone it"
            )


def _share(tensor: torch.Tensor) -> Tensor:
    dtype = DTYPE_NAMES[tensor.dtype]
    shape = list(tensor.shape)
    if dtype == "F4":
        shape = [*shape[:-1], 2 * (shape or [1])[-1]]
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.numel() == 0:
        return _mover(HOST).zeros(shape, dtype)
    if isinstance(tensor, Offloaded):
        if (flat := tensor.stored_bytes()) is not None:
            return flat.reinterpret(dtype).reshape(shape)
        tensor = tensor.clone()
    if tensor.device.type != "cuda":
        tensor = tensor.cpu()
    with exporting(tensor.device):
        return _mover(tensor.device).from_dlpack(_bytes(tensor)).reinterpret(dtype).reshape(shape)
