"""The data structures of a program: a job that is compiled to phases, each a sequence of stages."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from lightning_pipe.graph.batching import Cut
from lightning_pipe.graph.ir import Node, Value
from lightning_pipe.graph.linear import LinearTail
from lightning_pipe.runtime.lowering import Graph

MICROBATCH = "microbatch"  # the label of the nodes that take a microbatch's rows of a whole tensor


class PlacedNode(NamedTuple):
    """A node that the compiler has put on a stage, with its inputs there and the way it runs on microbatches."""

    node: Node
    ins: list[Value]  # with the rows of a microbatch in place of whole tensors
    cut: Cut | None
    learns: bool
    region: object  # consecutive nodes of one region are recomputed together


@dataclass(eq=False)
class Stage:
    rank: int
    nodes: list[PlacedNode] = field(default_factory=list)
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
    freed: list[Value] = field(default_factory=list)  # the values that no later phase reads

    @property
    def placement(self) -> tuple[int, ...]:
        return tuple(stage.rank for stage in self.stages)


@dataclass(eq=False)
class Program:
    """A job compiled to phases of stages.

    The backward passes of the `main` phase can begin among its forward passes, since the `tail`, which leads from
    its results to the loss, is linear.
    """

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
    def is_shaped_by_data(self) -> bool:
        """Whether the shapes of some node on microbatches depend on its data, so that each pass must check them."""
        return any(node.form.is_shaped_by_data for node in self.graph.batching.cuts)

    @cached_property
    def is_linear_in_gradients(self) -> bool:
        """Whether scaling the loss is known to scale all gradients alike. A call without a trace might clip them."""
        return _has_only_operations(self.graph.nodes)


class StageLayout(NamedTuple):
    """The planned stages as the compiler needs them: each one's rank and weights, and the units to recompute."""

    placement: Sequence[int]
    stages: Mapping[str, int]  # the first that uses each weight
    recomputed: Collection[str] = ()  # units
    shares: Mapping[str, int] = {}  # the stage of each share of a head, by its label


def _has_only_operations(nodes: Iterable[Node]) -> bool:
    forms = {node.form for node in nodes if node.call is not None}
    return all(form.trace is not None and _has_only_operations(form.trace.nodes) for form in forms)


def regions_of(nodes: Sequence[PlacedNode]) -> list[tuple[bool, list[PlacedNode]]]:
    """Split a stage's nodes into runs that lie in the same activation checkpoint, or in none.

    Each run comes with whether the backward pass recomputes it.
    """
    groups = [list(group) for _, group in groupby(nodes, key=lambda placed: placed.region)]
    return [(group[0].region is not None and any(placed.learns for placed in group), group) for group in groups]
