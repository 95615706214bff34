"""The main job, and the cases of tests/parity, against one CUDA device."""

import lightning as L
import pytest
import torch.distributed as dist

import lightning_pipe  # noqa: F401
from tests.gpu.devices import is_simulated
from tests.gpu.models import Gpt, assert_parity, batches, train
from tests.parity import case, habits, plain, stateful
from tests.trainer.helpers import QUIET, loader, on_one_device

PLAIN = case.names(plain, habits, stateful)
QUICK = {"plain.tied_gpt", "plain.unet", "plain.metrics"}


def main_job():
    module = Gpt()
    trainer = L.Trainer(**QUIET | {"accelerator": "cuda", "strategy": "pipe", "devices": dist.get_world_size()})
    trainer.fit(module, loader(batches()))
    return case.held(module), case.logged(trainer), trainer.strategy.topology.backend


@pytest.mark.parametrize("size", [1, 2])
def test_the_main_job(ranks, size):
    if size > ranks.cards:
        pytest.skip("NCCL needs a card for each rank")
    found = ranks.run(size, main_job)
    case.assert_close(found, case.held(Gpt()), *on_one_device(ranks, train))
    assert [backend for *_, backend in found] == ["nccl"] * size


def test_ranks_share_one_card_over_gloo(one_card):
    assert_parity(one_card, 2, {})
    assert one_card.usage[-1][:2] == (2, "gloo")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in PLAIN]
)
@pytest.mark.sample(4)
def test_matches_one_device(ranks, name):
    if name == "habits.Recurrent" and is_simulated():
        pytest.skip("the simulated device has no recurrent kernels or sparse tensors")
    case.check(ranks, name)
