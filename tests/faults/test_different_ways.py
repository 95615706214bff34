"""Ranks that wait for each other in vain stop within seconds and say where each one is. Slow ranks are left alone."""

import contextlib
import re
import time
from unittest import mock

import pytest
import torch
from torchmetrics import MeanMetric

from lightning_pipe.comm import waits
from lightning_pipe.errors import PipeError
from tests.faults.job import Model, new_trainer

PROMPTLY = 10  # seconds; the job's timeout is 60
STAGES, REPLICAS = {"pipeline_parallel_size": 2}, {"data_parallel_size": 2}
TENSOR = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"blocks.*.linear": "colwise_gather_output"}}
slow = pytest.mark.slow


class Straying(Model):
    """In the second batch, some ranks do a deed in one hook."""

    def __init__(self, hook, deed, strays):
        super().__init__()
        self.hook, self.deed, self.strays, self.metric, self.since = hook, deed, strays, MeanMetric(), None

    def visit(self, hook, batch_idx):
        if batch_idx == 1 and hook == self.hook:
            return self.deed(self) if self.global_rank in self.strays else None

    def on_train_batch_start(self, batch, batch_idx):
        self.since = time.monotonic()
        return self.visit("start", batch_idx)

    def training_step(self, batch, batch_idx):
        self.visit("before the model", batch_idx)
        loss = super().training_step(batch, batch_idx)
        self.visit("after the model", batch_idx)
        return loss

    def validation_step(self, batch, batch_idx):
        self.visit("validation", batch_idx)
        super().validation_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.visit("end", batch_idx)


def exhaust(module):
    next(iter(()))


def skip(module):
    return -1


def save(module):
    module.trainer.save_checkpoint(f"{module.trainer.default_root_dir}/alone.ckpt")


def gather(module):
    module.all_gather(torch.ones(3))


def compute(module):
    module.metric.update(1.0)
    module.metric.compute()


def barrier(module):
    module.trainer.strategy.barrier()


def broadcast(module):
    module.trainer.strategy.broadcast("news")


def dawdle(module):
    time.sleep(0.6)


def hurried():
    return mock.patch.object(waits, "REPORT_SECONDS", 0.0)


def fit(folder, pipe, hook, deed, strays, hurry=True):
    module = Straying(hook, deed, strays)
    try:
        with hurried() if hurry else contextlib.nullcontext():
            new_trainer(folder, pipe, max_epochs=1).fit(module)
    except PipeError:
        assert time.monotonic() - module.since < PROMPTLY
        raise
    return module.seen


LEFT = r"left the step by a StopIteration in exhaust \(.*test_different_ways.py:\d+\)"
EARLY = "the epoch's early end"
BATCH = "the batch that the hooks have left"
CASES = [
    (STAGES, "before the model", exhaust, (0, 1), [LEFT]),
    (STAGES, "start", skip, (0,), [EARLY, BATCH]),
    (STAGES, "end", save, (0,), [r"Rank 0 is in save \(.*py:\d+\), at epoch 0, step 2", "the end of the hook"]),
    (TENSOR, "start", skip, (0,), [EARLY, BATCH]),
    (REPLICAS, "end", compute, (0,), ["a metric's `compute`", "the end of the batch"]),
    pytest.param(STAGES, "after the model", exhaust, (0, 1), [LEFT], marks=slow),
    pytest.param(STAGES, "validation", exhaust, (0, 1), [LEFT, "stage: validate"], marks=slow),
    pytest.param(STAGES, "start", skip, (1,), [EARLY, BATCH], marks=slow),
    pytest.param(STAGES, "start", save, (1,), ["Rank 1 is in save ", "the end of the hook"], marks=slow),
    pytest.param(STAGES, "end", exhaust, (1,), [EARLY, "the end of the batch"], marks=slow),
    pytest.param(STAGES, "end", barrier, (0,), ["`strategy.barrier`", "the end of the hook"], marks=slow),
    pytest.param(STAGES, "end", broadcast, (0,), ["`strategy.broadcast`", "the end of the hook"], marks=slow),
    pytest.param(REPLICAS, "start", gather, (1,), ["`all_gather`", "the end of the hooks"], marks=slow),
    pytest.param(REPLICAS, "before the model", exhaust, (1,), [EARLY], marks=slow),
    pytest.param(TENSOR, "before the model", exhaust, (1,), [LEFT], marks=slow),
]


@pytest.mark.parametrize(("pipe", "hook", "deed", "strays", "texts"), CASES)
def test_all_ranks_say_where_each_one_is(ranks, tmp_path, pipe, hook, deed, strays, texts):
    for error in ranks.errors(2, fit, tmp_path, pipe, hook, deed, strays, time_limit=40):
        assert re.match("(PipeError|PeerFailure): The ranks have gone different ways", error or ""), error
        for text in ["(?i)rank 0", "(?i)rank 1", "must make the same collective calls", *texts]:
            assert re.search(text, error), error
    assert not list(tmp_path.iterdir())


@slow
def test_four_ranks_at_the_real_pace(ranks, tmp_path):
    for error in ranks.errors(4, fit, tmp_path, STAGES | REPLICAS, "start", skip, (2,), False, time_limit=60):
        assert re.search(f"Rank 2 is .* waits for {EARLY}", error), error
        assert "work goes on" not in error


@pytest.mark.parametrize(("pipe", "hook", "deed"), [(STAGES, "start", skip), (REPLICAS, "before the model", exhaust)])
def test_ranks_may_leave_an_epoch_together(ranks, tmp_path, pipe, hook, deed):
    for seen in ranks.run(2, fit, tmp_path, pipe, hook, deed, (0, 1)):
        assert [event for _, event in seen if event != "validation"] == [0, "end"]


@pytest.mark.parametrize("hook", ["before the model", pytest.param("end", marks=slow)])
def test_a_slow_rank_raises_no_alarm(ranks, tmp_path, hook):
    for seen in ranks.run(4, fit, tmp_path, STAGES | REPLICAS, hook, dawdle, (2,)):
        assert [event for _, event in seen] == [0, 1, 2, 3, "validation", "end"]
