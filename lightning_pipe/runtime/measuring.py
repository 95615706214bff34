"""What each node of a graph costs for one microbatch, in time and in memory."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_pipe.capture.calls import DeferredCall
from lightning_pipe.graph.evaluate import spans, spec_in
from lightning_pipe.graph.ir import Node, Spec
from lightning_pipe.graph.rules import BatchDims
from lightning_pipe.graph.slices import SlicedHead, SliceRunner
from lightning_pipe.plan.costs import Machine, Meter, size_in_bytes
from lightning_pipe.plan.pieces import Measured
from lightning_pipe.plan.simulation import OnMeta, Simulation, calls_in, operate
from lightning_pipe.plan.usage import Usage
from lightning_pipe.runtime.lowering import Graph
from lightning_pipe.runtime.retracing import Retracing
from lightning_pipe.runtime.row_tests import Sample
from lightning_pipe.runtime.samples import Trials, with_gradients
from lightning_pipe.schedule import StageCost

Function = Callable[[list[Tensor]], Sequence[Tensor]]
_PROBED_ROWS, _TESTED_ROWS = 3, 2  # at least
_TESTED_COPIES, _TESTED_GRADIENTS = 4, 3  # of a call's arguments and results, and of its weights' gradients
NO_META_KERNEL = (RuntimeError, NotImplementedError, TypeError, ValueError, AssertionError, IndexError)


class _Microbatch(NamedTuple):
    """A node on `size` of its `rows`. `grads` says which inputs get a gradient, and `learns` whether a result does."""

    node: Node
    batch_dims: BatchDims
    size: int
    rows: int
    grads: tuple[bool, ...]
    learns: bool

    @property
    def specs(self) -> list[Spec]:
        """The shapes and dtypes of the node's inputs, and then of its results, on one microbatch."""
        values = (*self.node.ins, *self.node.outs)
        return [spec_in(each.spec, place, self.size, self.rows) for each, place in zip(values, self.batch_dims)]

    def on_meta(self) -> list[Tensor]:
        return with_gradients([spec.empty("meta") for spec in self.specs[: len(self.grads)]], self.grads)


