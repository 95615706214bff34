"""Whatever batch dimensions a rule gives, the microbatches join to what eager execution gives, gradients too."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_pipe.capture.shapes import Shapes
from lightning_pipe.graph import rules
from lightning_pipe.graph.arguments import flatten
from lightning_pipe.graph.evaluate import join, kernel_of, rows_of, spans
from lightning_pipe.graph.ir import Spec
from lightning_pipe.graph.rules import BatchDim, Partial, batch_dims_of

aten = torch.ops.aten


class Draw:
    """Random sizes, which are often equal, so that a rule cannot be right by its shapes alone."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        torch.manual_seed(seed)
        self.a, self.b, self.c, self.d = (self.chance.choice([2, 4, 4, 6]) for _ in range(4))
        self.dim, self.other = self.chance.sample(range(-3, 0), 2)
        self.keep, self.reduction = self.chance.random() < 0.5, self.chance.choice(["none", "mean", "sum"])
        self.x, self.y = self(self.a, self.b, self.c), self(self.a, self.b, self.c)
        self.images, self.table = self(self.a, self.b, 4, 4), self(self.a, self.b)

    def __call__(self, *shape):
        return torch.randn(shape, dtype=torch.float64)

    def ids(self, high, *shape):
        return torch.randint(high, shape)

    def broadcast(self):
        return self(*[self.chance.choice([1, each]) for each in self.x.shape[self.chance.randrange(3) :]])

    def along(self):
        return self.ids(self.x.shape[self.dim], *self.x.shape)


def reduced(name, d):
    return getattr(torch, name)(d.x, d.dim, keepdim=d.keep)


def lost(name, d):
    return getattr(F, name)(d.x.sigmoid(), d.y.sigmoid(), reduction=d.reduction)


def put(d, index):
    place = (*[slice(None)] * (d.dim % 3), index)
    shape = d.x[place].shape[d.chance.randrange(3) :]
    d.x.clone()[place] = d(*[d.chance.choice([1, each, each]) for each in shape])


def attends(d):
    mask = d.chance.choice([None, d(d.a, 1, 4, 4), d(1, 1, 4, 4), d(4, 4)])
    return F.scaled_dot_product_attention(d.images, d.images.sin(), d.images.cos(), mask, is_causal=mask is None)


