"""The strategy and the callbacks for a Trainer from `pytorch_lightning`. Importing this registers "pipe" there."""

from typing import TYPE_CHECKING

import pytorch_lightning.strategies

import lightning_pipe
from lightning_pipe.compat import required
from lightning_pipe.compat.lightning import counterpart
from lightning_pipe.compat.lightning_internals import vet_strategies
from lightning_pipe_hook import read_folders

__all__ = ["PipeStrategy", "PipelineMonitor", "PipelineTrace"]

required.check_lightning("pytorch_lightning", "lightning_fabric")

if TYPE_CHECKING:
    from lightning_pipe import PipelineMonitor, PipelineTrace, PipeStrategy
else:
    PipeStrategy = counterpart(lightning_pipe.PipeStrategy, "pytorch_lightning")
    PipelineMonitor = counterpart(lightning_pipe.PipelineMonitor, "pytorch_lightning")
    PipelineTrace = counterpart(lightning_pipe.PipelineTrace, "pytorch_lightning")

pytorch_lightning.strategies.StrategyRegistry.register(
    "pipe", PipeStrategy, description="Pipeline parallelism", override=True
)
read_folders(pytorch_lightning.core.saving)
vet_strategies(pytorch_lightning.trainer.connectors.accelerator_connector)  # type: ignore[attr-defined]
