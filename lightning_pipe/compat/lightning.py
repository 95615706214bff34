"""Lightning is published twice, as `lightning.pytorch` and as `pytorch_lightning`, with classes that are unrelated.

The package imports Lightning's names from here, and gets those of the first of the two that is installed. They serve
both, except where the class itself matters: test with `isinstance(item, every(Class))`, and build `counterpart(Class)`.
"""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

if TYPE_CHECKING:
    import lightning.fabric as fabric
    import lightning.pytorch as pl
else:
    try:
        import lightning.fabric as fabric
        import lightning.pytorch as pl
    except ModuleNotFoundError as error:
        if error.name not in ("lightning", "lightning.fabric"):
            raise
        import lightning_fabric as fabric
        import pytorch_lightning as pl

T = TypeVar("T")

# Each namespace, and the packages that it consists of.
PACKAGES = {
    "lightning.pytorch": ("lightning.pytorch", "lightning.fabric"),
    "pytorch_lightning": ("pytorch_lightning", "lightning_fabric"),
}
DEFAULT_NAMESPACE = pl.__name__

Accelerator = pl.accelerators.Accelerator
BaseFinetuning = pl.callbacks.BaseFinetuning
CPUAccelerator = pl.accelerators.CPUAccelerator
CUDAAccelerator = pl.accelerators.CUDAAccelerator
Callback = pl.Callback
Checkpoint = pl.callbacks.Checkpoint
CheckpointIO = pl.plugins.CheckpointIO
ClusterEnvironment = fabric.plugins.environments.ClusterEnvironment
CombinedLoader = pl.utilities.CombinedLoader
DummyLogger = pl.loggers.logger.DummyLogger
EarlyStopping = pl.callbacks.EarlyStopping
LightningDataModule = pl.LightningDataModule
LightningEnvironment = fabric.plugins.environments.LightningEnvironment
LightningModule = pl.LightningModule
Logger = pl.loggers.Logger
MixedPrecision = pl.plugins.MixedPrecision
ModelCheckpoint = pl.callbacks.ModelCheckpoint
ModelSummary = pl.callbacks.ModelSummary
ParallelStrategy = pl.strategies.ParallelStrategy
Precision = pl.plugins.Precision
SIGTERMException = pl.utilities.exceptions.SIGTERMException
SLURMEnvironment = fabric.plugins.environments.SLURMEnvironment
SingleDeviceStrategy = pl.strategies.SingleDeviceStrategy
StrategyRegistry = pl.strategies.StrategyRegistry
TensorBoardLogger = pl.loggers.TensorBoardLogger
ThroughputMonitor = pl.callbacks.ThroughputMonitor
Timer = pl.callbacks.Timer
TorchCheckpointIO = pl.plugins.TorchCheckpointIO
TorchElasticEnvironment = fabric.plugins.environments.TorchElasticEnvironment
Trainer = pl.Trainer
TrainerFn = pl.trainer.states.TrainerFn
TrainerStatus = pl.trainer.states.TrainerStatus
is_param_in_hook_signature = pl.utilities.signature_utils.is_param_in_hook_signature
move_data_to_device = pl.utilities.move_data_to_device
pl_worker_init_function = fabric.utilities.seed.pl_worker_init_function
rank_zero_info = pl.utilities.rank_zero_info
rank_zero_only = pl.utilities.rank_zero_only
rank_zero_warn = pl.utilities.rank_zero_warn
seed_everything = pl.seed_everything
sized_len = fabric.utilities.data.sized_len


def is_overridden(method: str, owner: object) -> bool:
    """Whether a module, a data module or a callback overrides this hook."""
    parent = next(each for each in every(LightningModule, LightningDataModule, Callback) if isinstance(owner, each))
    return pl.utilities.model_helpers.is_overridden(method, owner, parent)


def namespace_of(item: object) -> str:
    """Which Lightning package an object or class derives from: "lightning.pytorch" or "pytorch_lightning"."""
    bases = (item if isinstance(item, type) else type(item)).__mro__
    return next(filter(None, map(_namespace, bases)), DEFAULT_NAMESPACE)


@overload
def every(*items: type[T]) -> tuple[type[T], ...]: ...
@overload
def every(*items: Callable[..., T]) -> tuple[Callable[..., T], ...]: ...
def every(*items: Any) -> tuple[Any, ...]:
    """These Lightning classes or functions from both `lightning.pytorch` and `pytorch_lightning`, if imported.

    `isinstance(item, every(Callback))` thus accepts a callback of either package.
    """
    return tuple(
        found
        for item in items
        for namespace in PACKAGES
        if (found := getattr(sys.modules.get(_module_in(namespace, item)), item.__name__, None)) is not None
    )


def counterpart(kind: type[T], namespace: str) -> type[T]:
    """The version of a Lightning class, or of our subclass of one, for `lightning.pytorch` or `pytorch_lightning`."""
    return kind if namespace_of(kind) == namespace else _rebased(cast(Any, kind), namespace)


@cache
def _rebased(kind: Any, namespace: str) -> Any:
    base = next(filter(_namespace, kind.__mro__))
    twin = getattr(importlib.import_module(_module_in(namespace, base)), base.__name__)
    if kind is base:
        return twin
    # This puts the twin between `kind` and its base, so `super()` leads there and the base is never reached.
    hidden = type(f"_{base.__name__}", (twin, base), {"__module__": __name__})
    return type(kind.__name__, (kind, hidden), {"__module__": f"lightning_pipe.{namespace}", "__doc__": kind.__doc__})


def _namespace(item: Any) -> str | None:
    starts = {name: tuple(f"{package}." for package in packages) for name, packages in PACKAGES.items()}
    return next((name for name in PACKAGES if item.__module__.startswith(starts[name])), None)


@cache
def _module_in(namespace: str, item: Any) -> str:
    module = item.__module__
    for old, new in zip(PACKAGES[_namespace(item) or namespace], PACKAGES[namespace]):
        module = module.replace(old, new, 1)
    return module
