"""Collectives over a fixed set of ranks, for objects and for tensors of any layout, dtype and device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pipe.comm.codec import as_bytes
from lightning_pipe.comm.faults import Faults
from lightning_pipe.comm.lane import PendingTransfer
from lightning_pipe.comm.objects import ObjectGroup
from lightning_pipe.compat.pytorch import reduce_scatter_single
from lightning_pipe.errors import PipeConfigError

_KINDS = ("a broadcast", "an all-reduce", "an all-gather", "a reduce-scatter", "an all-to-all")
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_UNREDUCIBLE_INTEGERS = (torch.int16, torch.uint16, torch.uint32)


class Pending:
    """The handle of an asynchronous collective. The collective's tensor holds the result after `wait`."""

    def __init__(self, finish: Callable[[], None] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


class Group(ObjectGroup):
    """A process group with collectives for tensors and objects. `rank` and `src` count within the group.

    Objects and CPU tensors travel over `host`, a gloo group, so that they never wait for a device.
    """

    def __init__(
        self, ranks: Sequence[int], process_group: dist.ProcessGroup, host: Any, device: torch.device, faults: Faults
    ) -> None:
        super().__init__(ranks, process_group.rank(), host, device, faults)
        self.process_group = process_group
        self._others = [rank for rank in self.ranks if rank != self.ranks[self.rank]]
        self._begun = {kind: self._waits.declare(f"{self._name} {kind}") for kind in _KINDS}

    def broadcast(self, tensor: Tensor, src: int = 0) -> None:
        """Overwrite the tensor with that of rank `src`."""
        self._check_source(src)
        if self._alone():
            return
        group, staged = self._prepare(tensor)
        if group is self.host and not self._is_small:  # gloo's own would connect to ranks that a failure cannot wake
            data = self.broadcast_object(as_bytes(staged), src, what="a tensor's broadcast")
            as_bytes(staged).copy_(data)
        else:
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
        group, staged = self._prepare(tensor)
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
        group, staged = self._prepare(tensor)
        gathered = [torch.empty_like(staged) for _ in range(self.size)]
        outputs = [as_bytes(output) for output in gathered]
        self._start("an all-gather", lambda: group.allgather([outputs], [as_bytes(staged)])).wait()
        return [output.to(tensor.device) for output in gathered]

    def reduce_scatter(self, own: Tensor, flat: Tensor) -> Pending:
        """Start to sum `flat` over the ranks and cut the sum into equal slices, of which each rank's `own` gets one."""
        group, flat = self.process_group, self._prepare(flat)[1]
        staged = own if own.device == flat.device else torch.empty_like(own, device=flat.device)
        launch = partial(reduce_scatter_single, staged, flat, group=group, async_op=True)
        return self._start("a reduce-scatter", launch, lambda: _write_back(own, staged))

    def all_to_all(self, rows: Tensor) -> Tensor:
        """Send `rows[i]` to rank i, and return a tensor whose row i came from rank i."""
        staged = self._prepare(rows if self.host is self.process_group else rows.to(self._device))[1]
        received = torch.empty_like(staged)
        launch = partial(dist.all_to_all_single, received, staged, group=self.process_group, async_op=True)
        self._start("an all-to-all", launch).wait()
        return received.to(rows.device)

    def _alone(self) -> bool:
        self._faults.check()
        return self.size == 1

    def _prepare(self, tensor: Tensor) -> tuple[Any, Tensor]:
        """The process group to send a tensor over (gloo for CPU tensors), and the tensor made dense and contiguous."""
        staged = tensor.detach()
        staged = staged.to_dense() if staged.is_sparse else staged.resolve_conj().resolve_neg()
        if staged.is_cpu or self.host is self.process_group:
            return self.host, staged.contiguous().cpu()
        return self.process_group, staged.contiguous()

    def _start(
        self, kind: str, launch: Callable[[], PendingTransfer], then: Callable[[], None] | None = None
    ) -> Pending:
        waits, count, what = self._waits, self._begun[kind], f"{kind} with"
        number = waits.counts[count] = waits.counts[count] + 1

        def guarded(call: Callable[[], Any]) -> Any:
            self._faults.check()
            try:
                return call()
            except Exception as error:
                raise self._faults.failure(error, what, self._others) from error

        def finish() -> None:
            guarded(lambda: waits.during(work.wait, count, number, what, self._others))
            if then is not None:
                then()

        work = guarded(launch)
        return Pending(finish)


def _write_back(tensor: Tensor, staged: Tensor) -> None:
    if tensor.is_sparse:
        with torch.no_grad():
            tensor.copy_(staged.to(tensor.device, tensor.dtype).to_sparse(tensor.sparse_dim()))
    elif staged.device != tensor.device or staged.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(staged)
