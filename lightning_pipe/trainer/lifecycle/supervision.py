"""Sees to it that the ranks of a job start alike, and stop together: on request, on a signal or on an error."""

import atexit
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning_pipe.comm import PeerFailure, Topology
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.compiler import more_recompiles
from lightning_pipe.compat.lightning import (
    SIGTERMException,
    Trainer,
    TrainerFn,
    TrainerStatus,
    counterpart,
    namespace_of,
)
from lightning_pipe.compat.python import add_note
from lightning_pipe.errors import Exhausted
from lightning_pipe.options import Options
from lightning_pipe.patching import replaced
from lightning_pipe.trainer.lifecycle import launch, requeue
from lightning_pipe.trainer.lifecycle.lockstep import Lockstep
from lightning_pipe.trainer.lifecycle.signals import Signals, sparing_workers, watching_interrupts

LINGER_SECONDS = 3.0  # for the ranks that this process started to report an error and exit


class Supervisor:
    """Checks that all ranks start a run with equal settings, and stops them together on a request, signal or error."""

    def __init__(self) -> None:
        self._run: _Run | None = None
        self._latest: _Run | None = None  # kept after its end, since Lightning calls `on_fit_end` and `teardown` later

    def begin(self, trainer: Trainer, topology: Topology, options: Options, **other_settings: Any) -> None:
        """Install a run's signal handlers and the loop patches that make all ranks stop together. Collective.

        Raises unless the Trainer's settings, `options` and `other_settings` are the same on all ranks.
        """
        self.end()
        self._run = self._latest = _Run(trainer, topology)
        launch.check_same_settings(trainer, options, other_settings, topology.world)

    def during_run(self, patches: AbstractContextManager[None]) -> None:
        assert self._run is not None
        self._run.patches.enter_context(patches)

    def on_loop_start(self) -> None:
        """As training starts, set `trainer.should_stop` on all ranks if an `on_train_start` hook has set it on any."""
        if self._run is not None and self._run.trainer.training:
            self._run.lockstep.agree("the start of training")

    def on_validation_end(self) -> None:
        """After a validation within `fit`, set `trainer.should_stop` on all ranks if a hook has set it on any."""
        if self._run is not None and self._run.trainer.state.fn == TrainerFn.FITTING:
            self._run.lockstep.agree("the end of validation")

    def step(self, run: Callable[..., Any], *args: Any) -> Any:
        """Call `run`, a training or evaluation step, after a barrier that detects ranks which have skipped it.

        A stray `StopIteration` in it becomes an error, since Lightning would end the epoch on that rank alone.
        """
        return run(*args) if self._run is None else self._run.step(run, *args)

    def on_exception(self, exception: BaseException) -> None:
        if self._latest is not None and exception is not self._latest.agreed_exit:
            self._latest.fail(exception)

    def end(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.patches.close()


class _Run:
    """The signal handlers, loop patches and error handling of one `fit`, `validate`, `test` or `predict` call."""

    def __init__(self, trainer: Trainer, topology: Topology) -> None:
        self.trainer, self._topology = trainer, topology
        self.agreed_exit: BaseException | None = None
        is_fit, self._requeue_signal = trainer.state.fn == TrainerFn.FITTING, requeue.requeue_signal(trainer)
        stop = counterpart(SIGTERMException, namespace_of(trainer))
        self._signals = signals = Signals(self._requeue_signal, stop, defers_sigterm=is_fit)
        self.lockstep = Lockstep(trainer, topology.world, signals, self._leave)
        self.patches = ExitStack()
        self.patches.callback(signals.restore)
        self.patches.enter_context(replaced(topology.faults.waits, "moment", self._moment))
        signals.catch_requeue()  # now, because unhandled it kills, and loading a checkpoint can take minutes
        self.patches.enter_context(sparing_workers(self._requeue_signal))
        internals.set_received_sigterm(trainer, False)
        self.patches.enter_context(internals.signal_setup_replaced(trainer, signals.catch_sigterm))
        self.patches.enter_context(more_recompiles())
        if topology.replicas.size == 1:
            self.patches.enter_context(internals.without_advice_to_sync(trainer))
        if is_fit:
            self.patches.enter_context(self.lockstep.installed())
        if topology.world.size > 1:
            self.patches.enter_context(watching_interrupts(self._wake))

    def step(self, run: Callable[..., Any], *args: Any) -> Any:
        topology = self._topology
        # What follows may wait inside torch or on a device, where a rank that has skipped the step is not missed.
        for group in (topology.tensor, topology.replicas) if self.trainer.training else (topology.tensor,):
            if group.size > 1:
                group.barrier(what="the start of the step")
        try:
            return run(*args)
        except StopIteration as stop:
            if topology.replicas.size == topology.world.size or isinstance(stop, Exhausted):
                raise
            # Lightning would end the loop, with the step's messages still under way.
            *_, origin = traceback.extract_tb(stop.__traceback__)
            raise topology.faults.dead_end(
                f"has left the step by a StopIteration in {origin.name} ({origin.filename}:{origin.lineno}). To end "
                "an epoch early, return -1 from `on_train_batch_start` on all ranks"
            ) from stop

    def _moment(self) -> str:
        trainer = self.trainer
        stage = trainer.state.stage.value if trainer.state.stage else "none"
        return f"at epoch {trainer.current_epoch}, step {trainer.global_step} (stage: {stage})"

    def fail(self, exception: BaseException) -> None:
        world = self._topology.world
        self._topology.abort(describe(exception))
        if world.size > 1 and not isinstance(exception, PeerFailure):
            add_note(exception, f"on rank {world.rank} of {world.size}")
        if children := getattr(self.trainer.strategy.launcher, "procs", None):
            atexit.register(_end_stragglers, children)

    def _wake(self) -> None:
        if self.trainer.state.status != TrainerStatus.INTERRUPTED:
            self._topology.abort("KeyboardInterrupt")

    def _leave(self, has_finished: bool) -> None:
        agreed, world = self.lockstep.agreed, self._topology.world
        if has_finished and not agreed.terminate:
            return
        if self._requeue_signal is not None:
            requeue.save_for_restart(self.trainer)
        is_requeued = agreed.requeue and world.broadcast_object(world.rank == 0 and requeue.requeue())
        self._signals.got_requeue = False
        if is_requeued or agreed.terminate:
            internals.set_received_sigterm(self.trainer, True)
            self.agreed_exit = self._signals.stop()
            raise self.agreed_exit


def describe(exception: BaseException) -> str:
    """An exception's type, message and notes in one line, to tell the other ranks why the job is ending."""
    notes = "".join(f" ({note})" for note in getattr(exception, "__notes__", ()))
    return f"{type(exception).__name__}{': ' if str(exception) else ''}{exception}{notes}"


def _end_stragglers(children: Sequence[subprocess.Popen]) -> None:
    """At exit after an error, kill the ranks that this process launched and that still run, to free their GPUs."""
    if not hasattr(sys, "last_value"):  # the script caught the error, so the other ranks may still have work
        return
    deadline = time.monotonic() + LINGER_SECONDS
    for child in children:
        try:
            child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.kill()
