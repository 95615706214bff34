"""Wrappers for the private names of Lightning and torchmetrics that the package relies on.

tests/trainer/test_internals.py checks what they do.
"""

import copy
import math
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torchmetrics import Metric
from typing_extensions import override

from lightning_pipe.compat import required
from lightning_pipe.compat.lightning import (
    DEFAULT_NAMESPACE,
    PACKAGES,
    ClusterEnvironment,
    LightningModule,
    Logger,
    ModelCheckpoint,
    ParallelStrategy,
    TensorBoardLogger,
    Trainer,
    counterpart,
    every,
    fabric,
    namespace_of,
    pl,
)
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.patching import replaced

required.check_lightning(*PACKAGES[DEFAULT_NAMESPACE])

ScriptLauncher = pl.strategies.launchers._SubprocessScriptLauncher
join_process_group = fabric.utilities.distributed._init_dist_connection
reduce_in_group = fabric.utilities.distributed._sync_ddp

# Methods of the loop over an epoch's batches.
SHOULD_VALIDATE = "_should_check_val_fx"
BROADCAST_SIGTERM = "_broadcast_sigterm_tensor"
# The method of a `GradScaler` that unscales an optimizer's gradients, and returns a flag of overflow for each device.
UNSCALE_GRADIENTS = "_unscale_grads_"

# The method of a `ModelCheckpoint` that makes the link for `save_last="link"`.
LINK_CHECKPOINT = "_link_checkpoint"
_HOOK_CALLERS = {
    "_call_lightning_module_hook": (True, None),
    "_call_callback_hooks": (False, None),
    "_call_callbacks_state_dict": (False, "state_dict"),
    "_call_callbacks_load_state_dict": (False, "load_state_dict"),
    "_call_callbacks_on_save_checkpoint": (False, "on_save_checkpoint"),
    "_call_callbacks_on_load_checkpoint": (False, "on_load_checkpoint"),
}


class BaseStrategy(ParallelStrategy):
    """The base of `PipeStrategy`, which wraps the private members of Lightning's `ParallelStrategy` that it needs."""

    @abstractmethod
    def choose_launcher(self) -> ScriptLauncher | None:
        """The launcher of the other ranks' processes, if any. Called when the Trainer is built."""

    @override
    def _configure_launcher(self) -> None:
        self._launcher = self.choose_launcher()

    def script_launcher(self, environment: ClusterEnvironment, per_node: int, nodes: int) -> ScriptLauncher:
        """Build Lightning's launcher that starts the script again for each other rank.

        It must be that very class, or the Trainer would not end the ranks on Ctrl-C.
        """
        return counterpart(ScriptLauncher, namespace_of(self))(environment, per_node, nodes)

    @override
    def connect(self, model: Any) -> None:
        super().connect(model)
        _check_namespace(self, namespace_of(model.trainer))
        required.check_trainer(model.trainer, namespace_of(self))

    @property
    def syncs_batchnorm(self) -> bool:
        return self._layer_sync is not None


def _check_namespace(strategy: object, wanted: str) -> None:
    if (own := namespace_of(strategy)) != wanted:
        source = "lightning_pipe" if wanted == DEFAULT_NAMESPACE else f"lightning_pipe.{wanted}"
        raise PipeConfigError(
            f"This {type(strategy).__name__} is for `{own}`, but the Trainer is from `{wanted}`. "
            f"Use {source}.PipeStrategy."
        )


