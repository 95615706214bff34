"""A function that can stop midway and go on later, with torch's thread-local settings its own."""

import contextvars
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from greenlet import GreenletExit, getcurrent, greenlet

from lightning_pipe.compat import internals


def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open, on or off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    change = depth - autocast_depth()
    for _ in range(abs(change)):
        (torch.autocast_increment_nesting if change > 0 else torch.autocast_decrement_nesting)()


def _current_stream() -> torch.cuda.Stream | None:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


def _follow_on(stream: torch.cuda.Stream | None) -> None:
    """What crosses a cut is made on one of the two streams and used on the other, so the new one waits for the old."""
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_stream(stream)


_ATTENTION = torch.backends.cuda
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (autocast_depth, _set_autocast_depth),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    (partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu")),
    (partial(torch.is_autocast_enabled, "cuda"), partial(torch.set_autocast_enabled, "cuda")),
    (partial(torch.get_autocast_dtype, "cpu"), partial(torch.set_autocast_dtype, "cpu")),
    (partial(torch.get_autocast_dtype, "cuda"), partial(torch.set_autocast_dtype, "cuda")),
    (_ATTENTION.flash_sdp_enabled, _ATTENTION.enable_flash_sdp),
    (_ATTENTION.math_sdp_enabled, _ATTENTION.enable_math_sdp),
    (_ATTENTION.mem_efficient_sdp_enabled, _ATTENTION.enable_mem_efficient_sdp),
    (_ATTENTION.cudnn_sdp_enabled, _ATTENTION.enable_cudnn_sdp),
    (_current_stream, _follow_on),
)


def read_settings() -> list[Any]:
    return [read() for read, _ in _SETTINGS]


def change_settings(old: list[Any], new: list[Any]) -> None:
    if old != new:
        for (_, write), before, after in zip(_SETTINGS, old, new):
            if before != after:
                write(after)
        torch.clear_autocast_cache()


class Ambience:
    """The settings of the code that resumes coroutines. They are put back whenever one suspends."""

    def __init__(self) -> None:
        self.settings = read_settings()
        self.function_modes = internals.function_mode_count()
        self.saved_tensor_hooks = internals.top_saved_tensor_hooks()
        self.scalar = torch.zeros((), device="cpu")
        self.idle: list[greenlet] = []  # a new one maps and faults in a stack of its own


def _serve(work: list[Callable[[], None]]) -> None:
    """Run one function after another. They come in a list, so that nothing here keeps one alive."""
    while True:
        work.pop()()
        work = getcurrent().parent.switch(True)


class Coroutine:
    def __init__(self, function: Callable[[], None], surroundings: Ambience) -> None:
        self._work = [function]
        self._greenlet = surroundings.idle.pop() if surroundings.idle else greenlet(_serve)
        self._has_ended = False
        self._greenlet.gr_context = contextvars.copy_context()
        self._surroundings = surroundings

    def resume(self) -> None:
        """Run until the function suspends or ends."""
        self._enter(self._greenlet.switch, self._work)
        if self._has_ended:
            self._surroundings.idle.append(self._greenlet)

    def unwind(self) -> None:
        """End a suspended function now. Left to the garbage collector, its `with` blocks would exit at any time."""
        if self._greenlet and not self._has_ended:
            with suppress(Exception):
                self._enter(self._greenlet.throw, GreenletExit)

    def _enter(self, switch: Callable[[Any], Any], argument: Any) -> None:
        def callback(_: float) -> float:
            self._has_ended = switch(argument) is True
            return 0.0

        # A coroutine that suspends inside a torch call leaves C++'s warning handler pointing into its stack.
        # Every torch call restores that pointer as it returns, so switch from inside one.
        try:
            self._surroundings.scalar.apply_(callback)
        except BaseException:
            # A function mode that has raised may also refuse the call by which a `with` block puts its setting back.
            change_settings(read_settings(), self._surroundings.settings)
            raise

    def suspend(self) -> None:
        """Called by the function: return from `resume`."""
        outer = self._surroundings
        modes = [internals.pop_function_mode() for _ in range(internals.function_mode_count() - outer.function_modes)]
        hooks = []
        while (top := internals.top_saved_tensor_hooks()) not in (None, outer.saved_tensor_hooks):
            hooks.append(top)
            internals.pop_saved_tensor_hooks()
        own = read_settings()
        try:
            change_settings(own, outer.settings)
            self._greenlet.parent.switch()
        finally:
            change_settings(outer.settings, own)
            for pair in reversed(hooks):
                internals.push_saved_tensor_hooks(*pair)
            for mode in reversed(modes):
                internals.push_function_mode(mode)
