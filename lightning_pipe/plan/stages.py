"""Cuts a row of pieces into stages, and says which ranks hold each weight."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from torch import Tensor, nn

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options
from lightning_pipe.plan.costs import Machine
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.replay.tape import Waypoint
from lightning_pipe.replay.weights import Unit
from lightning_pipe.schedule import Layout, StageCost, plan_layout, stage_costs

ACTION_OVERHEAD = 5e-4  # seconds
# Estimates miss work that torch does not see. A model worth a pipeline is not dominated by the pipeline's overhead.
_MOST_OVERHEAD = 0.02
_NOMINAL_TOKENS = 2048  # in a microbatch, for a plan that is made before any batch


@dataclass(frozen=True)
class Plan:
    layout: Layout
    stages: list[list[Piece]]
    costs: tuple[StageCost, ...]
    holders: dict[str, frozenset[int]]

    def nodes(self) -> dict[Waypoint, tuple[int, int]]:
        """The stage and the rank of each call that reads weights."""
        return {
            node: (stage, self.layout.placement[stage])
            for stage, pieces in enumerate(self.stages)
            for piece in pieces
            for node in piece.nodes
        }


def make_plan(
    pieces: list[Piece],
    declared: Sequence[str],
    options: Options,
    split_points: Sequence[str],
    ranks: int,
    count: int,
    update_time: Callable[[Layout], float] | None = None,
) -> Plan:
    """`declared` names all weights, in the order of their declaration."""
    if not split_points and options.chunks_per_rank is None:
        ranks = min(ranks, max(len(pieces), 1))  # the others stay idle
    costs = [piece.cost for piece in pieces]
    discount = min(1.0, _MOST_OVERHEAD * fmean([cost.time for cost in costs] or [0]) / ACTION_OVERHEAD)
    costs = [replace(cost, transfer=cost.transfer * discount) for cost in costs]
    cuts = [0, *(_position(pieces, point) for point in split_points)] if split_points else None
    for (earlier, first), (later, second) in pairwise(zip(["the first module", *split_points], cuts or [])):
        if second <= first:
            raise PipeConfigError(
                f"The split point `{later}` does not run after {earlier}, so a stage would be empty. List the modules "
                f"that begin the second stage and later ones, in the order that they run: {_listing(pieces)}."
            )
    layout = plan_layout(
        costs, ranks, count, options.schedule, options.chunks_per_rank, cuts, options.activation_memory,
        ACTION_OVERHEAD * discount, update_time,
    )  # fmt: skip
    stages = [pieces[start:stop] for start, stop in pairwise([*layout.cuts, len(pieces)])]
    return Plan(layout, stages, stage_costs(costs, layout.cuts), _holders(stages, layout.placement, declared))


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


def _holders(stages: list[list[Piece]], placement: Sequence[int], declared: Sequence[str]) -> dict[str, frozenset[int]]:
    holders: dict[str, frozenset[int]] = {}
    for rank, pieces in zip(placement, stages):
        for name in (name for piece in pieces for name in piece.weights):
            holders[name] = holders.get(name, frozenset()) | {rank}
    # What the step has not used is most likely a head.
    return dict.fromkeys(declared, frozenset({placement[-1]})) | holders


def declared_pieces(units: Mapping[str, Unit], tensors: Mapping[str, Tensor]) -> list[Piece]:
    """The pieces before any step has run: in the order of declaration, and costing as much as they weigh."""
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
            StageCost(sum(tensors[name].numel() for name in names if name in tensors), 0, 0, 0),
        )
        for label, names in pieces.items()
    ]


def structural_pieces(
    units: Mapping[str, Unit], tensors: Mapping[str, Tensor], divided: Collection[str], size: int, machine: Machine
) -> list[Piece]:
    """The declared pieces, priced as if each token met each weight once, and one row of each embedding.

    `divided` names the weights that `size` tensor ranks share.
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
        transfer = 1 / machine.messages + vector * min(widths, default=0) / machine.link_bytes
        piece.cost, piece.nodes = StageCost(time, time, time, vector * sum(widths), transfer), [(piece.name, 0)]
    return pieces
