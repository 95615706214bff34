"""Replaces the heads of a graph by nodes that run in slices, each for a share of the positions."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import torch

from lightning_pipe.graph.arguments import TENSOR
from lightning_pipe.graph.batching import Cut
from lightning_pipe.graph.evaluate import spans
from lightning_pipe.graph.heads import Head, find_head, makes_logits, touching_logits
from lightning_pipe.graph.ir import Form, Node, Trace, Value
from lightning_pipe.graph.rules import BatchDim, Partial
from lightning_pipe.graph.slices import FEWEST_POSITIONS, SlicedHead
from lightning_pipe.plan.pieces import Measured
from lightning_pipe.plan.stages import ACTION_OVERHEAD

if TYPE_CHECKING:
    from lightning_pipe.runtime.lowering import Graph

_TWO_TENSORS = (tuple, (tuple, TENSOR, TENSOR), (dict, ()))
_SHARES_PER_RANK = 4  # in one rank's part of the work
_LEAST_GAIN = 20 * ACTION_OVERHEAD  # for each microbatch


class Slicing(NamedTuple):
    """How heads are cut along the sequence: into `shares` that can go to different stages, and those into slices.

    A stage computes one slice at a time, whose logits take at most `most_bytes`.
    """

    most_bytes: float = math.inf
    shares: int = 1


def logits_bytes(nodes: Sequence[Node], first: Node) -> int:
    """The bytes of the largest tensor in the head that begins at the node `first`, for the whole batch."""
    return _largest_result(touching_logits(nodes, first))


def _largest_result(nodes: Sequence[Node]) -> int:
    return max(each.spec.nbytes for node in nodes for each in node.outs)


def weigh_head(measured: Sequence[Measured], ranks: int) -> tuple[int, int]:
    """From the nodes' `measured` costs: the bytes of the largest logits, and a count of shares for their head.

    The count is 1 unless the head takes longer than an even part of the step on one of the `ranks`.
    """
    nodes, times = [each.node for each in measured], {each.node: each.usage.cost.time for each in measured}
    sliced = [each for each in nodes if isinstance(each.call, SlicedHead)]
    sizes = [(max(value.spec.nbytes for value in each.call.head.places), times[each]) for each in sliced]  # type: ignore[union-attr]
    heads = {tuple(touching_logits(nodes, first)) for first in filter(makes_logits, nodes)}
    sizes += [(_largest_result(head), sum(map(times.__getitem__, head))) for head in heads]
    size, part = max(sizes, default=(0, 0.0))[0], sum(times.values()) / ranks
    time = math.fsum(seconds for each, seconds in sizes if 2 * each > size)
    return size, math.ceil(_SHARES_PER_RANK * time / part) if time > part + _LEAST_GAIN else 1


def heads_to_slice(graph: "Graph", slicing: Slicing) -> list[Node]:
    """The first nodes of the heads that are to be sliced: their logits are too large, or several stages share them."""
    found = list(filter(makes_logits, graph.nodes)) if slicing != Slicing() else []
    sizes = {node: logits_bytes(graph.nodes, node) / graph.batching.microbatches for node in found}
    least = min(slicing.most_bytes, max(sizes.values(), default=0) / 2 if slicing.shares > 1 else math.inf)
    return [node for node in found if sizes[node] > least]


def sliced_values(nodes: Sequence[Node], slicing: Slicing, count: int) -> set[Value]:
    """The logits, and values made from them, that are too large for one slice even on `count` microbatches.

    The caller does not keep them for a step's later passes, since that would make them exist whole.
    """
    heads = filter(makes_logits, nodes) if slicing.most_bytes < math.inf else ()
    values = (value for each in heads for node in touching_logits(nodes, each) for value in node.outs)
    return {each for each in values if each.spec.nbytes > slicing.most_bytes * count}


def slice_heads(
    graph: "Graph", slicing: Slicing, stages: Mapping[str, int] | None, label_of: Callable[[Node], str]
) -> bool:
    """Replace the heads that `slicing` applies to by nodes that run in slices, and return whether there were any.

    Shares of a head that the plan's `stages` put on one stage become one node. `label_of` names a head by its product.
    """
    has_changed = False
    for first in heads_to_slice(graph, slicing):
        if first in graph.nodes and (head := find_head(graph.nodes, first, graph.batching.cuts, graph.results)):
            shares = _shares(head, label_of(first), slicing.shares, stages)
            if len(shares) > 1 or logits_bytes(graph.nodes, first) / graph.batching.microbatches > slicing.most_bytes:
                _replace(graph, head, shares, slicing.most_bytes)
                has_changed = True
    return has_changed


def _shares(head: Head, label: str, count: int, stages: Mapping[str, int] | None) -> dict[str, range]:
    """Divide a head's positions into at most `count` shares, by labels such as `lm_head#2` that split points can name.

    `stages` has the planned stage of each label. Neighbouring shares on one stage are merged.
    """
    has_extremes = any(head.places[each][0] in (Partial.MAX, Partial.MIN) for each in head.outs)
    count = 1 if has_extremes else max(min(count, head.positions // FEWEST_POSITIONS), 1)
    labels = [label, *(f"{label}#{number}" for number in range(2, count + 1))]
    pairs = zip(labels, spans(head.positions, count))
    groups = (list(each) for _, each in groupby(pairs, lambda pair: pair[0] if stages is None else stages.get(pair[0])))
    return {each[0][0]: range(each[0][1].start, each[-1][1].start + each[-1][1].size) for each in groups}


def _replace(graph: "Graph", head: Head, shares: Mapping[str, range], most_bytes: float) -> None:
    """Replace a head's nodes by one sliced node for each share of the positions, and the sum of their results."""
    members, cuts = [each.node for each in head.nodes], graph.batching.cuts
    own = {node: cuts.pop(node) for node in members if node in cuts}
    dims_by_node = [own[node].batch_dims if own else (None,) * len(node.ins) for node in members]
    read = (pair for node, batch_dims in zip(members, dims_by_node) for pair in zip(node.ins, batch_dims))
    ins = list(dict.fromkeys(pair for pair in read if pair[0] not in head.places))
    given, places = [each for each, _ in ins], [own[each.node].place_of(each) if own else None for each in head.outs]  # type: ignore[index]
    specs = tuple(each.spec for each in given), tuple(each.spec for each in head.outs)
    trace, grads = Trace(members, given, head.outs), tuple(each.grad for each in head.outs)
    learning, made, totals = graph.learning, list[Node](), list[Value]()
    for label, share in shares.items():
        call = SlicedHead(label, head, share, most_bytes, own, learning, ins)
        made.append(node := Node(Form(None, label, None, *specs, None, trace=trace, grads=grads), given, True, 0, call))
        if own:
            cuts[node] = Cut((*(place for _, place in ins), *places), own[members[0]].rows)
        sums = [_sum(total, part) for total, part in zip(totals, node.outs)]
        cuts |= {each: Cut((at,) * 3, cuts[node].rows) for each, at in zip(sums, places) if isinstance(at, BatchDim)}
        made += sums
        totals = [each.outs[0] for each in sums] or list(node.outs)
    for node in made:
        node.line = members[0].line
    for value, total in zip(head.outs, totals):
        assert total.node is not None
        value.node, total.node.outs[total.node.outs.index(total)] = total.node, value
    _insert(graph, members, made)


def _sum(one: Value, other: Value) -> Node:
    add = torch.ops.aten.add.Tensor
    return Node(Form(add, str(add), _TWO_TENSORS, (one.spec,) * 2, (one.spec,), TENSOR), [one, other], True, 0)


def _insert(graph: "Graph", members: Sequence[Node], made: Sequence[Node]) -> None:
    """Replace a head's nodes, `members`, by the new nodes `made`, at the position of the last member.

    Earlier nodes that need the head's results move after them.
    """
    end, later = graph.nodes.index(members[-1]), {each for node in made for each in node.outs}
    before, after = list[Node](), list[Node]()
    for node in (each for each in graph.nodes[:end] if each not in members):
        if later.isdisjoint(node.ins):
            before.append(node)
        else:
            after.append(node)
            later.update(node.outs)
    graph.nodes = [*before, *made, *after, *graph.nodes[end + 1 :]]
    for order, node in enumerate(graph.nodes):
        node.order = order
