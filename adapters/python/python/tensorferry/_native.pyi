from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, Self, TypeAlias, final

from numpy.typing import NDArray

VERSION: str

__all__ = [
    "VERSION",
    "Checkpoint",
    "Device",
    "Entry",
    "Tensor",
    "devices",
    "save",
    "stop_releasing",
]

_Path: TypeAlias = str | PathLike[str]

class _Array(Protocol):
    def __dlpack__(self, *args: Any, **options: Any) -> Any: ...

def devices() -> dict[str, str]:
    """The names of this machine's devices, by their ids, such as `cuda:0`."""

def save(
    tensors: dict[str, Tensor],
    path: _Path,
    metadata: dict[str, str] | None = None,
    *,
    format: Literal["safetensors", "npy", "npz", "pb"] | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Writes a file, by default in the format of its extension. A failure leaves the old one.

    With `max_shard_size`, such as "5GB", it writes shards and an index, in place of an earlier set.
    """

def stop_releasing() -> None:
    """The package calls this when the interpreter exits."""

@final
class Device:
    """An open device. It closes when it and its tensors are gone.

    A size is a number of bytes, or text such as `2GiB`. `budget` may also be a share, as `50%`.
    """

    def __new__(
        cls,
        device: str = "auto",
        *,
        budget: int | str | None = None,
        host_budget: int | str | None = None,
        spill_dir: _Path | None = None,
        pack: Literal["auto", "on", "off"] = "auto",
        prefetch: bool = True,
    ) -> Self: ...
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    def upload(self, array: _Array) -> Tensor:
        """Copies an array of the host or of this device, such as NumPy's or PyTorch's."""

    def from_dlpack(self, array: _Array) -> Tensor:
        """Shares the array's memory where that is possible, outside the budget. Do not write it."""

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor: ...
    def stats(self) -> dict[str, int | None]:
        """The fields of the Rust library's `Stats`."""

    def set_budget(self, budget: int | str) -> None: ...
    def set_host_budget(self, size: int | str) -> None: ...
    def sleep(self) -> None:
        """Swaps out all that is not lent, and returns the memory to the driver."""

    def wake(self) -> None: ...
    def trim(self) -> None:
        """Returns the memory that is only cached."""

    def sync(self) -> None:
        """Waits for all queued work, and raises if any has failed."""

    def start_trace(self) -> None: ...
    def finish_trace(self, path: _Path) -> None:
        """Writes what happened since `start_trace` as a Chrome trace."""

    def _load_into(self, target: _Array, entry: Entry) -> None: ...
    def _read_ahead(self, entries: Sequence[Entry]) -> list[Entry]: ...

@final
class Tensor:
    """An immutable value, which leaves its device when the budget is short and returns when used.

    Its dtype is spelt as in safetensors, such as `BF16`.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> Device: ...
    def is_on_device(self) -> bool: ...
    def set_name(self, name: str) -> None:
        """Says what traces and errors call it."""

    def reshape(self, shape: Sequence[int]) -> Tensor: ...
    def reinterpret(self, dtype: str) -> Tensor:
        """A view of the same bytes. If the widths differ, the last dimension changes."""

    def view_rows(self, start: int, stop: int) -> Tensor: ...
    def copy(self, device: Device | None = None) -> Tensor: ...
    def checksum(self) -> int:
        """The CRC-32C of its bytes, computed on the device."""

    def prefetch(self) -> None:
        """Starts to bring it onto the device."""

    def evict(self) -> None: ...
    def tobytes(self) -> bytes: ...
    def numpy(self) -> NDArray[Any]:
        """Downloads it into a new array."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares it, read-only, and holds it on the device. With `copy`, the result is writable."""

    def _lend_mut(self, stream: int) -> Any: ...
    def _read_into(self, target: Any) -> None: ...

@final
class Checkpoint:
    """An open tensor file, the index of a sharded set, or a model's folder, by path or URL.

    Opening a folder warns of the weights in it that are not opened.
    """

    def __new__(cls, path: _Path) -> Self: ...
    @property
    def metadata(self) -> dict[str, str]: ...
    @property
    def typed_metadata(self) -> dict[str, Any]:
        """The keys of a GGUF file, or the numbers and strings beside PyTorch's tensors."""

    @property
    def skipped(self) -> dict[str, str]:
        """What the file holds besides tensors, each with the reason."""

    def check_complete(self) -> None:
        """Raises if the index lists a tensor that its shard lacks, as `load` and `attach` do."""

    @property
    def nbytes(self) -> int: ...
    def keys(self) -> list[str]:
        """The names, in the order of their bytes."""

    def load(self, device: Device) -> dict[str, Tensor]: ...
    def attach(self, device: Device) -> dict[str, Tensor]:
        """Returns at once. Each tensor is read when it is used, and the host only caches it."""

    def _fingerprint(self) -> int: ...
    def __getitem__(self, name: str, /) -> Entry: ...
    def __contains__(self, name: str, /) -> bool: ...
    def __iter__(self) -> Iterator[str]: ...
    def __len__(self) -> int: ...

@final
class Entry:
    """A tensor that is still in its file. Only what its steps select is read."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def encoding(self) -> str | None:
        """The quantisation of a GGUF tensor, such as "Q4_K". Its last dimension counts bytes."""

    @property
    def logical_shape(self) -> tuple[int, ...]:
        """The dimensions in elements."""

    @property
    def tie(self) -> str | None:
        """If PyTorch saved this tensor under several names, the first of them."""

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Entry: ...
    def reshape(self, shape: Sequence[int]) -> Entry: ...
    def permute(self, axes: Sequence[int]) -> Entry: ...
    def cast(self, dtype: str) -> Entry: ...
    def checksum(self) -> int: ...
    def load(self, device: Device) -> Tensor: ...
    def attach(self, device: Device) -> Tensor: ...
