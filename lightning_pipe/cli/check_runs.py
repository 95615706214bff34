"""The runs of `lightning-pipe check`: one through the pipeline, which is recorded, and its repeat on one device."""

import gc
import io
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_pipe.batch.outputs import loss_of
from lightning_pipe.batch.splitting import BatchPart, Uncuttable, split_batch, weighed
from lightning_pipe.checkpoint import names
from lightning_pipe.cli.comparison import Trained
from lightning_pipe.cli.config import Config, blamed_on
from lightning_pipe.cli.dropout import zero_dropout_rates
from lightning_pipe.compat.lightning import (
    Callback,
    LightningEnvironment,
    LightningModule,
    SingleDeviceStrategy,
    Trainer,
    seed_everything,
)
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.patching import replaced
from lightning_pipe.strategy import PipeStrategy
from lightning_pipe.trainer.steps.parts import Parts
from lightning_pipe.tree import Arguments, replace_tensors

# These round on purpose, or belong to a precision or a kind of checkpoint that the check does not use.
_LEFT_OUT = (
    "comm_hook", "comm_state", "gradient_dtype", "master_weights", "loss_scale_window", "loss_scale_hysteresis",
    "min_loss_scale", "async_checkpoint", "verify_checkpoint_forward",
)  # fmt: skip


@dataclass(frozen=True)
class CheckSettings:
    """The arguments of `lightning-pipe check` that both runs share."""

    config: Config
    steps: int
    learning_rate: float
    precision: Any


@dataclass(frozen=True)
class Recording:
    """A short pipelined run, recorded to be repeated on one device: its initial weights, batches and results."""

    start: Mapping[str, Any]
    batches: list[list[bytes]]  # for each step, each replica's batch and its index
    result: Trained
    device: torch.device
    parts: int  # of a batch, over which the settings ask to accumulate
    is_summed: bool


def train_pipelined(settings: CheckSettings) -> Recording | None:
    """Run the pipelined half of `lightning-pipe check`, and return its recording on rank 0 and None elsewhere.

    Collective. It launches the other processes, unless a launcher already has.
    """
    config = settings.config
    strategy = config.strategy(without=_LEFT_OUT, save_distributed_checkpoint=False)
    config.devices()  # refuses a number past the limit, before Lightning starts that many processes
    hardware = {"devices": config.trainer["devices"], "num_nodes": config.nodes()}
    recorder = config.in_namespace(_Recorder)(strategy)
    trainer = _trainer(settings, recorder, strategy=strategy, accelerator=config.device(None).type, **hardware)
    if trainer.num_devices * trainer.num_nodes == 1:
        raise PipeConfigError("The job has one device, so there is no pipeline to check. Give --devices 2 or more.")
    _fit(settings, trainer)
    result = Trained(recorder.losses, recorder.whole_weights(trainer))
    topology, options = strategy.topology, strategy._options
    has_parts = Parts(strategy.steps.module, strategy.steps.pipeline).are_wanted("training_step")
    parts = options.microbatch_count(topology.pipeline.size) if has_parts else 1
    is_first, device = trainer.is_global_zero, strategy.root_device
    recording = Recording(recorder.start, recorder.batches, result, device, parts, options.loss_reduction == "sum")
    # With a process group, metrics on the one device would wait for the ranks that have left.
    topology.world.barrier()
    topology.close()
    dist.destroy_process_group()
    return recording if is_first else None


def train_alone(settings: CheckSettings, recording: Recording, joins: bool = False) -> Trained:
    """Repeat the recorded pipelined run on one device, as the reference for `lightning-pipe check`.

    The replicas' batches are accumulated, or with `joins` concatenated into one batch where their shapes allow.
    """
    gc.collect()  # a Trainer and its module form a cycle, and the device needs the room
    in_namespace = settings.config.in_namespace
    repeater, strategy = in_namespace(_Repeater)(recording), in_namespace(_OneDevice)(recording, joins)
    device = recording.device
    devices = 1 if device.type == "cpu" else [device.index]
    trainer = _trainer(
        settings,
        repeater,
        strategy=strategy,
        accelerator=device.type,
        devices=devices,
        plugins=[in_namespace(LightningEnvironment)()],
    )
    _fit(settings, trainer)
    weights = names.renamed(trainer.lightning_module.state_dict(), names.plain_name)
    return Trained(strategy.losses, weights, strategy.drew_random_numbers)


def _trainer(settings: CheckSettings, callback: Callback, **hardware: Any) -> Trainer:
    return settings.config.quiet_trainer(
        callback, max_steps=settings.steps, precision=settings.precision, log_every_n_steps=1, **hardware
    )


