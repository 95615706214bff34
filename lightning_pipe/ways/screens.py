"""Keeps what a step prints or writes to files from being written by any run but its one real one."""

import builtins
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

from lightning_pipe.compat.python import frame_at
from lightning_pipe.patching import replaced
from lightning_pipe.rows.reach import Spot, is_scripts_file, item_at

# Is told of output that the step is about to write, and says whether to leave it unwritten.
Withhold = Callable[[str], bool]
WRITES = "the step writes to a file"
_WRITING = ("write", "writelines", "writerow", "writerows")


class _Screen:
    def __init__(self, stream: Any, withhold: Withhold, reason: str) -> None:
        self._stream, self._withhold, self._reason = stream, withhold, reason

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
        pass


@contextmanager
def withholding(writers: Iterable[Spot], withhold: Withhold) -> Iterator[None]:
    """A file that is opened to be overwritten needs no screen: the real run comes last."""
    own_open = builtins.open

    def open_screened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_withheld = "a" in mode and is_scripts_file(frame_at(1).f_code.co_filename) and withhold(WRITES)
        return own_open(os.devnull if is_withheld else file, mode, *args, **kwargs)

    def put_back(container: Any, key: Any, screen: _Screen) -> None:
        if item_at(container, key) is screen:
            container[key] = screen._stream

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(_Screen(sys.stdout, withhold, "the step prints")))
        stack.enter_context(replaced(builtins, "open", open_screened))
        for container, key in writers:
            if (writer := item_at(container, key)) is not None:
                screen = container[key] = _Screen(writer, withhold, WRITES)
                stack.callback(put_back, container, key, screen)
        yield
