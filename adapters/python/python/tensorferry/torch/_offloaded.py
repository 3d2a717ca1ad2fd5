"""The tensor that stands in for a weight.

It has the weight's shape, strides and device, and no memory. `_operations` runs what PyTorch
dispatches on it. This file has what PyTorch does not dispatch, such as addresses and pickling.
"""

import copy
import functools
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
from torch._C import DispatchKey
from torch._compile import _disable_dynamo

from .._native import Tensor
from ..errors import UnsupportedError
from ._convert import HOST, byte_range, on_storage
from ._store import Memory

T = TypeVar("T", bound=torch.Tensor)

aten = torch.ops.aten


class Offloaded(torch.Tensor):
    _store: Memory
    # What keeps its memory in place once its address is known. Views share it.
    _kept_loans: set[torch.UntypedStorage]

    # Modules such as `nn.MultiheadAttention` take another path for a tensor that has this hook.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        return cast(torch.Tensor, _DATA.__get__(self))

    @data.setter
    @_disable_dynamo
    def data(self, value: torch.Tensor) -> None:
        pool = self._store.pool
        with pool.lock, torch.inference_mode(False), torch.no_grad():
            value = value.detach()
            if value.device != pool.place or value.numel() == 0:
                return become(self, value)
            if not (isinstance(value, Offloaded) and pool.holds(value._store)):
                value = value.clone()
                span = byte_range(value)
                store = pool.store(value.untyped_storage(), span, value.dtype, self._store.name)
                value = wrap(store, value)
            _DATA.__set__(self, value)
            self._store = value._store
            self._kept_loans = value._kept_loans

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._store.placeholder

    def data_ptr(self) -> int:
        return self._in_place().data_ptr()

    const_data_ptr = data_ptr

    def numpy(self, *, force: bool = False) -> Any:
        if force and self.is_cuda:
            return self.detach().cpu().numpy(force=True)
        return self._in_place().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._in_place().__dlpack__(**options)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Offloaded({self._on_host()!r}, device={str(self.device)!r})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self._on_host()
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        vars(plain).update(self._attributes())
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> torch.Tensor:
        return self._twin(self._store, self._attributes())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        store = self._store
        with store.pool.lock:
            if id(store) not in memo:
                memo[id(store)] = store.snapshot() or store.copy_to(store.pool, self.dtype)
        return self._twin(memo[id(store)], copy.deepcopy(self._attributes(), memo))

    def stored_bytes(self) -> Tensor | None:
        """The bytes of a contiguous tensor, wherever they are, unless PyTorch has them."""
        value = self._store.value()
        span = byte_range(self)
        return value and value.reinterpret("U8").view_rows(span.start, span.stop)

    def _attributes(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self).items() if name not in (*_STATE, "_is_param")}

    def _twin(self, store: Memory, attributes: dict[str, Any]) -> torch.Tensor:
        twin = wrap(store, self)
        twin.__class__ = type(self)
        vars(twin).update(attributes, _is_param=isinstance(self, torch.nn.Parameter))
        return twin.requires_grad_(self.requires_grad)

    def _on_host(self) -> torch.Tensor:
        with self._store.pool.lock:
            if self.nbytes < self._store.nbytes:
                return self.detach().to("cpu", copy=True)
            return like(self, self._store.read(HOST).untyped_storage())

    @_disable_dynamo
    def _in_place(self) -> torch.Tensor:
        """A plain tensor for code that PyTorch's dispatcher does not see."""
        store = self._store
        with store.pool.lock:
            store.pool.reclaim()
            if self._kept_loans is store.kept_loans and store.value():
                warnings.warn(_EXPOSED, stacklevel=5)
            storage = store.expose()
        self._kept_loans.add(storage)
        return like(self, storage).requires_grad_(self.requires_grad)


_DATA: Any = torch._C.TensorBase.data
_STATE = ("_store", "_kept_loans")
_EXPOSED = (
    "This takes the address of an offloaded weight, which therefore stays on the device, outside "
    "the budget, until the next sleep() or set_budget()"
)


