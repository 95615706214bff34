"""What one rank decides by itself holds for all, at the same step."""

from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_pipe.trainer.lifecycle import lockstep
from tests.faults.job import Model, new_trainer


def stop(folder, hook, stoppers):
    def set_flag(trainer, *_):
        trainer.should_stop |= trainer.global_rank in stoppers

    stopper, module = Callback(), Model()
    setattr(stopper, hook, set_flag)
    trainer = new_trainer(folder, {"timeout": timedelta(seconds=20)}, [stopper], val_check_interval=2)
    trainer.fit(module)
    return trainer.global_step, module.seen


HOOKS = {
    "on_fit_start": 0, "on_train_start": 0, "on_train_epoch_start": 0, "on_train_batch_start": 1,
    "on_train_batch_end": 1, "on_validation_end": 2, "on_train_epoch_end": 4,
}  # fmt: skip


@pytest.mark.parametrize(("hook", "step"), HOOKS.items())
def test_should_stop_on_one_rank_is_as_on_all(ranks, tmp_path, hook, step):
    expected = ranks.run(2, stop, tmp_path, hook, (0, 1))
    assert expected[0][0] == step
    assert ranks.run(2, stop, tmp_path, hook, (1,)) == expected


class FastClock(Callback):
    """Two hours pass on one rank during the second batch."""

    def __init__(self, rank):
        self.rank = rank

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1 and trainer.global_rank == self.rank:
            trainer._last_val_time -= 7200
            trainer.checkpoint_callback._last_time_checked -= 7200


def by_the_clock(folder, rank):
    hour, module = timedelta(hours=1), Model()
    saver = ModelCheckpoint(folder, "{step}", train_time_interval=hour, save_top_k=-1)
    new_trainer(folder, None, [FastClock(rank), saver], val_check_interval=hour, max_epochs=1).fit(module)
    return module.seen


@pytest.mark.parametrize(("rank", "saved"), [(0, ["step=2.ckpt"]), (1, [])])
def test_validation_follows_the_first_clock_and_saving_that_of_rank_0(ranks, tmp_path, rank, saved):
    events = [(0, event) for event in (0, 1, "validation", 2, 3, "end")]
    assert ranks.run(2, by_the_clock, tmp_path, rank) == [events] * 2
    assert [path.name for path in tmp_path.glob("*.ckpt")] == saved


def count_exchanges(folder, batches):
    trainer = new_trainer(folder, max_epochs=1)
    with ExitStack() as stack:
        exchange = stack.enter_context(mock.patch.object(lockstep, "_on_any_rank", wraps=lockstep._on_any_rank))
        lightnings = stack.enter_context(mock.patch.object(dist, "broadcast"))
        trainer.fit(Model(batches=batches))
    assert not lightnings.called
    assert not {"run", "on_advance_end"} & (vars(trainer.fit_loop).keys() | vars(trainer.fit_loop.epoch_loop).keys())
    return exchange.call_count


def test_a_batch_costs_one_exchange_and_none_on_the_default_group(ranks, tmp_path):
    few, many = (ranks.run(2, count_exchanges, tmp_path, batches)[0] for batches in (2, 5))
    assert many - few == 3
