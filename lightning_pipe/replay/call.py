"""One call made by the step's glue, and what all runs of a batch share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_pipe.replay.coroutine import Ambience
from lightning_pipe.replay.operations import Operation
from lightning_pipe.replay.randomness import HostShadow
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.scratch import Scratch
from lightning_pipe.replay.tape import Key, Signature
from lightning_pipe.replay.values import Value, Values
from lightning_pipe.replay.weights import Unit, Weights
from lightning_pipe.tree import Arguments


class RunObserver(Protocol):
    """The probe's view of a run."""

    read_aside: set[Key]

    def before_node(self) -> None: ...

    def glue_reads(self, tensor: Tensor, value: Value | None) -> None: ...

    def execute(self, call: "Call", args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, tuple[str, ...]]:
        """Make the call. Returns its result, its cost and the weights that it read."""


Make = Callable[[Callable[..., Any], tuple, dict[str, Any]], Any]  # calls a function the way that replay needs


class GlueWitness(Protocol):
    """Sees every call of one run's glue, also those that depend on the batch alone, and decides how it is made."""

    def see(self, kind: Operation | Unit | str, function: Callable, args: tuple, kwargs: dict, make: Make) -> Any:
        """`kind` is a bare name for an autograd function or a script."""


class Halt(BaseException):
    """Ends a run on the executing rank, and so on all. It is no Exception, so that the step does not catch it."""


@dataclass
class BatchContext:
    weights: Weights
    units: Mapping[str, Unit]
    route: Route
    device: torch.device
    scratch: Scratch
    roots_of: Callable[[Any], Sequence[Tensor]]  # the tensors of a step's output that backward may start from
    # Whether to look, after each unit, for draws from Python's and NumPy's generators.
    watch_draws: bool = False
    observer: RunObserver | None = None
    hosts: Mapping[str, int] = field(default_factory=dict)  # the only rank that may make a call, by the call's name
    values: Values = field(default_factory=Values)
    surroundings: Ambience = field(default_factory=Ambience)
    anchor: Tensor = field(default_factory=lambda: torch.zeros((), device="cpu", requires_grad=True))

    @cached_property
    def shadow(self) -> HostShadow:
        return HostShadow()


class Call:
    """A torch operation, a unit, or (with neither given) an `autograd.Function`."""

    __slots__ = (
        "args", "arguments", "function", "kwargs", "name", "operation", "reads", "signature", "tracked", "unit",
        "values", "weights",
    )  # fmt: skip

    def __init__(
        self,
        context: BatchContext,
        name: str,
        function: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        operation: Operation | None = None,
        unit: Unit | None = None,
    ) -> None:
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.operation, self.unit = operation, unit
        # The memo of a deep copy holds whatever was copied before.
        self.arguments = arguments = Arguments(args[:1] if name == "__deepcopy__" else args, kwargs)
        self.values: list[Value | None] = []
        self.reads: list[Value] = []
        self.tracked = operation is None or operation.random
        identities, given, plain = [], [], arguments.plain[:]
        for tensor in arguments.tensors:
            value = context.values.find(tensor)
            self.values.append(value)
            if context.observer is not None:
                context.observer.glue_reads(tensor, value)
            if value is not None:
                self.tracked = True
                self.reads.append(value)
                identities.append(value.id)
            elif (weight := context.weights.names.get(id(tensor))) is not None:
                self.tracked = True
                given.append(weight)
            else:
                self.tracked |= tensor.requires_grad
                plain.append(tuple(tensor.shape))
        if (
            operation
            and operation.writes_first_argument
            and self.values
            and (first := self.values[0])
            and first.view_of
        ):
            self.reads.append(first.view_of[0])
            identities.append(first.view_of[0].id)
        if name in ("to", "cuda") or "device" in kwargs:
            plain.clear()  # each rank names its own device
        self.signature: Signature = name, tuple(identities), tuple(given), tuple(plain)
        self.weights = unit.weights + self.signature[2] if unit else self.signature[2]
