"""Compiles a graph into phases, each a row of stages. Every rank derives the same, so only bare tensors travel.

Consecutive stages are on one rank or on neighbours, and a value is handed from stage to stage until its last use.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch

from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import TENSOR
from lightning_pipe.graph.batching import Cut, find_phases, reads_weights
from lightning_pipe.graph.ir import Form, Node, Value
from lightning_pipe.graph.linear import LinearTail, linear_tail
from lightning_pipe.graph.rules import BatchDim
from lightning_pipe.graph.weights import Weights
from lightning_pipe.runtime.lowering import Graph

PIECE = "piece"  # the label of the nodes that take a microbatch's rows of a whole tensor


class Step(NamedTuple):
    """A node as one stage runs it."""

    node: Node
    ins: list[Value]  # with pieces in place of whole tensors
    cut: Cut | None
    learns: bool
    region: object  # consecutive steps of one region are recomputed together


@dataclass(eq=False)
class Stage:
    rank: int
    steps: list[Step] = field(default_factory=list)
    given: list[Value] = field(default_factory=list)  # weights, constants and what earlier phases have left here
    received: list[Value] = field(default_factory=list)
    sent: list[Value] = field(default_factory=list)
    kept: list[tuple[Value, Cut | None]] = field(default_factory=list)  # for later phases, and the job's targets


@dataclass(eq=False)
class Phase:
    """The work between two barriers, on `count` microbatches. With a `count` of 1 it is on the whole batch."""

    stages: list[Stage]
    count: int
    learns: bool
    has_model: bool  # it applies weights
    spent: list[Value] = field(default_factory=list)  # that no later phase reads

    @property
    def placement(self) -> tuple[int, ...]:
        return tuple(stage.rank for stage in self.stages)


@dataclass(eq=False)
class Program:
    """The backward passes of the `main` phase can begin with its forward passes, from the slopes of the `tail`."""

    graph: Graph
    phases: list[Phase]
    learning: set[Value]
    ranks: dict[Value, int]  # where each kept value is
    writes: list[tuple[str, int, Value]]  # for each holder of a weight that is written
    main: Phase | None
    tail: LinearTail | None
    barrier: Node | None  # the first node that rules out a faster order

    @cached_property
    def is_random(self) -> bool:
        return any(node.form.is_random for node in self.graph.nodes)

    @cached_property
    def may_misfit(self) -> bool:
        """Whether a microbatch may give other shapes than its share of the batch's."""
        return any(node.form.is_shaped_by_data for node in self.graph.batching.cuts)

    @cached_property
    def is_linear_in_gradients(self) -> bool:
        """Whether no function with a backward pass of its own is in it, which might clip them."""
        return _has_only_operations(self.graph.nodes)


class Layout(NamedTuple):
    """The row of stages that a program keeps to, as far as its graph allows."""

    placement: Sequence[int]
    stages: Mapping[str, int]  # the first that uses each weight
    recomputed: Collection[str] = ()  # units


def _has_only_operations(nodes: Iterable[Node]) -> bool:
    forms = {node.form for node in nodes if node.call is not None}
    return all(form.trace is not None and _has_only_operations(form.trace.nodes) for form in forms)


def compile_graph(graph: Graph, weights: Weights, layout: Layout, ranks: int) -> Program:
    writes = [
        (name, rank, _alias(graph, value)) for name, value in graph.writes for rank in sorted(weights.holders[name])
    ]
    _ground_spread_values(graph, weights)
    learning = graph.learning
    numbers, cuts = find_phases(graph.nodes, graph.batching)
    compiler = _Compiler(graph, weights, layout, ranks, cuts, learning, {value.node: rank for _, rank, value in writes})
    wanted = [*graph.targets, *graph.roots, *[each for _, _, each in writes], *[each for _, each in graph.hooked]]
    later = [each for node, number in numbers.items() for each in node.ins if numbers.get(each.node, number) < number]  # type: ignore[arg-type]
    floating = [each for each in wanted if each.weights is not None]
    by_number = {
        number: [node for node in numbers if numbers[node] == number]
        for number in sorted({*numbers.values(), *[0] * bool(floating)})
    }
    phases = {
        number: compiler.phase(nodes, number, {*wanted, *later}, floating * (not number))
        for number, nodes in by_number.items()
    }
    _note_last_reads(list(phases.values()), {*wanted, *learning})
    program = Program(graph, list(phases.values()), learning, compiler.resident, writes, None, None, None)
    _find_main(program, phases, by_number, numbers, cuts)
    return program


