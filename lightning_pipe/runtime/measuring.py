"""What each node of a graph costs for one microbatch, in time and in memory."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from lightning_pipe.capture.calls import DeferredCall
from lightning_pipe.graph.batching import Cut
from lightning_pipe.graph.evaluate import kernel_of, spans, spec_in
from lightning_pipe.graph.ir import Node
from lightning_pipe.plan.costs import Machine, Meter, size_in_bytes
from lightning_pipe.plan.pieces import Measured
from lightning_pipe.plan.usage import Usage
from lightning_pipe.runtime.lowering import Graph
from lightning_pipe.runtime.row_tests import Sample
from lightning_pipe.runtime.samples import Trials, with_gradients


class Measuring:
    """Operations run on the meta device, and each kind of call once on the rank that holds its weights."""

    def __init__(self, trials: Trials, machine: Machine) -> None:
        self._trials, self._machine = trials, machine

    def measure(self, graph: Graph) -> list[Measured]:
        """Collective over the pipeline. A node on the whole batch counts as its share for each microbatch."""
        cuts, count = graph.batching
        learning, known, found = graph.learning, dict[Hashable, Usage](), []
        for node in (each for each in graph.nodes if each.outs[0].weights is None):
            cut = cuts.get(node)
            size, rows = (spans(cut.rows, count)[0].size, cut.rows) if cut else (1, 1)
            grads, learns = tuple(each in learning for each in node.ins), any(each in learning for each in node.outs)
            if (key := (node.form, cut, grads, learns, tuple(bool(each.weights) for each in node.ins))) not in known:
                usage = partial(self._usage, node, cut, size, rows, grads, learns)
                known[key] = self._trials.on_owner(node.call, node.ins, usage) if node.call else usage()
            places = cut.thread if cut else (None,) * (len(node.ins) + len(node.outs))
            values, share = (*node.ins, *node.outs), 1 if cut else 1 / count
            sizes = {
                each: int(spec_in(each.spec, place, size, rows).nbytes * share) for each, place in zip(values, places)
            }
            found.append(Measured(node, _scaled(known[key], share), sizes))
        return found

    def _usage(self, node: Node, cut: Cut | None, size: int, rows: int, grads: Sequence[bool], learns: bool) -> Usage:
        """Its keys are the numbers of the node's inputs and results."""
        thread = cut.thread if cut else (None,) * (len(node.ins) + len(node.outs))
        if isinstance(node.call, DeferredCall):
            tensors = with_gradients(Sample(self._trials, node, thread, rows, size).inputs(), grads)
            function, own = node.call.bind(node.form), list(node.call.version.tensors.values())
        else:
            specs = [spec_in(each.spec, place, size, rows) for each, place in zip(node.ins, thread)]
            tensors = with_gradients([spec.empty("meta") for spec in specs], grads)
            function, own = partial(_on_meta, node, cut, size, rows), []
        weights = own + [each for each, value in zip(tensors, node.ins) if value.weights]
        meter = Meter(set(map(id, weights)), weakref.WeakKeyDictionary[UntypedStorage, None](), self._machine)
        with (
            torch.set_grad_enabled(node.grad and (learns or node.call is not None)),
            meter.measuring(),
            meter.watching_kernels(),
        ):
            try:
                outs = (
                    function(tensors)
                    if node.call is None or node.call.module
                    else meter.run_kernel(function, (tensors,), {})
                )
            except NotImplementedError:
                if node.call:
                    raise
                outs = []
        passes_gradient = any(grad and not value.weights for grad, value in zip(grads, node.ins))
        trainable = sum(size_in_bytes(each) for each in weights if each.requires_grad)
        given = {slot: each for slot, (each, value) in enumerate(zip(tensors, node.ins)) if not value.weights}
        results = {len(node.ins) + slot: each for slot, each in enumerate(outs) if each is not None}
        return meter.usage(meter.cost(trainable, learns, passes_gradient), trainable, given, results)


def _on_meta(node: Node, cut: Cut | None, size: int, rows: int, tensors: list[Tensor]) -> Sequence[Tensor]:
    with _Meta():
        return kernel_of(node.form, cut and cut.thread, size, rows)(tensors, node.numbers)


class _Meta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if (kwargs or {}).get("device") else {}))


def _scaled(usage: Usage, share: float) -> Usage:
    if share == 1:
        return usage
    cost = usage.cost
    times = {name: getattr(cost, name) * share for name in ("forward", "input_grad", "weight_grad", "activation")}
    kept = {name: int(getattr(usage, name) * share) for name in ("inner", "retained", "deferred")}
    return usage._replace(cost=replace(cost, **times), fixed_time=usage.fixed_time * share, **kept)  # type: ignore[arg-type]
