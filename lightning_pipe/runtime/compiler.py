"""Compiles a graph into phases of stages. Every rank derives the same program, so messages hold only tensors.

Consecutive stages are on one rank or on neighbours, and a value is handed from stage to stage until its last use.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import ONE_TENSOR, TENSOR
from lightning_pipe.graph.batching import Cut, find_phases, reads_weights
from lightning_pipe.graph.ir import Form, Node, Value
from lightning_pipe.graph.linear import LinearTail, linear_tail
from lightning_pipe.graph.rules import BatchDim
from lightning_pipe.graph.slices import SlicedHead
from lightning_pipe.graph.weights import Weights
from lightning_pipe.runtime.lowering import Graph
from lightning_pipe.runtime.program import MICROBATCH, Phase, PlacedNode, Program, Stage, StageLayout


def compile_graph(graph: Graph, weights: Weights, layout: StageLayout, ranks: int) -> Program:
    writes = [
        (name, rank, _alias(graph, value)) for name, value in graph.writes for rank in sorted(weights.holders[name])
    ]
    _mark_activations(graph, weights)
    learning = graph.learning
    numbers, cuts = find_phases(graph.nodes, graph.batching)
    compiler = _Compiler(graph, weights, layout, ranks, cuts, learning, {value.node: rank for _, rank, value in writes})
    wanted = [*graph.targets, *graph.roots, *[each for _, _, each in writes], *[each for _, each in graph.hooked]]
    later = [each for node in numbers for each in node.ins if _is_earlier(each, node, numbers)]
    unassigned = [each for each in wanted if each.weights is not None]
    by_number: dict[int, list[Node]] = defaultdict(list, {0: []} if unassigned else {})
    for node, number in numbers.items():
        by_number[number].append(node)
    phases = {
        number: compiler.phase(by_number[number], number, {*wanted, *later}, [] if number else unassigned)
        for number in sorted(by_number)
    }
    _note_last_reads(list(phases.values()), {*wanted, *learning})
    program = Program(graph, list(phases.values()), learning, compiler.resident, writes, None, None, None)
    _find_main(program, phases, by_number, numbers, cuts)
    return program


def _alias(graph: Graph, value: Value) -> Value:
    """Add an alias node for the value that the step writes to a weight or buffer, and return its result.

    Each holder of the weight gets such a node on its own rank, so the new value is sent to all of them.
    """
    alias, specs = torch.ops.aten.alias.default, (value.spec,)
    form = Form(alias, str(alias), ONE_TENSOR, specs, specs, TENSOR)
    graph.nodes.append(node := Node(form, [value], False, graph.nodes[-1].order + 1 if graph.nodes else 0))
    node.outs[0].weights = None
    return node.outs[0]


def _mark_activations(graph: Graph, weights: Weights) -> None:
    """Make values that depend only on weights count as activations, to be computed once and sent on, where they must.

    That is so if no one rank has all their weights, or if they have gradient hooks. Any other, such as `w.t()`, is
    computed again by each stage that uses it.
    """
    for node in graph.nodes:
        names = node.outs[0].weights
        is_bound = any(each.weights is None for each in node.ins) or any(each.hooks for each in node.outs)
        if is_bound or (names and not weights.common_holders(names)):
            for each in node.outs:
                each.weights = None


def _note_last_reads(phases: Sequence[Phase], live: set[Value]) -> None:
    for phase in reversed(phases):
        phase.freed = [
            each for stage in phase.stages for each in stage.given if each.weights is None and each not in live
        ]
        live.update(phase.freed)


def _is_earlier(value: Value, reader: Node, numbers: Mapping[Node, int]) -> bool:
    """Whether the value is computed in an earlier phase than the node `reader`. `numbers` has each node's phase."""
    return value.node is not None and numbers.get(value.node, numbers[reader]) < numbers[reader]


def _is_cut_later(reader: Node, numbers: Mapping[Node, int], cuts: Mapping[Node, Cut]) -> bool:
    """Whether the node `reader` takes microbatches of a tensor that phase 0 has computed for the whole batch.

    `numbers` has each node's phase, and `cuts` the batch dimensions of those that run on microbatches.
    """
    places = cuts[reader].batch_dims if reader in cuts else ()
    return any(place and each.node and numbers.get(each.node) == 0 for each, place in zip(reader.ins, places))


