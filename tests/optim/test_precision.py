"""Wide gradients, master weights, the loss scale's options and communication hooks."""

import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from lightning_pipe.compat.pytorch import HAS_GRAD_DTYPE
from tests.optim.scenarios import OPTIMIZERS, TWO_BY_TWO, train, whole
from tests.trainer.helpers import (
    Held,
    Net,
    assert_parity,
    assert_same,
    gradients,
    loader,
    merged,
    on_one_device,
    on_pipeline,
    table,
)

EXACT = {"rtol": 0, "atol": 0}
ONE_STAGE = {"pipeline_parallel_size": 1}
slow = pytest.mark.slow
WIDE = {"gradient_dtype": "float32"}
needs_grad_dtype = pytest.mark.skipif(not HAS_GRAD_DTYPE, reason="It needs torch 2.10")


class Noting(Net):
    def on_before_optimizer_step(self, optimizer):
        self.noted = Held({name: getattr(each, "full_tensor", each.clone)() for name, each in gradients(self).items()})


def gradients_of_copies(new_trainer, copies):
    """Equal microbatches, so that the sum is exact in float32 but not in bfloat16."""
    module, [(x, y)] = Noting(), table(2)
    new_trainer(precision="bf16-true").fit(module, loader([(x.repeat(copies, 1), y.repeat(copies))]))
    assert all(each.grad_dtype == torch.bfloat16 for each in module.parameters())
    return module.noted


@needs_grad_dtype
@pytest.mark.parametrize(
    ("size", "pipe"), [(2, {"schedule": "zbv"}), (2, ONE_STAGE | {"sharding": "parameters"})], ids=["split", "sharded"]
)
def test_gradients_accumulate_and_reduce_in_float32(ranks, size, pipe):
    expected = Held({name: each.float() for name, each in on_one_device(ranks, gradients_of_copies, 1).items()})
    pipe = pipe | {"num_microbatches": 16}
    assert_same(
        on_pipeline(ranks, size, pipe | {"gradient_dtype": "float32"}, gradients_of_copies, 16), expected, EXACT
    )
    narrow = merged(on_pipeline(ranks, size, pipe, gradients_of_copies, 16))
    assert any(not torch.equal(narrow[name].float(), expected[name]) for name in expected)


@pytest.mark.skipif(HAS_GRAD_DTYPE, reason="This torch has it")
def test_an_older_torch_refuses_wider_gradients(ranks):
    with pytest.raises(AssertionError, match=r"gradient_dtype='float32' needs torch 2\.10 or later"):
        on_pipeline(ranks, 2, {"gradient_dtype": "float32"}, gradients_of_copies, 16)


class OwnMasters(torch.optim.Optimizer):
    """The reference: an optimizer on float32 copies."""

    def __init__(self, weights, build):
        super().__init__(weights, {})
        self.pairs = [(each, nn.Parameter(each.detach().float())) for each in self.param_groups[0]["params"]]
        self.inner = build([master for _, master in self.pairs])

    def step(self, closure):
        closure()
        for weight, master in self.pairs:
            master.grad = weight.grad.float()
        self.inner.step()
        for weight, master in self.pairs:
            weight.detach().copy_(master)


class Mastered(Net):
    def __init__(self, optimizer):
        super().__init__()
        self.build = OPTIMIZERS[optimizer]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2:  # an edit must win over the master
            self.head.bias.data.fill_(7)
            for weight, master in getattr(self.trainer.optimizers[0], "pairs", ()):
                if weight is self.head.bias:
                    master.data.fill_(7)

    def configure_optimizers(self):
        is_pipeline = hasattr(self.trainer.strategy, "topology")
        return self.build(self.parameters()) if is_pipeline else OwnMasters(self.parameters(), self.build)


def train_in_bf16(new_trainer, optimizer):
    """All replicas get all rows, so that the roundings are those of one device."""
    module = Mastered(optimizer)
    new_trainer(precision="bf16-true").fit(module, loader(table(*[4] * 6)))
    return whole(module)


@pytest.mark.parametrize(
    ("size", "pipe", "optimizer"),
    [
        (2, {"offload_optimizer": True}, "sgd"),
        pytest.param(
            2,
            ONE_STAGE | {"sharding": "parameters", "gradient_dtype": "float32"},
            "adamw_foreach",
            marks=needs_grad_dtype,
        ),
        pytest.param(4, TWO_BY_TWO | {"sharding": "optimizer"}, "sm3", marks=slow),
    ],
)
def test_master_weights(ranks, size, pipe, optimizer):
    pipe = pipe | {"master_weights": True, "num_microbatches": 1}
    assert_parity(ranks, size, pipe, train_in_bf16, optimizer, tolerance=EXACT)


