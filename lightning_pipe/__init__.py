"""Pipeline parallelism for PyTorch Lightning. Importing the package registers the strategy "pipe"."""

from lightning_pipe.checkpoint.export import export_checkpoint
from lightning_pipe.compat.lightning import StrategyRegistry
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.strategy import PipeStrategy
from lightning_pipe.trainer.steps.trace import PipelineTrace

__all__ = ["PipeConfigError", "PipeError", "PipeStrategy", "PipelineTrace", "export_checkpoint"]

StrategyRegistry.register("pipe", PipeStrategy, description="Pipeline parallelism", override=True)
