"""Rewrites a sum or a loss over `x[mask]` to go over all of `x`, so that it can run on microbatches.

`x[mask]` has no batch dimension. So all elements are computed instead, and the unselected ones are zeroed in the inputs
and in the results, which also stops their gradients.
"""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from lightning_pipe.capture.recorder import aten
from lightning_pipe.capture.shapes import Shapes
from lightning_pipe.graph.arguments import TENSOR
from lightning_pipe.graph.ir import Form, Node, Spec, Value
from lightning_pipe.graph.primitives import Scatter
from lightning_pipe.graph.rules import LOSSES, REDUCE_MEAN, REDUCE_NONE, BatchDim, Partial, arguments, batch_dims_of

_ROWS = BatchDim(0)
_BY_ONE_MASK = (tuple, (tuple, TENSOR, (list, TENSOR)), (dict, ()))
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")  # of integers by zero, they raise


class _Unmasked(NamedTuple):
    """What replaces `x[mask]` in the graph: the mask, and all of `x`, with its masked dimensions flattened."""

    mask: Value  # as the step gave it
    value: Value


def is_selection(node: Node | None) -> bool:
    """Whether the node is `x[mask]`, for an activation `x` and a constant mask that picks two elements or more."""
    if node is None or not (node.form.op is aten.masked_select.default or node.form.op is aten.index.Tensor):
        return False
    (source, mask, *_), is_index = node.ins, node.form.name == "index"
    covered = source.spec.shape[: len(mask.spec.shape) if is_index else None]
    is_mask = mask.is_constant and mask.spec.dtype == torch.bool and mask.spec.device == source.spec.device
    is_plain = source.weights is None and (node.form.tree == _BY_ONE_MASK or not is_index)
    return is_mask and is_plain and mask.spec.shape == covered and node.outs[0].spec.shape[0] > 1


