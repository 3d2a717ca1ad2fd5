"""The hooks on an offloaded model. Pickled models name this module and its hooks."""

import sys
from typing import Any

from torch import nn

from ._offloaded import Offloaded
from ._operations import advise


def advise_on_error(module: nn.Module, args: object, output: object) -> None:
    if output is None:
        advise(sys.exception())


def expose_briefly(module: nn.Module, state: dict[str, Any], *rest: object) -> None:
    """Writers take the address of each tensor. Such a one is valid while its tensor lives."""
    for tensor in state.values():
        if isinstance(tensor, Offloaded) and not isinstance(tensor, nn.Parameter):
            tensor._kept_loans = set()


def install(model: nn.Module) -> None:
    remove(model)
    model.register_state_dict_post_hook(expose_briefly)
    # This layer gives up its fused path, and rounds otherwise, if it or a child has a hook.
    if not isinstance(model, nn.TransformerEncoderLayer):
        for module in (model, *model.children()):
            if not isinstance(module, nn.TransformerEncoderLayer):
                module.register_forward_hook(advise_on_error, always_call=True)


def remove(model: nn.Module) -> None:
    """A deep copy has them too, so no list of handles would do."""
    for module in model.modules():
        for hooks in (module._forward_hooks, module._state_dict_hooks):
            for key in [
                key for key, it in hooks.items() if it in (advise_on_error, expose_briefly)
            ]:
                del hooks[key]
                module._forward_hooks_always_called.pop(key, None)
