"""Keeps what a step prints, logs or writes to files from being written by any run but its one real one."""

import builtins
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import cache, partial
from threading import Event, get_ident
from typing import Any

from lightning_pipe.compat.python import frame_at
from lightning_pipe.patching import replaced
from lightning_pipe.replay.intercept import is_in_glue
from lightning_pipe.rows.doubt import is_library
from lightning_pipe.rows.reach import Spot, is_scripts_frame, item_at, swapped

# Is told of output that the step is about to write, and says whether to leave it unwritten.
Withhold = Callable[[str], bool]
APPENDS, _WRITES = "the step adds to a file", "the step writes a file"
_PRINTS = "the step prints"
_WRITING = ("write", "writelines", "writerow", "writerows")


class _Screen:
    def __init__(self, stream: Callable[[], Any], withhold: Callable[[], bool], closes: bool = False) -> None:
        self._stream, self._withhold, self._closes = stream, withhold, closes

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._stream(), name)
        if name not in _WRITING:
            return member
        return lambda data: (len(data) if name == "write" else None) if self._withhold() else member(data)

    def __iter__(self) -> Any:
        return iter(self._stream())

    def __next__(self) -> Any:
        return next(self._stream())

    def __enter__(self) -> "_Screen":
        return self

    def __exit__(self, *error: Any) -> None:
        if self._closes:
            self._stream().close()


def _in_front_of(stream: Any, withhold: Callable[[], bool]) -> Any:
    return _Screen(lambda: stream, withhold)


@contextmanager
def withholding(writers: Iterable[Spot], in_step: Withhold) -> Iterator[None]:
    ended, handle, thread = Event(), logging.Logger.handle, get_ident()

    def withhold(reason: str) -> bool:
        return get_ident() == thread and in_step(reason)

    def is_scripts_error_output() -> bool:
        """Warnings and libraries' messages go there too."""
        return is_in_glue() and is_scripts_frame(frame_at(2)) and withhold(_PRINTS)

    def handle_screened(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not (
            is_in_glue() and is_scripts_frame(_caller(frame_at(1), "logging")) and withhold("the step logs a message")
        ):
            handle(logger, record)

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(_in_front_of(sys.stdout, partial(withhold, _PRINTS))))
        stack.enter_context(redirect_stderr(_in_front_of(sys.stderr, is_scripts_error_output)))
        stack.enter_context(replaced(logging.Logger, "handle", handle_screened))
        stack.callback(ended.set)
        for owner in (builtins, io):
            stack.enter_context(replaced(owner, "open", partial(_open, owner.open, withhold, ended)))
        for container, key in writers:
            if (writer := item_at(container, key)) is not None:
                stack.enter_context(swapped(container, key, _in_front_of(writer, partial(withhold, APPENDS))))
        yield


def _caller(frame: Any, package: str) -> Any:
    """The innermost frame outside that package."""
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == package:
        frame = frame.f_back
    return frame


def _open(
    own: Callable, withhold: Withhold, ended: Event, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    real: Callable[[], Any] = partial(own, file, mode, *args, **kwargs)
    if ended.is_set() or isinstance(file, int) or set(mode).isdisjoint("wax+"):
        return real()
    caller = _caller(frame_at(1), "pathlib")
    if not (is_scripts_frame(caller) or (is_in_glue() and not is_library(caller.f_globals.get("__name__", "")))):
        return real()
    # A file that is overwritten needs no screen, since the real run comes last.
    if not withhold(APPENDS if "a" in mode else _WRITES) or "a" not in mode:
        return real()
    # The script may keep the file, and may write a header if there is none yet.
    real = cache(real)
    meanwhile = real() if os.path.exists(file) else own(os.devnull, mode, *args, **kwargs)
    return _Screen(lambda: real() if ended.is_set() else meanwhile, lambda: not ended.is_set(), closes=True)
