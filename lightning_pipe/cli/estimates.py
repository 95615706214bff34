"""Estimates a candidate layout's time and memory for the layout search: by a bound, roughly, or by simulation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pipe.cli.cluster import Cluster
from lightning_pipe.cli.offline_planner import OfflinePlanner
from lightning_pipe.cli.tensor_costs import DividedCostsFinder
from lightning_pipe.cli.unbuilt import UndividedPlacement
from lightning_pipe.optim.gradients import WIRE_DTYPES
from lightning_pipe.options import MICROBATCHES_PER_RANK, Options
from lightning_pipe.plan.costs import machine_of, size_in_bytes
from lightning_pipe.plan.fitting import HEADROOM, Cutting, Fit, Problem
from lightning_pipe.plan.memory import Sizes
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.stages import discounted, holders_of, split_at
from lightning_pipe.plan.update_time import UpdateTime
from lightning_pipe.runtime.planning import Survey
from lightning_pipe.schedule import Layout, simulate
from lightning_pipe.schedule.costs import SPLIT_SURCHARGE
from lightning_pipe.trainer.steps.window import MOST_STEPS

_FEWEST_SIMULATED = 16  # microbatches


@dataclass(frozen=True)
class CapturedStep:
    """The measurements of one captured training step, from which the search estimates every candidate layout.

    `survey` has the costs of the smallest possible microbatch, without tensor parallelism.
    """

    placement: UndividedPlacement
    optimizers: Sequence[Optimizer]
    survey: Survey
    shares: DividedCostsFinder
    rows: int  # of the loader's batch
    tokens: int | None  # in a row
    batch: int  # bytes
    can_accumulate: bool
    can_join: bool  # the batches of a window of accumulation may share a schedule
    is_cut_by_script: bool  # the size of a microbatch bears on the result
    remarks: Sequence[str]


class Mesh(NamedTuple):
    pipeline: int
    tensor: int
    data: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))


class Candidate(NamedTuple):
    """One way to train on the cluster: its pipeline, tensor and data sizes, its sharding, and its batch sizes."""

    mesh: Mesh
    sharding: str
    rows: int  # of the loader's batch
    accumulation: int
    microbatches: int  # in such a batch
    is_finest: bool  # any greater count would give the same microbatches
    schedule: str | None = None  # if it must be pinned

    @property
    def num_microbatches(self) -> int:
        """The value of the strategy's `num_microbatches` option that gives this candidate's microbatches.

        If each is one row already, a larger value cuts no finer. It is then raised to at least the default, which lets
        accumulated batches run as one schedule and fill the pipeline.
        """
        usual = Options().microbatch_count(self.mesh.pipeline)
        return max(self.microbatches, usual) if self.is_finest else self.microbatches


class Simulated(NamedTuple):
    """The simulated result for a candidate layout: its plan, its seconds per optimizer step, and its bubble."""

    candidate: Candidate
    fit: Fit
    seconds: float  # of an optimizer step
    bubble: float


class _QuickPlanner(OfflinePlanner):
    """The layout search's planner. To save time it takes the first plan that fits, where training compares several."""

    @override
    def _problem(self, pieces: Sequence[Piece], cuttings: Sequence[Cutting], overhead: float) -> Problem:
        return replace(super()._problem(pieces, cuttings, overhead), compared=1)

    @override
    def _others(self, problem: Problem) -> Iterator[tuple[str, Problem]]:
        """Skip working out which other options would fit the memory, which only serves an error message."""
        return iter(())


