"""Finds the plan that training would choose, by fitting in one process until the first step has been captured."""

import logging
import math
import os
import socket
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pipe.cli import unbuilt
from lightning_pipe.cli.config import Config, blamed_on, importing_from_here
from lightning_pipe.cli.forecast import PlanSummary, simulate_relative
from lightning_pipe.comm import Topology
from lightning_pipe.compat.lightning import (
    DummyLogger,
    LightningEnvironment,
    LightningModule,
    Trainer,
    is_overridden,
    seed_everything,
)
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.graph.job import Job
from lightning_pipe.graph.weights import Weights
from lightning_pipe.options import Options, TensorOptions
from lightning_pipe.patching import replaced
from lightning_pipe.plan.report import describe_plan
from lightning_pipe.plan.stages import Plan, first_holders
from lightning_pipe.runtime.compiler import compile_graph
from lightning_pipe.runtime.orders import describe_order
from lightning_pipe.runtime.pipeline import Pipeline, unplanned_costs
from lightning_pipe.runtime.planning import Decision, Planner, Survey
from lightning_pipe.runtime.program import Program
from lightning_pipe.runtime.session import Session
from lightning_pipe.runtime.tuning import Tuning
from lightning_pipe.schedule import build_schedule
from lightning_pipe.strategy import PipeStrategy
from lightning_pipe.weights.placement import Placement


@dataclass(frozen=True)
class _Target:
    """The job that is planned for."""

    options: Options
    ranks: int
    replicas: int
    device: torch.device


class _Planned(BaseException):
    """The signal that ends the fit with its plan. It is no Exception, so that no handler takes it for a failure."""

    def __init__(self, forecast: PlanSummary) -> None:
        self.forecast = forecast


class _PlanningPipeline(Pipeline):
    """A pipeline that holds the whole model, and plans for the target's ranks instead of its own."""

    placement_class: type[Placement] = unbuilt.UndividedPlacement
    notices: Sequence[str] = ()

    def __init__(self, module: LightningModule, topology: Topology, options: Options, target: _Target) -> None:
        super().__init__(module, topology, options)
        placement, chosen, ranks = self.placement, target.options, target.ranks
        planner = Planner(placement, chosen, ranks, target.replicas, target.device, None)
        planner.limit, everywhere = planner.limit or math.inf, dict.fromkeys(placement.pinned, frozenset(range(ranks)))
        movable = {name: each for name, each in placement.weights.tensors.items() if name not in everywhere}
        if placement.has_tensor_axis and ranks > 1:
            planner.fixed = placement.plan_by_structure(movable, chosen, ranks, planner.machine)
        else:  # with no limit, so that the plan can tell all that is needed
            unlimited = replace(chosen, memory_limit=None)
            planner.holders = everywhere | first_holders(
                placement.tree, movable, unlimited, placement.split_points, ranks
            )
        self.tuning = Tuning(planner, topology)

    @override
    def forget_model(self) -> None:
        super().forget_model()
        self.traces.sealed.clear()  # nothing is divided here

    @property
    @override
    def _needs_plan(self) -> bool:
        return True

    @override
    def _survey(self, job: Job, rows: int, count: int) -> Survey:
        self._surveyed = job, rows, count
        return super()._survey(job, rows, count)

    @override
    def _adopt(self, decision: Decision, optimizers: Sequence[Optimizer]) -> None:
        raise _Planned(self._forecast(decision))

    def _program(self, plan: Plan) -> Program:
        """The step's, on the target's ranks."""
        job, rows, count = self._surveyed
        everywhere = dict.fromkeys(self.placement.pinned, frozenset(range(self.ranks)))
        weights = Weights(0, self.placement.weights.tensors, plan.holders | everywhere)
        return compile_graph(self._lowering.lower(job, count, rows), weights, self._layout_of(plan), self.ranks)

    def _forecast(self, decision: Decision) -> PlanSummary:
        planner = self.tuning.planner
        plan, count, fit, *_ = decision
        assert fit is not None
        name, share = ("gpipe", 1.0) if planner.holds_all else (fit.layout.schedule, planner.options.activation_memory)
        program, placement, costs, room = self._program(plan), fit.layout.placement, fit.costs, fit.room
        if (main := program.main) is not None and len(main.placement) > len(placement) and not planner.holds_all:
            name, placement, costs, room = planner.options.schedule, main.placement, unplanned_costs(main), None
        schedule = build_schedule(name, placement, count, costs, share, room)
        hardware = "CPU" if planner.device.type == "cpu" else "GPU"
        basis = (
            f"{self.tuning.describe_memory()}\nSimulated from estimated {hardware} costs. A time of 1 is the mean "
            "rank's forward pass of one microbatch."
        )
        if planner.fixed is not None:
            basis += "\nWith a tensor axis, times come from the weights' sizes, and activations are counted undivided."
        stages = describe_plan(
            plan, self.placement.weights.tensors, planner.replicas, planner.options.tensor.size, count
        )
        order = describe_order(program, self._surveyed[1], lambda _: schedule.name)
        remarks = [f"The step {order}.", *self.notices] if order else self.notices
        return PlanSummary(stages, simulate_relative(schedule, costs), basis, fit.peaks, remarks)


class _UnbuiltPipeline(_PlanningPipeline):
    """The planning pipeline for a model that is too large to build here."""

    placement_class, trials_class, notices = unbuilt.UnbuiltPlacement, unbuilt.UnbuiltTrials, (unbuilt.NOTICE,)

    @contextmanager
    @override
    def stepping(self, *args: Any, **kwargs: Any) -> Iterator[Session]:
        with super().stepping(*args, **kwargs) as session, replaced(session, "fetch", unbuilt.read_zeros):
            yield session


class _PlanningStrategy(PipeStrategy):
    """The strategy of the one-process fit, which uses a planning pipeline."""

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
        options = replace(self._options, tensor=self._target.options.tensor)
        if not unbuilt.is_too_large(module):
            return _PlanningPipeline(module, self.topology, options, self._target)
        options = replace(options, pretrained_weights=None, pretrained_prefix=None)
        return _UnbuiltPipeline(module, self.topology, options, self._target)


def forecast_config(config: Config, options: Options, ranks: int, replicas: int, device: torch.device) -> PlanSummary:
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
    raise PipeConfigError("The training loader gave no batch with a loss, and the plan depends on the first one.")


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
    """A context that silences Lightning, whose remarks would be about this one-process Trainer, not the user's."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(lightning|pytorch_lightning|lightning_fabric)\.")
            yield
    finally:
        logging.disable(before)
