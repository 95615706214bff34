"""Precision plugins, and loss scaling across stages."""

import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.trainer.helpers import (
    Net,
    assert_parity,
    assert_same,
    fit,
    loader,
    on_one_device,
    on_pipeline,
    outcome,
    table,
    weights,
)

EXACT = {"rtol": 0, "atol": 0}


def use_precision(new_trainer, precision):
    module, trainer, data = Net(), new_trainer(precision=precision, gradient_clip_val=0.5), loader(table(8, 8, 6))
    trainer.fit(module, data, data)
    return outcome(trainer, module), trainer.predict(module, data)


def test_double_precision(ranks):
    tolerance = {"rtol": 1e-12, "atol": 1e-13}
    found = assert_parity(ranks, 3, {"num_microbatches": 4}, use_precision, "64-true", tolerance=tolerance)
    assert found[0][1][0].dtype == torch.float64


@pytest.mark.parametrize(("precision", "stored"), [("bf16-mixed", torch.float32), ("bf16-true", torch.bfloat16)])
def test_bf16_rounds_as_one_device_does(ranks, precision, stored):
    """One microbatch has the very same operations. With more, the rounding differs."""
    seen, predictions = assert_parity(ranks, 2, {"num_microbatches": 1}, use_precision, precision)[0]
    assert {weight.dtype for weight in seen["weights"].values()} == {stored}
    assert predictions[0].dtype == torch.bfloat16


def fit_in_halves(new_trainer, precision, accumulate):
    module, batches = Net(), table(8, 8)
    if accumulate:
        batches = [half for x, y in batches for half in zip(x.chunk(2), y.chunk(2))]
    new_trainer(precision=precision, accumulate_grad_batches=1 + accumulate).fit(module, loader(batches))
    return weights(module)


@pytest.mark.parametrize(("precision", "schedule"), [("bf16-mixed", "zbv"), ("bf16-true", "1f1b")])
def test_bf16_microbatches_equal_accumulation(ranks, precision, schedule):
    found = on_pipeline(ranks, 2, {"num_microbatches": 2, "schedule": schedule}, fit_in_halves, precision, False)
    assert_same(found, on_one_device(ranks, fit_in_halves, precision, True))


class FullPrecisionHead(Net):
    def forward(self, x):
        x = self.blocks(x)
        with torch.autocast("cpu", enabled=False):
            return self.head(x.float())


def test_a_region_without_autocast_keeps_full_precision_gradients(ranks):
    assert_parity(ranks, 2, {"num_microbatches": 1}, fit, FullPrecisionHead, precision="bf16-mixed")


class Overflowing(Net):
    """One weight of one replica has an infinite gradient in the fourth batch."""

    def __init__(self, fused, frozen):
        super().__init__()
        self.fused, self.history = fused, []
        self.blocks[:frozen].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        is_last = self.global_rank == len(self.trainer.device_ids) - 1
        self.hook = self.head.weight.register_hook(lambda grad: grad * math.inf if batch_idx == 3 and is_last else grad)

    def on_train_batch_end(self, *args):
        self.hook.remove()
        self.history.append((self.trainer.precision_plugin.scaler.get_scale(), weights(self)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, fused=self.fused)


def overflow(new_trainer, fused=False, frozen=0, **options):
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2)
    module, trainer = (
        Overflowing(fused, frozen),
        new_trainer(plugins=MixedPrecision("16-mixed", "cpu", scaler), **options),
    )
    trainer.fit(module, loader(table(*[4] * 6)))
    return module.history


@pytest.mark.parametrize(
    ("size", "options"),
    [
        pytest.param(3, {"gradient_clip_val": 0.5}, id="clipped"),
        pytest.param(2, {"fused": True}, id="fused"),
        pytest.param(2, {"frozen": 6}, id="frozen_stage"),
        pytest.param(2, {"frozen": 6, "fused": True}, id="fused_frozen_stage"),
        pytest.param(4, {}, id="replicas"),
    ],
)
def test_an_overflow_on_one_stage_skips_the_step_on_all(ranks, size, options):
    """Both replicas get all rows, so that the roundings are those of one device."""
    points = ["blocks.2", "blocks.5"] if size == 3 else ["blocks.4"]
    pipe = {"num_microbatches": 1, "pipeline_parallel_size": len(points) + 1, "split_points": points}
    for history in assert_parity(ranks, size, pipe, overflow, **options):
        assert [scale for scale, _ in history] == [256, 512, 512, 256, 256, 512]
        assert_same([history[3][1]], history[2][1], EXACT)


class Unscaled(Net):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), math.inf))


def scale_halves(new_trainer, accumulate):
    module, batches = Unscaled(), table(8, 8, 8, 8)
    if accumulate:
        batches = [half for x, y in batches for half in zip(x.chunk(2), y.chunk(2))]
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    trainer = new_trainer(plugins=plugin, accumulate_grad_batches=4 if accumulate else 2)
    trainer.fit(module, loader(batches))
    return weights(module), trainer.callback_metrics["norm"]


def test_loss_scaling_with_microbatches_and_accumulation(ranks):
    found = on_pipeline(ranks, 2, {"num_microbatches": 2, "schedule": "zero_bubble"}, scale_halves, False)
    assert_same(found, on_one_device(ranks, scale_halves, True))
