"""Under tensor parallelism, moves the all-gather of the logits past the loss, so that no rank holds them all."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_pipe.graph import divided
from lightning_pipe.graph.arguments import ONE_TENSOR, TENSOR
from lightning_pipe.graph.divided import OnShares
from lightning_pipe.graph.evaluate import spec_in
from lightning_pipe.graph.ir import Form, Node, Spec, Value
from lightning_pipe.graph.primitives import Scatter
from lightning_pipe.graph.rules import REDUCE_MEAN, BatchDim, Place, arguments, batch_dims_of


def is_join(node: Node | None) -> bool:
    return node is not None and isinstance(node.form.op, OnShares) and node.form.op.function is divided.join


def has_join(node: Node) -> bool:
    """Whether the node gathers the tensor ranks' shares of the logits, itself or anywhere in its trace."""
    return is_join(node) or (node.form.trace is not None and any(map(has_join, node.form.trace.nodes)))


def on_shares(node: Node) -> tuple[list[Node], list[Value]] | None:
    """Rewrite an operation on gathered logits so that it runs on each tensor rank's share. None if it cannot.

    Returns the new nodes and results. The node itself is edited, since a new one would keep this batch's float
    arguments, such as a temperature, in later batches.
    """
    slot = next((slot for slot, each in enumerate(node.ins) if is_join(each.node)), None)
    form, has_hooks = node.form, any(each.hooks for each in (*node.ins, *node.outs))
    if slot is None or has_hooks or node.call or form.is_random or isinstance(form.op, (Scatter, OnShares)):
        return None
    join: OnShares = node.ins[slot].node.form.op  # type: ignore[union-attr]
    count, size = len(node.ins), join.axis.group.size
    batch_dims = batch_dims_of(form, slot, BatchDim(join.dim), size)
    if batch_dims is None or not all(isinstance(each, BatchDim) for each in batch_dims[count:]):
        if slot or not _works_along(form, join.dim):
            return None
        op = OnShares((divided.KEEPING_SHARES | divided.REDUCING)[form.name], join.axis, join.dim, form)
        kept = BatchDim(join.dim) if form.name in divided.KEEPING_SHARES else None
        batch_dims = (BatchDim(join.dim), *[None] * (count - 1), *[kept] * len(node.outs))
        form = replace(form, op=op, label=op.__name__)
    elif any(isinstance(each, BatchDim) and each.outer > 1 for each in batch_dims):
        return None
    before = list[Node]()
    node.ins = [_share(each, place, join, node, before) for each, place in zip(node.ins, batch_dims)]
    wholes = [each.spec for each in node.outs]
    for each, place in zip(node.outs, batch_dims[count:]):
        each.spec = spec_in(each.spec, place, 1, size)
    node.form = replace(form, ins=_specs(node.ins), outs=_specs(node.outs), cache={})
    joins = {
        each: _node(replace(join, dim=place.dim), each, whole, node)
        for each, place, whole in zip(node.outs, batch_dims[count:], wholes)
        if isinstance(place, BatchDim)
    }
    return [*before, node, *joins.values()], [joins[each].outs[0] if each in joins else each for each in node.outs]


def _works_along(form: Form, dim: int) -> bool:
    """Whether the operation, such as a softmax or a sum, is along `dim` and has a version for divided logits."""
    if form.name not in (divided.KEEPING_SHARES | divided.REDUCING) or form.written:
        return False
    named, rank = arguments(form), len(form.ins[0].shape)
    if "reduction" in named:
        return dim == 1 and named["reduction"] != REDUCE_MEAN
    given = [named["dim"]] if isinstance(named.get("dim"), int) else named.get("dim") or range(rank)
    dims = {each % rank for each in given}
    return dim in dims if form.name == "sum" else dims == {dim} and named.get("dim") is not None


def _share(value: Value, place: Place, join: OnShares, reader: Node, made: list[Node]) -> Value:
    """The input that the node `reader` gets in place of `value` when it runs on one tensor rank's share of the logits.

    `place` is the dimension of `value` to split, if any, and `join` the logits' gather. New nodes are added to `made`.
    """
    if not isinstance(place, BatchDim):
        if not value.grad:
            return value
        made.append(_node(replace(join, function=divided.fan_out), value, value.spec, reader))
    elif value.node is not None and is_join(value.node) and value.node.form.op.dim == place.dim:
        return value.node.ins[0]
    else:
        spec = spec_in(value.spec._replace(strides=None), place, 1, join.axis.group.size)
        op = replace(join, function=divided.split, dim=place.dim)
        made.append(_node(op, value, Spec.of(spec.empty("meta"), spec.device), reader))
    return made[-1].outs[0]


def _node(op: OnShares, value: Value, spec: Spec, beside: Node) -> Node:
    node = Node(Form(op, op.__name__, ONE_TENSOR, (value.spec,), (spec,), TENSOR), [value], beside.grad, 0)
    node.line = beside.line
    return node


def _specs(values: Sequence[Value]) -> tuple[Spec, ...]:
    return tuple(each.spec for each in values)
