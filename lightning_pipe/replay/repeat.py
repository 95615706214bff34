"""A microbatch that does not run the step, but makes the calls that this rank has made for an earlier one."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pipe.compat.internals import version
from lightning_pipe.replay.boundary import Boundary, Parcel
from lightning_pipe.replay.call import BatchContext, Call
from lightning_pipe.replay.coroutine import change_settings, read_settings
from lightning_pipe.replay.placeholder import spec_of
from lightning_pipe.replay.randomness import TorchStream
from lightning_pipe.replay.structure import put_together, take_apart
from lightning_pipe.tree import PLAIN, Arguments

# Values that no call can change.
INERT = PLAIN | {
    float, complex, bytes, range, type(...), torch.Size, torch.device, torch.layout, torch.memory_format,
}  # fmt: skip
# A method of `Repeat`, and its arguments.
Instruction = tuple[Callable[..., None], tuple[Any, ...]]


class Register(int):
    """Stands for a tensor or an object of which each microbatch has its own."""

    __slots__ = ()


class Expected(NamedTuple):
    """A tensor among a call's results, as far as the step's Python could tell it from another."""

    place: Register | Tensor
    spec: Any  # None if it is not new, but the one in that place


class Unlike(Exception):
    """A call gives what might have sent the step another way."""


def results_of(result: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[bytes | None, list[Tensor]]:
    return (None, [result]) if isinstance(result, Tensor) else take_apart(result, Arguments(args, kwargs).objects)


def with_variables(function: Callable, variables: dict[ContextVar, Any], /, *args: Any, **kwargs: Any) -> Any:
    context = copy_context()
    for variable, value in variables.items():
        context.run(variable.set, value)
    return context.run(function, *args, **kwargs)


class Repeat:
    def __init__(
        self, microbatch: int, context: BatchContext, boundary: Boundary, inputs: Sequence[Tensor], seed: int
    ) -> None:
        self.microbatch, self.ranks, self.boundary = microbatch, context.route.ranks, boundary
        self.registers: dict[int, Any] = dict(enumerate(inputs))
        self.carried: Sequence[Tensor] = ()  # what has come from the stage before, or goes to the next
        self.has_ended = self.has_failed = False
        self.draws = TorchStream(seed, context.device)
        self._context = context

    def perform(self, instructions: Sequence[Instruction]) -> None:
        outer = read_settings()
        try:
            for method, operands in instructions:
                method(self, *operands)
        finally:
            self.set(outer)

    def _filled(self, item: Any) -> Any:
        kind = type(item)
        if kind is Register:
            return self.registers[item]
        if kind is tuple or kind is list:
            return kind([each if type(each) in INERT else self._filled(each) for each in item])
        if kind is dict:
            return {key: each if type(each) in INERT else self._filled(each) for key, each in item.items()}
        return item

    def call(
        self, function: Callable, given: Any, structure: Any, expected: list[Expected], unwritten: list, is_taped: bool
    ) -> None:
        """`unwritten` are the tensors that a unit was given and has left as they were."""
        unwritten = unwritten and self._filled(unwritten)
        versions = list(map(version, unwritten))
        args, kwargs = self._filled(given[0]), given[1] and self._filled(given[1])
        if is_taped and (observer := self._context.observer) is not None:
            result = observer.execute(Call(self._context, "", function, (), {}), args, kwargs)[0]
        else:
            result = function(*args, **kwargs)
        found, tensors = results_of(result, args, kwargs)
        if found != structure or versions != list(map(version, unwritten)):
            raise Unlike
        for tensor, (place, spec) in zip(tensors, expected):
            if spec is None:
                if tensor is not self._filled(place):
                    raise Unlike
            elif spec_of(tensor) != spec:
                raise Unlike
            else:
                self.registers[place] = tensor  # type: ignore[index]

    def derive(self, function: Callable[[Tensor], Tensor], source: Register, target: Register) -> None:
        self.registers[target] = function(self.registers[source])

    def build(self, structure: bytes, tensors: list[Any], target: Register) -> None:
        self.registers[target] = put_together(structure, self._filled(tensors))

    def set(self, settings: list[Any]) -> None:
        change_settings(read_settings(), settings)

    def drop(self, register: Register) -> None:
        self.registers.pop(register, None)

    def keep(self, kept: Sequence[Register]) -> None:
        self.registers = {each: self.registers[each].detach() for each in kept}
        self.has_ended = True

    def receive(self, targets: Sequence[Register]) -> None:
        self.registers.update(zip(targets, self.carried))
        self.carried = ()

    def send(self, sources: list[Register]) -> None:
        self.carried = self._filled(sources)

    def arrive(self, label: tuple, stage: int, source: Register, target: Register) -> None:
        self.registers[target] = self.boundary.arrive(Parcel._make((*label, self.registers[source])), stage)

    def export(self, identity: Any, stage: int, source: Register) -> None:
        self.boundary.export(identity, self.registers[source], stage)
