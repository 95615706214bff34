"""`PipelineMonitor`, a callback that logs training speed, and a correction for Lightning's `ThroughputMonitor`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from typing_extensions import override

from lightning_pipe import limits
from lightning_pipe.batch.splitting import guess_rows
from lightning_pipe.comm import Topology
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import (
    Callback,
    LightningModule,
    ThroughputMonitor,
    Trainer,
    counterpart,
    every,
    namespace_of,
)
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import count, positive
from lightning_pipe.trainer.steps.trace import (
    BUBBLE_METRIC,
    ActionTimer,
    bubble_share,
    gather_timelines,
    pipe_strategy,
    start_timer,
    stop_timer,
)


def adapt_throughput_monitors(trainer: Trainer, topology: Topology) -> None:
    """Correct Lightning's `ThroughputMonitor`s, which count each rank as a replica with a batch of its own."""
    share = topology.replicas.size / topology.world.size

    def corrected(compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return {key: each * share if key.endswith(("per_sec", "mfu")) else each for key, each in compute().items()}

    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for meter in internals.meters_of(callback) if isinstance(callback, every(ThroughputMonitor)) else ():
            meter.world_size = topology.world.size
            meter.compute = partial(corrected, partial(type(meter).compute, meter))


class PipelineMonitor(Callback):
    """Logs the job's samples per second, its bubble and each rank's peak memory, as `pipeline_*`.

    If the module has `flops_per_batch`, as for Lightning's `ThroughputMonitor`, it logs their share of the peak too.

    Args:
        tokens_fn: Counts the tokens of a batch, for tokens per second. It may return a tensor.
        every_n_steps: Optimizer steps between two reports. By default the Trainer's `log_every_n_steps`.
        peak_flops: Operations per second of one device. By default, what Lightning knows of the card.
    """

    def __init__(
        self,
        tokens_fn: Callable[[Any], Any] | None = None,
        every_n_steps: int | None = None,
        peak_flops: float | None = None,
    ) -> None:
        if tokens_fn is not None and not callable(tokens_fn):
            raise PipeConfigError(f"Got tokens_fn={tokens_fn!r}. Give a function that counts the tokens of a batch.")
        self.tokens_fn = tokens_fn
        self.every_n_steps = every_n_steps
        if every_n_steps is not None:
            self.every_n_steps = count("every_n_steps", every_n_steps, limits.STEP_INTERVAL)
        self.peak_flops = None if peak_flops is None else positive("peak_flops", peak_flops, limits.PEAK_FLOPS)
        self._work: dict[str, Any] = {}
        self._since: float | None = None  # None until the first step has ended, which probes and plans
        self._paused, self._peak = 0.0, self.peak_flops
        self._timer: ActionTimer | None = None
        self._due = 0  # the step that ends with the next report

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pipe_strategy(trainer, self)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since, self._due = None, trainer.global_step + 1
        self._peak = self.peak_flops or _known_peak(trainer)
        self._timer = None

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._timer is None and self._since is not None and trainer.global_step + 1 >= self._due:
            self._timer = start_timer(pipe_strategy(trainer, self).steps)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        work = {"samples": guess_rows(batch), "tokens": self.tokens_fn and self.tokens_fn(batch)}
        for name, amount in (work | {"flops": getattr(pl_module, "flops_per_batch", None)}).items():
            if amount is not None:
                if not isinstance(amount, (Real, torch.Tensor)):
                    raise PipeConfigError(f"PipelineMonitor got {amount!r} for a batch's {name}. Give one number.")
                self._work[name] = self._work.get(name, 0) + amount
        if trainer.global_step < self._due:
            return
        topology = pipe_strategy(trainer, self).topology
        every_n = self.every_n_steps or trainer.log_every_n_steps or 50  # type: ignore[attr-defined]
        if self._since is not None and self._timer is not None:
            metrics = self._report(topology, _now(topology.device) - self._since, self._timer)
            pl_module.log_dict(metrics, logger=False, on_step=True, on_epoch=False, batch_size=1)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step - 1)
        self._stop(trainer)
        self._work, self._since = {}, _now(topology.device)
        self._due = (trainer.global_step // every_n + 1) * every_n

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop(trainer)
        self._paused = _now(trainer.strategy.root_device)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._since is not None:
            self._since += _now(trainer.strategy.root_device) - self._paused

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop(trainer)

    def _stop(self, trainer: Trainer) -> None:
        if self._timer is not None:
            stop_timer(pipe_strategy(trainer, self).steps, self._timer)
            self._timer = None

    def _report(self, topology: Topology, seconds: float, timer: ActionTimer) -> dict[str, float]:
        timelines = gather_timelines(timer, topology)
        is_counted = topology.pipeline.rank == topology.tensor.rank == 0
        work = {name: float(amount) for name, amount in self._work.items() if is_counted}

        def metrics_of(ranks: list[tuple[dict[str, float], float, int]]) -> dict[str, float]:
            longest = max(seconds for _, seconds, _ in ranks)
            rates = {name: sum(work.get(name, 0) for work, *_ in ranks) / longest for name in ranks[0][0]}
            metrics = {f"pipeline_{name}_per_sec": rate for name, rate in rates.items()}
            metrics[BUBBLE_METRIC] = bubble_share(timelines)
            if "flops" in rates and self._peak:
                metrics["pipeline_mfu"] = rates["flops"] / (self._peak * len(ranks))
            return metrics | {f"pipeline_peak_gib/rank_{rank}": each[2] / 2**30 for rank, each in enumerate(ranks)}

        own = work, seconds, _peak_memory(topology.device)
        return topology.world.together(lambda: own, metrics_of, what="the throughput")


def _known_peak(trainer: Trainer) -> float | None:
    monitor = counterpart(ThroughputMonitor, namespace_of(trainer))(len)
    monitor.setup(trainer, trainer.lightning_module, "")
    return monitor.available_flops


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _peak_memory(device: torch.device) -> int:
    """The peak memory in bytes: of torch's tensors on a GPU, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
