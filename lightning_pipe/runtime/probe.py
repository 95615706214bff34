"""Runs the step once, without a trace, to learn its way through the model and which units must be opened."""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_pipe.comm import Group, Topology
from lightning_pipe.partition.observer import Observer
from lightning_pipe.partition.pieces import cost_of
from lightning_pipe.partition.placement import Placement
from lightning_pipe.partition.state import ScratchFinder, Snapshot
from lightning_pipe.partition.units import UnitTree, can_open
from lightning_pipe.replay import internals
from lightning_pipe.replay.call import BatchContext
from lightning_pipe.replay.intercept import Interceptor
from lightning_pipe.replay.recorder import portable_error
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.scratch import Scratch, Slot
from lightning_pipe.replay.tape import Entry
from lightning_pipe.runtime.executor import Executor, intercepting
from lightning_pipe.runtime.job import Job
from lightning_pipe.runtime.outputs import loss_of


@dataclass
class Findings:
    tree: UnitTree
    entries: list[Entry]
    scratch: list[Slot]
    draws_in_units: bool


class _Report(NamedTuple):
    """What one rank tells the others about a trial."""

    to_open: set[str]
    suspects: set[str]
    error: Exception | None
    draws_in_units: bool


class Probe:
    """`group` is the ranks that probe together. `isolate` keeps a trial's logs from the Trainer."""

    def __init__(
        self, topology: Topology, placement: Placement, group: Group, isolate: Callable[[Job], AbstractContextManager]
    ) -> None:
        self._topology, self._placement, self._group, self._isolate = topology, placement, group, isolate

    def run(self, job: Job, stages: int | None) -> Findings:
        """With `stages`, units that are too dear for that many stages are opened too."""
        weights = self._placement.current_weights()
        tree = self._placement.tree
        while spanning := [
            unit.module
            for unit in tree.units.values()
            if can_open(unit.module) and not frozenset.intersection(*(weights.holders[name] for name in unit.weights))
        ]:
            tree = tree.opening(spanning)
        while True:
            findings, report, error = self._try(job, tree)
            reports = self._group.all_gather_object(report)
            to_open = set().union(*(each.to_open for each in reports))
            failure = next((each.error for each in reports if each.error is not None), None)
            if failure is not None and not to_open:
                to_open = set().union(*(each.suspects for each in reports))
            modules = _with_their_kind(tree, to_open)
            if failure is not None and not modules:
                raise error or failure
            if not modules and stages is not None:
                modules = self._too_dear(findings, stages)
            if not modules:
                return replace(findings, draws_in_units=any(each.draws_in_units for each in reports))
            tree = tree.opening(modules)

    def _too_dear(self, findings: Findings, stages: int) -> list[nn.Module]:
        times: dict[str, float] = defaultdict(float)
        for entry in findings.entries:
            times[entry.signature[0]] += cost_of(entry).time
        return findings.tree.too_large(self._group.broadcast_object(dict(times)), stages)

    def _try(self, job: Job, tree: UnitTree) -> tuple[Findings, _Report, Exception | None]:
        topology, module = self._topology, self._placement.module
        route, weights = Route(topology.pipeline.size), self._placement.current_weights()
        context = BatchContext(weights, tree.units, route, topology.device, Scratch(), _loss_if(job), watch_draws=True)
        observer = context.observer = Observer(module, context)
        # The step may change its batch, and the second run must see what the first saw.
        inputs = [copy.deepcopy(job.inputs[0]) for _ in range(2)]
        trial = replace(job, inputs=inputs, seeds=job.seeds[:1] * 2, scales=None)
        interceptor = Interceptor(context)
        executor = Executor(topology, interceptor, trial)
        snapshot = Snapshot(module)
        try:
            with torch.compiler.set_stance("force_eager"), self._isolate(trial), intercepting(interceptor, tree, trial):
                finder = observer.scratch = ScratchFinder(module, context.values)
                run, error = executor.trial(0)
                entries = run.tape.entries
                del run
                observer.reveal()
                states = self._group.all_gather_object((error is None and not observer.to_open, finder.end_first_run()))
                slots = []
                if all(is_fine for is_fine, _ in states) and any(has_scratch for _, has_scratch in states):
                    observer.begin_second_run()
                    _, error = executor.trial(1)
                    observer.reveal()
                    slots = finder.slots()
                suspects = observer.suspects()
                executor.close()
                if all(is_fine for is_fine, _ in states) and error is None:
                    del executor, finder, observer.scratch
                    _drop_graphs(context)
                    observer.note_kept()
        finally:
            context.values.clear()
            snapshot.restore()
        report = _Report(observer.to_open, suspects, error and portable_error(error), observer.draws_in_units)
        return Findings(tree, entries, slots, False), report, error


def _loss_if(job: Job) -> Callable[[Any], Any]:
    return loss_of if job.scales is not None else lambda output: None


def _drop_graphs(context: BatchContext) -> None:
    for value, handle in context.values:
        value.override = None
        if value.real and handle.grad_fn is not None:
            internals.become(handle, handle.detach())


def _with_their_kind(tree: UnitTree, names: set[str]) -> list[nn.Module]:
    """Blocks of one class share their habits, also those that this microbatch did not show."""
    kinds = {type(tree.units[name].module) for name in names}
    kinds = {kind for kind in kinds if not kind.__module__.startswith("torch.")}
    found = [unit.module for name, unit in tree.units.items() if name in names or type(unit.module) in kinds]
    return list(filter(can_open, found))
