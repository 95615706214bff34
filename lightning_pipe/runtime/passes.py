"""The request for a pass, and what follows it: results are broadcast, and writes to weights are applied."""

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
from lightning_pipe.runtime.execution import Execution

EVERYWHERE: frozenset[int] = frozenset()  # the `holders` of a value whose data all ranks have


class Training(Protocol):
    """The interface by which the trainer scales a step's loss and collects the gradients of its weights."""

    is_manual: bool

    def scale(self) -> float | Tensor:
        """The gradient from which the loss's backward pass starts: 1, scaled for accumulation and for fp16."""

    def computing(self, only: Sequence[Tensor] | None = None) -> AbstractContextManager[None]:
        """A context for backward passes whose gradients are kept for the optimizer, and reduced over ranks when due.

        Under manual optimization, `only` restricts which weights get gradients, as `inputs` does in `backward`.
        """

    def aside(self) -> AbstractContextManager[list[Tensor | None]]:
        """A context for a backward pass that may be discarded. Gradients go into the yielded list, not `.grad`."""

    def add(self, gradients: Sequence[Tensor | None], factor: Tensor | None) -> None:
        """Add the `gradients` that a speculative backward pass has set aside to the weights' `.grad`, times `factor`.

        Call it inside the context `computing`, so that they are treated like any other gradients.
        """


class Pass(NamedTuple):
    """A request to evaluate a job. Its first `shared` results go to all ranks; the others stay where computed."""

    job: Job
    shared: int
    gradients: Sequence[Tensor] = ()  # of the roots
    is_guess: bool = False  # at the loss, so the gradients are set aside


def store_results(executions: Sequence[tuple[Execution, int]], pipeline: Group) -> None:
    """After a pass, store its computed tensors in the graph's values, and broadcast those that all ranks need.

    Each execution comes with the count of its first results that are broadcast. Collective over the pipeline.
    """
    by_rank: dict[int, list[tuple[Value, Tensor | None]]] = {}
    for execution, shared in executions:
        for index, (value, target) in enumerate(zip(execution.job.targets, execution.program.graph.targets)):
            rank = execution.program.ranks[target]
            tensor = execution.whole(target).detach() if rank == pipeline.rank else None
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


def commit_writes(execution: Execution, tensor_of: Callable[[int], Tensor], rank: int) -> None:
    """Apply the step's in-place writes, such as to a running mean, to the weights and buffers on this rank.

    `tensor_of(n)` gives the tensor that the job's nth write goes to.
    """
    numbers = {name: number for number, (name, _) in enumerate(execution.job.writes)}
    with torch.no_grad():
        # One may be a view of another weight that is written too.
        values = [
            (name, execution.known[value].clone()) for name, holder, value in execution.program.writes if holder == rank
        ]
        for name, tensor in values:
            tensor_of(numbers[name]).copy_(tensor)


def pass_on_outer_gradients(execution: Execution, pipeline: Group) -> None:
    """Give gradients to tensors that need one but are no weights, as after `x.requires_grad_()` on the batch.

    The ranks' contributions are summed, so it is collective.
    """
    found = execution.outer_gradients()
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
