"""Steps that do the Trainer's work themselves: manual optimization, and reading from `dataloader_iter`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.compat.autograd import is_in_backward
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.compat.lightning_internals import does_nothing
from lightning_pipe.engine.pipeline import Pipeline
from lightning_pipe.errors import Exhausted
from lightning_pipe.patching import replaced
from lightning_pipe.trainer.updates.stepping import Updates

Step = Callable[[Any], Any]
_REHEARSED_READS = 32  # a step may read until the batches end


class Batches:
    """A `dataloader_iter` from which `ahead` has been taken already. With `ends`, nothing follows those."""

    def __init__(self, source: Any, ahead: list[Any], ends: bool = False) -> None:
        self._source, self._ahead, self._ends = source, ahead, ends

    @property
    def done(self) -> bool:
        return not self._ahead and (self._ends or self._source.done)

    @property
    def fetched(self) -> int:
        return self._source.fetched - bool(self._ahead)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self._ahead:
            return self._ahead.pop(0)
        if self._ends or (item := next(self._source, None)) is None:
            raise Exhausted
        return item


def reading_steps(step: Step, source: Any) -> tuple[Any, Step, Step]:
    """The next batch, the step as one of a batch, and a rehearsal of it that reads the batch that it is given."""
    batch, *indices = first = next(Batches(source, []))

    def rehearse(data: Any) -> None:
        with suppress(Exhausted):
            step(Batches(source, [(data, *indices)] * _REHEARSED_READS, ends=True))

    return batch, lambda _: step(Batches(source, [first])), rehearse


class _FirstBackward(BaseException):
    """It is no Exception, so that the step does not catch it."""


class Manual:
    def __init__(self, module: LightningModule, pipeline: Pipeline, updates: Updates) -> None:
        self._module, self._pipeline, self._updates = module, pipeline, updates
        self._stops_early = self._is_adding = False

    def rehearsals(self, step: Step) -> list[Step]:
        """For `rehearsing`: all of the step, or else its part before the first backward pass."""

        def rehearse(stops_early: bool, data: Any) -> None:
            self._stops_early = stops_early
            with suppress(_FirstBackward):
                step(data)

        return [partial(rehearse, False), partial(rehearse, True)]

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """The step's backward passes and updates do nothing."""
        module, trainer = self._module, self._module.trainer

        def backward(*args: Any, **kwargs: Any) -> None:
            if self._stops_early:
                raise _FirstBackward

        wrapped = module.optimizers()
        optimizers = [*trainer.optimizers, *(wrapped if isinstance(wrapped, list) else [wrapped])]
        stubs = [
            *((owner, "backward", backward) for owner in (trainer.strategy, Tensor, torch.autograd)),
            *((each, "step", _closure_only) for each in optimizers),
            *((each, "zero_grad", _nothing) for each in (*optimizers, nn.Module)),
            *((each.scheduler, "step", _nothing) for each in trainer.lr_scheduler_configs),
            *((module, name, _nothing) for name in ("clip_gradients", "toggle_optimizer", "untoggle_optimizer")),
        ]
        with ExitStack() as stack:
            for stub in stubs:
                stack.enter_context(replaced(*stub))
            yield

    @contextmanager
    def optimizing(self, share: float | Tensor) -> Iterator[None]:
        """Each backward pass ends with whole gradients. `share` is this replica's part in them."""
        pipeline, own_backward = self._pipeline, torch.autograd.backward

        def backward(*args: Any, inputs: Any = None, **kwargs: Any) -> None:
            # Under a function mode, torch's `backward` calls itself again by its name.
            if pipeline.is_working or self._is_adding or is_in_backward():
                return own_backward(*args, **kwargs | {"inputs": inputs})
            # Autograd cannot see the weights behind a pipelined call, so it would leave the call out.
            only = [inputs] if isinstance(inputs, Tensor) else inputs
            with (
                pipeline.closed(),
                pipeline.working(),
                self._updates.adding(share, only),
                pipeline.working(False),
                replaced(self, "_is_adding", True),
            ):
                return own_backward(*args, **kwargs)

        def of_tensor(tensor: Tensor, gradient: Tensor | None = None, *args: Any, **kwargs: Any) -> None:
            backward(tensor, gradient, *args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(self._updates.stepping_by_hand())
            stack.enter_context(replaced(torch.autograd, "backward", backward))
            stack.enter_context(replaced(Tensor, "backward", of_tensor))
            for optimizer in self._module.trainer.optimizers:
                stack.enter_context(replaced(optimizer, "step", self._on_each_rank(optimizer.step)))
            yield

    def _on_each_rank(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """An optimizer works on the weights of its own rank, while its closure is a part of the step."""

        pipeline = self._pipeline

        @wraps(step)
        def local(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            resumed = closure and self.resuming(closure)

            def in_step() -> Any:
                with pipeline.working(False):
                    loss = resumed and resumed()
                pipeline.placement.members.align(with_gradients=True)
                return loss

            with pipeline.closed(), pipeline.working():
                if closure is not None:
                    return step(closure=in_step, **kwargs)
                in_step()
                return step(**kwargs)

        return local

    def resuming(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """A closure sees the model as the step does where it hands the closure over."""
        is_open = self._pipeline.placement.members.store.is_open and not self._module.automatic_optimization
        return self._pipeline.opened()(closure) if is_open and not does_nothing(closure) else closure


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _closure_only(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    return closure and closure()
