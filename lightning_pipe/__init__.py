"""Pipeline parallelism for PyTorch Lightning. Importing the package registers the strategy "pipe"."""

from lightning_pipe.checkpoint.export import export_checkpoint
from lightning_pipe.compat.lightning import StrategyRegistry, pl
from lightning_pipe.compat.lightning_internals import vet_strategies
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.optim.one_bit import OneBitAdam
from lightning_pipe.strategy import PipeStrategy
from lightning_pipe.trainer.steps.throughput import PipelineMonitor
from lightning_pipe.trainer.steps.trace import PipelineTrace
from lightning_pipe_hook import read_folders

__all__ = [
    "OneBitAdam", "PipeConfigError", "PipeError", "PipeStrategy", "PipelineMonitor", "PipelineTrace",
    "export_checkpoint",
]  # fmt: skip

StrategyRegistry.register("pipe", PipeStrategy, description="Pipeline parallelism", override=True)
read_folders(pl.core.saving)
vet_strategies(pl.trainer.connectors.accelerator_connector)  # type: ignore[attr-defined]
