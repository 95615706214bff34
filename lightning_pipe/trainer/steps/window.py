"""Postpones the small batches of a window of gradient accumulation, so that they fill the pipeline as one schedule.

Between those steps, one rank's hook may need their results while the other ranks go on. So all ranks *poll*, with an
all-reduce, at fixed points of the training loop, and a rank that needs the results or must communicate polls at once.
The others meet it at their next poll, and all run the postponed steps.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from math import inf
from operator import or_
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_pipe.capture.ending import let_go
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import Trainer
from lightning_pipe.compat.modes import ThreadState
from lightning_pipe.options import MICROBATCHES_PER_RANK
from lightning_pipe.patching import replaced
from lightning_pipe.runtime.interception import Interception
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.weights.remote import updating

_LOGGED = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
MOST_STEPS = 64  # each keeps a copy of its batch
_MOST_RESULT_BYTES = 1 << 26  # that every rank gets at once


class Window:
    """Postpones the batches of a window of gradient accumulation, and runs them as one schedule when they are needed.

    `is_open` is true on all ranks alike, from the time that any replica postpones a step until the steps have run.
    """

    def __init__(self, trainer: Trainer, pipeline: Pipeline) -> None:
        self._trainer, self._pipeline, self._topology = trainer, pipeline, pipeline.topology
        self._thread = threading.get_ident()
        self._interception: Interception | None = None
        self._patches: ExitStack | None = None  # while the script's code is intercepted
        self._outside = ThreadState.now()
        self._after_run: Callable[[], object] | None = None
        self._hooks_passed = 0  # since the last poll, with the store closed
        self._opened: Callable[[], AbstractContextManager[None]] = nullcontext
        self._postponed: Callable[[], None] | None = None
        self.unpublished: list[Callable[[], None]] = []  # each merges one step's logged values over the replicas
        self._shown: dict = {}  # on the progress bar
        self._may_have_waited = False  # the last step, on any replica

    @property
    def is_open(self) -> bool:
        return self._interception is not None

    @property
    def is_intercepting(self) -> bool:
        return self._patches is not None

    # Steps

    def admits(self, rows: int, is_accumulating: bool) -> bool:
        """Whether to postpone this batch, to run in one schedule with later ones of its accumulation window.

        Yes if it is too small to fill the pipeline, or earlier ones wait. All ranks must call it for the same batches.
        """
        pipeline = self._pipeline
        self._may_have_waited = is_accumulating
        is_small = min(pipeline.microbatches, rows) < MICROBATCHES_PER_RANK * pipeline.ranks
        return bool(pipeline.waiting) or (is_small and is_accumulating)

    @property
    def is_possible(self) -> bool:
        """Whether accumulated batches can run as one schedule. Not under gpipe, which keeps all activations."""
        return self._pipeline.ranks > 1 and self._pipeline.options.schedule != "gpipe"

    def end_step(self, is_accumulating: bool) -> None:
        """After a step, run the postponed batches if the accumulation window has ended, or if too many are waiting."""
        waiting = self._pipeline.waiting
        results = (value for each in waiting for value in each.wanted.job.targets)
        is_full = len(waiting) >= MOST_STEPS or sum(each.spec.nbytes for each in results) > _MOST_RESULT_BYTES
        if is_full or not is_accumulating:
            self._pipeline.run_waiting()
        if not is_accumulating:
            self._interception = None
        if not self._may_have_waited:
            self._publish()

    def _publish(self) -> None:
        """Carry out the `self.log` calls that were held back while steps of gradient accumulation waited to run.

        Their values are merged over the replicas, so it is collective over those.
        """
        steps, self.unpublished = self.unpublished, []
        for publish in steps:
            with internals.logging_for(self._trainer.lightning_module, "training_step"):
                publish()

    def _read_logged(self, original: property, trainer: Trainer) -> Any:
        """Replaces the getters of `trainer.callback_metrics` and the like, to first run and log any postponed steps.

        That is collective, so a step that reads these metrics must do so on all replicas.
        """
        if trainer is self._trainer and self.unpublished and threading.get_ident() == self._thread:
            self.drain()
            with self._pipeline.closed() if self.unpublished else nullcontext():
                self._publish()
        return original.__get__(trainer)

    def open_if_waiting(self) -> None:
        """After a step that only accumulates gradients, find whether any replica has postponed it. Collective.

        If so, watch the script's code from now on, to run the postponed steps as soon as it needs their results.
        """
        replicas, has_waited = self._topology.replicas, bool(self._pipeline.waiting)
        may_have_waited, self._may_have_waited = self._may_have_waited, False
        if may_have_waited and replicas.size > 1:
            has_waited = replicas.reduce_object(has_waited, or_, what="the window of accumulation")
        if not has_waited:
            self._interception = None
            self._publish()
        elif self._interception is None or len(self._pipeline.waiting) == 1:
            self._interception = Interception(self._pipeline, self.drain)
        self.intercept()

    # Between steps

    def intercept(self) -> None:
        """Install patches that run the postponed accumulation steps once user code uses their results or communicates.

        They stay until `poll`, the ranks' next joint check of whether any needs those results.
        """
        if self._interception is None or self._patches is not None:
            return
        self._outside, self._patches = ThreadState.now(), (stack := ExitStack())
        stack.enter_context(replaced(self._topology.faults, "before_use", self.drain))
        stack.enter_context(replaced(self._pipeline, "on_demand", self.drain))
        stack.enter_context(replaced(Optimizer, "state", _intercepted_attribute("state", self.drain)))
        stack.enter_context(self._interception)

    def _release(self) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.close()

    def poll(self, needs_results: bool = False) -> None:
        """Ask all ranks if any needs the results of the postponed accumulation steps, and run those if so. Collective.

        `needs_results` is this rank's answer. It also removes the patches that detect the script's use of such results.
        """
        self._release()
        if self.is_open:
            self._run_if_needed(needs_results)

    def drain(self) -> None:
        """Run the steps that wait in the window of gradient accumulation now, because this rank needs their results.

        It blocks until the other ranks join in, at the next point of the training loop where they check for such a
        request.
        """
        if self._patches is not None and self._interception is not None and threading.get_ident() == self._thread:
            self._interception.is_on, self._interception = False, None
            with self._outside.restored(), torch.inference_mode(False):
                self._run_if_needed(True)

    def _run_if_needed(self, is_needed: bool) -> None:
        passed, self._hooks_passed = self._hooks_passed, 0
        first = self._topology.world.reduce_object(passed if is_needed else inf, min, what="the window of accumulation")
        if first == inf:
            return
        self._interception, after, self._after_run = None, self._after_run, None
        with updating(False):
            self._pipeline.run_waiting()
        self._publish()
        # Opening the store is collective, so make up for the hooks that this rank has passed and others are yet to run.
        for _ in range(passed - int(first)):
            with self._opened():
                pass
        if after is not None:
            after()

    @contextmanager
    def polled(self) -> Iterator[None]:
        """A context for a collective that all ranks are sure to make, so postponed accumulation steps may keep waiting.

        Any other communication runs those steps first. Here they run only if some rank has asked for their results.
        """
        was_intercepting = self.is_intercepting
        if was_intercepting:
            self.poll()
        yield
        if was_intercepting:
            self.intercept()

    @contextmanager
    def around_hook(self, opened: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """A context for a user's hook, which opens the weight store for it by entering `opened()`.

        While steps are postponed, the store opens only if the hook makes them run, as by using a weight.
        """
        with ExitStack() as stack:
            if self.is_open and self.is_intercepting:
                self._opened = opened
                stack.enter_context(replaced(self, "_after_run", lambda: stack.enter_context(opened())))
            else:
                self._release()
                stack.enter_context(opened())
            yield
            if self.is_open and self._pipeline.placement.members.structure.has_changed:
                self.drain()
            self._hooks_passed += self.is_open and self.is_intercepting
            if not self.is_open:
                self._release()

    def close(self) -> None:
        """Run all postponed steps, as the loop leaves the accumulation window. Collective over the world."""
        self.poll(True)
        postponed, self._postponed = self._postponed, None
        if postponed is not None:
            postponed()

    # The Trainer's loop

    @contextmanager
    def installed(self) -> Iterator[None]:
        loop, bar = self._trainer.fit_loop.epoch_loop, self._trainer.progress_bar_callback
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (loop, "run", self._run_epoch),
            (loop, "on_advance_end", self._end_batch),
            (loop, internals.SHOULD_VALIDATE, self._should_validate),
            (internals.logger_connector(self._trainer), "on_batch_end", self._collect_metrics),
            *([] if bar is None else [(bar, "get_metrics", self._metrics_to_show)]),
        ]
        with ExitStack() as stack:
            for owner, name, wrapper in wrappers if self.is_possible else ():
                stack.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))
            for name in _LOGGED if self.is_possible and self._topology.replicas.size > 1 else ():
                kind = type(self._trainer)
                stack.enter_context(replaced(kind, name, property(partial(self._read_logged, getattr(kind, name)))))
            yield

    def _end_batch(self, original: Callable[..., None], *args: Any) -> None:
        if internals.is_accumulating(self._trainer):
            self.poll()
        else:  # the loader may have given None for the window's last batch
            self.close()
        original(*args)
        self.intercept()

    def _should_validate(self, original: Callable[..., bool], *args: Any) -> bool:
        if is_due := original(*args):
            self.close()
        return is_due

    def _run_epoch(self, run: Callable[..., None], *args: Any) -> None:
        try:
            run(*args)
            self.close()
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """After an error, discard the postponed accumulation steps and their logged values without running them."""
        self._release()
        steps, self._pipeline.waiting, self._interception = self._pipeline.waiting, [], None
        self.unpublished.clear()
        for each in steps:
            let_go(each.capture)
        if steps:
            internals.forget_logged_values(self._trainer)

    def _collect_metrics(self, collect: Callable[[], None]) -> None:
        """Call `collect`, Lightning's gathering of a batch's logged values, or put it off while steps are postponed.

        It would read their values, and so make them run before their window of gradient accumulation is full.
        """
        self._postponed = collect if self.is_open else None
        if not self.is_open:
            collect()

    def _metrics_to_show(self, get_metrics: Callable[..., dict], *args: Any, **kwargs: Any) -> dict:
        if not self.is_open:
            self._shown = get_metrics(*args, **kwargs)
        return dict(self._shown)


def _intercepted_attribute(name: str, on_use: Callable[[], None]) -> property:
    def get(owner: Any) -> Any:
        on_use()
        return vars(owner)[name] if name in vars(owner) else owner.__getattr__(name)

    def put(owner: Any, value: Any) -> None:
        on_use()
        vars(owner)[name] = value

    return property(get, put)
