"""Backports for Python 3.10, such as `add_note`, and public names for the private functions of `sys` on frames."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

current_frames, frame_at = sys._current_frames, sys._getframe

if sys.version_info >= (3, 11):
    add_note = BaseException.add_note
else:
    import exceptiongroup  # noqa: F401  (importing this backport makes tracebacks show notes)

    def add_note(error: BaseException, note: str, /) -> None:
        vars(error).setdefault("__notes__", []).append(note)


@contextmanager
def catch_warnings(*, action: Literal["ignore", "always", "error"], record: bool = False) -> Iterator[Any]:
    with warnings.catch_warnings(record=record) as caught:
        warnings.simplefilter(action)
        yield caught
