"""Stand-ins for the functions of `safetensors.torch`."""

import itertools
import operator
from typing import TYPE_CHECKING, Any, Self

import torch

from .._native import Checkpoint, Entry, Tensor, save
from ..errors import InvalidInputError, UnsupportedError
from ._convert import (
    DTYPE_NAMES,
    HOST,
    DeviceLike,
    Path,
    as_bytes,
    byte_range,
    exporting,
    resolve,
)
from ._offloaded import Offloaded
from ._reading import distinct, mover, read

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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
        entries, places = distinct(self._file)
        tensors = read(entries, self._place)
        return {name: tensors[index] for name, index in places.items()}

    def get_slice(self, name: str) -> Slice:
        return Slice(self._file[name], self._place)


def load_file(
    filename: Path,
    device: DeviceLike = "cpu",
    *,
    backend: str = "mmap",
    group: "ProcessGroup | None" = None,
) -> dict[str, torch.Tensor]:
    """Loads a file, a sharded set or a model's folder as ordinary tensors, outside any budget.

    With a `group`, such as `torch.distributed.group.WORLD`, all of its ranks call this. Each reads
    only its share of the bytes, and all end with every tensor.
    """
    if group is None:
        return safe_open(filename, device=device, backend=backend).get_tensors()
    # Some builds of PyTorch have no `torch.distributed`.
    from ._ranks import load_together

    return load_together(filename, device, group)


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
        return mover(HOST).zeros(shape, dtype)
    if isinstance(tensor, Offloaded):
        if (flat := tensor.stored_bytes()) is not None:
            return flat.reinterpret(dtype).reshape(shape)
        tensor = tensor.clone()
    if tensor.device.type != "cuda":
        tensor = tensor.cpu()
    with exporting(tensor.device):
        return mover(tensor.device).from_dlpack(as_bytes(tensor)).reinterpret(dtype).reshape(shape)
