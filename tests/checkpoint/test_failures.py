"""Crashes, full disks and damaged checkpoints: an error on every rank, and the older checkpoints intact."""

import errno
import os
import shutil
import signal
import threading
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileOpener
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_pipe.checkpoint import agreement
from lightning_pipe.checkpoint.archive import Archive
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.reader import Reader
from tests.checkpoint import models
from tests.checkpoint.models import FILE, FOLDER, assert_same, fit, in_both_forms, joined, own_state


def saver(folder, **options):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, **options)


def steps_in(folder):
    """Of everything that looks like a checkpoint."""
    return {path.name: Reader(Location.of(path)).manifest.summary["global_step"] for path in folder.glob("*.ckpt")}


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    ranks.run(2, fit, 2, path := tmp_path_factory.mktemp("original") / "a.ckpt", strategy=FOLDER)
    return path


def flip(file, position=5):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "missing shard": ("shard-00001-*", Path.unlink, "is missing"),
    "truncated shard": ("shard-00001-*", lambda file: os.truncate(file, 100), "has 100 bytes instead of"),
    "altered weight": ("shard-00001-*", flip, "`state_dict/blocks."),
    "altered optimizer state": ("shard-00000-*", lambda file: flip(file, -1), "momentum_buffer` does not match"),
    "altered objects": ("objects-*", flip, "does not match its checksum"),
    "no manifest": ("manifest.json", Path.unlink, "the save did not finish"),
    "truncated manifest": ("manifest.json", lambda file: os.truncate(file, 100), "is damaged"),
    "newer format": (
        "manifest.json",
        lambda file: file.write_text(file.read_text().replace('"version": 1', '"version": 2')),
        "Upgrade lightning-pipe",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_on_every_rank(ranks, original, tmp_path, damage):
    pattern, harm, complaint = DAMAGE[damage]
    [file] = shutil.copytree(original, tmp_path / "a.ckpt").glob(pattern)
    harm(file)
    for error in ranks.errors(2, fit, 3, None, file.parent):
        assert str(file) in error
        assert complaint in error


class Wider(models.Model):
    def __init__(self):
        super().__init__()
        self.blocks[7].gain = self.blocks[7].gain.repeat(2)


def test_another_shape_is_named_on_every_rank(ranks, original):
    for error in ranks.errors(2, fit, 3, None, original, model={"kind": Wider}):
        assert "size mismatch for blocks.7.gain" in error


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


class SavesObject(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["object"] = MakesFolder(self.path)


@in_both_forms
def test_loading_runs_no_code_unless_allowed(ranks, tmp_path, form):
    ranks.run(2, fit, 1, path := tmp_path / "a.ckpt", None, form, callbacks=[SavesObject(mark := tmp_path / "mark")])
    assert not mark.exists()
    for error in ranks.errors(2, fit, 1, None, path):
        assert "pass weights_only=False" in error
    assert not mark.exists()
    ranks.run(2, fit, 1, None, path, weights_only=False)
    assert mark.exists()


def before_each(owner, name, action):
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, patched)


class Writes(L.Callback):
    """From a step on, calls a function before each write to a file, on one rank."""

    def __init__(self, stack, rank, step, before):
        self.stack, self.when, self.before = stack, (rank, step), before

    def on_train_batch_end(self, trainer, *rest):
        if (trainer.global_rank, trainer.global_step) == self.when:
            trainer.strategy.checkpoints.wait()
            for owner, name in ((LocalFileOpener, "write"), (os, "pwrite")):
                self.stack.enter_context(before_each(owner, name, self.before))


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fill_disk(folder, form, asynchronous, step):
    with ExitStack() as stack:
        callbacks = [Writes(stack, 1, step, no_space), saver(folder, save_last=True)]
        fit(3, strategy=form | {"async_checkpoint": asynchronous}, callbacks=callbacks)


@pytest.mark.parametrize(
    ("form", "asynchronous", "step"), [(FILE, False, 2), (FILE, True, 2), (FOLDER, False, 2), (FOLDER, True, 3)]
)
def test_a_full_disk_stops_every_rank_and_rotates_nothing_away(ranks, tmp_path, form, asynchronous, step):
    for error in ranks.errors(2, fill_disk, tmp_path, form, asynchronous, step):
        assert "No space left on device" in error
        assert ("shard-00001" if form == FOLDER else str(tmp_path / f"step={step}.ckpt")) in error
    assert steps_in(tmp_path) == {f"step={step - 1}.ckpt": step - 1, "last.ckpt": step - 1}
    assert len(os.listdir(tmp_path)) == 2


def save_out_of_sight(folder):
    with mock.patch.object(Location, "sizes", return_value={}):
        fit(1, strategy=FOLDER, callbacks=[saver(folder)])


def test_shards_that_the_first_rank_cannot_see_leave_nothing_behind(ranks, tmp_path):
    assert all("cannot see all of" in error for error in ranks.errors(2, save_out_of_sight, tmp_path))
    assert os.listdir(tmp_path) == []


def slow_disk(folder):
    released, seen = threading.Event(), {}

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, module, *rest):
            if trainer.global_step == 4:
                seen["state"] = own_state(module, trainer.optimizers)
            if trainer.global_step == 5:
                seen["meanwhile"] = steps_in(folder)
                trainer.strategy.barrier()
                released.set()

    with ExitStack() as stack:
        stall = Writes(stack, 1, 4, lambda: released.wait(30))
        callbacks = [stall, Watch(), ModelCheckpoint(folder, "{step}", every_n_train_steps=2)]
        fit(5, strategy={"async_checkpoint": True}, callbacks=callbacks)
    return seen["meanwhile"], seen["state"]


