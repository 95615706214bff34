"""Runs the steps of one stage on one microbatch."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_pipe.compat.python import add_note
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.batching import Cut
from lightning_pipe.graph.evaluate import Span, as_sum, kernel_of, microbatch_gradient, rows_of, spans, spec_in
from lightning_pipe.graph.ir import Form, Node, Spec, Value
from lightning_pipe.graph.job import Job
from lightning_pipe.graph.rules import BatchDim, Partial
from lightning_pipe.graph.slices import SlicedHead, SliceRunner
from lightning_pipe.randomness import seed_torch
from lightning_pipe.runtime.program import MICROBATCH, Program, Stage, Step, regions_of
from lightning_pipe.runtime.tracer import Tracer

StepFunction = Callable[[list[Tensor], int], Sequence[Any]]  # of a step's inputs and the microbatch
Slope = Callable[[Value], Tensor | None]  # the gradient that a term of the loss will get
_WHOLE = [Span(0, 1, 1)]
_SEEDS = 1 << 62


class Instruction(NamedTuple):
    function: StepFunction
    ins: list[Value]
    outs: list[Value]
    spent: list[Value]  # that nothing reads afterwards
    grad: bool
    node: Node


class Binder:
    """Turns the nodes of a program's stages into callable instructions, for one run."""

    def __init__(self, program: Program, job: Job, device: torch.device, tracer: Tracer, reentrant: bool) -> None:
        self._program, self._job, self._device, self._tracer, self._reentrant = program, job, device, tracer, reentrant
        self.misfits: set[str] = set()  # the kinds of call whose microbatches had other shapes than were predicted

    def instructions(self, stage: Stage, count: int, slope: Slope) -> list[Instruction]:
        lasting, found = {*stage.sent, *(value for value, _ in stage.kept)}, []
        for is_recomputed, steps in reversed(regions_of(stage.steps)):
            made = [each for step in steps for each in step.node.outs]
            outs = [each for each in made if each in lasting]
            if is_recomputed:
                inner = self._sequence(steps, count, slope, set(outs))
                ins = list(dict.fromkeys(each for step in steps for each in step.ins if each not in made))
                spent = [each for each in ins if each not in lasting]
                found.append(Instruction(self._recomputing(inner, ins, outs), ins, outs, spent, True, steps[0].node))
                lasting.update(ins)
            else:
                found += reversed(self._sequence(steps, count, slope, lasting))
        return found[::-1]

    def _sequence(self, steps: Sequence[Step], count: int, slope: Slope, lasting: set[Value]) -> list[Instruction]:
        """Turn a stage's nodes into instructions that free values after their last use. Adds inputs to `lasting`."""
        found = []
        for step in reversed(steps):
            node = step.node
            spent = [each for each in dict.fromkeys((*step.ins, *node.outs)) if each not in lasting]
            lasting.update(step.ins)
            grad = node.grad and (step.learns or node.call is not None)
            found.append(Instruction(self._function(step, count, slope), step.ins, node.outs, spent, grad, node))
        return found[::-1]

    def _recomputing(self, inner: list[Instruction], ins: list[Value], outs: list[Value]) -> StepFunction:
        def run(microbatch: int, _: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
            with torch.enable_grad():
                perform(inner, known := dict(zip(ins, tensors)), microbatch)
            return tuple(
                known[each].detach() if self._reentrant and each not in self._program.learning else known[each]
                for each in outs
            )

        def function(tensors: list[Tensor], microbatch: int) -> Sequence[Tensor]:
            # Without an input that requires a gradient, the reentrant kind would leave the weights without theirs.
            anchor = torch.zeros((), requires_grad=True) if self._reentrant else None
            return checkpoint(
                run, microbatch, anchor, *tensors, use_reentrant=self._reentrant, preserve_rng_state=False
            )

        return function

    def _function(self, step: Step, count: int, slope: Slope) -> StepFunction:
        node, cut = step.node, step.cut
        parts = spans(cut.rows, count) if cut else _WHOLE
        if node.form.label == MICROBATCH:
            place = cut and cut.batch_dims[1]
            assert isinstance(place, BatchDim)
            return lambda tensors, microbatch: [rows_of(tensors[0], place, parts[microbatch])]
        if isinstance(node.call, SlicedHead):
            return self._sliced(node.call, step, parts, slope)
        if node.call is not None:
            function = self._call(step, parts)
        else:
            numbers = self.numbers(node)
            kernels = {
                size: kernel_of(node.form, cut and cut.batch_dims, size, rows)
                for _, size, rows in (parts[0], parts[-1])
            }

            def function(tensors: list[Tensor], microbatch: int) -> Sequence[Any]:
                return kernels[parts[microbatch if cut else 0].size](tensors, numbers)

        if not node.form.is_random:
            return function
        number, is_own = self._program.graph.origins.get(node, (-1, False))
        origin = self._job.nodes[number] if number >= 0 else node
        seed, device = origin.seed + (0 if is_own else node.order << 24), self._device

        def seeded(tensors: list[Tensor], microbatch: int) -> Sequence[Any]:
            seed_torch((seed + microbatch) % _SEEDS, device)
            return function(tensors, microbatch)

        return seeded

    def numbers(self, node: Node) -> tuple:
        """The floats among an operation's arguments, as they are in this batch."""
        number, is_own = self._program.graph.origins.get(node, (-1, False))
        return self._job.nodes[number].numbers if is_own else node.numbers

    def _sliced(self, call: SlicedHead, step: Step, parts: Sequence[Span], slope: Slope) -> StepFunction:
        runners = {size: SliceRunner(call, size, self.numbers) for _, size, _ in (parts[0], parts[-1])}
        outs, tail, cut = step.node.outs, self._program.tail, step.cut
        places = {each: cut and cut.place_of(each) for each in outs if each in self._program.learning}
        are_terms = all(tail and each in tail.terms and isinstance(at, Partial) for each, at in places.items())

        def function(tensors: list[Tensor], microbatch: int) -> Sequence[Tensor]:
            span = parts[microbatch if cut else 0]
            if not are_terms:
                return runners[span.size](tensors, None)
            known = {each: slope(each) for each in places}
            slopes = {each: microbatch_gradient(s, places[each], span) for each, s in known.items() if s is not None}
            return runners[span.size](tensors, [slopes.get(each) for each in outs], microbatch == len(parts) - 1)

        return function

    def _call(self, step: Step, parts: Sequence[Span]) -> StepFunction:
        node, form, last = step.node, step.node.form, len(parts) - 1
        assert node.call is not None
        bound, learns = self._tracer.wrap(node.call, node.call.bind(form)), step.learns
        checked = 1 if "reduction" in form.cache else len(form.outs)

        def function(tensors: list[Tensor], microbatch: int) -> Sequence[Tensor]:
            outs = bound(tensors) if form.counted is None else as_sum(bound, form.counted, tensors)
            if form.is_shaped_by_data or microbatch in (0, last):
                specs = _specs_of(form, step.cut, parts[microbatch if step.cut else 0].size)
                if len(outs) != len(specs) or any(out.shape != spec.shape for out, spec in zip(outs[:checked], specs)):
                    outs = self._misfit(step, outs, specs)
            return outs if learns else [each.detach() for each in outs]

        return function

    def _misfit(self, step: Step, outs: Sequence[Tensor], specs: Sequence[Any]) -> list[Tensor]:
        """Handle a call whose results have other shapes than predicted.

        If its shapes depend on data, the pass goes on with zeros, and is made again with this call on all rows.
        """
        if step.cut is None or not step.node.form.is_shaped_by_data:
            raise PipeError(
                f"{step.node} returned the shapes {[tuple(each.shape) for each in outs]}, but the step was told "
                f"{[each.shape for each in specs]}. Pad its results to shapes that do not depend on the activations."
            )
        self.misfits.add(step.node.form.kind)
        return [spec.empty().zero_() for spec in specs]


def _specs_of(form: Form, cut: Cut | None, size: int) -> Sequence[Spec]:
    """The expected shapes and dtypes of a node's results, on a microbatch of `size` rows."""
    if cut is None:
        return form.outs
    if (specs := form.cache.get(key := ("specs", cut, size))) is None:
        pairs = zip(form.outs, cut.batch_dims[len(form.ins) :])
        specs = form.cache[key] = [spec_in(spec, place, size, cut.rows) for spec, place in pairs]
    return specs


def perform(instructions: Collection[Instruction], known: dict[Value, Tensor], microbatch: int) -> None:
    """Run a stage's instructions on one microbatch, with their values in `known`. It leaves the grad mode changed."""
    for function, ins, outs, spent, grad, node in instructions:
        if grad != torch.is_grad_enabled():
            torch.set_grad_enabled(grad)
        try:
            known.update(zip(outs, function([known[each] for each in ins], microbatch)))
        except Exception as error:
            if node.line is not None and not getattr(error, "__notes__", None):
                add_note(error, f"in {node}")
            raise
        for each in spent:
            known.pop(each, None)
