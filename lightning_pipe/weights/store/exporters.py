"""Lets TorchScript, `torch.export` and ONNX export a split module, by fetching all its weights while they work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.weights.remote import user_attributes
from lightning_pipe.weights.store.table import is_in_open_store


@cache
def wrap_exporters() -> None:
    """Make `torch.jit`, `torch.export` and `torch.onnx` gather a split module first, for the rest of the process."""
    for owner, name in (*internals.script_makers(), (torch.export, "export"), (torch.onnx, "export")):
        setattr(owner, name, _with_whole_module(getattr(owner, name)))


def _with_whole_module(export: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(export)
    def call(*args: Any, **kwargs: Any) -> Any:
        module = args[0] if args else next(iter(kwargs.values()), None)
        with _whole(module) if isinstance(module, nn.Module) else ExitStack():
            return export(*args, **kwargs)

    return call


@contextmanager
def _whole(module: nn.Module) -> Iterator[None]:
    """A context in which the module's weights are swapped for whole, ordinary tensors, fetched from their holders."""
    lent: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for table in (table for part in module.modules() for table in (*internals.tensor_slots(part), vars(part))):
            for key, tensor in list(table.items()):
                if not is_in_open_store(tensor):
                    continue
                if id(tensor) not in lent:
                    value = tensor.store.value(tensor)
                    lent[id(tensor)] = (
                        nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
                    )
                    vars(lent[id(tensor)]).update(user_attributes(tensor))
                stack.callback(table.__setitem__, key, tensor)
                table[key] = lent[id(tensor)]
        yield
