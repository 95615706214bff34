"""The private names of Lightning and torchmetrics that the package relies on, and those of torch beneath them.

tests/adapters/test_internals.py pins them.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.fabric.utilities.distributed import _init_dist_connection, _sync_ddp
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torchmetrics import Metric
from typing_extensions import override

from lightning_pipe.patching import replaced

ScriptLauncher = _SubprocessScriptLauncher
join_process_group = _init_dist_connection
reduce_in_group = _sync_ddp

# Methods of the loop over an epoch's batches.
SHOULD_VALIDATE = "_should_check_val_fx"
BROADCAST_SIGTERM = "_broadcast_sigterm_tensor"
# The method of a `GradScaler` that unscales an optimizer's gradients, and returns a flag of overflow for each device.
UNSCALE_GRADIENTS = "_unscale_grads_"

# The method of a `ModelCheckpoint` that makes the link for `save_last="link"`.
LINK_CHECKPOINT = "_link_checkpoint"


class BaseStrategy(ParallelStrategy):
    """Gives public names to the private parts of a strategy."""

    @abstractmethod
    def choose_launcher(self) -> ScriptLauncher | None:
        """Called when the Trainer is built."""

    @override
    def _configure_launcher(self) -> None:
        self._launcher = self.choose_launcher()

    @property
    def syncs_batchnorm(self) -> bool:
        return self._layer_sync is not None


def adds_samplers(trainer: Trainer) -> bool:
    """The Trainer's `use_distributed_sampler`."""
    return trainer._accelerator_connector.use_distributed_sampler


def stop_adding_samplers(trainer: Trainer) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def wrap_loader_requests(trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Each loop gets its loaders from `wrapper(original)`, in place of any earlier wrapper."""
    fit = trainer.fit_loop
    for loop in (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        source = loop._data_source
        vars(source)["dataloader"] = partial(wrapper, partial(type(source).dataloader, source))


def set_device_mesh(module: LightningModule, mesh: DeviceMesh) -> None:
    module._device_mesh = mesh


def wrap_summary(callback: ModelSummary, wrapper: Callable[..., Any]) -> None:
    """The summary is made by `wrapper(original, trainer, module)`, in place of any earlier wrapper."""
    vars(callback)["_summary"] = partial(wrapper, partial(type(callback)._summary, callback))


def restart_path(trainer: Trainer) -> str:
    """The next of the checkpoints that a SLURM job resumes from by itself."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def newest_restart_path(trainer: Trainer) -> str | None:
    """By its name alone."""
    return trainer._checkpoint_connector._hpc_resume_path


def resume_path_mapped(trainer: Trainer, change: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """The run resumes from what `change` makes of the path that Lightning has chosen. Either may be None."""
    connector = trainer._checkpoint_connector
    start = connector.resume_start
    return replaced(connector, "resume_start", lambda path=None, *args, **kwargs: start(change(path), *args, **kwargs))


def links_as_lightning_does(callback: ModelCheckpoint) -> bool:
    return callback._link_checkpoint is ModelCheckpoint._link_checkpoint


def handles_files_itself(callback: ModelCheckpoint) -> bool:
    names = ("_save_checkpoint", "_remove_checkpoint")
    return any(getattr(type(callback), name) is not getattr(ModelCheckpoint, name) for name in names)


def reads_checkpoints(logger: Logger) -> bool:
    """As soon as one is saved. Those of Lightning that can upload them have a `log_model` argument."""
    hook = type(logger).after_save_checkpoint
    is_idle = hook in (Logger.after_save_checkpoint, TensorBoardLogger.after_save_checkpoint)
    return not is_idle and bool(getattr(logger, "_log_model", True))


def set_received_sigterm(trainer: Trainer, received: bool) -> None:
    trainer._signal_connector.received_sigterm = received


def signal_setup_replaced(trainer: Trainer, setup: Callable[[], None]) -> AbstractContextManager[None]:
    """The Trainer calls `setup` where it would install its signal handlers."""
    return replaced(trainer._signal_connector, "register_signal_handlers", setup)


def validation_seconds(trainer: Trainer) -> float | None:
    """`val_check_interval`, if that is a duration."""
    return trainer._val_check_time_interval  # type: ignore[attr-defined]


def is_time_to_validate(trainer: Trainer) -> bool:
    """By this process's clock."""
    interval = validation_seconds(trainer)
    return interval is not None and time.monotonic() - getattr(trainer, "_last_val_time", math.inf) >= interval


def validation_clock_overruled(trainer: Trainer, is_time: bool) -> AbstractContextManager[None]:
    return replaced(trainer, "_val_check_time_interval", -math.inf if is_time else math.inf)


def is_accumulating(trainer: Trainer) -> bool:
    """Whether no optimizer step belongs to the current batch."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def has_trained_last_batch(trainer: Trainer) -> bool:
    """Of the epoch, or of `max_steps`."""
    return trainer.fit_loop.epoch_loop._is_training_done


def running_loaders(module: Any) -> Any:
    """The `CombinedLoader` of the loop that is running, or None outside a Trainer's loop."""
    try:
        return module.trainer._active_loop._combined_loader
    except (AttributeError, RuntimeError):
        return None


def takes_loaders_in_turn(combined: Any) -> bool:
    return combined._mode == "sequential"


def forget_training_loaders(trainer: Trainer) -> None:
    trainer.fit_loop._combined_loader = None


def load_loader_states(trainer: Trainer) -> None:
    """Give the training loaders the states of the restored checkpoint, and have the next epoch open them anew."""
    loop = trainer.fit_loop
    loop._restarting = True
    loop.setup_data()  # loads the states, and opens what is left of the old epoch
    loop._resuming_from_checkpoint = False


def end_restart(trainer: Trainer) -> None:
    """The fit loop begins a new epoch, and does not go back into the saved one."""
    loop = trainer.fit_loop
    loop._restarting = loop.epoch_loop.restarting = False


def hook_tables(module: nn.Module) -> list[dict]:
    return [value for name, value in vars(module).items() if "_hooks" in name and isinstance(value, dict)]


def kept_values(metric: Metric) -> tuple[Any, ...]:
    """What a metric keeps besides its states: their defaults, and its last results."""
    return metric._defaults, metric._forward_cache, metric._computed


def set_syncs_on_compute(metric: Metric, syncs: bool) -> None:
    metric._to_sync = syncs


def set_step_value(metric: Metric, value: Any) -> None:
    """Set what Lightning logs for the metric with `on_step=True`."""
    metric._forward_cache = value
