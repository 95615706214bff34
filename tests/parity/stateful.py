"""Steps that keep state in the module, where one microbatch could meet what another left."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.parity.case import Base, Case
from tests.parity.habits import Classifier
from tests.parity.plain import CLASSES, VOCAB, WIDTH, Residual, residuals, table, tokens

CASES = {}


def case(batch=table, rows_interact=True, **options):

    def register(module):
        CASES[module.__name__] = Case(module, batch, rows_interact=rows_interact, **options)
        return module

    return register


def log_mean(module, name, value):
    module.log(name, value, on_step=False, on_epoch=True, batch_size=4)


@case()
class FlagAttribute(Classifier):
    """A flag that the first microbatch leaves at its initial value."""

    def __init__(self):
        super().__init__()
        self.flipped = False

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.flipped = self.current_epoch > 0 and bool(x[0, 0] > x[1, 0])
        logits = self.head(self.features(x.flip(0) if self.flipped else x))
        return F.cross_entropy(logits, y.flip(0) if self.flipped else y)


@case(rows_interact=False)
class RowsAttribute(Classifier):
    def loss(self, batch):
        self.rows = len(batch[0])
        return F.cross_entropy(self.head(self.features(batch[0])), batch[1], reduction="sum") / self.rows


@case()
class LateMixup(Classifier):
    def training_step(self, batch, batch_idx):
        x, y = batch
        if self.current_epoch == 0:
            return self.loss(batch)
        self.target = 0.7 * F.one_hot(y, CLASSES) + 0.3 * F.one_hot(y.roll(1), CLASSES)
        return F.cross_entropy(self.head(self.features(0.7 * x + 0.3 * x.roll(1, 0))), self.target)


@case(is_serial=True)
class RunningScaler(Base):
    def __init__(self):
        super().__init__()
        self.body = residuals()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def loss(self, batch):
        x = batch[0]
        if self.training:
            self.mean.lerp_(x.mean(0), 0.3)
        return F.mse_loss(self.body(x - self.mean) + self.mean, x.flip(1))


@case()
class RunningScalerAssigned(RunningScaler):
    def loss(self, batch):
        x = batch[0]
        if self.training:
            self.mean = 0.7 * self.mean + 0.3 * x.mean(0)
        return F.mse_loss(self.body(x - self.mean) + self.mean, x.flip(1))


@case(is_serial=True)
class ClassCounts(Classifier):
    """Counts the classes at the start of the step, and adjusts the logits by them at its end."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.ones(CLASSES))

    def training_step(self, batch, batch_idx):
        self.counts += torch.bincount(batch[1], minlength=CLASSES)
        return F.cross_entropy(self.head(self.features(batch[0])) + self.counts.log(), batch[1])


@case()
class CounterAtEnd(Classifier):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def training_step(self, batch, batch_idx):
        beta = min(1.0, self.steps / 8)
        h = self.features(batch[0])
        loss = F.cross_entropy(self.head(h), batch[1]) + beta * h.square().mean()
        self.steps += 1
        return loss


@case(is_serial=True)
class SimSiam(Base):
    def __init__(self):
        super().__init__()
        self.enc = residuals(6)
        self.proj = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        self.bn = nn.BatchNorm1d(WIDTH, affine=False)
        self.pred = Residual()

    def loss(self, batch):
        z1 = self.bn(self.proj(self.enc(batch[0])))
        p1 = self.pred(z1)
        z2 = self.bn(self.proj(self.enc(batch[0].flip(1))))
        p2 = self.pred(z2)
        return -(F.cosine_similarity(p1, z2.detach()) + F.cosine_similarity(p2, z1.detach())).mean()


@case(tokens)
class MaskedLM(Base):
    def __init__(self):
        super().__init__()
        self.e, self.body, self.head = (nn.Embedding(VOCAB, WIDTH), residuals(), nn.Linear(WIDTH, VOCAB))

    def loss(self, batch):
        ids = batch.clone()
        labels = batch.clone()
        g = torch.Generator().manual_seed(int(batch.sum()))
        m = torch.bernoulli(torch.full(batch.shape, 0.5), generator=g).bool()
        labels[~m] = -100
        ids[m] = 0
        r = torch.bernoulli(torch.full(batch.shape, 0.2), generator=g).bool() & m
        ids[r] = torch.randint(VOCAB, batch.shape, generator=g)[r].to(ids.device)
        return F.cross_entropy(self.head(self.body(self.e(ids))).transpose(1, 2), labels)


class Logs(Residual):
    def forward(self, x):
        y = super().forward(x)
        self.report(y.detach().std())
        return y


@case()
class BlockLogs(Classifier):
    block = Logs

    def __init__(self):
        super().__init__()
        for i, block in enumerate(self.blocks):
            block.report = lambda v, i=i: log_mean(self, f"std{i}", v)


