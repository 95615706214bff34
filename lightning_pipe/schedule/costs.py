"""The time and memory of one microbatch on a unit or a stage, from which schedules are built and simulated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lightning_pipe.errors import PipeConfigError

SPLIT_SURCHARGE = 0.04
"""What a split backward costs beyond a whole one, as a share of it."""


def check_amount(name: str, value: float) -> None:
    """Refuse a time or a size that is negative, infinite or no number."""
    if not 0 <= value < math.inf:
        raise PipeConfigError(f"Got {name}={value!r}. Give a finite number that is not negative.")


@dataclass(frozen=True)
class StageCost:
    """The cost of one microbatch on a unit or a stage. ``a + b`` is ``a`` followed by ``b`` on one rank.

    Attributes:
        forward: Time of the forward pass.
        input_grad: Time to compute the gradients of the inputs.
        weight_grad: Time to compute the gradients of the weights.
        activation: Bytes that live from the forward until the weight gradients are done.
        transfer: Time to hand the output to another rank, or to get its gradient back.
        splitting: A fixed time that is added to ``input_grad`` when the weight gradients are put off.
    """

    forward: float = 1.0
    input_grad: float = 1.0
    weight_grad: float = 1.0
    activation: float = 1.0
    transfer: float = 0.0
    splitting: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_amount(name, value)

    def __add__(self, other: "StageCost") -> "StageCost":
        total = StageCost(
            self.forward + other.forward,
            self.input_grad + other.input_grad,
            self.weight_grad + other.weight_grad,
            self.activation + other.activation,
            other.transfer,
            self.splitting + other.splitting,
        )
        vars(total)["_units"] = self.units + other.units
        return total

    @property
    def units(self) -> tuple["StageCost", ...]:
        """The costs of the single units that were added up to make this stage's cost.

        They are kept to work out the peak memory of 1F1B, with its own cuts, of which `activation_memory` is a
        multiple.
        """
        return vars(self).get("_units", (self,))

    @property
    def time(self) -> float:
        """The total compute time of one microbatch's forward and backward passes, without transfers."""
        return self.forward + self.input_grad + self.weight_grad


def stage_costs(units: Sequence[StageCost], cuts: Sequence[int]) -> tuple[StageCost, ...]:
    """Add up the units of each stage. ``cuts`` holds the index of each stage's first unit."""
    if any(not 0 <= first < end for first, end in pairwise([*cuts, len(units)])):
        raise PipeConfigError(f"Got cuts={tuple(cuts)}. Give indices that increase and stay below {len(units)}.")
    return tuple(sum(units[first + 1 : end], units[first]) for first, end in pairwise([*cuts, len(units)]))


def costs_for(placement: Sequence[int], costs: Sequence[StageCost] | None) -> tuple[StageCost, ...]:
    """One cost for each stage: those given, or a default of 1 for each pass."""
    if costs is None:
        return (StageCost(),) * len(placement)
    if len(costs) != len(placement):
        raise PipeConfigError(f"Got {len(costs)} costs for {len(placement)} stages. Give one cost per stage.")
    return tuple(costs)


def hop_times(placement: Sequence[int], costs: Sequence[StageCost]) -> list[float]:
    """For each stage, the time of a transfer to or from the next. It is 0 within a rank, and for the last stage."""
    return [cost.transfer if here != there else 0.0 for cost, (here, there) in zip(costs, pairwise(placement))] + [0.0]


def rank_totals(placement: Sequence[int], values: Sequence[float]) -> list[float]:
    """Add up a quantity over the stages of each rank."""
    totals = [0.0] * (max(placement) + 1)
    for rank, value in zip(placement, values):
        totals[rank] += value
    return totals
