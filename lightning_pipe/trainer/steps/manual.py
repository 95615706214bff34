"""Supports `automatic_optimization=False`, where the step itself calls `backward`, `step` and `zero_grad`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pipe.compat.autograd import is_in_backward
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.compat.lightning_internals import does_nothing
from lightning_pipe.patching import replaced
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.trainer.updates.stepping import Updates
from lightning_pipe.trainer.updates.training import BatchGradients


class Manual:
    """Adapts the optimizers' `step` and `zero_grad` to a training step with manual optimization."""

    def __init__(self, module: LightningModule, pipeline: Pipeline, updates: Updates) -> None:
        self._module, self._pipeline, self._updates = module, pipeline, updates

    @contextmanager
    def optimizing(self, gradients: BatchGradients) -> Iterator[None]:
        """A context around a `training_step` with manual optimization, which adapts optimizers and gradient clipping.

        Each optimizer's `step` and `zero_grad` run outside capture, on this rank's weights. If the step is not
        captured, its `backward` calls go through `gradients`, which reduces them over the replicas.
        """
        with ExitStack() as stack:
            stack.enter_context(self._updates.stepping_by_hand())
            if not self._pipeline.needs_graph:
                stack.enter_context(_summing_backward_passes(gradients))
            for optimizer in self._module.trainer.optimizers:
                stack.enter_context(replaced(optimizer, "step", self._on_own_weights(optimizer)))
                stack.enter_context(replaced(optimizer, "zero_grad", self._outside_the_graph(optimizer.zero_grad)))
            yield

    @contextmanager
    def updating(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Iterator[Callable[[], Any] | None]:
        """A context that suspends capture around `optimizer.step` under manual optimization.

        It yields a wrapper of the optimizer's `closure`, within which capture is on again.
        """
        session, pipeline = self._pipeline.session, self._pipeline
        if session is None or not pipeline.is_capturing:
            yield closure
            return

        has_closure = closure is not None and not does_nothing(closure)

        def settle(is_to_come: bool) -> None:
            names = pipeline.placement.weights.names
            weights = (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad)
            session.update({names[id(each)] for each in weights if id(each) in names}, is_to_come)

        def resumed() -> Any:
            with session.capture.running():
                loss = closure and closure()
            settle(is_to_come=False)
            return loss

        with session.capture.suspended():
            settle(is_to_come=has_closure)
            yield resumed if has_closure else closure

    def _on_own_weights(self, optimizer: Optimizer) -> Callable[..., Any]:
        step, members = optimizer.step, self._pipeline.placement.members

        @wraps(step)
        def local(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            with self.updating(optimizer, closure) as resumed:

                def aligned() -> Any:
                    loss = resumed and resumed()
                    members.align(with_gradients=True)
                    return loss

                if closure is not None:
                    return step(closure=aligned, **kwargs)
                aligned()
                return step(**kwargs)

        return local

    def _outside_the_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function such as `zero_grad`, which needs only local gradients, to run with capture suspended."""

        @wraps(function)
        def local(*args: Any, **kwargs: Any) -> Any:
            if (session := self._pipeline.session) is None:
                return function(*args, **kwargs)
            with session.capture.suspended():
                return function(*args, **kwargs)

        return local


@contextmanager
def _summing_backward_passes(gradients: BatchGradients) -> Iterator[None]:
    """A context in which each `backward` call also sums its gradients over the replicas.

    It is for manual optimization on a single stage, where the step runs without capture.
    """
    own: Callable[..., None] = torch.autograd.backward
    is_running = False

    def backward(*args: Any, inputs: Any = None, **kwargs: Any) -> None:
        nonlocal is_running
        if is_running or is_in_backward():
            return own(*args, inputs=inputs, **kwargs)
        is_running = True
        try:
            with gradients.computing([inputs] if isinstance(inputs, Tensor) else inputs):
                return own(*args, inputs=inputs, **kwargs)
        finally:
            is_running = False

    with replaced(torch.autograd, "backward", backward):
        yield
