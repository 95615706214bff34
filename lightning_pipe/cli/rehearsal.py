"""Finds the plan that training would choose, by fitting in one process as far as the probe of the first batch."""

import logging
import os
import socket
import tempfile
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pipe.cli.config import Config, blamed_on, importing_from_here
from lightning_pipe.cli.forecast import Forecast, simulate_relative
from lightning_pipe.comm import Topology
from lightning_pipe.compat.lightning import (
    DummyLogger,
    LightningEnvironment,
    LightningModule,
    Trainer,
    is_overridden,
    seed_everything,
)
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.pipeline import Pipeline
from lightning_pipe.engine.planning import plan_step, route_step
from lightning_pipe.engine.probe import Findings, Probe
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options, TensorOptions
from lightning_pipe.plan.costs import machine_of, size_in_bytes
from lightning_pipe.plan.report import describe_plan
from lightning_pipe.plan.stages import Plan
from lightning_pipe.replay.randomness import private_generators
from lightning_pipe.replay.weights import Weights
from lightning_pipe.schedule import build_schedule
from lightning_pipe.strategy import PipeStrategy


@dataclass(frozen=True)
class _Target:
    """The job that is planned for."""

    options: Options
    ranks: int
    replicas: int
    device: torch.device


class _Planned(BaseException):
    """Ends the fit. It is no Exception, so that no handler on the way takes it for a failure."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast


class _PlanningPipeline(Pipeline):
    """Holds the whole model, probes it, and plans for the target's ranks instead of its own."""

    def __init__(self, module: LightningModule, topology: Topology, options: Options, target: _Target) -> None:
        super().__init__(module, topology, options)
        self._target, self.ranks = target, target.ranks
        self.microbatches = target.options.microbatch_count(target.ranks)
        self.forecast: Forecast | None = None

    @override
    def is_prepared(self, kind: Hashable) -> bool:
        return False

    @override
    def prepare(
        self,
        kind: Hashable,
        job: Job,
        isolate: Callable[[Job], AbstractContextManager],
        optimizers: Sequence[Optimizer] | None,
        opened: Sequence[nn.Module] = (),
    ) -> None:
        if optimizers is not None:
            opened = self._plan_for_target(job, isolate)
        super().prepare(kind, job, isolate, None, opened)

    def _plan_for_target(self, job: Job, isolate: Callable[[Job], AbstractContextManager]) -> list[nn.Module]:
        target, placement = self._target, self.placement
        options, ranks, machine = target.options, target.ranks, machine_of(target.device)
        is_fixed = placement.has_tensor_axis and ranks > 1
        probe = Probe(self.topology, placement, self.topology.world, isolate, machine)
        with private_generators(self.topology.device):
            findings = probe.run(job, None if is_fixed else options.expected_stages(ranks))
        if is_fixed:
            movable = {name: each for name, each in placement.weights.tensors.items() if name not in placement.pinned}
            plan: Plan | None = placement.plan_by_structure(movable, options, ranks, machine)
        else:
            plan = plan_step(findings, placement, options, ranks, machine, job)
        assert plan is not None
        self.forecast = self._forecast(plan, findings, len(job.inputs), is_fixed)
        return list(findings.tree.opened)

    def _forecast(self, plan: Plan, findings: Findings, microbatches: int, is_fixed: bool) -> Forecast:
        target, placement = self._target, self.placement
        options, ranks, tensors = target.options, target.ranks, placement.weights.tensors
        holders = plan.holders | dict.fromkeys(placement.pinned, frozenset(range(ranks)))
        held = [0] * ranks
        for name, tensor in tensors.items():
            shares = options.tensor.size if name in placement.divided else 1
            for rank in holders[name]:
                held[rank] += size_in_bytes(tensor) * (1 + tensor.requires_grad) // shares
        weights = Weights(0, tensors, holders)
        route, name, costs, _ = route_step(findings, weights, plan, options, ranks, follows_plan=True)
        schedule = build_schedule(name, route.ranks, microbatches, costs, options.activation_memory)
        basis = (
            f"Simulated from estimated {'CPU' if target.device.type == 'cpu' else 'GPU'} costs, without optimizer "
            "state. A time of 1 is the mean rank's forward pass of one microbatch."
        )
        if is_fixed:
            basis += "\nWith a tensor axis, times and activations come from the weights' sizes, not from the batch."
        stages = describe_plan(plan, tensors, target.replicas, options.tensor.size, microbatches)
        return Forecast(stages, simulate_relative(schedule, costs), basis, held)


class _PlanningStrategy(PipeStrategy):
    def __init__(self, target: _Target) -> None:
        super().__init__()
        self._target = target
        # One rank, which divides the batch and the model as finely as the target's ranks would.
        self._options = replace(
            target.options,
            pipeline_size=1,
            data_size=1,
            chunks_per_rank=target.options.expected_stages(target.ranks),
            tensor=TensorOptions(),
        )

    @override
    def _split(self, module: LightningModule) -> Pipeline:
        # The target's styles are checked and applied too, with every share on this rank.
        options = replace(self._options, tensor=self._target.options.tensor)
        return _PlanningPipeline(module, self.topology, options, self._target)

    @override
    def training_step(self, *args: Any) -> Any:
        way, pipeline = self.steps.rehearse(*args), self.steps.pipeline
        assert isinstance(pipeline, _PlanningPipeline)
        assert pipeline.forecast is not None
        raise _Planned(replace(pipeline.forecast, way=tuple(way.news)))


def forecast_config(config: Config, options: Options, ranks: int, replicas: int, device: torch.device) -> Forecast:
    with _alone(), _quiet(), importing_from_here(), tempfile.TemporaryDirectory() as scratch:
        if config.seed is not None:
            with blamed_on("seed_everything"):
                seed_everything(config.seed, workers=True, verbose=False)
        model, data = config.model(), config.data()
        if not is_overridden("configure_optimizers", model):  # LightningCLI would add it, from `optimizer:`
            vars(model)["configure_optimizers"] = MethodType(_any_optimizer, model)
        with blamed_on("trainer"):
            trainer = _trainer(config, _Target(options, ranks, replicas, device), scratch)
        try:
            with blamed_on(f"{type(model).__name__} failed before its plan was known"):
                trainer.fit(model, datamodule=data)
        except _Planned as planned:
            return planned.forecast
    raise PipeConfigError("The training loader gave no batch, and the plan depends on the first one.")


def _any_optimizer(module: LightningModule) -> Optimizer:
    return torch.optim.SGD(module.parameters())


def _trainer(config: Config, target: _Target, folder: str) -> Trainer:
    strategy, environment = config.fitting(_PlanningStrategy)(target), config.fitting(LightningEnvironment)()
    return config.fitting(Trainer)(
        strategy=strategy, accelerator="cpu", devices=1, plugins=[environment],
        precision=config.trainer["precision"], callbacks=config.callbacks(), logger=config.fitting(DummyLogger)(),
        default_root_dir=folder, limit_val_batches=0, num_sanity_val_steps=0, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False, **config.lengths(),
    )  # fmt: skip


@contextmanager
def _alone() -> Iterator[None]:
    """A process group of one. Gloo listens on a socket even then, so it gets the loopback interface."""
    environment = dict(os.environ)
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    for name in ("LOCAL_RANK", "NODE_RANK", "GROUP_RANK"):
        os.environ.pop(name, None)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's remarks would be about this one-process Trainer, not about the user's."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(lightning|pytorch_lightning|lightning_fabric)\.")
            yield
    finally:
        logging.disable(before)
