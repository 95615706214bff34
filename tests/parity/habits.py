"""More habits of ordinary code: changing paths, shared state, writes in place, custom functions, odd arguments."""

import copy
import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.parity.case import Base, Case
from tests.parity.plain import CLASSES, VOCAB, WIDTH, Residual, images, residuals, table, tokens

CASES = {}


def case(batch=table, **options):
    def register(module):
        CASES[module.__name__] = Case(module, batch, **options)
        return module

    return register


class Classifier(Base):
    block, depth = Residual, 8

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.block() for _ in range(self.depth))
        self.head = nn.Linear(WIDTH, CLASSES)

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def loss(self, batch):
        return F.cross_entropy(self.head(self.features(batch[0])), batch[1])


@case()
class LayerDrop(Classifier):
    """Skips other blocks at every step, the first included."""

    def features(self, x):
        for index, block in enumerate(self.blocks):
            if (index + self.global_step) % 3:
                x = block(x)
        return x


@case()
class LateAuxiliaryLoss(Classifier):
    """From the third step on, it reads an early activation, an early weight and a head that was unused."""

    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(WIDTH, CLASSES)

    def loss(self, batch):
        hidden = list(itertools.accumulate(self.blocks, lambda x, block: block(x), initial=batch[0]))
        loss = F.cross_entropy(self.head(hidden[-1]), batch[1])
        if self.global_step >= 2:
            loss = loss + F.cross_entropy(self.auxiliary(hidden[1]), batch[1])
            loss = loss + (self.blocks[0].up.weight[:CLASSES] * self.head.weight).square().mean()
        return loss


@case()
class GrowingLoop(Classifier):
    """Goes through the blocks once, twice or three times, and once backwards."""

    def features(self, x):
        for _ in range(1 + self.global_step % 3):
            for block in reversed(self.blocks) if self.global_step == 4 else self.blocks:
                x = 0.8 * block(x)
        return x


@case(rows_interact=True)
class BranchOnData(Classifier):
    """Each microbatch takes a way of its own."""

    def features(self, x):
        for block in self.blocks:
            x = block(x)
            if x[0, 0] > 0.3:
                x = self.blocks[0](x) / float(x.detach().abs().max())
        return x


TERMS = []


@case()
class GlobalTerms(Classifier):
    def loss(self, batch):
        TERMS.clear()
        x = self.blocks[0](batch[0])
        TERMS.append(x.mean())
        return self.head(self.features(x)).square().mean() + TERMS[0]


@case()
class WeightPenalty(Classifier):
    def loss(self, batch):
        return super().loss(batch) + 1e-2 * sum(parameter.square().sum() for parameter in self.parameters())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 8), nn.ModuleList(Residual() for _ in range(8))

    def forward(self, x):
        weight, choice = self.gate(x).softmax(1).max(1)
        out = torch.zeros(len(x), WIDTH, device=x.device)
        for index, expert in enumerate(self.experts):
            if (chosen := choice == index).any():
                out[chosen] += weight[chosen, None] * expert(x[chosen])
        return out


@case(rows_interact=True)  # no unit holds all experts, so their shapes need all rows
class SparseExperts(Base):
    """Experts on different stages, of which a microbatch uses some, fill one preallocated tensor."""

    def __init__(self):
        super().__init__()
        self.body, self.mixture, self.head = residuals(6), Experts(), nn.Linear(WIDTH, CLASSES)

    def loss(self, batch):
        return F.cross_entropy(self.head(self.mixture(self.body(batch[0]))), batch[1])


@case()
class WritesInPlace(Classifier):
    def features(self, x):
        total, slots = torch.zeros(len(x), WIDTH, device=x.device), torch.zeros(len(x), 8, WIDTH, device=x.device)
        last = slots[:, -1]
        for index, block in enumerate(self.blocks):
            x = block(x.clone())
            x *= 0.9
            x[:, 0].add_(0.1)
            total += x
            slots[:, index].copy_(x)
        return (total + slots.sum(1) + last).unsqueeze_(0).squeeze_(0) / 16


@case()
class WritesToSlices(Classifier):
    """Python takes each view before it calls the block, so a cut falls between the view and the write."""

    def features(self, x):
        slots = torch.zeros(len(x), 8, WIDTH, device=x.device)
        for index, block in enumerate(self.blocks):
            slots[:, index] += block(x)
            slots[:, index - 1][:, :4].copy_(x[:, 4:8])
            x = slots[:, index].clone()
        return slots.mean(1)


