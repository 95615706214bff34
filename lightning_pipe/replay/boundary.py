"""Where one microbatch's tensors and gradients cross from stage to stage.

Each stage has a graph of its own. A tensor leaves its origin through an *export*, and enters a later stage through an
*arrival*, whose gradient is carried back along the stages until it meets the export.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from lightning_pipe.compat import internals
from lightning_pipe.replay.autograd_functions import native_apply
from lightning_pipe.replay.placeholder import Spec, placeholder, spec_of
from lightning_pipe.replay.tape import ValueId
from lightning_pipe.replay.values import Value, Values

if TYPE_CHECKING:
    from lightning_pipe.replay.program import Program


class Parcel(NamedTuple):
    """A tensor on its way to another stage."""

    id: ValueId
    origin: int
    differentiable: bool
    tensor: Tensor


def loan_id(microbatch: int, weight: str) -> ValueId:
    return microbatch, (weight, -1, 0)


class _Arrival(torch.autograd.Function):
    """Unlike a leaf, its result may be written in place, and the graph does not keep it alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, parcel: Parcel, gradients: dict[ValueId, Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.destination = gradients, parcel.id
        return parcel.tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            gradients, identity = ctx.destination
            gradients[identity] = gradients[identity] + gradient if identity in gradients else gradient
        return None, None, None


_apply_arrival = native_apply(_Arrival)


class Boundary:
    def __init__(self, microbatch: int, values: Values, anchor: Tensor) -> None:
        self.inbox: dict[ValueId, Parcel] = {}
        self.gradients: dict[ValueId, Tensor] = {}
        self.roots: list[tuple[int, ValueId, int, Spec]] = []  # of the backward pass, those that this rank made
        self.program: Program | None = None
        self._microbatch = microbatch
        self._values = values
        self._anchor = anchor
        self._exports: dict[int, dict[ValueId, GradientEdge]] = {}
        self._arrivals: dict[int, list[Node]] = {}

    def arrive(self, parcel: Parcel, stage: int) -> Tensor:
        """The parcel's tensor, as an input of this stage's graph."""
        if not parcel.differentiable:
            return parcel.tensor
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.arrive(parcel, stage)
        tensor = _apply_arrival(self._anchor, parcel, self.gradients)
        self._arrivals.setdefault(stage, []).append(tensor.grad_fn)
        if self.program is not None:
            self.program.arrived(parcel, stage, tensor)
        return tensor

    def deliver(self, stage: int) -> list[Value]:
        """Give the parcels that replay has not put in place to the values that wait for them."""
        delivered = []
        for identity, parcel in list(self.inbox.items()):
            if (value := self._values.by_id.get(identity)) is not None:
                del self.inbox[identity]
                if not value.real:
                    value.override = self.arrive(parcel, stage)
                    value.real, value.exported, value.graph_stage = True, True, stage
                delivered.append(value)
        return delivered

    def use(self, value: Value, stage: int) -> Tensor:
        """The value's tensor for a call of this stage, cut off from the graph of an earlier stage of this rank."""
        tensor = value.tensor
        value.was_read = True
        if value.graph_stage != stage and self._is_differentiable(value):
            tensor = value.override = self.arrive(self.pack(value), stage)
            value.graph_stage = stage
        return tensor

    def _is_differentiable(self, value: Value) -> bool:
        tensor = value.tensor
        if not tensor.requires_grad or value.microbatch != self._microbatch:
            return False
        # A view taken under no_grad claims to require a gradient, but has no graph.
        return tensor.grad_fn is not None or internals.view_base(tensor) is tensor

    def pack(self, value: Value) -> Parcel:
        tensor = value.tensor
        differentiable = self._is_differentiable(value)
        if differentiable and not value.exported:
            value.exported = True
            self.export(value.id, tensor, value.origin)
        parcel = Parcel(value.id, value.origin, differentiable, tensor.detach())
        if self.program is not None:
            self.program.derived(Tensor.detach, tensor, parcel.tensor)
        return parcel

    def export(self, identity: ValueId, tensor: Tensor, stage: int) -> None:
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.export(identity, tensor, stage)
        self._exports.setdefault(stage, {})[identity] = get_gradient_edge(tensor)
        if self.program is not None:
            self.program.exported(identity, tensor, stage)

    def release(self, sent: Iterable[Value], device: torch.device, is_spent: Callable[[Value], bool]) -> None:
        """Free the storage of sent tensors, which the suspended step would otherwise hold until its end."""
        for value in sent:
            handle = value()
            if value.was_read or value.override is not None or value.aliases or value.storage or value.weight:
                continue
            if type(handle) is Tensor and handle.grad_fn and not internals.held_by_torch(handle) and is_spent(value):
                internals.become(handle, placeholder(spec_of(handle), device))
                value.real = False
                if self.program is not None:
                    self.program.released(handle)

    def seed(self, stage: int, gradients: Mapping[int, float | Tensor], device: torch.device) -> None:
        """Start this stage's backward at the roots that it made. `gradients` goes by their positions."""
        waiting = self.gradients
        for position, identity, origin, (shape, dtype, on_cpu, _) in self.roots:
            given = gradients.get(position, 0.0)
            if origin != stage or not (isinstance(given, Tensor) or given):
                continue
            if isinstance(given, Tensor):
                gradient = torch.empty(shape, dtype=dtype, device="cpu" if on_cpu else device).copy_(given)
            else:
                gradient = torch.full(shape, given, dtype=dtype, device="cpu" if on_cpu else device)
            waiting[identity] = waiting[identity] + gradient if identity in waiting else gradient

    def backward_inputs(self, stage: int, keep: bool = False) -> tuple[list[GradientEdge], list[Tensor], list[Node]]:
        """The roots of this stage's backward, their gradients, and its arrivals, whose nodes may have been freed."""
        exports = self._exports.get(stage, {}) if keep else self._exports.pop(stage, {})
        reached = [identity for identity in exports if identity in self.gradients]
        gradients = [self.gradients.pop(identity) for identity in reached]
        return [exports[identity] for identity in reached], gradients, self._arrivals.pop(stage, [])
