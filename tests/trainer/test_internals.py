"""Pins the private names of Lightning, torchmetrics and torch that the adapters rely on, by what they do."""

import inspect
import signal
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torchmetrics import SumMetric

from lightning_pipe import PipeStrategy
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.patching import replaced
from tests.trainer.helpers import QUIET, Net, loader, table

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def trainer_with(**options):
    return L.Trainer(**QUIET | {"devices": 1} | options)


def after_each_batch(look, **options):
    """What `look(trainer)` gives during an epoch of four batches."""
    seen = []
    callback = LambdaCallback(on_train_batch_end=lambda trainer, *_: seen.append(look(trainer)))
    trainer_with(callbacks=callback, **options).fit(Net(1), loader(table(2, 2, 2, 2)), loader(table(2)))
    return seen


def test_the_trainer_takes_the_chosen_launcher():
    launcher = internals.ScriptLauncher(LightningEnvironment(), 2, 1)
    assert (launcher.num_processes, launcher.num_nodes, launcher.procs) == (2, 1, [])
    with replaced(strategy := PipeStrategy(), "choose_launcher", lambda: launcher):
        assert trainer_with(strategy=strategy).strategy.launcher is launcher


@pytest.mark.parametrize("flag", [False, True])
def test_the_trainers_flags_are_read(flag):
    trainer = trainer_with(strategy=PipeStrategy(), sync_batchnorm=flag, use_distributed_sampler=flag)
    assert (trainer.strategy.syncs_batchnorm, internals.adds_samplers(trainer)) == (flag, flag)


def sampler_kinds():
    kinds = []
    for stops in (False, True):
        trainer = trainer_with(strategy="ddp", use_distributed_sampler=True)
        if stops:
            internals.stop_adding_samplers(trainer)
        trainer.test(Net(1), loader(table(2)), verbose=False)
        kinds.append(type(trainer.test_dataloaders.sampler).__name__)
    return kinds


def test_the_trainer_can_be_kept_from_adding_samplers(ranks):
    assert ranks.run(1, sampler_kinds) == [["DistributedSampler", "SequentialSampler"]]


def test_every_loop_asks_the_last_wrapper_for_its_loaders():
    trainer, data, asked = trainer_with(), loader(table(2)), []
    for name in ("replaced", "last"):
        internals.wrap_loader_requests(trainer, lambda build, name=name: asked.append(name) or build())
    trainer.fit(module := Net(1), data, data)
    trainer.validate(module, data, verbose=False), trainer.test(module, data, verbose=False)
    trainer.predict(module, data)
    assert asked == ["last"] * 5


def join_and_reduce():
    internals.join_process_group(LightningEnvironment(), "gloo", timeout=timedelta(seconds=5))  # it exists already
    return internals.reduce_in_group(torch.tensor(1.0 + dist.get_rank()), dist.group.WORLD, "mean").item()


def test_lightnings_collectives(ranks):
    assert ranks.run(2, join_and_reduce) == [1.5, 1.5]


def test_the_device_mesh():
    internals.set_device_mesh(module := L.LightningModule(), "mesh")
    assert module.device_mesh == "mesh"


def test_restart_checkpoints_are_numbered(tmp_path):
    trainer = trainer_with(default_root_dir=tmp_path)
    Path(internals.restart_path(trainer)).touch()
    assert internals.restart_path(trainer) == str(tmp_path / "hpc_ckpt_2.ckpt")


def test_loggers_that_upload_checkpoints_are_told_from_the_others(tmp_path):
    assert not internals.reads_checkpoints(CSVLogger(tmp_path))
    assert not internals.reads_checkpoints(object.__new__(TensorBoardLogger))
    for kind in (MLFlowLogger, WandbLogger):  # their clients need not be installed
        assert "self._log_model = log_model" in inspect.getsource(kind)
        logger = object.__new__(kind)
        for log_model in (False, "all"):
            logger._log_model = log_model
            assert internals.reads_checkpoints(logger) == bool(log_model)


def test_the_trainers_signal_handling_can_be_replaced():
    trainer, before, handlers = trainer_with(), signal.getsignal(signal.SIGTERM), []
    trainer.callbacks.append(LambdaCallback(on_test_start=lambda *_: handlers.append(signal.getsignal(signal.SIGTERM))))
    with internals.signal_setup_replaced(trainer, lambda: handlers.append("setup")):
        trainer.test(Net(1), loader(table(2)), verbose=False)
    assert handlers == ["setup", before]
    internals.set_received_sigterm(trainer, True)
    assert trainer.received_sigterm


def test_the_loop_asks_whether_to_validate():
    trainer = trainer_with()
    with mock.patch.object(trainer.fit_loop.epoch_loop, internals.SHOULD_VALIDATE, return_value=False):
        trainer.fit(Net(1), loader(table(2)), loader(table(2)))
    assert "val_loss" not in trainer.callback_metrics