REDUCTIONS = "sum nansum mean amax amin max min argmax argmin var std var_mean std_mean prod logsumexp median mode"
ACTIVATIONS = "hardswish hardtanh hardsigmoid leaky_relu elu celu gelu silu mish softplus softshrink hardshrink relu"
PROGRAMS = {
    **{name: partial(reduced, name) for name in REDUCTIONS.split()},
    **{name: partial(lost, name) for name in sorted(rules.LOSSES)},
    "activations": lambda d: [getattr(F, name)(d.x) for name in (*ACTIVATIONS.split(), "logsigmoid")],
    "of all": lambda d: (d.x.sum(), d.x.mean(), d.x.max(), d.x.min(), d.x.var(), d.x.argmax(), d.x.median()),
    "of two": lambda d: (d.x.sum((d.dim, d.other), d.keep), d.x.mean((d.dim, d.other)), d.x.amax((d.dim, d.other))),
    "tests": lambda d: ((d.x > 1).any(d.dim), (d.x > -1).all(), d.x.relu().count_nonzero(d.dim), d.x.aminmax(dim=0)),
    "norms": lambda d: (d.x.norm(dim=d.dim), d.x.norm(), d.x.kthvalue(2, d.dim)),
    "broadcasts": lambda d: (d.x * d.broadcast(), d.x.where(d.broadcast() > 0, d.y), d.broadcast().expand_as(d.x)),
    "masks": lambda d: (d.x.masked_fill(d.broadcast() > 0, 2), d.x.clone().copy_(d.broadcast()), d.x.float()),
    "softmax": lambda d: (d.x.softmax(d.dim), d.x.log_softmax(d.other)),
    "scans": lambda d: [getattr(d.x, each)(d.dim) for each in ("cumsum", "cumprod", "cummax", "logcumsumexp")],
    "joins": lambda d: (torch.cat([d.x, d.y], d.dim), torch.stack([d.x, d.y], d.dim), torch.stack([d.x, d.y])),
    "splits": lambda d: (d.x.split(2, d.dim), d.x.split([1, d.x.shape[0] - 1]), d.x.unbind(d.dim), F.glu(d.x, d.dim)),
    "slices": lambda d: (d.x[1:], d.x[:, ::2], d.x[:, 1], d.x[0], d.x.select_scatter(d.y[0], 0, 1)),
    "scattered slice": lambda d: d.x.slice_scatter(d.y[:, 1:], 1, 1),
    "reorders": lambda d: (d.x.flip(d.dim), d.x.roll(1, d.dim), d.x.roll(1), d.x.sort(d.dim), d.x.topk(2, d.dim)),
    "gathers": lambda d: (d.x.gather(d.dim, d.along()), d.x.gather(2, d.ids(d.c, 2, 2, 2))),
    "scatters": lambda d: (d.x.scatter_add(d.dim, d.along(), d.y), d.x.scatter(d.dim, d.along(), 1)),
    "picks": lambda d: (d.x[d.ids(d.a, d.b)], d.x[:, d.ids(d.b, d.a, 2)], d.x.index_select(d.dim, d.ids(2, d.a))),
    "puts": lambda d: [put(d, index) for index in (torch.tensor([1, 0]), torch.tensor([[1], [0]]))],
    "embeds": lambda d: [F.embedding(d.ids(d.a, d.c, d.a), d.table, scale_grad_by_freq=each) for each in (False, True)],
    "permutes": lambda d: (d.table.t(), d.x.transpose(d.dim, d.other), d.x.permute(d.chance.sample(range(3), 3))),
    "reshapes": lambda d: (d.x.flatten(0, 1), d.x.view(d.b, -1), d.x.view(2, -1, 2), d.x.unsqueeze(d.dim).squeeze()),
    "repeats": lambda d: (d.x.repeat(1, 2, 1), d.x.repeat(2, 1, 1, 2), d.x.unfold(d.dim, 2, 2)),
    "factories": lambda d: (torch.zeros(d.a, d.b), d.x.new_ones(d.b, d.c), torch.full_like(d.x, 2)),
    "products": lambda d: (d.table @ d(d.b, d.c), d.x @ d(d.a, d.c, d.d), d.table @ d(d.b), d(d.a) @ d(d.a)),
    "affine": lambda d: [torch.addmm(d(*each), d.table, d(d.b, d.c)) for each in [(d.c,), (d.a, d.c), (1, d.c)]],
    "batched affine": lambda d: [d(*each).baddbmm(d.x, d(d.a, d.c, d.d)) for each in [(d.a, d.b, d.d), (d.b, 1)]],
    "likelihood": lambda d: F.nll_loss(d.table, d.ids(d.b, d.a), d(d.b), ignore_index=0, reduction=d.reduction),
    "pixel likelihood": lambda d: F.nll_loss(d.images, d.ids(d.b, d.a, 4, 4), ignore_index=0, reduction=d.reduction),
    "attention": attends,
    "layer norms": lambda d: (F.layer_norm(d.x, (d.b, d.c), d(d.b, d.c)), F.group_norm(d.images, 2, d(d.b), d(d.b))),
    "batch norms": lambda d: [F.batch_norm(d.x, d(d.b), d(d.b).exp(), d(d.b), training=each) for each in (True, False)],
    "pads": lambda d: (F.pad(d.x, (1, 0, 0, 1)), F.pad(d.x, (1, 1), "reflect"), F.pad(d.x, (1, 1), "replicate")),
    "triangles": lambda d: (d.x.tril(), d.x.triu(1), d.table.tril()),
    "convolutions": lambda d: (F.conv2d(d.images, d(d.c, d.b, 2, 2), d(d.c)), F.conv1d(d.x, d(d.d, d.b, 1))),
    "pools": lambda d: [pool(each, 2) for pool in (F.max_pool2d, F.avg_pool2d) for each in (d.images, d.x)],
    "resizes": lambda d: (F.interpolate(d.images, 6, mode="bilinear"), F.adaptive_avg_pool2d(d.images, 3)),
    "pixels": lambda d: (F.pixel_shuffle(F.pixel_unshuffle(d.images, 2), 2), F.fold(F.unfold(d.images, 2), 4, 2)),
    "one image": lambda d: (F.pixel_unshuffle(d.x, 2), F.unfold(d.x, 2), F.conv2d(d.x, d(2, d.a, 1, 1))),
    "samples": lambda d: F.grid_sample(d.images, d(d.a, 2, 2, 2), align_corners=False),
    "spectra": lambda d: torch.view_as_real(torch.fft.rfft(d.x, dim=d.dim)),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tree = flatten((args, kwargs or {}), tensors := [])
        self.made.append((op, tree, [each.clone() for each in tensors]))
        return op(*args, **(kwargs or {}))


def all_batch_dims(form):
    for slot, spec in enumerate(form.ins + form.outs):
        for dim, size in enumerate(spec.shape):
            for rows, outer in [(size, 1), (2, 1), (2, 2)]:
                if rows > 1 and size % (rows * outer) == 0:
                    yield batch_dims_of(form, slot, BatchDim(dim, outer), rows), rows


def on_microbatches(form, tensors, batch_dims, rows):
    results = []
    for span in spans(rows, min(rows, 3)):
        parts = [rows_of(each, place, span) if place else each for each, place in zip(tensors, batch_dims)]
        results.append(kernel_of(form, batch_dims, span.size, rows)(parts, ()))
    return [join(parts, place, rows) for parts, place in zip(zip(*results), batch_dims[len(tensors) :])]


def gradients(results, tensors):
    torch.manual_seed(0)
    terms = [(each * torch.randn(each.shape)).sum().real for each in results if each.requires_grad]
    return terms and torch.autograd.grad(
        sum(terms), [each for each in tensors if each.requires_grad], allow_unused=True
    )


def learning(form, tensors):
    """Statistics, class weights and masks take no gradient."""
    count = 1 if any(each in form.name for each in ("nll_loss", "margin", "batch_norm", "scaled_dot")) else len(tensors)
    return [
        each.detach().requires_grad_(each.is_floating_point() and slot < count) for slot, each in enumerate(tensors)
    ]


@pytest.mark.portable
@pytest.mark.parametrize("name", PROGRAMS)
def test_microbatches_join_to_the_whole(name):
    checked, shapes = 0, Shapes()
    for seed in range(6):
        draw = Draw(seed)
        with Calls() as calls:
            PROGRAMS[name](draw)
        for op, tree, tensors in calls.made:
            form = shapes.form(op, tree, tuple(map(Spec.of, tensors)))
            if form is None or form.is_random or "empty" in form.name:
                continue
            for batch_dims, rows in {each for each in all_batch_dims(form) if each[0] is not None}:
                tensors = learning(form, tensors)
                expected, found = kernel_of(form)(tensors, ()), on_microbatches(form, tensors, batch_dims, rows)
                where = partial("{} with {}, {} rows, {}: {}".format, op, form.ins, rows, batch_dims)
                torch.testing.assert_close(found, list(expected), msg=where)
                if batch_dims[-1] not in (Partial.MAX, Partial.MIN):  # which are not cut where they learn
                    torch.testing.assert_close(gradients(found, tensors), gradients(expected, tensors), msg=where)
                checked += 1
    assert checked
