"""Reading another rank's tensors by RPC: the requests, the holder's server, and the client."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from lightning_pipe.comm import Topology
from lightning_pipe.comm.rpc import POLL_SECONDS, Rpc, Unpicklable
from lightning_pipe.comm.waits import user_code
from lightning_pipe.compat import internals
from lightning_pipe.compat.distributed import collectives_begun, local_tensor
from lightning_pipe.errors import PipeError
from lightning_pipe.tree import replace_tensors
from lightning_pipe.weights.shards import DATA_AXIS, TENSOR_AXIS
from lightning_pipe.weights.store.cells import Evaluator, Ref, StoreCell
from lightning_pipe.weights.store.read_ahead import ReadAhead

_CHECKED_BYTES = 1 << 20
_SPARE_BYTES = 256 << 20

Join = Callable[[list[Any], Any], Any]


class ReadRequest(NamedTuple):
    """An RPC that asks a holder for `subject`: a weight, a function of weights, or a description of gradients or state.

    The holder first catches up with `clock`, the caller's count of hooks and of writes to weights.
    """

    clock: tuple[int, int]  # how often the store has been opened, and the writes that all ranks have made since
    collectives: int
    subject: Any  # a `Ref`, or what the store describes: None for the gradients, or a query of an optimizer's state
    autocast: torch.dtype | None = None
    to_host: bool = False


class ReadReply(NamedTuple):
    """A holder's reply to a read: the value and, if that comes from a DTensor's shard, the DTensor's placements."""

    value: Any
    cuts: dict[str, Any]  # if it comes from a shard: the placement along each axis


class PrefetchRequests(list[ReadRequest]):
    """Several reads in one RPC, sent before the hook makes them. The reply has None for any that cannot be answered."""


class ReadServer:
    """The RPC server that answers other ranks' reads of the weights held here.

    It answers only once this rank has entered the same hook as the caller, and has made the same writes to weights.
    """

    def __init__(
        self, find: Callable[[Hashable], StoreCell], describe: Callable[[Any], Any], device: torch.device
    ) -> None:
        self.clock = 0, 0
        self.writing = threading.Condition()  # held while this rank changes what others may be reading
        self._find, self._describe, self._device = find, describe, device
        self._written: torch.Event | None = None

    def advance(self, clock: tuple[int, int]) -> None:
        with self.writing:
            if self._device.type != "cpu":
                self._written = torch.accelerator.current_stream(self._device).record_event()
            self.clock = clock
            self.writing.notify_all()

    def _reaches(self, clock: tuple[int, int]) -> bool:
        """Wait briefly for this rank to catch up with a reader's `clock`, and return whether it has.

        A clock is (the number of times that the store has been opened, the joint writes to weights since then).
        """
        with self.writing:
            return self.writing.wait_for(lambda: self.clock >= clock, POLL_SECONDS)

    def answer_all(self, requests: PrefetchRequests) -> list[ReadReply | None]:
        answers: list[ReadReply | None] = [None] * len(requests)
        for position, request in enumerate(requests if self._reaches(requests[0].clock) else ()):
            with suppress(Exception):
                answers[position] = answer if _is_small(answer := self.answer(request)) else None
        return answers

    def answer(self, request: ReadRequest) -> ReadReply | None:
        """Compute the weight, or function of weights, that another rank's RPC asks for.

        None, so that the caller asks again, if this rank has not yet entered the same hook or made the same writes.
        """
        cuts: dict[str, Any] = {}

        def data_of(key: Hashable) -> Tensor:
            if (data := (cell := self._find(key)).data) is None:
                raise PipeError(f"A copy of `{cell.name}` is gone on the rank that held it. Keep it on all ranks.")
            if isinstance(data, DTensor):
                cuts.update(zip(data.device_mesh.mesh_dim_names or (TENSOR_AXIS,), data.placements))
                data = local_tensor(data)
            # A collective in between orders this rank's write before the request.
            is_outdated = cell.before is not None and request.collectives <= cell.before[0]
            return cell.before[1].to(data.device) if cell.before and is_outdated else data

        with self.writing, internals.without_subclass_overrides(), torch.no_grad():
            if not self._reaches(request.clock):
                return None
            if self._written is not None:
                torch.accelerator.current_stream(self._device).wait_event(self._written)
            if not isinstance(request.subject, Ref):
                return ReadReply(self._describe(request.subject), {})
            with torch.autocast(self._device.type, request.autocast) if request.autocast else nullcontext():
                result = Evaluator(data_of)(request.subject)
            # The program may write again before the reply has left.
            device = "cpu" if request.to_host else None
            return ReadReply(replace_tensors(result, lambda each: each.detach().to(device, copy=True)), cuts)