@dataclass(frozen=True)
class Estimator:
    """Estimates the time and memory of one candidate in the layout search.

    `pieces` are scaled to the candidate's microbatch size and tensor size, and `options` has its settings.
    """

    candidate: Candidate
    step: CapturedStep
    cluster: Cluster
    options: Options
    placement: UndividedPlacement
    sizes: Sizes
    pieces: list[Piece]

    def with_schedule(self, name: str) -> "Estimator":
        candidate = self.candidate._replace(schedule=name)
        return replace(self, candidate=candidate, options=replace(self.options, schedule=name))

    def bound(self) -> tuple[float, float]:
        """Lower bounds on the bytes over the memory limit, and on the seconds of an optimizer step.

        They assume that weights and work are spread evenly over the ranks, and that activations take no memory.
        """
        ranks, weights = self.candidate.mesh.pipeline, self.sizes.weights
        held = sum(each.weight + each.gradient + each.state for each in weights.values()) / ranks
        work = sum(piece.cost.time for piece in self.pieces)
        way = sum(piece.cost.forward + piece.cost.input_grad for piece in self.pieces)  # of one microbatch, and back
        passes = sum(max(count * work / ranks, way) * times for count, times in self._schedules.items())
        exchange = sum(self._exchange.values()) / ranks
        return max(held - self._limit * HEADROOM, 0), passes + max(exchange - work / ranks, 0)

    def roughly(self) -> tuple[float, float]:
        """Estimate the bytes over the memory limit and an optimizer step's seconds, without building a schedule."""
        pieces, overhead = discounted(self.pieces)
        longest, ending = max(counts := self._schedules), self._after_backward(pieces)
        repeats = sum(count * times for count, times in counts.items()) / longest
        problem = replace(self._problem(pieces), cuttings=[Cutting(longest)], overhead=overhead)
        excess, time = replace(problem, update_time=lambda layout: ending(layout) / repeats).roughly()
        return excess, time * repeats

    def simulated(self) -> Simulated:
        """Plan this layout and simulate an optimizer step. Raises if no plan fits; long schedules are extrapolated."""
        candidate, holds_all = self.candidate, self.step.survey.holds_all
        most = max(MICROBATCHES_PER_RANK * candidate.mesh.pipeline, _FEWEST_SIMULATED)
        most = max(self._schedules) if holds_all or self.options.schedule == "gpipe" else most
        mesh, device = candidate.mesh, self.cluster.device
        planner = _QuickPlanner(self.placement, self.options, mesh.pipeline, mesh.data, device, None)
        planner.machine, planner.holds_all, planner.window = self.cluster.machine, holds_all, self._window
        planner.sizes = lambda _: self.sizes
        planner.split()
        decision = planner.decide(self.pieces, [Cutting(min(candidate.microbatches, most))], self.sizes.batch, True)
        assert decision is not None
        assert decision.fit is not None
        fit, (pieces, overhead) = decision.fit, discounted(self.pieces)
        costs, row = planner.costs(fit, pieces), planner.in_order(pieces)

        @cache
        def times(count: int) -> tuple[float, float]:
            """The simulated seconds of a schedule of `count` microbatches, and the average rank's busy seconds."""
            if count > most:
                (long, busy), (short, _) = times(most), times(most // 2)
                period = max((long - short) / (most - most // 2), busy / most)
                return long + period * (count - most), busy * count / most
            schedule = planner.schedule(fit, count)
            found = simulate(schedule, costs, action_overhead=overhead, split_surcharge=SPLIT_SURCHARGE)
            return found.makespan, found.makespan * (1 - found.bubble)

        copying = self._problem(row).copying(fit.layout, fit.savings)
        passes = sum(max(times(count)[0], copying * count) * each for count, each in self._schedules.items())
        busy = sum(times(count)[1] * each for count, each in self._schedules.items())
        return Simulated(candidate, fit, passes + self._after_backward(row)(fit.layout), max(1 - busy / passes, 0))

    @property
    def _limit(self) -> int:
        assert self.options.memory_limit is not None
        return self.options.memory_limit

    @property
    def _window(self) -> int:
        """How many accumulated batches run together as one schedule in this layout."""
        step, candidate = self.step, self.candidate
        is_small = candidate.microbatches < MICROBATCHES_PER_RANK * candidate.mesh.pipeline
        joins = step.can_join and not step.survey.holds_all and candidate.mesh.pipeline > 1 and is_small
        return candidate.accumulation if joins else 1

    @property
    def _schedules(self) -> dict[int, int]:
        """How the microbatches of one optimizer step are grouped into runs of the pipeline schedule.

        It maps a run's microbatches to the number of such runs: `{8: 2, 4: 1}` is two runs of 8 and one of 4.
        """
        joined, count = min(self._window, MOST_STEPS), self.candidate.microbatches
        full, rest = divmod(self.candidate.accumulation, joined)
        return {count * joined: full} | ({count * rest: 1} if rest else {})

    def _problem(self, pieces: Sequence[Piece]) -> Problem:
        options = self.options if self.cluster.machine.host_bytes else replace(self.options, offloads=None)
        return Problem(
            pieces, replace(self.sizes, batches=self._window), options, self.candidate.mesh.pipeline,
            self.cluster.machine, self._limit, (), 0.0, lambda _: 0.0, pinned=self.placement.pinned,
            holds_all=self.step.survey.holds_all,
        )  # fmt: skip

    @cached_property
    def _exchange(self) -> dict[str, float]:
        """For each trained weight, the seconds of communication that it costs in one optimizer step.

        That is its reduction and gathering among replicas, and with `offload_optimizer` its copies to and from the
        host.
        """
        mesh, update, cluster = self.candidate.mesh, self.options.update, self.cluster
        ring = (mesh.data - 1) / mesh.data / cluster.link(mesh.tensor * mesh.data)
        wire = WIRE_DTYPES.get(update.comm_hook.strip().lower()) if isinstance(update.comm_hook, str) else None
        is_offloaded = update.offload_optimizer and bool(cluster.machine.host_bytes)
        host = 1 / cluster.machine.host_bytes / self._optimizer_shards if is_offloaded else 0.0
        # An all-reduce goes round the ring twice, and a reduce-scatter or an all-gather once.
        rounds, gathers = 1 + (update.sharding != "parameters"), update.sharding != "none"
        found = {}
        for name, size in self.sizes.weights.items():
            if size.gradient:
                sent = size.weight // self.placement.weights.tensors[name].itemsize * wire.itemsize if wire else None
                replicas = rounds * (sent or size.gradient) + gathers * size.weight
                found[name] = replicas * ring + (size.gradient + size.weight) * host
        return found

    @property
    def _optimizer_shards(self) -> int:
        """The number of replicas over which the optimizer's step is sharded."""
        return 1 if self.options.update.sharding == "none" else self.candidate.mesh.data

    def _update_time(self, pieces: Sequence[Piece]) -> UpdateTime:
        """Build a function that estimates, from a layout of `pieces`, the seconds of this candidate's optimizer step.

        `UpdateTime` counts whole weights, so sharding and tensor parallelism are modelled as a faster device.
        """
        machine, tensors = self.cluster.machine, self.placement.weights.tensors
        trained = [name for name, each in tensors.items() if each.requires_grad]
        whole = sum(size_in_bytes(tensors[name]) for name in trained)
        divisor = whole / sum(self.sizes.weights[name].weight for name in trained) if whole else 1
        memory = (machine_of(torch.device("cpu")) if self.options.update.offload_optimizer else machine).memory_bytes
        speeds = {"memory_bytes": memory * divisor * self._optimizer_shards, "link_bytes": machine.link_bytes * divisor}
        return UpdateTime(pieces, tensors, machine._replace(**speeds))

    def _after_backward(self, pieces: Sequence[Piece]) -> Callable[[Layout], float]:
        """A function that gives a layout's seconds after its last backward pass, to reduce gradients and update.

        Whatever of the reduction overlaps that backward pass is not counted.
        """
        update_time = self._update_time(pieces)

        def ending(layout: Layout) -> float:
            groups, ranks = split_at(pieces, layout.cuts), [0.0] * self.candidate.mesh.pipeline
            for name, holders in holders_of(groups, layout.placement, self._exchange).items():
                for rank in holders:
                    ranks[rank] += self._exchange.get(name, 0.0)
            hidden = sum(piece.cost.input_grad + piece.cost.weight_grad for piece in groups[0])
            return max(max(ranks) - hidden, 0) + update_time(layout)

        return ending
