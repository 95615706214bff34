"""A signal that reaches one rank, at any moment, is acted on by all at the same step."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.faults.job import Batches, Model, assert_same_weights, new_trainer, wait_until

USR1, TERM = signal.SIGUSR1, signal.SIGTERM


class Signaller(Callback):
    """Signals its own process, once, if that is the given rank's. `place` is a hook, or a pass of this rank's stage."""

    def __init__(self, number, rank, place, batch):
        self.number, self.rank, self.place, self.batch, self.started = number, rank, place, batch, 0

    def passing(self, place):
        if (dist.group.WORLD.rank(), place, self.started - 1) == (self.rank, self.place, self.batch):
            self.place = None
            os.kill(os.getpid(), self.number)

    def on_train_batch_start(self, trainer, module, *_):
        self.started += 1
        self.accumulators = getattr(self, "accumulators", [])  # their hooks run within each backward pass
        for block in module.blocks if self.started == 2 else ():
            if not block.linear.weight.is_meta:
                block.linear.register_forward_hook(lambda *_: self.passing("forward"))
                self.accumulators.append(torch.autograd.graph.get_gradient_edge(block.linear.weight).node)
                self.accumulators[-1].register_prehook(lambda _: self.passing("backward"))

    def setup(self, *_, **__):
        self.passing("setup")

    def on_before_optimizer_step(self, *_):
        self.passing("update")

    def on_validation_batch_start(self, *_):
        self.passing("validation")

    def on_train_epoch_end(self, *_):
        self.passing("epoch end")


def pretend_slurm(folder, status=0, **more):
    """Until the rank's next call."""
    rank, size = dist.get_rank(), dist.get_world_size()
    (tools := folder / f"bin{rank}").mkdir(exist_ok=True)
    (tools / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{folder}/scontrol.log"\nexit {status}\n')
    (tools / "scontrol").chmod(0o755)
    variables = {"NTASKS": size, "NTASKS_PER_NODE": size, "NNODES": 1, "NODEID": 0, "PROCID": rank, "LOCALID": rank}
    variables |= {"JOB_ID": 77, "JOB_NAME": "job", **more}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in variables.items()}, PATH=str(tools))


def train(folder, sent=None, slurm=None, pipe=None, saver=None, model=Model, **options):
    if slurm is not None:
        pretend_slurm(folder, **slurm)
    callbacks = ([Signaller(*sent)] if sent else []) + ([ModelCheckpoint(folder, **saver)] if saver else [])
    module, trainer = model(), new_trainer(folder, pipe, callbacks, **options)
    handlers, has_left = [signal.getsignal(number) for number in signal.valid_signals()], False
    try:
        trainer.fit(module)
    except SIGTERMException:
        has_left = True
    assert trainer.received_sigterm == has_left
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    assert "lightning_pipe_interrupts" not in [thread.name for thread in threading.enumerate()]
    return has_left, trainer.global_step, module.seen, module.own_weights()


def requeues(folder):
    log = folder / "scontrol.log"
    return log.read_text().splitlines() if log.exists() else []


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*.ckpt"))


