"""Activation checkpointing: chosen modules keep only their inputs, and run again in the backward pass."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.plan.units import blocks_of
from lightning_pipe.replay.randomness import host_state, set_host_state
from lightning_pipe.replay.snapshot import Snapshot
from lightning_pipe.replay.structure import put_together, take_apart
from lightning_pipe.tree import Arguments, replace_tensors


def choose_recomputed(root: nn.Module, choice: int | tuple[str | type, ...] | None) -> list[nn.Module]:
    """Every nth block, or the outermost modules of the given classes."""
    if choice is None:
        return []
    if isinstance(choice, int):
        if not (blocks := blocks_of(root)):
            raise PipeConfigError(
                f"activation_checkpointing={choice} found no blocks in a ModuleList or Sequential. Name their classes."
            )
        return blocks[::choice]
    for kind in choice:
        if not any(_is_a(module, kind) for module in root.modules()):
            name = kind if isinstance(kind, str) else kind.__name__
            nearest = difflib.get_close_matches(name, {type(module).__name__ for module in root.modules()}, 1, 0)
            raise PipeConfigError(
                f"activation_checkpointing names {name}, but no module is one. Did you mean {nearest[0]}?"
            )
    return list(dict.fromkeys(_outermost(root, choice)))


def _is_a(module: nn.Module, kind: str | type) -> bool:
    module = internals.compiled_original(module) or module
    if isinstance(kind, type):
        return isinstance(module, kind)
    return any(kind in (base.__name__, f"{base.__module__}.{base.__qualname__}") for base in type(module).__mro__)


def _outermost(module: nn.Module, kinds: tuple[str | type, ...]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if any(_is_a(child, kind) for kind in kinds) else _outermost(child, kinds)


class Recomputations:
    """Those of one job."""

    def __init__(self) -> None:
        self.waiting = WeakSet["_Repeatable"]()

    def abandon(self) -> None:
        """No backward pass will come. A checkpoint and a cache that its call has filled would keep each other alive."""
        for each in list(self.waiting):
            vars(each).clear()


def recomputing(modules: Iterable[nn.Module], reentrant: bool, checkpoints: Recomputations) -> AbstractContextManager:
    call = partial(_checkpointed, reentrant, checkpoints)
    return internals.calls_replaced({each: partial(call, each, internals.current_call(each)) for each in modules})


def _checkpointed(
    reentrant: bool, checkpoints: Recomputations, module: nn.Module, function: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    given = Arguments(args, kwargs)
    # Only the checkpoint may hold the tensors, so the arguments are kept with numbered blanks in their place.
    blanks = {id(tensor): _Blank(index) for index, tensor in enumerate(given.tensors)}
    repeat = _Repeatable(module, given.objects, replace_tensors((args, kwargs), lambda tensor: blanks[id(tensor)]))
    checkpoints.waiting.add(repeat)
    structures = []

    def run(_: Tensor | None, *tensors: Tensor) -> Any:
        filled, named = replace_tensors(repeat.template, lambda blank: tensors[blank.index], _Blank)
        with repeat.running():
            result = function(*filled, **named)
        if not reentrant:
            return result
        structure, outputs = take_apart(result, repeat.objects)
        structures.append(structure)
        return tuple(outputs)

    if not reentrant:
        return checkpoint(run, None, *given.tensors, use_reentrant=False)
    # Without an input that requires a gradient, the reentrant kind would leave the weights without theirs.
    trainable = any(parameter.requires_grad for parameter in module.parameters())
    outputs = checkpoint(run, torch.zeros((), requires_grad=trainable), *given.tensors, use_reentrant=True)
    return put_together(structures[0], outputs, repeat.objects)


class _Blank:
    def __init__(self, index: int) -> None:
        self.index = index


class _Repeatable:
    """A second run starts from the state that the first found, and leaves none: statistics and caches change once."""

    def __init__(self, module: nn.Module, objects: list[Any], template: Any) -> None:
        self._state, self.objects, self.template = [module, *objects], objects, template
        self._first: tuple[Snapshot, Any] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with internals.without_overrides():
            now = Snapshot(self._state), host_state()
        if self._first is None:
            self._first = now
            yield
            return
        _restore(*self._first)
        try:
            yield
        finally:
            _restore(*now)


def _restore(snapshot: Snapshot, draws: Any) -> None:
    snapshot.restore()
    set_host_state(draws)
