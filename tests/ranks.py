"""Long-lived rank processes for tests: `ranks.run(world_size, function, *args)` calls a function on every rank.

Starting a process that imports torch and Lightning takes seconds, so ranks are forked from a server that has done
those imports, and each pool serves test after test. A Trainer on a rank sees an externally launched job.
"""

import contextlib
import ctypes
import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
UNASSIGNED_PORTS = range(20000, 29000)  # below those that Linux, macOS and torchrun choose by themselves
TIME_LIMIT = 150.0
GRACE = 2.0  # after one rank has failed, how long the others get to report their side of it
PRELOADED = ["torch", "torch._dynamo", "lightning", "pytest", "lightning_pipe.strategy", "transformers.modeling_utils"]
MOST_THREADS = 48  # of an idle rank. Each group that a test has left open has one that polls.
_SET_PARENT_DEATH_SIGNAL = 1
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
}


class Reply(NamedTuple):
    value: Any = None
    error: str | None = None
    trace: str = ""


class Hardware(NamedTuple):
    """What the ranks of a pool compute on."""

    accelerator: str = "cpu"
    backend: str = "gloo"

    @property
    def shares_a_card(self) -> bool:
        """Lightning gives each rank of a node its own card, so ranks that share one are a node each."""
        return self.accelerator == "cuda" and self.backend == "gloo"

    def trainer_options(self, ranks: int) -> dict[str, Any]:
        devices, nodes = (1, ranks) if self.shares_a_card else (ranks, 1)
        return {"accelerator": self.accelerator, "devices": devices, "num_nodes": nodes}

    def strategy_options(self) -> dict[str, Any]:
        return {"process_group_backend": "gloo"} if self.shares_a_card else {}

    def environment(self, rank: int, size: int) -> dict[str, str]:
        place = {"NODE_RANK": str(rank), "LOCAL_RANK": "0"} if self.shares_a_card else {"LOCAL_RANK": str(rank)}
        return {"RANK": str(rank), "WORLD_SIZE": str(size), "TEST_HARDWARE": " ".join(self), **place}


def hardware() -> Hardware:
    """That of the rank which calls it."""
    return Hardware(*os.environ.get("TEST_HARDWARE", "").split())


class RankFailure(AssertionError):
    """A rank raised, died or ran out of time."""


def free_port() -> int:
    """For a process that binds it seconds later. By then, any connection may have been given a port of the system's."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    own = UNASSIGNED_PORTS[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))]
    for port in random.SystemRandom().sample(own, 100):  # tests seed the ordinary generator
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise OSError(f"found no free port in {own}")


def host_store() -> dist.TCPStore:
    """A store that listens on loopback only, on a port of the system's choice."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class _HostPickler(pickle.Pickler):
    """Plain pickle copies tensors; that of multiprocessing would share them with a process that may be killed."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor) and item.is_cuda:
            return item.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def fetched(value: Any) -> Any:
    """With the data of any weights that other ranks hold, which must still be within reach."""
    _HostPickler(file := io.BytesIO()).dump(value)
    return pickle.loads(file.getvalue())


def _call(request: bytes) -> bytes:
    try:
        function, args, kwargs = pickle.loads(request)
        _HostPickler(reply := io.BytesIO()).dump(Reply(function(*args, **kwargs)))
        return reply.getvalue()
    except BaseException as error:
        return pickle.dumps(Reply(None, f"{type(error).__name__}: {error}", traceback.format_exc()))


def _serve(rank: int, size: int, own: Hardware, port: int, stacks: str, parent: Connection) -> None:
    if hasattr(os, "SCHED_BATCH"):  # keeps gloo's socket threads from preempting the ranks on few cores
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if sys.platform == "linux":  # a rank that is paused would not see its pipe close
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if (lifeline := vars(forkserver._forkserver).pop("_forkserver_alive_fd", None)) is not None:
            os.close(lifeline)  # or the rank would keep that parent alive
    torch.set_num_threads(1)
    faulthandler.enable(2)  # a crash shows where it was
    faulthandler.register(signal.SIGWINCH, os.open(stacks, os.O_WRONLY | os.O_CREAT))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    store, joined = dist.TCPStore(LOOPBACK, port), None
    imported = 0
    while True:
        if imported != (imported := len(sys.modules)):
            gc.freeze()  # so that collections pass over the imports
        try:
            generation, folder, environment, request = parent.recv()
        except EOFError:
            os._exit(0)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment | own.environment(rank, size))
        if own.accelerator == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if generation != joined:
            if dist.is_initialized():
                dist.destroy_process_group()
            fresh, joined = dist.PrefixStore(str(generation), store), generation
            dist.init_process_group(own.backend, store=fresh, rank=rank, world_size=size, timeout=timedelta(minutes=5))
        reply = _call(request)
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        parent.send((reply, dist.is_initialized()))
        gc.collect()  # each closed group that is left has a thread that polls


class _Pool:
    def __init__(self, context: Any, size: int, own: Hardware) -> None:
        self.store, self.folder = host_store(), tempfile.TemporaryDirectory()
        self.generation = 0  # a new one makes the ranks rebuild their default process group
        self.master_port = free_port()
        self.stacks = [Path(self.folder.name, str(rank)) for rank in range(size)]
        self.processes, self.pipes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            # Not daemonic, so that a rank may start loader workers. It exits when its pipe closes.
            arguments = rank, size, own, self.store.port, str(self.stacks[rank]), theirs
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def call(self, request: bytes, time_limit: float, grace: float) -> list[Reply | None]:
        """Each rank's reply, or None where it gave none in time."""
        environment = {**os.environ, **ENVIRONMENT, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(self.master_port)}
        for pipe in self.pipes:
            pipe.send((self.generation, os.getcwd(), environment, request))
        replies: dict[Connection, Reply] = {}
        deadline = time.monotonic() + time_limit
        while pending := [pipe for pipe in self.pipes if pipe not in replies]:
            if not (ready := wait(pending, max(deadline - time.monotonic(), 0))):
                break
            for pipe in ready:
                replies[pipe] = self._read(pipe)
                if replies[pipe].error:
                    deadline = min(deadline, time.monotonic() + grace)
        return [replies.get(pipe) for pipe in self.pipes]

    def _read(self, pipe: Connection) -> Reply:
        try:
            data, initialized = pipe.recv()
        except (EOFError, ConnectionError):
            process = self.processes[self.pipes.index(pipe)]
            process.join(5)
            text = f"the process exited with code {process.exitcode}"
            return Reply(None, text, text)
        reply = pickle.loads(data)
        if reply.error or not initialized:  # the ranks may be out of step on the default group
            self.generation += 1
        return reply

    def stack(self, rank: int) -> str:
        with contextlib.suppress(OSError):
            os.kill(self.processes[rank].pid, signal.SIGWINCH)
            time.sleep(0.2)
            return self.stacks[rank].read_text()
        return ""

    def pause(self, is_paused: bool = True) -> None:
        """Gloo's threads poll, so the idle ranks of all pools would take a core between them."""
        for process in filter(multiprocessing.process.BaseProcess.is_alive, self.processes):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGSTOP if is_paused else signal.SIGCONT)

    def alive(self) -> bool:
        return all(process.is_alive() for process in self.processes)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes):
            process.join()
            pipe.close()
        self.folder.cleanup()


