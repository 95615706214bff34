"""From the probe's findings to a plan and a route. Nothing here communicates, so it serves a job of any size."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from lightning_pipe.engine.job import Job
from lightning_pipe.engine.probe import Findings
from lightning_pipe.options import Options
from lightning_pipe.plan.costs import Machine
from lightning_pipe.plan.pieces import FREE, cost_of, find_pieces
from lightning_pipe.plan.stages import Plan, make_plan
from lightning_pipe.plan.update_time import UpdateTime
from lightning_pipe.replay.chains import Chained, find_chains
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.weights import Weights
from lightning_pipe.schedule import StageCost
from lightning_pipe.weights.placement import Placement


class Routing(NamedTuple):
    """A route, and what its schedule is built from."""

    route: Route
    schedule: str
    costs: Sequence[StageCost]
    chains: dict[nn.Module, Chained]


def plan_step(
    findings: Findings, placement: Placement, options: Options, ranks: int, machine: Machine, job: Job
) -> Plan | None:
    """None if an evaluation step uses too little of the model to fill the ranks."""
    weights, is_training = placement.weights, job.scales is not None
    pieces = find_pieces(findings.entries, findings.tree.units, weights, placement.pinned, machine)
    if not is_training and len(pieces) < ranks:
        return None
    count = options.planned_microbatches(ranks, len(job.inputs) * job.window)
    update_time = UpdateTime(pieces, weights.tensors, machine) if is_training else None
    return make_plan(pieces, list(weights.tensors), options, placement.split_points, ranks, count, update_time)


def route_step(
    findings: Findings, weights: Weights, plan: Plan | None, options: Options, ranks: int, *, follows_plan: bool
) -> Routing:
    """Without `follows_plan`, the plan was made for another kind of step, and this one goes where the weights are."""
    route = Route(ranks)
    planned = plan.nodes() if plan is not None and follows_plan else {}
    stages = route.learn(findings.entries, findings.tree.units, weights, planned)
    chains = find_chains(findings.tree.opened, findings.tree.units, findings.entries, stages, route, weights)
    if plan is not None and tuple(route.ranks) == plan.layout.placement:
        return Routing(route, plan.layout.schedule, plan.costs, chains)
    # A step that calls a module twice, for example, visits more stages than the plan has.
    costs = [FREE] * len(route.ranks)
    for stage, entry in zip(stages, findings.entries):
        costs[stage] += cost_of(entry)
    return Routing(route, options.schedule, costs, chains)
