"""Loads a checkpoint on all ranks of a `torch.distributed` group, each of which reads a share.

The tensors are thought of as lying end to end. Each round gathers the next block of every share in
one collective, and the following block is read meanwhile.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .._native import Checkpoint, Entry
from ..errors import InvalidInputError, IoError
from ._convert import HOST, DeviceLike, Path, as_bytes, exporting, resolve, torch_layout
from ._reading import distinct, mover

# Blocks start at multiples of this, which is whole elements and whole words.
GRAIN = 16
# The most bytes of one round, from all ranks together and from each.
ROUND = 256 << 20
BLOCK = 64 << 20

# PyTorch 2.13 renames it.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def load_together(
    path: Path, where: DeviceLike, group: dist.ProcessGroup
) -> dict[str, torch.Tensor]:
    """If opening or reading fails on one rank, all of them raise."""
    ranks = _Ranks(group)
    with ranks.together() as said:
        place = torch.empty(0, device=resolve(where)).device
        ranks.aim_at(place)
        checkpoint = Checkpoint(path)
        entries, places = distinct(checkpoint)
        layouts = [torch_layout(entry.name, entry.dtype, entry.shape) for entry in entries]
        tensors = [torch.empty(shape, dtype=dtype, device=place) for dtype, shape in layouts]
        device = mover(ranks.wire)
        said.append(
            f"{len(entries)} tensors with the fingerprint {checkpoint._fingerprint():08x}, "
            f"to be sent from {ranks.wire.type}"
        )

    row = _Row(entries)
    share = _whole_grains(-(-row.length // ranks.size))
    block = min(share, BLOCK, _whole_grains(ROUND // ranks.size)) or GRAIN

    def parts(rank: int, offset: int, length: int = block) -> Iterator[tuple[int, range, int]]:
        return row.parts(rank * share + offset, rank * share + min(offset + length, share))

    offsets = range(0, share, block)
    own = [part for offset in offsets for part in parts(ranks.rank, offset)]
    # All of them are known now, so remote ones are fetched ahead.
    reads = iter(device._read_ahead([_cut(entries[index], span) for index, span, _ in own]))

    def read(offset: int) -> torch.Tensor:
        ours = torch.empty(block, dtype=torch.uint8, device=ranks.wire)
        with exporting(ranks.wire):
            for _, span, at in parts(ranks.rank, offset):
                device._load_into(ours[at : at + _whole_grains(len(span))], next(reads))
            device.sync()
        return ours

    with ranks.together():
        ours = read(0)
        everyone = torch.empty(ranks.size * block, dtype=torch.uint8, device=ranks.wire)
    for offset in offsets:
        gathering = _all_gather(everyone, ours, group, async_op=True)
        with ranks.together():
            try:
                ours = read(offset + block)
            finally:
                gathering.wait()
            for rank, theirs in enumerate(everyone.view(ranks.size, block)):
                for index, span, at in parts(rank, offset):
                    target = as_bytes(tensors[index])[span.start : span.stop]
                    target.copy_(theirs[at : at + len(span)])
    return {name: tensors[index] for name, index in places.items()}


def _cut(entry: Entry, span: range) -> Entry:
    count = math.prod(entry.shape)
    start, stop = (byte * count // entry.nbytes for byte in (span.start, span.stop))
    return entry.reshape([count]).slice(0, start, stop)


def _whole_grains(size: int) -> int:
    return -(-size // GRAIN) * GRAIN


class _Row:
    """Where each entry lies."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._sizes = [entry.nbytes for entry in entries]
        self._starts = list(itertools.accumulate(map(_whole_grains, self._sizes), initial=0))
        self.length = self._starts.pop()

    def parts(self, start: int, stop: int) -> Iterator[tuple[int, range, int]]:
        """Each entry's index, the bytes that this range has of it, and where it has them."""
        first = max(bisect.bisect_right(self._starts, start) - 1, 0)
        for index in range(first, bisect.bisect_left(self._starts, stop)):
            own = self._starts[index]
            if span := range(max(start - own, 0), min(stop - own, self._sizes[index])):
                yield index, span, own + span.start - start


class _Ranks:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidInputError("this process is not a member of the group")
        self.aim_at(HOST)

    def aim_at(self, place: torch.device) -> None:
        """Chooses the device nearest to `place` whose tensors the group's backend takes."""
        backends = dict(it.split(":") for it in dist.get_backend_config(self._group).split(","))
        self.wire = HOST
        if backends.get("cuda") == "nccl" and (place.type == "cuda" or "cpu" not in backends):
            self.wire = place if place.type == "cuda" else resolve("cuda")

    @contextmanager
    def together(self) -> Iterator[list[str]]:
        """Raises on every rank if the block raises on one, or if they add different things."""
        said: list[str] = []
        try:
            yield said
        except Exception as error:
            self._exchange((f"{type(error).__name__}: {error}", said))
            raise
        notes = self._exchange((None, said))
        for rank, (failure, _) in enumerate(notes):
            if failure is not None:
                raise IoError(f"rank {rank} failed: {failure}")
        for rank, (_, theirs) in enumerate(notes):
            if theirs != said:
                raise InvalidInputError(
                    f"the ranks disagree: rank {self.rank} has {said[0]}, and rank {rank} "
                    f"{theirs[0]}; all must open one URL, or local copies of the same files"
                )

    def _exchange(self, note: tuple[str | None, list[str]]) -> list[Any]:
        notes = [None] * self.size
        with exporting(self.wire):
            dist.all_gather_object(notes, note, self._group)
        return notes
