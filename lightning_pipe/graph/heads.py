"""Finds heads: the matrix product that makes logits, with the operations after it that treat each token separately.

The batching rules are applied to the sequence dimension, to show that a head can run on slices of the sequence.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from lightning_pipe.graph.batching import Cut
from lightning_pipe.graph.ir import Node, Value
from lightning_pipe.graph.rules import BatchDim, BatchDims, Partial, Place, arguments, batch_dims_of

_WIDENING = 4  # logits are at least this many times as large as the states that they are made from
_PRODUCTS = ("mm", "addmm")


class Positions(NamedTuple):
    """The range of the logits' sequence positions that a value covers. `logits[:, :-1]` covers all but the last."""

    start: int
    size: int


class HeadNode(NamedTuple):
    """A node of a head, with the sequence dimension of each of its tensors, and the range of positions it covers."""

    node: Node
    batch_dims: BatchDims | None
    covered: Positions


class Head(NamedTuple):
    """The nodes from the product that makes logits to the small results, such as a loss, that later nodes read."""

    nodes: list[HeadNode]
    places: dict[Value, tuple[Place, Positions]]  # of the nodes' results
    outs: list[Value]

    @property
    def positions(self) -> int:
        return self.nodes[0].covered.size


def elements(value: Value) -> int:
    return prod(value.spec.shape)


def makes_logits(node: Node) -> bool:
    """Whether a node looks like an output layer: it applies weights, and its result is far larger than its input."""
    if not (node.call.weights if node.call else node.form.name in _PRODUCTS and _applies_a_matrix(node)):
        return False
    states = sum(elements(each) for each in node.ins if each.weights is None and each.spec.is_float)
    return 0 < _WIDENING * states <= max(map(elements, node.outs))


def touching_logits(nodes: Sequence[Node], first: Node) -> list[Node]:
    """The nodes that make or read the logits of node `first`, or derived tensors about as large, such as a softmax."""
    least = max(map(elements, first.outs)) / _WIDENING
    found, logits, count = {first}, set(first.outs), 0
    while count < (count := len(found)):
        for node in nodes:
            large = [each for each in (*node.ins, *node.outs) if each.weights is None and elements(each) > least]
            if not logits.isdisjoint(large):
                found.add(node)
                logits.update(large)
    return [node for node in nodes if node in found]


def find_head(nodes: Sequence[Node], first: Node, cuts: Mapping[Node, Cut], wanted: Sequence[Value]) -> Head | None:
    """Find the head that starts at `first`, the matrix product that makes logits. `cuts` has nodes' batch dimensions.

    None if it cannot run in slices, because a node needs the whole logits or they are among the `wanted` values.
    """
    touching = touching_logits(nodes, first)
    products = {node for node in touching if makes_logits(node)}
    if any(node.call for node in touching):
        return None
    for place, positions in _candidates(touching, first, cuts.get(first)):
        head_nodes, places = _follow(nodes, products, place, positions, cuts)
        inside = {each.node for each in head_nodes}
        if inside.issuperset(touching):
            read = {*wanted, *(each for node in nodes if node not in inside for each in node.ins)}
            outs = [each for each in places if each in read]
            if all(places[each][0] and _WIDENING * elements(each) <= elements(first.outs[0]) for each in outs):
                return Head(head_nodes, places, outs)
    return None


