"""The tensor that stands in for a weight.

It has the weight's shape, strides and device, and no memory. PyTorch hands it every operation that
uses it, wherever the caller is, and it borrows its store for the length of that operation. Views are
such tensors too, so whatever a module or autograd keeps of a weight holds no memory either.
"""

import copy
import functools
import operator
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from .._native import Tensor
from ..errors import FullNowError, NeverFitsError, UnsupportedError
from ._convert import byte_range, dense_order, on_storage
from ._store import Computed, Pool, Store

T = TypeVar("T", bound=torch.Tensor)

aten = torch.ops.aten


class Offloaded(torch.Tensor):
    _store: Store
    # What keeps its memory in place once its address is known. Views share it.
    _exposed: set[torch.UntypedStorage]

    # Modules such as `nn.MultiheadAttention` take another path for a tensor that has this hook.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not all(issubclass(kind, Offloaded) for kind in types):
            # The other subclass may take its tensors apart, and come back with plain ones.
            return NotImplemented
        return _handler(func)(*args, **kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return cast(torch.Tensor, _DATA.__get__(self))

    @data.setter
    @torch._disable_dynamo
    def data(self, value: torch.Tensor) -> None:
        pool = self._store.pool
        with pool.lock, torch.inference_mode(False), torch.no_grad():
            value = value.detach()
            if value.device != pool.place or value.numel() == 0:
                return become(self, value)
            if not isinstance(value, Offloaded) or isinstance(value._store, Computed):
                value = value.clone()
                store = pool.store(value.untyped_storage(), byte_range(value), value.dtype)
                value = wrap(store, value, 0)
            _DATA.__set__(self, value)
            self._store = value._store
            self._exposed = value._exposed

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._store.placeholder

    def data_ptr(self) -> int:
        return self._in_place().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        if force and self.is_cuda:
            return self.detach().cpu().numpy(force=True)
        return self._in_place().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._in_place().__dlpack__(**options)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Offloaded({self._on_host()!r}, device={str(self.device)!r})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self._on_host()
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        store = self._store
        with store.pool.lock:
            if id(store) not in memo:
                memo[id(store)] = _copy_of(store)
        twin = wrap(memo[id(store)], self, int(self.storage_offset()) * self.itemsize)
        twin.__class__ = type(self)
        own = {name: value for name, value in vars(self).items() if name not in _STATE}
        vars(twin).update(copy.deepcopy(own, memo))
        return twin.requires_grad_(self.requires_grad)

    def stored_bytes(self) -> Tensor | None:
        """The bytes of a contiguous tensor, wherever they are, unless PyTorch has them."""
        if self._store.is_lent():
            return None
        span = byte_range(self)
        return self._store.tensor.reinterpret("U8").view_rows(span.start, span.stop)

    def _on_host(self) -> torch.Tensor:
        with self._store.pool.lock:
            if self.nbytes < self._store.nbytes:
                return self.detach().to("cpu", copy=True)
            return like(self, self._store.read(torch.device("cpu")).untyped_storage())

    @torch._disable_dynamo
    def _in_place(self) -> torch.Tensor:
        """A plain tensor for code that PyTorch's dispatcher does not see."""
        store = self._store
        with store.pool.lock:
            store.pool.reclaim()
            if self._exposed is store.exposed and not store.is_lent():
                warnings.warn(_EXPOSED, stacklevel=5)
            storage = store.expose()
        self._exposed.add(storage)
        return like(self, storage).requires_grad_(self.requires_grad)


_AUTOCAST = (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)
_DATA: Any = torch._C.TensorBase.data
_STATE = ("_store", "_exposed")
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
_library.impl(
    "_has_compatible_shallow_copy_type", _check_assignment, "PythonTLSSnapshot"
)


def wrap(store: Store, layout: torch.Tensor, first_byte: int) -> Offloaded:
    """A tensor with the dtype, shape and strides of `layout`."""
    return _new(store, layout.dtype, layout.shape, layout.stride(), first_byte // layout.itemsize)


def _new(
    store: Store, dtype: torch.dtype, size: Sequence[int], stride: Sequence[int], offset: int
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
    made._exposed = store.exposed
    return made


def _with_flags(made: T, tensor: torch.Tensor) -> T:
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(made, tensor.is_conj())
        torch._C._set_neg(made, tensor.is_neg())
    return made


def like(tensor: torch.Tensor, storage: torch.UntypedStorage, start: int = 0) -> torch.Tensor:
    """The same view of other memory, which has the bytes from `start` on."""
    offset = int(tensor.storage_offset()) - start // tensor.itemsize
    plain = on_storage(storage, tensor.dtype, offset, tensor.shape, tensor.stride())
    return _with_flags(plain, tensor)


def _copy_of(store: Store) -> Store:
    if not store.is_lent():
        return store.snapshot()
    copied = store.read(store.pool.place).untyped_storage()
    return store.pool.store(copied, range(store.nbytes), torch.uint8)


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
    grad = tensor.grad
    value.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, value)
    value.__class__ = type(tensor)
    tensor.__class__ = kind
    old = {name: vars(tensor).pop(name) for name in _STATE if name in vars(tensor)}
    vars(tensor).update(vars(value))
    value.__dict__ = old
    if tensor.requires_grad:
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
        members.update({name: it for name, it in vars(base).items() if name == "__torch_function__"})
    return type(kind.__name__, (Offloaded, kind), members)


@functools.cache
def _handler(func: OpOverload) -> Callable[..., Any]:
    has = func.has_kernel_for_dispatch_key
    if has(DispatchKey.CompositeImplicitAutograd) and not (
        has(DispatchKey.CPU) or has(DispatchKey.CUDA) or has(DispatchKey.CompositeExplicitAutograd)
    ):
        # In inference mode, operations such as `linear` and `reshape` arrive whole.
        parts = functools.partial(func._op_dk, DispatchKey.CompositeImplicitAutograd)
        return _as_called(func, [*_AUTOCAST, DispatchKey.ADInplaceOrView], parts)
    if torch.Tag.inplace_view in func.tags and func is not aten.detach_.default:
        return functools.partial(_refuse, func)
    if func.is_view and func.namespace == "aten":
        return functools.partial(_view, func)
    if func is aten._to_copy.default:
        return _to_copy
    if func is aten.record_stream.default:
        # Each loan is ordered on its own stream.
        return lambda tensor, stream: None
    return _as_called(func, _AUTOCAST, functools.partial(_run, func))


def _refuse(func: OpOverload, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(f"{func} cannot change an offloaded tensor in place: assign its .data")


def _as_called(
    func: OpOverload, keys: Sequence[DispatchKey], body: Callable[..., Any]
) -> Callable[..., Any]:
    """PyTorch turns features off while a subclass runs. A plain tensor's kernel would have had
    those that the caller had on, and that have not dealt with the operation already."""
    keys = [key for key in keys if not func.has_kernel_for_dispatch_key(key)]
    keys += [DispatchKey.Conjugate, DispatchKey.Negative]
    wanted = functools.reduce(operator.or_, map(torch._C.DispatchKeySet, keys))

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C._RestorePythonTLSSnapshot():
            on = wanted - torch._C._dispatch_tls_local_exclude_set()
        excluded = torch._C._dispatch_tls_local_exclude_set() - on
        with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
            return body(*args, **kwargs)

    return call


def _view(func: OpOverload, base: Offloaded, *args: Any, **kwargs: Any) -> Any:
    """A view's kernel never touches the memory."""
    with torch._C._DisableTorchDispatch():
        views = func._op(base, *args, **kwargs)
    if isinstance(views, list):
        return [_view_of(base, view) for view in views]
    return _view_of(base, views)


def _view_of(base: Offloaded, layout: torch.Tensor, start: int = 0) -> Offloaded:
    if torch.is_inference_mode_enabled() != base.is_inference():
        with torch.inference_mode(base.is_inference()):
            return _view_of(base, layout, start)
    view = wrap(base._store, layout, start + int(layout.storage_offset()) * layout.itemsize)
    view._exposed = base._exposed
    return _with_flags(view, layout)


def _to_copy(source: Offloaded, **options: Any) -> torch.Tensor:
    store = source._store
    dtype = options.get("dtype") or source.dtype
    is_cast = (
        dtype != source.dtype
        and options.get("device") in (None, source.device)
        and options.get("layout") in (None, torch.strided)
        and options.get("memory_format") in (None, torch.preserve_format)
        and not (options.get("pin_memory") or source.is_conj() or source.is_neg())
    )
    if not is_cast or store.is_lent() or not source.numel() or dense_order(source) is None:
        return cast(torch.Tensor, _run(aten._to_copy.default, source, **options))
    value = wrap(store.snapshot(), source, int(source.storage_offset()) * source.itemsize)
    compute = functools.partial(_run, aten._to_copy.default, value, dtype=dtype)
    computed = Computed(store.pool, source.numel() * dtype.itemsize, compute)
    return _new(computed, dtype, source.shape, source.stride(), 0)


class _Signature(NamedTuple):
    names: list[str]
    written: set[str]


@functools.cache
def _signature(func: OpOverload) -> _Signature:
    arguments = func._schema.arguments
    written = {it.name for it in arguments if it.alias_info and it.alias_info.is_write}
    # The normalisations write these without declaring it.
    return _Signature([it.name for it in arguments], written | {"running_mean", "running_var"})


def _run(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    names, written = _signature(func)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    found = [
        (name in written, tensor)
        for name, value in arguments.items()
        for tensor in (value if isinstance(value, list | tuple) else [value])
        if isinstance(tensor, Offloaded)
    ]
    pool = found[0][1]._store.pool
    try:
        with pool.lock:
            pool.reclaim()
            return _run_on_loans(func, args, kwargs, found)
    except BaseException as error:
        # Otherwise the loans would last as long as the exception.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, FullNowError | NeverFitsError):
            error.add_note(f"{func} needs its offloaded weights together: raise the budget.")
        advise(error, [pool])
        raise


def _run_on_loans(
    func: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    found: list[tuple[bool, Offloaded]],
) -> Any:
    # Writers first, since readers of the same store then share their loan.
    loans = {id(it): like(it, it._store.lend_mut()) for is_written, it in found if is_written}
    starts = {}
    for _, tensor in found:
        if id(tensor) not in loans:
            storage, starts[id(tensor)] = tensor._store.lend(functools.partial(byte_range, tensor))
            loans[id(tensor)] = like(tensor, storage, starts[id(tensor)])

    def borrow(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [loans.get(id(item), item) for item in value]
        return loans.get(id(value), value)

    def give_back(value: Any) -> Any:
        for _, tensor in found if isinstance(value, torch.Tensor) else ():
            if value is loans[id(tensor)]:
                return tensor
            if torch._C._is_alias_of(value, loans[id(tensor)]):
                # An operation such as `_unsafe_view` returns a view without declaring it.
                return _view_of(tensor, value, starts.get(id(tensor), 0))
        return value

    result = func._op(*map(borrow, args), **{name: borrow(it) for name, it in kwargs.items()})
    is_many = isinstance(result, list | tuple)
    return type(result)(map(give_back, result)) if is_many else give_back(result)


def advise(error: BaseException | None, pools: Sequence[Pool]) -> None:
    """Tells whoever sees PyTorch run out of memory what they can lower."""
    if not isinstance(error, torch.OutOfMemoryError) or "tensorferry" in str(error):
        return
    held = sum(pool.device.stats()["reserved"] or 0 for pool in pools)
    error.args = (
        f"{error} tensorferry holds {held / 2**30:.2f} GiB for offloaded weights, which PyTorch "
        "cannot use. Lower that with offload(budget=) or set_budget(), or lower the batch size or "
        "the sequence length.",
    )
