"""Rewrites a job's graph for microbatches: opens units that mix rows, slices heads, and turns fused means into sums."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from lightning_pipe.capture.recorder import aten
from lightning_pipe.graph.batching import Batching, find_batching, reads_weights
from lightning_pipe.graph.evaluate import counted_labels
from lightning_pipe.graph.heads import elements, makes_logits
from lightning_pipe.graph.ir import CountedMean, Node, Value, ancestors, differentiated
from lightning_pipe.graph.job import Job
from lightning_pipe.graph.rules import Partial
from lightning_pipe.runtime.dividing import has_join, is_join, on_shares
from lightning_pipe.runtime.masking import Masking, is_selection
from lightning_pipe.runtime.retracing import Retracing, can_open
from lightning_pipe.runtime.row_analysis import RowAnalysis, most_microbatches
from lightning_pipe.runtime.slicing import Slicing, heads_to_slice, slice_heads

Rewrite = Callable[[Node], tuple[Sequence[Node], Sequence[Value]] | None]  # the nodes that replace one, and its results
_HOOKED = {0: lambda gradient: None}  # marks a value, whose hooks are those of the job that runs


@dataclass
class Graph:
    """A copy of a job's graph, to be rewritten and compiled.

    Later batches reuse it, so it has nodes of its own, and does not keep the first batch's alive.
    """

    nodes: list[Node]
    leaves: list[Value]
    targets: list[Value]
    roots: list[Value]
    writes: list[tuple[str, Value]]
    hooked: list[tuple[int, Value]]
    origins: dict[Node, tuple[int, bool]]  # the job's node that each comes from, and whether it is that very one
    wanted: int = 1  # microbatches, at most
    batching: Batching = field(default_factory=lambda: Batching({}, 1))

    @classmethod
    def of(cls, job: Job) -> "Graph":
        copies = {each: _copy_leaf(each) for each in job.leaves}
        nodes, aliases = [], _needless_aliases(job)
        for order, node in enumerate(job.nodes):
            if node in aliases:
                copies[node.outs[0]] = copies[node.ins[0]]
                continue
            nodes.append(copy := node.like([copies[each] for each in node.ins], order))
            copy.seed = 0  # from here on an offset to the seed that its origin has in each batch
            copies.update(zip(node.outs, copy.outs))
            for each in copy.outs:
                each.hooks = _HOOKED if each.hooks and job.roots else None  # type: ignore[assignment]
        values = list(job.slots)
        return cls(
            nodes, [copies[each] for each in job.leaves], [copies[each] for each in job.targets],
            [copies[each] for each in job.roots], [(name, copies[each]) for name, each in job.writes],
            [(slot, copies[values[slot]]) for slot in job.hooked], {node: (node.order, True) for node in nodes},
        )  # fmt: skip

    @property
    def results(self) -> list[Value]:
        """The graph's outputs: the values that the step wants, its losses, and what it writes to weights."""
        return [*self.targets, *self.roots, *(each for _, each in self.writes)]

    @property
    def learning(self) -> set[Value]:
        return differentiated(self.nodes, self.roots)

    def rewrite(self, rewrite: Rewrite) -> bool:
        """Apply a rewrite rule to each node of the graph, and return whether it replaced any."""
        copies, nodes, origins, has_changed = dict[Value, Value](), list[Node](), {}, False
        for old in self.nodes:
            node = old.like([copies.get(each, each) for each in old.ins], len(nodes))
            made, outs = (found := rewrite(node)) or ([node], node.outs)
            for index, each in enumerate(each for each in made if each.form.is_random and each is not node):
                each.seed = hash((old.seed, index))  # the same in every job, so that a read sees the draw that trains
            for each in made:
                each.order, origins[each] = len(nodes), (self.origins[old][0], self.origins[old][1] and each is node)
                if old.region is not None:
                    each.region = old.region
                elif each.region is not None:
                    each.region = old.order, each.region
                nodes.append(each)
            for before, after in zip(old.outs, outs):
                copies[before], after.hooks = after, before.hooks or after.hooks
            has_changed |= found is not None
        if has_changed:
            self.targets = [copies.get(each, each) for each in self.targets]
            self.roots = [copies.get(each, each) for each in self.roots]
            self.writes = [(name, copies.get(each, each)) for name, each in self.writes]
            self.hooked = [(slot, copies.get(each, each)) for slot, each in self.hooked]
            self.nodes = ancestors(self.results, lambda _: False)
            self.origins = origins
        return has_changed

    def forget_data(self) -> None:
        for each in self.leaves:
            each.data = None
        for each in (value for node in self.nodes for value in node.outs):
            each.data = None


