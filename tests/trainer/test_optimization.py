"""Accumulation, clipping, schedulers and the weighting of losses give the updates of one device."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn.utils import get_total_norm

from tests.trainer.helpers import (
    WIDTH,
    Net,
    TiedNet,
    TokenMean,
    assert_parity,
    fit,
    gradients,
    loader,
    outcome,
    shares,
    table,
    text,
)


@pytest.mark.parametrize(
    ("size", "pipe"),
    [(2, {"schedule": "1f1b"}), (3, {"schedule": "zero_bubble"}), (4, {"data_parallel_size": 2, "schedule": "zbv"})],
)
def test_accumulation_with_a_short_last_window(ranks, size, pipe):
    options = {"batches": table(*[8] * 7), "accumulate_grad_batches": 3, "max_epochs": 2}
    found = assert_parity(ranks, size, {**pipe, "num_microbatches": 4}, fit, **options)
    assert found[0]["steps"] == 6


class Growing(Net):
    def configure_callbacks(self):
        return GradientAccumulationScheduler({0: 1, 1: 2})


def test_accumulation_that_changes_between_epochs(ranks):
    assert assert_parity(ranks, 2, {}, fit, Growing, max_epochs=2)[0]["steps"] == 5


def test_replicas_with_unequal_rows_weigh_by_their_rows(ranks):
    assert_parity(ranks, 4, {"pipeline_parallel_size": 2, "num_microbatches": 2}, fit, batches=table(7, 3, 5))


def test_tied_weights_stay_equal_over_stages_and_replicas(ranks):
    pipe = {"pipeline_parallel_size": 2, "schedule": "1f1b", "num_microbatches": 2}
    found = assert_parity(ranks, 4, pipe, fit, TiedNet, text(*[5] * 20))
    assert all("head.weight" in each["weights"] for each in found)


class Amplified(nn.Linear):
    """Its weight is 100 times smaller than usual, and the gradient 100 times larger."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.weight.data /= 100

    def forward(self, x):
        return x + 100 * super().forward(x)


class Lopsided(TiedNet):
    def __init__(self):
        super().__init__()
        self.blocks[1] = Amplified()

    def on_train_batch_end(self, *args):
        self.seen.append(gradients(self))


class ClipsItself(Lopsided):
    def __init__(self, hook="on_before_optimizer_step", **options):
        super().__init__()
        self.hook, self.options = hook, options

    def clip(self, hook):
        if hook == self.hook:
            self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.01, **self.options))

    def on_before_optimizer_step(self, optimizer):
        self.clip("on_before_optimizer_step")

    def on_after_backward(self):
        self.clip("on_after_backward")

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip("configure_gradient_clipping")


class ClipsInTwoCalls(Lopsided):
    def on_before_optimizer_step(self, optimizer):
        norm = get_total_norm([weight.grad.detach() for weight in self.parameters() if weight.grad is not None])
        nn.utils.clip_grads_with_norm_(self.parameters(), 0.01, norm)
        self.seen.append(norm)


def clip(new_trainer, model, **options):
    module, trainer = model(), new_trainer(**options)
    trainer.fit(module, shares(trainer, text(5, 5, 5, 5)))
    return module.seen, outcome(trainer, module)


@pytest.mark.parametrize(("size", "pipe"), [(3, {"schedule": "gpipe"}), (4, {"data_parallel_size": 2})])
def test_clipping_by_the_norm_of_the_whole_model(ranks, size, pipe):
    found = assert_parity(ranks, size, pipe, clip, Lopsided, gradient_clip_val=0.01)
    clipped = {name: gradient for seen, _ in found for name, gradient in seen[-1].items()}
    assert get_total_norm(clipped.values()) == pytest.approx(0.01, rel=1e-4)


def test_clipping_by_value(ranks):
    options = {"gradient_clip_val": 0.001, "gradient_clip_algorithm": "value"}
    for seen, _ in assert_parity(ranks, 2, {"schedule": "zbv"}, clip, Lopsided, **options):
        assert max(gradient.abs().max() for gradient in seen[-1].values()) == pytest.approx(0.001)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(ClipsItself, id="before_step"),
        pytest.param(partial(ClipsItself, "configure_gradient_clipping", norm_type=math.inf), id="max_norm"),
        pytest.param(partial(ClipsItself, "on_after_backward", norm_type=1), id="after_backward"),
        pytest.param(ClipsInTwoCalls, id="get_total_norm"),
    ],
)
def test_a_module_that_clips_by_itself_gets_the_whole_norm(ranks, model):
    assert_parity(ranks, 2, {"schedule": "interleaved"}, clip, model)


class ClipsEachBatch(TiedNet):
    def on_after_backward(self):
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.1))
        assert self.seen[-1] > 0.1


@pytest.mark.parametrize("size", [2, 4])
def test_clipping_after_each_backward_of_an_accumulation_window(ranks, size):
    pipe = {"pipeline_parallel_size": 2, "schedule": "1f1b"}
    assert_parity(ranks, size, pipe, clip, ClipsEachBatch, accumulate_grad_batches=3)


class LogsNorms(TiedNet):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2) | grad_norm(self.blocks[0], "inf"))


def test_logged_gradient_norms_cover_the_whole_model(ranks):
    found = assert_parity(ranks, 3, {"schedule": "1f1b"}, fit, LogsNorms, text(5, 5))
    assert {"grad_2.0_norm_total", "grad_inf_norm_total"} < found[0]["logged"].keys()


class LogsActivations(TiedNet):
    def loss(self, batch):
        hidden = self.blocks(self.embed(batch[0]))
        self.log("activations", get_total_norm([hidden], math.inf), reduce_fx="max")
        return F.cross_entropy(self.head(hidden).flatten(0, 1), batch[1].flatten())