def _alias(graph: Graph, value: Value) -> Value:
    """A copy for one holder of a weight."""
    form = Form(
        torch.ops.aten.alias.default,
        "aten.alias.default",
        (tuple, (tuple, TENSOR), (dict, ())),
        (value.spec,),
        (value.spec,),
        TENSOR,
    )
    graph.nodes.append(
        node := Node(form, [value], False, len(graph.nodes) + graph.nodes[-1].order if graph.nodes else 0)
    )
    node.outs[0].weights = None
    return node.outs[0]


def _ground_spread_values(graph: Graph, weights: Weights) -> None:
    """What follows from weights is computed where it is used, unless no one rank has those weights."""
    for node in graph.nodes:
        names = node.outs[0].weights
        is_bound = any(each.weights is None for each in node.ins) or any(each.hooks for each in node.outs)
        if is_bound or (names and not weights.hosts(names)):
            for each in node.outs:
                each.weights = None


def _note_last_reads(phases: Sequence[Phase], lasting: set[Value]) -> None:
    for phase in reversed(phases):
        phase.spent = [
            each for stage in phase.stages for each in stage.given if each.weights is None and each not in lasting
        ]
        lasting.update(phase.spent)


def _is_joined(value: Value, reader: Node, numbers: Mapping[Node, int], cuts: Mapping[Node, Cut]) -> bool:
    source = value.node
    return source in numbers and numbers[source] < numbers[reader] and (source in cuts or bool(value.hooks))  # type: ignore[index]


def _is_cut_later(reader: Node, numbers: Mapping[Node, int], cuts: Mapping[Node, Cut]) -> bool:
    """Whether the node takes its rows of what the first phase has made."""
    places = cuts[reader].thread if reader in cuts else ()
    return any(place and numbers.get(each.node) == 0 for each, place in zip(reader.ins, places))  # type: ignore[arg-type]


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
        uncut = (
            node for node, number in numbers.items() if number in model and number % 2 == 0 and reads_weights(node)
        )
        barriers = (node for node in numbers if any(_is_joined(each, node, numbers, cuts) for each in node.ins))
        program.barrier = next(barriers, None) if any(each % 2 for each in model) else None
        program.barrier = (
            next((node for node in uncut if node.call), None)
            or program.barrier
            or next((node for node in numbers if reads_weights(node) and node not in cuts), None)
        )
    if last is not None:
        tail = linear_tail(graph.roots, program.learning, set(nodes[last]), cuts)
        if isinstance(tail, LinearTail):
            program.main, program.tail = phases[last], tail
        else:
            program.barrier = program.barrier or tail
    elif len(phases) == 1 and learning and not graph.hooked:
        program.main, program.tail = program.phases[0], LinearTail(list(graph.roots), [])