def vet_strategies(connectors: ModuleType) -> None:
    """Patch the Trainer's check of `strategy=`, so that it copies a `PipeStrategy` that another Trainer has used.

    It also gives a clear error for one from `lightning.pytorch` in a Trainer from `pytorch_lightning`, or the reverse.
    """
    connector = connectors._AcceleratorConnector
    check = connector._check_config_and_set_final_flags

    @wraps(check)
    def checked(self: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(strategy, BaseStrategy):
            _check_namespace(strategy, namespace_of(self))
            strategy = strategy if strategy.accelerator is None else copy.copy(strategy)
        _admit_compiled_modules(sys.modules[f"{namespace_of(self)}.trainer.trainer"])
        return check(self, strategy, *args, **kwargs)

    connector._check_config_and_set_final_flags = checked


def _admit_compiled_modules(trainers: Any) -> None:
    """Patch Lightning to accept a compiled LightningModule with this strategy. It allows only three of its own."""
    verify: Any = getattr(trainers, "_verify_strategy_supports_compile", None)

    def verified(module: LightningModule, strategy: Any) -> None:
        if not any(kind.__module__ == "lightning_pipe.strategy" for kind in type(strategy).__mro__):
            verify(module, strategy)

    if verify is not None and verify.__module__ != __name__:
        trainers._verify_strategy_supports_compile = verified


def adds_samplers(trainer: Trainer) -> bool:
    """Whether the Trainer adds a `DistributedSampler` to loaders: its `use_distributed_sampler` argument."""
    return trainer._accelerator_connector.use_distributed_sampler


def stop_adding_samplers(trainer: Trainer) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def wrap_loader_requests(trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Patch each of the Trainer's loops to get its data loaders from `wrapper(original)`, replacing any earlier patch.

    `original()` is Lightning's own way to get them, such as by calling `train_dataloader`.
    """
    fit = trainer.fit_loop
    for loop in (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        source = loop._data_source
        vars(source)["dataloader"] = partial(wrapper, partial(type(source).dataloader, source))


def set_device_mesh(module: LightningModule, mesh: DeviceMesh) -> None:
    module._device_mesh = mesh


@contextmanager
def hooks_wrapped(trainer: Trainer, wrapper: Callable[[bool, str, Callable[[], Any]], Any]) -> Iterator[None]:
    """A context in which Lightning runs the module's and callbacks' hooks through `wrapper(is_modules, name, call)`.

    `is_modules` is true for a hook of the LightningModule, `name` is the hook's, and `call()` runs it.
    """
    calls = sys.modules[f"{namespace_of(trainer)}.trainer.call"]

    def wrapped(original: Callable[..., Any], is_modules: bool, name: str | None) -> Callable[..., Any]:
        def call(caller: Trainer, *args: Any, **kwargs: Any) -> Any:
            make = partial(original, caller, *args, **kwargs)
            return wrapper(is_modules, name or args[0], make) if caller is trainer else make()

        return call

    with ExitStack() as stack:
        for function, hook in _HOOK_CALLERS.items():
            stack.enter_context(replaced(calls, function, wrapped(getattr(calls, function), *hook)))
        yield


@contextmanager
def setup_hooks_wrapped(trainer: Trainer, wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """A context in which Lightning runs each `setup` hook as `wrapper(call)`."""
    calls = sys.modules[f"{namespace_of(trainer)}.trainer.call"]

    def call(original: Callable[..., Any], caller: Trainer, name: str, *args: Any, **kwargs: Any) -> Any:
        make = partial(original, caller, name, *args, **kwargs)
        return wrapper(make) if caller is trainer and name == "setup" else make()

    with ExitStack() as stack:
        for function in ("_call_lightning_datamodule_hook", "_call_callback_hooks", "_call_lightning_module_hook"):
            stack.enter_context(replaced(calls, function, partial(call, getattr(calls, function))))
        yield


def does_nothing(closure: Callable[[], Any]) -> bool:
    """Whether this is the empty closure that Lightning passes to `optimizer.step` if the script gives none."""
    return getattr(closure, "__qualname__", "") == "do_nothing_closure" and "lightning" in closure.__module__


def meters_of(monitor: Any) -> list[Any]:
    """The `Throughput` objects of a `ThroughputMonitor`, one for each kind of loop."""
    return list(monitor._throughputs.values())


def restart_path(trainer: Trainer) -> str:
    """The path for the next `hpc_ckpt` checkpoint, from which a requeued SLURM job resumes by itself."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def newest_restart_path(trainer: Trainer) -> str | None:
    """The path of the `hpc_ckpt` checkpoint with the highest number, from which a requeued SLURM job resumes, or None.

    Only names are compared, so it may be incomplete.
    """
    return trainer._checkpoint_connector._hpc_resume_path


def resume_path_mapped(trainer: Trainer, change: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """A context in which Lightning resumes from `change(path)` instead of the checkpoint `path` that it chose.

    On both sides, None means starting without a checkpoint.
    """
    connector = trainer._checkpoint_connector
    start = connector.resume_start
    return replaced(connector, "resume_start", lambda path=None, *args, **kwargs: start(change(path), *args, **kwargs))


def links_as_lightning_does(callback: ModelCheckpoint) -> bool:
    return callback._link_checkpoint is counterpart(ModelCheckpoint, namespace_of(callback))._link_checkpoint


def handles_files_itself(callback: ModelCheckpoint) -> bool:
    names, plain = ("_save_checkpoint", "_remove_checkpoint"), counterpart(ModelCheckpoint, namespace_of(callback))
    return any(getattr(type(callback), name) is not getattr(plain, name) for name in names)


def reads_checkpoints(logger: Logger) -> bool:
    """Whether the logger may read a checkpoint as soon as it is saved, as W&B does to upload it with `log_model`."""
    hook = type(logger).after_save_checkpoint
    idle: tuple[Any, ...] = every(Logger, TensorBoardLogger)
    is_idle = any(hook is kind.after_save_checkpoint for kind in idle)
    return not is_idle and bool(getattr(logger, "_log_model", True))


def set_received_sigterm(trainer: Trainer, received: bool) -> None:
    trainer._signal_connector.received_sigterm = received


def without_advice_to_sync(trainer: Trainer) -> AbstractContextManager[None]:
    """A context in which Lightning does not recommend `sync_dist`, as it would wherever there is a process group."""
    results = sys.modules[type(trainer.fit_loop.epoch_loop._results).__module__]
    return replaced(results, "_distributed_is_initialized", lambda: False)


def signal_setup_replaced(trainer: Trainer, setup: Callable[[], None]) -> AbstractContextManager[None]:
    """A context in which the Trainer calls `setup` instead of installing its own signal handlers."""
    return replaced(trainer._signal_connector, "register_signal_handlers", setup)


def skips_backward(trainer: Trainer) -> bool:
    """Whether this epoch has no backward passes, as when weight averaging gathers batch norm's statistics."""
    return trainer.fit_loop._skip_backward


def validation_seconds(trainer: Trainer) -> float | None:
    """The seconds between validations if the Trainer's `val_check_interval` is a duration, and otherwise None."""
    return trainer._val_check_time_interval  # type: ignore[attr-defined]


def is_time_to_validate(trainer: Trainer) -> bool:
    """Whether a timed validation is due by this process's clock."""
    interval = validation_seconds(trainer)
    return interval is not None and time.monotonic() - _last_validation(trainer) >= interval


def _last_validation(trainer: Any) -> float:
    """The time of the last validation. Infinity until the training loader is set up and has a batch."""
    has_batches = trainer.train_dataloader is not None and trainer.num_training_batches
    return trainer._last_val_time if has_batches else math.inf


def validation_clock_overruled(trainer: Trainer, is_time: bool) -> AbstractContextManager[None]:
    return replaced(trainer, "_val_check_time_interval", -math.inf if is_time else math.inf)


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current batch only accumulates gradients, with no optimizer step after it."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def logger_connector(trainer: Trainer) -> Any:
    """The Trainer's private logger connector, whose `on_batch_end` updates the tables of logged metrics."""
    return trainer._logger_connector


def forget_logged_values(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop._results.clear()
    trainer._logger_connector.reset_metrics()


def has_trained_last_batch(trainer: Trainer) -> bool:
    """Whether the batch was the last of the epoch, or of `max_steps`."""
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
    """Clear Lightning's restart flags, so that a resumed fit begins a new epoch and does not reenter the saved one."""
    loop = trainer.fit_loop
    loop._restarting = loop.epoch_loop.restarting = False


def hook_tables(module: nn.Module) -> list[dict]:
    return [value for name, value in vars(module).items() if "_hooks" in name and isinstance(value, dict)]


def kept_values(metric: Metric) -> tuple[Any, ...]:
    """The values that a torchmetrics metric keeps besides its states: their defaults, and its cached results."""
    return metric._defaults, metric._forward_cache, metric._computed


def set_syncs_on_compute(metric: Metric, syncs: bool) -> None:
    metric._to_sync = syncs


def running_hook(module: LightningModule) -> str | None:
    """The name of the module's running hook, such as "training_step", under which `self.log` records values."""
    return module._current_fx_name


@contextmanager
def logging_for(module: LightningModule, hook: str) -> Iterator[None]:
    """A context in which `self.log` acts as if called in `hook`, to log the values of a step that has returned."""
    with replaced(module, "_current_fx_name", hook), replaced(logger_connector(module.trainer), "_current_fx", hook):
        yield


def set_step_value(metric: Metric, value: Any) -> None:
    """Set what Lightning logs for the metric with `on_step=True`."""
    metric._forward_cache = value
