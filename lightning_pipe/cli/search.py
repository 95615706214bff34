"""The layout search: finds the fastest pipeline, tensor and data sizes for a cluster, from one captured step.

It is best first: the most promising candidate is refined from a lower bound to an estimate, and then simulated.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from math import inf, isqrt
from typing import NamedTuple, cast

from torch import nn

from lightning_pipe import limits
from lightning_pipe.cli.cluster import Cluster
from lightning_pipe.cli.estimates import Candidate, CapturedStep, Estimator, Mesh, Simulated
from lightning_pipe.cli.tensor_costs import divided_pieces, scaled_pieces, with_transfers
from lightning_pipe.cli.unbuilt import UndividedPlacement
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.compat.python import catch_warnings
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.optim.one_bit import OneBitAdam
from lightning_pipe.optim.sizes import sizes_of
from lightning_pipe.options import Options
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.trainer.updates.checks import check_one_bit, is_elementwise

SHOWN = 5
MEMORY = "memory"
# Effort is counted and never timed, so that equal inputs give the same answer.
_MOST_ESTIMATED, _MOST_SIMULATED, _MOST_FAILED, _MOST_PER_MESH = 96, 8, 3, 2
_LARGE_BATCH = 0.02  # the share of the limit from which a batch is better accumulated
_HOPEFUL = 0.1  # the share of the limit by which an estimate may be over it, where better cuts could still fit
_DISAPPOINTING = 1.2  # times its estimate, from which a plan is tried again with the simplest schedule
_WORTH_A_SECOND = 1.05  # the promised speedup for which another candidate of a mesh is simulated


class SearchRequest(NamedTuple):
    """The inputs of a layout search: the cluster, the global batch, and options that may fix some axis sizes."""

    cluster: Cluster
    options: Options
    global_batch: int
    sets_loader: bool  # the loader's batch may change


@dataclass
class Findings:
    """The layout search's result: the best simulated candidate of each mesh, fastest first, and why others failed.

    A mesh is one choice of pipeline, tensor and data sizes.
    """

    meshes: list[Mesh]
    outcomes: list[Simulated] = field(default_factory=list)
    left_out: dict[str, dict[Mesh, str]] = field(default_factory=lambda: defaultdict(dict))  # by the kind of cause


class _Entry(NamedTuple):
    """A candidate layout in the search's priority queue, ordered by its memory excess and its estimated time."""

    excess: float
    seconds: float
    order: int
    estimator: Estimator
    series: Iterator[Estimator] | None
    to_beat: tuple[float, float]


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class Search:
    """A best-first search for the fastest pipeline, tensor and data sizes, sharding and microbatch size.

    It must run inside the dry run's first step, while the module and its optimizers are set up.
    """

    def __init__(self, request: SearchRequest, step: CapturedStep) -> None:
        self._request, self._step, self._cluster = request, step, request.cluster
        self._found = Findings(list(self._meshes()))
        self._best: dict[Mesh, Simulated] = {}
        self._opened, self._placement = cache(step.placement.opened_for), cache(self._find_placement)
        self._pieces = cache(self._find_pieces)
        self._queue: list[_Entry] = []
        self._order, self._tries, self._passed_over = itertools.count(), Counter[Mesh](), set[Mesh]()
        self._estimated = self._failures = 0

    def run(self) -> Findings:
        found = self._found
        with catch_warnings(action="ignore"):  # they would be about layouts that nobody has chosen
            for mesh in found.meshes:
                for series in self._series(mesh):
                    self._queue_next(series)
            while self._queue:
                self._advance(heapq.heappop(self._queue))
        for meshes in found.left_out.values():
            for mesh in self._passed_over | self._best.keys():
                meshes.pop(mesh, None)
        found.outcomes = sorted(self._best.values(), key=lambda each: (each.seconds, each.fit.needed))
        return found

    def _meshes(self) -> Iterator[Mesh]:
        """Yield each way to factor the number of cards into pipeline, tensor and data sizes.

        Tensor ranks stay within a node. A module that applies its own tensor parallelism keeps its tensor size.
        """
        cluster, options = self._cluster, self._request.options
        for tensor in [options.tensor.size] if self._step.placement.has_tensor_axis else divisors(cluster.per_node):
            for pipeline in divisors(cluster.cards // tensor) if cluster.cards % tensor == 0 else ():
                if options.pipeline_size in (None, pipeline):
                    yield Mesh(pipeline, tensor, cluster.cards // tensor // pipeline)

    def _series(self, mesh: Mesh) -> list[Iterator[Estimator]]:
        """The candidates for `mesh`, a choice of pipeline, tensor and data sizes: an iterator per `sharding` value.

        Each goes from small microbatches to large. If training would refuse the sizes, this records why and returns
        none.
        """
        try:
            cause = "the model's depth"
            self._check_depth(mesh)
            cause = "the tensor axis"
            placement = self._placement(mesh.tensor, self._opened(self._request.options.expected_stages(mesh.pipeline)))
            cause = "the batch"
            rows = self._loader_rows(mesh)
            cause = "the optimizer"
            return [self._estimators(placement, mesh, sharding, rows) for sharding in self._shardings(mesh)]
        except PipeConfigError as error:
            self._found.left_out[cause][mesh] = str(error)
            return []

    def _estimators(self, placement: UndividedPlacement, mesh: Mesh, sharding: str, rows: int) -> Iterator[Estimator]:
        step, given = self._step, self._request.options
        tensor, update = replace(given.tensor, size=mesh.tensor), replace(given.update, sharding=sharding)
        options = replace(given, pipeline_size=mesh.pipeline, data_size=mesh.data, tensor=tensor, update=update)
        accumulation, finest = (
            self._request.global_batch // mesh.data // rows,
            rows * step.survey.microbatches // step.rows,
        )
        sizes = sizes_of(placement, step.optimizers, options, mesh.data, self._cluster.device)
        sizes = replace(sizes, batch=step.batch * rows // step.rows, accumulates=accumulation > 1)
        if step.is_cut_by_script or given.microbatches is not None:
            counts = [finest if step.is_cut_by_script else min(given.microbatches or 1, finest)]
        else:  # each about half the last
            counts = list({each.bit_length(): each for each in divisors(finest)}.values())[::-1]
        for count in counts:
            candidate = Candidate(mesh, sharding, rows, accumulation, count, count == rows)
            options = replace(options, microbatches=candidate.num_microbatches)
            pieces = self._pieces(placement, mesh.tensor, -(-finest // count))
            yield Estimator(candidate, step, self._cluster, options, placement, sizes, pieces)

    def _check_depth(self, mesh: Mesh) -> None:
        options, count = self._request.options, len(self._step.survey.pieces)
        limits.PIPELINE_RANKS.check("pipeline_parallel_size", mesh.pipeline)
        if (stages := options.fewest_stages(mesh.pipeline)) > count:
            raise PipeConfigError(f"The step calls {count} parts of the model, which cannot fill {stages} stages.")

    def _loader_rows(self, mesh: Mesh) -> int:
        """The batch size for each replica's loader that gives the global batch on `mesh`, a choice of axis sizes.

        It is `global_batch / replicas` if the search may set it, or else the config's size, with gradient accumulation.
        Raises if neither works.
        """
        request, step, survey = self._request, self._step, self._step.survey
        share, rest = divmod(request.global_batch, mesh.data)
        if rest:
            raise PipeConfigError(f"{mesh.data} replicas cannot share a global batch of {request.global_batch} evenly.")
        can_stay = share == step.rows or (step.can_accumulate and share % step.rows == 0)
        # Where rows meet, another batch would give another result.
        is_free = (survey.microbatches > 1 or step.is_cut_by_script) and not survey.holds_all
        is_free &= share * survey.microbatches % step.rows == 0
        is_large = step.batch * share / step.rows > _LARGE_BATCH * (request.options.memory_limit or 0)
        if request.sets_loader and is_free and not (can_stay and is_large):
            return share
        if can_stay:
            return step.rows
        remedy = "Name the config's key for it with --batch-key" if is_free else "Give the loader another size"
        why = "" if step.can_accumulate else ", and a module that optimizes by itself cannot accumulate"
        raise PipeConfigError(
            f"With data_parallel_size={mesh.data}, a replica needs {share} rows for each step, but the loader's batch "
            f"has {step.rows}{why}. {remedy}."
        )

    def _shardings(self, mesh: Mesh) -> list[str]:
        """The values of the `sharding` option to try with these axis sizes, without those that the optimizer refuses.

        "parameters" changes what hooks see, so it is tried only if the config asks for it.
        """
        update, module = self._request.options.update, cast(LightningModule, self._step.placement.module)
        layout, found = (mesh.pipeline, mesh.tensor, self._step.placement.topology.device), list[str]()
        for sharding in dict.fromkeys(("none", "optimizer", update.sharding) if mesh.data > 1 else ("none",)):
            try:
                for optimizer in self._step.optimizers:
                    if isinstance(optimizer, OneBitAdam):
                        check_one_bit(replace(update, sharding=sharding))
                    is_elementwise(optimizer, module, replace(update, sharding=sharding), *layout)
            except PipeConfigError:
                if not found:  # what fails without sharding fails with it
                    raise
            else:
                found.append(sharding)
        return found

    def _find_placement(self, size: int, opened: tuple[nn.Module, ...]) -> UndividedPlacement:
        return self._step.placement.with_tensor_options(replace(self._request.options.tensor, size=size), opened)

    def _find_pieces(self, placement: UndividedPlacement, size: int, scale: int) -> list[Piece]:
        survey, cluster = self._step.survey, self._cluster
        if scale != 1:
            return with_transfers(scaled_pieces(self._pieces(placement, size, 1), scale), cluster.machine)
        count = 1 if self._step.is_cut_by_script else survey.microbatches
        pieces = divided_pieces(survey.pieces, self._step.shares(placement.roles()), size, cluster.link(size), count)
        return with_transfers(pieces, cluster.machine)

    def _queue_next(self, series: Iterator[Estimator], to_beat: tuple[float, float] = (inf, inf)) -> None:
        """Queue the next candidate of `series`, an iterator over ever larger microbatch sizes for one layout.

        It is skipped if a lower bound on its time is no better than `to_beat`, a pair of (excess bytes, seconds).
        """
        if (estimator := next(series, None)) is not None and (bound := estimator.bound())[1] < to_beat[1]:
            heapq.heappush(self._queue, _Entry(*bound, next(self._order), estimator, series, to_beat))

    def _advance(self, entry: _Entry) -> None:
        """Take one step of the best-first search on `entry`, the candidate just taken from the priority queue.

        It is dropped if it cannot win or the search's budget is spent. Otherwise one with only a lower bound gets a
        rough estimate and is queued again, and one with an estimate is simulated.
        """
        estimator, mesh, found = entry.estimator, entry.estimator.candidate.mesh, self._found
        times = sorted(each.seconds for each in self._best.values())
        simulated = sum(self._tries.values()) + self._failures
        is_hopeless = entry.excess > _HOPEFUL * (self._request.options.memory_limit or 0) * (entry.series is None)
        if entry.excess and simulated and (is_hopeless or self._failures >= _MOST_FAILED):
            found.left_out[MEMORY].setdefault(mesh, "")
        elif (
            (len(times) >= SHOWN and entry.seconds >= times[SHOWN - 1])
            or (mesh in self._best and entry.seconds * _WORTH_A_SECOND >= self._best[mesh].seconds)
            or simulated >= _MOST_SIMULATED * (1 if times else 2)
            or self._tries[mesh] >= _MOST_PER_MESH
            or (entry.series is not None and self._estimated >= _MOST_ESTIMATED)
        ):
            self._passed_over.update(() if entry.excess else [mesh])
        elif entry.series is None:
            self._simulate(estimator, entry.seconds)
        else:
            self._estimate(entry, entry.series)

    def _estimate(self, entry: _Entry, series: Iterator[Estimator]) -> None:
        self._estimated += 1
        try:
            estimate = entry.estimator.roughly()
        except PipeConfigError as error:
            self._found.left_out["the schedule"].setdefault(entry.estimator.candidate.mesh, str(error))
            self._queue_next(series)  # it may have too many microbatches
            return
        if estimate < entry.to_beat:
            heapq.heappush(self._queue, entry._replace(excess=estimate[0], seconds=estimate[1], series=None))
            if not estimate[0]:
                self._queue_next(series, estimate)

    def _simulate(self, estimator: Estimator, promised: float) -> None:
        """Plan and simulate a candidate, and keep it if it is the fastest yet for its pipeline, tensor and data sizes.

        If it does not fit, or is far slower than `promised`, its rough estimate in seconds, 1f1b is tried too.
        """
        mesh, options, short = estimator.candidate.mesh, estimator.options, self._found.left_out[MEMORY]
        is_open = options.schedule == "auto" and options.chunks_per_rank is None and mesh.pipeline > 1
        outcomes = []
        # Under a tensor axis the schedule decides the split at setup, which the planner cannot change afterwards.
        for each in [estimator, *[estimator.with_schedule("1f1b")] * is_open]:
            try:
                outcomes.append(outcome := each.simulated())
            except PipeConfigError as error:
                short[mesh] = short.get(mesh) or str(error)
            else:
                if outcome.seconds < promised * _DISAPPOINTING or outcome.fit.layout.schedule == "1f1b":
                    break
        if outcomes:
            self._tries[mesh] += 1
            self._best[mesh] = min(self._best.get(mesh, outcomes[0]), *outcomes, key=lambda each: each.seconds)
        else:
            self._failures += 1
