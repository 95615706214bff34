"""Runs training's planner in one process, for ranks that do not exist, as `lightning-pipe plan` needs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lightning_pipe.plan.costs import machine_of
from lightning_pipe.plan.fitting import Fit
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.stages import first_holders, following
from lightning_pipe.runtime.planning import Planner
from lightning_pipe.schedule import Schedule, StageCost, build_schedule, stage_costs


class OfflinePlanner(Planner):
    """Training's planner, for `lightning-pipe plan`: one process has the whole model, and plans for many ranks."""

    def split(self) -> None:
        """Record which ranks would hold each weight after a real run's setup.

        Planning starts from that split. No weight is moved.
        """
        placement, options, ranks = self.placement, self.options, self.ranks
        self.limit, everywhere = self.limit or math.inf, dict.fromkeys(placement.pinned, frozenset(range(ranks)))
        movable = {name: each for name, each in placement.weights.tensors.items() if name not in everywhere}
        if placement.has_tensor_axis and ranks > 1:
            self.fixed = placement.plan_by_structure(movable, options, ranks, machine_of(self.device))
        else:  # with no limit, so that the plan can tell all that is needed
            unlimited = replace(options, memory_limit=None)
            self.holders = everywhere | first_holders(placement.tree, movable, unlimited, placement.split_points, ranks)

    def schedule(self, fit: Fit, microbatches: int) -> Schedule:
        name, share = ("gpipe", 1.0) if self.holds_all else (fit.layout.schedule, self.options.activation_memory)
        return build_schedule(name, fit.layout.placement, microbatches, fit.costs, share, fit.room)

    def in_order(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        """The step's pieces in the order to which the plan's cuts refer.

        That is their given order, except under a fixed plan, where they are regrouped by the stage that has their
        weights.
        """
        return pieces if self.fixed is None else following(pieces, self.fixed)[0]

    def costs(self, fit: Fit, pieces: Sequence[Piece]) -> tuple[StageCost, ...]:
        """Each stage's cost under the chosen plan `fit`: the sum over its captured `pieces`, with any recomputation.

        Under a fixed plan these differ from `fit.costs`, which were guessed from the sizes of the weights.
        """
        return stage_costs([each.repeating(fit.savings.recomputed) for each in self.in_order(pieces)], fit.layout.cuts)
