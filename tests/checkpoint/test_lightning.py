"""Lightning's own ways to save and load."""

import json
import os

import fsspec
import pytest
import torch
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from torch import nn

from lightning_pipe import export_checkpoint
from tests.checkpoint import models
from tests.checkpoint.models import FOLDER, assert_same, fit, in_both_forms, joined, own_state


class Scored(models.Model):
    def validation_step(self, batch, batch_idx):
        self(batch[:, 0])
        self.log("score", [3.0, 1.0, 2.0, 4.0, 5.0][self.current_epoch])

    def on_train_epoch_end(self):
        self.history = [*getattr(self, "history", []), own_state(self)]


def best_and_last(folder, strategy, save_last):
    def saver():
        return ModelCheckpoint(folder, "{epoch}", monitor="score", save_top_k=2, save_last=save_last)

    module, trainer = models.build(Scored), models.trainer(strategy, [saver()], max_epochs=3, limit_train_batches=1)
    trainer.fit(module, models.loader(), models.loader(1))
    names = sorted(os.listdir(folder))
    trainer.validate(module, models.loader(1), ckpt_path="best", verbose=False)
    fresh = models.build(seed=1)
    models.trainer(strategy, [saver()]).validate(fresh, models.loader(1), ckpt_path="last", verbose=False)
    return names, own_state(module), module.history[1], own_state(fresh), module.history[2]


@pytest.mark.parametrize(
    ("strategy", "save_last"),
    [
        ({}, True),
        ({"async_checkpoint": True}, True),
        ({"async_checkpoint": True}, "link"),
        (FOLDER, True),
    ],
)
def test_top_k_best_and_last(ranks, tmp_path, strategy, save_last):
    names, best, at_best, last, at_last = zip(*ranks.run(2, best_and_last, tmp_path, strategy, save_last))
    assert names[0] == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    assert_same(joined(best), joined(at_best))
    assert_same(joined(last), joined(at_last))
    if strategy.get("save_distributed_checkpoint"):
        assert len(os.listdir(tmp_path / "last.ckpt")) == 4, "overwriting leaves no old shards"
    assert_same(own_state(models.Model.load_from_checkpoint(tmp_path / "last.ckpt")), joined(at_last))


def weights_alone(folder):
    saver = ModelCheckpoint(folder, "weights", save_weights_only=True)
    module, fresh = models.build(), models.build(seed=1)
    models.trainer(FOLDER, [saver], max_epochs=1).fit(module, models.loader())
    models.trainer().validate(fresh, models.loader(1), ckpt_path=saver.best_model_path, verbose=False)
    return own_state(module), own_state(fresh)


def test_weights_only_and_ties_are_stored_once(ranks, tmp_path):
    saved, loaded = zip(*ranks.run(2, weights_alone, tmp_path))
    assert_same(joined(loaded), joined(saved))
    records = json.loads((tmp_path / "weights.ckpt/manifest.json").read_text())["tensors"]
    assert [["state_dict", "embed.weight"], ["state_dict", "head.weight"]] in [each["paths"] for each in records]
    stored = sum(shard.stat().st_size for shard in (tmp_path / "weights.ckpt").glob("shard-*"))
    assert stored == sum(each.nbytes for name, each in joined(saved).items() if name != "head.weight")


class Counting(nn.Linear):
    """Has extra state that changes only where it runs, and stores its weight doubled under another name."""

    def __init__(self):
        super().__init__(models.WIDTH, models.WIDTH)
        self.seen = {"rows": 0, "total": torch.zeros(())}
        self.register_state_dict_post_hook(self.pack)
        self.register_load_state_dict_pre_hook(self.unpack)

    @staticmethod
    def pack(module, state, prefix, metadata):
        state[prefix + "doubled"] = 2 * state.pop(prefix + "weight")

    @staticmethod
    def unpack(module, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "doubled") / 2

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Hooked(models.Model):
    def __init__(self):
        super().__init__(blocks=4)
        self.blocks[3].linear = Counting()

    def on_train_end(self):
        if not (last := self.blocks[3].linear).weight.is_meta:
            last.seen = {"rows": 16, "total": torch.tensor(5.0)}

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "kept"
        checkpoint["copies"] = {name: each.detach().clone() for name, each in self.named_parameters()}
        checkpoint["state_dict"]["old_name"] = checkpoint["state_dict"].pop("blocks.2.gain")

    def on_load_checkpoint(self, checkpoint):
        self.note, self.copies = checkpoint["note"], checkpoint["copies"]
        checkpoint["state_dict"]["blocks.2.gain"] = checkpoint["state_dict"].pop("old_name")
        checkpoint["state_dict"]["blocks.2.linear.bias"].add_(1)


