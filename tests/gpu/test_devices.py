"""What names a device, a stream or a generator must mean the right one on every rank."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from tests.gpu.models import TENSOR_AXIS, WIDTH, Gpt, assert_parity, train
from tests.parity.case import assert_close, held
from tests.trainer.helpers import assert_refused, merged, on_pipeline

SLOW = pytest.mark.slow


class KeepsOptimizer(Gpt):
    """It makes its optimizer once: in its constructor if `early`, or else for the first fit."""

    def __init__(self, early, optimizer):
        super().__init__(optimizer=optimizer)
        self.kept = super().configure_optimizers() if early else None

    def configure_optimizers(self):
        self.kept = self.kept or super().configure_optimizers()
        return self.kept


EARLY, KEPT = partial(KeepsOptimizer, True, "adagrad"), partial(KeepsOptimizer, False, "adamw")


@pytest.mark.parametrize(
    ("model", "size", "pipe", "fits"),
    [
        pytest.param(EARLY, 2, {}, 2, id="early"),
        pytest.param(EARLY, 2, {"offload_optimizer": True}, 2, id="offloaded", marks=SLOW),
        pytest.param(KEPT, 4, {"data_parallel_size": 2, "sharding": "optimizer"}, 2, id="sharded", marks=SLOW),
        pytest.param(partial(Gpt, optimizer="adagrad"), 4, TENSOR_AXIS, 1, id="divided"),
    ],
)
def test_optimizer_state_that_exists_before_fit(ranks, model, size, pipe, fits):
    assert_parity(ranks, size, pipe, model, fits=fits)


def fit_twice(new_trainer, second_layout):
    module = KEPT()
    train(new_trainer, lambda: module)
    train(partial(new_trainer, second_layout), lambda: module)


@SLOW
def test_state_that_a_new_layout_would_lose_is_refused(ranks):
    assert_refused(ranks, 2, {}, fit_twice, {"data_parallel_size": 2}, saying=["AdamW has state", "checkpoint"])


class Reporter(nn.Linear):
    def forward(self, x):
        return super().forward(x), {"own": x.device, "host": torch.device("cpu")}


class PassesDevice(Gpt):
    """The last stage makes a tensor on a device that the first one named."""

    def __init__(self):
        super().__init__()
        self.reporter = Reporter(WIDTH, WIDTH)

    def features(self, tokens):
        x, devices = self.reporter(self.embed(tokens))
        assert devices == {"own": self.device, "host": torch.device("cpu")}
        for block in self.blocks:
            x = block(x)
        return x + torch.linspace(0, 1, WIDTH, device=devices["own"])


def test_a_device_in_a_result_is_each_ranks_own(ranks):
    assert_parity(ranks, 2, {"schedule": "1f1b"}, PassesDevice)


def test_dropout_on_a_dtensor_involves_no_other_stage(ranks):
    styles = {"mlp.0": ColwiseParallel(use_local_output=False), "mlp.3": RowwiseParallel()}
    pipe = {"num_microbatches": 2, "tensor_parallel_size": 2, "tensor_parallel_plan": styles}
    model = partial(Gpt, dropout=0.1)
    found, one_stage = (on_pipeline(ranks, size, pipe, train, model) for size in (4, 2))
    assert_close(found, held(model()), merged(each for each, _ in one_stage), one_stage[0][1])


class OnASideStream(Gpt):
    def features(self, tokens):
        outer, side = torch.cuda.current_stream(), torch.cuda.Stream()
        assert outer.stream_id == 0
        side.wait_stream(outer)
        with torch.cuda.stream(side):
            x = super().features(tokens)
            assert torch.cuda.current_stream() == side
        outer.wait_stream(side)
        return x


@SLOW
def test_a_stream_may_span_stages(ranks):
    assert_parity(ranks, 2, {"num_microbatches": 4}, OnASideStream)
