"""Nothing is removed or replaced but a checkpoint, a plain file or a link at the very path."""

import os
import shutil
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_pipe import PipeError, export_checkpoint
from lightning_pipe.checkpoint import export, ownership
from lightning_pipe.checkpoint.file import FileWriter
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.writer import Save
from tests.checkpoint import models
from tests.checkpoint.models import fit
from tests.checkpoint.stores import register_store
from tests.checkpoint.test_storage import load, save

LOOKALIKES = ("shard-00001-00004.bin", "objects-20240101.pt", "notes.txt")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_single_file_is_not_saved_over_a_folder_of_other_things(ranks, tmp_path):
    save({"step": 1}, tmp_path / "run/older.ckpt")
    (tmp_path / "run/notes.txt").write_text("mine")
    before = contents(tmp_path)
    for error in ranks.errors(2, fit, 1, tmp_path / "run"):
        assert f"{tmp_path / 'run'} is a folder that holds notes.txt, older.ckpt" in error
    assert contents(tmp_path) == before
    ranks.run(2, fit, 1, tmp_path / "run/older.ckpt")
    assert torch.load(tmp_path / "run/older.ckpt")["global_step"] == 1


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to(path.parent)])
def test_a_file_takes_the_place_of_nothing_else(tmp_path, make):
    make(path := tmp_path / "a")
    before = path.lstat()
    with pytest.raises(PipeError, match="Nothing was changed"):
        export.write_file({}, Location.of(path))
    with pytest.raises(PipeError, match="Nothing was changed"):
        save({}, path, FileWriter)
    assert (path.lstat().st_ino, os.listdir(tmp_path)) == (before.st_ino, ["a"])


@pytest.mark.parametrize("text", ['{"format": "mine", "files": {}}', "[1]", "no JSON"])
def test_a_manifest_of_the_users_stays(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(PipeError, match="that is not a checkpoint's"):
        save({"step": 1}, tmp_path)
    with pytest.warns(UserWarning, match="stays"):
        ownership.remove(Location.of(tmp_path))
    assert contents(tmp_path) == {"manifest.json": text.encode()}


def test_a_link_to_the_users_folder_stays(tmp_path):
    (tmp_path / "disk").mkdir()
    (link := tmp_path / "out").symlink_to(tmp_path / "disk")
    with pytest.raises(PipeError, match="is a link to a folder"):
        save({"step": 1}, link)
    assert link.is_symlink()


def test_a_damaged_checkpoint_can_be_overwritten(tmp_path):
    save({"step": 1}, tmp_path)
    os.truncate(tmp_path / "manifest.json", 50)
    save({"step": 2}, tmp_path)
    assert (load(tmp_path), len(os.listdir(tmp_path))) == ({"step": 2}, 3)


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_users_files_in_a_checkpoint_outlive_it(tmp_path, is_remote):
    register_store(tmp_path)
    folder = Location.of(url := "store://run/a" if is_remote else tmp_path / "a")
    save({"step": 1}, url)
    for name in LOOKALIKES:
        folder.fs.pipe_file((folder / name).path, b"mine")
    save({"step": 2}, url)
    with pytest.raises(PipeError, match=r"holds notes\.txt"):
        export.write_file({}, folder)
    assert load(url) == {"step": 2}
    with pytest.warns(UserWarning, match="stays"):
        ownership.remove(folder)
    assert folder.sizes() == dict.fromkeys(LOOKALIKES, 4)


def test_a_folder_that_appears_during_the_write_is_joined(tmp_path):
    path, write = tmp_path / "a", Save._write_share

    def meanwhile(*args):
        path.mkdir()
        (path / "notes.txt").write_text("mine")
        return write(*args)

    with mock.patch.object(Save, "_write_share", meanwhile):
        save({"step": 1}, path)
    assert (load(path), (path / "notes.txt").read_text(), os.listdir(tmp_path)) == ({"step": 1}, "mine", ["a"])


def test_a_folder_that_appears_during_the_write_of_a_file_stays(tmp_path):
    path, write = tmp_path / "a", Save._write_share

    def meanwhile(*args):
        path.mkdir()
        (path / "notes.txt").write_text("mine")
        return write(*args)

    with mock.patch.object(Save, "_write_share", meanwhile), pytest.raises(PipeError, match=r"holds notes\.txt"):
        save({"step": 1}, path, FileWriter)
    assert (contents(tmp_path), os.listdir(tmp_path)) == ({"a/notes.txt": b"mine"}, ["a"])


def test_a_name_on_an_object_store_is_no_pattern(tmp_path):
    store = register_store(tmp_path)
    save({"step": 1}, "store://run1/a")
    before = contents(tmp_path)
    store.pipe_file("run[12]/a", b"a single file")
    for step in (2, 3):
        save({"step": step}, "store://run[12]/a")
    assert load("store://run[12]/a") == {"step": 3}
    ownership.remove(Location.of("store://run[12]/a"))
    assert contents(tmp_path) == before


def test_an_export_does_not_overwrite_its_source(tmp_path):
    save({"step": 1}, tmp_path)
    for name in os.listdir(tmp_path):
        with pytest.raises(PipeError, match="is a part of a checkpoint"):
            export_checkpoint(tmp_path, tmp_path / name)
    assert load(tmp_path) == {"step": 1}
    save({"step": 1}, file := tmp_path / "a.ckpt", FileWriter)
    with pytest.raises(PipeError, match="is the checkpoint itself"):
        export_checkpoint(file, file)


def link_last(folder):
    fit(1, callbacks=[ModelCheckpoint(folder, every_n_train_steps=1, save_last="link", enable_version_counter=False)])


def test_the_last_link_replaces_a_checkpoint_but_not_the_users_files(ranks, tmp_path):
    save({"step": 1}, last := tmp_path / "last.ckpt")
    (last / "notes.txt").write_text("mine")
    before = contents(last)
    assert all("holds notes.txt" in error for error in ranks.errors(2, link_last, tmp_path))
    assert contents(last) == before
    (last / "notes.txt").unlink()
    ranks.run(2, link_last, tmp_path)
    assert os.readlink(last) == "epoch=0-step=1.ckpt"


class Plugin(TorchCheckpointIO):
    pass


def through_plugin(path):
    trainer = models.trainer(max_steps=1, plugins=[Plugin()])
    trainer.fit(models.build(), models.loader())
    with pytest.raises(PipeError, match="a plugin cannot replace"):
        trainer.save_checkpoint(path)
    trainer.strategy.remove_checkpoint(path)


def test_a_plugin_is_not_given_a_sharded_checkpoint(ranks, tmp_path):
    save({"step": 1}, path := tmp_path / "a.ckpt")
    shutil.copy(path / "manifest.json", path / "notes.txt")
    ranks.run(2, through_plugin, path)
    assert list(contents(tmp_path)) == ["a.ckpt/notes.txt"]
