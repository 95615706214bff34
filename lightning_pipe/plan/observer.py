"""The probe's eyes: what each call costs, which weights it reads, and which units have side doors.

A unit can be skipped on other ranks only if everything goes in through its arguments and out through its result. To
see whether it does, the unit gets copies of its inputs, the glue gets copies of its outputs, and every tensor in
between is marked as the unit's own.
"""

import gc
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from numbers import Number
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_pipe.compat import internals
from lightning_pipe.patching import replaced
from lightning_pipe.plan.costs import Machine, Meter, size_in_bytes
from lightning_pipe.plan.usage import Usage, bytes_of
from lightning_pipe.replay import scratch
from lightning_pipe.replay.call import BatchContext, Call
from lightning_pipe.replay.operations import declared_writes, describe
from lightning_pipe.replay.placeholder import PlaceholderError
from lightning_pipe.replay.randomness import host_state
from lightning_pipe.replay.snapshot import ScratchFinder
from lightning_pipe.replay.structure import put_together, take_apart
from lightning_pipe.replay.tape import Key
from lightning_pipe.replay.values import Value
from lightning_pipe.replay.weights import Unit
from lightning_pipe.tree import Arguments, replace_tensors

_USING_A_TEMPLATE = ("type_as", "to", "view_as", "expand_as", "reshape_as")  # they read their first argument only
_MODULE_ATTRIBUTES, _MOST_ITEMS = frozenset(vars(nn.Module())), 256


Note = tuple[str, str, str]  # a weight of a unit, the path of a module in it, and an attribute of that


class _Mark(NamedTuple):
    unit: str
    call: int
    from_input: bool


