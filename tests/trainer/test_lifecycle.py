"""The Trainer's entry points, in any order, and its hooks."""

import gc
import inspect
import os
import threading
from itertools import groupby

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.core.hooks import DataHooks, ModelHooks
from torch.utils.data import DataLoader, TensorDataset

from tests.trainer.helpers import (
    QUIET,
    Net,
    assert_parity,
    assert_same,
    fit,
    gradients,
    loader,
    on_one_device,
    on_pipeline,
    outcome,
    shares,
    table,
    weights,
)


def call_in_turn(new_trainer, calls, layouts=None):
    """With `layouts`, each call gets a new Trainer."""
    module, trainer, seen = Net(), None, []
    for index, call in enumerate(calls):
        if trainer is None or layouts:
            trainer = new_trainer(layouts and layouts[index], num_sanity_val_steps=2, max_epochs=0)
        if call == "fit":
            trainer.fit_loop.max_epochs += 1
            result = trainer.fit(module, shares(trainer, table(8, 6)), shares(trainer, table(4, 4, 4, seed=2)))
        elif call == "predict":
            result = trainer.predict(module, loader(table(5, 1, seed=3)))
        else:
            result = getattr(trainer, call)(module, shares(trainer, table(8, 5, seed=4)), verbose=False)
        seen.append((result, outcome(trainer, module)))
    return seen


@pytest.mark.parametrize(
    ("size", "pipe", "calls"),
    [
        (2, {}, "validate fit test predict fit"),
        (3, {"schedule": "1f1b"}, "predict predict test fit validate"),
        (4, {"pipeline_parallel_size": 2, "schedule": "zbv"}, "predict fit fit test validate"),
        (2, {"data_parallel_size": 2, "num_microbatches": 2}, "test fit predict"),
    ],
)
@pytest.mark.slow
@pytest.mark.sample(2)
def test_one_trainer_runs_its_entry_points_in_any_order(ranks, size, pipe, calls):
    assert_parity(ranks, size, pipe, call_in_turn, calls.split())


def test_new_trainers_take_a_module_that_is_split_already(ranks):
    calls = ["fit", "validate", "fit", "predict"]
    assert_parity(ranks, 2, {"schedule": "interleaved"}, call_in_turn, calls, [{}] * 4)


def test_new_trainers_may_change_the_layout(ranks):
    layouts = [{"pipeline_parallel_size": size} for size in (4, 2, 4, 1)]
    found = assert_parity(ranks, 4, {"schedule": "1f1b"}, call_in_turn, ["fit", "fit", "test", "fit"], layouts)
    held = [len(seen["weights"]) for _, seen in found[0]]
    assert held[0] < held[1] < held[3] == len(list(Net().parameters()))


def fit_by_name():
    module = Net()
    trainer = L.Trainer(strategy="pipe", devices=dist.get_world_size(), **QUIET)
    trainer.fit(module, loader(table(8, 8, 6)))
    return outcome(trainer, module)


@pytest.mark.parametrize("size", [1, 2])
def test_the_name_pipe_selects_the_strategy(ranks, size):
    found, expected = ranks.run(size, fit_by_name), on_one_device(ranks, fit)
    assert_same(found, expected)
    assert sum(len(each["weights"]) for each in found) == len(expected["weights"])


def resources_after_each_fit():
    counts = []
    for _ in range(4):
        fit_by_name()
        gc.collect()
        dist.barrier()
        counts.append((threading.active_count(), len(os.listdir("/dev/fd"))))
    return counts


def test_a_sweep_of_trainers_does_not_pile_up_threads_and_sockets(ranks):
    for _, second, _, last in ranks.run(2, resources_after_each_fit):
        assert last[0] <= second[0]
        assert last[1] <= second[1]


class Scored(L.Callback):
    def __init__(self):
        self.batches = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        self.batches.append((trainer.sanity_checking, trainer.global_step, batch_idx, len(batch[0])))


def score(new_trainer, **options):
    module, scored = Net(), Scored()
    trainer = new_trainer(callbacks=scored, **options)
    trainer.fit(module, loader(table(*[8] * 4)), loader(table(8, 7, 6, 5, 4, seed=2)))
    return scored.batches, outcome(trainer, module)