def sigterm_broadcasts():
    trainer = trainer_with(strategy="ddp", devices=2)
    with mock.patch.object(trainer.fit_loop.epoch_loop, internals.BROADCAST_SIGTERM) as broadcast:
        trainer.fit(Net(1), loader(table(2)))
    return broadcast.called


def test_the_loop_broadcasts_sigterm(ranks):
    assert ranks.run(2, sigterm_broadcasts) == [True, True]


@pytest.mark.parametrize(
    ("interval", "expected"),
    [(2, (None, False)), (timedelta(hours=1), (3600, False)), (timedelta(microseconds=1), (1e-6, True))],
    ids=str,
)
def test_the_validation_clock(interval, expected):
    def look(trainer):
        return internals.validation_seconds(trainer), internals.is_time_to_validate(trainer)

    assert after_each_batch(look, val_check_interval=interval) == [expected] * 4


def test_the_validation_clock_can_be_overruled():
    def look(trainer):
        answers = []
        for is_time in (True, False):
            with internals.validation_clock_overruled(trainer, is_time):
                answers.append(getattr(trainer.fit_loop.epoch_loop, internals.SHOULD_VALIDATE)(None))
        return answers

    assert after_each_batch(look, val_check_interval=timedelta(hours=1)) == [[True, False]] * 4


def test_where_a_batch_is_in_its_epoch():
    assert after_each_batch(internals.is_accumulating, accumulate_grad_batches=3) == [True, True, False, False]
    assert after_each_batch(internals.has_trained_last_batch) == [False, False, False, True]
    assert after_each_batch(internals.has_trained_last_batch, max_steps=2) == [False, True]


class Stateful:
    def __init__(self):
        self.events = []

    def __iter__(self):
        self.events.append("opened")
        return iter(table(2))

    def state_dict(self):
        return {"place": 1}

    def load_state_dict(self, state):
        self.events.append(state)


class Resuming(Net):
    def __init__(self):
        super().__init__(1)
        self.batches = Stateful()

    def train_dataloader(self):
        return self.batches


def test_a_restored_fit_loop_can_load_its_loaders_and_begin_anew(tmp_path):
    first = trainer_with()
    first.fit(Resuming())
    first.save_checkpoint(tmp_path / "last.ckpt")
    module, trainer = Resuming(), trainer_with(max_epochs=2)
    loop, on_load = trainer.fit_loop, trainer.fit_loop.load_state_dict

    def load(state):
        on_load(state)
        assert loop.is_resuming
        internals.load_loader_states(trainer)
        assert module.batches.events[-2:] == [{"place": 1}, "opened"]
        assert (loop.is_resuming, loop.restarting) == (False, True)
        internals.end_restart(trainer)
        assert (loop.restarting, loop.epoch_loop.restarting) == (False, False)

    with replaced(loop, "load_state_dict", load):
        trainer.fit(module, ckpt_path=tmp_path / "last.ckpt")
    assert module.batches.events[-3:] == [{"place": 1}, "opened", "opened"]
    assert trainer.train_dataloader is module.batches
    internals.forget_training_loaders(trainer)
    assert trainer.train_dataloader is None


def test_a_scaler_skips_the_step_on_the_flags_that_unscaling_returns():
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    unscale = getattr(scaler, internals.UNSCALE_GRADIENTS)

    def overflowing(*args):
        return {device: flag + 1 for device, flag in unscale(*args).items()}

    with replaced(scaler, internals.UNSCALE_GRADIENTS, overflowing):
        scaler.step(torch.optim.SGD([weight], lr=1))
    assert (weight.item(), weight.grad.item()) == (1, 1)


def test_emptying_the_tables_removes_a_modules_hooks():
    module, calls = nn.Identity(), []
    module.register_forward_pre_hook(lambda *_: calls.append("before"))
    module.register_forward_hook(lambda *_: calls.append("after"), with_kwargs=True)
    for hooks in internals.hook_tables(module):
        hooks.clear()
    assert (module(1), calls) == (1, [])


def test_what_a_metric_keeps():
    metric = SumMetric()
    metric(1.0), metric(2.0), metric.compute()
    assert internals.kept_values(metric) == ({"sum_value": 0}, 2, 3)


@pytest.mark.parametrize(("syncs", "total"), [(False, 1), (True, 2)])
def test_whether_a_metric_syncs(syncs, total):
    metric = SumMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda tensor, group: [tensor, tensor])
    metric.update(1.0)
    internals.set_syncs_on_compute(metric, syncs)
    assert metric.compute() == total


def test_lightning_logs_the_step_value_that_is_set():
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.metric(1.0)
            internals.set_step_value(self.metric, torch.tensor(7.0))
            self.log("metric", self.metric)
            return self.loss(batch)

    module, trainer = Logging(1), trainer_with()
    module.metric = SumMetric()
    trainer.fit(module, loader(table(2)))
    assert trainer.callback_metrics["metric"] == 7
