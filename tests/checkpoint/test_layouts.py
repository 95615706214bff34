"""A checkpoint opens on any layout."""

import lightning as L
import pytest
import torch

from lightning_pipe import export_checkpoint
from tests.checkpoint import models
from tests.checkpoint.models import FILE, FOLDER, assert_same, fit, joined, own_state

SAVED_AT, EPOCHS = 42, 22  # of two steps each
LAYOUTS = {
    "2 stages": (2, {}),
    "2 x 2": (4, {"data_parallel_size": 2}),
    "interleaved": (2, {"schedule": "interleaved", "chunks_per_rank": 2}),
    "other cuts": (2, {"split_points": ["blocks.1"]}),
}


class Save(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_epoch_end(self, trainer, module):
        if trainer.global_step == SAVED_AT:
            trainer.save_checkpoint(self.path)
            self.state = own_state(module, trainer.optimizers)


class Look(L.Callback):
    def on_train_start(self, trainer, module):
        self.step, self.state = trainer.global_step, own_state(module, trainer.optimizers)


def uninterrupted(path, optimizer, form):
    save = Save(path)
    end = fit(-1, strategy=form, max_epochs=EPOCHS, callbacks=[save], model={"optimizer": optimizer})
    return save.state, end


def resumed(path, strategy, optimizer):
    look, module = Look(), models.build(seed=1, optimizer=optimizer)
    trainer = models.trainer(strategy, [look], max_steps=2 * EPOCHS, use_distributed_sampler=False)
    # The sampler that replicas get would shuffle, so each reads its part of the same batches.
    share = trainer.distributed_sampler_kwargs
    batches = [batch.chunk(share["num_replicas"])[share["rank"]] for batch in models.loader()]
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=path)
    return look.step, look.state, own_state(module, trainer.optimizers)


@pytest.fixture(
    scope="module",
    params=[("sgd", FILE), pytest.param(("Adam", FOLDER), marks=pytest.mark.slow)],
    ids=["file", "folder"],
)
def run(request, ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "four.ckpt"
    saved, end = zip(*ranks.run(4, uninterrupted, path, *request.param))
    assert all(len(each) < len(joined(saved)) for each in saved)
    return path, request.param[0], joined(saved), joined(end)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
@pytest.mark.sample(3)
def test_four_stages_resume_on(ranks, run, layout):
    (path, optimizer, saved, end), (size, strategy) = run, LAYOUTS[layout]
    steps, loaded, after = zip(*ranks.run(size, resumed, path, strategy, optimizer))
    assert set(steps) == {SAVED_AT}
    assert_same(joined(loaded), saved)
    assert all(len(each) < len(saved) for each in loaded)
    torch.testing.assert_close(joined(after), end)


def test_the_file_or_an_export_resumes_on_one_device(run, tmp_path):
    file, optimizer, saved, end = run
    if file.is_dir():
        export_checkpoint(file, file := tmp_path / "one.ckpt")
    look, module = Look(), models.build(seed=1, optimizer=optimizer)
    trainer = models.one_device(max_epochs=EPOCHS, callbacks=[look])
    trainer.fit(module, models.loader(), ckpt_path=file)
    assert look.step == SAVED_AT
    assert_same(look.state, saved)
    torch.testing.assert_close(own_state(module, trainer.optimizers), end)
    weights = {name: value for name, value in saved.items() if ":" not in name}
    assert_same(own_state(models.Model.load_from_checkpoint(file)), weights)


def test_a_checkpoint_of_one_device_resumes_on_stages(ranks, tmp_path):
    module, trainer = (
        models.build(),
        models.one_device(max_epochs=EPOCHS, callbacks=[save := Save(tmp_path / "one.ckpt")]),
    )
    trainer.fit(module, models.loader())
    steps, loaded, after = zip(*ranks.run(2, resumed, save.path, {}, "sgd"))
    assert set(steps) == {SAVED_AT}
    assert_same(joined(loaded), save.state)
    torch.testing.assert_close(joined(after), own_state(module, trainer.optimizers))
