"""One execution of a program on one rank: its tensors, and the forward and backward pass of each of its stages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_pipe.graph.batching import Cut
from lightning_pipe.graph.evaluate import Span, evaluate, join, microbatch_gradient, spans
from lightning_pipe.graph.ir import Node, Value, ancestors
from lightning_pipe.graph.job import Job
from lightning_pipe.runtime.backward.passes import input_backward, whole_backward
from lightning_pipe.runtime.observer import Observer
from lightning_pipe.runtime.program import Phase, Program, Stage
from lightning_pipe.runtime.stage import Binder, Instruction, perform


class _Saved(NamedTuple):
    """What a stage's backward pass needs of one forward pass: its received tensors, and its outputs' autograd edges."""

    received: list[Tensor | None]  # those that get a gradient
    sent: list[GradientEdge | None]
    kept: list[GradientEdge | None]


class Execution:
    """One execution of a program on this rank, with its tensors.

    `gradients` has, for each loss, the gradient from which its backward pass starts.
    """

    def __init__(
        self, program: Program, job: Job, gradients: Sequence[Tensor], rank: int, device: torch.device,
        observer: Observer, reentrant: bool,
    ) -> None:  # fmt: skip
        self.program, self.job, self._rank = program, job, rank
        self.binder = Binder(program, job, device, observer, reentrant)
        self._learning, graph = program.learning, program.graph
        self._sources = dict(zip(graph.leaves, job.leaves))
        self._seeds = dict(zip(graph.roots, gradients))
        self.known: dict[Value, Tensor] = {}  # whole tensors
        self.earlier_writes: dict[str, tuple[Execution, Value]] = {}  # to buffers, by the steps that share its schedule
        self._stages: dict[Stage, tuple[list[Instruction], dict[Value, Tensor]]] = {}
        self._per_microbatch: dict[Value, list[Tensor]] = {}
        self._saved: dict[tuple[Stage, int], _Saved] = {}
        self._weight_passes: dict[tuple[Stage, int], Callable[[], None]] = {}
        self._term_gradients: dict[Value, Tensor] | None = None

    def whole(self, value: Value) -> Tensor:
        """The whole batch's tensor for a value on this rank: a weight, a constant, or an earlier phase's result."""
        if (tensor := self.known.get(value)) is None:
            if value.node is not None:
                nodes = ancestors([value], self.known.__contains__)
                known = {
                    each: self.whole(each)
                    for node in nodes
                    for each in node.ins
                    if each.node is None or each in self.known
                }
                with torch.no_grad():
                    evaluate(map(self._with_numbers, nodes), known)
                return self.known.setdefault(value, known[value])
            source = self._sources.get(value, value)
            tensor = source.kept if source.weight is not None or source.holders else source.data
            if value.weight is not None and value.weight in self.earlier_writes:
                writer, written = self.earlier_writes[value.weight]
                tensor = writer.known[written]
            assert tensor is not None
            if value.weight is None or value not in self._learning:
                tensor = tensor.detach().requires_grad_(value in self._learning)
            self.known[value] = tensor
        return tensor

    def _with_numbers(self, node: Node) -> Node:
        node.numbers = self.binder.numbers(node)
        return node

    def forward(self, phase: Phase, stage: Stage, microbatch: int, received: Sequence[Tensor]) -> list[Tensor]:
        if stage not in self._stages:
            given = {each: self.whole(each) for each in stage.given}
            self._stages[stage] = self.binder.instructions(stage, phase.count, self._term_gradient), given
        instructions, given = self._stages.pop(stage) if microbatch == phase.count - 1 else self._stages[stage]
        learning, known = self._learning, dict(given)
        leaves = [each.requires_grad_() if value in learning else None for value, each in zip(stage.received, received)]
        known.update(zip(stage.received, received))
        del received, given
        perform(instructions, known, microbatch)
        torch.set_grad_enabled(True)
        sent, kept = [known[each] for each in stage.sent], [known[value] for value, _ in stage.kept]
        if phase.learns:
            self._saved[stage, microbatch] = _Saved(
                leaves,
                [_edge(each) if value in learning else None for value, each in zip(stage.sent, sent)],
                [_edge(each) if value in learning else None for (value, _), each in zip(stage.kept, kept)],
            )
        for (value, cut), tensor in zip(stage.kept, kept):
            self._keep(phase, value, cut, tensor.detach())
        return [each.detach() for each in sent]

    def _keep(self, phase: Phase, value: Value, cut: Cut | None, tensor: Tensor) -> None:
        if phase is self.program.main and tensor.dim():  # a kernel's backward pass may write over what it has saved
            tensor = tensor.clone()
        if cut is not None:
            place, results = cut.place_of(value), self._per_microbatch.setdefault(value, [])
            results.append(results[0] if results and place is None else _compact(tensor))
            if len(results) < phase.count:
                return
            tensor = join(self._per_microbatch.pop(value), place, cut.rows)
        self.known[value] = tensor.requires_grad_(value in self._learning and phase is not self.program.main)

    def begin_backward(self, phase: Phase) -> None:
        """Prepare a phase's backward pass: add the starting gradient to the `.grad` of each loss that it computed.

        The main phase does not need this, since its terms' gradients come from the linear tail.
        """
        for stage in (each for each in phase.stages if each.rank == self._rank):
            for value in (each for each, _ in stage.kept if each in self._seeds):
                tensor = self.known[value]
                tensor.grad = self._seeds[value] if tensor.grad is None else tensor.grad + self._seeds[value]

    def backward(
        self, phase: Phase, stage: Stage, microbatch: int, gradients: Sequence[Tensor | None], is_split: bool
    ) -> list[Tensor | None]:
        """Run a stage's backward pass for one microbatch, and return the gradients of the tensors that it received.

        `gradients` are for those that it sent. With `is_split`, costly weight gradients are left for a later action.
        """
        saved = self._saved.pop((stage, microbatch))
        pairs = list(zip(saved.sent, gradients))
        for (value, cut), edge in zip(stage.kept, saved.kept):
            if edge is not None and (gradient := self._gradient_of(phase, value)) is not None:
                span = spans(cut.rows, phase.count)[microbatch] if cut else Span(0, 1, 1)
                pairs.append((edge, microbatch_gradient(gradient, cut and cut.place_of(value), span)))
        roots = [edge for edge, gradient in pairs if edge is not None and gradient is not None]
        grads = [gradient for edge, gradient in pairs if edge is not None and gradient is not None]
        if not is_split:
            whole_backward(roots, grads)
        elif roots:
            inputs = [get_gradient_edge(each).node for each in saved.received if each is not None]
            is_local = phase.stages[phase.stages.index(stage) - 1].rank == stage.rank
            self._weight_passes[stage, microbatch] = input_backward(roots, grads, inputs, is_local)
        found = [None if each is None else each.grad for each in saved.received]
        for each in saved.received if is_split else ():
            if each is not None:
                each.grad = None
        return found

    def weight_gradients(self, stage: Stage, microbatch: int) -> None:
        if (weight_pass := self._weight_passes.pop((stage, microbatch), None)) is not None:
            weight_pass()

    def _gradient_of(self, phase: Phase, value: Value) -> Tensor | None:
        return self._term_gradient(value) if phase is self.program.main else self.known[value].grad

    def _term_gradient(self, value: Value) -> Tensor | None:
        if self._term_gradients is None:
            tail = self.program.tail
            assert tail is not None
            for node in tail.nodes:
                self._with_numbers(node)
            self._term_gradients = tail.term_gradients(self._seeds, {each: self.whole(each) for each in tail.constants})
        return self._term_gradients.get(value)

    def end_phase(self, phase: Phase) -> None:
        for each in phase.freed:
            self.known.pop(each, None)

    def outer_gradients(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each tensor that needs a gradient but is no weight, such as an input, with its gradient on this rank."""
        leaves = [
            (each, source) for each, source in self._sources.items() if each in self._learning and not each.weight
        ]
        return [(source.data, self.known[each].grad if each in self.known else None) for each, source in leaves]  # type: ignore[misc]


def _compact(tensor: Tensor) -> Tensor:
    """Copy a tensor whose storage is much larger than itself, so that the storage can be freed.

    A slice, and even the scalar of a loss such as `mse_loss`, may hold the memory of a whole activation.
    """
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return tensor.clone() if is_plain and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes else tensor


def _edge(tensor: Tensor) -> GradientEdge | None:
    """The tensor's edge in the autograd graph, if any, from which a backward can start without keeping its memory."""
    return get_gradient_edge(tensor) if tensor.requires_grad else None
