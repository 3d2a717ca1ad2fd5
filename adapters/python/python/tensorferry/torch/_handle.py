"""`offload`, and the handle that it returns.

A tensor of an offloaded model is in one of two forms. It *streams* as an `Offloaded`. Or it is
*resident*: a plain tensor over a loan that lasts, which costs nothing to use. All are resident if
they fit the budget, and otherwise only the smallest. The handle keeps no list of them, but looks at
the models each time, since users add, replace and delete weights.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from .._native import Checkpoint, Device
from ..errors import FullNowError, InvalidInputError, NeverFitsError, UnsupportedError
from . import _host, _meta, _model
from ._convert import DeviceLike, resolve
from ._files import read
from ._model import Group
from ._offloaded import Offloaded, become, like, wrap
from ._operations import advise
from ._progress import with_progress
from ._store import ALIGNMENT, Pool, Store

Path: TypeAlias = str | os.PathLike[str]

# Of the card's free memory. The rest is for activations.
DEFAULT_BUDGET = "70%"
# Small tensors stay resident up to this fraction of the room that the largest one leaves.
SMALL_SHARE = 64
# How many bytes are copied between two trims of the heap.
TRIM_INTERVAL = 64 << 20

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def offload(
    model: object,
    budget: int | str | None = None,
    device: DeviceLike | None = None,
    *,
    host_budget: int | str | None = None,
    spill_dir: Path | None = None,
    pack: Literal["auto", "on", "off"] = "auto",
    exclude: str | Sequence[str] = (),
    checkpoint: Path | None = None,
    progress: bool = True,
) -> "Handle":
    """Puts a model on a device, in place, with at most `budget` of its weights there at a time.

    Args:
        model: A module, a diffusers pipeline, or a list or dict of those, which share the budget.
        budget: Bytes, a size such as `2GiB`, or a share of the free memory. The default is 70% on
            a GPU, and 50% on the CPU.
        device: `cuda`, `cuda:1` or `cpu`. The default is CUDA if PyTorch has it.
        host_budget: Caps the host's memory for the weights. The default is 80% of what is available.
        spill_dir: A folder for the weights that exceed both budgets.
        pack: Whether weights cross the link, and lie on the host, losslessly compressed.
        exclude: Names of modules and tensors, with `*` as a wildcard, that become ordinary tensors
            on the device, outside the budget.
        checkpoint: The file, index or folder that has the values of a model on the meta device.
            Each is read when it is used, so the model may exceed the host's memory.
        progress: Whether a long load shows a progress bar.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    place = resolve(device)
    if place.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"a model can be offloaded on cuda or the cpu, and not on {place}")
    if budget is None and place.type == "cuda":
        torch.cuda.empty_cache()
        budget = DEFAULT_BUDGET
    opened = Device(
        str(place), budget=budget, host_budget=host_budget, spill_dir=spill_dir, pack=pack
    )
    handle = Handle(Pool(opened, place))
    handle.add(model, exclude=exclude, checkpoint=checkpoint, progress=progress)
    return handle


class _Member:
    """A model that was added."""

    def __init__(self, prefix: str, model: nn.Module, exclude: Sequence[str]) -> None:
        self.prefix = prefix
        self.model = weakref.ref(model)
        self.exclude = exclude
        first = next((tensor for _, tensor in _model.registered(model)), None)
        self.home = torch.device("cpu") if first is None or first.is_meta else first.device
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []

    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        model = self.model()
        named = () if model is None else _model.registered(model)
        return [(self.prefix + name, tensor) for name, tensor in named]

    def views(self) -> list[torch.Tensor]:
        model = self.model()
        return [] if model is None else list(_model.attributes(model))

    def excluded(self) -> Iterator[torch.Tensor]:
        for name, tensor in self.tensors():
            if any(_model.matches(name, pattern) for pattern in self.exclude):
                yield from _model.leaves(tensor)

    def hook(self, model: nn.Module) -> None:
        self.hooks.append(model.register_state_dict_post_hook(_expose_briefly))
        # This layer gives up its fused path, and rounds otherwise, if it or a child has a hook.
        if not isinstance(model, nn.TransformerEncoderLayer):
            for module in (model, *model.children()):
                if not isinstance(module, nn.TransformerEncoderLayer):
                    self.hooks.append(module.register_forward_hook(_advise, always_call=True))


def _advise(module: nn.Module, args: object, output: object) -> None:
    if output is None:
        advise(sys.exception(), list(_pools))


def _expose_briefly(module: nn.Module, state: dict[str, Any], *rest: object) -> None:
    """Writers take the address of each tensor. Such a one is valid while its tensor lives."""
    for tensor in state.values():
        if isinstance(tensor, Offloaded) and not isinstance(tensor, nn.Parameter):
            tensor._exposed = set()


