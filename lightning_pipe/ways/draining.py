"""Puts a job that has run forward through the pipeline into autograd's graph, as one node on every rank.

All ranks then have its results, and compute the same things from them. When their backward pass reaches the node, they
run the job's backward passes together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.compat.autograd import keeps_graph
from lightning_pipe.engine.executor import Executor
from lightning_pipe.engine.job import Job
from lightning_pipe.engine.pipeline import Course, Pipeline
from lightning_pipe.errors import PipeError
from lightning_pipe.rows.doubt import current_site, place_of
from lightning_pipe.schedule import forward_only
from lightning_pipe.tree import Arguments

Root = tuple[int, int, Tensor]  # a microbatch, the position among its roots, and the settled tensor


class _Drain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drain: Callable[..., Any], results: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.drains = [drain]
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if not ctx.drains or torch.is_grad_enabled():
            raise PipeError(
                f"The backward pass at {place_of(current_site())} goes through a pipelined call whose graph has been "
                "freed, or builds a graph of its own. Give the earlier pass retain_graph=True. Take higher derivatives "
                "inside the forward of one submodule."
            )
        keep = keeps_graph()
        return None, None, None, *(ctx.drains[0] if keep else ctx.drains.pop())(gradients, keep)


def with_graph(
    pipeline: Pipeline, course: Course, job: Job, executor: Executor, roots: Sequence[Root], inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The roots, as results of `inputs`. Each of the job's microbatches has a leaf for each of those, in order."""
    placement = executor.placement[::-1]

    def drain(gradients: Sequence[Tensor | None], keep: bool) -> list[Tensor | None]:
        seeds: list[dict[int, Tensor]] = [{} for _ in job.inputs]
        for (microbatch, position, _), gradient in zip(roots, gradients):
            if gradient is not None:
                earlier = seeds[microbatch].get(position)
                seeds[microbatch][position] = gradient if earlier is None else earlier + gradient
        if (key := ("drain", len(placement), len(seeds))) not in course.schedules:
            course.schedules[key] = forward_only(placement, len(seeds))
        with pipeline.working():
            executor.drain(course.schedules[key], seeds, keep)
            return _input_gradients(pipeline, job, inputs)

    if not roots:
        return []
    return _Drain.apply(drain, [tensor for *_, tensor in roots], torch.zeros((), requires_grad=True), *inputs)


def leaves_of(data: Any) -> list[Tensor]:
    """The tensors of a microbatch that stand for inputs with a gradient."""
    return list({id(each): each for each in Arguments((data,), {}).tensors if is_input(each)}.values())


def is_input(tensor: Tensor) -> bool:
    return tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter)


def _input_gradients(pipeline: Pipeline, job: Job, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Each leaf has its gradient on the ranks that read it."""
    if not inputs:
        return []
    group, columns = pipeline.topology.pipeline, list(zip(*map(leaves_of, job.inputs)))
    own = [index for index, column in enumerate(columns) if any(leaf.grad is not None for leaf in column)]
    reached = group.tally(own, what="the gradients of a call's inputs")
    gradients: list[Tensor | None] = []
    for index, (whole, column) in enumerate(zip(inputs, columns)):
        parts = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense() for leaf in column]
        for leaf in column:
            leaf.grad = None
        dims = [dim for dim, size in enumerate(parts[0].shape) if size != whole.shape[dim]]
        gradient = torch.cat(parts, dims[0]) if dims else torch.stack(parts).sum(0)
        if len(ranks := reached.get(index, [])) == 1:
            group.broadcast(gradient, ranks[0])
        elif ranks:
            group.all_reduce(gradient)
        gradients.append(gradient if ranks else None)
    return gradients
