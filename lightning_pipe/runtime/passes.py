"""One pass through the pipeline: a job's program is run, and its results are shared or left where they are."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import or_
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_pipe.comm import Group
from lightning_pipe.comm.codec import as_bytes
from lightning_pipe.graph.ir import Spec, Value
from lightning_pipe.graph.job import Job
from lightning_pipe.runtime.distributed_tensors import whole
from lightning_pipe.runtime.run import Run

EVERYWHERE: frozenset[int] = frozenset()  # the `holders` of a value whose data all ranks have


class Training(Protocol):
    """What becomes of a step's gradients."""

    is_manual: bool

    def scale(self) -> float | Tensor:
        """The gradient of the loss."""

    def computing(self, only: Sequence[Tensor] | None = None) -> AbstractContextManager[None]:
        """A context for a backward pass whose gradients are kept for the optimizer."""

    def aside(self) -> AbstractContextManager[list[Tensor | None]]:
        """A context for a speculative backward pass. Its gradients end up in the list, and not on the weights."""

    def add(self, gradients: Sequence[Tensor | None], factor: Tensor | None) -> None:
        """Add gradients that were set aside to the weights' own, times `factor`. Call it within `computing`."""


class Pass(NamedTuple):
    """A request to evaluate a job. All ranks get its first `shared` targets; the others stay where computed."""

    job: Job
    shared: int
    gradients: Sequence[Tensor] = ()  # of the roots
    is_guess: bool = False  # at the loss, so the gradients are set aside


def store_results(runs: Sequence[tuple[Run, int]], pipeline: Group) -> None:
    """Put the results of a pass on their values, and broadcast the shared ones. Collective over the pipeline.

    Each run comes with the number of its targets that are shared.
    """
    by_rank: dict[int, list[tuple[Value, Tensor | None]]] = {}
    for run, shared in runs:
        for index, (value, target) in enumerate(zip(run.job.targets, run.program.graph.targets)):
            rank = run.program.ranks[target]
            tensor = run.whole(target).detach() if rank == pipeline.rank else None
            if index < shared:
                by_rank.setdefault(rank, []).append((value, None if tensor is None else whole(tensor)))
            elif value.node is not None:
                value.holders, value.kept = frozenset({rank}), tensor
    for rank, found in sorted(by_rank.items()):
        tensors = _broadcast([each for _, each in found], [value.spec for value, _ in found], rank, pipeline)
        for (value, _), tensor in zip(found, tensors):
            value.data = tensor
            if value.node is not None:
                value.holders, value.kept = EVERYWHERE, None


def _broadcast(tensors: Sequence[Tensor | None], specs: Sequence[Spec], source: int, group: Group) -> list[Tensor]:
    """Broadcast a pass's results from one rank. Device tensors go in one buffer, so that no host waits for them."""
    found: list = list(tensors)
    if group.size == 1:
        return found
    on_device = [index for index, spec in enumerate(specs) if spec.device.type != "cpu" and spec.strides is not None]
    if on_host := [index for index in range(len(specs)) if index not in on_device]:
        received = group.broadcast_object([found[index] for index in on_host], source, what="the step's results")
        for index, tensor in zip(on_host, received):
            found[index] = tensor
    if on_device:
        sizes = [specs[index].nbytes for index in on_device]
        if group.rank == source:
            flat = torch.cat([as_bytes(found[index].resolve_conj().contiguous()) for index in on_device])
        else:
            flat = torch.empty(sum(sizes), dtype=torch.uint8, device=specs[on_device[0]].device)
        group.broadcast(flat, source) if len(flat) else None
        for index, data in zip(on_device, flat.split(sizes)) if group.rank != source else ():
            found[index] = specs[index]._replace(strides=None).empty()
            as_bytes(found[index]).copy_(data)
    return found


def commit_writes(run: Run, tensor_of: Callable[[int], Tensor], rank: int) -> None:
    """Apply the step's in-place writes to the weights that this rank holds. `tensor_of` finds each by its number."""
    numbers = {name: number for number, (name, _) in enumerate(run.job.writes)}
    with torch.no_grad():
        # One may be a view of another weight that is written too.
        values = [(name, run.known[value].clone()) for name, holder, value in run.program.writes if holder == rank]
        for name, tensor in values:
            tensor_of(numbers[name]).copy_(tensor)


def pass_on_outer_gradients(run: Run, pipeline: Group) -> None:
    """Sum the gradients of inputs that are no weights over the ranks, and pass them to each rank's copy. Collective."""
    found = run.outer_gradients()
    has_any = (
        pipeline.reduce_object(
            {index for index, (_, each) in enumerate(found) if each is not None}, or_, what="the inputs' gradients"
        )
        if found
        else ()
    )
    for index in sorted(has_any):
        tensor, gradient = found[index]
        total = torch.zeros_like(tensor) if gradient is None else gradient
        pipeline.all_reduce(total)
        tensor.backward(total, retain_graph=True)
