"""The interface for observing a rank's actions, which timing, `PipelineTrace` and activation offloading use."""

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
    """A timestamp for now. On a GPU it is an event in the stream, so the host does not wait."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


class Observer:
    """Is told of each action that a rank performs, for example to time it. This base class does nothing."""

    def action(self, action: Action) -> AbstractContextManager:
        return _NOTHING

    def received(self) -> None:
        """Called when the current action has stopped waiting for input from another stage, and starts to compute."""

    def wrap(self, call: Call, function: Bound) -> Bound:
        """The function to run for a unit's call: `function`, or a wrapper that observes it."""
        return function
