"""Asynchronous saves from a device."""

import lightning as L

from tests.checkpoint.models import assert_same
from tests.checkpoint.test_storage import load
from tests.gpu.devices import simulator
from tests.gpu.models import train
from tests.trainer.helpers import merged, on_pipeline


class Saver(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 2:
            before = simulator().pageable_bytes()
            with simulator().host_syncs() as syncs:
                trainer.save_checkpoint(self.path, weights_only=True)
            self.cost = list(syncs), simulator().pageable_bytes() - before
            self.weights = {name: each.detach().cpu() for name, each in module.named_parameters() if not each.is_meta}


def save_in_passing(new_trainer, path):
    train(new_trainer, callbacks=[saver := Saver(path)])
    return saver.cost, saver.weights


def test_the_copy_goes_through_pinned_memory_and_waits_once(simulated, tmp_path):
    pipe = {"num_microbatches": 2, "async_checkpoint": True}
    costs, weights = zip(*on_pipeline(simulated, 2, pipe, save_in_passing, tmp_path / "a"))
    for syncs, pageable in costs:
        assert (len(syncs), pageable) == (1, 0), syncs
    weights, saved = merged(weights), load(tmp_path / "a")["state_dict"]
    assert_same({name: saved[name].clone() for name in weights}, weights)
