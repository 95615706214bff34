"""A Trainer on all ranks of the test's job, which prints and saves nothing."""

import logging
import warnings

import lightning as L
import torch.distributed as dist


def quiet_trainer(strategy=None, **options):
    logging.getLogger("lightning").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("error", message=".*sync_dist=True.*")
    placement = {"strategy": strategy, "devices": dist.get_world_size()} if strategy else {"devices": 1}
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "use_distributed_sampler")
    return L.Trainer(accelerator="cpu", **placement, **(dict.fromkeys(quiet, False) | options))