class Handle:
    """Controls the models that share a budget. They stay offloaded if it is dropped.

    Call its methods between passes, and not while another thread runs one of the models.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._members: list[_Member] = []
        self._is_asleep = False
        _pools.add(pool)

    @property
    def device(self) -> Device:
        """The device that holds the weights, for traces and the host's budget."""
        return self._pool.device

    def stats(self) -> dict[str, int | None]:
        """Memory and traffic, under the names of the Rust library's `Stats`."""
        return self.device.stats()

    def add(
        self,
        model: object,
        *,
        exclude: str | Sequence[str] = (),
        checkpoint: Path | None = None,
        progress: bool = True,
    ) -> None:
        """Offloads another model under the same budget. If that fails, it stays a plain one."""
        models = _model.models_of(model)
        if not models or checkpoint is not None and len(models) > 1:
            raise InvalidInputError(
                "with a checkpoint, add one module at a time"
                if models
                else f"a {type(model).__name__} is no module or pipeline, and holds none"
            )
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        members = [_Member(prefix, model, patterns) for prefix, model in models.items()]
        with self._changing():
            self._check(members, patterns, has_checkpoint=checkpoint is not None)
            if checkpoint is not None:
                [module] = models.values()
                self._attach(members[0], module, Checkpoint(checkpoint))
            self._stream_all()
            try:
                self._adopt(members, progress=progress)
            except BaseException:
                if checkpoint is None:
                    self._restore(members, None)
                self._settle()
                raise
            for member, module in zip(members, models.values(), strict=True):
                member.hook(module)
            self._members += members
            self._settle()

    def set_budget(self, budget: int | str) -> None:
        """Changes the budget. If that is refused, the old one stays."""
        with self._changing():
            old = self.stats()["budget"]
            self._stream_all()
            try:
                self.device.set_budget(budget)
                self._check_fit(self._groups(self._members))
            except NeverFitsError:
                self.device.set_budget(old or budget)
                raise
            finally:
                self._settle()

    def sleep(self) -> None:
        """Gives the device's memory back. The models still run, and then take it again."""
        with self._changing():
            self._stream_all()
            self.device.sleep()
            self._is_asleep = True

    def wake(self) -> None:
        """Brings back what `sleep` sent away."""
        with self._changing():
            if self._is_asleep:
                self._is_asleep = False
                self._settle()

    def remove(self, device: DeviceLike | None = None) -> None:
        """Makes the models plain again, where they were or on `device`. Meta ones go to the CPU."""
        with self._changing():
            self._restore(self._members, None if device is None else resolve(device))
            self._members = []

    def __repr__(self) -> str:
        return f"Handle({len(self._members)} models on {self._pool.place})"

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._pool.lock, torch.inference_mode(False), torch.no_grad():
            # Its weak references would keep tensors from changing their form.
            torch.clear_autocast_cache()
            self._synchronize()
            try:
                yield
            finally:
                self._synchronize()
                if self._pool.place.type == "cuda":
                    torch.cuda.empty_cache()

    def _synchronize(self) -> None:
        """Resident tensors are used on any stream, which their loans do not know of."""
        if self._pool.place.type == "cuda":
            torch.cuda.synchronize(self._pool.place)

    def _groups(self, members: Sequence[_Member], *, with_excluded: bool = False) -> list[Group]:
        named = [pair for member in members for pair in member.tensors()]
        found = _model.groups(named, (view for member in members for view in member.views()))
        excluded = {id(it) for member in members if not with_excluded for it in member.excluded()}
        return [group for group in found if excluded.isdisjoint(map(id, group.tensors))]

    def _check(self, members: list[_Member], patterns: list[str], *, has_checkpoint: bool) -> None:
        named = [pair for member in members for pair in member.tensors()]
        for pattern in patterns:
            if not any(_model.matches(name, pattern) for name, _ in named):
                raise InvalidInputError(f"exclude: no parameter or buffer matches {pattern!r}")
        if lazy := [name for name, tensor in named if nn.parameter.is_lazy(tensor)]:
            raise InvalidInputError(f"{_meta.listing(lazy)}: run a lazy module once to shape it")
        if not has_checkpoint and (empty := [name for name, it in named if it.is_meta]):
            raise InvalidInputError(
                f"{_meta.listing(empty)}: the meta device holds no values, so give a checkpoint="
            )
        known = [member.model() for member in self._members]
        for group in self._groups(members, with_excluded=True):
            is_again = any(member.model() in known for member in members)
            if group.store and (is_again or group.store.pool is not self._pool):
                raise InvalidInputError(
                    f"{group.name} is offloaded already: use that handle, or remove() it first"
                )
        self._check_fit(self._groups(members))

    def _check_fit(self, groups: list[Group]) -> None:
        budget = self.stats()["effective_budget"]
        largest = max(groups, key=_size, default=None)
        if largest and budget is not None and _size(largest) > budget:
            raise NeverFitsError(
                f"{largest.name} takes {_size(largest):,} bytes, and the budget is {budget:,}: "
                "raise the budget, or exclude= that weight"
            )

    def _attach(self, member: _Member, model: nn.Module, checkpoint: Checkpoint) -> None:
        matched = _meta.match(model, checkpoint)
        excluded = set(map(id, member.excluded()))
        for tensor, entry in matched:
            if id(tensor) in excluded or not entry.nbytes:
                [value] = read([entry], self._pool.place)
                become(tensor, value.as_strided(tensor.shape, tensor.stride()).detach())
            else:
                _meta.attach(self._pool, tensor, entry)

    def _adopt(self, members: Sequence[_Member], *, progress: bool = False) -> None:
        """Makes the plain tensors stream, one group at a time, and moves the rest to the device."""
        plain = [group for group in self._groups(members) if group.store is None]
        untrimmed = 0
        for group in with_progress(plain, _size, "Offloading", show=progress):
            self._copy_in(group)
            untrimmed += _size(group)
            if untrimmed >= TRIM_INTERVAL:
                untrimmed = 0
                _host.trim_heap()
        _move_rest(members, lambda member: self._pool.place)

    def _copy_in(self, group: Group) -> None:
        first = group.tensors[0]
        storage = first.untyped_storage()
        store = self._pool.store(storage, group.span, first.dtype)
        store.tensor.set_name(group.name)
        _host.unmap_file_pages(storage, group.span)
        _stream(group.tensors, store, group.span.start)

    def _stream_all(self) -> None:
        """Ends the loans that the models hold, and takes in the tensors that they have gained."""
        for group in self._groups(self._members):
            if group.store:
                _stream(group.tensors, group.store, 0)
                group.store.exposed.clear()
        self._pool.reclaim()
        self._adopt(self._members)

    def _settle(self) -> None:
        """Makes resident all tensors, or else the smallest."""
        if self._is_asleep:
            return self.device.sleep()
        groups = sorted(self._groups(self._members), key=_size)
        budget = self.stats()["effective_budget"] or sys.maxsize
        if sum(map(_size, groups)) <= budget:
            with contextlib.suppress(FullNowError):
                return _make_resident(groups[::-1])
        # Loans hold their pages still, so the small tensors must lie together.
        self.device.sleep()
        room = (budget - max(map(_size, groups), default=0)) // SMALL_SHARE
        with contextlib.suppress(FullNowError):
            _make_resident([group for group in groups if (room := room - _size(group)) >= 0])
        self.device.wake()

    def _restore(self, members: Sequence[_Member], place: torch.device | None) -> None:
        for member in members:
            groups = self._groups([member], with_excluded=True)
            while groups:
                group = groups.pop()
                if group.store:
                    storage = group.store.read(place or member.home).untyped_storage()
                    for tensor in group.tensors:
                        become(tensor, like(tensor, storage))
                    del group
                    self.device.trim()
            for hook in member.hooks:
                hook.remove()
        _move_rest(members, lambda member: place or member.home)


