"""The files that are kept are those of one device, however long a write takes and wherever a rank is killed."""

import os
import random
import signal
import threading
import time
import warnings
import zipfile
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_pipe import PipeError
from lightning_pipe.checkpoint import agreement
from lightning_pipe.checkpoint.file import FileWriter
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.writer import Save
from lightning_pipe.trainer.lifecycle.checkpoints import Checkpoints
from tests.checkpoint import models
from tests.checkpoint.models import FILE, FOLDER, in_both_forms
from tests.checkpoint.test_failures import before_each, saver, steps_in
from tests.checkpoint.test_storage import load

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
ASYNC = {"async_checkpoint": True}
STEPS = 6


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Scored(models.Model):
    def __init__(self, scores):
        super().__init__(blocks=2)
        self.scores = scores

    def validation_step(self, batch, batch_idx):
        self(batch[:, 0])
        self.log("score", self.scores[self.global_step - 1])


def run(trainer, scores, batches):
    trainer.fit(models.build(Scored, scores=scores), models.loader(batches), models.loader(1))


def kept(folder):
    """The step and the weights of each checkpoint. Reading them verifies their checksums."""
    found = {}
    for path in filter(os.path.exists, folder.glob("*.ckpt")):
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                assert archive.testzip() is None
        checkpoint = load(path) if path.is_dir() else torch.load(path)
        weights = {name: value.clone() for name, value in checkpoint["state_dict"].items()}
        found[path.name] = checkpoint["global_step"], weights
    return found


def assert_among(found, candidates):
    steps = [{name: step for name, (step, _) in each.items()} for each in (found, *candidates)]
    assert steps[0] in steps[1:]
    torch.testing.assert_close(found, candidates[steps[1:].index(steps[0])])


def best_two_of_an_epoch(folder):
    callback = ModelCheckpoint(folder, "{epoch}", monitor="score", save_top_k=2)
    with before_each(Save, "write", lambda: time.sleep(0.5)):
        run(models.trainer(ASYNC, [callback], max_epochs=1, val_check_interval=2), [0, 1.0, 0, 2.0, 0, 3.0], 6)


def test_a_slow_save_is_not_overwritten_by_a_worse_one(ranks, tmp_path):
    ranks.run(2, best_two_of_an_epoch, tmp_path)
    assert steps_in(tmp_path) == {"epoch=0.ckpt": 2, "epoch=0-v1.ckpt": 4}


class Looking(CSVLogger):
    def after_save_checkpoint(self, callback):
        assert os.path.exists(callback.best_model_path)


class LookingSaver(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        assert os.path.exists(filepath)


def look_at_once(folder, is_logger):
    callback = (ModelCheckpoint if is_logger else LookingSaver)(folder, every_n_train_steps=1)
    trainer = models.trainer(ASYNC, [callback], max_steps=1, logger=is_logger and Looking(folder))
    with before_each(Save, "write", lambda: time.sleep(0.2)), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(models.build(), models.loader())
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("is_logger", [True, False])
def test_code_that_reads_each_checkpoint_finds_it(ranks, tmp_path, is_logger):
    said = ranks.run(2, look_at_once, tmp_path, is_logger)[0]
    assert any("async_checkpoint=True has no effect, because Looking" in each for each in said)


def fail_during_a_slow_save(folder):
    def stop(trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (1, 0):
            raise ValueError("the first cause")

    slow = before_each(Save, "_write_share", lambda: time.sleep(2.5 * dist.get_rank()))
    with slow, mock.patch.object(agreement, "GRACE", 1.5):
        models.fit(3, strategy=ASYNC, callbacks=[LambdaCallback(on_train_batch_start=stop), saver(folder)])


def test_a_save_of_any_length_outlives_a_failure_of_training(ranks, tmp_path):
    assert all("the first cause" in error for error in ranks.errors(2, fail_during_a_slow_save, tmp_path))
    assert steps_in(tmp_path) == {"step=1.ckpt": 1}


def killed_beside_a_stuck_write(folder, victim, steps, every):
    """Both writes hang until `fit` has raised, so no report can wait for one."""
    released, mark = threading.Event(), folder / "killed"

    def stall():
        if dist.get_rank() == victim:
            time.sleep(0.3)
            mark.touch()
            die()
        released.wait(30)

    callbacks = [ModelCheckpoint(folder, "{step}", every_n_train_steps=every)]
    with before_each(Save, "_write_share", stall), pytest.raises(PipeError, match=f"rank {victim} vanished"):
        models.fit(steps, strategy=ASYNC | {"timeout": timedelta(seconds=60)}, callbacks=callbacks)
    released.set()
    raise TimeoutError(time.time() - mark.stat().st_mtime)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "steps", "every"), [(1, -1, 10), (0, 9, 1), (1, 1, 1)], ids=["training", "next save", "end of fit"]
)
def test_a_kill_is_reported_without_waiting_for_the_save(ranks, tmp_path, victim, steps, every):
    error = ranks.errors(2, killed_beside_a_stuck_write, tmp_path, victim, steps, every, time_limit=50)[1 - victim]
    print(error)
    assert float(error.removeprefix("TimeoutError: ")) < agreement.GRACE / 2