def _first_barrier(model: Sequence[int], numbers: Mapping[Node, int], cuts: Mapping[Node, Cut]) -> Node | None:
    """The barrier to name when telling the user why a step is slow.

    `model` lists the phases that apply weights, `numbers` has each node's phase, and `cuts` the nodes on microbatches.
    """
    uncut = [node for node in numbers if reads_weights(node) and node not in cuts]
    joining = [
        node
        for node in numbers
        if any(_is_earlier(each, node, numbers) and (each.node in cuts or each.hooks) for each in node.ins)
    ]
    calls = [node for node in uncut if node.call and numbers[node] in model]
    return next(iter([*calls, *(joining if any(each % 2 for each in model) else ()), *uncut]), None)


def _find_main(
    program: Program,
    phases: dict[int, Phase],
    nodes: dict[int, list[Node]],
    numbers: dict[Node, int],
    cuts: dict[Node, Cut],
) -> None:
    graph = program.graph
    learning = [number for number, phase in phases.items() if phase.learns]
    model = [number for number in learning or phases if phases[number].has_model]
    if model[:1] == [0] and len(model) > 1 and not any(_is_cut_later(node, numbers, cuts) for node in numbers):
        model = model[1:]  # it has no rows, as a table of positions has none
    last = max((number for number in learning if number % 2), default=None)
    if model and (len(model) > 1 or model[0] % 2 == 0 or last not in (None, model[0])):
        program.barrier = _first_barrier(model, numbers, cuts)
    if last is not None:
        tail = linear_tail(graph.roots, program.learning, set(nodes[last]), cuts)
        if isinstance(tail, LinearTail):
            program.main, program.tail = phases[last], tail
        else:
            program.barrier = program.barrier or tail
    elif len(phases) == 1 and learning and not graph.hooked:
        program.main, program.tail = program.phases[0], LinearTail(list(graph.roots), [])


