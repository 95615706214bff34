"""Checkpoints move between sharding modes, with the optimizer's whole state."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.optim.scenarios import TWO_BY_TWO, Awkward, train, whole
from tests.trainer.helpers import assert_same, loader, on_one_device, on_pipeline, text

slow = pytest.mark.slow
LAYOUTS = {
    "stages": (2, {}),
    "optimizer": (2, {"pipeline_parallel_size": 1, "sharding": "optimizer"}),
    "parameters": (2, {"pipeline_parallel_size": 1, "sharding": "parameters"}),
    "stages_optimizer": (4, TWO_BY_TWO | {"sharding": "optimizer", "split_points": ["blocks.6"]}),
    "stages_parameters": (4, TWO_BY_TWO | {"sharding": "parameters", "split_points": ["blocks.6"]}),
}


def save_while_training(new_trainer, optimizer, folder):
    saver = ModelCheckpoint(folder, "a", every_n_train_steps=3)
    train(new_trainer, optimizer, callbacks=saver, enable_checkpointing=True)


def finish(new_trainer, optimizer, load=None):
    return train(new_trainer, optimizer, load=load, max_epochs=2)[0]


@pytest.mark.parametrize(
    ("optimizer", "first", "second"),
    [
        ("adamw_fused", "parameters", "optimizer"),
        ("madgrad", "optimizer", "stages"),
        ("sm3", "stages", "optimizer"),
        pytest.param("sm3", "stages_optimizer", "stages", marks=slow),
        pytest.param("adagrad", "stages", "stages_parameters", marks=slow),
        pytest.param("sgd", "stages_parameters", "optimizer", marks=slow),
    ],
)
def test_a_run_goes_on_under_another_mode(ranks, tmp_path, optimizer, first, second):
    on_pipeline(ranks, *LAYOUTS[first], save_while_training, optimizer, tmp_path)
    found = on_pipeline(ranks, *LAYOUTS[second], finish, optimizer, tmp_path / "a.ckpt")
    assert_same(found, on_one_device(ranks, finish, optimizer))


def test_a_single_file_saved_after_fit_resumes_on_one_device_and_back(ranks, tmp_path):
    size, pipe = LAYOUTS["parameters"]
    on_pipeline(ranks, size, pipe, train, "madgrad", save=tmp_path / "a")
    expected = on_one_device(ranks, finish, "madgrad")
    assert_same([on_one_device(ranks, finish, "madgrad", tmp_path / "a")], expected)
    assert_same(on_pipeline(ranks, size, pipe, finish, "madgrad", tmp_path / "a"), expected)


def train_in_bf16(new_trainer, epochs, load=None, save=None):
    module, trainer = Awkward("adam"), new_trainer(precision="bf16-true", max_epochs=epochs)
    trainer.fit(module, loader(text(5, 4)), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    states = trainer.optimizers[0].state.values()
    return whole(module), {each.dtype for state in states for key, each in state.items() if key != "step"}


def test_master_weights_resume_exactly_or_are_left_out(ranks, tmp_path):
    masters, path = {"master_weights": True}, tmp_path / "a"
    (size, first), (_, second) = LAYOUTS["parameters"], LAYOUTS["optimizer"]
    expected = on_pipeline(ranks, size, first | masters, train_in_bf16, 2)[0]
    on_pipeline(ranks, size, first | masters, train_in_bf16, 1, save=path)
    assert_same(on_pipeline(ranks, size, second | masters, train_in_bf16, 2, path), expected, {"rtol": 0, "atol": 0})
    assert expected[1] == {torch.float32}
    assert on_pipeline(ranks, size, second, train_in_bf16, 2, path)[0][1] == {torch.bfloat16}
