"""Makes all ranks take the same branches in the fit loop, whatever their own clocks, callbacks and signals say."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from lightning_pipe.comm.group import Group
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import Trainer
from lightning_pipe.patching import replaced
from lightning_pipe.trainer.lifecycle.signals import Signals
from lightning_pipe.trainer.updates.rates import Rates


class LoopFlags(NamedTuple):
    """What all ranks do next in the fit loop: stop, validate, requeue or terminate.

    Each is set if any rank wants it.
    """

    stop: bool = False
    validate: bool = False
    requeue: bool = False
    terminate: bool = False


class Lockstep:
    """Patches Lightning's fit loop so that after each batch and epoch all ranks agree whether to stop or validate.

    After SIGTERM or SLURM's requeue signal, all ranks call `leave` to save and exit, at the next point from which a
    resume would be exact. Its argument says whether training has finished anyway.
    """

    def __init__(self, trainer: Trainer, world: Group, signals: Signals, leave: Callable[[bool], None]) -> None:
        self._trainer, self._world, self._signals, self._leave = trainer, world, signals, leave
        self.agreed, self._rates = LoopFlags(), Rates(trainer, world)

    @contextmanager
    def installed(self) -> Iterator[None]:
        epochs = self._trainer.fit_loop
        batches = epochs.epoch_loop
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (epochs, "run", self._agree_before),
            (epochs, "on_advance_start", partial(self._agree_after, "the start of the epoch")),
            (epochs, "on_advance_end", self._end_epoch),
            (batches, "advance", self._advance),
            (batches, "on_advance_end", self._end_batch),
            (batches, internals.SHOULD_VALIDATE, self._should_validate),
            (batches, internals.BROADCAST_SIGTERM, lambda original: None),
        ]
        with ExitStack() as stack, self._rates.watching():
            for loop, name, wrapper in wrappers:
                stack.enter_context(replaced(loop, name, partial(wrapper, getattr(loop, name))))
            yield

    def agree(self, what: str) -> None:
        trainer, signals = self._trainer, self._signals
        is_due = internals.is_time_to_validate(trainer)
        own = (bool(trainer.should_stop), is_due, signals.got_requeue, signals.got_sigterm)
        *flags, used, present = _on_any_rank((*own, *self._rates.digests()), self._world, what)
        self.agreed = LoopFlags(*flags)
        self._rates.settle(used, present)
        trainer.should_stop = self.agreed.stop

    def _agree_before(self, original: Callable[[], Any]) -> Any:
        self.agree("the start of fitting")
        return original()

    def _agree_after(self, what: str, original: Callable[[], Any]) -> Any:
        result = original()
        self.agree(what)
        return result

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        try:
            original(fetcher)
        except StopIteration:  # Lightning ends the epoch without a word, and the next hook might save a checkpoint
            self._world.barrier(what="the epoch's early end (on StopIteration, or -1 from `on_train_batch_start`)")
            raise

    def _should_validate(self, original: Callable[[Any], bool], fetcher: Any) -> bool:
        if internals.validation_seconds(self._trainer) is None:
            return original(fetcher)
        with internals.validation_clock_overruled(self._trainer, self.agreed.validate):
            return original(fetcher)

    def _end_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self.agree("the end of the batch")
        original(fetcher)
        if self.agreed.requeue or self.agreed.terminate:
            trainer = self._trainer
            # A checkpoint holds no gradients, and one from an epoch's last batch would lose that epoch's end.
            is_last = internals.has_trained_last_batch(trainer)
            if not (internals.is_accumulating(trainer) or is_last or trainer.fit_loop.epoch_loop.done):
                self._leave(False)

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self._agree_after("the end of the epoch", original)
        if self.agreed.requeue or self.agreed.terminate:
            self._leave(self._trainer.fit_loop.done)


def _on_any_rank(flags: tuple[Any, ...], world: Group, what: str) -> tuple[Any, ...]:
    return world.reduce_object(flags, lambda one, other: tuple(map(operator.or_, one, other)), what=what)
