"""What only a device shows of the messages and the batches."""

import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_pipe.comm import Message, Topology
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


def waits_at_receives(generation):
    """Of each receive, whether its stream has been made to wait for the compute stream."""
    with mock.patch.object(simulator()._PROPERTIES, "major", generation):
        topology = Topology(2, 1, 1, torch.device("cuda", torch.cuda.current_device()), "nccl", timedelta(seconds=60))
        channels, peer, found = topology.channels, 1 - topology.pipeline.rank, []
    compute, receive = torch.cuda.current_stream().stream_id, simulator().NCCL.recv

    def noted(*arguments):
        found.append((torch.cuda.current_stream().stream_id, compute) in waits)
        waits.clear()
        return receive(*arguments)

    with simulator().stream_waits() as waits, mock.patch.object(simulator().NCCL, "recv", noted):
        for number in range(2):
            channels.send(peer, key := ("forward", 1, number), Message(None, [torch.ones(4, device="cuda")]))
            channels.receive(peer, key)
        channels.flush()
    topology.close()
    return found


@pytest.mark.parametrize(("generation", "is_late"), [(8, False), (9, True)])
def test_from_hopper_on_a_receive_starts_after_the_products_before_it(simulated, generation, is_late):
    assert simulated.run(2, waits_at_receives, generation) == [[is_late] * 2] * 2


def test_only_the_groups_between_stages_are_limited_to_a_few_sms(simulated):
    assert simulated.run(4, sm_limits) == [([PAYLOAD_SMS] * 4, None)] * 4