class _Inside(TorchFunctionMode):
    def __init__(self, see: Callable[[Any, list[Tensor], Any], None], protect: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._see, self._protect = see, protect

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        operation, kwargs = describe(func), kwargs or {}
        for target in Arguments(declared_writes(operation, args, kwargs), {}).tensors:
            self._protect(target)
        result = func(*args, **kwargs)
        self._see(operation, Arguments(args, kwargs).tensors, result)
        return result


class Observer:
    """`outer_state` takes a look at the state that every rank must have."""

    def __init__(
        self, root: nn.Module, context: BatchContext, machine: Machine, outer_state: Callable[[], scratch.Glance]
    ) -> None:
        self.to_open: set[str] = set()  # units whose side door was used
        self.draws_in_units = False
        self.read_aside: set[Key] = set()  # tensors that code of one rank alone reads
        self.callers: set[CodeType] = set()  # the functions from which a call that reads weights was reached
        self.scratch: ScratchFinder  # made once the probe has put its own hooks on the module
        self.exits = ExitStack()
        self._root, self._context = root, context
        self._machine, self._outer_state = machine, outer_state
        self.notes: set[Note] = set()  # the plain attributes that units change
        self.collecting: set[str] = set()  # units whose forward hooks write to that state
        self._marks = WeakTensorKeyDictionary()
        self._calls = self._nodes = 0
        self._first_inputs: deque[tuple] = deque()
        self._remembering: list[int] = []  # the nodes after which the second run depends on the first
        self._second_run = False
        self._unit: Unit | None = None
        self._read_weights: dict[str, None] = {}
        self._saved = weakref.WeakKeyDictionary[UntypedStorage, None]()
        self._region: tuple[object, int] = None, 0  # the last checkpoint around a call, and what it has saved
        self._is_repeatable = True
        self._changed: dict[tuple[int, str], str] = {}  # plain attributes, and the unit that changed each
        self._protected: set[str] = set()
        self._watched_classes: set[type] = set()

    def before_node(self) -> None:
        self._nodes += 1
        self.callers.update(frame.f_code for frame, _ in traceback.walk_stack(None))
        self.scratch.look()

    def glue_reads(self, tensor: Tensor, value: Value | None) -> None:
        if value is not None:
            if value.microbatch == 0 and self._second_run:
                self.scratch.carried.add(value.id)
                self._remembering.append(self._nodes)
        elif (mark := self._marks.get(tensor)) is not None and id(tensor) not in self._context.weights.names:
            self.to_open.add(mark.unit)

    def begin_second_run(self) -> None:
        self._second_run, self._nodes = True, 0
        self._saved.clear()

    def execute(self, call: Call, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, tuple[str, ...]]:
        meter = Meter(self._context.weights, self._saved, self._machine)
        self._read_weights, self._is_repeatable = {}, True
        self._compare_inputs(call)
        if call.unit is not None:
            result, usage = self._execute_unit(call.unit, call, meter, args, kwargs)
        else:
            with meter.measuring():
                if call.operation is None:
                    with _Inside(self._see, self._protect):
                        result = meter.run_kernel(call.function, args, kwargs)
                else:
                    result = call.function(*args, **kwargs)
            usage = self._usage(call, meter, Arguments(args, kwargs).tensors, result)
        return result, usage, tuple(self._read_weights)

    def _usage(self, call: Call, meter: Meter, arguments: list[Tensor], result: Any) -> Usage:
        weights = self._context.weights
        used = [weights.tensors[name] for name in {*call.weights, *self._read_weights}]
        trainable = sum(size_in_bytes(weight) for weight in used if weight.requires_grad)
        cost = meter.cost(
            trainable,
            any(tensor.requires_grad for tensor in Arguments((result,), {}).tensors) and torch.is_grad_enabled(),
            any(value.tensor.requires_grad for value in call.reads),
        )
        given: dict[Hashable, Tensor] = {}
        sizes: dict[Hashable, int] = {}
        for tensor, original, value in zip(arguments, call.arguments.tensors, call.values):
            if value is not None:
                given[value.id] = tensor
            elif id(original) not in weights.names and not original.is_nested:
                # Every rank computes its own, such as a mask. The calls of a stage are likely to share it.
                given[key := (tuple(original.shape), str(original.dtype))], sizes[key] = tensor, bytes_of([original])
        usage = meter.usage(cost, trainable, given, result)
        usage = usage._replace(sizes=sizes, is_repeatable=usage.is_repeatable and self._is_repeatable)
        if (region := internals.checkpoint_region()) is None:
            return usage
        # Only the region's arguments are kept, and all of it runs again at once.
        inner, saved = (self._region[1], ()) if region is self._region[0] else (0, usage.given)
        self._region = region, inner + meter.saved
        return usage._replace(
            cost=replace(cost, activation=0), inner=inner + usage.inner, saved=saved, is_recomputed=True
        )

    def _compare_inputs(self, call: Call) -> None:
        """Both runs get the same batch and seeds, so any other input comes from state that the first run left."""
        names = self._context.weights.names
        everywhere = [
            each for each, value in zip(call.arguments.tensors, call.values) if value is None and id(each) not in names
        ]
        inputs = call.name, call.signature[3], [repr(each.detach().sum().item()) for each in everywhere]
        if not self._second_run:
            self._first_inputs.append(inputs)
        elif not self._first_inputs or self._first_inputs.popleft() != inputs:
            # Plain state that reaches the loss may have been read at any earlier point of the step.
            reaches_loss = torch.is_grad_enabled() and any(value.tensor.requires_grad for value in call.reads)
            is_plain = all(value.microbatch for value in call.reads)
            is_write = call.operation is not None and call.operation.writes_first_argument
            self._remembering.append(0 if reaches_loss and is_plain and not is_write else self._nodes)

    def memory(self, slots: list[scratch.Slot]) -> tuple[bool, bool, bool]:
        """Whether the step reads what its last run left, does so before its last stage, and adds to it before then."""
        is_early = any(nodes < self._nodes for nodes in self._remembering)
        return bool(self._remembering), is_early, self.scratch.accumulates_midway(slots)

    def watch_logging(self) -> None:
        """A value that is logged from inside a unit would be logged on one rank only."""

        def noting(log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._unit is not None:
                self.to_open.add(self._unit.name)
            return log(*args, **kwargs)

        for module in self._root.modules():
            if callable(log := vars(module).get("log")):
                self.exits.enter_context(replaced(module, "log", partial(noting, log)))

    def _execute_unit(self, unit: Unit, call: Call, meter: Meter, args: tuple, kwargs: dict) -> tuple[Any, Usage]:
        self._unit, self._calls = unit, self._calls + 1
        given = Arguments(args, kwargs)
        originals = {id(each): each for each in given.tensors if id(each) not in self._context.weights.names}
        copies = {key: self._mark(tensor.clone(), from_input=True) for key, tensor in originals.items()}
        args, kwargs = replace_tensors((args, kwargs), lambda tensor: copies.get(id(tensor), tensor))
        before, versions = Arguments(args, kwargs), {key: internals.version(copy) for key, copy in copies.items()}
        attributes, draws = _plain_attributes(unit.module), host_state()
        others = _tensor_attributes(unit.module)
        outer = self._outer_state()
        try:
            with meter.measuring(), meter.watching_kernels(), _Inside(self._see, self._protect):
                result = call.function(*args, **kwargs)
        except PlaceholderError:
            self.to_open.add(unit.name)
            raise
        finally:
            self._unit = None
        self._is_repeatable &= not any(map(internals.forward_hooks, unit.module.modules()))
        if outer.has_changed:
            self.collecting.add(unit.name)
        usage = self._usage(call, meter, before.tensors, result)
        self.draws_in_units |= host_state() != draws
        self._watch_changed_attributes(unit, attributes, others)
        after = Arguments(args, kwargs)
        if not scratch.identical(before.tensors, after.tensors) or before.plain != after.plain:
            self.to_open.add(unit.name)
        for key, copy in copies.items():
            if internals.version(copy) != versions[key]:
                originals[key].copy_(copy)
        try:
            structure, tensors = take_apart(result, given.objects)
        except Exception:
            self.to_open.add(unit.name)
            raise
        handed_back = {id(copy): originals[key] for key, copy in copies.items()}
        outputs = [handed_back[id(each)] if id(each) in handed_back else each.clone() for each in tensors]
        return put_together(structure, outputs, given.objects), usage

    def _protect(self, target: Tensor) -> None:
        """A unit may write to its own parameters, as a codebook does. The probe must put them back."""
        weights = self._context.weights
        for name in self._unit.weights if self._unit else ():
            weight = weights.tensors[name]
            if name not in self._protected and weights.is_parameter(name) and internals.shares_storage(weight, target):
                self._protected.add(name)
                self._is_repeatable = False
                self.exits.callback(setattr, weight, "data", weight.detach().clone())

    def _mark(self, tensor: Tensor, from_input: bool) -> Tensor:
        if self._unit is not None:
            self._marks[tensor] = _Mark(self._unit.name, self._calls, from_input)
        return tensor

    def _see(self, operation: Any, tensors: list[Tensor], result: Any) -> None:
        from_input, unit = False, self._unit
        is_query = operation.asks_shape or operation.asks_device
        if operation.name in _USING_A_TEMPLATE:
            tensors = tensors[:1]
        for tensor in tensors:
            if (weight := self._context.weights.names.get(id(tensor))) is not None:
                if not is_query:
                    self._read_weights[weight] = None
            elif (mark := self._marks.get(tensor)) is not None:
                from_input |= mark.from_input
                is_foreign = unit is None or (mark.unit != unit.name and tensor.requires_grad)
                if mark.call != self._calls and (mark.from_input or is_foreign):
                    self.to_open.add(mark.unit)
            elif unit is not None and not is_query and self._context.values.find(tensor) is not None:
                self.to_open.add(unit.name)
        written = tensors[:1] if operation.writes_first_argument else []
        made = [each for each in Arguments((result,), {}).tensors if not any(each is given for given in tensors)]
        for tensor in made + [*written, *map(internals.view_base, written)] * from_input:
            if id(tensor) not in self._context.weights.names:
                self._mark(tensor, from_input)

    def _watch_changed_attributes(
        self, unit: Unit, before: dict[tuple[nn.Module, str], str], others: dict[nn.Module, list[Any]]
    ) -> None:
        """A number that a unit leaves in an attribute is right on its rank only, so glue must not read it."""
        changed = [key for key, now in _plain_attributes(unit.module).items() if before.get(key) != now]
        if changed and unit.weights:
            paths, now = {part: path for path, part in self._root.named_modules()}, _tensor_attributes(unit.module)
            # A number that changes along with a tensor may describe a cache, which other ranks do not have.
            alone = [(part, name) for part, name in changed if scratch.identical(others.get(part), now[part])]
            self.notes.update((unit.weights[0], paths[part], name) for part, name in alone if part in paths)
        if slots := self.scratch.look():
            outside = {id(vars(module)): module for module in set(self._root.modules()) - set(unit.module.modules())}
            changed += [(outside[id(slot.holder)], slot.key) for slot in slots if id(slot.holder) in outside]
        for module, name in changed:
            self._changed[id(module), name] = unit.name
            if type(module) not in self._watched_classes:
                self._watched_classes.add(type(module))
                self.exits.enter_context(_reads_reported(type(module), self._attribute_read))

    def _attribute_read(self, module: nn.Module, name: str) -> None:
        if self._unit is None and (unit := self._changed.get((id(module), name))) is not None:
            self.to_open.add(unit)

    def suspects(self) -> set[str]:
        """The units that left something behind, and so may be why the step failed."""
        left = {mark.unit for tensor, mark in self._marks.items() if mark.from_input or tensor.requires_grad}
        return left | set(self._changed.values())

    def note_kept(self) -> None:
        """Call when the step has ended and its graph is gone. What is still there, the module has kept."""
        del self.scratch
        if self._keepers():
            gc.collect()
            self.to_open |= self._keepers()

    def _keepers(self) -> set[str]:
        buffers = {id(buffer) for buffer in self._root.buffers()}
        return {mark.unit for tensor, mark in self._marks.items() if mark.from_input and id(tensor) not in buffers}


def _plain_attributes(unit: nn.Module) -> dict[tuple[nn.Module, str], str]:
    """The numbers, and lists and dicts of numbers, that a unit and its children have."""
    found = {}
    for module in unit.modules():
        for name, value in vars(module).items():
            items = scratch.contents(value) if isinstance(value, (list, dict)) and value else [value]
            if name != "training" and all(isinstance(item, (Number, str)) for item in items or ()):
                found[module, name] = repr(items)
    return found


def _tensor_attributes(unit: nn.Module) -> dict[nn.Module, list[Any]]:
    """The tensors that a unit and its children have in attributes and buffers."""
    return {part: Arguments([list(vars(part).values())], {}).tensors for part in unit.modules()}


def state_of(unit: nn.Module) -> object:
    """Changes when a unit notes something outside its parameters and buffers, as far as that can be seen."""

    def digest(value: Any, depth: int) -> object:
        if isinstance(value, Tensor):
            return id(value), value.is_inference() or internals.version(value)
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        if isinstance(value, (Number, str, nn.Module)) or callable(value) or not depth:
            return repr(value) if isinstance(value, (Number, str)) else None
        if hasattr(value, "getstate") or hasattr(value, "bit_generator") or hasattr(value, "get_state"):
            return object()  # a generator of Python or NumPy, which may have drawn
        items = scratch.contents(value) if isinstance(value, (list, dict, set, deque)) else None
        items = list(getattr(value, "__dict__", {}).values()) if items is None else list(items)
        return id(value), len(items), [digest(each, depth - 1) for each in items[:_MOST_ITEMS]]

    return [
        {name: digest(value, 2) for name, value in vars(module).items() if name not in _MODULE_ATTRIBUTES}
        for module in unit.modules()
    ]


def _reads_reported(kind: type, report: Callable[[Any, str], None]) -> AbstractContextManager:
    original: Any = kind.__getattribute__

    def get(module: Any, name: str) -> Any:
        report(module, name)
        return original(module, name)

    return replaced(kind, "__getattribute__", get)
