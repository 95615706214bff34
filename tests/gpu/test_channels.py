"""What only a device shows of the messages and the batches."""

import pytest
import torch
from torch import nn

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
