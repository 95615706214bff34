"""Hooks, and lines after `fit`, that use the whole model. They leave figures in `seen`."""

import copy
import io
import tempfile

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

from tests.parity.case import NOTED, Base, Case
from tests.parity.plain import CLASSES, VOCAB, WIDTH, residuals, table, tokens

PROMPT = torch.linspace(-1, 1, 4 * WIDTH).view(4, WIDTH)


def total(tensors):
    return sum(each.detach().double().abs().sum() for each in tensors)


def reloaded(item):
    torch.save(item, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


class Net(Base):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*residuals(4), nn.Linear(WIDTH, CLASSES))
        self.seen = {}

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def note(self, name, value):
        self.seen[NOTED + name] = self.seen.get(NOTED + name, 0) + float(value)

    def sample(self):
        return self(PROMPT.to(self.device, self.dtype)).square().sum()


class Samples(Net):
    """Rank 0 alone calls the model and a part of it, and takes a gradient through it."""

    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            self.note("sample", self.sample())
            self.note("part", self.net[-1](PROMPT.to(self.device)).sum())

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            prompt = PROMPT.to(self.device, copy=True).requires_grad_()
            self.note("saliency", total(torch.autograd.grad(self(prompt).square().sum(), [prompt, *self.parameters()])))


class Watches(Net):
    def on_before_optimizer_step(self, optimizer):
        self.log("weight_norm", sum(p.detach().square().sum() for p in self.parameters()).sqrt())
        self.log("largest_gradient", max(p.grad.abs().max() for p in self.parameters()))
        self.log("gradient_norm", nn.utils.get_total_norm([p.grad for p in self.parameters()]))
        if self.trainer.is_global_zero:
            self.note("median", torch.cat([p.grad.flatten() for p in self.parameters()]).median())
            self.note("numpy", sum(p.detach().cpu().numpy().std() for p in self.parameters()))
            self.note("row", sum(self.net[-1].weight[1].tolist()))


class KeepsArrays(Net):
    """What the script still has of an earlier read must not stand in for a later one."""

    def on_train_epoch_end(self):
        self.arrays = [p.detach().cpu().numpy() for p in self.parameters()]
        self.note("sum", sum(abs(each).sum() for each in self.arrays))
        self.note("text", "held" not in repr(self.state_dict()))


class Reinitializes(Net):
    """Torch's initializers skip a tensor that says `is_meta`, and would leave the generators out of step."""

    def on_train_epoch_start(self):
        torch.manual_seed(self.current_epoch)
        for part in (part for part in self.modules() if isinstance(part, nn.Linear)):
            nn.init.orthogonal_(part.weight, 0.3)
            nn.init.trunc_normal_(part.bias, std=0.1)


class ReadsInBackward(Net):
    def backward(self, loss):
        loss.backward()
        largest = max(p.grad.norm() for p in self.parameters())
        for p in self.parameters():
            p.grad.div_(largest)


class Consolidates(Net):
    """It takes gradients in a hook, and the next epoch's penalty is made of them."""

    def on_train_epoch_end(self):
        self.zero_grad()
        self.sample().backward()
        self.anchors = [(p.grad.square() / 100, p.detach().clone()) for p in self.parameters()]
        self.zero_grad()

    def loss(self, batch):
        pairs = zip(self.parameters(), getattr(self, "anchors", ()))
        return super().loss(batch) + sum((weight * (p - old) ** 2).sum() for p, (weight, old) in pairs)


class SkipsBadGradients(Net):
    def loss(self, batch):
        is_spoiled = self.training and self.trainer.fit_loop.epoch_loop.total_batch_idx in (1, 3)
        return super().loss(batch) + ((self.net[-1].bias.sum() * 0).sqrt() if is_spoiled else 0)

    def on_after_backward(self):
        if not all(p.grad.isfinite().all() for p in self.parameters() if p.grad is not None):
            self.zero_grad()


class WritesBack(Net):
    """Statistics over all layers go back into each, in every way to write."""

    def on_before_optimizer_step(self, optimizer):
        mean = torch.stack([p.grad.abs().mean() for p in self.parameters()]).mean()
        for p in self.parameters():
            p.grad.clamp_(-3 * mean, 3 * mean)
        self.net[0].up.weight.grad = self.net[3].up.weight.grad * 0.5
        nn.utils.clip_grad_norm_(self.parameters(), 0.3)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        threshold = torch.cat([p.abs().flatten() for p in self.parameters()]).quantile(0.05)
        for index, p in enumerate(self.parameters()):
            if index % 3 == 0:
                p[p.abs() < threshold] = 0
            elif index % 3 == 1:
                p.data = p.data * (p.abs() >= threshold)
            else:
                p.data[0].mul_(0.99)
        self.net[3].down.bias.copy_(self.net[0].down.bias)