def script(seed, folder, make_trainer, links):
    """Two callbacks and the user's own calls, whose names collide."""
    draw = random.Random(seed)
    callbacks = [
        ModelCheckpoint(
            folder,
            draw.choice(["{epoch}", "{epoch}", "best", "{score:.0f}", "{step}"]),
            monitor="score",
            mode=mode,
            save_top_k=draw.choice([1, 2, 2, 3, -1]),
            save_last=draw.choice([None, True, True, "link" if links else True]),
            enable_version_counter=draw.random() < 0.8,
        )
        for mode in ("min", "max")[: draw.randint(1, 2)]
    ]

    def by_hand(trainer, *_):
        for _ in range(draw.choice([0, 0, 1, 2])):
            path = folder / draw.choice(["mine.ckpt", "best.ckpt", "epoch=0.ckpt", "epoch=1.ckpt", "epoch=1-v1.ckpt"])
            (trainer.save_checkpoint if draw.random() < 0.6 else trainer.strategy.remove_checkpoint)(path)

    trainer = make_trainer(
        callbacks=[*callbacks, LambdaCallback(on_train_batch_end=by_hand)], max_epochs=2, val_check_interval=1
    )
    run(trainer, [draw.uniform(0, 3) for _ in range(STEPS)], STEPS // 2)


def history_of_one_device(seed, folder, links):
    """For each number of saves, the files after the last of them and after each removal that follows it."""
    history = [[{}]]

    class Recording(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            super().save_checkpoint(*args, **kwargs)
            history.append([kept(folder)])

        def remove_checkpoint(self, path):
            super().remove_checkpoint(path)
            history[-1].append(kept(folder))

    def make_trainer(**options):
        return L.Trainer(devices=1, plugins=[Recording()], num_sanity_val_steps=0, **models.QUIET, **options)

    script(seed, folder, make_trainer, links)
    return history


def on_the_ranks(seed, folder, form, asynchronous, kill=None):
    """`kill` is a rank, the number of a save, and that of the change to the disk, from then on, that it dies before."""
    rank, saves, changes = dist.get_rank(), [], []
    delays = random.Random(f"{seed} {rank}")

    is_awaited, wait = threading.Event(), Checkpoints.wait

    def begin_save():
        """Most writes last until something waits for them, which is the slowest that storage can seem."""
        saves.append(is_awaited.wait(0.3 if asynchronous and delays.random() < 0.8 else 0))

    def await_saves(checkpoints):
        is_awaited.set()
        wait(checkpoints)
        is_awaited.clear()

    def change():
        if kill and rank == kill[0] and len(saves) >= kill[1]:
            changes.append(None)
            if len(changes) == kill[2]:
                (folder / "killed in").write_text(str(len(saves)))
                die()

    strategy = form | {"async_checkpoint": asynchronous}
    with ExitStack() as stack:
        stack.enter_context(before_each(Save, "write", begin_save))
        stack.enter_context(mock.patch.object(Checkpoints, "wait", await_saves))
        for owner, name in (
            (Location, "writing"),
            (FileWriter, "_writing"),
            (os, "fsync"),
            (os, "replace"),
            (Location, "delete"),
        ):
            stack.enter_context(before_each(owner, name, change))
        script(seed, folder, lambda **options: models.trainer(strategy, **options), links=kill is None)


def with_notes(folder):
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    return folder


@pytest.mark.parametrize(
    ("seed", "form"),
    [
        pytest.param(seed, form, id=f"{name}-{seed}", marks=[pytest.mark.slow] * (seed != quick))
        for quick, (name, form) in enumerate({"file": FILE, "folder": FOLDER}.items())
        for seed in range(8)
    ],
)
@pytest.mark.sample(3)
def test_random_saves_and_removals_keep_the_files_of_one_device(ranks, tmp_path, seed, form):
    history_of_one_device(seed, one := with_notes(tmp_path / "one"), links=True)
    for asynchronous in (False, True):
        ranks.run(2, on_the_ranks, seed, folder := with_notes(tmp_path / str(asynchronous)), form, asynchronous)
        assert sorted(os.listdir(folder)) == sorted(os.listdir(one))
        assert_among(kept(folder), [kept(one)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@in_both_forms
@pytest.mark.sample(4)
def test_a_random_kill_leaves_the_files_of_one_device_at_that_save(ranks, tmp_path, seed, form):
    history, draw = history_of_one_device(seed, tmp_path / "one", links=False), random.Random(-seed - 1)
    rank = draw.choice([0, 0, 1])
    kill = rank, draw.randint(1, len(history) - 2), draw.randint(1, 2 if rank else 16)
    errors = ranks.errors(2, on_the_ranks, seed, folder := with_notes(tmp_path / "run"), form, seed % 3 > 0, kill)
    assert errors[rank] == "the process exited with code -9"
    assert "vanished" in errors[1 - rank]
    save = int((folder / "killed in").read_text())
    # Another rank may be a save ahead of the removals, which are rank 0's.
    assert_among(kept(folder), history[save - 1][0 if rank else -1 :] + history[save])
    assert (folder / "notes.txt").read_text() == "mine"
