"""Replaces the estimated costs of pieces by the times that were measured for their units in real batches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from lightning_pipe.plan.costs import Machine
from lightning_pipe.plan.pieces import Piece


class Timing(NamedTuple):
    """The measured times of each unit in one batch, and the overhead of an action, in seconds."""

    # For each unit, with the glue that follows it: the forward and backward time of a microbatch, and the share of
    # that backward which went to the weights, if it was split.
    times: dict[str, tuple[float, float, float | None]]
    overhead: float  # of an action


def fastest(timings: Sequence[Timing]) -> Timing:
    """Merge several batches' timings by their least times, since a disturbance only makes a measurement longer."""
    times = {}
    for unit in {unit: None for timing in timings for unit in timing.times}:
        forward, backward, shares = zip(*(timing.times[unit] for timing in timings if unit in timing.times))
        known = [share for share in shares if share is not None]
        times[unit] = min(forward), min(backward), median(known) if known else None
    return Timing(times, min(timing.overhead for timing in timings))


def timed(pieces: Sequence[Piece], timing: Timing, machine: Machine) -> list[Piece]:
    """The pieces with measured times in place of estimated ones.

    A unit's time is divided among its calls and the glue after them, in proportion to their estimates.
    """
    called = [[name for name, _ in piece.nodes if name in timing.times] for piece in pieces]
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    last = next((tuple(dict.fromkeys(units)) for units in called if units), ())
    for index, (piece, names) in enumerate(zip(pieces, called)):
        last = tuple(dict.fromkeys(names)) or last
        if piece.entries:  # or else the step skipped it, and it costs as much as its sibling did
            groups[last].append(index)
    shares = [share for _, _, share in timing.times.values() if share is not None]
    found, ratios = list(pieces), []
    for units, members in groups.items():
        estimated = sum(pieces[index].cost.time for index in members)
        forward = sum(timing.times[unit][0] for unit in units)
        backward = sum(timing.times[unit][1] for unit in units)
        for index in members if units and estimated else ():
            cost, part = pieces[index].cost, pieces[index].cost.time / estimated
            share, both = timing.times[units[0]][2], cost.input_grad + cost.weight_grad
            if share is None or not cost.input_grad:
                is_usual = shares and cost.input_grad and cost.weight_grad
                share = median(shares) if is_usual else cost.weight_grad / (both or 1)
            times = {"forward": forward, "input_grad": backward * (1 - share), "weight_grad": backward * share}
            found[index] = replace(pieces[index], cost=replace(cost, **{k: v * part for k, v in times.items()}))
            ratios.append((forward + backward) / estimated)
    ratio = median(ratios or [1.0])
    for index, piece in enumerate(found):
        cost = piece.cost
        if piece is pieces[index]:
            times = {name: getattr(cost, name) * ratio for name in ("forward", "input_grad", "weight_grad")}
            cost = replace(cost, **times)
        found[index] = replace(
            piece, cost=replace(cost, transfer=1 / machine.messages + piece.sent / machine.link_bytes)
        )
    return found
