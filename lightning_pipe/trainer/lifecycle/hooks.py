"""Opens the weight store around the script's hooks and after the run, so that their code can use every weight."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import or_
from typing import Any

from torch import nn

from lightning_pipe.comm.rpc import serving_promptly
from lightning_pipe.comm.script_ranks import as_process, script_ranks
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import Callback, LightningModule, Trainer, every, is_overridden, pl
from lightning_pipe.trainer.data.batches import TRANSFER_HOOKS
from lightning_pipe.trainer.steps.running import Steps
from lightning_pipe.weights.remote import updating

_CALLBACKS = pl.callbacks
# Their hooks leave the weights alone.
_SAFE = (
    Callback, _CALLBACKS.ModelCheckpoint, _CALLBACKS.EarlyStopping, _CALLBACKS.Timer, _CALLBACKS.ProgressBar,
    _CALLBACKS.TQDMProgressBar, _CALLBACKS.RichProgressBar, _CALLBACKS.LearningRateMonitor,
    _CALLBACKS.GradientAccumulationScheduler, _CALLBACKS.DeviceStatsMonitor, _CALLBACKS.ThroughputMonitor,
)  # fmt: skip
_NOT_ON_ALL_RANKS = ("on_exception", "on_fit_end")
_OTHER_HOOKS = (
    "configure_optimizers", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step",
    "transfer_batch_to_device", "backward",
)  # fmt: skip
_WITH_GRADIENTS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "backward")

Hook = tuple[bool, str]  # whether it is the module's, and its name


class Hooks:
    """Wraps each hook that the script overrides to run with the weight store open. All ranks construct it together."""

    def __init__(self, trainer: Trainer, steps: Steps) -> None:
        self._steps, self._pipeline, self._placement = steps, steps.pipeline, steps.pipeline.placement
        self._store, self._topology = self._placement.members.store, steps.pipeline.topology
        own = set(_overridden(trainer)) if self._topology.world.size > 1 else set()
        self._watched: set[Hook] = self._topology.world.reduce_object(own, or_, what="the hooks")
        self.overridden = {name for _, name in self._watched}  # by the script, on any rank
        if (data := trainer.datamodule) is not None:  # type: ignore[attr-defined]
            self.overridden |= {name for name in TRANSFER_HOOKS if is_overridden(name, data)}
        self._may_change_weights = any(name.startswith("on_") or name in _WITH_GRADIENTS for _, name in self._watched)
        self._may_change_weights |= not trainer.lightning_module.automatic_optimization
        self._patches = ExitStack()
        self._patches.enter_context(internals.hooks_wrapped(trainer, self._call))

    def _call(self, is_modules: bool, name: str, call: Callable[[], Any]) -> Any:
        is_in_step = self._pipeline.is_capturing
        if (is_modules, name) not in self._watched or self._store.is_open or self._topology.closed or is_in_step:
            return call()
        with self._steps.window.around_hook(self.opened), script_ranks(self._topology).noting_requests():
            result = call()
        if name in _WITH_GRADIENTS or name.endswith("epoch_start"):
            self.align(with_gradients=name in _WITH_GRADIENTS)
        return result

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._steps.window.drain()
        optimizers, was_open = self._steps.updates.optimizers, self._store.is_open
        optimizers.follow()
        if not was_open:
            self._steps.updates.sum_ties()
        with (
            updating(False),
            as_process(self._topology),
            self._pipeline.opened(self._steps.updates.is_resting),
            serving_promptly(),
        ):
            yield
            if not was_open:
                optimizers.wait_for_readers()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """A context in which the strategy sees only this rank's weights, even if a hook of the script has called it.

        It closes the weight store, which gives hooks the other ranks' weights, and restores it afterwards.
        """
        self._steps.window.drain()
        if self._pipeline.is_capturing:
            with self._pipeline.closed():
                yield
            return
        if self._store.is_open and self._topology.closed:  # a hook has failed, and nobody answers reads any more
            self._store.abandon()
        is_called_by_script, optimizers = self._store.is_open, self._steps.updates.optimizers
        optimizers.wait_for_readers()
        with self._steps.updates.closed():
            yield
            if is_called_by_script:
                optimizers.follow()

    def backward(self, run: Callable[[], Any]) -> Any:
        """Call `run`, Lightning's backward call, with the weight store open if the module overrides `backward`.

        Lightning calls that method directly and not as a hook, so the wrappers of the other hooks miss it.
        """
        if not self._steps.module.automatic_optimization:
            return run()
        if self._pipeline.waiting:  # the step's pass does it, and no hook is overridden that could tell
            return None
        with self.closed():
            return self._call(True, "backward", run)

    def align(self, with_gradients: bool = False) -> None:
        """Copy to all replicas the changes that hooks have made to weights on only some. Collective over the replicas.

        With `with_gradients`, the same goes for changes to the weights' gradients.
        """
        if self._may_change_weights:
            self._placement.members.align(with_gradients)

    def end(self) -> ExitStack:
        """Stop giving the script's hooks access to other ranks' weights, for the strategy's teardown at a run's end.

        Leaving the returned context opens the weight store again, so that the script can use all weights after `fit`.
        """
        self._patches.close()
        stack = ExitStack()
        if self._topology.closed:
            self._store.abandon()
        elif self._topology.world.size > 1:
            if self._store.is_open:
                self._placement.close()
            self.align()
            stack.callback(self._reopen_after_run)
        return stack

    def _reopen_after_run(self) -> None:
        if not self._topology.closed:
            self._steps.updates.optimizers.follow()
            self._placement.open(False)
            self._store.rpc.lingers = True


def _overridden(trainer: Trainer) -> Iterator[Hook]:
    module: Any = trainer.lightning_module
    safe, idle = _functions_of(every(*_SAFE)), _functions_of(every(Callback))
    of_base = _functions_of(base for kind in every(LightningModule) for base in kind.__mro__)
    for name in (*(name for name in dir(LightningModule) if name.startswith("on_")), *_OTHER_HOOKS):
        if name not in _NOT_ON_ALL_RANKS and name != "on_gpu" and not _is_among(of_base, getattr(module, name)):
            yield True, name
    # Lightning calls `eval` and `train` from these, and a layer may merge weights then.
    if any(type(part).train is not nn.Module.train and not _is_torchs(type(part).train) for part in module.modules()):
        yield from ((True, name) for name in dir(LightningModule) if name.endswith(("_model_eval", "_model_train")))
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, every(_CALLBACKS.ModelSummary)) and module.example_input_array is None:
            continue
        # Lightning's hooks call the methods of a subclass, which may save the model in its own way.
        may_save = isinstance(callback, every(_CALLBACKS.ModelCheckpoint)) and type(callback) not in every(*_SAFE)
        for name in (name for name in vars(Callback) if name.startswith("on_") or name.endswith("state_dict")):
            function = getattr(callback, name)
            is_ours = getattr(function, "__module__", "").startswith("lightning_pipe.")
            if name not in _NOT_ON_ALL_RANKS and not is_ours and not _is_among(idle if may_save else safe, function):
                yield False, name


def _functions_of(kinds: Iterable[type]) -> set[Any]:
    return {each for kind in kinds for each in vars(kind).values() if callable(each)}


def _is_among(functions: set[Any], method: Any) -> bool:
    return getattr(method, "__func__", None) in functions


def _is_torchs(function: Any) -> bool:
    return function.__module__.partition(".")[0] in ("torch", "torchmetrics")
