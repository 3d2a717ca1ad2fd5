"""PyTorch's dtypes, devices and memory in the library's terms."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TypeAlias

import torch

from .._native import Device, Tensor
from ..errors import UnavailableError, UnsupportedError

Path: TypeAlias = str | os.PathLike[str]
DeviceLike: TypeAlias = str | int | torch.device

HOST = torch.device("cpu")

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "C128": torch.complex128,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def resolve(device: DeviceLike) -> torch.device:
    """The device as a tensor on it reports it, such as `cuda:0` for `cuda`."""
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type == "cuda":
        if not torch.cuda.is_available():
            raise UnavailableError("PyTorch finds no CUDA device, or was built without CUDA")
        current = torch.cuda.current_device()
        return torch.device("cuda", current if place.index is None else place.index)
    return HOST if place.type == "cpu" else place


def torch_layout(name: str, dtype: str, shape: Sequence[int]) -> tuple[torch.dtype, list[int]]:
    """PyTorch counts 4-bit floats in pairs."""
    dims = list(shape)
    if dtype not in DTYPES or dtype == "F4" and (not dims or dims[-1] % 2):
        raise UnsupportedError(f"tensor {name!r}: PyTorch cannot hold {dtype}{dims}")
    if dtype == "F4":
        dims[-1] //= 2
    return DTYPES[dtype], dims


def on_storage(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int],
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def byte_range(tensor: torch.Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    start = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps)
    return range(start * tensor.itemsize, (start + count) * tensor.itemsize)


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """Its dimensions, outermost in memory first, unless it has gaps or overlaps."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    expected = 1
    for axis in reversed(order):
        if tensor.shape[axis] != 1 and tensor.stride(axis) != expected:
            return None
        expected *= tensor.shape[axis]
    return order


def exporting(place: torch.device) -> torch.cuda.device | nullcontext[None]:
    """PyTorch exports a tensor only while its card is the current one."""
    return torch.cuda.device(place) if place.type == "cuda" else nullcontext()


def upload(device: Device, tensor: torch.Tensor) -> Tensor:
    """Copies a tensor from anywhere."""
    if tensor.device.type != "cpu" and str(tensor.device) != device.id:
        tensor = tensor.cpu()
    with exporting(tensor.device):
        return device.upload(tensor)
