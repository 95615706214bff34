"""The schedule search's model of one microbatch: a task for each pass on each stage, and their dependencies."""

from collections.abc import Sequence

from lightning_pipe.schedule.actions import Kind
from lightning_pipe.schedule.costs import StageCost, hop_times

Tasks = list[int]
"""All actions of a batch in one row, each after those it needs. A task's n-th appearance is for microbatch n."""

_TICKS = 720720 * 64  # in the longest stage or transfer; its many divisors keep simple ratios of costs exact


class TaskGraph:
    """The dependency tree of one microbatch's tasks. A task is a forward, a backward or half of one, on one stage.

    Tasks are indices into the lists below: the forwards come first, and each task after its parent. Times are whole
    ticks, and every task takes at least one, so sorting by time never breaks a dependency.

    Attributes:
        kind: The kind of the task's actions.
        stage: Their stage.
        rank: Their rank.
        time: Their duration.
        memory: The bytes that each takes, or frees if negative.
        parent: The task whose result it needs, or -1.
        delay: The time for that result to arrive.
        children: The tasks that need its result.
        release: Indexed by stage: the task that frees its activations.
        limit: The bytes that a rank may hold.
        tick: The length of a tick.
    """

    def __init__(
        self, placement: Sequence[int], costs: Sequence[StageCost], microbatches: int, limit: float, split: bool
    ) -> None:
        self.placement, self.microbatches, self.limit = placement, microbatches, limit
        self.ranks = max(placement) + 1
        self.tick = (max(max(cost.time, cost.transfer) for cost in costs) or 1.0) / _TICKS
        self.kind: list[Kind] = []
        self.stage: list[int] = []
        self.rank: list[int] = []
        self.time: list[float] = []
        self.memory: list[float] = []
        self.parent: list[int] = []
        self.delay: list[float] = []
        self.children: list[list[int]] = []
        self.release = [0] * len(costs)

        hops = hop_times(placement, costs)
        last = -1
        for stage, cost in enumerate(costs):
            last = self._add(Kind.FORWARD, stage, cost.forward, cost.activation, last, hops[stage - 1])
        # Nobody waits for the gradient of the first stage that has a backward, so splitting it is of no use.
        first = next((stage for stage, cost in enumerate(costs) if cost.input_grad + cost.weight_grad), 0)
        for stage, cost in reversed(list(enumerate(costs))):
            if split and cost.weight_grad and stage > first:
                last = self._add(Kind.INPUT_GRAD, stage, cost.input_grad + cost.splitting, 0.0, last, hops[stage])
                self.release[stage] = self._add(Kind.WEIGHT_GRAD, stage, cost.weight_grad, -cost.activation, last, 0.0)
            else:
                time = cost.input_grad + cost.weight_grad
                self.release[stage] = last = self._add(Kind.BACKWARD, stage, time, -cost.activation, last, hops[stage])

    def __len__(self) -> int:
        return len(self.kind)

    def fits(self, tasks: Tasks) -> bool:
        """Whether every rank's activations stay within the memory limit if the tasks run in this order."""
        live = [0.0] * self.ranks
        for task in tasks:
            live[self.rank[task]] += self.memory[task]
            if live[self.rank[task]] > self.limit:
                return False
        return True

    def _add(self, kind: Kind, stage: int, time: float, memory: float, parent: int, delay: float) -> int:
        task = len(self)
        self.kind.append(kind)
        self.stage.append(stage)
        self.rank.append(self.placement[stage])
        self.time.append(max(1.0, round(time / self.tick, 0)))
        self.memory.append(memory)
        self.parent.append(parent)
        self.delay.append(round(delay / self.tick, 0))
        self.children.append([])
        if parent >= 0:
            self.children[parent].append(task)
        return task
