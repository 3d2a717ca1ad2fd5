"""Runs PyTorch's operations on offloaded tensors.

PyTorch hands over every operation that uses one, wherever the caller is, and its store is borrowed for
the length of that operation. Views are such tensors too, so whatever a module or autograd keeps of a
weight holds no memory.
"""

import functools
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch._C import DispatchKey
from torch._compile import _disable_dynamo
from torch._ops import OpOverload

from ..errors import FullNowError, NeverFitsError, UnsupportedError
from ._convert import byte_range, dense_order
from ._offloaded import Offloaded, like, new, with_flags, wrap
from ._store import Cast, Pool

aten = torch.ops.aten

_AUTOCAST = (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)
_TRACER = torch._C._dispatch_key_parse("Tracer")
_FOR_EACH = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")


@_disable_dynamo
def _dispatch(
    cls: type,
    func: OpOverload,
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    if not all(issubclass(kind, Offloaded) for kind in types):
        # The other subclass may take its tensors apart, and come back with plain ones.
        return NotImplemented
    return _handler(func)(*args, **kwargs or {})


Offloaded.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]


@functools.cache
def _handler(func: OpOverload) -> Callable[..., Any]:
    has = func.has_kernel_for_dispatch_key
    if has(DispatchKey.CompositeImplicitAutograd) and not (
        has(DispatchKey.CPU) or has(DispatchKey.CUDA) or has(DispatchKey.CompositeExplicitAutograd)
    ):
        # In inference mode, operations such as `linear` and `reshape` arrive whole.
        parts = functools.partial(func._op_dk, DispatchKey.CompositeImplicitAutograd)
        return _as_called(func, [*_AUTOCAST, DispatchKey.ADInplaceOrView], parts)
    if func is aten.set_.source_Tensor:
        return _set
    if torch.Tag.inplace_view in func.tags and func is not aten.detach_.default:
        return functools.partial(_refuse, func)
    if func.is_view and func.namespace == "aten":
        return functools.partial(_view, func)
    if func is aten._to_copy.default:
        return _to_copy
    if func is aten.record_stream.default:
        # Each loan is ordered on its own stream.
        return lambda tensor, stream: None
    is_for_each = func._opname.startswith(_FOR_EACH) and func.namespace == "aten"
    return _as_called(func, _AUTOCAST, functools.partial(_for_each if is_for_each else _run, func))


def _set(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if not isinstance(target, Offloaded):
        raise UnsupportedError("a plain tensor cannot share an offloaded one's memory: clone that")
    target.data = source
    return target


def _for_each(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """An optimiser's step takes all weights at once, and treats each by itself."""
    has_scalar_table = any(isinstance(it, torch.Tensor) and it.numel() > 1 for it in args)
    if has_scalar_table or func._overloadname.endswith("out") or len(func._schema.returns) > 1:
        return _run(func, *args, **kwargs)
    results = []
    for at in range(len(args[0])):
        own = [it[at : at + 1] if isinstance(it, list) else it for it in args]
        results.append(_run(func, *own, **kwargs))
    return None if results[0] is None else [tensor for result in results for tensor in result]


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
        with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
            on = wanted - torch._C._dispatch_tls_local_exclude_set()
            if torch._C._dispatch_tls_is_dispatch_key_included(_TRACER):
                raise UnsupportedError("a TorchScript trace would keep weights that have no memory")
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
    view = wrap(base._store, layout, -start)
    view._kept_loans = base._kept_loans
    return with_flags(view, layout)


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
    snapshot = is_cast and source.numel() and dense_order(source) is not None and store.snapshot()
    if not snapshot:
        return cast(torch.Tensor, _run(aten._to_copy.default, source, **options))
    value = wrap(snapshot, source)
    compute = functools.partial(_run, aten._to_copy.default, value, dtype=dtype)
    memory = Cast(store.pool, source.numel() * dtype.itemsize, store.name, compute)
    return new(memory, dtype, source.shape, source.stride(), 0)


class _Signature(NamedTuple):
    names: list[str]
    written: set[str]


@functools.cache
def _signature(func: OpOverload) -> _Signature:
    arguments = func._schema.arguments
    written = {it.name for it in arguments if it.alias_info and it.alias_info.is_write}
    names = [it.name for it in arguments]
    # Collectives and normalisations write without declaring it.
    undeclared = names if func.namespace == "c10d" else ["running_mean", "running_var"]
    return _Signature(names, written.union(undeclared))


def _run(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    names, written = _signature(func)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    found = [
        (name in written, tensor)
        for name, value in arguments.items()
        for tensor in _offloaded_in(value)
    ]
    if not found:
        return func._op(*args, **kwargs)
    pool = found[0][1]._store.pool
    try:
        with pool.lock:
            pool.reclaim()
            return _run_on_loans(func, args, kwargs, found)
    except BaseException as error:
        # Otherwise the loans would last as long as the exception.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, FullNowError | NeverFitsError):
            error.args = (f"{func} finds no room for its weights, so raise the budget: {error}",)
        advise(error)
        raise


def _offloaded_in(value: Any) -> list[Offloaded]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _offloaded_in(item)]
    return [value] if isinstance(value, Offloaded) else []


def _replaced(loans: dict[int, torch.Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_replaced(loans, item) for item in value]
    return loans.get(id(value), value)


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

    borrow = functools.partial(_replaced, loans)

    def give_back(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not torch._C._has_storage(value):
            return value
        for _, tensor in found:
            if value is loans[id(tensor)]:
                return tensor
            if torch._C._is_alias_of(value, loans[id(tensor)]):  # type: ignore[attr-defined]
                # An operation such as `_unsafe_view` returns a view without declaring it.
                return _view_of(tensor, value, starts.get(id(tensor), 0))
        return value

    result = func._op(*map(borrow, args), **{name: borrow(it) for name, it in kwargs.items()})
    is_many = isinstance(result, list | tuple)
    return type(result)(map(give_back, result)) if is_many else give_back(result)


def advise(error: BaseException | None) -> None:
    """Tells whoever sees PyTorch run out of memory what they can lower."""
    if not isinstance(error, torch.OutOfMemoryError) or "tensorferry" in str(error):
        return
    held = sum(pool.device.stats()["reserved"] or 0 for pool in list(Pool.all))
    message = (
        f"{error} tensorferry holds {held / 2**30:.2f} GiB for offloaded weights, which PyTorch "
        "cannot use. Lower that with offload(budget=) or set_budget(), or lower the batch size or "
        "the sequence length."
    )
    error.args = (message,)
