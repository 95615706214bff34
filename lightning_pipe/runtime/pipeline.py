"""A module spread over the ranks of a pipeline: probes each kind of step once, and then runs its batches."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pipe.comm import Topology
from lightning_pipe.compat.python import add_note
from lightning_pipe.errors import PipeError
from lightning_pipe.options import Options
from lightning_pipe.partition.costs import machine_of
from lightning_pipe.partition.pieces import FREE
from lightning_pipe.partition.placement import Placement
from lightning_pipe.partition.plan import Plan
from lightning_pipe.partition.tensor.agreement import check_gradients, check_outputs
from lightning_pipe.replay.call import BatchContext
from lightning_pipe.replay.chains import Chained
from lightning_pipe.replay.intercept import Interceptor
from lightning_pipe.replay.randomness import private_generators, seed_all
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.scratch import Scratch
from lightning_pipe.runtime.executor import Executor, intercepting
from lightning_pipe.runtime.job import Job
from lightning_pipe.runtime.planning import plan_step, route_step
from lightning_pipe.runtime.probe import Findings, Probe
from lightning_pipe.runtime.recompute import recomputing
from lightning_pipe.runtime.settle import settle
from lightning_pipe.schedule import Action, Kind, Schedule, StageCost, build_schedule, forward_only, one_at_a_time


@dataclass
class _Mode:
    """What is known about one kind of step."""

    findings: Findings
    route: Route
    schedule_name: str
    costs: Sequence[StageCost]
    chains: dict[nn.Module, Chained]
    schedules: dict[tuple[int, int], Schedule] = field(default_factory=dict)


class Pipeline:
    def __init__(self, module: nn.Module, topology: Topology, options: Options) -> None:
        self.topology, self.options = topology, options
        self.placement = Placement(module, topology, options)
        self.plan: Plan | None = self.placement.fixed_plan
        self._compared: set[Hashable] = set()  # the kinds of step on which the tensor ranks were seen to agree
        self._modes: dict[Hashable, _Mode] = {}
        self._interceptor = Interceptor(topology.device)

    def close(self) -> None:
        self._interceptor.close()

    def is_prepared(self, kind: Hashable) -> bool:
        return self.topology.pipeline.size == 1 or kind in self._modes

    def prepare(
        self,
        kind: Hashable,
        job: Job,
        isolate: Callable[[Job], AbstractContextManager],
        optimizers: Sequence[Optimizer] | None,
    ) -> None:
        """Probe a kind of step. With `optimizers`, also plan by it and move the weights, on all replicas together."""
        topology, placement = self.topology, self.placement
        if placement.fixed_plan is not None:
            optimizers = None
        size, replan = topology.pipeline.size, optimizers is not None
        group = topology.world if replan else topology.pipeline
        probe = Probe(topology, placement, group, isolate, machine_of(topology.device))
        with private_generators(topology.device):
            findings = probe.run(job, self.options.expected_stages(size) if replan else None)
        follows = placement.fixed_plan is not None
        if optimizers is not None and (plan := self._plan(findings, job)) is not None:
            self.plan = plan
            placement.move(self.plan.holders, optimizers)
            self._modes.clear()
            # Another replica's microbatch may have taken another path, and the plan is that of the first.
            follows = True
        route, name, costs, chains = route_step(
            findings, placement.weights, self.plan, self.options, size, follows_plan=follows
        )
        findings.entries = []
        # Shares of a sequence may differ in length, and all tensor ranks must build the same schedule.
        self._modes[kind] = _Mode(findings, route, name, topology.tensor.broadcast_object(costs), chains)

    def _plan(self, findings: Findings, job: Job) -> Plan | None:
        """None if an evaluation step uses too little of the model to fill the ranks. The weights then stay."""
        topology, placement = self.topology, self.placement
        size, machine = topology.pipeline.size, machine_of(topology.device)
        outcome = topology.world.together(
            lambda: None,
            lambda _: plan_step(findings, placement, self.options, size, machine, job),
            what="the plan",
        )
        if outcome is not None:
            _refuse_split_statistics(placement, outcome)
        return outcome

    def run(self, kind: Hashable, job: Job) -> list[Any]:
        """Run a batch, backward too if it has scales. Returns what the step returned for each microbatch."""
        with private_generators(self.topology.device):
            if self.topology.pipeline.size == 1:
                with recomputing(job.recomputed, job.reentrant):
                    outputs = [self._run_whole(job, microbatch) for microbatch in range(len(job.inputs))]
            else:
                outputs = self._run_split(self._modes[kind], job)
        if (tensor := self.topology.tensor).size > 1 and kind not in self._compared:
            self._compared.add(kind)
            check_outputs(outputs, tensor)
            if job.scales is not None:
                check_gradients(self.placement.weights.tensors, tensor)
        return outputs

    def _run_whole(self, job: Job, microbatch: int) -> Any:
        job.current = microbatch
        seed_all(job.seeds[microbatch], self.topology.device)
        try:
            with job.tracer.action(Action(Kind.FORWARD, 0, microbatch)), job.precision():
                output = job.step(job.inputs[microbatch])
            if job.scales is not None and (loss := job.loss_of(output)) is not None:
                scale = job.scales[microbatch]
                if isinstance(scale, Tensor) or scale:
                    with job.tracer.action(Action(Kind.BACKWARD, 0, microbatch)):
                        loss.backward(torch.ones_like(loss) * scale)
        except Exception as error:
            add_note(error, f"in microbatch {microbatch}")
            raise
        return output

    def _run_split(self, mode: _Mode, job: Job) -> list[Any]:
        topology, findings = self.topology, mode.findings
        weights, scratch = self.placement.current_weights(), Scratch(findings.scratch)
        context = BatchContext(
            weights, findings.tree.units, mode.route, topology.device, scratch,
            job.loss_of, findings.draws_in_units,
        )  # fmt: skip
        executor = Executor(topology, self._interceptor, context, job)
        try:
            with intercepting(self._interceptor, findings.tree, job, mode.chains):
                executor.run(self._schedule(mode, job))
        except BaseException:
            self.close()  # Lightning skips its teardown if an `on_exception` hook raises too
            raise
        finally:
            executor.close()
            scratch.close()
        settle(context.values, topology.pipeline, topology.device)
        for entries in executor.detours:
            mode.route.learn(entries, findings.tree.units, weights)
        return executor.outputs

    def _schedule(self, mode: _Mode, job: Job) -> Schedule:
        ranks, count = mode.route.ranks, len(job.inputs)
        if (len(ranks), count) not in mode.schedules:
            if mode.findings.in_sequence:
                schedule = one_at_a_time(ranks, count, job.scales is not None)
                _warn_of_sequence(count)
            elif job.scales is None:
                schedule = forward_only(ranks, count)
            else:
                costs = [*mode.costs, *[FREE] * (len(ranks) - len(mode.costs))]
                schedule = build_schedule(mode.schedule_name, ranks, count, costs, self.options.activation_memory)
            mode.schedules[len(ranks), count] = schedule
        return mode.schedules[len(ranks), count]


def _warn_of_sequence(microbatches: int) -> None:
    if microbatches > 1:
        warnings.warn(
            "The step changes state of the module and reads it in another stage, so its microbatches run one after "
            "the other. The result is right, but the stages do not work in parallel. Update that state in a hook "
            "such as on_train_batch_end, or only after the step's last call of a submodule.",
            stacklevel=1,
        )


def _refuse_split_statistics(placement: Placement, plan: Plan) -> None:
    for name, holders in plan.holders.items():
        if len(holders) > 1 and name.endswith("running_mean") and name not in placement.pinned:
            raise PipeError(
                f"`{name}` is updated by stages on pipeline ranks {sorted(holders)}, whose copies would drift apart. "
                "Give each block a norm of its own, or put the blocks on one stage with split_points."
            )
