"""Saving and resuming in a pipeline give what they give on one device."""

from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint

from tests.trainer.helpers import (
    TiedNet,
    assert_same,
    fit,
    on_one_device,
    on_pipeline,
    outcome,
    shares,
    table,
    text,
)
from tests.trainer.test_logging import Measured


def fit_in_two_parts(new_trainer, path):
    first, second = new_trainer(), new_trainer(max_epochs=2)
    first.fit(TiedNet(), shares(first, text(*[5] * 10)))
    first.save_checkpoint(path)
    second.fit(module := TiedNet(), shares(second, text(*[5] * 10)), ckpt_path=path)
    return outcome(second, module)


def test_tied_weights_stay_equal_across_a_resume(ranks, tmp_path):
    pipe = {"pipeline_parallel_size": 2, "schedule": "1f1b", "num_microbatches": 2}
    found = on_pipeline(ranks, 4, pipe, fit_in_two_parts, tmp_path / "half.ckpt")
    assert all("head.weight" in each["weights"] and each["steps"] == 20 for each in found)
    assert_same(found, on_one_device(ranks, fit, TiedNet, text(*[5] * 10), max_epochs=2))


def keep_the_best(new_trainer, folder):
    savers = [
        ModelCheckpoint(folder, "loss-{epoch}", monitor="val_loss", save_top_k=2),
        ModelCheckpoint(folder, "accuracy-{epoch}", monitor="accuracy_epoch", mode="max", save_top_k=2),
    ]
    trainer = new_trainer(callbacks=savers, enable_checkpointing=True, max_epochs=3)
    trainer.fit(Measured(), shares(trainer, table(8, 8)), shares(trainer, table(10, seed=2)))
    return [{Path(path).name: score for path, score in saver.best_k_models.items()} for saver in savers]


def test_model_checkpoint_sees_the_loss_and_the_accuracy_of_one_device(ranks, tmp_path):
    expected = on_one_device(ranks, keep_the_best, tmp_path / "one")
    assert [len(scores) for scores in expected] == [2, 2]
    assert_same(on_pipeline(ranks, 4, {"data_parallel_size": 2}, keep_the_best, tmp_path / "pipe"), expected)