def test_training_goes_on_during_an_asynchronous_save_and_rotation_waits(ranks, tmp_path):
    meanwhile, at_save = zip(*ranks.run(2, slow_disk, tmp_path))
    assert meanwhile[1] == {"step=2.ckpt": 2}
    assert steps_in(tmp_path) == {"step=4.ckpt": 4}
    assert_same(joined(ranks.run(2, fit, 4, None, tmp_path / "step=4.ckpt")), joined(at_save))


class Fails(L.Callback):
    def __init__(self, failing):
        self.failing = failing

    def on_train_batch_end(self, trainer, *rest):
        if trainer.global_step == 2 and trainer.global_rank in self.failing:
            raise ValueError("the first cause")


def fail_and_save(folder, failing):
    callbacks = [Fails(failing), ModelCheckpoint(folder, "{step}", save_on_exception=True, save_last=True)]
    fit(3, strategy={"timeout": timedelta(seconds=60)}, callbacks=callbacks)


def fail_alone_and_save(folder):
    with mock.patch("lightning_pipe.trainer.lifecycle.checkpoints._ROLL_CALL", timedelta(seconds=0.5)):
        fail_and_save(folder, [1])


def test_an_exception_on_all_ranks_saves(ranks, tmp_path):
    assert ranks.errors(2, fail_and_save, tmp_path, [0, 1]) == ["ValueError: the first cause"] * 2
    assert steps_in(tmp_path) == {"step=2.ckpt": 2, "last.ckpt": 2}


def test_an_exception_on_one_rank_saves_nothing_and_stays_the_error(ranks, tmp_path):
    other, own = ranks.errors(2, fail_alone_and_save, tmp_path, time_limit=30)
    assert own == "ValueError: the first cause"
    assert "the first cause" in other
    assert not os.listdir(tmp_path)


