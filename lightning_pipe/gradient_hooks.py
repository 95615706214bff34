"""Runs the user's hooks on weights' gradients once for each batch, as on one device, and not for each microbatch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.compat import internals


def _scripts(table: dict[int, Callable[..., Any]] | None) -> dict[int, Callable[..., Any]]:
    hooks = (table or {}).items()
    return {key: hook for key, hook in hooks if not str(getattr(hook, "__module__", "")).startswith("lightning_pipe.")}


def hooked(weights: Sequence[Tensor]) -> list[Tensor]:
    found = filter(internals.has_gradient_hooks, weights)
    return [each for each in found if any(map(_scripts, internals.gradient_hooks(each)))]


@contextmanager
def silenced(weights: Sequence[Tensor]) -> Iterator[None]:
    """A context in which the script's gradient hooks on these weights do nothing. One removed in it stays removed."""
    tables = [(table, _scripts(table)) for each in weights for table in internals.gradient_hooks(each) if table]
    for table, hooks in tables:
        table.update(dict.fromkeys(hooks, _nothing))
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update({key: hook for key, hook in hooks.items() if key in table})


@contextmanager
def firing(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """A context that runs the user's tensor hooks on each `.grad` on entry, and post-accumulation hooks on exit.

    In between, the caller adds the gradients of earlier batches. Yields the weights whose `.grad` a hook may change.
    """
    reached = [(each, internals.gradient_hooks(each)) for each in weights if each.grad is not None]
    tables = [(weight, _scripts(before), _scripts(after)) for weight, (before, after) in reached]
    changed = []
    with torch.no_grad():
        for weight, before, after in tables:
            given = gradient = weight.grad
            assert given is not None
            version = internals.version(given)
            for hook in before.values():
                gradient = gradient if (returned := hook(gradient)) is None else returned
            if after or gradient is not given or internals.version(given) != version:
                changed.append(weight)
            if before and gradient is not None:
                weight.grad = gradient.clone()  # a hook may keep it
    yield changed
    with torch.no_grad():
        for weight, _, after in tables:
            for hook in after.values():
                hook(weight)


def _nothing(tensor: Tensor) -> None:
    pass
