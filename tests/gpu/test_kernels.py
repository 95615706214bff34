"""The habits of fused kernels change no result, and cost no schedule."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.gpu import kernels
from tests.gpu.devices import compiling
from tests.gpu.models import Language, documents
from tests.parity.case import SCHEDULED, assert_close, held, logged, watching
from tests.trainer.helpers import WIDTH, Net, loader, on_one_device, on_pipeline, table

SPARE = pytest.mark.spare
ROWS = 4


class Trained(NamedTuple):
    weights: dict
    logged: dict
    start: dict
    order: int | None = None  # of passes
    microbatches: int = 1


def train(new_trainer, model, batches, **options):
    module, trainer = model(), new_trainer(**options)
    start = held(module)
    with kernels.as_flash_attention(), compiling(), watching(trainer.strategy) as conduct:
        trainer.fit(module, loader(batches))
    if not hasattr(trainer.strategy, "steps"):
        return held(module), logged(trainer), start
    return held(module), logged(trainer), start, conduct.orders[0], trainer.strategy.steps.pipeline.most_microbatches


def assert_scheduled(ranks, pipe, model, batches, **options):
    """Returns the count of microbatches."""
    expected = Trained(*on_one_device(ranks, train, model, batches, **options))
    found = on_pipeline(ranks, 2, pipe, train, model, batches, **options)
    assert_close(found, expected.start, expected.weights, expected.logged)
    assert [Trained(*each).order for each in found] == [SCHEDULED] * 2
    return Trained(*found[0]).microbatches


# Kernels that overwrite


OVERWRITING = partial(Net, 8, partial(kernels.Overwriting, WIDTH))


class OverwritingInTheStep(Net):
    def __init__(self):
        super().__init__(4)
        self.up = nn.Linear(WIDTH, WIDTH)

    def loss(self, batch):
        gate = self.blocks(batch[0])
        gated = kernels.Gate.apply(gate.clone(), up := self.up(gate))
        self.log("spread", up.std())
        return kernels.Total.apply(self.head(gated))


@pytest.mark.parametrize(
    ("model", "pipe"),
    [
        pytest.param(OVERWRITING, {"schedule": "zbv"}, id="zbv"),
        pytest.param(OVERWRITING, {"schedule": "zero_bubble"}, id="zero_bubble", marks=SPARE),
        pytest.param(OVERWRITING, {"schedule": "zbv", "activation_checkpointing": 1}, id="recomputed", marks=SPARE),
        pytest.param(OverwritingInTheStep, {"schedule": "1f1b"}, id="in_the_step"),
    ],
)
def test_kernels_that_overwrite_gradients_and_saved_tensors(ranks, model, pipe):
    assert assert_scheduled(ranks, pipe | {"num_microbatches": 4}, model, table(8, 8)) == 4


# Attention


class Sealed(Language):
    """Its attention has weights of a class of their own, as a quantized one does, and so is never traced."""

    def __init__(self):
        super().__init__()
        for layer in self.model.model.layers:
            layer.self_attn.o_proj.weight = Special(layer.self_attn.o_proj.weight.data)


class Special(nn.Parameter):
    pass


MIXTRAL = partial(Language, "Mixtral", num_local_experts=4, experts_implementation="eager")


@pytest.mark.parametrize(
    ("model", "kind", "microbatches"),
    [
        pytest.param(Language, "packed", ROWS, id="packed", marks=SPARE),
        pytest.param(Language, "padded", ROWS, id="padded", marks=SPARE),
        pytest.param(MIXTRAL, "packed", ROWS, id="experts"),
        pytest.param(Sealed, "packed", ROWS // 2, id="untraced", marks=SPARE),
    ],
)
def test_flash_attention_on_microbatches_of_one_row(ranks, model, kind, microbatches):
    assert assert_scheduled(ranks, {"num_microbatches": ROWS}, model, documents(kind)) == microbatches


@SPARE
@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
def test_flex_attention(ranks, kind):
    assert_scheduled(ranks, {"num_microbatches": 2}, partial(Language, attention="flex_attention"), documents(kind))


class Flexible(nn.Linear):
    def forward(self, x, masks):
        heads = super().forward(x)[:, None]
        return x + torch.compile(flex_attention)(heads, heads, heads, block_mask=masks.causal)[:, 0]


class HiddenMask(L.LightningModule):
    """Its mask has an entry for each row, inside an object that is not cut."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Flexible(16, 16) for _ in range(6))

    def training_step(self, x, batch_idx):
        reach = torch.arange(ROWS, device=x.device) * batch_idx
        mask = create_block_mask(lambda b, h, q, k: k <= q + reach[b], ROWS, None, 8, 8, x.device)
        for layer in self.layers:
            x = layer(x, Masks(mask))
        return x.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@dataclass
