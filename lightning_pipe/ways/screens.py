"""Keeps what a step prints or writes to files from being written by any run but its one real one."""

import builtins
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from threading import Event
from typing import Any

from lightning_pipe.compat.python import frame_at
from lightning_pipe.patching import replaced
from lightning_pipe.rows.reach import Spot, is_scripts_file, item_at

# Is told of output that the step is about to write, and says whether to leave it unwritten.
Withhold = Callable[[str], bool]
WRITES = "the step writes to a file"
_WRITING = ("write", "writelines", "writerow", "writerows")


class _Screen:
    def __init__(self, stream: Any, withhold: Withhold, reason: str, closes: bool = False) -> None:
        self._stream, self._withhold, self._reason, self._closes = stream, withhold, reason, closes

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._stream, name)
        if name not in _WRITING:
            return member
        return lambda data: (len(data) if name == "write" else None) if self._withhold(self._reason) else member(data)

    def __iter__(self) -> Any:
        return iter(self._stream)

    def __next__(self) -> Any:
        return next(self._stream)

    def __enter__(self) -> "_Screen":
        return self

    def __exit__(self, *error: Any) -> None:
        if self._closes:
            self._stream.close()


@contextmanager
def withholding(writers: Iterable[Spot], withhold: Withhold) -> Iterator[None]:
    """A file that is opened to be overwritten needs no screen: the real run comes last."""
    own_open, ended = builtins.open, Event()

    def until_ended(reason: str) -> bool:
        """The script may keep the file."""
        return not ended.is_set() and withhold(reason)

    def open_screened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = own_open(file, mode, *args, **kwargs)
        if "a" not in mode:
            return opened
        caller = frame_at(2 if frame_at(1).f_globals.get("__name__", "").startswith("pathlib") else 1)
        return _Screen(opened, until_ended, WRITES, True) if is_scripts_file(caller.f_code.co_filename) else opened

    def put_back(container: Any, key: Any, screen: _Screen) -> None:
        if item_at(container, key) is screen:
            container[key] = screen._stream

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(_Screen(sys.stdout, withhold, "the step prints")))
        stack.callback(ended.set)
        for owner in (builtins, io):
            stack.enter_context(replaced(owner, "open", open_screened))
        for container, key in writers:
            if (writer := item_at(container, key)) is not None:
                screen = container[key] = _Screen(writer, withhold, WRITES)
                stack.callback(put_back, container, key, screen)
        yield