def _needless_aliases(job: Job) -> set[Node]:
    """The alias nodes that can be dropped from a job.

    An opened unit has them for its arguments, which would otherwise be sent twice from stage to stage.
    """
    distinct = {*job.targets, *job.roots, *(value for _, value in job.writes)}
    distinct.update(each for node in job.nodes if node.call is not None for each in node.ins)
    aliases = (node for node in job.nodes if node.form.op is aten.alias.default and node.outs[0] not in distinct)
    return {node for node in aliases if not node.outs[0].hooks and node.outs[0].grad == node.ins[0].grad}


def _copy_leaf(value: Value) -> Value:
    copy = Value(value.spec, None, value.grad and value.node is None)
    if value.weight is not None:
        copy.weight, copy.weights, copy.kept = value.weight, value.weights, value.kept
    elif value.node is None or value.holders == frozenset():
        copy.data = value.data
    else:
        copy.weights, copy.holders = None, value.holders
    return copy


class Lowering:
    """Rewrites a job's graph so that it can be cut into microbatches. All ranks of a replica use it together."""

    def __init__(
        self, retracing: Retracing, row_analysis: RowAnalysis, holders: Callable[[Sequence[str]], Collection[int]],
        slicing: Callable[[], Slicing],
    ) -> None:  # fmt: skip
        self._retracing, self._row_analysis, self._common_holders, self._slicing = (
            retracing,
            row_analysis,
            holders,
            slicing,
        )

    def lower(self, job: Job, count: int, batch_rows: int, stages: Mapping[str, int] | None = None) -> Graph:
        """The job's graph, rewritten for at most `count` microbatches and with its heads in slices.

        `batch_rows` is a guess at the size of the batch dimension. `stages` gives the planned stage of each share of a
        head.
        """
        graph, slicing = self._batched(job, count, batch_rows, self._must_open), self._slicing()
        if not (heads := heads_to_slice(graph, slicing)):
            return graph
        least, units = min(max(map(elements, each.outs)) for each in heads), dict[str, str]()

        def must_open(node: Node) -> bool:
            assert node.call is not None
            is_head = makes_logits(node) and max(map(elements, node.outs)) >= least
            units.update(dict.fromkeys(node.call.weights if is_head else (), node.label))
            return is_head or self._must_open(node)

        def label_of(product: Node) -> str:
            weight = min(name for each in product.ins if len(each.spec.shape) > 1 for name in each.weights or ())
            return units.get(weight, f"{weight}#logits")

        opened = self._batched(job, count, batch_rows, must_open)
        chosen, other = (opened, graph) if slice_heads(opened, slicing, stages, label_of) else (graph, opened)
        other.forget_data()
        return chosen

    def _batched(self, job: Job, count: int, batch_rows: int, must_open: Callable[[Node], bool]) -> Graph:
        graph = Graph.of(job)
        graph.wanted = count
        while graph.rewrite(partial(self._opened, must_open)):
            pass
        if count > 1 and any(map(is_selection, graph.nodes)):
            graph.rewrite(Masking(self._retracing.traces.shapes))
        if any(map(is_join, graph.nodes)):
            graph.rewrite(on_shares)
        while count > 1:
            graph.rewrite(partial(self._as_sum, _used(graph)))
            graph.batching = find_batching(
                graph.nodes,
                count,
                batch_rows,
                graph.learning,
                lambda found: partial(self._row_analysis.batch_dims, found),
            )
            uncut = {node.call for node in graph.nodes if node not in graph.batching.cuts and reads_weights(node)}
            if batch_rows < 2 or not graph.rewrite(partial(self._opened, partial(_is_among, uncut))):
                if (most := most_microbatches(graph.nodes, graph.batching, batch_rows) or count) >= count:
                    break
                count = most
        return graph

    def _must_open(self, node: Node) -> bool:
        assert node.call is not None
        is_spread = bool(node.call.weights) and not self._common_holders(node.call.weights)
        has_loss = any(not each.spec.shape and each.spec.is_float for each in node.outs)
        is_divided_head = makes_logits(node) and has_join(node)
        return is_spread or has_loss or is_divided_head or node.call.module in self._retracing.traces.opened

    def _opened(self, is_wanted: Callable[[Node], bool], node: Node) -> tuple[list[Node], list[Value]] | None:
        return self._retracing.opened(node) if can_open(node) and is_wanted(node) else None

    def _as_sum(self, used: set[tuple[object, int]], node: Node) -> tuple[list[Node], list[Value]] | None:
        """Rewrite a fused loss that averages over labels as a sum per microbatch, divided by the batch's label count.

        Returns the new nodes and results. None for other nodes, or if a further output of the call is among the `used`.
        """
        form = node.form
        is_loss = (
            node.call and form.trace is None and not form.outs[0].shape and form.outs[0].is_float and not form.written
        )
        gives_more = any((node.call, index) in used for index in range(1, len(form.outs)))
        if not is_loss or gives_more or "reduction" in form.cache:
            return None
        if (found := self._row_analysis.reduction(node)) is None:
            return None
        has_rows, mean = found
        if not isinstance(mean, CountedMean):
            form.cache["reduction"] = found
            return None
        if not mean.is_tested or not node.ins[mean.slot].is_constant:
            return None
        total = form.outs[0]._replace(dtype=torch.float32)
        summed = replace(form, outs=(total, *form.outs[1:]), counted=mean, cache={"reduction": (has_rows, Partial.SUM)})
        nodes = [Node(summed, node.ins, node.grad, 0, node.call)]
        nodes.append(self._node(_count_labels, [node.ins[mean.slot]], tuple(mean), node))
        nodes.append(self._node(aten.div.Tensor, [each.outs[0] for each in nodes], (), node))
        if form.outs[0] != total:
            nodes.append(self._node(aten.to.dtype, nodes[-1].outs, (form.outs[0].dtype,), node))
        nodes[0].line = node.line
        return nodes, [nodes[-1].outs[0], *nodes[0].outs[1:]]

    def _node(self, op: object, ins: Sequence[Value], rest: tuple, beside: Node) -> Node:
        node = Node(*self._retracing.traces.shapes.applied(op, *ins, *rest), beside.grad, 0)
        node.line = beside.line
        return node


def _is_among(calls: Collection[object], node: Node) -> bool:
    return node.call in calls


def _count_labels(labels: torch.Tensor, *mean: Any) -> torch.Tensor:
    """Count the labels that a mean loss divides by. `mean` has the fields of a `CountedMean`, with the ignored label.

    The count is at least 1, so that a batch without labels gets zero gradients, and not NaN.
    """
    return counted_labels(labels, CountedMean(*mean)).sum(dtype=torch.float32).clamp(min=1)


def _used(graph: Graph) -> set[tuple[object, int]]:
    """The outputs of calls that something in the graph reads, as pairs of the call and the output's index."""
    values = (*graph.targets, *graph.roots, *(each for node in graph.nodes for each in node.ins))
    return {(each.node.call, each.node.outs.index(each)) for each in values if each.node is not None and each.node.call}
