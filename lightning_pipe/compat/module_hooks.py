"""Wrappers for the private names of a module's forward and backward hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def call_with_hooks(module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call a module with its hooks, but with `forward` in place of its own for this one call."""
    attributes = vars(module)
    own = attributes.get("forward")

    def restore() -> None:
        attributes.update(forward=own) if own is not None else attributes.pop("forward", None)

    def once(*args: Any, **kwargs: Any) -> Any:
        restore()
        return forward(*args, **kwargs)

    attributes["forward"] = once
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        restore()


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_forward_hooks(module: nn.Module) -> bool:
    table = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or table._global_forward_hooks
        or table._global_forward_pre_hooks
    )


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks or any(global_backward_hooks()))


def has_hooks(module: nn.Module) -> bool:
    return has_forward_hooks(module) or has_backward_hooks(module)


def global_backward_hooks() -> tuple[dict, dict]:
    """The tables of the backward hooks and pre-hooks that are registered for all modules."""
    return torch.nn.modules.module._global_backward_hooks, torch.nn.modules.module._global_backward_pre_hooks


def has_legacy_backward_hooks(module: nn.Module) -> bool:
    """Whether the module has a hook from the deprecated `register_backward_hook`."""
    return bool(module._get_backward_hooks()[1])


def is_watched_table(name: str, with_hooks: bool) -> bool:
    """Whether a guard must watch the module's container attribute `name`, because its contents can affect a call.

    The dicts of forward and backward hooks count only `with_hooks`, and those for state dicts never.
    """
    if name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        return with_hooks
    return not (
        name.startswith(("_forward_", "_state_dict", "_load_state_dict")) or name == "_non_persistent_buffers_set"
    )


# The autograd function that a module with full backward hooks applies to its inputs and outputs.
BackwardHookFunction = torch.nn.modules._functions.BackwardHookFunction
