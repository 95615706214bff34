"""Writes down all that this rank computes for one microbatch, the *leader*, so that like microbatches can repeat it.

A step that starts from the same state, and learns the same shapes and plain values from each call, makes the same
calls. So a repeat needs no Python of the step, and no tape: it only checks what each of its calls gives. Whatever
reaches a call other than by its arguments and torch's settings is a flaw, and then every microbatch runs the step.
"""

import contextvars
import gc
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from itertools import count
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_pipe.compat import internals
from lightning_pipe.compat.autograd import transforms_active
from lightning_pipe.replay.boundary import Boundary, Parcel
from lightning_pipe.replay.call import BatchContext, Call, Halt
from lightning_pipe.replay.coroutine import read_settings
from lightning_pipe.replay.placeholder import spec_of
from lightning_pipe.replay.repeat import INERT, Expected, Instruction, Register, Repeat, results_of, with_variables
from lightning_pipe.replay.scratch import ABSENT, identical
from lightning_pipe.replay.structure import take_apart
from lightning_pipe.replay.tape import ValueId
from lightning_pipe.replay.weights import Unit
from lightning_pipe.tree import Arguments

REST = -1  # in place of a stage: the part of the step that a rank replays after its last one
_NOT_STATE = (type, Tensor, nn.Module, ModuleType, FunctionType, MethodType)


class Unrepeatable(Halt):
    """Microbatches that were to repeat their leader must run the step themselves."""


class Lookout(Protocol):
    """Knows the state that a unit can read, besides its arguments."""

    def is_disturbed(self, unit: Unit) -> bool:
        """Whether it has changed since the batch began, or since the unit was last noted."""

    def note(self, unit: Unit) -> None: ...