@case()
class HookedFeatures(Classifier):
    """Permanent hooks fill a dict and a list of the module, and the step empties the list at its end."""

    def __init__(self):
        super().__init__()
        self.named, self.listed = {}, []
        self.blocks[1].register_forward_hook(lambda module, args, out: self.named.update(early=out))
        for block in self.blocks:
            block.up.register_forward_hook(lambda module, args, out: self.listed.append(out.abs().mean()))

    def loss(self, batch):
        loss = super().loss(batch) + self.named["early"].square().mean() + sum(self.listed)
        self.listed.clear()
        return loss


@case()
class TemporaryHooks(Classifier):
    def loss(self, batch):
        seen = []
        hooks = [block.register_forward_pre_hook(lambda _, args: seen.append(args[0])) for block in self.blocks]
        loss = super().loss(batch)
        for hook in hooks:
            hook.remove()
        return loss + sum(x.square().mean() for x in seen) / len(seen)


class Reporting(Residual):
    def forward(self, x, context):
        y = super().forward(x + 0.1 * context.memory)
        context.memory = y
        context.terms.append(y.square().mean())
        return y


@case()
class SharedContext(Classifier):
    block = Reporting

    def loss(self, batch):
        x, context = batch[0], SimpleNamespace(memory=0, terms=[])
        for block in self.blocks:
            x = block(x, context)
        return F.cross_entropy(self.head(x), batch[1]) + 0.05 * sum(context.terms)


class Stacking(Residual):
    def forward(self, stack):
        stack.append(super().forward(stack[-1] + 0.1 * stack[0]))


@case()
class MutatedList(Classifier):
    block = Stacking

    def features(self, x):
        stack = [x]
        for block in self.blocks:
            block(stack)
        return stack[-1]


class Measuring(Residual):
    def forward(self, x):
        self.size = x.detach().abs().mean().item()
        return super().forward(x)


@case()
class NumberLeftBehind(Classifier):
    block = Measuring

    def loss(self, batch):
        loss = super().loss(batch)
        self.log("size", sum(getattr(block, "size", 0.0) for block in self.blocks), on_step=False, on_epoch=True)
        return loss


class Gated(Residual):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        self.penalty = (self.gate * x).square().mean()
        return super().forward(x)


@case()
class PenaltyIsOnlyGradient(Classifier):
    def __init__(self):
        super().__init__()
        self.blocks[1] = Gated()

    def loss(self, batch):
        return super().loss(batch) + self.blocks[1].penalty


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


reverse = Reverse.apply


@case()
class CustomFunction(Classifier):
    def features(self, x):
        for block in self.blocks:
            x = reverse(block(x), 0.9)
        return x + (x.round() - x).detach() * 0


@case()
class ReentrantCheckpoint(Classifier):
    def features(self, x):
        x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = checkpoint(block, x, use_reentrant=True)
        return x


@case()
class ReentrantSegments(Classifier):
    def features(self, x):
        return checkpoint_sequential(list(self.blocks[1:]), 7, self.blocks[0](x), use_reentrant=True)


@case()
class CheckpointOverCuts(Classifier):
    def features(self, x):
        def half(x, blocks):
            for block in blocks:
                x = block(x.tanh()) + 0.1 * x
            return x

        x = checkpoint(half, x, self.blocks[:3], use_reentrant=False)
        return checkpoint(half, x, self.blocks[3:], use_reentrant=False)


@dataclass
class Bundle:
    x: torch.Tensor
    note: str
    extra: object = None


class Bundled(Residual):
    def forward(self, ids, bundle, nothing, mask, mode, *, nested, untouched):
        assert (nothing, mode, bundle.note, ids.dtype, mask.dtype) == (None, "mode", "note", torch.int64, torch.bool)
        x = super().forward(bundle.x) + 0.1 * nested["inner"][0] * mask + 0.01 * ids
        return x.argmax(1, True), Bundle(x, "note"), x.detach() > -9, {"inner": [x.tanh()]}, untouched


@case()
class OddArguments(Classifier):
    block = Bundled

    def features(self, x):
        ids, bundle, mask, nested, untouched = x.argmax(1, True), Bundle(x, "note"), x > 0, {"inner": [x]}, x * 2
        for block in self.blocks:
            ids, bundle, mask, nested, untouched = block(
                ids, bundle, None, mask, "mode", nested=nested, untouched=untouched
            )
        return bundle.x + untouched


