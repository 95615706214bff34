"""One call made by the step's glue, and what all runs of a batch share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_pipe.replay.coroutine import Surroundings
from lightning_pipe.replay.operations import Operation
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.scratch import Scratch
from lightning_pipe.replay.structure import Arguments
from lightning_pipe.replay.tape import Signature
from lightning_pipe.replay.values import Value, Values
from lightning_pipe.replay.weights import Unit, Weights


class Observer(Protocol):
    """The probe's view of a run."""

    def before_node(self) -> None: ...

    def glue_reads(self, tensor: Tensor, value: Value | None) -> None: ...

    def execute(self, call: "Call", args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, tuple[str, ...]]:
        """Make the call. Returns its result, its cost and the weights that it read."""


@dataclass
class BatchContext:
    weights: Weights
    units: Mapping[str, Unit]
    route: Route
    device: torch.device
    scratch: Scratch
    loss_of: Callable[[Any], Tensor | None]
    # Whether to look, after each unit, for draws from Python's and NumPy's generators.
    watch_draws: bool = False
    observer: Observer | None = None
    values: Values = field(default_factory=Values)
    surroundings: Surroundings = field(default_factory=Surroundings)
    anchor: Tensor = field(default_factory=lambda: torch.zeros((), device="cpu", requires_grad=True))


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
        self.values = [context.values.find(tensor) for tensor in arguments.tensors]
        self.reads: list[Value] = []
        self.tracked = operation is None or operation.random
        given, shapes = [], []
        for tensor, value in zip(arguments.tensors, self.values):
            if context.observer is not None:
                context.observer.glue_reads(tensor, value)
            if value is not None:
                self.reads.append(value)
            elif (weight := context.weights.names.get(id(tensor))) is not None:
                given.append(weight)
            else:
                self.tracked |= tensor.requires_grad
                shapes.append(tuple(tensor.shape))
        self.tracked |= bool(self.reads or given)
        self.weights = (unit.weights if unit else ()) + tuple(given)
        self.signature: Signature = (
            name,
            tuple([value.id for value in self.reads]),
            tuple(given),
            (*arguments.plain, *shapes),
        )

    @property
    def is_node(self) -> bool:
        return self.operation is None or bool(self.weights)
