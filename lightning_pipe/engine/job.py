"""One batch's work, as the Trainer's side hands it to the pipeline."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lightning_pipe.batch.outputs import loss_of
from lightning_pipe.engine.recompute import Recomputations
from lightning_pipe.schedule import Action


class Tracer:
    """Is told of each action that a rank performs. This one does nothing."""

    def action(self, action: Action) -> AbstractContextManager:
        return nullcontext()

    def received(self) -> None:
        """The running action has its message, so its waiting ends and its work begins."""


@dataclass
class Job:
    step: Callable[[Any], Any]
    inputs: list[Any]
    seeds: list[int]
    # Entered around the forward passes only: a backward under autocast would change gradients.
    precision: Callable[[], AbstractContextManager]
    # The gradient of the batch's loss by that of each microbatch. None in evaluation, and 0 for one that is left out.
    scales: list[float | Tensor] | None = None
    recomputed: Sequence[nn.Module] = ()
    reentrant: bool = False
    checkpoints: Recomputations = field(default_factory=Recomputations)
    tracer: Tracer = field(default_factory=Tracer)
    window: int = 1  # the batches like this one that are expected to share a schedule
    drains_later: bool = False  # it has no scales, and its backward passes wait for gradients from outside
    rows: Sequence[int] = ()  # of each microbatch
    holders: Sequence[object] = ()  # of state that the step may change, besides the module
    current: int = 0  # the microbatch whose step or backward pass is running

    def roots_of(self, output: Any) -> list[Tensor]:
        """What to differentiate, of all that the step returned."""
        loss = None if self.scales is None else loss_of(output)
        return [loss] if isinstance(loss, Tensor) else []