def _candidates(nodes: Sequence[Node], product: Node, cut: Cut | None) -> Iterator[tuple[BatchDim, int]]:
    """Guesses at where the sequence is in the first dimension of the logits, which flattens batch and sequence.

    Each is a place and a sequence length, the longest first. The node `product` makes the logits, and `cut` has its
    batch dimensions.
    """
    tokens, rows = product.outs[0].spec.shape[0], cut and cut.place_of(product.outs[0])
    shapes = (each.spec.shape for node in nodes for each in node.outs)
    found = {(prod(shape[:dim]), size) for shape in shapes for dim, size in enumerate(shape[:-1])}
    outer, inner = (rows.outer, rows.outer * cut.rows) if cut and isinstance(rows, BatchDim) else (1, 1)
    for before, size in sorted(found | {(inner, tokens // inner)}, key=lambda each: (-each[1], each[0])):
        if size > 1 and tokens % (before * size) == 0 and (before % inner == 0 or outer % (before * size) == 0):
            yield BatchDim(0, before), size


def _follow(
    nodes: Sequence[Node], products: set[Node], start: BatchDim, positions: int, cuts: Mapping[Node, Cut]
) -> tuple[list[HeadNode], dict[Value, tuple[Place, Positions]]]:
    head_nodes, places, later = list[HeadNode](), dict[Value, tuple[Place, Positions]](), set[Value]()
    for node in nodes:
        sources = {slot: places[each] for slot, each in enumerate(node.ins) if each in places}
        if not (sources or node in products) and later.isdisjoint(node.ins):
            continue
        given = sources or {len(node.ins): (start, Positions(0, positions))}
        is_free = later.isdisjoint(node.ins) and _shares_microbatches(node, places, head_nodes, cuts)
        is_next_layer = node not in products and _applies_a_matrix(node)
        head_node = _as_head_node(node, given) if is_free and not is_next_layer else None
        if head_node is None:
            later.update(node.outs)
            continue
        head_nodes.append(head_node)
        results = [given[0][0]] if head_node.batch_dims is None else head_node.batch_dims[len(node.ins) :]
        places |= {each: (place, head_node.covered) for each, place in zip(node.outs, results)}
    return head_nodes, places


def _applies_a_matrix(node: Node) -> bool:
    return any(each.weights and len(each.spec.shape) > 1 for each in node.ins)


def _shares_microbatches(
    node: Node, inside: Mapping[Value, object], head_nodes: Sequence[HeadNode], cuts: Mapping[Node, Cut]
) -> bool:
    """Whether a node runs on the same microbatches as the head's nodes found so far, with no barrier in between.

    `inside` has those nodes' results, and `cuts` each node's batch dimensions.
    """
    cut, first = cuts.get(node), cuts.get(head_nodes[0].node if head_nodes else node)
    if cut is None or first is None:
        return cut is first
    pairs = [(each, place) for each, place in zip(node.ins, cut.batch_dims) if each in inside]
    return cut.rows == first.rows and all(cuts[each.node].place_of(each) == place for each, place in pairs)  # type: ignore[index]


def _as_head_node(node: Node, given: Mapping[int, tuple[Place, Positions]]) -> HeadNode | None:
    """Describe how a node runs on a slice of the sequence, as one of a head's nodes. None if it cannot.

    `given` has, by slot, the sequence dimension and range of positions of the tensors for which they are known.
    """
    slot, (place, covered) = next(iter(given.items()))
    if node.call or node.form.is_random or any(each.hooks for each in node.outs) or not isinstance(place, BatchDim):
        return None
    if (narrowed := _narrowed(node, place, covered)) is not None:
        return HeadNode(node, None, narrowed)
    batch_dims = batch_dims_of(node.form, slot, place, covered.size)
    if batch_dims is None or any((batch_dims[index], covered) != each for index, each in given.items()):
        return None
    # A gradient would be shared among equal extremes in each slice, and not among all.
    is_extreme = batch_dims[-1] in (Partial.MAX, Partial.MIN)
    return None if is_extreme and node.outs[0].grad else HeadNode(node, batch_dims, covered)


def _narrowed(node: Node, place: BatchDim, covered: Positions) -> Positions | None:
    """The range of sequence positions that is left after a node such as `logits[:, :-1]`. None for other nodes.

    The node's input has its sequence dimension at `place`, and has the positions `covered`.
    """
    if node.form.name != "slice":
        return None
    named, shape = arguments(node.form), node.ins[0].spec.shape
    if named["dim"] % len(shape) != place.dim or shape[place.dim] != covered.size or named["step"] != 1:
        return None
    kept = range(covered.size)[named["start"] : named["end"]]
    return Positions(covered.start + kept.start, len(kept)) if len(kept) > 1 else None
