"""Activation checkpointing: chosen modules keep only their inputs, and run again in the backward pass."""

import difflib
from collections.abc import Iterator

from torch import nn

from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.plan.units import blocks_of


def choose_recomputed(root: nn.Module, choice: int | tuple[str | type, ...] | None) -> list[nn.Module]:
    """The modules that the option `activation_checkpointing` selects: every nth block, or those of given classes."""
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
