"""The same work costs the same, whichever kernel does it, and more in a slower precision."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention

from lightning_pipe import PipeStrategy
from lightning_pipe.plan.costs import Meter, machine_of
from tests.trainer.helpers import QUIET

CPU, GPU = machine_of(torch.device("cpu")), machine_of(torch.device("cuda"))
BATCH, LENGTH, HEADS, WIDTH = 2, 32, 4, 16
ATTENTION = 4 * BATCH * HEADS * LENGTH**2 * WIDTH


@torch.library.custom_op("test_costs::kernel", mutates_args=())
def kernel(operands: list[Tensor]) -> Tensor:
    return torch.zeros_like(operands[0])


class Unseen(torch.autograd.Function):
    """As with an extension or Triton, torch sees only the allocation."""

    @staticmethod
    def forward(ctx, *operands):
        ctx.count = len(operands)
        return torch.zeros_like(operands[0])

    @staticmethod
    def backward(ctx, gradient):
        return (gradient,) * ctx.count


class Seen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight):
        return rows @ weight.T


def measured(function, *weights, machine=CPU):
    meter = Meter(set(map(id, weights)), {}, machine)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), meter.measuring(), meter.watching_kernels():
        function()
    return meter


def flops(function, *weights, machine=CPU):
    meter = measured(function, *weights, machine=machine)
    return meter.weight_flops, meter.other_flops


KERNELS = pytest.mark.parametrize("call", [lambda *operands: kernel(list(operands)), Unseen.apply], ids=["op", "apply"])
OFFSETS = torch.arange(BATCH + 1, dtype=torch.int32) * LENGTH


@KERNELS
@pytest.mark.parametrize(
    "operands",
    [
        [torch.ones(BATCH, HEADS, LENGTH, WIDTH)] * 3,
        [torch.ones(BATCH, LENGTH, HEADS, WIDTH), *[torch.ones(BATCH, LENGTH, 1, WIDTH)] * 2],
        [torch.ones(BATCH, LENGTH, 3, HEADS, WIDTH)],
        [*[torch.ones(BATCH * LENGTH, HEADS, WIDTH)] * 3, OFFSETS],
        [torch.ones(BATCH * LENGTH, 3, HEADS, WIDTH), OFFSETS],
    ],
    ids=["heads first", "shared keys", "packed", "end to end", "packed end to end"],
)
def test_fused_attention_in_any_layout(call, operands):
    assert flops(lambda: call(*operands)) == (0, ATTENTION)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "attend", [F.scaled_dot_product_attention, pytest.param(flex_attention, marks=pytest.mark.slow)]
)
def test_the_attention_of_torch(attend):
    heads = torch.ones(BATCH, HEADS, LENGTH, WIDTH)
    assert flops(lambda: attend(heads, heads, heads)) == (0, ATTENTION)


@KERNELS
def test_a_kernel_that_applies_a_weight_costs_what_torch_would(call):
    rows, weight, taps = torch.ones(2, 5, 8), torch.ones(24, 8), torch.ones(5, 1, 3)
    linear = flops(lambda: F.linear(rows, weight), weight)
    assert linear == (2 * 10 * 24 * 8, 0)
    assert flops(lambda: call(rows, weight), weight) == linear
    assert flops(lambda: call(rows.bfloat16(), weight.bfloat16().T), weight) == linear
    assert flops(lambda: Seen.apply(rows, weight), weight) == linear
    assert flops(lambda: call(rows, taps), taps) == flops(lambda: F.conv1d(rows, taps, padding=1, groups=5), taps)
    experts = torch.ones(2, 24, 8)
    assert flops(lambda: call(rows, experts, OFFSETS), experts) == linear


def test_products_of_torch_that_its_counter_lacks():
    bilinear, rows = nn.Bilinear(8, 6, 4, bias=False), torch.ones(10, 8)
    assert flops(lambda: bilinear(rows, rows[:, :6]), bilinear.weight) == (2 * 10 * 8 * 6 * 4, 0)
    assert flops(lambda: rows @ torch.ones(8), rows) == (2 * 10 * 8, 0)


@KERNELS
def test_norms_lookups_and_rotations_are_no_products(call):
    rows, scale, table = torch.ones(BATCH, HEADS, LENGTH, WIDTH), torch.ones(WIDTH), torch.ones(50, WIDTH)
    angles = torch.ones(1, 1, LENGTH, WIDTH)
    for operands in ([rows, rows, scale], [OFFSETS, table], [rows, angles, angles], [rows, rows, angles, angles]):
        assert flops(lambda operands=operands: call(*operands), scale, table) == (0, 0)


@pytest.mark.parametrize(
    ("dtype", "matmul", "product", "convolution"),
    [(torch.bfloat16, "ieee", 1, 1), (torch.float32, "ieee", 16, 2), (torch.float32, "tf32", 2, 2)],
)
def test_a_gpu_is_slower_in_32_bits(request, dtype, matmul, product, convolution):
    backend = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    backend.fp32_precision = matmul
    rows = torch.ones(4, 4, 1, dtype=dtype)
    assert flops(lambda: rows[..., 0] @ rows[..., 0], machine=GPU) == (2 * 4**3 * product, 0)
    assert flops(lambda: F.conv1d(rows, rows), machine=GPU) == (2 * 4**3 * convolution, 0)


class Block(nn.Module):
    def __init__(self, attends):
        super().__init__()
        self.attends, self.scale = attends, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        x = x * self.scale
        return Unseen.apply(*[x] * (3 if self.attends else 1))


class AttendsLate(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(attends=index >= 4) for index in range(6))

    def training_step(self, batch, batch_idx):
        for block in self.blocks:
            batch = block(batch)
        return batch.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def cuts():
    strategy = PipeStrategy(schedule="1f1b", num_microbatches=2)
    batches = torch.utils.data.DataLoader(torch.ones(2, 512, HEADS, WIDTH), batch_size=2)
    L.Trainer(strategy=strategy, devices=2, **QUIET | {"max_steps": 1}).fit(AttendsLate(), batches)
    return strategy.steps.pipeline.plan.layout.cuts


def test_two_blocks_with_fused_attention_get_a_rank_each(ranks):
    assert ranks.run(2, cuts) == [(0, 5)] * 2
