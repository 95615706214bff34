"""Replicas get the gradient of their joined batch, or DDP's if the script weighs its own loss."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanMetric

from tests.trainer.helpers import (
    CLASSES,
    WIDTH,
    Net,
    assert_same,
    loader,
    on_one_device,
    on_pipeline,
    replica_of,
    weights,
)

LENGTH = 4
SPLITS = [(6, 2), (1, 1), (3, 3), (2, 4)]  # the rows of each replica
LAYOUTS = [
    pytest.param(2, {"pipeline_parallel_size": 1}, id="no graph"),
    pytest.param(2, {"pipeline_parallel_size": 1, "num_microbatches": 2}, id="microbatches"),
    pytest.param(4, {"pipeline_parallel_size": 2}, id="stages", marks=pytest.mark.slow),
]


def each_token(net, x, y):
    return F.cross_entropy(net(x).transpose(1, 2), y.clamp(min=0), reduction="none")


def tokens(net, x, y, **options):
    return F.cross_entropy(net(x).flatten(0, 1), y.flatten(), **options)


def means(net, x, y):
    each, mask = each_token(net, x, y), y >= 0
    loss = tokens(net, x, y, weight=torch.tensor([0.2, 1.0, 3.0]))
    loss += (each * mask).sum() / mask.sum().clamp(min=1) + 0.3 * each[mask].mean().nan_to_num().detach()
    loss += torch.stack([each.mean(), each.square().mean(0).sum() / 20]).mean()
    return 0.3 * loss + 0.1 * each.sum() / len(x)


def sums(net, x, y):
    penalty = sum(weight.square().sum() for weight in net.parameters())
    return 0.05 * tokens(net, x, y, reduction="sum") + 0.01 * penalty + 0.1 * net.head.bias.abs().mean()


def learned_scale(net, x, y):
    scale = net.head.bias[0]
    return tokens(net, x, y) * torch.exp(-scale) + scale


def predicted_count(net, x, y):
    logits = net(x)
    return logits.square().sum() / (logits.detach().abs().sum() + 1)


def in_a_submodule(net, x, y):
    return net.scorer(net.blocks(x), y)


def read_by_one_rank(net, x, y):
    loss = tokens(net, x, y)
    if net.trainer.is_global_zero:
        net.seen.append(loss.item())
    return loss


def gathered_count(net, x, y):
    return tokens(net, x, y, reduction="sum") / net.all_gather((y >= 0).sum()).sum() * net.trainer.world_size


def reduced_count(net, x, y):
    count = (y >= 0).sum().float()
    if net.trainer.world_size > 1:
        dist.all_reduce(count)
    return tokens(net, x, y, reduction="sum") * (net.trainer.world_size / count)


def own_weight(net, x, y):
    return each_token(net, x, y).mean() * (len(x) * net.trainer.world_size / sum(SPLITS[net.global_step]))


def own_weight_in_a_tensor(net, x, y):
    share = len(x) * net.trainer.world_size / sum(SPLITS[net.global_step])
    return each_token(net, x, y).mean() * torch.tensor(share)


def gradient_penalty(net, x, y):
    [slope] = torch.autograd.grad(net(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
    return tokens(net, x, y) + 0.1 * slope.square().mean()


class FusedMean(torch.autograd.Function):
    """It finds its gradient in the forward pass, as Liger's does."""

    @staticmethod
    def forward(ctx, logits, labels):
        counted = labels >= 0
        hits = F.one_hot(labels.clamp(min=0), CLASSES) * counted[:, None]
        count = counted.sum().clamp(min=1)
        ctx.save_for_backward((logits.softmax(1) * counted[:, None] - hits) / count)
        return -(logits.log_softmax(1) * hits).sum() / count

    @staticmethod
    def backward(ctx, upstream):
        return ctx.saved_tensors[0] * upstream, None


def fused(net, x, y):
    return FusedMean.apply(net(x).flatten(0, 1), y.flatten())


class Attach(torch.autograd.Function):
    """The side loss gets a gradient of one, whatever comes from above."""

    @staticmethod
    def forward(ctx, x, side):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, upstream):
        return upstream, upstream.new_ones(())


def attached(net, x, y):
    return Attach.apply(each_token(net, x, y), net.head.weight.square().sum()).mean()