@case()
class HookLogsItem(Classifier):
    def __init__(self):
        super().__init__()
        for i, block in enumerate(self.blocks):
            block.register_forward_hook(lambda m, a, out, i=i: log_mean(self, f"std{i}", out.std().item()))


@case()
class HookCollectsFloats(Classifier):
    def __init__(self):
        super().__init__()
        self.stats = {}
        for i, block in enumerate(self.blocks):
            block.register_forward_hook(lambda m, a, out, i=i: self.stats.update({i: out.std().item()}))

    def loss(self, batch):
        loss = super().loss(batch)
        log_mean(self, "std", sum(self.stats.values()))
        return loss


class LIF(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(WIDTH, WIDTH)
        self.v = 0.0

    def forward(self, x):
        self.v = 0.5 * self.v + self.fc(x)
        return self.v.tanh()


@case()
class Spiking(Classifier):
    block = LIF

    def features(self, x):
        for block in self.blocks:
            block.v = 0.0
        return sum(Classifier.features(self, x) for _ in range(2))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0
        self.register_buffer("freq", torch.rand(WIDTH), persistent=False)
        self.register_buffer("cos", None, persistent=False)

    def forward(self, x):
        if x.shape[1] > self.n:
            self.n = x.shape[1]
            self.cos = torch.outer(torch.arange(self.n).type_as(x), self.freq).cos()
        return x * self.cos[: x.shape[1]]


class Rot(Residual):
    def __init__(self, r):
        super().__init__()
        self.r = r

    def forward(self, x):
        return x + 0.3 * super().forward(self.r(x))


@case(tokens)
class SharedRotaryCache(MaskedLM):
    def __init__(self):
        super().__init__()
        r = Rotary()
        self.body = nn.Sequential(*(Rot(r) for _ in range(8)))

    def loss(self, batch):
        return F.cross_entropy(self.head(self.body(self.e(batch))).transpose(1, 2), batch.roll(1, 1))


@case(tokens)
class OwnRotaryCache(SharedRotaryCache):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(Rot(Rotary()) for _ in range(8)))


@case()
class LegacyVariable(Classifier):
    def features(self, x):
        h = self.blocks[0](x)
        d = torch.autograd.Variable(h.data, requires_grad=False)
        return super().features(h) + 0.1 * d


@case(is_serial=True)
class BestSoFar(Classifier):
    def __init__(self):
        super().__init__()
        self.hist = []
        self.total = 0.0
        self.last = None

    def training_step(self, batch, batch_idx):
        self.hist.append(batch[1])
        out = self.head(self.features(batch[0]))
        loss = F.cross_entropy(out, self.hist[-1])
        self.total += loss
        self.last = out
        return loss

    def on_train_epoch_end(self):
        self.log("t", self.total)
        self.log("o", self.last.sum())
        self.total = 0.0


@case()
class InferenceDecorator(Classifier):
    @torch.inference_mode()
    def validation_step(self, batch, batch_idx):
        x, slots = (batch[0], torch.zeros(8, len(batch[0]), WIDTH))
        for j, block in enumerate(self.blocks):
            x = block(x)
            slots[j][:] = x
        self.log("val", slots.square().mean())


class Fills(Residual):
    def forward(self, x, cache):
        y = super().forward(x)
        if cache is None:
            return y
        cache[:] = 0.5 * cache + y
        return x + 0.1 * cache


@case()
class InferenceCache(Classifier):
    block = Fills

    def features(self, x, cache=None):
        for block in self.blocks:
            x = block(x, cache)
        return x

    @torch.inference_mode()
    def validation_step(self, batch, batch_idx):
        self.log("val", self.features(batch[0], torch.zeros_like(batch[0])).square().mean())


class Running(Residual):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(WIDTH)

    def forward(self, x):
        if self.training:
            self.scale = 0.5 * self.scale.to(x.device) + 0.5 * x.detach().abs().mean(0)
        return super().forward(x) / (1 + self.scale.to(x.device))


@case(is_serial=True)
class PlainTensorStat(Classifier):
    block = Running


@case(is_serial=True)
class PeriodicEval(Classifier):
    """From the second epoch on, pseudo-labels in eval mode."""

    block = staticmethod(lambda: nn.Sequential(Residual(), nn.BatchNorm1d(WIDTH, momentum=0.0)))

    def training_step(self, batch, batch_idx):
        y = batch[1]
        if self.current_epoch > 0:
            self.eval()
            with torch.no_grad():
                y = self.head(self.features(batch[0].flip(1))).softmax(1)
            self.train()
        return F.cross_entropy(self.head(self.features(batch[0])), y)
