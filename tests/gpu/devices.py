"""Long-lived ranks on CUDA devices: the machine's cards, or simulated ones if it has none.

TEST_GPUS=n uses at most n cards, real or simulated.
"""

import multiprocessing
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tests.gpu import build
from tests.ranks import PRELOADED, Hardware, Ranks, _Pool

ROOT = Path(__file__).parents[2]
SIMULATOR = "tests.gpu.fakecuda"
SIMULATED_CARDS = 8


def is_simulated() -> bool:
    return SIMULATOR in sys.modules or not torch.cuda.is_available()


def why_unavailable() -> str | None:
    if not is_simulated():
        return None
    if torch.version.cuda or torch.version.hip:
        return "there is no card, and the simulated device needs the CPU build of torch"
    if sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "g++")):
        return "there is no card, and the simulated device needs Linux and g++"
    return None


def card_count() -> int:
    present = SIMULATED_CARDS if is_simulated() else torch.cuda.device_count()
    return min(present, int(os.environ.get("TEST_GPUS") or present))


def simulator() -> Any:
    """The module `fakecuda`, on a rank that has simulated devices."""
    return sys.modules[SIMULATOR]


def compiling() -> AbstractContextManager:
    """The simulated device runs no generated code, so there a compiled function is only traced."""
    return torch.compiler.set_stance("default", force_backend="aot_eager") if is_simulated() else nullcontext()


@contextmanager
def host_waits() -> Iterator[list[str]]:
    """Afterwards the list has each call that made the host wait. On a card, those that torch's debug mode knows."""
    if is_simulated():
        with simulator().host_syncs() as found:
            yield found
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield (found := [])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


def unnoticed() -> AbstractContextManager:
    """Around a wait of the host that the kernel which is stood in for would not have."""
    return mock.patch.object(simulator(), "_recordings", []) if SIMULATOR in sys.modules else nullcontext()


@cache
def _simulating_server() -> forkserver.ForkServer:
    """The simulator must be imported before torch, so its ranks cannot come from the server of the others."""
    build.library()  # here, where the compiler's errors are seen
    server = forkserver.ForkServer()
    server.set_forkserver_preload([SIMULATOR, *PRELOADED])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path])):
        server.ensure_running()
    return server


def _measured(function: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, int]:
    """The function's result, and the most memory that it added on this rank's card. It may use no other."""
    assert torch.cuda.is_available(), f"This rank has no CUDA device. Try `python -c 'import {SIMULATOR}'`."
    torch.backends.cudnn.allow_tf32 = False  # which would round more than the tests' tolerances allow
    own, cards = torch.cuda.current_device(), range(torch.cuda.device_count())
    before = [torch.cuda.memory_allocated(card) for card in cards]
    for card in cards:
        torch.cuda.reset_peak_memory_stats(card)
    result = function(*args, **kwargs)
    added = [torch.cuda.max_memory_allocated(card) - before[card] for card in cards]
    assert not any(added[card] for card in cards if card != own), f"The rank on cuda:{own} used others: {added}"
    return result, added[own]


class GpuRanks(Ranks):
    """Ranks talk over NCCL if each can have a card. Otherwise all share the first, and talk over gloo."""

    def __init__(self, cards: int) -> None:
        super().__init__()
        self.cards = cards
        self.usage: list[tuple[int, str, int]] = []  # of each call: its ranks, their backend, and the highest peak

    def hardware(self, world_size: int) -> Hardware:
        return Hardware("cuda", "nccl" if world_size <= self.cards else "gloo")

    def _start(self, size: int) -> _Pool:
        if not is_simulated():  # CUDA does not survive a fork
            return _Pool(multiprocessing.get_context("spawn"), size, self.hardware(size))
        with mock.patch.object(forkserver, "connect_to_new_process", _simulating_server().connect_to_new_process):
            return _Pool(multiprocessing.get_context("forkserver"), size, self.hardware(size))

    def _call(self, size: int, call: tuple, time_limit: float, tolerant: bool) -> list[Any]:
        __tracebackhide__ = True
        replies = super()._call(size, (_measured, call, {}), time_limit, tolerant)
        peak = max((reply.value[1] for reply in replies if not reply.error), default=0)
        self.usage.append((size, self.hardware(size).backend, peak))
        return [reply if reply.error else reply._replace(value=reply.value[0]) for reply in replies]