def logs_fused(net, x, y):
    net.log("fused", loss := fused(net, x, y))
    return loss


class Scorer(nn.Linear):
    def forward(self, x, y):
        return F.cross_entropy(super().forward(x).flatten(0, 1), y.flatten())


class Automatic(Net):
    def __init__(self, step):
        super().__init__(3)
        self.scorer, self.step = Scorer(WIDTH, CLASSES), partial(step, self)

    def training_step(self, batch, batch_idx):
        return self.step(*batch)


class Manual(Automatic):
    def __init__(self, step):
        super().__init__(step)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.step(*batch))
        self.optimizers().step()


def fit(new_trainer, model, step):
    module, trainer, source, batches = model(step), new_trainer(), torch.Generator().manual_seed(0), []
    replica, replicas = replica_of(trainer)
    for rows in SPLITS:
        x = torch.randn(sum(rows), LENGTH, WIDTH, generator=source)
        y = torch.randint(CLASSES, x.shape[:2], generator=source)
        y[torch.arange(LENGTH) >= torch.arange(len(y))[:, None]] = -100  # the first row has no labels
        batches.append([each.split(rows)[replica] if replicas > 1 else each for each in (x, y)])
    trainer.fit(module, loader(batches))
    return weights(module)


def assert_joined(ranks, size, pipe, model, step):
    assert_same(on_pipeline(ranks, size, pipe, fit, model, step), on_one_device(ranks, fit, model, step))


@pytest.mark.parametrize(("size", "pipe"), LAYOUTS)
@pytest.mark.parametrize("step", [means, sums, learned_scale, predicted_count, in_a_submodule, read_by_one_rank])
def test_the_gradient_is_that_of_the_joined_batch(ranks, size, pipe, step):
    assert_joined(ranks, size, pipe, Automatic, step)


@pytest.mark.parametrize(("size", "pipe"), LAYOUTS)
@pytest.mark.parametrize("step", [gathered_count, reduced_count, own_weight, own_weight_in_a_tensor])
def test_a_loss_that_is_weighed_for_ddp_is_not_weighed_again(ranks, size, pipe, step):
    assert_joined(ranks, size, pipe, Automatic, step)


@pytest.mark.parametrize(("size", "pipe"), LAYOUTS)
def test_a_gradient_that_a_function_adds_counts_once(ranks, size, pipe):
    assert_joined(ranks, size, pipe, Automatic, attached)


def last_logged(new_trainer):
    trainer = new_trainer(max_steps=1)
    fit(lambda: trainer, Automatic, logs_fused)
    return trainer.callback_metrics["fused"].item()


class Scaled(MeanMetric):
    factor = 1.0

    def update(self, errors):
        super().update(errors * self.factor)


class Scoring(Automatic):
    def __init__(self, step):
        super().__init__(step)
        self.score = Scaled()

    def training_step(self, batch, batch_idx):
        errors, self.score.factor = self.step(*batch), 1.0 + batch_idx
        self.log("score", self.score(errors.detach()))
        return errors.mean()


def last_score(new_trainer):
    trainer = new_trainer()
    fit(lambda: trainer, Scoring, each_token)
    return trainer.callback_metrics["score"].item()


def test_a_metrics_setting_may_change_between_batches(ranks):
    found = on_pipeline(ranks, 2, {"pipeline_parallel_size": 1}, last_score)
    assert found == pytest.approx([on_one_device(ranks, last_score)] * 2)


def test_a_fused_loss_is_logged_for_the_joined_batch(ranks):
    found = on_pipeline(ranks, 2, {"pipeline_parallel_size": 1, "num_microbatches": 2}, last_logged)
    assert found == pytest.approx([on_one_device(ranks, last_logged)] * 2)


@pytest.mark.parametrize(("size", "pipe"), LAYOUTS)
def test_manual_optimization(ranks, size, pipe):
    assert_joined(ranks, size, pipe, Manual, means)


def test_a_step_with_one_stage_may_take_gradients_itself(ranks):
    assert_joined(ranks, 2, {"pipeline_parallel_size": 1}, Automatic, gradient_penalty)


@pytest.mark.parametrize(("size", "pipe"), LAYOUTS[1:])
def test_a_fused_mean_over_labels(ranks, size, pipe):
    assert_joined(ranks, size, pipe, Automatic, fused)