def test_sanity_checks_and_limits_count_loader_batches(ranks):
    options = {"num_sanity_val_steps": 2, "limit_val_batches": 3, "accumulate_grad_batches": 4}
    for batches, _ in assert_parity(ranks, 2, {"num_microbatches": 4}, score, **options):
        assert batches == [(True, 0, 0, 8), (True, 0, 1, 7), (False, 1, 0, 8), (False, 1, 1, 7), (False, 1, 2, 6)]


@pytest.mark.parametrize("options", [{"fast_dev_run": 2}, {"overfit_batches": 2}, {"max_steps": 3}], ids=str)
def test_short_runs(ranks, options):
    assert_parity(ranks, 2, {"schedule": "gpipe"}, score, **options)


STEPS = ("training_step", "validation_step", "test_step", "predict_step")
OPTIMIZER_HOOKS = (
    "configure_optimizers", "backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping",
    "lr_scheduler_step",
)  # fmt: skip


def spy(owner, names, calls):
    def wrap(name, original):
        def hook(*args, **kwargs):
            calls.append(name)
            return original(*args, **kwargs)

        hook.__signature__ = inspect.signature(original)
        return hook

    for name in names:
        setattr(owner, name, wrap(name if isinstance(owner, L.LightningModule) else f"{name}!", getattr(owner, name)))


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def hook_calls(new_trainer):
    module, callback, calls = Scheduled(), L.Callback(), []
    common = ("setup", "teardown", "prepare_data", "configure_model", "transfer_batch_to_device")
    for owner, names in ((module, [*vars(ModelHooks), *vars(DataHooks)]), (callback, vars(L.Callback))):
        spy(owner, [name for name in names if name.startswith("on_") or name in common], calls)
    spy(module, STEPS + OPTIMIZER_HOOKS, calls)
    module.prepare_data_per_node = False
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "num_sanity_val_steps": 1, "max_epochs": 2}
    trainer, data = new_trainer(callbacks=callback, **options), loader(table(4, 4, 4))
    trainer.fit(module, data, data)
    trainer.validate(module, data, verbose=False)
    trainer.test(module, data, verbose=False)
    trainer.predict(module, data)
    # A step runs once for each microbatch.
    return [call for name, run in groupby(calls) for call in ([name] if name in STEPS else run)]


def test_hooks_run_in_the_order_of_one_device(ranks):
    expected = on_one_device(ranks, hook_calls)
    assert {*STEPS, *OPTIMIZER_HOOKS, "on_before_zero_grad", "on_after_backward!"} <= set(expected)
    first, second = on_pipeline(ranks, 2, {"schedule": "zero_bubble"}, hook_calls)
    assert first == expected
    assert second == [name for name in expected if name != "prepare_data"]


class Watching(Net):
    def on_before_backward(self, loss):
        self.seen.append(loss.item())

    def on_after_backward(self):
        self.seen.append(gradients(self))

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(gradients(self))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append((outputs, batch, weights(self)))


def watch(new_trainer):
    module = Watching()
    new_trainer(accumulate_grad_batches=2, gradient_clip_val=0.1).fit(module, loader(table(8, 5, 8)))
    return module.seen


def test_hooks_see_the_losses_and_gradients_of_one_device(ranks):
    assert_parity(ranks, 3, {"schedule": "zero_bubble", "num_microbatches": 3}, watch)


class Skipping(Net):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


def test_a_hook_may_end_the_epoch(ranks):
    found = assert_parity(ranks, 2, {"schedule": "1f1b"}, fit, Skipping, max_epochs=2)
    assert found[0]["steps"] == 4


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.by_batch, self.by_epoch = {}, {}

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        self.by_batch.update(zip(batch_indices, prediction, strict=True))

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        for indices, prediction in zip(batch_indices[0], predictions, strict=True):
            self.by_epoch.update(zip(indices, prediction, strict=True))


def write_predictions(new_trainer):
    writer = Writer()
    trainer = new_trainer(callbacks=writer, use_distributed_sampler=True)
    trainer.predict(Net(), DataLoader(TensorDataset(*table(9)[0]), batch_size=4))
    return writer.by_batch, writer.by_epoch


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_prediction_writer_gets_each_row_with_its_index(ranks, replicas):
    """With two replicas, one has two batches and the other has one."""
    expected, _ = on_one_device(ranks, write_predictions)
    for rank, written in enumerate(on_pipeline(ranks, 4, {"data_parallel_size": replicas}, write_predictions)):
        rows = range(rank, 9, replicas) if rank < replicas else ()
        assert_same(list(written), {row: expected[row] for row in rows})