class WeightReader:
    """The client that reads other ranks' tensors, and joins their shards."""

    def __init__(self, topology: Topology, rpc: Rpc, server: ReadServer, find: Callable[[Hashable], StoreCell]) -> None:
        self._topology, self._rpc, self._server, self._find = topology, rpc, server, find
        self.bytes = 0  # of the tensors that have come from other ranks
        self._ahead = ReadAhead(self._ask_all)

    def _ask_all(self, rank: int, earlier: list[ReadRequest]) -> list[ReadReply | None]:
        clock, collectives = self._server.clock, collectives_begun()
        return self._rpc.call(
            rank, PrefetchRequests(each._replace(clock=clock, collectives=collectives) for each in earlier)
        )

    def ask(
        self, holders: frozenset[int], subject: Any, at: Mapping[str, int] = {}, name: Hashable = None,
        **options: Any,
    ) -> ReadReply:  # fmt: skip
        """Read `subject`, such as a weight or a call on it, by RPC from one of the pipeline ranks in `holders`.

        `at` gives the replica and tensor rank to ask, if not this rank's. A read with a `name`, which identifies it,
        may be prefetched in later hooks, so it must have no side effects.
        """
        pipeline, replicas, tensor = self._topology.pipeline, self._topology.replicas, self._topology.tensor
        rank = pipeline.ranks[pipeline.rank if pipeline.rank in holders else min(holders)]
        rank += (at.get(DATA_AXIS, replicas.rank) - replicas.rank) * tensor.size
        rank += at.get(TENSOR_AXIS, tensor.rank) - tensor.rank
        request = ReadRequest(self._server.clock, collectives_begun(), subject, **options)
        key = rank, name, request.autocast
        answer = (name and self._ahead.answer(request[:2], key)) or self._wait_for(rank, request)
        if name and _is_small(answer):
            self._ahead.note(key, rank, request)
        if rank != self._topology.world.rank:
            self.bytes += sum(each.nbytes for each in internals.leaves(answer.value) if _is_dense(each))
        return answer

    def _wait_for(self, rank: int, request: ReadRequest) -> ReadReply:
        deadline = time.monotonic() + self._topology.timeout.total_seconds()
        while (answer := self._rpc.call(rank, request)) is None:
            if self._rpc.has_moved_on(rank) or time.monotonic() > deadline:
                if (answer := self._rpc.call(rank, request)) is not None:
                    break
                raise PipeError(
                    f"The code {user_code()} reads a weight of rank {rank}, which has not come to this hook. All "
                    "ranks must go through the same hooks and collective calls."
                )
        return answer

    def gather(self, holders: frozenset[int], subject: Ref, join: Join, **options: Any) -> Any:
        """Have each rank with a shard of the weights evaluate `subject` on it, and combine the answers into one.

        `join(answers, placement)` combines those along one mesh axis. An unsharded weight takes a single request.
        """
        first = self.ask(holders, subject, **options)
        groups = {DATA_AXIS: self._topology.replicas, TENSOR_AXIS: self._topology.tensor}
        cuts = [(axis, placement) for axis, placement in first.cuts.items() if not placement.is_replicate()]

        def along(at: dict[str, int]) -> Any:
            if len(at) == len(cuts):
                is_first = all(groups[axis].rank == rank for axis, rank in at.items())
                return (first if is_first else self.ask(holders, subject, at, **options)).value
            axis, placement = cuts[len(at)]
            return join([along(at | {axis: rank}) for rank in range(groups[axis].size)], placement)

        return along({})

    def whole(self, cell: StoreCell, nbytes: int = 0) -> Tensor:
        """Fetch the whole value of a cell from its holders into host memory, after checking that `nbytes` are free."""
        if cell.private is not None:
            return cell.private
        check_room(cell.name, nbytes)
        try:
            return self.gather(cell.holders, Ref(cell.recipe or cell.key), _concatenate, to_host=True)
        except Unpicklable:
            return self.compute(Ref(cell.recipe)).cpu()

    def compute(self, ref: Ref) -> Tensor:
        """Compute the tensor that `ref` refers to on this rank, and not on its holder, from weights fetched whole."""
        return Evaluator(lambda key: self.whole(self._find(key)))(ref)


def _concatenate(shards: list[Tensor], placement: Any) -> Tensor:
    if type(placement) is Shard:
        return torch.cat(shards, placement.dim)
    if placement.is_partial("sum"):
        return torch.stack(shards).sum(0)
    raise PipeError(f"The code {user_code()} reads a weight with the placement {placement}. Use `full_tensor()`.")


def _is_small(answer: ReadReply | None) -> bool:
    value = answer and answer.value
    return isinstance(value, (int, float)) or (_is_dense(value) and value.numel() == 1)  # type: ignore[union-attr]


def _is_dense(item: Any) -> bool:
    return isinstance(item, Tensor) and item.layout is torch.strided


def check_room(name: str, nbytes: int) -> None:
    if nbytes >= _CHECKED_BYTES and (free := free_host_bytes()) < 2 * nbytes + _SPARE_BYTES:
        raise PipeError(
            f"The code {user_code()} needs `{name}` on this rank, and only {free >> 20} MiB of host memory are left. "
            "Call `trainer.save_checkpoint` on all ranks, and make one file of that with `lightning-pipe export`, "
            "which needs no room for the model."
        )


def free_host_bytes() -> int:
    """The bytes of host memory still available on Linux, within any cgroup limit. A huge number if that is unknown."""
    free = 1 << 62
    with suppress(OSError, LookupError, ValueError):
        free = _table(Path("/proc/meminfo"))["MemAvailable:"] << 10
        own = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for group in (own, *own.parents[:-3]):
            with suppress(OSError, ValueError):
                used = _table(group / "memory.stat")
                free = min(free, int((group / "memory.max").read_text()) - used["anon"] - used["shmem"])
    return free


def _table(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}
