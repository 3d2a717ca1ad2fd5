"""Finds a model's tensors, and those among them that share memory."""

import dataclasses
import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ._convert import byte_range
from ._offloaded import Offloaded
from ._store import Memory, Store


def models_of(target: object) -> dict[str, nn.Module]:
    """The modules of a model, a pipeline or a collection of those, by the prefix of their names."""
    if isinstance(target, nn.Module):
        return {"": target}
    parts = getattr(target, "components", target)
    if isinstance(parts, list | tuple):
        parts = dict(enumerate(parts))
    return {
        f"{name}.{inner}": model
        for name, part in (parts.items() if isinstance(parts, dict) else ())
        for inner, model in models_of(part).items()
    }


def listing(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def matches(name: str, pattern: str) -> bool:
    """A pattern also stands for all that is below the module that it names."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def registered(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its parameters and buffers, under each of their names."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                yield f"{path}.{name}".lstrip("."), tensor


def attributes(model: nn.Module) -> Iterator[torch.Tensor]:
    """The tensors that its modules keep unregistered, which may be views of the others."""
    for module in model.modules():
        for value in vars(module).values():
            items = list(value.values()) if type(value) is dict else value
            for item in items if type(items) in (list, tuple) else [items]:
                if isinstance(item, torch.Tensor):
                    yield item


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """What a subclass such as a quantised weight is made of."""
    names = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else []
    return {name: it for name in names if isinstance(it := getattr(tensor, name), torch.Tensor)}


def leaves(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if not is_traceable_wrapper_subclass(tensor):
        yield tensor
    for inner in inner_tensors(tensor).values():
        yield from leaves(inner)


def has_bytes(tensor: torch.Tensor) -> bool:
    """Whether it is nothing but a view of a storage."""
    if isinstance(tensor, Offloaded):
        return True
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return is_plain and tensor.layout == torch.strided and not is_special and tensor.numel() > 0


def store_of(tensor: torch.Tensor) -> Memory | None:
    if isinstance(tensor, Offloaded):
        return tensor._store
    return Store.behind(tensor) if has_bytes(tensor) else None


@dataclasses.dataclass
class Group:
    """Tensors whose bytes overlap, and which therefore move as one."""

    name: str
    tensors: list[torch.Tensor]
    span: range
    store: Memory | None


def groups(named: Iterable[tuple[str, torch.Tensor]], views: Iterable[torch.Tensor]) -> list[Group]:
    """Groups the named tensors, in their order. `views` only join a group that they overlap."""
    members: dict[int, tuple[str | None, torch.Tensor]] = {}
    for name, tensor in [*named, *((None, view) for view in views)]:
        for leaf in filter(has_bytes, leaves(tensor)):
            members.setdefault(id(leaf), (name, leaf))
    by_memory = defaultdict(list)
    for position, (name, leaf) in enumerate(members.values()):
        store = store_of(leaf)
        span = range(store.nbytes) if store else byte_range(leaf)
        by_memory[store or leaf.untyped_storage()._cdata].append((span, position, name, leaf))
    found = []
    for sharers in by_memory.values():
        for run in _overlapping(sharers, lambda sharer: sharer[0]):
            _, position, name, first = min(run, key=lambda sharer: sharer[1])
            start = run[0][0].start
            start -= start % max(sharer[3].itemsize for sharer in run)
            span = range(start, max(sharer[0].stop for sharer in run))
            tensors = [first, *(sharer[3] for sharer in run if sharer[3] is not first)]
            if name is not None:
                found.append((position, Group(name, tensors, span, store_of(first))))
    return [group for _, group in sorted(found, key=lambda pair: pair[0])]


def _overlapping(items: list[Any], span: Callable[[Any], range]) -> Iterator[list[Any]]:
    run: list[Any] = []
    stop = 0
    for item in sorted(items, key=lambda item: span(item).start):
        if run and span(item).start >= stop:
            yield run
            run = []
        run.append(item)
        stop = max(stop, span(item).stop)
    yield run
