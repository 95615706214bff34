"""Observers of a rank's work: for traces, timing and offloading."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.graph.ir import Call
from lightning_pipe.schedule import Action

Bound = Callable[[list[Tensor]], list[Tensor]]
_NOTHING = nullcontext()


def mark_time(device: torch.device) -> Any:
    """The present moment. On a GPU it is an event in the stream, so the host does not wait."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


class Tracer:
    """Is told of each action that a rank performs. This one does nothing."""

    def action(self, action: Action) -> AbstractContextManager:
        return _NOTHING

    def received(self) -> None:
        """The running action has its message, so its waiting ends and its work begins."""

    def wrap(self, call: Call, function: Bound) -> Bound:
        """What to run for a unit's call."""
        return function
