"""What a schedule is: for each rank, a list of actions."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from lightning_pipe.schedule.costs import StageCost


class Kind(IntEnum):
    """What an action does to one microbatch on one stage."""

    FORWARD = 0
    BACKWARD = 1
    """The whole backward pass."""
    INPUT_GRAD = 2
    """The first half of a split backward: what the previous stage waits for."""
    WEIGHT_GRAD = 3
    """The second half, which nobody waits for."""
    RETURN = 4
    """In evaluation, carries results from the last stage to the first. It costs nothing."""


class Action(NamedTuple):
    """One entry of a schedule: a forward or backward pass of one microbatch on one stage."""

    kind: Kind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind.name} of microbatch {self.microbatch} on stage {self.stage}"


Orders = tuple[tuple[Action, ...], ...]
"""For each rank, its actions in the order that it runs them."""


@dataclass(frozen=True)
class Schedule:
    """Every rank's list of actions for one batch.

    On each stage, the forwards go in increasing microbatch order. So do the actions that take a gradient from the next
    stage, and those that produce weight gradients, whether they are whole backwards or halves.

    Attributes:
        name: The kind of schedule, such as "1f1b".
        placement: The rank of each stage.
        microbatches: How many microbatches the batch is cut into.
        actions: One tuple for each rank up to the highest in ``placement``; empty for a rank with no stage.
        costs: The stage costs that it was built for, which say when each message is due. None means 1 for each pass.
    """

    name: str
    placement: tuple[int, ...]
    microbatches: int
    actions: Orders
    costs: tuple[StageCost, ...] | None = field(default=None, compare=False, repr=False)
