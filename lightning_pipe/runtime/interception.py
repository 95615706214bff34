"""Notices when code between steps uses a result, weight or gradient of a window's steps that have yet to run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.compat import internals
from lightning_pipe.graph.arguments import tensors_in
from lightning_pipe.runtime.pipeline import Pipeline


class Interception(TorchFunctionMode):
    """A torch function mode that calls `on_use` before an operation on a tensor that waiting steps read or change.

    These are deferred tensors, weights with their gradients and copies, what the steps have written to, and what their
    units read besides arguments.
    """

    def __init__(self, pipeline: Pipeline, on_use: Callable[[], None]) -> None:
        super().__init__()
        self._pipeline, self._on_use = pipeline, on_use
        self._table = pipeline.placement.members.store.table
        self._storages: set[UntypedStorage] = set()
        self._guards = -1  # how many of them `_storages` covers
        self.is_on = True

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self.is_on and not (func is Tensor.detach and type(args[0]) is Deferred):
            with internals.without_overrides():
                is_used = any(map(self._is_involved, tensors_in((args, kwargs))))
            if is_used:
                self._on_use()
        return func(*args, **(kwargs or {}))

    def _is_involved(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or self._table.find(tensor) is not None:
            return True
        if not _has_storage(tensor):
            return False
        storage, waiting = tensor.untyped_storage(), self._pipeline.waiting
        return storage in self._read_storages() or bool(waiting and storage in waiting[-1].capture.recorder.written)

    def _read_storages(self) -> set[UntypedStorage]:
        waiting = self._pipeline.waiting
        guards = waiting[-1].capture.units.guards if waiting else set()
        if len(guards) != self._guards:
            weights = list(self._pipeline.placement.current_weights().tensors.values())
            gradients = [each.grad for each in weights if each.is_leaf and each.grad is not None]
            tensors = [*weights, *gradients, *(each for guard in guards for each in guard.tensors.values())]
            self._storages = {each.untyped_storage() for each in tensors if _has_storage(each)}
            self._guards = len(guards)
        return self._storages


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and internals.has_memory(tensor)
