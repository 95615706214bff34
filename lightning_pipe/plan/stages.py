"""Cuts a list of pieces into stages, and says which ranks hold each weight."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import fmean

from torch import Tensor, nn

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.graph.weights import Unit
from lightning_pipe.options import Options
from lightning_pipe.plan.costs import Machine, size_in_bytes
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.units import UnitTree
from lightning_pipe.plan.usage import in_bytes
from lightning_pipe.schedule import Layout, StageCost, build_schedule, plan_layout, stage_costs
from lightning_pipe.schedule.build import WHOLE_BACKWARD
from lightning_pipe.schedule.layouts import first_layouts
from lightning_pipe.schedule.simulator import price

ACTION_OVERHEAD = 5e-4  # seconds
# Of a piece's time, where that is a guess. A model worth a pipeline is not dominated by the pipeline's overhead.
_MOST_OVERHEAD = 0.02
_WORTH_TRYING = 1 << 28  # bytes. A smaller share is allocated even if it cannot fit, to learn what would.
_NOMINAL_TOKENS = 2048  # in a microbatch, for a plan that is made before any batch


@dataclass(frozen=True)
class Plan:
    layout: Layout
    stages: list[list[Piece]]
    costs: tuple[StageCost, ...]
    holders: dict[str, frozenset[int]]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for pieces in self.stages for piece in pieces]


def make_plan(
    pieces: list[Piece],
    declared: Sequence[str],
    options: Options,
    split_points: Sequence[str],
    ranks: int,
    count: int,
    update_time: Callable[[Layout], float] | None = None,
    overhead: float | None = None,
) -> Plan:
    """The plan with the fastest cuts, ranks and schedule for these pieces and `count` microbatches.

    `declared` names all weights, including unused ones. `update_time` gives a layout's time for the optimizer's step.
    `overhead` is the measured fixed seconds per action, or None if costs are estimates.
    """
    if not split_points and options.chunks_per_rank is None:
        ranks = min(ranks, max(len(pieces), 1))  # the others stay idle
    if overhead is None:
        pieces, overhead = discounted(pieces)
    costs, cuts = [piece.cost for piece in pieces], cuts_at(pieces, split_points)
    layout = plan_layout(
        costs, ranks, count, options.schedule, options.chunks_per_rank, cuts, options.activation_memory, overhead,
        update_time,
    )  # fmt: skip
    return plan_of(pieces, layout, declared)


def draining_layout(pieces: Sequence[Piece], ranks: int, count: int, chunks: int | None, overhead: float) -> Layout:
    """The fastest layout for a step in which all `count` microbatches must go forward before any goes backward.

    `chunks` fixes the stages per rank unless it is None, and `overhead` is a fixed time for each action.
    """
    units = [piece.cost for piece in pieces]

    def time(layout: Layout) -> float:
        costs = stage_costs(units, layout.cuts)
        return price(build_schedule("gpipe", layout.placement, count, costs).actions, layout.placement, costs, overhead)

    layouts = first_layouts([unit.time for unit in units], ranks, count, "auto", chunks, None)
    return min((each for each in layouts if each.schedule in WHOLE_BACKWARD), key=time)


def plan_of(pieces: Sequence[Piece], layout: Layout, declared: Collection[str]) -> Plan:
    stages, costs = split_at(pieces, layout.cuts), stage_costs([piece.cost for piece in pieces], layout.cuts)
    return Plan(layout, stages, costs, holders_of(stages, layout.placement, declared))


def following(pieces: Sequence[Piece], plan: Plan) -> tuple[list[Piece], Layout]:
    """Regroup a captured step's pieces by the stages of a fixed `plan`, each with the stage that has its weights.

    Returns the reordered pieces, and the plan's layout with cuts that index them.
    """
    first = {
        name: stage for stage, row in reversed(list(enumerate(plan.stages))) for each in row for name in each.weights
    }
    rows: list[list[Piece]] = [[] for _ in plan.stages]
    for piece in pieces:
        rows[max((first.get(name, 0) for name in piece.weights), default=0)].append(piece)
    rows = [row or [Piece("", {})] for row in rows]
    return [each for row in rows for each in row], replace(plan.layout, cuts=(0, *accumulate(map(len, rows[:-1]))))


def discounted(pieces: Sequence[Piece]) -> tuple[list[Piece], float]:
    """Return the pieces, and the fixed seconds to charge for each action, for planning from estimated costs.

    If some kernel's work was only guessed, that charge and the pieces' transfer and backward-splitting times are scaled
    down, so that these overheads do not decide the plan merely because the guess was too low.
    """
    calls = [call for piece in pieces for call in piece.calls]
    if calls and not any(call.is_opaque for call in calls):
        return list(pieces), ACTION_OVERHEAD
    discount = min(1.0, _MOST_OVERHEAD * fmean([piece.cost.time for piece in pieces] or [0]) / ACTION_OVERHEAD)

    def cheaper(cost: StageCost) -> StageCost:
        return replace(cost, transfer=cost.transfer * discount, splitting=cost.splitting * discount)

    return [replace(each, cost=cheaper(each.cost)) for each in pieces], ACTION_OVERHEAD * discount


def split_at(pieces: Sequence[Piece], cuts: Sequence[int]) -> list[list[Piece]]:
    return [list(pieces[start:stop]) for start, stop in pairwise([*cuts, len(pieces)])]


def cuts_at(pieces: list[Piece], split_points: Sequence[str]) -> list[int] | None:
    cuts = [0, *(_position(pieces, point) for point in split_points)] if split_points else None
    for (earlier, first), (later, second) in pairwise(zip(["the first module", *split_points], cuts or [])):
        if second <= first:
            raise PipeConfigError(
                f"The split point `{later}` does not run after {earlier}, so a stage would be empty. List the modules "
                f"that begin the second stage and later ones, in the order that they run: {_listing(pieces)}."
            )
    return cuts


def _listing(pieces: list[Piece]) -> str:
    names = [piece.name for piece in pieces]
    return ", ".join(names if len(names) <= 12 else [*names[:6], "...", *names[-5:]])


def _position(pieces: list[Piece], point: str) -> int:
    for index, piece in enumerate(pieces):
        if piece.name == point or piece.name.startswith(f"{point}."):
            return index
    # A module that is registered under two names, or that runs inside another call.
    for index, piece in enumerate(pieces):
        if any(name.startswith(f"{point}.") for name in piece.weights):
            return index
    raise PipeConfigError(f"The step never calls the split point `{point}`. It calls {_listing(pieces)}.")


def holders_of(
    stages: list[list[Piece]], placement: Sequence[int], declared: Collection[str]
) -> dict[str, frozenset[int]]:
    holders: dict[str, frozenset[int]] = {}
    for rank, pieces in zip(placement, stages):
        for name in (name for piece in pieces for name in piece.weights):
            holders[name] = holders.get(name, frozenset()) | {rank}
    # What the step has not used is most likely a head.
    return dict.fromkeys(declared, frozenset({placement[-1]})) | holders


def declared_pieces(units: Mapping[str, Unit], tensors: Mapping[str, Tensor]) -> list[Piece]:
    """Pieces for planning before any step has run: the units in order of declaration, with their bytes as cost."""
    unit_of = {name: unit for unit in reversed(list(units.values())) for name in unit.weights}
    pieces = {
        (unit_of[name].name if name in unit_of else name): unit_of[name].weights if name in unit_of else (name,)
        for name in tensors
    }
    pieces |= {unit.name: unit.weights for unit in units.values()}
    return [
        Piece(
            label,
            dict.fromkeys(names),
            StageCost(sum(size_in_bytes(tensors[name]) for name in names if name in tensors), 0, 0, 0),
        )
        for label, names in pieces.items()
    ]


def first_holders(
    tree: UnitTree, tensors: Mapping[str, Tensor], options: Options, split_points: Sequence[str], ranks: int
) -> dict[str, frozenset[int]]:
    """The ranks that hold each weight at setup, before any batch: the units in order, cut to balance their bytes."""
    pieces, holders = declared_pieces(tree.units, tensors), None
    if not pieces:
        raise PipeConfigError(f"{type(tree.root).__name__} has no parameters to split. Use one device.")
    if split_points:
        # They follow the order of execution, which may not be that of declaration.
        with suppress(PipeConfigError):
            given = replace(options, activation_memory=1.0)
            holders = make_plan(pieces, list(tensors), given, split_points, ranks, 1).holders
    if holders is None:
        holders = make_plan(pieces, list(tensors), Options(schedule="gpipe"), (), min(ranks, len(pieces)), 1).holders
    if max(shares := _bytes_per_rank(tensors, holders, ranks)) > max(options.memory_limit or math.inf, _WORTH_TRYING):
        raise PipeConfigError(
            f"No plan fits memory_limit={in_bytes(options.memory_limit or 0)}: the weights alone need "
            f"{in_bytes(max(shares), math.ceil)} on one of {ranks} pipeline ranks. Use more ranks, or a precision "
            "such as bf16-true. `lightning-pipe plan` shows what the whole job needs."
        )
    return holders


def _bytes_per_rank(tensors: Mapping[str, Tensor], holders: Mapping[str, Collection[int]], ranks: int) -> list[int]:
    shares = [0] * ranks
    for name, tensor in tensors.items():
        for rank in holders[name]:
            shares[rank] += size_in_bytes(tensor)
    return shares


def structural_pieces(
    units: Mapping[str, Unit], tensors: Mapping[str, Tensor], divided: Collection[str], size: int, machine: Machine
) -> list[Piece]:
    """Pieces for the fixed plan, which is made before any batch: times are guessed from the weights' shapes.

    `divided` names the weights that are split among `size` tensor ranks.
    """
    parts_of = {id(tensors[name]): size for name in divided if name in tensors}
    pieces = declared_pieces(units, tensors)
    for piece in pieces:
        products, widths = 0.0, []
        for part in units[piece.name].module.modules() if piece.name in units else ():
            for weight in (each for each in part.parameters(recurse=False) if each.ndim and each.numel()):
                is_lookup = isinstance(part, (nn.Embedding, nn.EmbeddingBag))
                products += (weight.shape[-1] if is_lookup else weight.numel()) / parts_of.get(id(weight), 1)
                widths.append(weight.shape[-1] if is_lookup else weight.shape[0])
        time, vector = 2 * _NOMINAL_TOKENS * products / machine.flops, 4 * _NOMINAL_TOKENS
        transfer = machine.transfer_time(vector * min(widths, default=0))
        piece.cost, piece.nodes = StageCost(time, time, time, vector * sum(widths), transfer), [(piece.name, 0)]
    return pieces