class _Compiler:
    """Positions go round the layout's stages as often as needed. Each node takes the first that its inputs allow."""

    def __init__(
        self, graph: Graph, weights: Weights, layout: Layout, ranks: int, cuts: dict[Node, Cut], learning: set[Value],
        pinned: Mapping[Node | None, int],
    ) -> None:  # fmt: skip
        self._graph, self._weights, self._layout, self._size = graph, weights, layout, ranks
        self._cuts, self._learning, self._pinned = cuts, learning, pinned
        self._cycle = [*layout.placement, *(rank for rank in range(ranks) if rank not in layout.placement)]
        self._everywhere = frozenset(range(ranks))
        self.resident = {each: min(each.holders) for each in graph.leaves if each.holders}

    def phase(self, nodes: Sequence[Node], number: int, wanted: Collection[Value], floating: Sequence[Value]) -> Phase:
        self._stages: dict[int, Stage] = {}
        self._positions: dict[Value, int] = {}
        self._present: dict[int, set[Value]] = defaultdict(set)
        self._last_use: dict[Value, int] = {}
        self._pieces: dict[tuple, Value] = {}
        for node in nodes:
            self._place(node)
        for value in floating:
            self._ground(value, None)
        kept = [
            each
            for each in self._positions
            if each in wanted and each not in self.resident and (each.weights is None or each in floating)
        ]
        for value in kept:
            stage = self._stages[self._positions[value]]
            stage.kept.append((value, self._cuts.get(value.node)))  # type: ignore[arg-type]
            self.resident[value] = stage.rank
        learns = any(each in self._learning for each in kept)
        return Phase(
            self._row(), self._graph.batching.count if number % 2 else 1, learns, any(map(reads_weights, nodes))
        )

    def _place(self, node: Node) -> None:
        cut = self._cuts.get(node)
        ins = [self._piece(each, place, cut) for each, place in zip(node.ins, cut.thread)] if cut else list(node.ins)
        names = [*(node.call.weights if node.call else ()), *(name for each in ins for name in each.weights or ())]
        hosts = frozenset({self._pinned[node]}) if node in self._pinned else self._hosts_of_call(node)
        region = node.region if node.region is not None or node.label not in self._layout.recomputed else node
        for value in sorted(ins, key=lambda each: -each.spec.nbytes):
            if value.weights is not None or value not in self._positions:
                if shared := hosts & self._holders(value):
                    hosts = shared
                else:
                    self._ground(value, region)
        earliest = max((self._positions[each] for each in ins if not self._is_local(each, hosts)), default=0)
        planned = max((self._layout.stages.get(name, 0) for name in names), default=0)
        position = self._reach(max(earliest, planned) if self._cycle[planned] in hosts else earliest, hosts)
        self._emit(node, ins, position, region)
        self._positions.update(dict.fromkeys(node.outs, position))

    def _hosts_of_call(self, node: Node) -> frozenset[int]:
        if node.call is None or not node.call.weights:
            return self._everywhere
        if not (hosts := self._weights.hosts(node.call.weights)):
            raise PipeError(f"{node} must run whole on one rank, but its weights are on several. Change split_points.")
        return hosts

    def _piece(self, value: Value, place: object, cut: Cut) -> Value:
        """The input of a node on microbatches."""
        source = self._cuts.get(value.node) if value in self._positions else None  # type: ignore[arg-type]
        if not isinstance(place, BatchDim) or (source is not None and source.place_of(value) is not None):
            return value
        if (key := (value, place, cut.rows)) not in self._pieces:
            node = Node(Form(None, PIECE, None, (value.spec,), (value.spec,), TENSOR), [value], True, 0)
            self._cuts[node], self._pieces[key] = Cut((None, place), cut.rows), node.outs[0]
            self._learning.update(node.outs if value in self._learning else ())
            if value.weights is None and value in self._positions:
                self._emit(node, [value], self._positions[value], None)
                self._positions[node.outs[0]] = self._positions[value]
        return self._pieces[key]

    def _holders(self, value: Value) -> frozenset[int]:
        """The ranks on which it is, or can be computed from what is."""
        if value.weights is not None:
            return self._weights.hosts(value.weights) if value.weights else self._everywhere
        if value in self.resident:
            return frozenset({self.resident[value]})
        assert value.node is not None
        return self._holders(value.node.ins[0])

    def _is_local(self, value: Value, hosts: frozenset[int]) -> bool:
        return value not in self._positions or (value.weights is not None and hosts <= self._holders(value))

    def _reach(self, position: int, hosts: Collection[int]) -> int:
        while self._cycle[position % len(self._cycle)] not in hosts:
            position += 1
        return position

    def _ground(self, value: Value, region: object) -> None:
        """Have the first stage that can provide it, so that it can be handed on."""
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
        node = value.node
        if not self._is_local(value, frozenset({stage.rank})):
            self._last_use[value] = max(self._last_use.get(value, 0), position)
        elif node is None or (value.weights is None and value in self.resident) or (value.is_constant and value not in self._learning and node.form.label != PIECE):
            stage.given.append(value)
        else:
            self._emit(node, list(node.ins), position, region)

    def _emit(self, node: Node, ins: list[Value], position: int, region: object) -> None:
        for each in ins:
            self._provide(each, position, region)
        learns = any(each in self._learning for each in node.outs)
        self._stage(position).steps.append(Step(node, ins, self._cuts.get(node), learns, region))
        self._present[position].update(node.outs)

    def _row(self) -> list[Stage]:
        """The stages that have work, with those that only hand values on between them."""
        row, indices = list[Stage](), {}
        for position, stage in sorted(self._stages.items()):
            row += [Stage(rank) for rank in (_ranks_between(row[-1].rank, stage.rank, self._size) if row else ())]
            indices[position] = len(row)
            row.append(stage)
        for value, last in self._last_use.items():
            for index in range(indices[self._positions[value]], indices[last]):
                row[index].sent.append(value)
                row[index + 1].received.append(value)
        return row


def _ranks_between(first: int, last: int, size: int) -> Iterable[int]:
    """On the shorter way round the ring."""
    ahead = (last - first) % size
    step, distance = (1, ahead) if 2 * ahead <= size else (-1, size - ahead)
    return [(first + step * hop) % size for hop in range(1, distance)]


def regions_of(steps: Sequence[Step]) -> list[tuple[bool, list[Step]]]:
    """The runs of steps, each with whether it is recomputed."""
    runs = [list(run) for _, run in groupby(steps, key=lambda step: step.region)]
    return [(run[0].region is not None and any(step.learns for step in run), run) for run in runs]