def test_a_norm_of_activations_inside_the_step(ranks):
    assert_parity(ranks, 2, {"schedule": "1f1b"}, fit, LogsActivations, text(5, 5))


class FrozenStart(Net):
    def __init__(self):
        super().__init__()
        self.blocks[:6].requires_grad_(False)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_with_a_stage_that_has_no_gradients(ranks, algorithm):
    pipe = {"split_points": ["blocks.3"]}
    assert_parity(ranks, 2, pipe, fit, FrozenStart, gradient_clip_val=0.05, gradient_clip_algorithm=algorithm)


class Grouped(Net):
    def __init__(self, scheduler):
        super().__init__()
        self.scheduler, self.rates = scheduler, []

    def configure_optimizers(self):
        groups = [
            {"params": self.blocks[:2].parameters(), "lr": 0.01, "weight_decay": 0.1},
            {"params": self.blocks[2:].parameters(), "momentum": 0.5},
            {"params": self.head.parameters(), "lr": 0.2},
        ]
        optimizer, schedulers = torch.optim.SGD(groups, lr=0.05), torch.optim.lr_scheduler
        if self.scheduler == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
            config = {"scheduler": plateau, "monitor": "val_loss"}
        else:
            cycle = schedulers.OneCycleLR(optimizer, [0.01, 0.05, 0.2], self.trainer.estimated_stepping_batches)
            config = {"scheduler": cycle, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_train_batch_end(self, *args):
        self.rates.append([group["lr"] for group in self.optimizers().param_groups])


def schedule_rates(new_trainer, scheduler):
    module, trainer = Grouped(scheduler), new_trainer(max_epochs=3)
    trainer.fit(module, shares(trainer, table(8, 8)), shares(trainer, table(6, seed=2)))
    return module.rates, outcome(trainer, module)


@pytest.mark.parametrize(
    ("scheduler", "size", "pipe"),
    [("cycle", 3, {"schedule": "interleaved"}), ("plateau", 4, {"data_parallel_size": 2})],
)
def test_schedulers_over_parameter_groups(ranks, scheduler, size, pipe):
    rates, _ = assert_parity(ranks, size, pipe, schedule_rates, scheduler)[0]
    assert rates[-1][-1] < rates[0][-1]


class Thawing(Net):
    """Fine-tunes its head first, and then everything."""

    def configure_optimizers(self):
        self.blocks.requires_grad_(False)
        return torch.optim.SGD(self.head.parameters(), lr=0.05, momentum=0.9)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.blocks.requires_grad_(True)
            self.optimizers().add_param_group({"params": self.blocks.parameters(), "lr": 0.02})


def test_a_parameter_group_added_during_training(ranks):
    assert_parity(ranks, 2, {"schedule": "zero_bubble"}, fit, Thawing, max_epochs=2)


class Summed(Net):
    def loss(self, batch):
        logits = self(batch[0])
        self.log("summed", logits.abs().sum(), reduce_fx="sum")
        self.log("mean", logits.abs().mean())
        return F.cross_entropy(logits, batch[1], reduction="sum") / 8


@pytest.mark.parametrize(("size", "pipe"), [(2, {"schedule": "gpipe"}), (4, {"pipeline_parallel_size": 2})])
def test_summed_losses(ranks, size, pipe):
    assert_parity(ranks, size, {**pipe, "loss_reduction": "sum", "num_microbatches": 3}, fit, Summed)


@pytest.mark.parametrize(
    ("size", "pipe"),
    [
        (2, {"num_microbatches": 1}),
        (2, {"num_microbatches": 2, "schedule": "1f1b"}),
        (2, {"num_microbatches": 4, "schedule": "zero_bubble"}),
        (4, {"num_microbatches": 2, "pipeline_parallel_size": 2}),
        (4, {"data_parallel_size": 4}),
    ],
)
def test_a_token_mean_does_not_depend_on_the_split(ranks, size, pipe):
    """Two rows have no counted token, and so the loss of their microbatch, or of their replica, is NaN."""
    counted = torch.tensor([1, 30, 0, 0, 7, 19, 2, 12])
    batches = [(ids, labels.masked_fill(torch.arange(30) >= counted[:, None], -100)) for ids, labels in text(30, 30)]
    assert_parity(ranks, size, pipe, fit, TokenMean, batches)


class ScalesInBackward(Net):
    def backward(self, loss):
        (2 * loss).backward()


def test_a_backward_hook_may_scale_the_loss(ranks):
    assert_parity(ranks, 2, {}, fit, ScalesInBackward)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, mask, positions):
        q, k, v = self.qkv(x + positions[..., None].sin()).chunk(3, -1)
        return x + F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None])


class Padded(Net):
    def __init__(self):
        super().__init__(4, Masked)

    def forward(self, batch):
        x, _, mask, positions = batch
        for block in self.blocks:
            x = block(x, mask, positions)
        return self.head(x[:, 0])

    def loss(self, batch):
        return F.cross_entropy(self(batch), batch[1])

    def predict_step(self, batch, batch_idx):
        return self(batch)


def fit_padded(new_trainer):
    module, trainer = Padded(), new_trainer()
    steps, lengths = torch.arange(6), torch.tensor([[1], [6], [3], [2], [5], [4], [6], [2]])
    data = loader([(torch.randn(8, 6, WIDTH), labels, steps < lengths, steps + lengths) for _, labels in table(8, 8)])
    trainer.fit(module, data)
    return trainer.predict(module, data), outcome(trainer, module)


def test_each_row_keeps_its_mask_and_positions_on_every_stage(ranks):
    assert_parity(ranks, 4, {"schedule": "1f1b", "num_microbatches": 4}, fit_padded)
