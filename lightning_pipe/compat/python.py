"""What Python 3.10 lacks, and what Python offers only under a private name."""

import dis
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal

current_frames, frame_at = sys._current_frames, sys._getframe
_CACHE, _PRECALL = dis.opmap.get("CACHE"), dis.opmap.get("PRECALL")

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


def instruction_of(frame: FrameType) -> int:
    """`f_lasti` moves once code is warm: into an instruction's cache, or to the PRECALL before a builtin's CALL."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    while code[offset] == _CACHE:
        offset -= 2
    return offset + 4 if code[offset] == _PRECALL else offset