@case(images)
class Strides(Base):
    """Transposed and channels-last activations cross the cuts, and the last stage only sums one."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(8))
        self.head = nn.Linear(1, CLASSES)

    def loss(self, batch):
        x = batch[0]
        for index, conv in enumerate(self.convs):
            x = x + conv(x).tanh()
            x = x.transpose(2, 3) if index % 2 else x.contiguous(memory_format=torch.channels_last)
        return F.cross_entropy(self.head(x.sum((1, 2, 3))[:, None] / 768), batch[1])


@case(tokens, rows_interact=True)  # packed sequences have no batch dimension
class Recurrent(Base):
    """LSTM layers, packed sequences, a weight-normed layer and a sparse embedding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, sparse=True)
        self.layers = nn.ModuleList(kind(WIDTH, WIDTH, batch_first=True) for kind in [nn.LSTM, nn.GRU] * 3)
        self.project = nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, VOCAB))

    def loss(self, batch):
        lengths = 2 + batch[:, 0].cpu() % 4
        x = nn.utils.rnn.pack_padded_sequence(self.embed(batch), lengths, batch_first=True, enforce_sorted=False)
        for layer in self.layers:
            x, _ = layer(x)
        x, _ = nn.utils.rnn.pad_packed_sequence(x, batch_first=True)
        return F.cross_entropy(self.head(self.project(x.sum(1))), batch[:, -1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


@case(tokens)
class TorchTransformer(Base):
    """Padding masks and positions that differ by row, and a head tied through `.T` with a bias of its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(32, WIDTH)
        self.model = nn.Transformer(WIDTH, 2, 4, 4, 32, dropout=0.0, batch_first=True)
        self.bias = nn.Parameter(torch.zeros(VOCAB))

    def loss(self, batch):
        places = torch.arange(batch.shape[1], device=self.device)
        padding = places >= 3 + batch[:, :1] % 3
        source = self.embed(batch) + self.position(places + batch[:, :1] % 7)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        x = self.model(source, self.embed(batch.flip(1)), **masks)
        return F.cross_entropy((x @ self.embed.weight.T / 8 + self.bias).flatten(0, 1), batch.flatten())


@case()
class BareParameters(Base):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 8 for _ in range(9))
        self.scale = nn.Parameter(torch.tensor(1.0))

    def loss(self, batch):
        x = batch[0].to(next(self.parameters()).device)
        for weight in self.weights:
            x = x + (x @ weight).tanh()
        return F.cross_entropy(x[:, :CLASSES] * self.scale.exp(), batch[1])


class Encoding(Residual):
    def encode(self, x):
        return self.down(self.up(x).relu()) + x


@case()
class MethodCalls(Classifier):
    """Blocks are used through `forward` and other methods, and never called."""

    block = Encoding

    def features(self, x):
        for index, block in enumerate(self.blocks):
            x = block.encode(x) if index % 2 else block.forward(x)
        return x


class Borrowing(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source, self.bias = [source], nn.Parameter(torch.zeros(CLASSES))

    def forward(self, x):
        return F.linear(x, self.source[0].up.weight[:CLASSES], self.bias)


@case()
class HiddenTie(Classifier):
    def __init__(self):
        super().__init__()
        self.head = Borrowing(self.blocks[0])


@case(rows_interact=True, is_serial=True)
class PseudoLabels(Classifier):
    """Switches to eval mode, inference mode and autocast midway, which other microbatches must not notice."""

    @staticmethod
    def block():
        return nn.Sequential(Residual(), nn.BatchNorm1d(WIDTH, momentum=0.0))

    def training_step(self, batch, batch_idx):
        self.eval()
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            target = self.head(self.features(batch[0].flip(1))).softmax(1)
        self.train()
        return F.cross_entropy(self.head(self.features(batch[0])), target.clone())


@case(rows_interact=True, is_serial=True)
class RunningCenter(Classifier):
    """A buffer and a queue that the end of each step reads and updates."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(CLASSES))
        self.register_buffer("queue", torch.zeros(8, CLASSES))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def training_step(self, batch, batch_idx):
        logits = self.head(self.features(batch[0]))
        loss = F.cross_entropy(logits - self.center + self.queue.clone().mean(0), batch[1])
        with torch.no_grad():
            self.center = 0.9 * self.center + 0.1 * logits.mean(0)
            start = int(self.pointer)
            self.queue.data[start : start + len(logits)] = logits
            self.pointer.fill_((start + len(logits)) % 8)
        return loss


@case(one_replica=True)
class Tallies(Classifier):
    """Sums and lists that the step adds to, NumPy, and things that only rank 0 does."""

    def on_validation_epoch_start(self):
        self.total, self.right, self.rows, self.hidden = torch.zeros((), device=self.device), 0, [], []

    def validation_step(self, batch, batch_idx):
        self.hidden.append(self.blocks[0](batch[0]))
        logits = self.head(self.features(batch[0]))
        self.total += F.cross_entropy(logits, batch[1], reduction="sum")
        self.right += (logits.argmax(1) == batch[1]).sum()
        self.rows.extend(np.square(logits.cpu().numpy()).sum(1))

    def on_validation_epoch_end(self):
        order = torch.arange(len(self.rows))
        self.log_dict({"total": self.total, "right": self.right.float(), "rows": float(np.dot(self.rows, order))})
        self.log("hidden", torch.cat(self.hidden).sum(1).cpu() @ order.float())

    def training_step(self, batch, batch_idx):
        logits = self.head(self.features(batch[0]))
        loss, spread = F.cross_entropy(logits, batch[1]), logits.std()
        if self.trainer.is_global_zero:
            self.last_message = f"{loss.item():.3f} {spread.detach().cpu().numpy()}"
        return loss


@case(one_replica=True)
class RankZeroLogger(Classifier):
    """Rank 0 alone reads an early and a late activation, as an image logger does."""

    def validation_step(self, batch, batch_idx):
        early = self.blocks[0](batch[0])
        logits = self.head(self.features(early))
        if self.trainer.is_global_zero and batch_idx == 0:
            self.seen += float(np.abs(early.detach().cpu().numpy()).sum()) + sum(logits[:, 0].tolist())

    def on_validation_epoch_start(self):
        self.seen = 0.0

    def on_validation_epoch_end(self):
        self.log("seen", self.trainer.strategy.broadcast(self.seen))


def leaky(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x > 0, x, 0.5 * x)


@case()
class Scripted(Classifier):
    """TorchScript as a block, as a module without weights, and as a function."""

    def __init__(self):
        super().__init__()
        self.blocks[2], self.squash = torch.jit.script(self.blocks[2]), torch.jit.script(nn.Tanh())
        self.leaky = torch.jit.script(leaky)

    def features(self, x):
        for block in self.blocks:
            x = self.leaky(block(x))
        return self.squash(x)


class Codebook(Residual):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.codes.data.mul_(0.5).add_(x.detach().mean(0))
        return super().forward(x) - 0.1 * self.codes.clone()


@case(rows_interact=True)
class UpdatesItsOwnWeight(Classifier):
    block = Codebook


@case()
class CaughtError(Classifier):
    def features(self, x):
        x = super().features(x)
        try:
            return torch.linalg.cholesky(-x.square().sum().reshape(1, 1)) * x
        except torch.linalg.LinAlgError:
            return x / 2


class Posterior(nn.Module):
    def __init__(self):
        super().__init__()
        self.moments = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        mean, spread = self.moments(x).chunk(2, 1)
        return torch.distributions.Normal(mean, F.softplus(spread) + 0.1)


@case()
class Variational(Base):
    """A unit returns a distribution, which is used on both sides of later cuts."""

    def __init__(self):
        super().__init__()
        self.encoder, self.posterior, self.decoder = residuals(3), Posterior(), residuals(5)

    def loss(self, batch):
        posterior = self.posterior(self.encoder(batch[0]))
        decoded = self.decoder(posterior.mean + posterior.stddev * batch[0].flip(1))
        prior = torch.distributions.Normal(0.0, 1.0)
        return F.mse_loss(decoded, batch[0]) + 0.1 * torch.distributions.kl_divergence(posterior, prior).mean()


@case()
class LossBeforeMonitor(Classifier):
    """The loss is made halfway, and the stages after it only watch."""

    def __init__(self):
        super().__init__()
        self.monitor = copy.deepcopy(residuals(12)).requires_grad_(False)

    def loss(self, batch):
        loss = super().loss(batch)
        self.log("monitor", self.monitor(batch[0]).mean(), on_step=False, on_epoch=True)
        return loss


@case()
class Unfreezing(Classifier):
    def on_train_epoch_start(self):
        self.blocks[:6].requires_grad_(self.current_epoch > 0)


@case()
class Warmup(Classifier):
    """Scales by a number that it works out at the start of the step and keeps in an attribute."""

    def loss(self, batch):
        self.row_scale = 1 + batch[0][:, :1].abs()
        self.first = self.blocks[0](batch[0])
        return F.cross_entropy(self.head(self.features(self.first) / self.row_scale + self.first), batch[1])


@case()
class CompiledBlocks(Classifier):
    def __init__(self):
        super().__init__()
        for block in self.blocks[:4]:
            block.compile(backend="aot_eager", dynamic=True, fullgraph=True)
        for index in range(4, 8):
            self.blocks[index] = torch.compile(self.blocks[index], backend="aot_eager", dynamic=True)


@case()
class CompiledWhole(Base):
    def __init__(self):
        super().__init__()
        self.model = torch.compile(nn.Sequential(*residuals(), nn.Linear(WIDTH, CLASSES)), backend="aot_eager")
        self.criterion = torch.compile(lambda x, y: F.cross_entropy(x * 2, y), backend="aot_eager")

    def loss(self, batch):
        return self.criterion(self.model(batch[0]), batch[1])
