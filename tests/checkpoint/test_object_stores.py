"""Storage where each request costs, and where a killed save cannot be hidden by renaming."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_pipe.checkpoint.location import Location
from tests.checkpoint import models
from tests.checkpoint.stores import register_store
from tests.checkpoint.test_storage import load, save


def test_a_shard_is_opened_once_and_only_the_wanted_bytes_are_fetched(tmp_path):
    store = register_store(tmp_path)
    weights = {str(index): torch.full((1000,), index) for index in range(40)}
    save({"state_dict": weights}, "store://run/a")
    stored = load("store://run/a")["state_dict"]
    store.counts.clear()
    for name in list(weights)[::-4]:
        assert torch.equal(stored[name].clone(), weights[name])
    assert store.counts == {"opens": 1, "requests": 10, "bytes": 10 * weights["0"].nbytes}


def unfinished(url):
    """What a kill leaves just before the manifest."""
    save({}, url)
    (Location.of(url) / "manifest.json").delete()


class Start(L.Callback):
    def on_train_start(self, trainer, module):
        self.step = trainer.global_step


def train(folder, steps, save=None, resume=None, saver=False):
    register_store(folder)
    callbacks = [start := Start(), *[ModelCheckpoint("store://run", "a", save_last=True)] * saver]
    trainer = models.trainer(None, callbacks, max_steps=steps, default_root_dir="store://run")
    trainer.fit(models.build(blocks=2), models.loader(), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return start.step


def test_a_restart_passes_over_saves_that_were_killed(ranks, tmp_path):
    register_store(tmp_path)
    unfinished("store://run/hpc_ckpt_1.ckpt")
    assert ranks.run(2, train, tmp_path, 2, "store://run/hpc_ckpt_2.ckpt", "hpc") == [0, 0]
    for number in (9, 10):
        unfinished(f"store://run/hpc_ckpt_{number}.ckpt")
    assert ranks.run(2, train, tmp_path, 3, None, "hpc") == [2, 2]
    for error in ranks.errors(2, train, tmp_path, 3, None, "store://run/hpc_ckpt_9.ckpt"):
        assert "the save did not finish" in error


def test_a_killed_save_takes_up_no_name(ranks, tmp_path):
    register_store(tmp_path)
    for name in ("a", "last"):
        unfinished(f"store://run/{name}.ckpt")
    ranks.run(2, train, tmp_path, 2, saver=True)
    assert Location.of("store://run").names() == {"a.ckpt", "last.ckpt"}
    assert len(Location.of("store://run/last.ckpt").names()) == 4
