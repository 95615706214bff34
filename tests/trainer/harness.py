"""A strategy with the pipeline's data, logging and outputs, in which every stage simply runs the whole step."""

import logging
import warnings
from datetime import timedelta

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning_pipe.trainer.steps.logging import ALREADY_REDUCED, StepLog

from lightning_pipe.batch.microbatch import split_batch, weighed
from lightning_pipe.batch.outputs import merge_outputs
from lightning_pipe.comm import Topology
from lightning_pipe.trainer.data.feeding import share_loader
from lightning_pipe.trainer.steps.metrics import sync_metrics_over_replicas


class WholeStages(DDPStrategy):
    def __init__(self, replicas=1, microbatches=3, loss_reduction="mean"):
        super().__init__(process_group_backend="gloo")
        self.layout = replicas, microbatches, loss_reduction

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": self.topology.replicas.size, "rank": self.topology.replicas.rank}

    def setup_environment(self):
        super().setup_environment()
        stages = dist.get_world_size() // self.layout[0]
        self.topology = Topology(stages, self.layout[0], 1, torch.device("cpu"), "gloo", timedelta(seconds=30))

    def setup(self, trainer):
        SingleDeviceStrategy.setup(self, trainer)
        self.step_log = StepLog(self.lightning_module, self.topology.replicas)
        sync_metrics_over_replicas([self.lightning_module], self.topology.replicas)

    def process_dataloader(self, loader):
        trainer = self.lightning_module.trainer
        return share_loader(loader, self.topology, shard_iterables=False, predicting=trainer.predicting)

    def reduce(self, tensor, group=None, reduce_op="mean"):
        return tensor if group is ALREADY_REDUCED else super().reduce(tensor, group, reduce_op)

    def run(self, step, batch, batch_idx):
        _, count, loss_reduction = self.layout
        microbatches = weighed(self.lightning_module, split_batch(self.lightning_module, batch, count))
        outputs, running = [None] * len(microbatches), [0]
        with self.step_log.capture(lambda: running[0]) as captured:
            # Stages finish their microbatches in different orders.
            for running[0] in range(len(microbatches))[:: -1 if self.topology.pipeline.rank else 1]:
                outputs[running[0]] = step(microbatches[running[0]].data, batch_idx)
            captured.publish(microbatches, outputs, loss_reduction)
        return merge_outputs(outputs, microbatches, loss_reduction)

    def training_step(self, batch, batch_idx):
        return self.run(self.lightning_module.training_step, batch, batch_idx).requires_grad_()

    def validation_step(self, batch, batch_idx):
        return self.run(self.lightning_module.validation_step, batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        return self.run(self.lightning_module.predict_step, batch, batch_idx)

    def teardown(self):
        super().teardown()
        self.topology.close()

    def on_exception(self, exception):
        pass


def quiet_trainer(strategy=None, **options):
    logging.getLogger("lightning").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("error", message=".*sync_dist=True.*")
    placement = {"strategy": strategy, "devices": dist.get_world_size()} if strategy else {"devices": 1}
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "use_distributed_sampler")
    return L.Trainer(accelerator="cpu", **placement, **(dict.fromkeys(quiet, False) | options))