class Ranks:
    """One pool of ranks per world size. Ranks take the caller's environment and working directory at each call."""

    def __init__(self) -> None:
        os.environ.update(ENVIRONMENT)
        self._pools: dict[int, _Pool] = {}

    def hardware(self, world_size: int) -> Hardware:
        return Hardware()

    def _start(self, size: int) -> _Pool:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        return _Pool(context, size, self.hardware(size))

    def run(
        self, world_size: int, function: Callable, /, *args: Any, time_limit: float = TIME_LIMIT, **kwargs: Any
    ) -> list[Any]:
        """Call a module-level function on every rank and return the results. Any failure fails the test."""
        replies = self._call(world_size, (function, args, kwargs), time_limit, tolerant=False)
        return [reply.value for reply in replies]

    def errors(
        self, world_size: int, function: Callable, /, *args: Any, time_limit: float = TIME_LIMIT, **kwargs: Any
    ) -> list[str | None]:
        """Like `run`, but return "ErrorType: message", or None, for each rank. Only a hang fails the test."""
        replies = self._call(world_size, (function, args, kwargs), time_limit, tolerant=True)
        for rank, reply in enumerate(replies):
            if reply.error:
                print(f"--- rank {rank} ---\n{reply.trace}")  # pytest shows this if the test fails
        return [reply.error for reply in replies]

    def _call(self, size: int, call: tuple, time_limit: float, tolerant: bool) -> list[Any]:
        __tracebackhide__ = True
        request = pickle.dumps(call)
        if size in self._pools and not self._pools[size].alive():
            self._pools.pop(size).close()
        if size not in self._pools:
            self._pools[size] = self._start(size)
        pool = self._pools[size]
        for each in self._pools.values():
            each.pause(each is not pool)
        try:
            replies = pool.call(request, time_limit, time_limit if tolerant else GRACE)
            if all(reply is not None and (tolerant or not reply.error) for reply in replies):
                return replies
            reports = [
                f"--- rank {rank} ---\n{reply.trace if reply else 'gave no answer in time, at:' + pool.stack(rank)}"
                for rank, reply in enumerate(replies)
                if reply is None or reply.error
            ]
            raise RankFailure("\n" + "\n".join(reports))
        except BaseException:
            self._pools.pop(size).close()
            raise

    def rest(self) -> None:
        """After a test. Pauses the pools, and retires those that are worn."""
        for size, pool in list(self._pools.items()):
            pool.pause()
            if len(list(Path(f"/proc/{pool.processes[0].pid}/task").glob("*"))) > MOST_THREADS:
                self._pools.pop(size).close()

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()
