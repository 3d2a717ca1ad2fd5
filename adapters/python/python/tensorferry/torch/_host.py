"""Has the system take back the memory of weights that were copied, so that none is held twice."""

import contextlib
import ctypes
import mmap
import sys

import numpy
import torch

# The top bits of a page in /proc/self/pagemap: it is in memory, and it is a file's.
PRESENT, OF_FILE = 4, 1
FLAGS_SHIFT = 61

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def unmap_file_pages(storage: torch.UntypedStorage, span: range) -> None:
    """A mapped checkpoint stays until its last tensor is gone. This leaves it to the page cache."""
    # PyTorch's own allocations are resizable.
    if _libc is None or storage.device.type != "cpu" or storage.resizable():
        return
    first = -(-(storage.data_ptr() + span.start) // mmap.PAGESIZE)
    count = max(0, (storage.data_ptr() + span.stop) // mmap.PAGESIZE - first)
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb") as pages:
        pages.seek(8 * first)
        flags = numpy.frombuffer(pages.read(8 * count), numpy.uint64) >> FLAGS_SHIFT
        # Only a page that is not a file's could lose its bytes.
        if len(flags) == count and numpy.isin(flags, [0, PRESENT | OF_FILE]).all():
            start, length = (ctypes.c_size_t(it * mmap.PAGESIZE) for it in (first, count))
            _libc.madvise(start, length, mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB."""
    if _libc is not None and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
