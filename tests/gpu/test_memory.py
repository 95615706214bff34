"""What a step keeps on the device, and how it gets to the host."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.gpu.devices import simulator
from tests.gpu.models import Gpt, train
from tests.trainer.helpers import assert_same, loader, on_one_device, on_pipeline, weights

SLOW = pytest.mark.slow
SIDE = 256
SPLIT = {"schedule": "gpipe", "split_points": ["layers.2"]}


class LastBatch(L.Callback):
    def on_train_batch_start(self, *_):
        self.before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, *_):
        self.peak = torch.cuda.max_memory_allocated() - self.before


class Adapted(nn.Module):
    """A frozen weight, read in slices, with a small one that trains."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.randn(SIDE, SIDE) / 16, requires_grad=False)
        self.gain = nn.Parameter(torch.ones(SIDE))

    def forward(self, x):
        return torch.cat([F.linear(x * self.gain, half) for half in self.frozen.chunk(2)], -1)


class Wide(L.LightningModule):
    """Its weights dwarf its activations."""

    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(layer() for _ in range(4))

    def training_step(self, x, batch_idx):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def growth(new_trainer, layer):
    """What four more microbatches in flight add, in 16-bit copies of the stage's weights."""
    peaks = []
    for count in (4, 8):
        trainer = new_trainer({"num_microbatches": count}, precision="bf16-mixed", callbacks=[last := LastBatch()])
        trainer.fit(Wide(layer), loader([torch.ones(8, SIDE)] * 2))
        peaks.append(last.peak)
    return (peaks[1] - peaks[0]) / (2 * SIDE * SIDE * 2)


LINEAR = partial(nn.Linear, SIDE, SIDE)


@pytest.mark.parametrize(
    ("layer", "size", "pipe"),
    [
        pytest.param(LINEAR, 2, {}, id="trained"),
        pytest.param(Adapted, 2, {}, id="frozen", marks=SLOW),
        pytest.param(LINEAR, 4, {"data_parallel_size": 2, "sharding": "parameters"}, id="sharded", marks=SLOW),
        pytest.param(
            LINEAR,
            4,
            {"tensor_parallel_size": 2, "tensor_parallel_plan": {"layers.*": "colwise_gather_output"}},
            id="divided",
            marks=SLOW,
        ),
    ],
)
def test_microbatches_share_the_16_bit_copies_of_weights(ranks, layer, size, pipe):
    assert max(on_pipeline(ranks, size, SPLIT | pipe, growth, layer)) < 0.1


class Masked(nn.Linear):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.bfloat16(), self.weight.bfloat16().mul_(x[0, 0].detach().sign() + 2))


class Shaken(nn.Linear):
    def forward(self, x):
        self.weight.data.neg_()
        return super().forward(x)


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Compiled(nn.Linear):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


def fit_wide(new_trainer, layer, pieces=1):
    module, rows = Wide(partial(layer, 8, 8)), torch.randn(8, 8)
    new_trainer(precision="bf16-mixed", accumulate_grad_batches=pieces).fit(module, loader(rows.chunk(pieces) * 2))
    return weights(module)


@SLOW
@pytest.mark.parametrize("layer", [nn.Linear, Masked, Shaken, Recomputed, Compiled])
def test_sharing_changes_no_result(ranks, layer):
    found = on_pipeline(ranks, 2, SPLIT | {"num_microbatches": 4, "rows_meet_in": "microbatch"}, fit_wide, layer)
    assert_same(found, on_one_device(ranks, fit_wide, layer, pieces=4))


class Traffic(L.Callback):
    """The syncs of the last batch, and the pageable bytes of its optimizer step."""

    def on_train_batch_start(self, *_):
        self.watch = simulator().host_syncs()
        self.syncs = self.watch.__enter__()

    def on_before_optimizer_step(self, *_):
        self.before = simulator().pageable_bytes()

    def on_train_batch_end(self, *_):
        self.watch.__exit__(None, None, None)
        self.pageable = simulator().pageable_bytes() - self.before


def traffic(new_trainer, **options):
    train(new_trainer, partial(Gpt, dropout=0.1, optimizer="adamw"), callbacks=[seen := Traffic()], **options)
    return seen.syncs, seen.pageable


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("32-true", marks=SLOW)])
def test_the_host_never_waits_in_a_steady_step(simulated, precision):
    found = on_pipeline(simulated, 2, {"num_microbatches": 4}, traffic, precision=precision)
    assert [syncs for syncs, _ in found] == [[], []]


@pytest.mark.parametrize("precision", ["32-true", pytest.param("bf16-true", marks=SLOW)])
def test_offload_goes_through_pinned_memory_and_waits_once(simulated, precision):
    pipe = {"num_microbatches": 2, "offload_optimizer": True, "master_weights": precision == "bf16-true"}
    for syncs, pageable in on_pipeline(simulated, 2, pipe, traffic, precision=precision):
        assert (len(syncs), pageable) == (1, 0), syncs
