"""Gives a model on the meta device the values of a checkpoint."""

import copy
import functools
import math
from collections import defaultdict

import torch
from torch import nn

from .._native import Checkpoint, Entry
from ..errors import InvalidInputError
from ._convert import DTYPE_NAMES, byte_range, dense_order, torch_layout
from ._model import listing, registered
from ._offloaded import become, wrap
from ._store import STORED_DTYPES, Pool, Store


def match(model: nn.Module, checkpoint: Checkpoint) -> list[tuple[torch.Tensor, Entry]]:
    """Each tensor that the checkpoint has, with an entry in the tensor's dtype and memory format."""
    found, missing = _look_up(model, checkpoint)
    if missing and hasattr(model, "tie_weights"):
        # Accelerate's `init_empty_weights` leaves them untied.
        model.tie_weights()  # type: ignore[operator]
        found, missing = _look_up(model, checkpoint)
    matched = [(tensor, _fitted(entry, tensor)) for tensor, entry in found]
    if missing := [name for name in missing if not _initialise_buffer(model, name)]:
        raise InvalidInputError(
            f"the checkpoint lacks {listing(missing)}. If the model's library renames weights as it "
            "loads them, save the loaded model's state_dict with save_file, and use that. If these "
            "are buffers that are never saved, build the model under accelerate.init_empty_weights."
        )
    return matched


def _look_up(
    model: nn.Module, checkpoint: Checkpoint
) -> tuple[list[tuple[torch.Tensor, Entry]], list[str]]:
    tied = defaultdict(list)
    for name, tensor in registered(model):
        tied[tensor].append(name)
    saved = model.state_dict(keep_vars=True)
    # transformers lets a model with a head load one without, and the reverse.
    base = f"{getattr(model, 'base_model_prefix', '')}."
    checksum = functools.cache(lambda key: checkpoint[key].checksum())
    found = []
    missing = []
    for tensor, names in tied.items():
        entries = {}
        for name in filter(saved.__contains__, names):
            keys = (name, name.removeprefix(base), base + name)
            if key := next((key for key in keys if key in checkpoint), None):
                entries[name] = checkpoint[key]
        if not entries:
            missing += names[:1] if tensor.is_meta else []
            continue
        first, *others = entries
        found.append((tensor, entries[first]))
        # As in transformers, a file whose values differ overrules a tie.
        for name in others:
            key, first_key = (entries[it].tie or entries[it].name for it in (name, first))
            if key != first_key and checksum(key) != checksum(first_key):
                path, _, own_name = name.rpartition(".")
                own = copy.deepcopy(tensor)
                setattr(model.get_submodule(path), own_name, own)
                found.append((own, entries[name]))
    return found, missing


def _fitted(entry: Entry, tensor: torch.Tensor) -> Entry:
    dtype, shape = torch_layout(entry.name, entry.dtype, entry.shape)
    order = dense_order(tensor)
    if shape != list(tensor.shape) or order is None:
        raise InvalidInputError(
            f"the checkpoint has {entry.name} in the shape {shape}, and the model in the shape "
            f"{list(tensor.shape)} with the strides {list(tensor.stride())}"
        )
    if not tensor.is_contiguous():
        entry = entry.permute(order)
    return entry if dtype == tensor.dtype else entry.cast(DTYPE_NAMES[tensor.dtype])


def _initialise_buffer(model: nn.Module, name: str) -> bool:
    """Has transformers compute a buffer that no checkpoint has, such as rotary frequencies."""
    path, _, own_name = name.rpartition(".")
    module = model.get_submodule(path)
    steps = path.split(".")
    owners = (model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1))
    initialise = next((it._init_weights for it in owners if hasattr(it, "_init_weights")), None)
    # It would overwrite parameters that have values.
    is_safe = all(parameter.is_meta for parameter in module.parameters())
    if not (callable(initialise) and is_safe and own_name in module._non_persistent_buffers_set):
        return False
    meta = module.get_buffer(own_name)
    results = []
    # If it gives the same from two starts, it has written all of the buffer.
    for start in (0, 1):
        module._buffers[own_name] = torch.full_like(meta, start, device="cpu")
        initialise(module)
        results.append(module.get_buffer(own_name))
    is_written = not results[0].is_meta and torch.equal(*results)
    module._buffers[own_name] = results[0] if is_written else meta
    return is_written


def attach(pool: Pool, tensor: torch.Tensor, entry: Entry) -> None:
    attached = entry.attach(pool.device)
    flat = attached.reshape([math.prod(attached.shape)])
    if tensor.dtype not in STORED_DTYPES.values():
        flat = flat.reinterpret("U8")
    become(tensor, wrap(Store(pool, flat, entry.name), tensor, byte_range(tensor).start))