class Overflowing(Net):
    """One element of the last replica overflows in some batches. A sharded one is the first replica's to update."""

    def __init__(self, bad, optimizer):
        super().__init__()
        self.bad, self.history, self.build = bad, [], OPTIMIZERS[optimizer]
        self.head.weight.register_hook(self.spoil)

    def spoil(self, gradient):
        replicas = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        if self.global_step in self.bad and replicas["rank"] == replicas["num_replicas"] - 1:
            gradient = gradient.clone()
            gradient[0, 0] = math.inf
        return gradient

    def on_train_batch_end(self, *args):
        self.history.append((self.trainer.precision_plugin.scaler.get_scale(), whole(self)))

    def configure_optimizers(self):
        return self.build(self.parameters())


def overflow(new_trainer, bad, optimizer="sgd", steps=4, load=None, save=None):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    module, trainer = Overflowing(bad, optimizer), new_trainer(plugins=plugin, max_epochs=steps)
    trainer.fit(module, loader(table(4)), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    return module.history


@slow
@pytest.mark.parametrize(
    ("sharding", "optimizer"), [("optimizer", "sgd"), ("parameters", "sgd"), ("parameters", "adamw_fused")]
)
def test_an_overflow_in_one_shard_skips_the_step_on_all(ranks, sharding, optimizer):
    pipe = TWO_BY_TWO | {"sharding": sharding, "num_microbatches": 1}
    for history in assert_parity(ranks, 4, pipe, overflow, {2}, optimizer):
        assert [scale for scale, _ in history] == [256, 256, 128, 128]
        assert_same([history[2][1]], history[1][1], EXACT)


def test_window_hysteresis_and_minimum_hold_across_a_resume(ranks, tmp_path):
    pipe, bad = {"loss_scale_window": 2, "loss_scale_hysteresis": 2, "min_loss_scale": 200}, {2, 3, 4, 5, 8}
    before = on_pipeline(ranks, 2, pipe, overflow, bad, steps=3, save=tmp_path / "a")
    after = on_pipeline(ranks, 2, pipe, overflow, bad, steps=9, load=tmp_path / "a")
    for first, second in zip(before, after):
        assert [scale for scale, _ in first + second] == [256, 512, 512, 256, 200, 200, 200, 400, 400]


@slow
def test_a_hook_of_ddp_averages_over_the_replicas_alone(ranks):
    assert_parity(ranks, 4, TWO_BY_TWO | {"comm_hook": default_hooks.allreduce_hook, "sharding": "parameters"}, train)


def first_gradients(new_trainer):
    module = Noting()
    new_trainer().fit(module, loader(table(4)))
    return module.noted


@pytest.mark.parametrize(
    ("pipe", "wire"),
    [
        ({"comm_hook": "bf16"}, torch.bfloat16),
        ({"comm_hook": "fp16", "sharding": "parameters"}, torch.float16),
        ({"comm_hook": default_hooks.bf16_compress_hook}, torch.bfloat16),
    ],
)
def test_gradients_travel_compressed(ranks, pipe, wire):
    halves = {name: (each / 2).to(wire) for name, each in on_one_device(ranks, first_gradients).items()}
    expected = Held({name: (half + half).float() for name, half in halves.items()})
    assert_same(on_pipeline(ranks, 2, ONE_STAGE | pipe, first_gradients), expected, EXACT)


def train_by_power_sgd(new_trainer):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    module, trainer = Net(), new_trainer({"comm_hook": powerSGD_hook.powerSGD_hook, "comm_state": state})
    trainer.fit(module, loader(table(*[4] * 5, seed=trainer.strategy.distributed_sampler_kwargs["rank"])))
    return whole(module), state.iter, state.compression_stats()[0]


@slow
def test_power_sgd_compresses_and_keeps_the_replicas_equal(ranks):
    found = on_pipeline(ranks, 4, TWO_BY_TWO, train_by_power_sgd)
    assert_same([weights for weights, _, _ in found], merged(weights for weights, _, _ in found), EXACT)
    assert all(steps == 5 and rate > 2 for _, steps, rate in found)
