"""Hands the gradients that the pipeline computes during `training_step` over to Lightning's later backward call.

Lightning zeroes gradients between the two, so they are kept off the weights until then.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_pipe.batch.outputs import loss_of
from lightning_pipe.compat.autograd import keeps_graph
from lightning_pipe.compat.lightning import LightningModule, is_overridden
from lightning_pipe.compat.lightning_internals import skips_backward
from lightning_pipe.errors import PipeError
from lightning_pipe.patching import replaced
from lightning_pipe.trainer.updates.loss_scale import loss_scale
from lightning_pipe.trainer.updates.stepping import Updates
from lightning_pipe.weights.optimizers import weights_of

_RESCALING = ("backward", "on_before_backward")
_ZEROING = ("optimizer_zero_grad", "on_before_zero_grad")
_WITHIN_WINDOW = ("on_after_backward", "optimizer_step")


class OverriddenHooks:
    """Finds which hooks that can touch gradients, such as `on_before_backward`, the module or a callback overrides.

    The answer is cached, since Lightning's `is_overridden` is too slow for every batch.
    """

    def __init__(self, module: LightningModule) -> None:
        self._module, self._methods, self._names = module, list[Any](), set[str]()

    def now(self) -> set[str]:
        owners = self._module, *self._module.trainer.callbacks  # type: ignore[attr-defined]
        pairs = [(hook, owner) for hook in _RESCALING + _ZEROING + _WITHIN_WINDOW for owner in owners]
        if (methods := [getattr(owner, hook, None) for hook, owner in pairs]) != self._methods:
            self._methods = methods
            self._names = {hook for hook, owner in pairs if hasattr(owner, hook) and is_overridden(hook, owner)}
        return self._names


class Handover:
    """Keeps the gradients that the pipeline computed within a step, and puts them on the weights in `loss.backward`.

    If the user's hooks may scale or drop a batch's gradients, `keeps_separate` is true: until then they are not added
    to those that earlier batches have accumulated.
    """

    def __init__(self, module: LightningModule, updates: Updates, overridden: set[str], opens_window: bool) -> None:
        self._trainer, self._updates = module.trainer, updates
        self._may_rescale = not overridden.isdisjoint(_RESCALING)
        others = _ZEROING + _WITHIN_WINDOW * (self._trainer.accumulate_grad_batches > 1)
        has_gradient_hooks = self._may_rescale or not overridden.isdisjoint(others) or skips_backward(self._trainer)
        self.has_gradient_hooks = has_gradient_hooks or bool(updates.window_has_weight_hooks)
        self.keeps_separate = self.has_gradient_hooks and not updates.shards_parameters
        if updates.shards_parameters and skips_backward(self._trainer):
            raise PipeError(
                "A callback runs this epoch without backward passes, as StochasticWeightAveraging does for batch norm. "
                "Under sharding='parameters' the step computes gradients all the same. Use sharding='optimizer'."
            )
        if updates.shards_parameters and _ZEROING[0] in overridden:
            updates.warn_of_zeroing()
        self._is_held = opens_window or self.keeps_separate
        self._held: list[Tensor | None] = []
        self._is_accumulating = updates.accumulating

    def postpone(self) -> None:
        """Make this batch's gradients go straight to `.grad`, instead of being kept for Lightning's backward call.

        It is for a batch that waits to run with later ones of its accumulation window, and so runs after that call.
        """
        self._is_held = False
        self._updates.gradients  # noqa: B018  # all replicas build it together

    def drop_spent_gradients(self) -> None:
        """Free the previous optimizer step's gradients early, to save memory, if they are about to be zeroed."""
        if self._is_held and not self.keeps_separate:
            zeroed = {id(weight) for each in self._trainer.optimizers for weight in weights_of(each)}
            for weight in self._updates.gradients.held:
                if id(weight) in zeroed or self._updates.shards_parameters:
                    weight.grad = None

    @contextmanager
    def computing(self, is_last_microbatch: Callable[[], bool]) -> Iterator[None]:
        gradients = self._updates.gradients
        self.drop_spent_gradients()
        if self._is_accumulating and not self.keeps_separate:
            self._updates.undo_tie_sums()
        earlier = gradients.take() if self._is_held else []
        with (
            replaced(self._updates, "accumulating", self._is_accumulating),  # a later batch may have begun
            self._updates.computing(is_last_microbatch, self.keeps_separate),
        ):
            yield
        if self._is_held:
            self._held = gradients.take()
            gradients.put(earlier)

    def attached(self, output: Any) -> Any:
        """The step's output, with a stand-in loss whose `backward` puts the gradients on the weights' `.grad`.

        The pipeline has already computed them within `training_step`, and Lightning's backward call only delivers them.
        """
        if not isinstance(loss := loss_of(output), Tensor):
            return output
        expected = loss_scale(self._trainer.precision_plugin, loss.device) / self._trainer.accumulate_grad_batches

        def hand_over(gradient: Tensor) -> None:
            with self._updates.closed():
                if self.keeps_separate:
                    self._add(gradient.reshape(()).float() / expected)
                else:
                    self._put(gradient, expected)

        loss = loss.detach().requires_grad_()
        loss.register_hook(hand_over)
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _add(self, factor: Tensor) -> None:
        if keeps_graph():
            terms = [None if each is None else each.clone() for each in self._held]
        else:
            terms, self._held = self._held, []
        with self._updates.adding(factor if self._may_rescale else 1.0):
            self._updates.gradients.add(terms)

    def _put(self, gradient: Tensor, expected: float | Tensor) -> None:
        if self._may_rescale and not abs(float(gradient) / float(expected) - 1) < 0.01:
            raise PipeError(
                "A backward hook scales the loss, but under sharding='parameters' the gradients are complete by then. "
                "Scale the loss in training_step, or use sharding='optimizer'."
            )
        held, self._held = self._held, []
        if held and self._is_accumulating:  # a hook since the step may have had them summed
            self._updates.undo_tie_sums()
        self._updates.gradients.add(held)