class Program:
    """`inputs` has the tensors of the leader and of its repeats. `leaving` gives what a step's output has."""

    def __init__(
        self,
        context: BatchContext,
        leader: int,
        inputs: Mapping[int, Sequence[Tensor]],
        leaving: Callable[[Any], Iterable[Any]],
        lookout: Lookout,
        confirmed: set[Hashable] | None,
    ) -> None:
        self.leader, self.inputs = leader, inputs
        self.flaw: str | None = None
        self.parts: dict[int, list[Instruction]] = {}  # by stage
        self.outlines: set[Hashable] = set()  # with `confirmed` given, each must be among those
        self.repeats: dict[int, Repeat] = {}
        self._context, self._leaving, self._confirmed = context, leaving, confirmed
        self._lookout, self._variables = lookout, contextvars.copy_context()
        self._with_units: set[int] = set()  # the parts that run code of the user's
        self._stage = 0
        self._instructions: list[Instruction] = []
        self._names: list[str] = []
        self._numbers = count()
        self._registers: dict[int, tuple[Register, weakref.ref]] = {}  # by id
        self._constants: dict[int, tuple[Tensor, int]] = {}  # by id, with their versions
        self._objects: dict[int, list[Any]] = {}  # by id, what each held after the last call that was given it
        self._settings: list[Any] | None = None
        self._hooks = RemovableHandle.next_id
        for tensor in inputs[leader]:
            self._new(tensor)

    def refuse(self, flaw: str) -> None:
        self.flaw = self.flaw or flaw

    def close(self) -> None:
        self._registers, self._constants, self._objects, self.parts, self._instructions = {}, {}, {}, {}, []

    def new_repeat(self, microbatch: int, seed: int, leaders: Boundary) -> Repeat:
        context = self._context
        boundary = Boundary(microbatch, context.values, context.anchor)
        boundary.roots = leaders.roots
        self.repeats[microbatch] = Repeat(microbatch, context, boundary, self.inputs[microbatch], seed)
        return self.repeats[microbatch]

    def perform(self, repeat: Repeat, stage: int) -> bool:
        """Whether the repeat has got through this part. Its errors are left for the step itself to raise."""
        if not self.flaw:
            if has_units := stage in self._with_units:
                self._context.shadow.catch_up()
            try:
                repeat.perform(self.parts[stage])
            except (Exception, Halt) as error:
                self.refuse(f"a repeat has met {error!r}")
            if has_units:
                if self._context.shadow.has_drawn():
                    self.refuse("a submodule draws from Python's or NumPy's generator")
                if self._context.scratch.put_back():
                    self.refuse("a submodule changes state that the step may read")
        if self.flaw and stage == REST:  # its loss is known by now, and the backward pass must not miss it
            repeat.perform([each for each in self.parts[stage] if each[0] is Repeat.export])
            repeat.keep([])
        return not self.flaw

    def register_of(self, item: object) -> Register | None:
        return self._registers.get(id(item), (None,))[0]

    def _new(self, item: object) -> Register:
        register = Register(next(self._numbers))
        self._registers[id(item)] = register, weakref.ref(item, partial(self._free, id(item)))
        return register

    def _free(self, address: int, _: object = None) -> None:
        """Repeats let go of a tensor where the leader did."""
        self._objects.pop(address, None)
        if (known := self._registers.pop(address, None)) is not None:
            self._add(Repeat.drop, known[0])

    def _add(self, method: Callable[..., None], *operands: Any) -> None:
        self._instructions.append((method, operands))

    def _known(self, tensor: Tensor) -> Register | None:
        if (register := self.register_of(tensor)) is None:
            self.refuse("a tensor was made out of sight")
        return register

    def begin(self, stage: int, received: Sequence[Tensor] = ()) -> None:
        self._instructions = self.parts[stage] = []
        self._names, self._settings, self._stage = [f"{stage}"], None, stage
        self._hooks = RemovableHandle.next_id
        self._add(Repeat.receive, list(map(self._new, received)))

    def end(self, sent: Sequence[Tensor] = ()) -> None:
        self._add(Repeat.send, list(map(self._known, sent)))
        self._check_hooks()
        if any(internals.version(tensor) != version for tensor, version in self._constants.values()):
            self.refuse("the step writes to a tensor that all microbatches would share")
        self.outlines.add(outline := tuple(self._names))
        if self._confirmed is not None and outline not in self._confirmed:
            self.refuse("the step makes calls that have not been tried as a repeat")

    def finish(self, output: Any) -> None:
        """The leader's step has returned."""
        if self._objects:
            self.refuse("a submodule is given an object that outlasts the step")
        values, kept = self._context.values, []
        for item in self._leaving(output):
            if not isinstance(item, Tensor):
                if not _is_inert(item) and any(map(self._is_leaders, [item, *_held_by(item)])):
                    self.refuse(f"the step leaves a {type(item).__name__} that holds its tensors")
            elif (value := values.find(item)) is not None and value() is not item:
                self.refuse("the step leaves a view of a tensor that a stage has written to")
            elif value is None or value.real:
                kept.append(self.register_of(item if value is None else value.tensor))
        self._add(Repeat.keep, [register for register in kept if register is not None])

    def _is_leaders(self, item: object) -> bool:
        if isinstance(item, Tensor):
            return id(item) in self._registers or self._context.values.find(item) is not None
        return isinstance(item, FunctionType) and not _is_inert(item)

    def _check_hooks(self) -> None:
        if self._hooks != RemovableHandle.next_id:
            self.refuse("the step registers a hook")

    def make(self, call: Call, args: tuple, kwargs: dict[str, Any], perform: Callable[[], Any]) -> Any:
        """`args` and `kwargs` are those of the call, with the tensors that this stage uses for its values."""
        if self.flaw:
            return perform()
        function, operands, leaves = call.function, args, None
        if call.operation is None:
            now = contextvars.copy_context()
            if changed := {key: value for key, value in now.items() if self._variables.get(key, ABSENT) is not value}:
                function, operands = partial(with_variables, function), (changed, *args)
            leaves = Arguments(operands, kwargs)
        given = self._before(call, operands, kwargs)
        versions = [] if leaves is None else list(map(internals.version, leaves.tensors))
        try:
            result = perform()
        except Exception:
            self.refuse("a call raises an error")
            raise
        self._hooks = RemovableHandle.next_id
        unwritten: list[Register | Tensor] = []
        if leaves is not None:
            self._after_unit(call, leaves, Arguments(operands, kwargs))
            pairs = zip(leaves.tensors, versions)
            unwritten = [self._template(tensor) for tensor, before in pairs if internals.version(tensor) == before]
        elif not isinstance(result, Tensor) and _has_objects(Arguments([result], {})):
            self.refuse(f"`{call.name}` gives an object")
        if not self.flaw:
            structure, tensors = results_of(result, operands, kwargs)
            expected = list(map(self._expected, tensors))
            self._add(Repeat.call, function, given, structure, expected, unwritten, call.tracked)
        return result

    def _before(self, call: Call, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._check_hooks()
        outer = self._context.surroundings
        around = internals.function_mode_count(), internals.top_saved_tensor_hooks()
        if around != (outer.function_modes, outer.saved_tensor_hooks) or transforms_active():
            self.refuse("a call is made inside a checkpoint, a mode or a transform")
        if call.operation is None:
            self._with_units.add(self._stage)
            if not self._context.scratch.is_as_found() or (call.unit and self._lookout.is_disturbed(call.unit)):
                self.refuse("the step changes state before it calls a submodule")
        elif _has_objects(call.arguments):
            self.refuse(f"`{call.name}` is given an object")
        if call.tracked:
            self._names.append(call.name)
        if (settings := read_settings()) != self._settings:
            self._settings = settings
            self._add(Repeat.set, settings)
        return None if self.flaw else self._template((args, kwargs))

    def _after_unit(self, call: Call, before: Arguments, after: Arguments) -> None:
        if call.unit is not None:
            self._lookout.note(call.unit)
        if before.plain != after.plain or not identical(before.tensors + before.objects, after.tensors + after.objects):
            self.refuse("a submodule changes a list or a dict that it is given")
        self._objects |= {id(each): _held_by(each) for each in before.objects if id(each) in self._objects}

    def _expected(self, tensor: Tensor) -> Expected:
        if id(tensor) in self._registers or id(tensor) in self._constants:
            return Expected(self._template(tensor), None)
        if tensor.is_nested:
            self.refuse("a tensor is nested")
        return Expected(self._new(tensor), None if tensor.is_nested else spec_of(tensor))

    def _template(self, item: Any) -> Any:
        kind = type(item)
        if kind in INERT:
            return item
        if kind is tuple or kind is list:
            return kind(map(self._template, item))
        if kind is dict:
            return {key: self._template(each) for key, each in item.items()}
        if not isinstance(item, Tensor):
            return item if _is_inert(item) else self._object(item)
        if (register := self.register_of(item)) is not None:
            return register
        if item.grad_fn is not None or self._context.values.find(item) is not None:
            return self._known(item)
        self._constants.setdefault(id(item), (item, internals.version(item)))
        return item

    def _object(self, item: Any) -> Register | None:
        """Each repeat gets a copy of it as it was at first. That is right if only submodules change it."""
        if id(item) in self._objects:
            if not identical(self._objects[id(item)], _held_by(item)):
                self.refuse("the step changes an object between two submodules that are given it")
            return self.register_of(item)
        try:
            if callable(item) or not identical(Arguments([item], {}).objects, [item]):
                raise TypeError
            structure, tensors = take_apart(item)
            self._add(Repeat.build, structure, self._template(tensors), register := self._new(item))
        except Exception:  # pickling runs the class's own code
            self.refuse(f"a call is given a {type(item).__name__}")
            return None
        self._objects[id(item)] = _held_by(item)
        self._names.append(type(item).__name__)  # only the step's end shows whether it is the microbatch's own
        return register

    def derived(self, function: Callable[[Tensor], Tensor], source: Tensor, result: Tensor) -> None:
        if (register := self._known(source)) is not None:
            self._add(Repeat.derive, function, register, self._new(result))

    def arrived(self, parcel: Parcel, stage: int, result: Tensor) -> None:
        if (register := self._known(parcel.tensor)) is not None:
            self._add(Repeat.arrive, parcel[:3], stage, register, self._new(result))

    def exported(self, identity: ValueId, tensor: Tensor, stage: int) -> None:
        if (register := self._known(tensor)) is not None:
            self._add(Repeat.export, identity, stage, register)

    def released(self, tensor: Tensor) -> None:
        self._free(id(tensor))


def _has_objects(leaves: Arguments) -> bool:
    return not all(map(_is_inert, leaves.objects))


def _is_inert(item: object) -> bool:
    """A function that is made inside another may hold a microbatch's tensors."""
    if isinstance(item, (FunctionType, type)):
        return "<locals>" not in item.__qualname__
    if isinstance(item, slice):
        return all(map(_is_inert, (item.start, item.stop, item.step)))
    return type(item) in INERT or isinstance(item, Enum)


def _held_by(item: object) -> list[Any]:
    """All that an object leads to, short of tensors, modules and code."""
    found: list[Any] = []
    level, seen = [item], {id(item)}
    while level:
        found += (members := gc.get_referents(*level))
        new = {id(each): each for each in members if type(each) not in INERT and not isinstance(each, _NOT_STATE)}
        level = [each for address, each in new.items() if address not in seen]
        seen.update(new)
    return found