class WritesAlone(Net):
    """Rank 0 alone changes weights, gradients and flags of all stages."""

    def on_before_optimizer_step(self, optimizer):
        if self.trainer.is_global_zero:
            self.net[-1].weight.grad.mul_(2)
            self.net[3].up.weight.grad = None

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.load_state_dict({name: value * 0.9 for name, value in self.state_dict().items()})
            self.net[2].up.bias.data = torch.full((32,), 0.1, device=self.device)
            self.net[3].down.bias.requires_grad_(False)
            self.note("sample", self.sample())


class WritesMore(Net):
    """Rank 0 adds changes of its own to those that all ranks make to the same tensors."""

    def on_before_optimizer_step(self, optimizer):
        for part in (self.net[0].up, self.net[-1]):
            part.weight.grad = part.weight.grad * 2
            part.bias.grad.mul_(2)
            if self.trainer.is_global_zero:
                part.weight.grad.mul_(0.25)
                part.bias.grad.mul_(0.25)
        bias = self.net[-1].bias
        bias.grad = given = torch.ones(bias.shape, device=self.device)
        if self.trainer.is_global_zero:
            bias.grad.mul_(given.sum() / 10)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for part in (self.net[0].up, self.net[-1]):
            if self.trainer.is_global_zero:
                part.weight.mul_(0.9)
            part.weight.add_(0.01)
            part.bias.mul_(0.9 + self.global_rank)


class Lora(nn.Linear):
    """It merges its update into the weight for evaluation."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.a, self.b = nn.Parameter(torch.randn(2, WIDTH) / 4), nn.Parameter(torch.randn(WIDTH, 2) / 4)
        self.is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += (self.b @ self.a) * (-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) if self.is_merged else super().forward(x) + x @ self.a.T @ self.b.T


class MergesForEval(Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(Lora() for _ in range(4)), nn.Linear(WIDTH, CLASSES))

    def on_validation_model_train(self):
        self.train()


class Prunes(Net):
    def on_train_epoch_end(self):
        layers = [(part, "weight") for part in self.modules() if isinstance(part, nn.Linear)]
        prune.global_unstructured(layers, prune.L1Unstructured, amount=0.2)


class Rewinds(Net):
    """Weights take the memory of copies that other ranks hold, and training then changes both."""

    def on_train_start(self):
        self.kept = copy.deepcopy(self.net[0].up.weight), copy.deepcopy(self.net[3].up.weight)

    def on_train_epoch_end(self):
        self.note("kept", total(self.kept))
        self.net[3].up.weight.data, self.net[0].up.weight.data = (each.data for each in self.kept)


class Averages(Net):
    """A copy that the module has, which is validated, and two that it only refers to."""

    def __init__(self):
        super().__init__()
        self.kept = [AveragedModel(self.net)]

    def on_train_start(self):
        self.average = copy.deepcopy(self.net).requires_grad_(False)
        self.kept.append(AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.5)))
        self.shadow = {name: p.detach().clone() for name, p in self.net.named_parameters()}

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for kept, live in zip(self.average.parameters(), self.net.parameters()):
            kept.lerp_(live, 0.3)
        for each in self.kept:
            each.update_parameters(self.net)
        self.shadow = {name: 0.5 * self.shadow[name] + 0.5 * p for name, p in self.net.named_parameters()}

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            backup = [p.data for p in self.net.parameters()]
            for p, value in zip(self.net.parameters(), self.shadow.values()):
                p.data = value
            self.note("shadow", self.sample())
            for p, value in zip(self.net.parameters(), backup):
                p.data = value
            self.note("swa", total(self.kept[0].parameters()))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(getattr(self, "average", self.net)(batch[0]), batch[1]))
        if len(self.kept) > 1:
            self.log("ema_loss", F.cross_entropy(self.kept[1](batch[0]), batch[1]))


class Teaches(Net):
    """The step uses a teacher that follows the student, and a penalty on the distance from the first weights."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_fit_start(self):
        self.anchors = [p.detach().clone() for p in self.net.parameters()]

    def loss(self, batch):
        penalty = sum((p - anchor).square().sum() for p, anchor in zip(self.net.parameters(), self.anchors))
        return super().loss(batch) + F.mse_loss(self.net(batch[0]), self.teacher(batch[0] + 0.1)) + penalty

    def on_before_zero_grad(self, optimizer):
        for kept, live in zip(self.teacher.parameters(), self.net.parameters()):
            kept.data = 0.8 * kept.data + 0.2 * live.data


class LateHead(Net):
    def configure_optimizers(self):
        torch.manual_seed(3)
        self.net[-1] = nn.Linear(WIDTH, CLASSES)
        return super().configure_optimizers()


