"""Inspects optimizers: which ones they wrap, and what they keep outside `state`, which cannot move with a weight."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pipe.tree import fields_of, walk

_SETTINGS = (type(None), Number, str, Enum, torch.dtype, torch.device, Optimizer)
_DEPTH = 5  # an attribute, and four containers or plain objects below it


def with_inner(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """The optimizers, and those that they wrap."""
    found = list(optimizers)
    for optimizer in found:
        for value in vars(optimizer).values():
            members = value if isinstance(value, (list, tuple)) else [value]
            found += [each for each in members if isinstance(each, Optimizer) and each not in found]
    return found


def is_torch_optimizer(optimizer: Optimizer) -> bool:
    """Whether the optimizer's exact class is defined in `torch.optim`. False for a user's subclass of one."""
    return type(optimizer).__module__.startswith("torch.optim.")


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _attributes(optimizer: Optimizer) -> dict[Any, Any]:
    """What an optimizer keeps besides its weights and their `state`: its attributes and its groups' settings.

    `step` is left out, which is an attribute only because a scheduler has wrapped it.
    """
    own = vars(optimizer)
    found: dict[Any, Any] = {
        name: own[name] for name in own if name not in ("state", "param_groups", "defaults", "step")
    }
    for index, group in enumerate(optimizer.param_groups):
        found |= {(index, name): value for name, value in group.items() if name not in ("params", "param_names")}
    return found | {("state", key): value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def has_only_state(optimizer: Optimizer) -> bool:
    """Whether all that the optimizer keeps outside `state` is plain settings, such as numbers and strings.

    Only then can its weights move to other ranks, since `state` alone moves with them.
    """
    return all(map(_is_setting, _attributes(optimizer).values()))


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    if isinstance(value, (list, set, Mapping)):
        return not value
    return isinstance(value, _SETTINGS) or (type(value) is Tensor and value.ndim == 0)


def tensors_beside_state(optimizer: Optimizer) -> Iterator[tuple[tuple, Tensor]]:
    """The tensors that the optimizer keeps outside `state`, each with a path to it that is the same on all ranks."""
    positions = {id(weight): ("weight", index) for index, weight in enumerate(weights_of(optimizer))}

    def portable(key: Any) -> Any:
        return positions.get(id(key)) or (type(key) is int and positions.get(key)) or str(key)

    for path, value in walk(_attributes(optimizer), _children, depth=_DEPTH):
        if isinstance(value, Tensor):
            yield tuple(map(portable, path)), value


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, (Tensor, Optimizer, nn.Module, type)):
        return None
    return fields_of(value) or getattr(value, "__dict__", {})
