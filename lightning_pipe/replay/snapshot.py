"""The Python state of a module: undoing what the probe did to it, and finding the parts used as working space."""

import random
import types
from collections import Counter, OrderedDict
from collections.abc import Container, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.compat.internals import tensor_slots
from lightning_pipe.replay import scratch
from lightning_pipe.replay.scratch import ABSENT, CONTAINERS, Slot, SlotView, contents, identical, refill
from lightning_pipe.replay.tape import ValueId
from lightning_pipe.replay.values import Values

_DEPTH = 4  # of containers and plain objects below a module
_LONG = 10_000  # a longer container is data, and its items are not searched
_SCALARS = frozenset({type(None), bool, int, float, str})
_DICTS = frozenset({dict, OrderedDict})
_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_ENTERED = (nn.Module, torch.optim.lr_scheduler.LRScheduler)
_FOREIGN_PACKAGES = ("lightning", "pytorch_lightning", "lightning_pipe", "torch", "logging", "threading", "functools")


class Snapshot:
    """Everything mutable that can be reached from a module, apart from its parameters."""

    def __init__(self, root: object, with_data: bool = True) -> None:
        self.containers: list[tuple[Any, list[Any]]] = []
        self.tensors: list[Tensor] = []
        self.attribute_holders: set[int] = set()
        self._data: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._with_data = with_data
        self._visit(root, _DEPTH + 1)

    def _visit(self, item: Any, depth: int) -> None:
        if type(item) in _SCALARS or id(item) in self._seen:
            return
        if type(item) in _DICTS and not item:  # most of what a module holds: its empty tables of hooks
            self._seen.add(id(item))
            self.containers.append((item, []))
            return
        if isinstance(item, (str, Number, *_NOT_STATE)):
            return
        if isinstance(item, nn.Module):
            depth = _DEPTH + 1
        if depth < 0:
            return
        self._seen.add(id(item))
        if isinstance(item, (Tensor, np.ndarray, torch.Generator, random.Random, np.random.Generator)):
            if isinstance(item, Tensor):
                self.tensors.append(item)
            if self._with_data and (data := _copy_data(item)) is not None:
                self._data.append((item, data))
        elif isinstance(item, (*CONTAINERS, tuple)):
            if not isinstance(item, tuple):
                self.containers.append((item, contents(item) or []))
            if len(item) <= _LONG:
                for member in item.values() if isinstance(item, dict) else item:
                    self._visit(member, depth - 1)
        elif has_own_state(item):
            if isinstance(item, torch.jit.ScriptModule):  # whose buffers lie in C++
                for buffer in item.buffers():
                    self._visit(buffer, 0)
            self.attribute_holders.add(id(vars(item)))
            self._visit(vars(item), depth)

    def has_changed(self) -> bool:
        """Whether any container has other items now."""
        return not all(identical(contents(container), items) for container, items in self.containers)

    def restore(self) -> None:
        for container, items in self.containers:
            if (container or items) and not identical(contents(container), items):
                refill(container, items)
        for item, data in self._data:
            _restore_data(item, data)


def has_own_state(item: Any) -> bool:
    is_foreign = type(item).__module__.partition(".")[0] in _FOREIGN_PACKAGES and not isinstance(item, _ENTERED)
    return not is_foreign and isinstance(getattr(item, "__dict__", None), dict)


def _copy_data(item: Any) -> Any:
    if isinstance(item, Tensor):
        plain = type(item) is Tensor and not item.is_meta and item.layout is torch.strided
        return item.detach().clone().requires_grad_(item.requires_grad) if plain else None
    if isinstance(item, np.ndarray):
        return item.copy() if item.flags.writeable and not isinstance(item, np.memmap) else None
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    if isinstance(item, random.SystemRandom):
        return None
    return item.get_state() if isinstance(item, torch.Generator) else item.getstate()


def _restore_data(item: Any, data: Any) -> None:
    if isinstance(item, Tensor):
        if item.grad_fn is not None and not data.requires_grad:  # as after `self.total += loss`
            internals.become(item, item.detach())
        data = data.detach()
        if item.shape != data.shape or item.dtype != data.dtype:
            item.data = data
        # On a device, copying is cheaper than waiting for a comparison.
        elif 0 not in item.stride() and not (item.is_cpu and torch.equal(item, data)):
            with torch.inference_mode(item.is_inference()):
                item.data.copy_(data)
    elif isinstance(item, np.ndarray):
        item[...] = data
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = data
    else:
        (item.set_state if isinstance(item, torch.Generator) else item.setstate)(data)


