"""Finds a model's tensors, and those among them that share memory."""

import dataclasses
import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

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
        by_memory[store or leaf.untyped_storage()._cdata].append(
            _Sharer(position, name, leaf, span)
        )
    found = {}
    for sharers in by_memory.values():
        for run in _overlapping(sharers):
            first = min(run, key=lambda it: it.position)
            start = run[0].span.start
            start -= start % max(it.tensor.itemsize for it in run)
            span = range(start, max(it.span.stop for it in run))
            tensors = [first.tensor, *(it.tensor for it in run if it is not first)]
            if first.name is not None:
                found[first.position] = Group(first.name, tensors, span, store_of(first.tensor))
    return [found[position] for position in sorted(found)]


class _Sharer(NamedTuple):
    position: int
    name: str | None
    tensor: torch.Tensor
    span: range


def _overlapping(sharers: list[_Sharer]) -> Iterator[list[_Sharer]]:
    run: list[_Sharer] = []
    stop = 0
    for sharer in sorted(sharers, key=lambda it: it.span.start):
        if run and sharer.span.start >= stop:
            yield run
            run = []
        run.append(sharer)
        stop = max(stop, sharer.span.stop)
    yield run
