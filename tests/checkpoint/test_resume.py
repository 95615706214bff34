"""On the same layout, a resumed run equals the uninterrupted one bit for bit."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from lightning_pipe import export_checkpoint
from tests.checkpoint import models
from tests.checkpoint.models import assert_same, joined, own_state


class CountsSteps(models.Model):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # opens the loader before its state is restored
        return super().configure_optimizers()


class Stream:
    """Resumable, and noisy from the process's three generators."""

    def __init__(self, replica=0, replicas=1):
        self.numbers, self.position, self.given = range(replica, 12 * replicas, replicas), 0, []

    def __len__(self):
        return len(self.numbers)

    def __iter__(self):
        torch.rand(1)  # as a DataLoader does
        return self._batches()

    def _batches(self):
        while self.position < len(self):
            self.given.append(number := self.numbers[self.position])
            self.position += 1
            noise = torch.randint(99, (4, 2)) + random.randrange(99) + np.random.randint(99)
            yield (noise + number) % models.VOCABULARY

    def state_dict(self):
        return {"position": self.position, "next": self.numbers[self.position % len(self)]}

    def load_state_dict(self, state):
        self.position, self.given = state["position"], []
        assert state["next"] == self.numbers[self.position]


def start(kind, resume):
    seed = 100 * bool(resume) + torch.distributed.get_rank()
    random.seed(seed)
    np.random.seed(seed)
    return models.build(kind, seed=seed, dropout=0.3)


def by_epochs(folder, limit, resume=None, asynchronous=False):
    module = start(CountsSteps, resume)
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=0 if resume else -1)
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3))
    trainer = models.trainer(
        {"async_checkpoint": asynchronous}, [saver], plugins=[scaler], num_sanity_val_steps=1, **limit
    )
    trainer.fit(module, models.loader(shuffle=True), models.loader(1), ckpt_path=resume)
    return own_state(module, trainer.optimizers) | {"scale": torch.tensor(scaler.scaler.get_scale())}


@pytest.mark.parametrize(("limit", "asynchronous"), [({"max_epochs": 4}, True), ({"max_steps": 8}, False)])
def test_after_an_epoch_with_dropout_shuffling_and_a_loss_scale(ranks, tmp_path, limit, asynchronous):
    whole = joined(ranks.run(2, by_epochs, tmp_path, limit, asynchronous=asynchronous))
    assert whole["scale"] == 16
    assert_same(joined(ranks.run(2, by_epochs, tmp_path, limit, tmp_path / "epoch=1.ckpt")), whole)


def by_steps(folder, resume=None):
    module = start(CountsSteps, resume)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=0 if resume else -1)
    trainer = models.trainer({"data_parallel_size": 2}, [saver], max_epochs=1)
    stream = Stream(trainer.distributed_sampler_kwargs["rank"], 2)
    trainer.fit(module, stream, ckpt_path=resume)
    return own_state(module, trainer.optimizers), stream.given


def test_in_the_middle_of_an_epoch_with_two_replicas_and_a_stateful_loader(ranks, tmp_path):
    whole, _ = zip(*ranks.run(4, by_steps, tmp_path))
    after, given = zip(*ranks.run(4, by_steps, tmp_path, tmp_path / "step=5.ckpt"))
    assert list(given) == [list(range(10 + rank % 2, 24, 2)) for rank in range(4)]
    assert_same(joined(after), joined(whole))

    export_checkpoint(tmp_path / "step=5.ckpt", file := tmp_path / "one.ckpt")
    models.one_device(max_epochs=1).fit(models.build(), stream := Stream(0, 2), ckpt_path=file)
    assert stream.given == list(range(10, 24, 2))
