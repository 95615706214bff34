"""What only a device shows of the messages and the batches."""

import warnings
from datetime import timedelta

import pytest
import torch
from torch import nn

from lightning_pipe.comm import Topology
from lightning_pipe.comm.transport import PAYLOAD_SMS
from tests.gpu.devices import simulator
from tests.gpu.models import Gpt, assert_parity


class SyncingNorm(nn.LayerNorm):
    """It has no children, so only the rank that owns it syncs, however the block is cut."""

    def forward(self, x):
        torch.cuda.synchronize()
        return super().forward(x)


class Syncing(Gpt):
    def __init__(self):
        super().__init__(depth=8)
        for block in self.blocks:
            block.before = SyncingNorm(block.before.normalized_shape)


@pytest.mark.parametrize("schedule", ["zbv", pytest.param("interleaved", marks=pytest.mark.slow)])
def test_stages_that_sync_the_device(ranks, schedule):
    assert_parity(ranks, 4, {"schedule": schedule, "num_microbatches": 8}, Syncing)


def sm_limits():
    before = set(simulator()._groups)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        topology = Topology(4, 1, 1, torch.device("cuda"), "nccl", timedelta(seconds=60))
    limits = [group.max_ctas for group in set(simulator()._groups) - before]
    topology.world.barrier()
    topology.close()
    return [limit for limit in limits if limit is not None], topology.world.process_group.max_ctas


def test_only_the_groups_between_stages_are_limited_to_a_few_sms(simulated):
    assert simulated.run(4, sm_limits) == [([PAYLOAD_SMS] * 4, None)] * 4
