"""From a checkpoint's entries to tensors of PyTorch's own."""

import functools
import os
import warnings
from collections.abc import Sequence

import torch

from .._native import Checkpoint, Device, Entry
from ._convert import HOST, as_bytes, exporting, torch_layout
from ._progress import with_progress

WORD = 4
# How many skipped members a warning names.
SHOWN = 20


@functools.cache
def _open(place: torch.device, process: int) -> Device:
    return Device(str(place))


def mover(place: torch.device) -> Device:
    """It holds no tensors of its own. A forked child needs another than its parent's."""
    return _open(place, os.getpid())


def read(entries: Sequence[Entry], place: torch.device) -> list[torch.Tensor]:
    """Loads the entries straight into memory of PyTorch's own."""
    if place.type not in ("cpu", "cuda"):
        return [tensor.to(place) for tensor in read(entries, HOST)]
    device = mover(place)
    layouts = [torch_layout(entry.name, entry.dtype, entry.shape) for entry in entries]
    tensors = []
    uneven = []
    with exporting(place):
        jobs = list(zip(device._read_ahead(entries), layouts, strict=True))
        for entry, (dtype, shape) in with_progress(jobs, lambda job: job[0].nbytes, "Loading"):
            tensors.append(torch.empty(shape, dtype=dtype, device=place))
            if entry.nbytes % WORD:
                # The library writes whole words.
                padded = torch.empty(entry.nbytes // WORD + 1, dtype=torch.int32, device=place)
                uneven.append((tensors[-1], padded))
                device._load_into(padded, entry)
            elif entry.nbytes:
                device._load_into(as_bytes(tensors[-1]), entry)
        device.sync()
        for tensor, padded in uneven:
            as_bytes(tensor).copy_(as_bytes(padded)[: tensor.nbytes])
    return tensors


def distinct(file: Checkpoint) -> tuple[list[Entry], dict[str, int]]:
    """An entry for each tensor of a whole file, and the place of each name among those.

    Names that PyTorch saved as one tensor are one again.
    """
    file.check_complete()
    if skipped := [f"{name!r} is skipped: {why}" for name, why in file.skipped.items()]:
        more = [f"and {len(skipped) - SHOWN} more"] if skipped[SHOWN:] else []
        warnings.warn("\n".join(skipped[:SHOWN] + more), stacklevel=3)
    first_of = {name: name if (tie := file[name].tie) is None else tie for name in file}
    places = {first: index for index, first in enumerate(dict.fromkeys(first_of.values()))}
    return [file[first] for first in places], {name: places[it] for name, it in first_of.items()}
