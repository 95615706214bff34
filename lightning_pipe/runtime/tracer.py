"""Observers of a rank's work: for traces, timing and offloading."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from lightning_pipe.graph.ir import Call
from lightning_pipe.schedule import Action

Bound = Callable[[list[Tensor]], list[Tensor]]
_NOTHING = nullcontext()


class Tracer:
    """Is told of each action that a rank performs. This one does nothing."""

    def action(self, action: Action) -> AbstractContextManager:
        return _NOTHING

    def received(self) -> None:
        """The running action has its message, so its waiting ends and its work begins."""

    def wrap(self, call: Call, function: Bound) -> Bound:
        """What to run for a unit's call."""
        return function
