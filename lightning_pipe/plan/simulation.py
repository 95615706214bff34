"""Runs nodes and the traces of units on the meta device, so that their costs can be counted without any data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lightning_pipe.compat import internals
from lightning_pipe.graph.evaluate import kernel_of
from lightning_pipe.graph.ir import Form, Node, Trace, Value
from lightning_pipe.graph.rules import BatchDims

Opaque = Callable[[Node, list[Tensor]], Sequence[Tensor]]  # runs a call that has no trace


class OnMeta(TorchFunctionMode):
    """A torch function mode that redirects every `device` argument to the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "meta"} if kwargs.get("device") else kwargs))


def calls_in(form: Form) -> list[Node]:
    """The nodes in a unit's trace that call a submodule or an autograd function, at any depth."""
    calls = [node for node in form.trace.nodes if node.call is not None] if form.trace else []
    return [each for node in calls for each in (node, *calls_in(node.form))]


def operate(node: Node, batch_dims: BatchDims | None, size: int, rows: int, tensors: list[Tensor]) -> Sequence[Tensor]:
    """Run one node's operation on `tensors`, which are a microbatch of `size` rows from a batch of `rows`."""
    return kernel_of(node.form, batch_dims, size, rows)(tensors, node.numbers)


class Simulation:
    """Runs a unit's trace on the meta device, so that its cost can be counted without data.

    The ids of the meta tensors that it makes for weights are added to `weights`. `opaque` runs untraced calls.
    """

    def __init__(self, weights: set[int], opaque: Opaque) -> None:
        self._weights, self._opaque = weights, opaque
        self._leaves: dict[Value, Tensor] = {}

    def run(self, trace: Trace, tensors: Sequence[Tensor]) -> list[Tensor]:
        known, lasting = dict(zip(trace.ins, tensors)), set(trace.outs)
        last_reader = {each: node for node in trace.nodes for each in (*node.outs, *node.ins)}
        for region, group in groupby(trace.nodes, key=lambda node: node.region):
            nodes = list(group)
            spent = {node: [each for each in {*node.ins, *node.outs} if last_reader[each] is node] for node in nodes}
            evaluate = partial(self._evaluate, known, spent, lasting)
            if region is None:
                evaluate()
            else:  # the unit has a checkpoint of its own, which saves its arguments
                arguments = [known[each] for node in nodes for each in node.ins if each in known]
                checkpoint(evaluate, *arguments, use_reentrant=False, preserve_rng_state=False)
        return [self._tensor(each, known) for each in trace.outs]

    def _evaluate(
        self, known: dict[Value, Tensor], spent: dict[Node, list[Value]], lasting: set[Value], *_: Tensor
    ) -> None:
        for node, values in spent.items():
            with torch.set_grad_enabled(node.grad and torch.is_grad_enabled()):
                known.update(zip(node.outs, self._results(node, [self._tensor(each, known) for each in node.ins])))
            for each in set(values) - lasting:
                known.pop(each, None)

    def _results(self, node: Node, tensors: list[Tensor]) -> Sequence[Tensor]:
        form = node.form
        if node.call is not None:
            return self.run(form.trace, tensors) if form.trace else self._opaque(node, tensors)
        written = [tensors[slot] for slot in form.written]
        if not written or any(internals.view_base(each).is_leaf and each.requires_grad for each in written):
            return operate(node, None, 1, 1, tensors)
        # The unit's Python writes in place, where the graph has a copy.
        return [*kernel_of(replace(form, written=(), cache={}))(tensors, node.numbers), *written]

    def _tensor(self, value: Value, known: dict[Value, Tensor]) -> Tensor:
        if value in known:
            return known[value]
        if value not in self._leaves:
            with internals.without_dispatch():
                self._leaves[value] = leaf = value.spec.empty("meta").requires_grad_(value.grad)
            self._weights.update([id(leaf)] if value.weight else ())
        return self._leaves[value]
