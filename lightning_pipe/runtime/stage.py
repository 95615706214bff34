"""Runs the nodes of one stage on one microbatch."""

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
from lightning_pipe.runtime.observer import Observer
from lightning_pipe.runtime.program import MICROBATCH, PlacedNode, Program, Stage, regions_of

NodeFunction = Callable[[list[Tensor], int], Sequence[Any]]  # of a node's inputs and the microbatch
TermGradient = Callable[[Value], Tensor | None]  # the gradient that a term of the loss will get
_WHOLE = [Span(0, 1, 1)]
_SEEDS = 1 << 62


class Instruction(NamedTuple):
    function: NodeFunction
    ins: list[Value]
    outs: list[Value]
    freed: list[Value]  # the values that nothing reads afterwards
    grad: bool
    node: Node


class Binder:
    """Turns the nodes of a program's stages into callable instructions, with one batch's float arguments and seeds."""

    def __init__(self, program: Program, job: Job, device: torch.device, observer: Observer, reentrant: bool) -> None:
        self._program, self._job, self._device = program, job, device
        self._observer, self._reentrant = observer, reentrant
        self.mispredicted: set[str] = set()  # the kinds of call whose microbatches had other shapes than were predicted

    def instructions(self, stage: Stage, count: int, term_gradient: TermGradient) -> list[Instruction]:
        live, found = {*stage.sent, *(value for value, _ in stage.kept)}, []
        for is_recomputed, nodes in reversed(regions_of(stage.nodes)):
            made = [each for placed in nodes for each in placed.node.outs]
            outs = [each for each in made if each in live]
            if is_recomputed:
                inner = self._sequence(nodes, count, term_gradient, set(outs))
                ins = list(dict.fromkeys(each for placed in nodes for each in placed.ins if each not in made))
                freed = [each for each in ins if each not in live]
                found.append(Instruction(self._recomputing(inner, ins, outs), ins, outs, freed, True, nodes[0].node))
                live.update(ins)
            else:
                found += reversed(self._sequence(nodes, count, term_gradient, live))
        return found[::-1]

    def _sequence(
        self, nodes: Sequence[PlacedNode], count: int, term_gradient: TermGradient, live: set[Value]
    ) -> list[Instruction]:
        """Turn a stage's nodes into instructions for `count` microbatches, which free each value after its last use.

        `live` has the values that are needed afterwards, and gains these nodes' inputs. `term_gradient` gives the
        gradient that a term of the loss will get, so that a sliced head can go backward at once.
        """
        found = []
        for placed in reversed(nodes):
            node = placed.node
            freed = [each for each in dict.fromkeys((*placed.ins, *node.outs)) if each not in live]
            live.update(placed.ins)
            grad = node.grad and (placed.learns or node.call is not None)
            found.append(
                Instruction(self._function(placed, count, term_gradient), placed.ins, node.outs, freed, grad, node)
            )
        return found[::-1]

    def _recomputing(self, inner: list[Instruction], ins: list[Value], outs: list[Value]) -> NodeFunction:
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

    def _function(self, placed: PlacedNode, count: int, term_gradient: TermGradient) -> NodeFunction:
        node, cut = placed.node, placed.cut
        row_spans = spans(cut.rows, count) if cut else _WHOLE
        if node.form.label == MICROBATCH:
            place = cut and cut.batch_dims[1]
            assert isinstance(place, BatchDim)
            return lambda tensors, microbatch: [rows_of(tensors[0], place, row_spans[microbatch])]
        if isinstance(node.call, SlicedHead):
            return self._sliced(node.call, placed, row_spans, term_gradient)
        if node.call is not None:
            function = self._call(placed, row_spans)
        else:
            numbers = self.numbers(node)
            kernels = {
                size: kernel_of(node.form, cut and cut.batch_dims, size, rows)
                for _, size, rows in (row_spans[0], row_spans[-1])
            }

            def function(tensors: list[Tensor], microbatch: int) -> Sequence[Any]:
                return kernels[row_spans[microbatch if cut else 0].size](tensors, numbers)

        if not node.form.is_random:
            return function
        origin = self._job.nodes[self._program.graph.origins[node][0]]
        seed, device = origin.seed + node.seed, self._device

        def seeded(tensors: list[Tensor], microbatch: int) -> Sequence[Any]:
            seed_torch((seed + microbatch) % _SEEDS, device)
            return function(tensors, microbatch)

        return seeded

    def numbers(self, node: Node) -> tuple:
        """An operation's float arguments in this batch, such as the 0.5 of `x * 0.5`.

        The cached program may have been compiled for a batch with other ones.
        """
        number, is_own = self._program.graph.origins.get(node, (-1, False))
        return self._job.nodes[number].numbers if is_own else node.numbers

    def _sliced(
        self, call: SlicedHead, placed: PlacedNode, row_spans: Sequence[Span], term_gradient: TermGradient
    ) -> NodeFunction:
        runners = {size: SliceRunner(call, size, self.numbers) for _, size, _ in (row_spans[0], row_spans[-1])}
        outs, tail, cut = placed.node.outs, self._program.tail, placed.cut
        places = {each: cut and cut.place_of(each) for each in outs if each in self._program.learning}
        are_terms = all(tail and each in tail.terms and isinstance(at, Partial) for each, at in places.items())

        def function(tensors: list[Tensor], microbatch: int) -> Sequence[Tensor]:
            span = row_spans[microbatch if cut else 0]
            if not are_terms:
                return runners[span.size](tensors, None)
            known = {each: term_gradient(each) for each in places}
            gradients = {each: microbatch_gradient(s, places[each], span) for each, s in known.items() if s is not None}
            return runners[span.size](tensors, [gradients.get(each) for each in outs], microbatch == len(row_spans) - 1)

        return function

    def _call(self, placed: PlacedNode, row_spans: Sequence[Span]) -> NodeFunction:
        node, form, last = placed.node, placed.node.form, len(row_spans) - 1
        assert node.call is not None
        bound, learns = self._observer.wrap(node.call, node.call.bind(form)), placed.learns
        checked = 1 if "reduction" in form.cache else len(form.outs)

        def function(tensors: list[Tensor], microbatch: int) -> Sequence[Tensor]:
            outs = bound(tensors) if form.counted is None else as_sum(bound, form.counted, tensors)
            if form.is_shaped_by_data or microbatch in (0, last):
                specs = _specs_of(form, placed.cut, row_spans[microbatch if placed.cut else 0].size)
                if len(outs) != len(specs) or any(out.shape != spec.shape for out, spec in zip(outs[:checked], specs)):
                    outs = self._on_wrong_shapes(placed, outs, specs)
            return outs if learns else [each.detach() for each in outs]

        return function

    def _on_wrong_shapes(self, placed: PlacedNode, outs: Sequence[Tensor], specs: Sequence[Any]) -> list[Tensor]:
        """Handle a call whose results have other shapes than predicted: raise, unless its shapes depend on its data.

        In that case return zeros, so that the pass can finish. It is then repeated with this call on the whole batch.
        """
        if placed.cut is None or not placed.node.form.is_shaped_by_data:
            raise PipeError(
                f"{placed.node} returned the shapes {[tuple(each.shape) for each in outs]}, but the step was told "
                f"{[each.shape for each in specs]}. Pad its results to shapes that do not depend on the activations."
            )
        self.mispredicted.add(placed.node.form.kind)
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
    """Run a stage's instructions on one microbatch. `known` has their inputs, and gets their results.

    The caller must restore the grad mode.
    """
    for function, ins, outs, freed, grad, node in instructions:
        if grad != torch.is_grad_enabled():
            torch.set_grad_enabled(grad)
        try:
            known.update(zip(outs, function([known[each] for each in ins], microbatch)))
        except Exception as error:
            if node.line is not None and not getattr(error, "__notes__", None):
                add_note(error, f"in {node}")
            raise
        for each in freed:
            known.pop(each, None)