class _Compiler:
    """Assigns nodes to stages: each goes to the first stage that has its weights and inputs.

    If a node needs a rank that the data has already passed, as when a model is called twice, the plan's stages repeat.
    """

    def __init__(
        self, graph: Graph, weights: Weights, layout: StageLayout, ranks: int, cuts: dict[Node, Cut],
        learning: set[Value], pinned: Mapping[Node | None, int],
    ) -> None:  # fmt: skip
        self._graph, self._weights, self._layout, self._size = graph, weights, layout, ranks
        self._cuts, self._learning, self._pinned = cuts, learning, pinned
        self._cycle = [*layout.placement, *(rank for rank in range(ranks) if rank not in layout.placement)]
        self._everywhere = frozenset(range(ranks))
        self.resident = {each: min(each.holders) for each in graph.leaves if each.holders}

    def phase(
        self, nodes: Sequence[Node], number: int, wanted: Collection[Value], unassigned: Sequence[Value]
    ) -> Phase:
        self._stages: dict[int, Stage] = {}
        self._positions: dict[Value, int] = {}
        self._present: dict[int, set[Value]] = defaultdict(set)
        self._last_use: dict[Value, int] = {}
        self._microbatches: dict[tuple, Value] = {}
        for node in nodes:
            self._place(node)
        for value in unassigned:
            self._assign_stage(value, None)
        new = (each for each in self._positions if each in wanted and each not in self.resident)
        kept = [each for each in new if each.weights is None or each in unassigned]
        for value in kept:
            stage = self._stages[self._positions[value]]
            stage.kept.append((value, self._cuts.get(value.node)))  # type: ignore[arg-type]
            self.resident[value] = stage.rank
        learns = any(each in self._learning for each in kept)
        return Phase(
            self._in_order(),
            self._graph.batching.microbatches if number % 2 else 1,
            learns,
            any(map(reads_weights, nodes)),
        )

    def _place(self, node: Node) -> None:
        cut = self._cuts.get(node)
        ins = (
            [self._rows_of(each, place, cut) for each, place in zip(node.ins, cut.batch_dims)]
            if cut
            else list(node.ins)
        )
        names = [*(node.call.weights if node.call else ()), *(name for each in ins for name in each.weights or ())]
        holders = frozenset({self._pinned[node]}) if node in self._pinned else self._holders_of_call(node)
        region = node.region if node.region is not None or node.label not in self._layout.recomputed else node
        region = None if isinstance(node.call, SlicedHead) else region  # it keeps no activations
        for value in sorted(ins, key=lambda each: -each.spec.nbytes):
            if value.weights is not None or value not in self._positions:
                if shared := holders & self._holders(value):
                    holders = shared
                else:
                    self._assign_stage(value, region)
        earliest = max((self._positions[each] for each in ins if not self._is_local(each, holders)), default=0)
        planned = max((self._layout.stages.get(name, 0) for name in names), default=0)
        planned = self._layout.shares.get(node.label, planned)
        position = self._reach(max(earliest, planned) if self._cycle[planned] in holders else earliest, holders)
        self._emit(node, ins, position, region)
        self._positions.update(dict.fromkeys(node.outs, position))

    def _holders_of_call(self, node: Node) -> frozenset[int]:
        if node.call is None or not node.call.weights:
            return self._everywhere
        if not (holders := self._weights.common_holders(node.call.weights)):
            raise PipeError(f"{node} must run whole on one rank, but its weights are on several. Change split_points.")
        return holders

    def _rows_of(self, value: Value, place: object, cut: Cut) -> Value:
        """The value that a node on microbatches reads for its input `value`, whose batch dimension is at `place`.

        If `value` is for the whole batch, that is the result of an added node that takes one microbatch's rows of it.
        """
        source = self._cuts.get(value.node) if value in self._positions else None  # type: ignore[arg-type]
        if not isinstance(place, BatchDim) or (source is not None and source.place_of(value) is not None):
            return value
        if (key := (value, place, cut.rows)) not in self._microbatches:
            node = Node(Form(None, MICROBATCH, None, (value.spec,), (value.spec,), TENSOR), [value], True, 0)
            self._cuts[node], self._microbatches[key] = Cut((None, place), cut.rows), node.outs[0]
            self._learning.update(node.outs if value in self._learning else ())
            if value.weights is None and value in self._positions:
                self._emit(node, [value], self._positions[value], None)
                self._positions[node.outs[0]] = self._positions[value]
        return self._microbatches[key]

    def _holders(self, value: Value) -> frozenset[int]:
        """The ranks that have the value, or can compute it from what they have."""
        if value.weights is not None:
            return self._weights.common_holders(value.weights) if value.weights else self._everywhere
        if value in self.resident:
            return frozenset({self.resident[value]})
        assert value.node is not None
        return self._holders(value.node.ins[0])

    def _is_local(self, value: Value, holders: frozenset[int]) -> bool:
        return value not in self._positions or (value.weights is not None and holders <= self._holders(value))

    def _reach(self, position: int, holders: Collection[int]) -> int:
        while self._cycle[position % len(self._cycle)] not in holders:
            position += 1
        return position

    def _assign_stage(self, value: Value, region: object) -> None:
        """Assign a weight or an earlier phase's result to the first stage whose rank has it, to be sent from there.

        Nodes that are added to compute it, such as `w.t()`, join the activation checkpoint `region`.
        """
        if value not in self._positions:
            position = self._reach(0, self._holders(value))
            self._provide(value, position, region)
            self._positions[value] = position

    def _stage(self, position: int) -> Stage:
        if position not in self._stages:
            self._stages[position] = Stage(self._cycle[position % len(self._cycle)])
        return self._stages[position]

    def _provide(self, value: Value, position: int, region: object) -> None:
        stage, present = self._stage(position), self._present[position]
        if value in present:
            return
        present.add(value)
        node, is_fixed = value.node, value.is_constant and value not in self._learning
        is_resident = value.weights is None and value in self.resident
        if not self._is_local(value, frozenset({stage.rank})):
            self._last_use[value] = max(self._last_use.get(value, 0), position)
        elif node is None or is_resident or (is_fixed and node.form.label != MICROBATCH):
            stage.given.append(value)
        else:
            self._emit(node, list(node.ins), position, region)

    def _emit(self, node: Node, ins: list[Value], position: int, region: object) -> None:
        for each in ins:
            self._provide(each, position, region)
        learns = any(each in self._learning for each in node.outs)
        self._stage(position).nodes.append(PlacedNode(node, ins, self._cuts.get(node), learns, region))
        self._present[position].update(node.outs)

    def _in_order(self) -> list[Stage]:
        """The phase's stages in order. Between ranks that are no neighbours, it adds stages that only relay tensors."""
        ordered, indices = list[Stage](), {}
        for position, stage in sorted(self._stages.items()):
            ordered += [
                Stage(rank) for rank in (_ranks_between(ordered[-1].rank, stage.rank, self._size) if ordered else ())
            ]
            indices[position] = len(ordered)
            ordered.append(stage)
        for value, last in self._last_use.items():
            for index in range(indices[self._positions[value]], indices[last]):
                ordered[index].sent.append(value)
                ordered[index + 1].received.append(value)
        return ordered


def _ranks_between(first: int, last: int, size: int) -> Iterable[int]:
    """The ranks that lie between two others, on the shorter way round the ring of ranks."""
    ahead = (last - first) % size
    step, distance = (1, ahead) if 2 * ahead <= size else (-1, size - ahead)
    return [(first + step * hop) % size for hop in range(1, distance)]