class Measuring:
    """Operations and traces are evaluated on the meta device. Any other call runs on the rank that holds its weights.

    Trials have been made on the rows of one of `finest` microbatches.
    """

    def __init__(self, trials: Trials, retracing: Retracing, machine: Machine, finest: int) -> None:
        self._trials, self._retracing, self._machine, self._finest = trials, retracing, machine, finest

    def measure(self, graph: Graph) -> list[Measured]:
        """Each node's time and memory for one microbatch. Collective over the pipeline.

        A node on the whole batch counts as its share for each microbatch.
        """
        cuts, count = graph.batching
        learning, known, found = graph.learning, dict[Hashable, Usage](), []
        for node in (each for each in graph.nodes if each.outs[0].weights is None):
            cut, values = cuts.get(node), (*node.ins, *node.outs)
            batch_dims, rows = cut or ((None,) * len(values), 1)
            grads, learns = tuple(each in learning for each in node.ins), not learning.isdisjoint(node.outs)
            part = _Microbatch(node, batch_dims, spans(rows, count)[0].size, rows, grads, learns)
            if (key := (node.form, *part[1:], *[bool(each.weights) for each in node.ins])) not in known:
                known[key] = self._of_call(part) if node.call else self._of_operation(part)
            share = 1 if cut else 1 / count
            sizes = {each: int(spec.nbytes * share) for each, spec in zip(values, part.specs)}
            found.append(Measured(node, _scaled(known[key], share), sizes))
        return found

    def _of_operation(self, part: _Microbatch) -> Usage:
        def function(tensors: list[Tensor]) -> Sequence[Tensor]:
            with suppress(*NO_META_KERNEL), OnMeta():  # its shapes depend on its data
                return operate(
                    part.node, part.batch_dims if any(part.batch_dims) else None, part.size, part.rows, tensors
                )
            return []

        return self._usage(part, part.on_meta(), set(), lambda _: function)

    def _of_call(self, part: _Microbatch) -> Usage:
        node = part.node
        assert node.call is not None
        if isinstance(node.call, SlicedHead):
            return self._of_slices(part, SliceRunner(node.call, part.size, lambda member: member.numbers))
        usage = self._simulated(part) or self._trials.on_owner(node.call, node.ins, partial(self._really, part))
        labels = {node.label, *(each.label for each in calls_in(node.form))}
        return usage if labels.isdisjoint(self._trials.tried) else usage._replace(trial=self._trial(part, usage))

    def _of_slices(self, part: _Microbatch, runner: SliceRunner) -> Usage:
        """The time and memory of a sliced head, estimated from its first slice.

        One whose results are terms of the loss goes backward within its forward pass.
        """

        def function(tensors: list[Tensor]) -> Sequence[Tensor]:
            with OnMeta():
                return [each.tensor for each in runner.evaluate(tensors, runner.slices[0], {})]

        one, count = self._usage(part, part.on_meta(), set(), lambda _: function), len(runner.slices)
        learning = [spec for spec, grad in zip(part.specs, part.grads) if grad and part.learns]
        passing = sum(spec.nbytes for spec in learning)
        sums = sum(spec.nbytes * max(4 // spec.dtype.itemsize, 1) for spec in learning) if count > 1 else passing
        in_place = sum(part.specs[slot].nbytes for slot in runner.weights)
        working = max(one.forward, one.inner + one.backward + (passing - in_place) * (count > 1)) + sums
        usage = one._replace(inner=0, deferred=0, fixed_time=count * one.fixed_time, is_share=True, forward=working)
        if all(not each.spec.shape for each, learns in zip(part.node.outs, runner.learning_outs) if learns):
            cost = StageCost(count * one.cost.time, 3 * passing / self._machine.memory_bytes, 0, sums)
            return usage._replace(cost=cost, retained=sums, backward=0, saved=())
        cost = StageCost(count * one.cost.forward, count * one.cost.time, 0, 0)
        return usage._replace(cost=cost, forward=one.forward, backward=working, saved=one.given)

    def _simulated(self, part: _Microbatch) -> Usage | None:
        """A call's time and memory, from running its trace on the meta device. None if that is not possible."""
        node, form = part.node, part.node.form
        if form.trace is not None and part.size < part.rows:
            form = self._retracing.resized(node, part.specs[: len(node.ins)]) or replace(form, trace=None)
        opaque = [node] if form.trace is None else [each for each in calls_in(form) if each.form.trace is None]
        # A kernel that bypasses the dispatcher may not expect the meta device, so that is the last resort.
        if opaque and (self._trials.has_weights or any(each.call and each.call.module for each in opaque)):
            return None
        weights = set[int]()

        def function(meter: Meter, tensors: list[Tensor]) -> Sequence[Tensor]:
            tensors = [each.clone() if slot in form.written else each for slot, each in enumerate(tensors)]
            with OnMeta():
                if form.trace is None:
                    return _run_call(meter, node, tensors)
                return Simulation(weights, partial(_run_call, meter)).run(form.trace, tensors)

        with suppress(*NO_META_KERNEL):
            return self._usage(part, part.on_meta(), weights, lambda meter: partial(function, meter))
        return None

    def _really(self, part: _Microbatch) -> Usage:
        node = part.node
        inputs = Sample(self._trials, node, part.batch_dims, part.rows, part.size).inputs()
        tensors = with_gradients(self._trials.as_given(node.ins, inputs), part.grads)
        return self._usage(part, tensors, set(map(id, _weights(node))), lambda meter: partial(_run_call, meter, node))

    def _usage(
        self, part: _Microbatch, tensors: list[Tensor], weights: set[int], bind: Callable[[Meter], Function]
    ) -> Usage:
        """Run a node under a meter, and return its time and memory.

        Tensors are keyed by their index among its inputs and results. `weights` has the ids of a call's own.
        """
        node = part.node
        arguments = [each for each, value in zip(tensors, node.ins) if value.weights]
        weights.update(map(id, arguments))
        meter = Meter(weights, weakref.WeakKeyDictionary[UntypedStorage, None](), self._machine)
        has_grad = node.grad and (part.learns or node.call is not None)
        with torch.set_grad_enabled(has_grad), meter.measuring(), meter.watching_kernels():
            outs = bind(meter)(tensors)
        passes_gradient = any(grad and not value.weights for grad, value in zip(part.grads, node.ins))
        trainable = _trainable_bytes([*_weights(node), *arguments])
        given = {slot: each for slot, (each, value) in enumerate(zip(tensors, node.ins)) if not value.weights}
        results = {len(node.ins) + slot: each for slot, each in enumerate(outs) if each is not None}
        return meter.usage(meter.cost(trainable, part.learns, passes_gradient), trainable, given, results)

    def _trial(self, part: _Microbatch, usage: Usage) -> int:
        """The bytes that a probe of the call, or the tests of its rows, have needed."""
        values = (*part.node.ins, *part.node.outs)
        edge = sum(spec.nbytes for spec, value in zip(part.specs, values) if not value.weights)
        probed = (usage.forward + 2 * edge) * min(_PROBED_ROWS, part.rows)
        rows = max(spans(part.rows, self._finest)[0].size, min(_TESTED_ROWS, part.rows))
        tested = (usage.inner + usage.backward + _TESTED_COPIES * edge) * rows
        gradients = _TESTED_GRADIENTS * _trainable_bytes(_weights(part.node))
        return max(probed // part.size, tested // part.size + gradients) + usage.casts


def _weights(node: Node) -> list[Tensor]:
    return list(node.call.variant.tensors.values()) if isinstance(node.call, DeferredCall) else []


def _trainable_bytes(weights: Sequence[Tensor]) -> int:
    return sum(size_in_bytes(each) for each in weights if each.requires_grad)


def _run_call(meter: Meter, node: Node, tensors: list[Tensor]) -> Sequence[Tensor]:
    assert node.call is not None
    function = node.call.bind(node.form)
    return function(tensors) if node.call.module is not None else meter.run_kernel(function, (tensors,), {})


def _scaled(usage: Usage, share: float) -> Usage:
    if share == 1:
        return usage
    cost = usage.cost
    times = {name: getattr(cost, name) * share for name in ("forward", "input_grad", "weight_grad", "activation")}
    kept = {name: int(getattr(usage, name) * share) for name in ("inner", "retained", "deferred")}
    return usage._replace(cost=replace(cost, **times), fixed_time=usage.fixed_time * share, **kept)  # type: ignore[arg-type]
