"""The dry run behind `lightning-pipe plan`: a one-process `Trainer.fit` that stops once its first step is planned."""

import logging
import os
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pipe.batch.splitting import guess_rows
from lightning_pipe.cli import unbuilt
from lightning_pipe.cli.cluster import Cluster
from lightning_pipe.cli.config import Config, blamed_on, importing_from_here
from lightning_pipe.cli.estimates import CapturedStep
from lightning_pipe.cli.offline_planner import OfflinePlanner
from lightning_pipe.cli.summary import PlanSummary, simulate_relative
from lightning_pipe.cli.tensor_costs import DividedCostsFinder, divided_pieces, with_transfers
from lightning_pipe.comm import Topology
from lightning_pipe.compat.lightning import (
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
from lightning_pipe.plan.costs import Machine, machine_of
from lightning_pipe.plan.fitting import scheduled
from lightning_pipe.plan.report import describe_plan
from lightning_pipe.plan.stages import Plan
from lightning_pipe.runtime.caches import unplanned_costs
from lightning_pipe.runtime.compiler import compile_graph
from lightning_pipe.runtime.orders import describe_order
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.runtime.planning import Decision, Survey
from lightning_pipe.runtime.program import Program
from lightning_pipe.runtime.session import Session
from lightning_pipe.runtime.tuning import Tuning
from lightning_pipe.schedule import build_schedule
from lightning_pipe.strategy import PipeStrategy
from lightning_pipe.trainer.steps.parts import Parts
from lightning_pipe.tree import leaves

T = TypeVar("T")
_MOST_SEARCHED_RANKS = 64  # that a search opens the model for


@dataclass(frozen=True)
class _Target:
    """The real training run that the dry run plans for: its options, its numbers of ranks and its hardware.

    If `search` is given, it is called with the first step's measurements, in place of planning one layout.
    """

    options: Options
    ranks: int
    replicas: int
    device: torch.device
    machine: Machine
    search: Callable[[CapturedStep], Any] | None = None


class _Planned(BaseException):
    """Raised to stop the dry run's `Trainer.fit` and carry its result out. `except Exception` does not catch it."""

    def __init__(self, result: Any) -> None:
        self.result = result


class _PlanningPipeline(Pipeline):
    """The dry run's pipeline: it holds the whole model in one process, but plans for the real run's ranks."""

    placement_class = unbuilt.UndividedPlacement
    placement: unbuilt.UndividedPlacement
    notices: Sequence[str] = ()
    batch: Any = None  # the loader's

    def __init__(self, module: LightningModule, topology: Topology, options: Options, target: _Target) -> None:
        self._target, self._module = target, module
        super().__init__(module, topology, options)
        planner = OfflinePlanner(self.placement, target.options, target.ranks, target.replicas, target.device, None)
        planner.machine = target.machine
        if target.search is None:
            planner.split()
        self._planner, self.tuning = planner, Tuning(planner, topology)

    @override
    def forget_model(self) -> None:
        super().forget_model()
        self.traces.opaque.clear()  # nothing is divided here
        self.traces.splits_means |= self._target.search is not None

    @property
    @override
    def _needs_plan(self) -> bool:
        return True

    @override
    def _survey_step(self, session: Session, job: Job, count: int) -> Survey:
        if self._target.search is not None:
            raise _Planned(self._target.search(self._captured_step(session, job)))
        return super()._survey_step(session, job, count)

    @override
    def _survey(self, job: Job, rows: int, count: int) -> Survey:
        survey, size, machine = super()._survey(job, rows, count), self.options.tensor.size, self._target.machine
        self._surveyed = job, rows, count
        if size > 1:
            shares = self._shares()(self.placement.roles())
            pieces = divided_pieces(survey.pieces, shares, size, machine.link_bytes, survey.microbatches)
            survey = survey._replace(pieces=with_transfers(pieces, machine))
        self._pieces = survey.pieces
        return survey

    def _shares(self) -> DividedCostsFinder:
        job, rows, count = self._surveyed
        nodes = self._lowering.lower(job, count, rows).nodes
        return DividedCostsFinder(nodes, self.placement.weights.tensors, self._target.machine)

    def _captured_step(self, session: Session, job: Job) -> CapturedStep:
        is_cut_by_script, rows = Parts(self._module, self).are_wanted("training_step"), guess_rows(self.batch)
        self._planner.slicing = self.tuning.slicing_within_limit
        survey = super()._survey_step(session, job, 1 if is_cut_by_script else rows)
        graph = self._lowering.lower(job, self._surveyed[2], session.rows)
        program = compile_graph(graph, self.placement.current_weights(), self._layout(), 1)
        order = program.barrier is not None and describe_order(program, session.rows, lambda _: "")
        return CapturedStep(
            self.placement, self.optimizers(), survey, self._shares(), rows, _tokens_in_a_row(self.batch, rows),
            session.constant_bytes(job), self._module.automatic_optimization, self._planner.window > 1,
            is_cut_by_script, [f"The step {order}.", *self.notices] if order else self.notices,
        )  # fmt: skip

    @override
    def _adopt(self, decision: Decision, optimizers: Sequence[Optimizer]) -> None:
        raise _Planned(self._summarize(decision))

    def _program(self, plan: Plan) -> Program:
        """Compile the captured step into stages under `plan`, as the real run's ranks would."""
        job, rows, count = self._surveyed
        everywhere = dict.fromkeys(self.placement.pinned, frozenset(range(self.ranks)))
        weights = Weights(0, self.placement.weights.tensors, plan.holders | everywhere)
        return compile_graph(self._lowering.lower(job, count, rows), weights, self._layout_of(plan), self.ranks)

    def _summarize(self, decision: Decision) -> PlanSummary:
        planner, options = self._planner, self._planner.options
        plan, count, fit, *_ = decision
        assert fit is not None
        program, joined = self._program(plan), scheduled(count, planner.window, self.ranks, options)
        if (main := program.main) and len(main.placement) > len(fit.layout.placement) and not planner.holds_all:
            costs = unplanned_costs(main)
            schedule = build_schedule(options.schedule, main.placement, joined, costs, options.activation_memory)
        else:
            costs = fit.costs if planner.fixed is None else planner.costs(fit, self._pieces)
            schedule = planner.schedule(fit, count if planner.holds_all else joined)
        hardware = "CPU" if planner.device.type == "cpu" else "GPU"
        basis = (
            f"{self.tuning.describe_memory()}\nSimulated from estimated {hardware} costs. A time of 1 is the mean "
            "rank's forward pass of one microbatch."
        )
        if options.tensor.size > 1:
            basis += "\nA tensor rank's share of the work and of the activations is inferred from the undivided graph."
        stages = describe_plan(plan, self.placement.weights.tensors, planner.replicas, options.tensor.size, count)
        order = describe_order(program, self._surveyed[1], lambda _: schedule.name)
        remarks = [f"The step {order}.", *self.notices] if order else self.notices
        return PlanSummary(stages, simulate_relative(schedule, costs), basis, fit.peaks, remarks)


def _tokens_in_a_row(batch: Any, rows: int) -> int | None:
    """The sequence length, if the batch's largest tensor is a matrix of token ids. Otherwise None."""
    tensors = [each for each in leaves(batch) if isinstance(each, torch.Tensor) and not each.is_nested]
    matrices = [each for each in tensors if each.ndim == 2 and len(each) == rows]
    counts = [each.shape[1] for each in matrices if each.dtype in (torch.int32, torch.int64)]
    return max(counts) if counts and max(counts) * rows == max(each.numel() for each in tensors) else None


class _UnbuiltPipeline(_PlanningPipeline):
    """The pipeline of `lightning-pipe plan` for a model too large to allocate, whose weights are left without data.

    A value that the step reads, as in `loss.item()`, is zero.
    """

    placement_class, trials_class, notices = unbuilt.UnbuiltPlacement, unbuilt.UnbuiltTrials, (unbuilt.NOTICE,)

    @contextmanager
    @override
    def stepping(self, *args: Any, **kwargs: Any) -> Iterator[Session]:
        with super().stepping(*args, **kwargs) as session, replaced(session, "fetch", unbuilt.read_zeros):
            yield session


class _PlanningStrategy(PipeStrategy):
    """The strategy of the dry run behind `lightning-pipe plan`. It sets up a pipeline that plans and never trains."""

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
        tensor = self._target.options.tensor
        options = replace(self._options, tensor=tensor if self._target.search is None else replace(tensor, size=1))
        kind = _PlanningPipeline
        if unbuilt.is_too_large(module):
            kind, options = _UnbuiltPipeline, replace(options, pretrained_weights=None, pretrained_prefix=None)
        self._planning = kind(module, self.topology, options, self._target)
        return self._planning

    @override
    def training_step(self, *args: Any) -> Any:
        self._planning.batch = args[0]
        return super().training_step(*args)


def plan_in_dry_run(config: Config, options: Options, ranks: int, replicas: int, device: torch.device) -> PlanSummary:
    """Find by a dry run the plan that training would choose for this config, with its timeline and memory."""
    return _fit(config, _Target(options, ranks, replicas, device, machine_of(device)))


def search_in_dry_run(config: Config, options: Options, cluster: Cluster, search: Callable[[CapturedStep], T]) -> T:
    """Capture the config's first training step in one process, call `search` on its costs, and return the result."""
    ranks = max(min(cluster.cards, _MOST_SEARCHED_RANKS), 2)
    return _fit(config, _Target(options, ranks, 1, cluster.device, cluster.machine, search))


def _fit(config: Config, target: _Target) -> Any:
    with _one_rank_group(), _quiet(), importing_from_here(), tempfile.TemporaryDirectory() as scratch:
        if config.seed is not None:
            with blamed_on("seed_everything"):
                seed_everything(config.seed, workers=True, verbose=False)
        model, data = config.model(), config.data()
        if config.parsed.get("optimizer") or not is_overridden("configure_optimizers", model):
            vars(model)["configure_optimizers"] = MethodType(config.optimizer, model)
        # A search lets two batches accumulate, to learn whether they could share a schedule.
        window = 1 + model.automatic_optimization if target.search else config.trainer["accumulate_grad_batches"]
        with blamed_on("trainer"):
            trainer = _trainer(config, target, scratch, window)
        try:
            with blamed_on(f"{type(model).__name__} failed before its plan was known"):
                trainer.fit(model, datamodule=data)
        except _Planned as planned:
            return planned.result
    raise PipeConfigError("The training loader gave no batch with a loss, and the plan depends on the first one.")


def _trainer(config: Config, target: _Target, folder: str, window: int) -> Trainer:
    strategy, environment = config.in_namespace(_PlanningStrategy)(target), config.in_namespace(LightningEnvironment)()
    return config.quiet_trainer(
        strategy=strategy, accelerator="cpu", devices=1, plugins=[environment], precision=config.trainer["precision"],
        default_root_dir=folder, accumulate_grad_batches=window, **config.lengths(),
    )  # fmt: skip


@contextmanager
def _one_rank_group() -> Iterator[None]:
    """A context with a one-rank gloo process group. Gloo opens a socket even then, so it is bound to loopback."""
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
