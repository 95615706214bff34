"""Initialises weights that were built under `torch.device("meta")`, with the modules' own `reset_parameters`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_pipe.compat.building import RESET_METHODS, SUBMODULE_INITIALIZER
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.building.context import deferring
from lightning_pipe.weights.building.deferred import UnbuiltTensor, blank_like, memory_of
from lightning_pipe.weights.remote import take_over
from lightning_pipe.weights.structure import tensor_entries

_REMEDY = (
    "Build the module under `trainer.init_module(empty_init=True)` or in `configure_model` in place of "
    "`torch.device('meta')`, or name a file that has it in pretrained_weights."
)


def reset_meta_tensors(root: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Turn meta tensors into deferred weights, by recording the modules' `reset_parameters` and `_init_weights`.

    Raises if those leave one unfilled. The module's other tensors keep their values.
    """
    wanted = {id(tensor) for tensor in tensors.values()}
    to_reset = {
        part for part in root.modules() if not wanted.isdisjoint(map(id, (*part.parameters(), *part.buffers())))
    }
    with _blank_tensors(root) as entries, deferring(), torch.no_grad():
        blanks = {id(original): memory_of(table[key]) for table, key, original in entries}
        _reset(root, None, to_reset)
        outcomes = {id(original): table[key] for table, key, original in reversed(entries)}
    for name, tensor in tensors.items():
        outcome, blank = outcomes[id(tensor)], blanks[id(tensor)]
        is_filled = memory_of(outcome).is_filled if isinstance(outcome, UnbuiltTensor) else not outcome.is_meta
        if not is_filled or blank.was_read_unfilled or outcome.shape != tensor.shape:
            raise PipeConfigError(
                f"`{name}` is on the meta device, and no `reset_parameters` or `_init_weights` fills it. {_REMEDY}"
            )
    for name, original in (*root.named_parameters(), *root.named_buffers()):
        if blanks[id(original)].was_read_unfilled:
            raise PipeConfigError(f"The initialiser of a tensor on the meta device reads `{name}`. {_REMEDY}")
    for tensor in tensors.values():
        take_over(tensor, outcomes[id(tensor)].detach().to(tensor.dtype))


@contextmanager
def _blank_tensors(root: nn.Module) -> Iterator[list[tuple[dict[str, Tensor], str, Tensor]]]:
    """A context that swaps the module's parameters and buffers for empty deferred weights, and then swaps back.

    Initialisers that run in it are recorded, and overwrite no real values. Yields (dict, key, original) for each.
    """
    entries = tensor_entries(root.modules())
    blanks = {}
    try:
        for table, key, tensor in entries:
            if id(tensor) not in blanks:
                blank = blank_like(tensor)
                is_parameter = isinstance(tensor, nn.Parameter)
                blanks[id(tensor)] = nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank
            table[key] = blanks[id(tensor)]
        yield entries
    finally:
        for table, key, tensor in entries:
            table[key] = tensor


def _reset(module: nn.Module, outer: Callable[[nn.Module], None] | None, to_reset: set[nn.Module]) -> None:
    """Call `reset_parameters` and then `_init_weights` for each module in `to_reset`, children first.

    `outer` is the `_init_weights` of the nearest ancestor, for a module that has none of its own.
    """
    if module not in to_reset:
        return
    to_reset.remove(module)
    own = getattr(module, SUBMODULE_INITIALIZER, None)
    initialize = own if _takes(own, module) else outer
    for child in module.children():
        _reset(child, initialize, to_reset)
    for method in (*(getattr(module, name, None) for name in RESET_METHODS), own):
        if method is not None and _takes(method):
            method()
    if initialize is not None:
        initialize(module)


def _takes(method: Callable | None, *args: object) -> bool:
    if method is None:
        return False
    try:
        inspect.signature(method).bind(*args)
    except (TypeError, ValueError):
        return False
    return True
