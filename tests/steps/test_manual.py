"""Steps and hooks that take over the backward pass or the update give one device's result."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn

from tests.parity.case import NOTED, SCHEDULED, Base, Case
from tests.parity.plain import WIDTH, residuals, table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_matches, assert_order


class Tied(Classifier):
    def __init__(self):
        super().__init__()
        self.body[-1].up.weight = self.body[0].up.weight


class Gan(Base):
    """Two optimizers in turn, with toggling, clipping, a scheduler and clamped weights."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker, self.judge = residuals(4), nn.Sequential(*residuals(3), nn.Linear(WIDTH, 1))

    def loss(self, batch):
        return F.softplus(-self.judge(self.maker(batch[0].sin()))).mean()

    def training_step(self, batch, batch_idx):
        for_maker, for_judge = self.optimizers()
        self.toggle_optimizer(for_maker)
        self.manual_backward(loss := self.loss(batch))
        self.clip_gradients(for_maker, 0.1, "norm")
        for_maker.step()
        for_maker.zero_grad()
        self.untoggle_optimizer(for_maker)

        self.manual_backward(F.softplus(-self.judge(batch[0])).mean())
        F.softplus(self.judge(self.maker(batch[0].sin()).detach())).mean().backward()
        for_judge.step()
        self.zero_grad()
        for weight in self.judge.parameters():
            weight.data.clamp_(-0.2, 0.2)
        self.lr_schedulers().step()
        self.log("loss", loss)

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(part.parameters(), 0.1, 0.9) for part in (self.maker, self.judge)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.8)]


class Centering(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("center", torch.ones(WIDTH))

    def forward(self, x):
        y = super().forward(x * self.center.clone())
        self.center.lerp_(y.detach().mean(0), 0.5)
        return y.tanh()


class Inpaints(Gan):
    """What the generator has made is used again after the other optimizer's step."""

    def __init__(self):
        super().__init__()
        self.maker[1] = Centering()

    def training_step(self, batch, batch_idx):
        for_maker, for_judge = self.optimizers()
        fake = batch[0].clone()
        fake[:, 2:] = self.maker(batch[0])[:, 2:]
        for optimizer, sign, given in (for_judge, 1, fake.detach), (for_maker, -1, lambda: fake):
            self.zero_grad()
            self.manual_backward(F.softplus(sign * self.judge(given())).mean())
            optimizer.step()


class Manual(Tied):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class TwoPasses(Manual):
    """Through one graph, the second for some weights only. It accumulates by hand."""

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.manual_backward(F.cross_entropy(logits, batch[1]), retain_graph=True)
        self.manual_backward(logits.square().mean(), inputs=list(self.body[:5].parameters()))
        if batch_idx:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Closure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.5))
            return loss

        optimizer = self.optimizers()
        optimizer.step(closure)


class Decides(Manual):
    """Every rank must see all gradients and weights: to skip, to scale, to climb and to average."""

    def __init__(self):
        super().__init__()
        self.seen = {}
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def on_train_start(self):
        self.average = [p.detach().clone() for p in self.parameters()]

    def loss(self, batch):
        logits = self(batch[0]) / self.temperature
        return F.cross_entropy(logits, batch[1]) + (logits * self.body[3].up.bias.detach()[:1]).mean()

    def training_step(self, batch, batch_idx):
        optimizer, weights = self.optimizers(), list(self.parameters())
        self.manual_backward(self.loss(batch) + (self.body[-1].down.bias.sum() * torch.inf if batch_idx == 1 else 0))
        if not all(p.grad.isfinite().all() for p in weights):
            return optimizer.zero_grad()
        norm = torch.stack([p.grad.norm() for p in weights]).norm()
        with torch.no_grad():
            climbs = [p.grad * 0.1 / norm for p in weights]
            for p, climb in zip(weights, climbs):
                p.add_(climb)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        for p, climb in zip(weights, climbs):
            p.data -= climb
        if self.trainer.is_global_zero:
            self.seen[NOTED + "largest"] = max(float(p.grad.abs().max()) for p in weights) + self.temperature.item()
            self.body[-2].up.bias.grad.mul_(3)
        optimizer.step()
        optimizer.zero_grad()
        for kept, p in zip(self.average, weights):
            kept.lerp_(p.detach(), 0.5)
        self.log_dict({"norm": norm, "temperature": self.temperature.detach()})
        self.log("average", sum(each.abs().sum() for each in self.average))
        return None


class ReadsItself(Tied):
    def training_step(self, dataloader_iter):
        first, _, _ = next(dataloader_iter)
        second = first if dataloader_iter.done else next(dataloader_iter)[0]
        return self.loss(first) + 0.5 * self.loss(second)

    def validation_step(self, dataloader_iter):
        self.log("val_loss", self.loss(next(dataloader_iter)[0]), batch_size=1)


class SeldomZeroes(Tied):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx == 2:
            optimizer.zero_grad()


class OwnBackward(Tied):
    def backward(self, loss):
        (0.3 * loss).backward(retain_graph=True)
        (0.2 * loss).backward()


class Rescaling(L.Callback):
    def on_before_backward(self, trainer, module, loss):
        loss.mul_(1 / (2 + trainer.global_step))


class StepsSeldom(Tied):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure) if batch_idx != 1 else closure()

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx != 2:
            optimizer.zero_grad()


CASES = {
    "gan": Case(Gan, table),
    "inpainting": Case(Inpaints, table),
    "two passes": Case(TwoPasses, table),
    "closure": Case(Closure, table),
    "decides": Case(Decides, table),
    "dataloader_iter": Case(ReadsItself, table),
    "zero_grad": Case(SeldomZeroes, table),
    "backward": Case(OwnBackward, table, trainer={"accumulate_grad_batches": 2}),
    "on_before_backward": Case(Tied, table, trainer={"callbacks": [Rescaling()]}),
    "optimizer_step": Case(StepsSeldom, table),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_matches_one_device(ranks, name):
    assert_order(ranks, CASES[name], SCHEDULED, schedule="1f1b")  # which puts the tied weight on two ranks


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gan", {"pipeline_parallel_size": 2}),
        ("two passes", {"pipeline_parallel_size": 2, "sharding": "optimizer"}),
        ("decides", {"pipeline_parallel_size": 2}),
        ("backward", {"pipeline_parallel_size": 2}),
    ],
)
@pytest.mark.slow
@pytest.mark.sample(2)
def test_matches_with_replicas(ranks, name, settings):
    assert_matches(ranks, 4, CASES[name], **settings)


def test_manual_optimization_with_replicas_alone(ranks):
    assert_matches(ranks, 2, CASES["closure"], pipeline_parallel_size=1)


def wide(width, rows, index):
    return torch.randn(rows, width)


def test_ranks_without_a_part_of_the_model_stay_idle(ranks):
    assert "2 of 3 pipeline ranks stay idle" in assert_matches(ranks, 3, Case(BoringModel, partial(wide, 32))).warnings


class Generates(Classifier):
    def validation_step(self, batch, batch_idx):
        x = batch[0]
        for _ in range(6):
            x = self.body(x).tanh()
        self.log("end", x.square().mean())


def test_a_step_may_pass_the_stages_again_and_again(ranks):
    assert_matches(ranks, 2, Case(Generates, table))