def fail_during_a_save(folder):
    with ExitStack() as stack:
        released = threading.Event()

        class Stop(L.Callback):
            def on_train_batch_start(self, trainer, *rest):
                if trainer.global_step == 1 and trainer.global_rank == 0:
                    raise ValueError("the first cause")

            def on_exception(self, *rest):
                released.set()

        callbacks = [Writes(stack, 1, 1, lambda: released.wait(30)), Stop(), saver(folder)]
        fit(3, strategy={"async_checkpoint": True}, callbacks=callbacks)


def test_an_asynchronous_save_outlives_a_failure_of_training(ranks, tmp_path):
    assert all("the first cause" in error for error in ranks.errors(2, fail_during_a_save, tmp_path))
    assert steps_in(tmp_path) == {"step=1.ckpt": 1}


# The rank, the step, the function before whose nth call in that step it dies, and the step of "last" afterwards.
KILLS = {
    "in a shard of the first save": (1, 1, (LocalFileOpener, "write"), 3, 0),
    "before the first save is renamed": (0, 1, (os, "replace"), 2, 0),
    "in a shard": (1, 2, (LocalFileOpener, "write"), 3, 1),
    "with the shards whole": (0, 2, (Location, "sizes"), 1, 1),
    "before the manifest is renamed": (0, 2, (os, "replace"), 1, 1),
    "before the old shards are deleted": (0, 2, (Location, "delete"), 6, 2),
    "file: in the first save": (1, 1, (os, "pwrite"), 3, 0),
    "file: in a share": (1, 2, (os, "pwrite"), 3, 1),
    "file: with the shares whole": (0, 2, (Archive, "writes"), 1, 1),
    "file: before it is renamed": (0, 2, (os, "replace"), 1, 1),
    "file: after it is renamed": (0, 2, (Location, "sync"), 1, 2),
}


def form_of(kill):
    return FILE if kill.startswith("file") else FOLDER


def until_killed(folder, kill, asynchronous):
    rank, step, (owner, name), fatal_call, _ = KILLS[kill]
    original, calls = getattr(owner, name), []

    def dying(*args):
        calls.append(args)
        if len(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    class Arm(L.Callback):
        def on_train_batch_end(self, trainer, *rest):
            trainer.strategy.checkpoints.wait()
            if (dist.get_rank(), trainer.global_step) == (rank, step):
                setattr(owner, name, dying)

    with mock.patch.object(agreement, "GRACE", 0.5):
        from_last(folder, [Arm()], form_of(kill) | {"async_checkpoint": asynchronous})


def from_last(folder, callbacks=(), strategy=None):
    class Start(L.Callback):
        def on_train_start(self, trainer, module):
            self.step = trainer.global_step

    module, callbacks = models.build(), [*callbacks, start := Start(), saver(folder, save_top_k=0, save_last=True)]
    trainer = models.trainer(strategy, callbacks, max_steps=3)
    # The same batch at every step, so that resuming needs no state of the loader.
    trainer.fit(module, torch.utils.data.DataLoader(list(models.loader(1)) * 9, batch_size=None), ckpt_path="last")
    return start.step, own_state(module, trainer.optimizers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kill", "asynchronous"), [*((kill, False) for kill in KILLS), ("in a shard", True), ("file: in a share", True)]
)
@pytest.mark.sample(3)
def test_a_rank_killed_during_a_save_leaves_the_last_whole_checkpoint(ranks, tmp_path, kill, asynchronous):
    _, whole = zip(*ranks.run(2, from_last, tmp_path / "reference"))
    errors = ranks.errors(2, until_killed, folder := tmp_path / "run", kill, asynchronous)
    assert errors[KILLS[kill][0]] == "the process exited with code -9"
    assert all(errors)
    steps, after = zip(*ranks.run(2, from_last, folder, (), form_of(kill)))
    assert steps == (KILLS[kill][-1],) * 2
    assert_same(joined(after), joined(whole))
    assert os.listdir(folder) == ["last.ckpt"]
    assert (folder / "last.ckpt").is_file() if form_of(kill) == FILE else len(os.listdir(folder / "last.ckpt")) == 4
