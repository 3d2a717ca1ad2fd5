"""`offload`, and the handle that it returns.

The handle keeps no list of tensors, but looks at the models each time, since users add, replace and
delete weights.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import nn

from .._native import Checkpoint, Device
from ..errors import InvalidInputError, UnsupportedError
from . import _hooks, _meta, _model, _placement
from ._convert import HOST, DeviceLike, Path, resolve
from ._model import Group, listing
from ._offloaded import become
from ._reading import read
from ._store import Pool

# Of the card's free memory. The rest is for activations.
DEFAULT_BUDGET = "70%"

_handles: weakref.WeakSet["Handle"] = weakref.WeakSet()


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
        self.home = HOST
        if not (first is None or first.is_meta or any(map(_model.store_of, _model.leaves(first)))):
            self.home = first.device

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


def _all_groups(members: Sequence[_Member]) -> list[Group]:
    named = [pair for member in members for pair in member.tensors()]
    return _model.groups(named, (view for member in members for view in member.views()))


def _split_groups(members: Sequence[_Member]) -> tuple[list[Group], list[Group]]:
    """Those to offload, and those that are excluded."""
    excluded = {id(tensor) for member in members for tensor in member.excluded()}
    offloaded: list[Group] = []
    left: list[Group] = []
    for group in _all_groups(members):
        (offloaded if excluded.isdisjoint(map(id, group.tensors)) else left).append(group)
    return offloaded, left


def _groups(members: Sequence[_Member]) -> list[Group]:
    return _split_groups(members)[0]


class Handle:
    """Controls the models that share a budget. They stay offloaded if it is dropped.

    `offload` makes it. Call its methods between steps, while no other thread runs the models.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._members: list[_Member] = []
        self._is_asleep = False
        _handles.add(self)

    def stats(self) -> dict[str, int | None]:
        """Memory and traffic, under the names of the Rust library's `Stats`."""
        return self._pool.device.stats()

    @contextlib.contextmanager
    def trace(self, path: Path) -> Iterator[None]:
        """Writes the transfers and evictions within a `with` block as a Chrome trace."""
        self._pool.device.start_trace()
        try:
            yield
        finally:
            self._pool.device.finish_trace(path)

    def add(
        self,
        model: object,
        *,
        exclude: str | Sequence[str] = (),
        checkpoint: Path | None = None,
        progress: bool = True,
    ) -> None:
        """Offloads another model under the same budget, also one that another handle has."""
        models = _model.models_of(model)
        if not models:
            raise InvalidInputError(
                f"a {type(model).__name__} is no module, diffusers pipeline, or list or dict of those"
            )
        if checkpoint is not None and len(models) > 1:
            raise InvalidInputError("with a checkpoint, add one module at a time")
        modules = {module for model in models.values() for module in model.modules()}
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            raise UnsupportedError(
                "TorchScript keeps its weights out of reach: offload the original"
            )
        patterns = [exclude] if isinstance(exclude, str) else list(exclude or ())
        members = [_Member(prefix, model, patterns) for prefix, model in models.items()]
        with self._changing():
            self._check(members, modules, patterns, has_checkpoint=checkpoint is not None)
            if checkpoint is not None:
                [module] = models.values()
                self._attach(members[0], module, Checkpoint(checkpoint))
            for handle in _handles:
                handle._members = [it for it in handle._members if it.model() not in modules]
            earlier = self._members
            try:
                self._members = earlier + members
                self._stream(progress=progress)
                self._settle()
                for module in models.values():
                    _hooks.install(module)
            except BaseException:
                self._members = earlier
                # A model that came from a checkpoint may not fit anywhere else.
                if checkpoint is None:
                    _restore(members, None)
                self._settle()
                raise

    def set_budget(self, budget: int | str) -> None:
        """Changes the budget. If that is refused, the old one stays."""
        device = self._pool.device
        with self._changing():
            old = self.stats()["budget"]
            try:
                self._stream()
                device.set_budget(budget)
                _placement.check_fit(self._pool, _groups(self._members))
            except BaseException:
                if old is not None:
                    device.set_budget(old)
                raise
            finally:
                self._settle()

    def sleep(self) -> None:
        """Gives the device's memory back. The models still run, and then take it again."""
        with self._changing():
            self._is_asleep = True
            self._stream()
            self._pool.device.sleep()

    def wake(self) -> None:
        """Brings back what `sleep` sent away."""
        with self._changing():
            if self._is_asleep:
                self._stream()
                _placement.settle(self._pool, _groups(self._members))
                self._is_asleep = False

    def remove(self, device: DeviceLike | None = None) -> None:
        """Makes the models plain again, where they were or on `device`. Meta ones go to the CPU."""
        with self._changing():
            _restore(self._members, None if device is None else resolve(device))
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

    def _check(
        self,
        members: list[_Member],
        modules: set[nn.Module],
        patterns: list[str],
        *,
        has_checkpoint: bool,
    ) -> None:
        named = [pair for member in members for pair in member.tensors()]
        for pattern in patterns:
            if not (
                isinstance(pattern, str) and any(_model.matches(it, pattern) for it, _ in named)
            ):
                raise InvalidInputError(f"exclude: no parameter or buffer has the name {pattern!r}")
        if lazy := [name for name, tensor in named if nn.parameter.is_lazy(tensor)]:
            raise InvalidInputError(f"{listing(lazy)}: run a lazy module once to shape it")
        if not has_checkpoint and (empty := [name for name, it in named if it.is_meta]):
            raise InvalidInputError(
                f"{listing(empty)}: the meta device holds no values, so give a checkpoint="
            )
        others = [it for handle in _handles if handle is not self for it in handle._members]
        theirs = {
            id(it) for other in others if other.model() not in modules for _, it in other.tensors()
        }
        if shared := [name for name, tensor in named if id(tensor) in theirs]:
            raise InvalidInputError(
                f"{listing(shared)}: another handle's model has this too, so add() to that handle"
            )
        _placement.check_fit(self._pool, _groups(members))

    def _attach(self, member: _Member, model: nn.Module, checkpoint: Checkpoint) -> None:
        matched = _meta.match(model, checkpoint)
        excluded = set(map(id, member.excluded()))
        for tensor, entry in matched:
            if id(tensor) in excluded or not entry.nbytes:
                [value] = read([entry], self._pool.place)
                become(tensor, value.as_strided(tensor.shape, tensor.stride()).detach())
            else:
                _meta.attach(self._pool, tensor, entry)

    def _stream(self, *, progress: bool = False) -> None:
        offloaded, excluded = _split_groups(self._members)
        _placement.stream(self._pool, offloaded, progress=progress)
        for group in excluded:
            _placement.restore(group, self._pool.place)
        for member in self._members:
            for _, tensor in member.tensors():
                _placement.move(tensor, self._pool.place)

    def _settle(self) -> None:
        if self._is_asleep:
            return self._pool.device.sleep()
        groups = [group for group in _groups(self._members) if self._pool.holds(group.store)]
        _placement.settle(self._pool, groups)


def _restore(members: Sequence[_Member], place: torch.device | None) -> None:
    tensors = [(it, place or member.home) for member in members for _, it in member.tensors()]
    homes = {id(leaf): home for tensor, home in tensors for leaf in _model.leaves(tensor)}
    for group in _all_groups(members):
        _placement.restore(group, homes[id(group.tensors[0])])
    for tensor, home in tensors:
        _placement.move(tensor, home)
    for member in members:
        if (model := member.model()) is not None:
            _hooks.remove(model)