class Masks:
    causal: object


@SPARE
def test_a_block_mask_that_cannot_be_cut_keeps_the_rows_together(ranks):
    batches = list(torch.randn(2, ROWS, 8, 16, generator=torch.Generator().manual_seed(0)))
    expected = Trained(*on_one_device(ranks, train, HiddenMask, batches))
    found = on_pipeline(ranks, 2, {"num_microbatches": 2}, train, HiddenMask, batches)
    assert_close(found, expected.start, expected.weights, expected.logged)


class Dropping(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return x * kernels.dropout_mask(x.detach(), 0.5)


@pytest.mark.parametrize(
    ("model", "batches"),
    [
        pytest.param(partial(Net, 4, partial(Dropping, WIDTH, WIDTH)), table(8, 8), id="operator"),
        pytest.param(partial(Language, attention_dropout=0.2), documents("plain"), id="flash", marks=SPARE),
    ],
)
def test_dropout_inside_an_operator_is_repeated_when_recomputed(ranks, model, batches):
    pipe = {"num_microbatches": 2, "schedule": "1f1b"}
    kept, recomputed = (
        [Trained(*each) for each in on_pipeline(ranks, 2, pipe | more, train, model, batches)]
        for more in ({}, {"activation_checkpointing": 1})
    )
    assert_close(recomputed, kept[0].start, kept[0].weights | kept[1].weights, kept[0].logged)
    assert [each.order for each in kept + recomputed] == [SCHEDULED] * 4


# Routing


class Router(nn.Linear):
    """Its sums, and so its choices among near ties, depend on the count of rows, as those of a GPU's kernels do."""

    def forward(self, x):
        return Rounded.apply(super().forward(x)).topk(2)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        return scores * (1 + torch.cos(scores.float() * 1e3 * scores.shape[0]) / 256).to(scores.dtype)

    backward = staticmethod(lambda ctx, grad: grad)


class Routed(nn.Module):
    def __init__(self, width=64, count=8):
        super().__init__()
        self.router, self.experts = Router(width, count), nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores, choices = self.router(tokens)
        shares, mixed = scores.softmax(-1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(choices == number)
            mixed = mixed.index_add(0, rows, (expert(tokens[rows]) * shares[rows, slots, None]).to(x.dtype))
        return mixed.view_as(x)


class Mixture(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.layers = nn.Linear(64, 64), nn.ModuleList(Routed() for _ in range(8))

    def training_step(self, x, batch_idx):
        x = self.stem(x)
        for layer in self.layers:
            x = x + layer(x)
        return F.mse_loss(x, torch.ones_like(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@SPARE
def test_a_router_whose_choices_differ_by_rounding_keeps_the_schedule(ranks):
    batches = [torch.randn(ROWS, 128, 64, generator=torch.Generator().manual_seed(0))]
    found = on_pipeline(ranks, 2, {"num_microbatches": 2}, train, Mixture, batches, precision="bf16-mixed")
    assert [Trained(*each).order for each in found] == [SCHEDULED] * 2
