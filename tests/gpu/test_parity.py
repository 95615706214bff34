"""The main job, and the cases of tests/parity, against one CUDA device."""

import lightning as L
import pytest
import torch.distributed as dist

import lightning_pipe  # noqa: F401
from tests.gpu.devices import is_simulated
from tests.gpu.models import Gpt, assert_parity, batches, train
from tests.parity import case, habits, plain, stateful
from tests.trainer.helpers import QUIET, loader, on_one_device

LAYOUTS = [
    (2, {}),
    (4, {"schedule": "interleaved", "chunks_per_rank": 2, "num_microbatches": 3}),
    (2, {"schedule": "gpipe"}),
    (2, {"schedule": "zbv", "num_microbatches": 4}),
    (4, {"schedule": "zero_bubble", "num_microbatches": 5}),
    (4, {"schedule": "1f1b", "pipeline_parallel_size": 2}),
]
QUICK = {"plain.tied_gpt", "plain.unet", "plain.metrics"}
ONE_REPLICA = {"habits.Tallies", "habits.RankZeroLogger"}  # they add up, per replica, what one device sees whole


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


def cases():
    """They take turns through the layouts."""
    names = [
        f"{family.__name__.split('.')[-1]}.{name}" for family in (plain, habits, stateful) for name in family.CASES
    ]
    for index, name in enumerate(names):
        yield pytest.param(
            name, *LAYOUTS[index % len(LAYOUTS)], id=name, marks=() if name in QUICK else pytest.mark.slow
        )


@pytest.mark.parametrize(("name", "size", "settings"), list(cases()))
def test_matches_one_device(ranks, name, size, settings):
    if name == "habits.Recurrent" and is_simulated():
        pytest.skip("the simulated device has no recurrent kernels or sparse tensors")
    if case.find(name).rows_interact or name in ONE_REPLICA:
        settings = {key: value for key, value in settings.items() if key in ("schedule", "chunks_per_rank")}
    case.assert_parity(ranks, size, name, **settings)