def _fit(settings: CheckSettings, trainer: Trainer) -> None:
    def plain_sgd(module: LightningModule) -> torch.optim.Optimizer:
        return torch.optim.SGD([each for each in module.parameters() if each.requires_grad], settings.learning_rate)

    with blamed_on("seed_everything"):
        seed_everything(settings.config.seed or 0, workers=True, verbose=False)
    module, data = settings.config.model(), settings.config.data()
    if not module.automatic_optimization:
        raise PipeConfigError(
            f"{type(module).__name__} sets automatic_optimization=False, but the check steps a plain SGD of its own. "
            "Compare a short run with one that has devices=1."
        )
    vars(module)["configure_optimizers"] = MethodType(plain_sgd, module)
    # TF32 rounds a microbatch and a whole batch differently, by more than the tolerance.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    trainer.fit(module, datamodule=data)
    if trainer.global_step < settings.steps:
        raise PipeConfigError(f"Training stopped after {trainer.global_step} of {settings.steps} steps.")


class _Recorder(Callback):
    """A callback that records a pipelined run's initial weights, batches and losses, for a replay on one device."""

    def __init__(self, strategy: PipeStrategy) -> None:
        self._strategy = strategy
        self.start: Mapping[str, Any] = {}
        self.batches: list[list[bytes]] = []
        self.losses: list[float] = []

    def whole_weights(self, trainer: Trainer) -> Mapping[str, Any]:
        """The whole model's state dict on rank 0, gathered by saving a temporary checkpoint and loading it."""
        # Beside the user's files, which all nodes of a job share.
        with tempfile.TemporaryDirectory(prefix=".lightning-pipe-check-", dir=Path.cwd()) as folder:
            path = Path(folder, "weights.ckpt")
            trainer.save_checkpoint(path, weights_only=True)
            return torch.load(path, "cpu", weights_only=False)["state_dict"] if trainer.is_global_zero else {}

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        zero_dropout_rates(pl_module)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start = self.whole_weights(trainer)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        saved = io.BytesIO()
        torch.save((batch, batch_idx), saved)
        self.batches.append(self._strategy.topology.replicas.all_gather_object(saved.getvalue()))

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = loss_of(outputs)
        losses = self._strategy.topology.replicas.all_gather_object(0.0 if loss is None else float(loss))
        self.losses.append(sum(losses) / len(losses))


class _Repeater(Callback):
    """A callback that gives the one-device run the recorded initial weights."""

    def __init__(self, recording: Recording) -> None:
        self._start = recording.start

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        zero_dropout_rates(pl_module)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own_names = {names.plain_name(name): name for name in pl_module.state_dict()}
        pl_module.load_state_dict({own_names.get(name, name): value for name, value in self._start.items()})


class _OneDevice(SingleDeviceStrategy):
    """The strategy of `lightning-pipe check`'s one-device reference run, which replays the pipelined run's batches.

    It ignores the loader's batches, and in each step accumulates gradients over those that the replicas had.
    """

    def __init__(self, recording: Recording, joins: bool) -> None:
        super().__init__(recording.device)
        self._recording, self._joins = recording, joins
        self.losses: list[float] = []
        self.drew_random_numbers = False

    @override
    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        # Lightning would zero the gradients after the step, which has computed them here.
        optimizer.zero_grad()
        with replaced(self.lightning_module, "optimizer_zero_grad", lambda *args: None):
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    def training_step(self, *args: Any) -> Tensor:
        module, saved = self.lightning_module, self._recording.batches[len(self.losses)]
        batches = [torch.load(io.BytesIO(each), self.root_device, weights_only=False) for each in saved]
        replicas = [weighed(module, self._cut(batch)) for batch, _ in batches]
        joined = _concatenated([batch for batch, _ in batches]) if self._joins else None
        total = sum(part.weight for parts in replicas for part in parts)
        mean = 0.0
        for parts, (_, index) in zip(replicas, batches):
            for part in (part for part in parts if part.weight):
                if (loss := self._loss(part.data, index)) is None:
                    continue
                own_share = part.weight / sum(each.weight for each in parts)
                if joined is None:
                    (loss if self._recording.is_summed else loss * (part.weight / total)).backward()
                mean += loss.item() * (1 if self._recording.is_summed else own_share) / len(replicas)
        if joined is not None and (loss := self._loss(joined, batches[0][1])) is not None:
            loss.backward()
        self.losses.append(mean)
        return torch.tensor(mean, device=self.root_device, requires_grad=True)

    def _cut(self, batch: Any) -> list[BatchPart]:
        try:
            return split_batch(self.lightning_module, batch, self._recording.parts)
        except Uncuttable:
            return split_batch(self.lightning_module, batch, 1)

    def _loss(self, batch: Any, index: int) -> Tensor | None:
        before = self._random_state()
        loss = loss_of(super().training_step(batch, index))
        self.drew_random_numbers |= not torch.equal(before, self._random_state())
        return loss

    def _random_state(self) -> Tensor:
        on_device = [torch.cuda.get_rng_state(self.root_device)] if self.root_device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_device])


def _concatenated(batches: list[Any]) -> Any:
    """Concatenate the replicas' batches into one batch. None if their tensors differ in number or shape."""
    try:
        columns = list(zip(*(Arguments((each,), {}).tensors for each in batches), strict=True))
        whole = {id(column[0]): torch.cat(column) for column in columns}
    except (RuntimeError, ValueError):
        return None
    return replace_tensors(batches[0], lambda each: whole[id(each)])