def parameters(module):
    return {name: each.detach().clone() for name, each in module.named_parameters() if not each.is_meta}


def with_hooks(path, form):
    module, fresh, trainer = models.build(Hooked), models.build(Hooked, seed=1), models.trainer(form, max_steps=1)
    trainer.fit(module, models.loader())
    trainer.save_checkpoint(path)
    models.trainer().validate(fresh, models.loader(1), ckpt_path=path, verbose=False)
    assert fresh.note == "kept"
    assert fresh.blocks[3].linear.seen == {"rows": 16, "total": 5.0}
    return parameters(module), parameters(fresh), fresh.copies


@in_both_forms
def test_hooks_and_extra_state(ranks, tmp_path, form):
    saved, loaded, copies = zip(*ranks.run(2, with_hooks, tmp_path / "a.ckpt", form))
    saved = joined(saved)
    assert_same(copies[1], saved)
    expected = saved | {"blocks.2.linear.bias": saved["blocks.2.linear.bias"] + 1}
    assert_same(joined(loaded), expected)
    export_checkpoint(tmp_path / "a.ckpt", tmp_path / "one.ckpt")
    exported = torch.load(tmp_path / "one.ckpt")["state_dict"]
    assert_same(exported["blocks.3.linear.doubled"], 2 * saved["blocks.3.linear.weight"])


def validate(path, strict, **model):
    module = models.build(seed=1, **model)
    module.strict_loading = strict
    models.trainer().validate(module, models.loader(1), ckpt_path=path, verbose=False)
    return own_state(module)


def test_strict_loading(ranks, tmp_path):
    saved = joined(ranks.run(2, fit, 1, path := tmp_path / "a.ckpt", model={"blocks": 4}))
    for blocks, complaint in ((5, 'Missing key(s) in state_dict: "blocks.4.gain"'), (3, "Unexpected key(s)")):
        for error in ranks.errors(2, validate, path, True, blocks=blocks):
            assert complaint in error
            assert str(path) in error
    loaded = joined(ranks.run(2, validate, path, False, blocks=5))
    assert_same(loaded["blocks.3.linear.weight"], saved["blocks.3.linear.weight"])


def compiled(path, resume):
    module = models.build(seed=resume, blocks=4)
    for index in (1, 3) if resume else (0, 3):
        module.blocks[index] = torch.compile(module.blocks[index], backend="eager")
    trainer = models.trainer({"activation_checkpointing": 1}, max_steps=1)
    trainer.fit(module, models.loader(), ckpt_path=path if resume else None)
    trainer.save_checkpoint(path)
    return own_state(module, trainer.optimizers)


@pytest.mark.slow
def test_compiled_and_recomputed_blocks_load_strictly_into_the_plain_module(ranks, tmp_path):
    saved = joined(ranks.run(2, compiled, path := tmp_path / "a.ckpt", False))
    assert b"_orig_mod" not in path.read_bytes()
    assert_same(joined(ranks.run(2, compiled, path, True)), saved)
    export_checkpoint(path, file := tmp_path / "one.ckpt")
    loaded = own_state(models.Model.load_from_checkpoint(file, strict=True))
    assert_same(loaded, {name: value for name, value in saved.items() if ":" not in name})


def test_an_optimizer_that_makes_its_state_at_once(ranks, tmp_path):
    whole = joined(ranks.run(2, fit, 4, model={"optimizer": "Adagrad"}))
    ranks.run(2, fit, 2, path := tmp_path / "a.ckpt", model={"optimizer": "Adagrad"})
    assert_same(joined(ranks.run(2, fit, 4, None, path, model={"optimizer": "Adagrad"})), whole)


def register_bucket(folder):
    class Bucket(DirFileSystem):
        protocol, cachable = "bucket", False

        def __init__(self):
            super().__init__(str(folder), LocalFileSystem())

    fsspec.register_implementation("bucket", Bucket, clobber=True)


def in_bucket(folder, epochs, resume=None):
    register_bucket(folder)
    saver = ModelCheckpoint("bucket://runs/a", "{epoch}", monitor="step", mode="max", save_top_k=2)
    return fit(-1, resume=resume, max_epochs=epochs, callbacks=[saver])


