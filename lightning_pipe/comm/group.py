"""Collectives over a fixed set of ranks, for objects and for tensors of any layout, dtype and device."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pipe.comm.codec import Buffer, Encoded, as_bytes, decode
from lightning_pipe.comm.faults import UNUSED_TAG, Faults
from lightning_pipe.comm.lane import AnyLane, Lane, Work
from lightning_pipe.comm.local import LocalLane, connect_locally
from lightning_pipe.compat.pytorch import reduce_scatter_single
from lightning_pipe.errors import PipeConfigError, PipeError

FAN_OUT = 8  # objects go straight to this many ranks; in a larger group, those pass them on
OBJECT_TAG = UNUSED_TAG + 1
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_UNREDUCIBLE_INTEGERS = (torch.int16, torch.uint16, torch.uint32)


class Pending:
    """A collective under way. Its tensor holds the result after `wait`."""

    def __init__(self, finish: Callable[[], None] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


class Group:
    """Some ranks that call the same collectives in the same order. `rank` and `src` count within the group.

    Objects and CPU tensors travel over `host`, a gloo group, so that they never wait for a device.
    """

    def __init__(
        self, ranks: Sequence[int], process_group: dist.ProcessGroup, host: Any, device: torch.device, faults: Faults
    ) -> None:
        self.ranks = tuple(ranks)  # in the world
        self.size = len(ranks)
        self.rank = process_group.rank()
        self.process_group = process_group
        self.host = host
        self._device, self._faults = device, faults
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._lanes: dict[int, AnyLane] = {}
        if 1 < self.size <= FAN_OUT:
            self._lanes |= self.local_lanes(self._peers)

    def local_lanes(self, peers: Sequence[int]) -> dict[int, LocalLane]:
        """New lanes to those of the peers that are on this machine. Collective."""
        lanes = connect_locally(self.rank, peers, self.all_gather_object, self._faults.timeout)
        for lane in lanes.values():
            self._faults.adopt_connection(lane.sever)
        return lanes

    def barrier(self) -> None:
        """Wait until every rank's host has come this far."""
        if self.size <= FAN_OUT:  # as fast as gloo's own, and a timeout can name the rank that is late
            self._exchange("a barrier", None, self._peers, self._peers)
        else:
            self._start("a barrier", self.host.barrier).wait()

    def broadcast_object(self, obj: Any, src: int = 0) -> Any:
        self._check_source(src)
        position = (self.rank - src) % self.size
        if position:
            parent = ((position - 1) // FAN_OUT + src) % self.size
            [obj] = self._exchange("a broadcast", None, [], [parent])
        children = range(position * FAN_OUT + 1, min((position + 1) * FAN_OUT + 1, self.size))
        if children or not position:
            self._exchange("a broadcast", obj, [(child + src) % self.size for child in children], [])
        return obj

    def all_gather_object(self, obj: Any) -> list[Any]:
        gathered = self._exchange("an all-gather", obj, self._peers, self._peers)
        gathered.insert(self.rank, obj)
        return gathered

    def broadcast(self, tensor: Tensor, src: int = 0) -> None:
        """Overwrite the tensor with that of rank `src`."""
        self._check_source(src)
        if self._alone():
            return
        group, staged = self._stage(tensor)
        self._start("a broadcast", lambda: group.broadcast(as_bytes(staged), src)).wait()
        if self.rank != src:
            _write_back(tensor, staged)

    @overload
    def all_reduce(self, tensor: Tensor, op: str = ..., async_op: Literal[False] = ...) -> None: ...
    @overload
    def all_reduce(self, tensor: Tensor, op: str = ..., *, async_op: Literal[True]) -> Pending: ...
    @overload
    def all_reduce(self, tensor: Tensor, op: str = ..., async_op: bool = ...) -> Pending | None: ...
    def all_reduce(self, tensor: Tensor, op: str = "sum", async_op: bool = False) -> Pending | None:
        """Reduce in place, by "sum", "max" or "min". The sum of booleans is their logical or."""
        if op not in _REDUCTIONS:
            raise PipeConfigError(f"Unknown reduction {op!r}. Choose from {', '.join(_REDUCTIONS)}.")
        if self._alone():
            return Pending() if async_op else None
        group, staged = self._stage(tensor)
        if staged.dtype in _UNREDUCIBLE_INTEGERS:
            staged = staged.long()
        operand = torch.view_as_real(staged) if staged.is_complex() else staged
        if staged.dtype is torch.bool:
            operand, op = staged.view(torch.uint8), "min" if op == "min" else "max"
        pending = self._start(
            "an all-reduce", lambda: group.allreduce(operand, _REDUCTIONS[op]), lambda: _write_back(tensor, staged)
        )
        if async_op:
            return pending
        pending.wait()
        return None

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """A copy of each rank's tensor. They must have the same shape and dtype."""
        if self._alone():
            return [tensor.detach().clone()]
        group, staged = self._stage(tensor)
        gathered = [torch.empty_like(staged) for _ in range(self.size)]
        outputs = [as_bytes(output) for output in gathered]
        self._start("an all-gather", lambda: group.allgather([outputs], [as_bytes(staged)])).wait()
        return [output.to(tensor.device) for output in gathered]

    def reduce_scatter(self, own: Tensor, flat: Tensor) -> Pending:
        """Sum `flat` over the ranks, and leave this rank's part in `own`."""
        group = self.process_group
        return self._start("a reduce-scatter", lambda: reduce_scatter_single(own, flat, group=group, async_op=True))

    def _alone(self) -> bool:
        self._faults.check()
        return self.size == 1

    def _check_source(self, src: int) -> None:
        if not 0 <= src < self.size:
            raise PipeConfigError(f"src={src} is not a rank of this group. It must be from 0 to {self.size - 1}.")

    def _stage(self, tensor: Tensor) -> tuple[Any, Tensor]:
        """The process group for a tensor, and the tensor in a form that it takes."""
        staged = tensor.detach()
        staged = staged.to_dense() if staged.is_sparse else staged.resolve_conj().resolve_neg()
        if staged.is_cpu or self.host is self.process_group:
            return self.host, staged.contiguous().cpu()
        return self.process_group, staged.contiguous()

    def _start(self, what: str, launch: Callable[[], Work], then: Callable[[], None] | None = None) -> Pending:
        def guarded(call: Callable[[], Any]) -> Any:
            self._faults.check()
            try:
                return call()
            except Exception as error:
                raise self._failure(error, f"{what} with", self._peers) from error

        def finish() -> None:
            guarded(work.wait)
            if then is not None:
                then()

        work = guarded(launch)
        return Pending(finish)

    def _exchange(self, what: str, obj: Any, targets: Sequence[int], sources: Sequence[int]) -> list[Any]:
        """Send one object to some peers and receive one from each of some others, all in one round."""
        self._faults.check()
        sends, received, awaited = [], [], targets
        try:
            if targets:
                encoded = Encoded((what, obj))
                buffer = Buffer(encoded.size)
                encoded.write(buffer)
                for peer in targets:
                    awaited = (peer,)
                    sends.append((peer, self._lane(peer).send(buffer, encoded.size)))
            for peer in sources:
                awaited, lane = (peer,), self._lane(peer)
                theirs, value = decode(lane.receive(), self._device)
                lane.listen()
                if theirs != what:
                    raise PipeError(f"that rank is in {theirs}. All ranks must make the same collective calls.")
                received.append(value)
            for peer, works in sends:
                awaited = (peer,)
                for work in works:
                    work.wait()
        except Exception as error:
            raise self._failure(error, f"{what} with", awaited) from error
        return received

    def _lane(self, peer: int) -> AnyLane:
        if peer not in self._lanes:
            self._lanes[peer] = Lane(self.host, peer, OBJECT_TAG)
            self._lanes[peer].listen()
        return self._lanes[peer]

    def _failure(self, error: Exception, what: str, peers: Sequence[int]) -> PipeError:
        return self._faults.failure(error, what, [self.ranks[peer] for peer in peers])


def _write_back(tensor: Tensor, staged: Tensor) -> None:
    if tensor.is_sparse:
        with torch.no_grad():
            tensor.copy_(staged.to(tensor.device, tensor.dtype).to_sparse(tensor.sparse_dim()))
    elif staged.device != tensor.device or staged.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(staged)
