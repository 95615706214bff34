"""Precision, checkpoints and the three axes on CUDA devices."""

from functools import partial

import pytest
from torch import nn

from tests.gpu.models import TENSOR_AXIS, Gpt, assert_parity, train
from tests.parity.case import assert_close, held
from tests.trainer.helpers import merged, on_one_device, on_pipeline
from tests.weights.tensor.test_experts import EXPERTS, Moe

SLOW = pytest.mark.slow


def distance(first, second):
    return sum((first[name] - second[name]).square().sum() for name in second).sqrt()


@pytest.mark.parametrize(
    ("precision", "schedule"),
    [
        ("bf16-mixed", "zbv"),
        ("16-mixed", "1f1b"),
        pytest.param("16-mixed", "zero_bubble", marks=SLOW),
        pytest.param("bf16-true", "interleaved", marks=SLOW),
    ],
)
@pytest.mark.sample(1)
def test_precision(ranks, precision, schedule):
    """The order of sums differs, so the yardstick is what the precision costs on one device."""
    exact, _ = on_one_device(ranks, train)
    expected, _ = on_one_device(ranks, train, pieces=2, precision=precision)
    found = on_pipeline(ranks, 2, {"num_microbatches": 2, "schedule": schedule}, train, precision=precision)
    found = merged(weights for weights, _ in found)
    assert distance(found, expected) < distance(expected, exact) < distance(exact, held(Gpt()))
    assert distance(found, expected) < distance(found, exact)


@pytest.mark.parametrize(
    "saving",
    [
        pytest.param({}, id="one_file"),
        pytest.param({"save_distributed_checkpoint": True}, id="folder", marks=SLOW),
        pytest.param({"offload_optimizer": True}, id="offloaded", marks=SLOW),
    ],
)
@pytest.mark.sample(1)
def test_a_resumed_run_draws_the_same_dropout(ranks, tmp_path, saving):
    pipe, path = {"num_microbatches": 2} | saving, tmp_path / "half.ckpt"
    model = partial(Gpt, dropout=0.1, optimizer="adamw")
    on_pipeline(ranks, 2, pipe, train, model, save=path)
    whole = on_pipeline(ranks, 2, pipe, train, model, max_epochs=2)
    resumed = on_pipeline(ranks, 2, pipe, train, partial(model, seed=1), load=path, max_epochs=2)
    assert distance(merged(each for each, _ in resumed), merged(each for each, _ in whole)) == 0


@SLOW
def test_a_checkpoint_opens_on_another_layout(ranks, tmp_path):
    path = tmp_path / "half.ckpt"
    on_pipeline(ranks, 4, {"num_microbatches": 2} | TENSOR_AXIS, train, save=path)
    pipe = {"num_microbatches": 2, "data_parallel_size": 2, "sharding": "optimizer"}
    found = on_pipeline(ranks, 4, pipe, train, partial(Gpt, seed=1), load=path, max_epochs=2)
    assert_close(found, held(Gpt()), *on_one_device(ranks, train, max_epochs=2))


AXES = {
    "stages_and_shards": TENSOR_AXIS,
    "sharded_weights": {"data_parallel_size": 2, "sharding": "parameters"},
    "sharded_optimizer": {"data_parallel_size": 2, "sharding": "optimizer"},
    "offloaded": {"data_parallel_size": 2, "sharding": "optimizer", "offload_optimizer": True},
    "replicas_and_shards": {"data_parallel_size": 2} | TENSOR_AXIS,
}


@pytest.mark.parametrize("axes", [*list(AXES)[:2], *(pytest.param(name, marks=SLOW) for name in list(AXES)[2:])])
def test_two_axes(ranks, axes):
    assert_parity(ranks, 4, AXES[axes], gradient_clip_val=0.5)


class MlpBlock(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.norm, self.mlp = block.between, block.mlp

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Mlps(Gpt):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(MlpBlock, self.blocks))


@SLOW
def test_a_shared_sequence(ranks):
    assert_parity(ranks, 4, {"sequence_parallel": True} | TENSOR_AXIS, Mlps)


class Mixtures(Gpt):
    def __init__(self, count=4):
        super().__init__()
        for block in self.blocks:
            block.mlp = Moe(count, reachable=count)


DIVIDED = {"num_microbatches": 2, "tensor_parallel_size": 2, "tensor_parallel_plan": EXPERTS}


@SLOW
def test_experts(ranks):
    assert_parity(ranks, 4, DIVIDED, Mixtures)


@SLOW
def test_experts_in_16_bits(ranks):
    model = partial(Mixtures, 2)
    (exact, _), (expected, _) = (on_one_device(ranks, train, model, precision=each) for each in (32, "bf16-mixed"))
    found = merged(weights for weights, _ in on_pipeline(ranks, 4, DIVIDED, train, model, precision="bf16-mixed"))
    assert distance(found, expected) < min(2 * distance(expected, exact), distance(exact, held(model())) / 20)


@SLOW
def test_three_axes(ranks):
    assert_parity(ranks, 8, {"data_parallel_size": 2, "sharding": "optimizer"} | TENSOR_AXIS, gradient_clip_val=0.5)


@SLOW
@pytest.mark.parametrize("axes", ["stages_and_shards", "sharded_weights"])
def test_two_axes_on_one_card(one_card, axes):
    assert_parity(one_card, 4, AXES[axes], gradient_clip_val=0.5)
