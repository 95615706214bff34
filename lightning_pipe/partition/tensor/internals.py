"""Every private name of torch that the tensor axis relies on. tests/tensor/test_internals.py pins them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def local_tensor(tensor: Any) -> Tensor:
    """The very tensor inside a DTensor, where `to_local` may give a view."""
    return tensor._local_tensor


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