def test_save_rotate_resume_and_export_through_fsspec(ranks, tmp_path):
    whole = joined(ranks.run(2, in_bucket, tmp_path, 3))
    assert sorted(os.listdir(tmp_path / "runs/a")) == ["epoch=1.ckpt", "epoch=2.ckpt"]
    assert_same(joined(ranks.run(2, in_bucket, tmp_path, 3, "bucket://runs/a/epoch=1.ckpt")), whole)
    register_bucket(tmp_path)
    for name in ("one.ckpt", "one.safetensors"):
        export_checkpoint("bucket://runs/a/epoch=2.ckpt", f"bucket://{name}")
        assert_same(torch.load(tmp_path / name).get("state_dict", whole)["head.weight"], whole["head.weight"])
    assert_same(joined(ranks.run(2, in_bucket, tmp_path, 3, "bucket://one.ckpt")), whole)


class Marking(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint | {"mark": True}, path)


@pytest.mark.parametrize("strategy", [{}, {"data_parallel_size": 2, "sharding": "optimizer"}], ids=["stages", "shards"])
def test_a_checkpoint_plugin_gets_the_whole_checkpoint(ranks, tmp_path, strategy):
    ranks.run(2, fit, 1, own := tmp_path / "own.ckpt", strategy=strategy)
    ranks.run(2, fit, 1, path := tmp_path / "a.ckpt", strategy=strategy, plugins=[Marking()])
    found, expected = torch.load(path), torch.load(own)
    assert found.keys() == {"mark", *expected}
    assert_same(found["state_dict"], expected["state_dict"])
    assert_same(found["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])
    assert_same(joined(ranks.run(2, fit, 1, None, path, plugins=[Marking()])), joined(ranks.run(2, fit, 1, None, own)))


class InMemory(CheckpointIO):
    """Its paths mean nothing to a file system."""

    def __init__(self):
        self.saved = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.saved[path] = checkpoint, storage_options

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return self.saved[path][0]

    def remove_checkpoint(self, path):
        del self.saved[path]


def in_memory():
    module, trainer = models.build(), models.trainer(max_steps=1, plugins=[plugin := InMemory()])
    trainer.fit(module, models.loader())
    for name in "ab":
        trainer.save_checkpoint(f"vault://{name}", storage_options="cold")
    trainer.strategy.remove_checkpoint("vault://a")
    return own_state(module), {path: (each["state_dict"], options) for path, (each, options) in plugin.saved.items()}


def test_a_plugin_needs_no_file_system_and_is_called_on_the_first_rank(ranks):
    states, (first, second) = zip(*ranks.run(2, in_memory))
    [(path, (weights, options))] = first.items()
    assert (path, options, second) == ("vault://b", "cold", {})
    assert_same(dict(weights), joined(states))


def in_passing(folder, is_lightnings):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    plugin = AsyncCheckpointIO() if is_lightnings else Marking()
    fit(2, strategy={"async_checkpoint": not is_lightnings}, callbacks=[saver], plugins=[plugin])


@pytest.mark.parametrize("is_lightnings", [False, True])
def test_a_plugin_may_write_in_the_background(ranks, tmp_path, is_lightnings):
    ranks.run(2, in_passing, tmp_path, is_lightnings)
    assert_same(joined(ranks.run(2, fit, 1, None, tmp_path / "step=1.ckpt")), joined(ranks.run(2, fit, 1)))


def test_a_plugin_and_a_folder_exclude_each_other(ranks):
    for error in ranks.errors(2, fit, 1, strategy=FOLDER, plugins=[Marking()]):
        assert "Leave out one of the two" in error


class Scaled(models.Model):
    def __init__(self, scale=1.0):
        super().__init__(blocks=4, dropout=0.3)
        self.scale, self.example_input_array = scale, torch.arange(4)

    def forward(self, tokens):
        return super().forward(tokens) * self.scale


def checked(path, resume=False, check=True, scale=1.0):
    module = models.build(Scaled, seed=resume, scale=scale)
    callbacks = [] if resume else [ModelCheckpoint(path.parent, path.stem, every_n_train_steps=1)]
    trainer = models.trainer({"verify_checkpoint_forward": check}, callbacks, max_steps=3 if resume else 2)
    trainer.fit(module, models.loader(), ckpt_path=path if resume else None)
    return own_state(module)


def test_the_forward_check_passes_on_another_layout_and_notices_changed_code(ranks, tmp_path):
    with_check = joined(ranks.run(2, checked, path := tmp_path / "a.ckpt"))
    assert_same(with_check, joined(ranks.run(2, checked, tmp_path / "b.ckpt", check=False)))
    ranks.run(4, checked, path, resume=True)
    for error in ranks.errors(2, checked, path, resume=True, scale=1.01):
        assert "`forward` now gives an output 0 that is off" in error
    for error in ranks.errors(2, fit, 1, strategy={"verify_checkpoint_forward": True}):
        assert "example_input_array" in error