class Masking:
    """A graph rewrite that makes operations on `x[mask]` work on all of `x`, which can be cut into microbatches.

    It remembers what it has rewritten, so use a new one for each graph.
    """

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._unmasked = shapes, dict[Value, _Unmasked]()
        self._made: list[Node] = []

    def __call__(self, node: Node) -> tuple[list[Node], list[Value]] | None:
        """Rewrite a node that reads `x[mask]` so that it works on all elements of `x`. None if it cannot.

        Returns the new nodes and results. The node itself is edited, since a new one would keep this batch's float
        arguments, such as a scale, in later batches.
        """
        slot = next((slot for slot, each in enumerate(node.ins) if is_selection(each.node)), None)
        if slot is None or (batch_dims := self._batch_dims(node, slot)) is None:
            return None
        self._made, self._beside, count = [], node, len(node.ins)
        mask, selected = self._mask_of(node.ins[slot]), node.ins[slot].spec.shape[0]
        flat = self._add(aten.reshape.default, mask, (-1,))
        node.ins = [self._among_all(each, flat) if place else each for each, place in zip(node.ins, batch_dims)]
        if node.form.name in LOSSES:  # some check their inputs
            node.ins = [self._zeroed(each, flat) if each.weights is None else each for each in node.ins]
        if isinstance(batch_dims[count], Partial):
            return self._made, self._reduced(node, flat, selected)
        wanted = {each: each.spec for each, place in zip(node.outs, batch_dims[count:]) if place}
        for each, spec in wanted.items():
            each.spec = spec.resized((*flat.spec.shape, *spec.shape[1:]))
        self._keep(node)
        return self._made, [
            self._selected(each, flat, mask, wanted[each]) if each in wanted else each for each in node.outs
        ]

    def _selected(self, value: Value, flat: Value, mask: Value, spec: Spec) -> Value:
        """Add a node that selects from `value`, a result for all of `x`, the elements that `x[mask]` has.

        It serves later operations that cannot work on all elements. `flat` is the flattened mask; `spec` is the
        result's.
        """
        form = Form(aten.index.Tensor, str(aten.index.Tensor), _BY_ONE_MASK, (value.spec, flat.spec), (spec,), TENSOR)
        selected = self._append(Node(form, [value, flat], self._beside.grad, 0))
        self._unmasked[selected] = _Unmasked(mask, value)
        return selected

    def _mask_of(self, selected: Value) -> Value:
        return self._unmasked[selected].mask if selected in self._unmasked else selected.node.ins[1]  # type: ignore[union-attr]

    def _batch_dims(self, node: Node, slot: int) -> tuple | None:
        """For a node whose input `slot` is `x[mask]`: which inputs and outputs have an entry per selected element.

        None if it could not run on all of `x`: it mixes the elements, or another input is not a constant.
        """
        form, values, count = node.form, (*node.ins, *node.outs), node.ins[slot].spec.shape[0]
        if node.call or form.is_random or isinstance(form.op, Scatter) or any(each.hooks for each in values):
            return None
        batch_dims, mask = batch_dims_of(form, slot, _ROWS, count), self._mask_of(node.ins[slot])
        if batch_dims is None or (form.name in _DIVISIONS and not form.outs[0].is_float):
            return None
        if any(
            isinstance(at, BatchDim) and (at, each.spec.shape[0]) != (_ROWS, count)
            for each, at in zip(values, batch_dims)
        ):
            return None
        for each, place in zip(node.ins, batch_dims):
            is_selected = place and is_selection(each.node) and self._mask_of(each) is mask
            if not is_selected and (each.grad or not each.is_constant):
                return None
        is_sum = form.name in ("sum", "mean", "nll_loss_forward") or form.name in LOSSES
        results = batch_dims[len(node.ins) :]
        return batch_dims if results[0] == _ROWS or (is_sum and not node.numbers) else None

    def _among_all(self, value: Value, flat: Value) -> Value:
        """Expand a value with an entry for each element of `x[mask]` to one with an entry for each element of `x`.

        `flat` is the flattened mask. The added entries are zero. In a constant, such as labels, they repeat a valid
        entry.
        """
        if value in self._unmasked:
            return self._unmasked[value].value
        if value.node is not None and not value.is_constant:
            source = value.node.ins[0] if value.grad else self._add(aten.detach.default, value.node.ins[0])
            return self._zeroed(self._add(aten.reshape.default, source, (-1, *value.spec.shape[1:])), flat)
        return self._add(_by_position, value, flat)

    def _zeroed(self, value: Value, flat: Value, filler: int = 0) -> Value:
        return self._add(aten.masked_fill.Scalar, value, self._add(_others, flat, len(value.spec.shape)), filler)

    def _reduced(self, node: Node, flat: Value, selected: int) -> list[Value]:
        named, result = arguments(node.form, node.ins), node.outs[0].spec
        if node.form.name == "nll_loss_forward":
            node.ins = [node.ins[0], self._zeroed(node.ins[1], flat, named["ignore_index"]), *node.ins[2:]]
            self._keep(node)
            return node.outs
        terms, is_mean = node.ins[0], node.form.name == "mean" or named.get("reduction") == REDUCE_MEAN
        if node.form.name in LOSSES:
            terms = self._add(node.form.op, *(named | {"reduction": REDUCE_NONE}).values())
        dims = named.get("dim") or list(range(len(terms.spec.shape)))
        wide = torch.promote_types(result.dtype, torch.float32) if result.is_float else result.dtype
        total = self._add(
            aten.sum.dim_IntList, self._zeroed(terms, flat), dims, named.get("keepdim", False), dtype=wide
        )
        count = selected * prod(terms.spec.shape[1:]) // max(prod(result.shape), 1)
        total = self._add(aten.div.Scalar, total, count) if is_mean else total
        return [total if wide == result.dtype else self._add(aten.to.dtype, total, result.dtype)]

    def _keep(self, node: Node) -> None:
        ins, outs = (tuple(each.spec for each in values) for values in (node.ins, node.outs))
        node.form = replace(node.form, ins=ins, outs=outs, cache={})
        self._made.append(node)

    def _add(self, op: Any, *args: Any, **kwargs: Any) -> Value:
        return self._append(Node(*self._shapes.applied(op, *args, **kwargs), self._beside.grad, 0))

    def _append(self, node: Node) -> Value:
        node.line = self._beside.line
        self._made.append(node)
        return node.outs[0]


def _by_position(selected: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    return selected.index_select(0, (flat.cumsum(0) - 1).clamp(min=0))


def _others(flat: torch.Tensor, dims: int) -> torch.Tensor:
    return flat.logical_not().reshape(-1, *[1] * (dims - 1))
