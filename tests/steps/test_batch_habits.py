"""Steps that ask how large their batch is, change it, or skip it."""

import ast
import contextlib
import gc

import pytest
import torch

from lightning_pipe import PipeStrategy
from tests.parity.case import SCHEDULED, Case, fit
from tests.parity.plain import WIDTH, table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_matches, assert_order

slow = pytest.mark.slow


class DampsSmallBatches(Classifier):
    fewest = 3  # which the halves of a full batch have, and its microbatches do not

    def loss(self, batch):
        rows, _ = batch[0].shape
        return super().loss(batch) * (1.0 if rows >= self.fewest else 0.3)


def test_a_test_of_the_batchs_size_goes_as_for_the_whole(ranks):
    assert_order(ranks, Case(DampsSmallBatches, table), SCHEDULED)


class ComparesOtherSizes(Classifier):
    shows = False

    def loss(self, batch):
        rows = len(batch[0])
        if self.shows:
            self.shown = batch[0][: min(rows, 3)]
        fits = rows == len(batch[1]) and 4 < batch[0].size(1) <= WIDTH and 0 < rows < 100 and has(batch[1], rows)
        return super().loss(batch) * fits


def has(labels, count):
    return len(labels) == count


@slow
def test_a_helper_may_test_sizes(ranks):
    assert_order(ranks, Case(ComparesOtherSizes, table), SCHEDULED)


class CatchesMisfit(Classifier):
    def loss(self, batch):
        with contextlib.suppress(RuntimeError):
            batch = batch[0].view(4, -1, WIDTH).mul(0.5).view(-1, WIDTH), batch[1]
        return super().loss(batch)


@slow
def test_a_step_may_catch_an_error_of_shapes(ranks):
    assert_matches(ranks, 2, Case(CatchesMisfit, table))


class Describes(Classifier):
    def training_step(self, batch, batch_idx):
        self.text, self.shape = f"{len(batch[0])}", batch[0].shape
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.log("rows", float(ast.literal_eval(self.text) + 100 * self.shape[0]), on_epoch=True, batch_size=1)


class ScalesBatch(Classifier):
    def training_step(self, batch, batch_idx):
        batch[0].mul_(0.5)
        return self.loss(batch)


class ReadsScaledBatch(ScalesBatch):
    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("spread", batch[0].std())


class IgnoresScaledBatch(ScalesBatch):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("index", float(batch_idx))


@slow
@pytest.mark.parametrize("module", [Describes, ReadsScaledBatch, IgnoresScaledBatch])
def test_a_hook_finds_what_the_step_made_of_the_batch(ranks, module):
    assert_order(ranks, Case(module, table), SCHEDULED)


class SkipsNan(Classifier):
    def training_step(self, batch, batch_idx):
        loss = self.loss((batch[0] * (float("nan") if self.global_step in (2, 4) else 1.0), batch[1]))
        return None if loss.isnan() else loss


class SkipsFirst(Classifier):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if batch_idx else None


class SkipsSmall(Classifier):
    def training_step(self, batch, batch_idx):
        return None if len(batch[0]) < 6 else self.loss(batch)


@pytest.mark.parametrize(
    ("module", "window"),
    [(SkipsNan, 1), *(pytest.param(*each, marks=slow) for each in [(SkipsFirst, 1), (SkipsFirst, 3), (SkipsSmall, 1)])],
)
def test_a_step_may_skip_its_batch(ranks, module, window):
    assert_matches(ranks, 2, Case(module, table, {"accumulate_grad_batches": window}))


class SkipsFirstOfWindow(Classifier):
    def training_step(self, batch, batch_idx):
        return None if self.current_epoch and not batch_idx else self.loss(batch)


@slow
def test_a_window_whose_first_batch_is_skipped_keeps_the_other_gradients(ranks):
    assert_matches(ranks, 2, Case(SkipsFirstOfWindow, table, {"accumulate_grad_batches": 3}), num_microbatches=1)


class HasScriptedNorm(Classifier):
    def __init__(self):
        super().__init__()
        self.body[3] = torch.jit.script(torch.nn.BatchNorm1d(WIDTH))


@slow
def test_a_scripted_modules_buffers_move_once(ranks):
    assert_matches(ranks, 2, Case(HasScriptedNorm, table))


def soup(devices):
    states = []
    for _ in range(2):
        keep = Case(Classifier, table, after=lambda module: states.append(module.state_dict()), is_after_on_all=True)
        gc.collect()
        fit(keep, devices=devices, strategy=PipeStrategy() if devices > 1 else "auto")
    found = [(states[0][name] + each).sum().item() for name, each in states[1].items()]
    if devices > 1:
        torch.distributed.barrier()
    return found


@slow
def test_a_state_dict_outlasts_its_module_and_the_next_run(ranks):
    assert ranks.run(2, soup, 2) == [pytest.approx(soup(1), abs=1e-3)] * 2