def _size(group: Group) -> int:
    return -(-len(group.span) // ALIGNMENT) * ALIGNMENT


def _stream(tensors: list[torch.Tensor], store: Store, start: int) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Offloaded):
            first_byte = int(tensor.storage_offset()) * tensor.itemsize - start
            become(tensor, wrap(store, tensor, first_byte))


def _make_resident(groups: list[Group]) -> None:
    """Changes none of them unless all fit."""
    loans: list[tuple[Group, torch.UntypedStorage]] = []
    try:
        loans += ((group, group.store.lend_mut()) for group in groups if group.store)
        for group, storage in loans:
            for tensor in group.tensors:
                become(tensor, like(tensor, storage))
    finally:
        loans.clear()


def _move_rest(members: Sequence[_Member], place: Callable[[_Member], torch.device]) -> None:
    for member in members:
        for _, tensor in member.tensors():
            _move(tensor, place(member))


def _move(tensor: Any, place: torch.device) -> None:
    """Moves a tensor that is not offloaded. A subclass follows its inner tensors."""
    if tensor.device == place:
        return
    inner = _model.inner_tensors(tensor)
    if not inner:
        return become(tensor, tensor.detach().to(place))
    for part in inner.values():
        _move(part, place)
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    become(tensor, type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride()))