def _check_assignment(target: torch.Tensor, source: torch.Tensor) -> Any:
    """`plain.data = offloaded` would leave a tensor with no memory, and asks no subclass first."""
    if isinstance(source, Offloaded) and not isinstance(target, Offloaded):
        return False
    compare = aten._has_compatible_shallow_copy_type.default._op_dk
    with torch._C.DisableTorchFunction():
        return compare(DispatchKey.CompositeImplicitAutograd, target, source)


# Only calls with a subclass among their arguments have this key.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _check_assignment, "PythonTLSSnapshot")


def wrap(store: Memory, layout: torch.Tensor, start: int = 0) -> Offloaded:
    """The same view of a store, which has the bytes from `start` on."""
    return new(store, layout.dtype, layout.shape, layout.stride(), _offset(layout, start))


def _offset(tensor: torch.Tensor, start: int) -> int:
    return int(tensor.storage_offset()) - start // tensor.itemsize


def new(
    store: Memory, dtype: torch.dtype, size: Sequence[int], stride: Sequence[int], offset: int
) -> Offloaded:
    made = torch.Tensor._make_wrapper_subclass(
        Offloaded,
        size,
        stride,
        offset,
        dtype=dtype,
        device=store.pool.place,
        storage_size=store.nbytes,
    )
    # Code that goes round the dispatcher gets an error in place of a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(made)
    made._store = store
    made._kept_loans = store.kept_loans
    return made


def with_flags(made: T, tensor: torch.Tensor) -> T:
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(made, tensor.is_conj())
        torch._C._set_neg(made, tensor.is_neg())
    return made


def like(tensor: torch.Tensor, storage: torch.UntypedStorage, start: int = 0) -> torch.Tensor:
    """The same view of other memory, which has the bytes from `start` on."""
    plain = on_storage(storage, tensor.dtype, _offset(tensor, start), tensor.shape, tensor.stride())
    return with_flags(plain, tensor)


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives `tensor` the memory of `value`, which is used up, so that all who refer to it follow.

    `torch.utils.swap_tensors` would refuse a tensor that has views or weak references.
    """
    plain_kind = getattr(type(tensor), "_plain_kind", type(tensor))
    if plain_kind is Offloaded:
        plain_kind = torch.nn.Parameter if vars(tensor).pop("_is_param", False) else torch.Tensor
    kind = _offloaded_kind(plain_kind) if isinstance(value, Offloaded) else plain_kind
    if plain_kind is torch.nn.Parameter and kind is Offloaded:
        vars(tensor)["_is_param"] = True
    is_trained = tensor.requires_grad and tensor.is_leaf
    grad = tensor.grad if is_trained else None
    if value.is_leaf:
        value.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, value)
    value.__class__ = type(tensor)
    tensor.__class__ = kind
    old = {name: vars(tensor).pop(name) for name in _STATE if name in vars(tensor)}
    vars(tensor).update(vars(value))
    value.__dict__ = old
    if is_trained:
        tensor.grad = grad if grad is None else grad.to(tensor.device)
        # Assigning them registers them with the new tensor.
        for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(tensor, hooks) is not None:
                setattr(tensor, hooks, getattr(tensor, hooks))
        value.register_hook(_refuse_gradient)


def _refuse_gradient(grad: torch.Tensor) -> None:
    raise UnsupportedError(
        "a weight was moved between the forward and the backward pass, so its gradient would be "
        "lost: call offload(), sleep(), wake(), set_budget() and remove() between steps"
    )


@functools.cache
def _offloaded_kind(kind: type) -> type:
    """A library's own kind of parameter keeps its methods."""
    if kind in (torch.Tensor, torch.nn.Parameter):
        return Offloaded
    members = {"_plain_kind": kind, "__torch_function__": vars(Offloaded)["__torch_function__"]}
    for base in reversed(kind.__mro__[: kind.__mro__.index(torch.Tensor)]):
        members.update(
            {name: it for name, it in vars(base).items() if name == "__torch_function__"}
        )
    return type(kind.__name__, (Offloaded, kind), members)