class Grows(Net):
    """A layer is replaced and another is inserted during the run."""

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            torch.manual_seed(3)
            self.net[-1] = head = nn.Linear(WIDTH, CLASSES).to(self.device)
            self.net.insert(1, block := residuals(1)[0].to(self.device))
            self.optimizers().add_param_group({"params": [*head.parameters(), *block.parameters()]})


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra, self.is_on = base.requires_grad_(False), nn.Linear(WIDTH, WIDTH), True

    def forward(self, x):
        return self.base(x) + self.extra(x) if self.is_on else self.base(x)


class DisablesAdapters(Net):
    """The step freezes weights for a second pass, which then reaches only the last bias."""

    def configure_optimizers(self):
        torch.manual_seed(3)
        for index in range(4):
            self.net[index] = Adapter(self.net[index])
        return super().configure_optimizers()

    def switch(self, is_on):
        for block in self.net[:-1]:
            block.is_on = is_on
            block.extra.requires_grad_(is_on)

    def loss(self, batch):
        output = self(batch[0])
        self.switch(False)
        self.net[-1].weight.requires_grad = False
        reference = self(batch[0])
        self.net[-1].weight.requires_grad = True
        self.switch(True)
        return F.cross_entropy(output, batch[1]) + F.mse_loss(output, reference)


class ListsOwnWeights(Net):
    """The last block is the dearest, so weights move after the optimizer is built."""

    def loss(self, batch):
        hidden = self.net[:-1](batch[0])
        return F.cross_entropy(self.net[-1](hidden[:, None].expand(-1, 400, -1)).mean(1), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if not p.is_meta], lr=0.05, momentum=0.9)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.embed, self.net, self.head = nn.Embedding(VOCAB, WIDTH), residuals(4), nn.Linear(WIDTH, VOCAB, bias=False)
        self.tie()

    def tie(self):
        self.head.weight = self.embed.weight

    def loss(self, batch):
        return F.cross_entropy(self.head(self.net(self.embed(batch) / 4)).transpose(1, 2), batch)


class TiedThroughData(Tied):
    def tie(self):
        self.head.weight.data = self.embed.weight.data


class Renormed(Tied):
    """The lookup rewrites rows, which the head then reads."""

    def tie(self):
        self.embed.max_norm = 2.0
        super().tie()


class Noisy(Tied):
    """Each rank draws its own numbers, and those of the first holder count. That is rank 0 after the first step."""

    def on_train_epoch_start(self):
        torch.manual_seed(5 + self.global_rank * self.current_epoch)
        self.head.reset_parameters()

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch.manual_seed(self.global_step + self.global_rank)
        self.embed.weight.add_(torch.randn(VOCAB, WIDTH).to(self.device), alpha=0.01)


def take_out(module):
    module.note("saved", total(reloaded(module.state_dict()).values()))
    module.note("pickled", reloaded(module.net)(PROMPT).sum())
    module.note("copied", copy.deepcopy(module).eval().sample())
    with tempfile.NamedTemporaryFile() as file:
        for method in ("script", "trace"):
            module.to_torchscript(file.name, method, PROMPT)
            module.note(method, torch.jit.load(file.name)(PROMPT).sum())
    module.load_state_dict({name: value * 0.5 for name, value in module.state_dict().items()})
    module.note("loaded", module.double().sample())
    module.note("saved again", total(reloaded(module.state_dict()).values()))


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Sequential(each, nn.BatchNorm1d(WIDTH)) for each in residuals(4)), self.net[-1])


def update_statistics(module):
    update_bn([PROMPT, PROMPT * 2], module)
    module.note("sample", module.eval().sample())
    module.note("buffers", total(reloaded(list(module.buffers()))))


ON_TABLES = (
    Samples, Watches, KeepsArrays, Reinitializes, ReadsInBackward, Consolidates, SkipsBadGradients, WritesBack,
    WritesAlone, WritesMore, MergesForEval, Prunes, Rewinds, Averages, Teaches, LateHead, Grows, DisablesAdapters,
    ListsOwnWeights,
)  # fmt: skip
CASES = {each.__name__: Case(each, table) for each in ON_TABLES} | {
    "Renormed": Case(Renormed, tokens, one_replica=True),
    "SkipsInWindow": Case(SkipsBadGradients, table, {"accumulate_grad_batches": 2}),
    "TiedThroughData": Case(TiedThroughData, tokens),
    "Noisy": Case(Noisy, tokens),
    "TakenOutByOne": Case(Net, table, after=take_out),
    "TakenOutByAll": Case(Net, table, after=take_out, is_after_on_all=True),
    "StatisticsByOne": Case(Normed, table, rows_interact=True, after=update_statistics),
    "StatisticsByAll": Case(Normed, table, rows_interact=True, after=update_statistics, is_after_on_all=True),
}
