"""A progress bar that appears only once a load has turned out to be long."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 2.0


def with_progress(
    items: Sequence[T], size: Callable[[T], int], label: str, *, show: bool = True
) -> Iterator[T]:
    deadline = time.monotonic() + PATIENCE
    rest = iter(items)
    done = 0
    for item in rest:
        yield item
        done += size(item)
        if show and time.monotonic() >= deadline:
            break
    else:
        return
    # Importing it and making a bar take as long as loading a gigabyte.
    from tqdm.auto import tqdm

    total = sum(map(size, items))
    with tqdm(desc=label, initial=done, total=total, unit="B", unit_scale=True) as bar:
        for item in rest:
            yield item
            bar.update(size(item))