class ScratchFinder:
    """Watches the step run twice. What it changes midway, and leaves the same both times, is scratch."""

    def __init__(self, root: nn.Module, values: Values, weights: Container[int]) -> None:
        self._values = values
        self._snapshot = snapshot = Snapshot(root, with_data=False)
        self._constants = [each for each in snapshot.tensors if type(each) is Tensor and id(each) not in weights]
        self._versions = [internals.version(tensor) for tensor in self._constants]
        self._wrote_midway = False
        self._recent: list[Slot] = []
        # Modules keep their buffers in a dict, but each buffer is a slot of its own.
        buffers = {id(tensor_slots(module)[1]) for module in root.modules()}
        holders = snapshot.attribute_holders | buffers
        self._holders: list[list[Any]] = [[each, dict(each)] for each, _ in snapshot.containers if id(each) in holders]
        self._containers: list[list[Any]] = [
            [Slot(holder, key), item, contents(item)]
            for holder, _ in snapshot.containers
            if isinstance(holder, dict) and len(holder) <= _LONG
            for key, item in holder.items()
            if isinstance(item, CONTAINERS) and id(item) not in holders and len(item) <= _LONG
        ]
        self._slots: dict[tuple[int, Any], Slot] = {}
        self._initial: dict[tuple[int, Any], SlotView] = {}
        self._changes: Counter[tuple[int, Any]] = Counter()
        self._after_first: dict[tuple[int, Any], SlotView] | None = None
        self.carried: set[ValueId] = set()  # what the second run read of the first

    def look(self) -> list[Slot]:
        """Call wherever the step might be suspended. Returns what has changed since the last call."""
        if self._after_first is not None:
            return []
        self._recent = []
        self._wrote_midway |= self._versions != [internals.version(tensor) for tensor in self._constants]
        for watched in self._containers:
            slot, container, before = watched
            if (container or before) and not identical(now := contents(container), before):
                self._note(slot, (container, before))
                watched[2] = now
        for watched in self._holders:
            holder, before = watched
            if not identical(list(holder.values()), list(before.values())):
                for key in [*holder, *(before.keys() - holder.keys())]:
                    if holder.get(key, ABSENT) is not (old := before.get(key, ABSENT)):
                        self._note(Slot(holder, key), (old, contents(old)))
                watched[1] = dict(holder)
        return self._recent

    def _note(self, slot: Slot, before: SlotView) -> None:
        key = id(slot.holder), slot.key
        self._slots[key] = slot
        self._recent.append(slot)
        self._initial.setdefault(key, before)
        self._changes[key] += 1

    def end_first_run(self) -> bool:
        """Returns whether a second run is needed."""
        self._after_first = {key: scratch.read(slot) for key, slot in self._slots.items()}
        is_written = self._versions != [internals.version(tensor) for tensor in self._constants]
        return bool(self._slots) or is_written or self._snapshot.has_changed()

    def accumulates_midway(self, slots: list[Slot]) -> bool:
        """Whether something that grows from step to step changes before the step's last stage."""
        return self._wrote_midway or any(slot.shared for slot in slots)

    def slots(self) -> list[Slot]:
        """Call after the second run."""
        found = []
        for key, first in (self._after_first or {}).items():
            slot = self._slots[key]
            second = scratch.read(slot)
            # A counter that goes up once a step: each microbatch keeps the count that it saw.
            is_counter = isinstance(first[0], Number) and self._changes[key] == 1
            if self._alike(first, second):
                is_blank = first[1] == [] or first[0] is None or first[0] is ABSENT
                is_zero = isinstance(first[0], Number) and not first[0] and self._changes[key] > 1
                found.append(slot._replace(resets=is_blank or is_zero or self._alike(self._initial[key], first)))
            elif is_counter:
                found.append(slot)
            else:
                found.append(slot._replace(shared=True))
        return found

    def _alike(self, first: SlotView, second: SlotView) -> bool:
        if first[1] is None or second[1] is None:
            return self._same_item(first[0], second[0])
        return self._same_items(first[1], second[1])

    def _same_items(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        return len(first) == len(second) and all(map(self._same_item, first, second))

    def _same_item(self, first: Any, second: Any) -> bool:
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            old, new = self._values.find(first), self._values.find(second)
            if old is not None or new is not None:
                return old is not None and new is not None and old.id not in self.carried
            return first.shape == second.shape and (first.is_meta or torch.equal(first, second))
        if type(first) is not type(second):
            return False
        if isinstance(first, (tuple, *CONTAINERS)):
            return self._same_items(contents(first) or list(first), contents(second) or list(second))
        return first == second if isinstance(first, (str, Number)) else True
