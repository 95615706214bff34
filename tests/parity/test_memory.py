"""Counts of live tensors and of the bytes that cross a cut. Sizes of memory are for the benchmarks."""

import gc

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy
from lightning_pipe.comm import Channels
from lightning_pipe.patching import replaced
from tests.parity.habits import Classifier
from tests.parity.plain import WIDTH, Residual, table
from tests.parity.spies import ALIVE, Clears, spy

WIDE = 997
EVENTS = []


def train(module, batches, rows, callbacks=(), **settings):
    L.Trainer(
        strategy=PipeStrategy(**settings), accelerator="cpu", devices=2, max_epochs=1, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False, callbacks=list(callbacks),
    ).fit(module, DataLoader([table(rows, index) for index in range(batches)], batch_size=None))  # fmt: skip


class Watched(nn.Linear):
    """As a head, it saves the tensor that is watched."""

    def forward(self, x):
        output = spy(super().forward(x), 0)
        return output.sin() if self.out_features == WIDE else output


def peak_outputs(schedule, count, watched):
    module = Classifier()
    module.set_submodule(watched, Watched(WIDTH, WIDE if watched == "head" else WIDTH))
    points = ["blocks.2", "blocks.4", "blocks.6"] if schedule == "zbv" else ["blocks.4"]
    train(module, 2, 2 * count, [Clears()], schedule=schedule, num_microbatches=count, split_points=points)
    return max(ALIVE, default=0)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_live_activations_do_not_grow_with_the_microbatches(ranks, schedule):
    few, many = (max(ranks.run(2, peak_outputs, schedule, count, "head")) for count in (4, 32))
    assert 1 <= many <= max(few, 2)


def test_gpipe_does_keep_them_all(ranks):
    assert max(ranks.run(2, peak_outputs, "gpipe", 16, "head")) == 16


def test_a_sent_output_is_freed(ranks):
    assert ranks.run(2, peak_outputs, "gpipe", 16, "blocks.3")[0] == 1


def sent_shapes():
    shapes, send = [], Channels.send

    def spy(channels, peer, label, message):
        shapes.append((label[0], [tuple(tensor.shape) for tensor in message.tensors if tensor.ndim]))
        send(channels, peer, label, message)

    class AfterFirstBatch(L.Callback):
        def on_train_batch_start(self, *_):
            shapes.clear()

    module = Classifier()
    module.head = nn.Linear(WIDTH, WIDE)
    with replaced(Channels, "send", spy):
        train(module, 2, 6, [AfterFirstBatch()], schedule="1f1b", num_microbatches=2)
    return shapes


def test_one_message_with_one_activation_crosses_each_way_and_logits_never_travel(ranks):
    assert ranks.run(2, sent_shapes) == [[("forward", [(3, WIDTH)])] * 2, [("backward", [(3, WIDTH)])] * 2]


class Hooking(Residual):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: EVENTS.append(1))
        return super().forward(x)


class HookingClassifier(Classifier):
    block = Hooking


def hooks_and_live_tensors():
    counts = []

    class Count(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx in (9, 49):
                gc.collect()
                counts.append(sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()))

    EVENTS.clear()
    train(HookingClassifier(), 50, 4, [Count()], schedule="interleaved", num_microbatches=2)
    return len(EVENTS), counts


def test_hooks_fire_once_and_no_tensors_pile_up(ranks):
    results = ranks.run(2, hooks_and_live_tensors)
    assert sum(fired for fired, _ in results) == 50 * 2 * 7  # the first block's input needs no gradient
    assert all(early == late for _, (early, late) in results), results
