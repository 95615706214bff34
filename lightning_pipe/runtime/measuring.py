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
from lightning_pipe.runtime.row_tests import TrialCall
from lightning_pipe.runtime.trials import Trials, with_gradients
from lightning_pipe.schedule import StageCost

Function = Callable[[list[Tensor]], Sequence[Tensor]]
_PROBED_ROWS, _TESTED_ROWS = 3, 2  # at least
_TESTED_COPIES, _TESTED_GRADIENTS = 4, 3  # of a call's arguments and results, and of its weights' gradients
NO_META_KERNEL = (RuntimeError, NotImplementedError, TypeError, ValueError, AssertionError, IndexError)


class _Microbatch(NamedTuple):
    """A node to be measured on a microbatch, which has `size` of the batch's `rows`.

    `grads` says which inputs get a gradient, and `learns` whether a result does.
    """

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
    """Estimates the time and memory of a graph's nodes for the planner: on the meta device, or else by a trial.

    `finest` is the largest count of microbatches, which sets the size of the trials that test a call's rows.
    """

    def __init__(self, trials: Trials, retracing: Retracing, machine: Machine, finest: int) -> None:
        self._trials, self._retracing, self._machine, self._finest = trials, retracing, machine, finest

    def measure(self, graph: Graph) -> list[Measured]:
        """Each node's time and memory for one microbatch. Collective over the pipeline.

        The cost of a node that runs on the whole batch is divided by the count of microbatches.
        """
        cuts, count = graph.batching
        learning, known, found = graph.learning, dict[Hashable, Usage](), []
        for node in (each for each in graph.nodes if each.outs[0].weights is None):
            cut, values = cuts.get(node), (*node.ins, *node.outs)
            batch_dims, rows = cut or ((None,) * len(values), 1)
            grads, learns = tuple(each in learning for each in node.ins), not learning.isdisjoint(node.outs)
            microbatch = _Microbatch(node, batch_dims, spans(rows, count)[0].size, rows, grads, learns)
            if (key := (node.form, *microbatch[1:], *[bool(each.weights) for each in node.ins])) not in known:
                known[key] = self._of_call(microbatch) if node.call else self._of_operation(microbatch)
            share = 1 if cut else 1 / count
            sizes = {each: int(spec.nbytes * share) for each, spec in zip(values, microbatch.specs)}
            found.append(Measured(node, _scaled(known[key], share), sizes))
        return found

    def _of_operation(self, microbatch: _Microbatch) -> Usage:
        def function(tensors: list[Tensor]) -> Sequence[Tensor]:
            with suppress(*NO_META_KERNEL), OnMeta():  # its shapes depend on its data
                return operate(
                    microbatch.node,
                    microbatch.batch_dims if any(microbatch.batch_dims) else None,
                    microbatch.size,
                    microbatch.rows,
                    tensors,
                )
            return []

        return self._usage(microbatch, microbatch.on_meta(), set(), lambda _: function)

    def _of_call(self, microbatch: _Microbatch) -> Usage:
        node = microbatch.node
        assert node.call is not None
        if isinstance(node.call, SlicedHead):
            return self._of_slices(microbatch, SliceRunner(node.call, microbatch.size, lambda member: member.numbers))
        usage = self._simulated(microbatch) or self._trials.on_owner(
            node.call, node.ins, partial(self._really, microbatch)
        )
        labels = {node.label, *(each.label for each in calls_in(node.form))}
        return usage if labels.isdisjoint(self._trials.tried) else usage._replace(trial=self._trial(microbatch, usage))

    def _of_slices(self, microbatch: _Microbatch, runner: SliceRunner) -> Usage:
        """The time and memory of a head that runs in slices, estimated from its first slice.

        If it gives only scalar losses, each slice goes backward at once, which counts as time of the forward pass.
        """

        def function(tensors: list[Tensor]) -> Sequence[Tensor]:
            with OnMeta():
                return [each.tensor for each in runner.evaluate(tensors, runner.slices[0], {})]

        one, count = self._usage(microbatch, microbatch.on_meta(), set(), lambda _: function), len(runner.slices)
        learning = [spec for spec, grad in zip(microbatch.specs, microbatch.grads) if grad and microbatch.learns]
        passing = sum(spec.nbytes for spec in learning)
        sums = sum(spec.nbytes * max(4 // spec.dtype.itemsize, 1) for spec in learning) if count > 1 else passing
        in_place = sum(microbatch.specs[slot].nbytes for slot in runner.weights)
        working = max(one.forward, one.inner + one.backward + (passing - in_place) * (count > 1)) + sums
        usage = one._replace(inner=0, deferred=0, fixed_time=count * one.fixed_time, is_share=True, forward=working)
        if all(not each.spec.shape for each, learns in zip(microbatch.node.outs, runner.learning_outs) if learns):
            cost = StageCost(count * one.cost.time, 3 * passing / self._machine.memory_bytes, 0, sums)
            return usage._replace(cost=cost, retained=sums, backward=0, saved=())
        cost = StageCost(count * one.cost.forward, count * one.cost.time, 0, 0)
        return usage._replace(cost=cost, forward=one.forward, backward=working, saved=one.given)

    def _simulated(self, microbatch: _Microbatch) -> Usage | None:
        """A call's time and memory, from running its trace on the meta device. None if that is not possible."""
        node, form = microbatch.node, microbatch.node.form
        if form.trace is not None and microbatch.size < microbatch.rows:
            form = self._retracing.resized(node, microbatch.specs[: len(node.ins)]) or replace(form, trace=None)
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
            return self._usage(microbatch, microbatch.on_meta(), weights, lambda meter: partial(function, meter))
        return None

    def _really(self, microbatch: _Microbatch) -> Usage:
        node = microbatch.node
        inputs = TrialCall(self._trials, node, microbatch.batch_dims, microbatch.rows, microbatch.size).inputs()
        tensors = with_gradients(self._trials.as_given(node.ins, inputs), microbatch.grads)
        return self._usage(
            microbatch, tensors, set(map(id, _weights(node))), lambda meter: partial(_run_call, meter, node)
        )

    def _usage(
        self, microbatch: _Microbatch, tensors: list[Tensor], weights: set[int], bind: Callable[[Meter], Function]
    ) -> Usage:
        """Run a node on `tensors` while counting its operations and allocations, and return its time and memory.

        `bind` gives the function to run, and `weights` has the ids of the tensors that are weights.
        """
        node = microbatch.node
        arguments = [each for each, value in zip(tensors, node.ins) if value.weights]
        weights.update(map(id, arguments))
        meter = Meter(weights, weakref.WeakKeyDictionary[UntypedStorage, None](), self._machine)
        has_grad = node.grad and (microbatch.learns or node.call is not None)
        with torch.set_grad_enabled(has_grad), meter.measuring(), meter.watching_kernels():
            outs = bind(meter)(tensors)
        passes_gradient = any(grad and not value.weights for grad, value in zip(microbatch.grads, node.ins))
        trainable = _trainable_bytes([*_weights(node), *arguments])
        given = {slot: each for slot, (each, value) in enumerate(zip(tensors, node.ins)) if not value.weights}
        results = {len(node.ins) + slot: each for slot, each in enumerate(outs) if each is not None}
        return meter.usage(meter.cost(trainable, microbatch.learns, passes_gradient), trainable, given, results)

    def _trial(self, microbatch: _Microbatch, usage: Usage) -> int:
        """An estimate of the peak memory, in bytes, of probing a call and of testing whether its rows stay apart.

        It is scaled from `usage`, the call's measured memory on one microbatch.
        """
        values = (*microbatch.node.ins, *microbatch.node.outs)
        edge = sum(spec.nbytes for spec, value in zip(microbatch.specs, values) if not value.weights)
        probed = (usage.forward + 2 * edge) * min(_PROBED_ROWS, microbatch.rows)
        rows = max(spans(microbatch.rows, self._finest)[0].size, min(_TESTED_ROWS, microbatch.rows))
        tested = (usage.inner + usage.backward + _TESTED_COPIES * edge) * rows
        gradients = _TESTED_GRADIENTS * _trainable_bytes(_weights(microbatch.node))
        return max(probed // microbatch.size, tested // microbatch.size + gradients) + usage.casts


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
