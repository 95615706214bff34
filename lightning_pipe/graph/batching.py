"""Finds which nodes can run on microbatches, by spreading the batch dimension from node to node with the rules."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from lightning_pipe.graph.ir import Node, Trace, Value
from lightning_pipe.graph.rules import BatchDim, BatchDims, Partial, Place, batch_dims_of, has_rule

# The batching rule of calls: their batch dimensions, given that of one input or output, and the count of rows.
RowJudge = Callable[[Node, int, BatchDim, int], BatchDims | None]
_Uses = dict[Value, list[tuple[Node, int]]]


class Cut(NamedTuple):
    """How a node is split into microbatches: the batch dimension of each input and output, and the batch size."""

    batch_dims: BatchDims
    rows: int

    def place_of(self, value: Value) -> Place:
        """Where the batch dimension is in this result of the node."""
        assert value.node is not None
        return self.batch_dims[len(value.node.ins) + value.node.outs.index(value)]


class Batching(NamedTuple):
    """How a graph is split into microbatches: the batch dimensions of the nodes that run on them, and their count."""

    cuts: dict[Node, Cut]
    microbatches: int


class Followed(NamedTuple):
    """The result of following the batch dimension through a trace: where it is at each node, and if rows stay apart."""

    dims_by_node: dict[Node, BatchDims]
    batch_dims: BatchDims | None  # of the call, if its rows stay apart all the way
    is_readable: bool = True  # if not, its rows may stay apart though no rule shows it


def reads_weights(node: Node) -> bool:
    """Whether the node applies weights to activations or to the batch, as a layer does. A weight penalty does not."""
    if node.call is not None and node.call.weights:
        return True
    is_large = node.call is not None or bool(node.outs[0].spec.shape)  # and not a penalty that is added to the loss
    return is_large and node.outs[0].weights is None and any(each.weights for each in node.ins)


def _uses_in(nodes: Iterable[Node]) -> _Uses:
    uses: _Uses = defaultdict(list)
    for node in nodes:
        for slot, value in enumerate((*node.ins, *node.outs)):
            uses[value].append((node, slot))
    return uses


def _flood(
    uses: _Uses, seed: Value, place: BatchDim, rows: int, judge: RowJudge, allows: Callable[[Node, BatchDims], bool]
) -> tuple[dict[Value, BatchDim], dict[Node, BatchDims]]:
    """Propagate the batch dimension through the graph, forwards and backwards, from its `place` in the value `seed`.

    `judge` is the batching rule for calls, and `allows` may veto a node. Returns where the dimension is in each value
    and each node that was reached.
    """
    places, dims_by_node, pending = {seed: place}, dict[Node, BatchDims](), deque([seed])
    while pending:
        value = pending.popleft()
        for node, slot in uses.get(value, ()):
            if node in dims_by_node:
                continue
            if node.call:
                batch_dims = judge(node, slot, places[value], rows)
            else:
                batch_dims = batch_dims_of(node.form, slot, places[value], rows)
            if batch_dims is not None and allows(node, batch_dims):
                dims_by_node[node] = batch_dims
                for each, found in zip((*node.ins, *node.outs), batch_dims):
                    if isinstance(found, BatchDim) and each not in places:
                        places[each] = found
                        pending.append(each)
    return places, dims_by_node


def follow_trace(trace: Trace, slot: int, place: BatchDim, rows: int, judge: RowJudge) -> Followed:
    """Follow the batch dimension through a unit's trace from one input or output, to see if its rows stay apart.

    The unit runs as its own Python, so it can take microbatches only if every operation inside it can. `judge` is the
    batching rule for calls nested in it.
    """
    edge = [*trace.ins, *trace.outs]
    places, dims_by_node = _flood(_uses_in(trace.nodes), edge[slot], place, rows, judge, lambda *_: True)
    made: dict[Value, Place] = {each: places.get(each) for each in trace.ins}
    stuck = []
    for node in trace.nodes:
        batch_dims = dims_by_node.get(node) or (None,) * (len(node.ins) + len(node.outs))
        results = batch_dims[len(node.ins) :]
        made.update(zip(node.outs, results))
        fits = all(made.get(each) == wanted for each, wanted in zip(node.ins, batch_dims))
        draws_for_all_rows = node.form.is_random and node not in dims_by_node
        is_missed = node not in dims_by_node and any(each in places for each in node.outs)
        if not fits or draws_for_all_rows or is_missed or any(isinstance(each, Partial) for each in results):
            stuck.append(node)
    batch_dims = tuple(made.get(each) for each in edge)
    if not stuck and batch_dims[slot] == place and any(batch_dims[len(trace.ins) :]):
        return Followed(dims_by_node, batch_dims)
    is_understood = all(not node.call and has_rule(node.form) for node in stuck)
    return Followed(dims_by_node, None, is_understood and not is_routed(trace.nodes))


def is_routed(nodes: Iterable[Node]) -> bool:
    """Whether the nodes compute indices from activations, as the router of a mixture of experts does with `topk`.

    Such a unit may keep its rows apart though the batching rules cannot show it, since it sorts and unsorts them.
    """
    return any(
        (node.form.trace is not None and is_routed(node.form.trace.nodes))
        or (node.form.name in ("topk", "argmax", "argmin", "sort", "multinomial", "max") and _makes_indices(node))
        for node in nodes
    )


def _makes_indices(node: Node) -> bool:
    return not node.outs[-1].spec.is_float and node.ins[0].weights is None


def find_batching(
    nodes: Sequence[Node], count: int, batch_rows: int, learning: Collection[Value], judge: Callable[[int], RowJudge]
) -> Batching:
    """Find which nodes can run on microbatches, of which there are at most `count`, and along which dimension.

    `judge(count)` gives the batching rule for units, and `learning` has the values that get a gradient.
    """
    computed = [node for node in nodes if node.outs and node.outs[0].weights is None]
    uses, heavy = _uses_in(computed), [node for node in computed if reads_weights(node)]
    cuts: dict[Node, Cut] = {}

    def allows(node: Node, batch_dims: BatchDims) -> bool:
        if node in cuts or any(place and _is_weight_or_its_view(each) for each, place in zip(node.ins, batch_dims)):
            return False
        # A gradient would be shared among equal extremes in each microbatch, and not among all.
        return batch_dims[-1] not in (Partial.MAX, Partial.MIN) or node.outs[0] not in learning

    tried: set[tuple[Node, int, int]] = set()
    for seed in heavy if count > 1 else ():
        best: tuple[int, int, dict[Node, BatchDims]] = (0, 0, {})
        wanted = sum(node not in cuts for node in heavy)
        for dim, rows in () if seed in cuts else _candidates(seed.outs[0], batch_rows, count if cuts else 2):
            if best[0] < wanted and (seed, dim, rows) not in tried:
                places, dims_by_node = _flood(uses, seed.outs[0], BatchDim(dim), rows, judge(min(count, rows)), allows)
                covered = [node for node in heavy if node in dims_by_node]
                tried.update((node, places[node.outs[0]].dim, rows) for node in covered if node.outs[0] in places)
                is_worthwhile = rows == batch_rows or 2 * len(covered) > wanted
                best = (len(covered), rows, dims_by_node) if is_worthwhile and len(covered) > best[0] else best
        if best[0]:
            cuts |= {node: Cut(batch_dims, best[1]) for node, batch_dims in best[2].items()}
            count = min(count, best[1])
    return Batching(cuts, count if cuts else 1)


def _candidates(value: Value, batch_rows: int, fewest: int) -> list[tuple[int, int]]:
    """Guesses at a value's batch dimension, as pairs of a dimension and its number of rows, the likeliest first.

    Those that match the expected batch size, `batch_rows`, are preferred. None has fewer than `fewest` rows.
    """
    sizes = list(enumerate(value.spec.shape[: 2 if len(value.spec.shape) > 2 else 1]))
    found = [(dim, size) for dim, size in sizes if size == batch_rows] + sizes
    found += [(0, batch_rows) for _, size in sizes[:1] if batch_rows and size % batch_rows == 0]
    return [(dim, rows) for dim, rows in dict.fromkeys(found) if rows >= fewest]


def _is_weight_or_its_view(value: Value) -> bool:
    """Whether the value is a weight, or is made from one and no larger, as its transpose is.

    Those are never cut into microbatches. A weight that is expanded to the batch's rows, like a class token, may be.
    """
    if not value.weights:
        return False
    size = prod(value.spec.shape)
    while value.node is not None:
        value = max(value.node.ins, key=lambda each: bool(each.weights))
    return size <= prod(value.spec.shape)


def find_phases(nodes: Sequence[Node], batching: Batching) -> tuple[dict[Node, int], dict[Node, Cut]]:
    """Give each node the number of its phase. Odd phases run on microbatches, and even ones on the whole batch.

    Also returns the batch dimensions of the nodes on microbatches. To those in `batching` it adds nodes without rows
    that each microbatch can repeat, so that they need no barrier.
    """
    phases, cuts = dict[Node, int](), dict(batching.cuts)
    for node in nodes:
        if node.outs[0].weights is not None:
            continue
        sources = [(slot, each) for slot, each in enumerate(node.ins) if each.node in phases]
        if node not in cuts and (alike := _made_alike(node, [each for _, each in sources], cuts)):
            cuts[node] = alike
        cut, phase = cuts.get(node), 0
        for slot, value in sources:
            assert value.node is not None
            source, fits = cuts.get(value.node), True
            if source is not None:
                place = source.place_of(value)
                fits = cut is not None and (place is None or (place, source.rows) == (cut.batch_dims[slot], cut.rows))
            phase = max(phase, phases[value.node] + (not fits or bool(value.hooks)))
        phases[node] = phase + (phase % 2 != (cut is not None))
    return phases, cuts


def _made_alike(node: Node, sources: Sequence[Value], cuts: Mapping[Node, Cut]) -> Cut | None:
    found = [(cuts[each.node], each) for each in sources if each.node is not None and each.node in cuts]
    if not found or node.call or node.form.is_random or any(cut.place_of(each) for cut, each in found):
        return None
    return Cut((None,) * (len(node.ins) + len(node.outs)), found[0][0].rows)