class Shuffled(Model):
    """Its loader has no state, so it resumes exactly only between epochs."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader(super().train_dataloader().rows.flatten(0, 1), 8, shuffle=True)


class Endless(Batches):
    """Each epoch goes on where the one before ended."""

    def __iter__(self):
        while True:
            self.position += 1
            yield self.rows[self.position - 1]


class Streaming(Model):
    def train_dataloader(self):
        return Endless(8)


CASES = {  # the signal, its rank, its place and its batch; options; the step at which all ranks leave
    "forward": ((USR1, 0, "forward", 1), {}, 2),
    "backward": ((USR1, 1, "backward", 5), {}, 6),
    "setup": ((USR1, 1, "setup", -1), {}, 1),
    "last batch of an epoch": ((USR1, 1, "update", 3), {}, 4),
    "a plain loader": ((USR1, 0, "update", 3), {"model": Shuffled, "max_epochs": 3}, 4),
    "a plain loader under max_steps": ((USR1, 0, "update", 3), {"model": Shuffled, "max_steps": 7}, 4),
    "a stream": ((USR1, 0, "update", 3), {"model": Streaming, "limit_train_batches": 4}, 4),
    "validation in mid-epoch": ((USR1, 0, "validation", 1), {"val_check_interval": 2}, 2),
    "epoch end under max_steps": ((USR1, 1, "epoch end", 3), {"max_steps": 7}, 4),
    "accumulation": ((USR1, 0, "backward", 6), {"accumulate_grad_batches": 3}, 3),
    "asynchronous saves": ((USR1, 1, "forward", 2), {"pipe": {"async_checkpoint": True}}, 3),
    "sigterm": ((TERM, 1, "forward", 1), {}, 2),
    "sigterm in validation": ((TERM, 0, "validation", 3), {}, 4),
}


@pytest.mark.parametrize(("sent", "options", "step"), CASES.values(), ids=CASES)
@pytest.mark.slow
@pytest.mark.sample(4)
def test_one_checkpoint_one_requeue_and_an_exact_resume(ranks, tmp_path, sent, options, step):
    never = (*sent[:2], None, None)  # the same hooks, on which the order of a window's sums depends
    _, _, whole, expected = zip(*ranks.run(2, train, tmp_path, never, **options))
    has_left, steps, before, _ = zip(*ranks.run(2, train, tmp_path, sent, {}, **options))
    assert (has_left, steps) == ((True, True), (step, step))
    assert checkpoints(tmp_path) == ["hpc_ckpt_1.ckpt"]
    assert requeues(tmp_path) == (["requeue 77"] if sent[0] == USR1 else [])
    _, _, after, found = zip(*ranks.run(2, train, tmp_path, None, {}, **options))
    assert before[0] + after[0] == whole[0]  # no batch, validation or epoch end is lost or repeated
    assert_same_weights(found, expected)


def test_an_array_task_with_replicas_and_a_signal_of_its_own(ranks, tmp_path):
    options = {"pipe": {"data_parallel_size": 2}, "slurm": {"ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 7}}
    found = ranks.run(4, train_with_sighup, tmp_path, (signal.SIGHUP, 3, "backward", 1), **options)
    assert [each[:2] for each in found] == [(True, 2)] * 4
    assert requeues(tmp_path) == ["requeue 70_7"]


def train_with_sighup(folder, sent, slurm, pipe):
    pretend_slurm(folder, **slurm)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would have it ignored
    return train(folder, sent, None, pipe, plugins=[SLURMEnvironment(requeue_signal=signal.SIGHUP)])


def test_training_goes_on_if_the_requeue_is_refused(ranks, tmp_path):
    found = ranks.run(2, train, tmp_path, (USR1, 1, "forward", 1), {"status": 1})
    assert [each[:2] for each in found] == [(False, 8)] * 2
    assert (checkpoints(tmp_path), requeues(tmp_path)) == (["hpc_ckpt_1.ckpt"], ["requeue 77"])


def test_a_job_in_its_last_step_is_not_requeued(ranks, tmp_path):
    found = ranks.run(2, train, tmp_path, (USR1, 1, "forward", 7), {})
    assert [each[:2] for each in found] == [(False, 8)] * 2
    assert checkpoints(tmp_path) == requeues(tmp_path) == []


def terminate_with_own_handler(folder):
    calls = []
    signal.signal(TERM, lambda *_: calls.append(TERM))
    saver = {"filename": "{step}", "save_on_exception": True, "every_n_epochs": 9}
    return *train(folder, (TERM, 1, "backward", 2), saver=saver)[:2], len(calls)


def test_sigterm_without_slurm_leaves_saving_to_the_callbacks(ranks, tmp_path):
    assert ranks.run(2, terminate_with_own_handler, tmp_path) == [(True, 3, 0), (True, 3, 1)]
    assert checkpoints(tmp_path) == ["step=3.ckpt"]


class WithWorker(Model):
    """SIGTERM reaches the loader's worker too, as from a scheduler."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(32, 8), 8, num_workers=1, multiprocessing_context="fork")

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 1 and self.global_rank == 0:
            [worker] = torch.multiprocessing.active_children()
            os.kill(os.getpid(), TERM)
            if not (sender := os.fork()):  # a worker exits quietly if the signal comes from its parent
                os.kill(worker.pid, TERM)
                os._exit(0)
            os.waitpid(sender, 0)
            wait_until(lambda: os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def terminate_with_worker(folder):
    pretend_slurm(folder)
    with pytest.raises(SIGTERMException):
        new_trainer(folder).fit(WithWorker())


def test_sigterm_saves_although_it_kills_the_loaders_workers(ranks, tmp_path):
    ranks.run(2, terminate_with_worker, tmp_path)
    assert checkpoints(tmp_path) == ["hpc_ckpt_1.ckpt"]


class WithSpawnedWorker(Model):
    """The requeue signal reaches the loader's worker too, which has inherited no handler."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(64, 8), 8, num_workers=1, multiprocessing_context="spawn")

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 0:
            for worker in torch.multiprocessing.active_children():
                os.kill(worker.pid, USR1)
        if self.global_step == 5:  # later than the batches that the worker had ready
            os.kill(os.getpid(), USR1)


def requeue_with_a_spawned_worker(folder):
    pretend_slurm(folder)
    with pytest.raises(SIGTERMException):
        (trainer := new_trainer(folder)).fit(WithSpawnedWorker())
    return trainer.global_step


@pytest.mark.slow
def test_a_spawned_worker_outlives_the_requeue_signal(ranks, tmp_path):
    assert ranks.run(1, requeue_with_a_spawned_worker, tmp_path) == [6]
    assert requeues(tmp_path) == ["requeue 77"]


def validate(folder, number):
    pretend_slurm(folder)
    new_trainer(folder, callbacks=[Signaller(number, 1, "validation", -1)]).validate(Model(), verbose=False)


def test_evaluation_ends_on_sigterm_and_is_not_requeued(ranks, tmp_path):
    other, signalled = ranks.errors(2, validate, tmp_path, TERM)
    assert signalled.startswith("SIGTERMException")
    assert "Rank 1 stopped the job: SIGTERMException" in other
    ranks.run(2, validate, tmp_path, USR1)
    assert checkpoints(tmp_path) == requeues(tmp_path) == []
