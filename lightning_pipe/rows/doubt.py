"""Why a step cannot be shown to give the whole batch's result from its microbatches, and where in the user's code."""

import inspect
from dataclasses import dataclass
from functools import cache
from types import CodeType, FrameType

from lightning_pipe.compat.python import instruction_of
from lightning_pipe.replay.call import Halt

Site = tuple[CodeType, int]  # code, and an instruction in it
_LIBRARIES = (
    "torch", "lightning_pipe", "lightning", "pytorch_lightning", "lightning_utilities", "contextlib", "copy", "logging",
    "pathlib",
)  # fmt: skip


@dataclass(frozen=True)
class Doubt:
    reason: str
    place: str = ""  # file:line
    is_news: bool = False  # the step did something that no audit has seen, and that may well be harmless
    only_needs_all_rows: bool = False  # the step can be followed, but its backward must wait for every microbatch
    is_failure: bool = False  # the step raised an error
    microbatch: int = 0

    def __str__(self) -> str:
        return f"{self.reason} ({self.place})" if self.place else self.reason


class Doubted(Halt):
    @property
    def doubt(self) -> Doubt:
        return self.args[0]


@cache
def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def users_frame() -> FrameType:
    """The innermost frame that is neither torch's, Lightning's nor this package's."""
    frame = inspect.currentframe()
    assert frame is not None
    while is_library(frame.f_globals.get("__name__", "")) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def current_site() -> Site:
    frame = users_frame()
    return frame.f_code, instruction_of(frame)


def site_of_error(error: BaseException) -> Site | None:
    """The innermost place in the user's code that the error came through."""
    site, entry = None, error.__traceback__
    while entry is not None:
        if not is_library(entry.tb_frame.f_globals.get("__name__", "")):
            site = entry.tb_frame.f_code, entry.tb_lasti
        entry = entry.tb_next
    return site


def place_of(site: Site | None) -> str:
    if site is None:
        return ""
    code, instruction = site
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"
