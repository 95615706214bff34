"""Evaluates nodes, on the whole batch or on one microbatch, and cuts and joins tensors along their batch dimension."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pipe.compat.internals import arguments_by_name
from lightning_pipe.graph.arguments import TENSOR, Hole, Tree, build
from lightning_pipe.graph.ir import CountedMean, Form, Node, Spec, Value
from lightning_pipe.graph.rules import FACTORIES, RESHAPES, BatchDim, BatchDims, Partial, Place
from lightning_pipe.randomness import seed_torch

Kernel = Callable[[list[Tensor], tuple], Sequence[Any]]  # takes a node's inputs and its numbers


class Span(NamedTuple):
    """The range of the batch's rows that one microbatch has."""

    start: int
    size: int
    rows: int  # of the whole batch


@lru_cache(maxsize=1024)
def spans(rows: int, count: int) -> Sequence[Span]:
    """Divide the rows into `count` consecutive ranges, as even as can be, the larger ones first."""
    sizes = [rows // count + (index < rows % count) for index in range(count)]
    return tuple(Span(stop - size, size, rows) for size, stop in zip(sizes, accumulate(sizes)))


def rows_of(tensor: Tensor, place: BatchDim, span: Span) -> Tensor:
    dim, outer = place
    if outer == 1:
        inner = tensor.shape[dim] // span.rows
        part = tensor.narrow(dim, span.start * inner, span.size * inner)
    else:
        part = tensor.unflatten(dim, (outer, span.rows, -1)).narrow(dim + 1, span.start, span.size)
        part = part.flatten(dim, dim + 2)
    return part.contiguous() if tensor.is_contiguous() else part


def join(parts: Sequence[Tensor], place: Place, rows: int) -> Tensor:
    """The whole batch's tensor from its microbatches' `parts`, concatenated or reduced as `place` says."""
    if place is None:
        return parts[0]
    if isinstance(place, BatchDim):
        dim, outer = place
        if outer == 1:
            return torch.cat(list(parts), dim)
        return torch.cat([part.unflatten(dim, (outer, -1)) for part in parts], dim + 1).flatten(dim, dim + 1)
    stacked, dtype = torch.stack(list(parts)), parts[0].dtype
    if place is Partial.MAX or place is Partial.MIN:
        return getattr(stacked, place.value)(0)
    if stacked.is_floating_point():
        stacked = stacked.to(torch.promote_types(dtype, torch.float32))
    if place is Partial.SUM:
        return stacked.sum(0).to(dtype)
    larger = rows % len(parts)  # those that have one row more
    total = stacked.sum(0) * (rows // len(parts))
    return ((total + stacked[:larger].sum(0) if larger else total) / rows).to(dtype)


def microbatch_gradient(gradient: Tensor, place: Place, span: Span) -> Tensor | None:
    """One microbatch's portion of a whole-batch gradient: its rows, or for a sum or a mean, the term's gradient.

    `span` has its rows. If the value has no batch dimension, the first microbatch gets it all, and the others None.
    """
    if isinstance(place, BatchDim):
        return rows_of(gradient, place, span)
    if place is None:
        return None if span.start else gradient
    return gradient * (span.size / span.rows if place is Partial.MEAN else 1)  # never shared: a kernel may write to it


def spec_in(spec: Spec, place: Place, size: int, rows: int) -> Spec:
    """The shape and strides that a tensor of the whole batch has in a microbatch with `size` of the `rows`."""
    if not isinstance(place, BatchDim):
        return spec
    shape = list(spec.shape)
    shape[place.dim] = shape[place.dim] // rows * size
    return spec.resized(shape)


def kernel_of(form: Form, batch_dims: BatchDims | None = None, size: int = 1, rows: int = 1) -> Kernel:
    """The cached function that runs an aten node on its input tensors.

    With `batch_dims` it is for a microbatch with `size` of the `rows`, so sizes such as a `view`'s are adjusted.
    """
    key = "kernel", batch_dims, size, rows
    if (kernel := form.cache.get(key)) is None:
        place = batch_dims[len(form.ins)] if batch_dims else None
        shape = spec_in(form.outs[0], place, size, rows).shape if form.outs else ()
        kernel = form.cache[key] = _make_kernel(form, shape, isinstance(place, BatchDim))
    return kernel


def _make_kernel(form: Form, shape: tuple[int, ...], is_cut: bool) -> Kernel:
    name, op, tree, written = form.name, form.op, form.tree, form.written
    # Strides may differ from those that the step saw, so a view may have to copy.
    if name in RESHAPES and form.ins[0].dtype == form.outs[0].dtype:
        return lambda tensors, _: [tensors[0].reshape(shape)]
    if name == "expand":
        return lambda tensors, _: [tensors[0].expand(shape)]
    if name == "as_strided":
        return lambda tensors, _: [_as_strided(tensors[0], form)]
    sizes: dict[str, Any] = {"size": shape} if name in FACTORIES or (name == "normal" and not form.ins) else {}
    if name == "native_group_norm":
        sizes["N"] = shape[0]
    pick = _picker(form.result)

    def kernel(tensors: list[Tensor], numbers: tuple) -> Sequence[Any]:
        if written:
            tensors = [each.clone() if slot in written else each for slot, each in enumerate(tensors)]
        args, kwargs = build(tree, iter(tensors), iter(numbers))
        if sizes and is_cut:
            args, kwargs = (), arguments_by_name(op, args, kwargs, with_defaults=False) | sizes
        results = pick(op(*args, **kwargs))
        return [*results, *[tensors[slot] for slot in written]] if written else results

    return kernel


def _picker(tree: Tree) -> Callable[[Any], list[Any]]:
    """Make a function that lists the tensors in an operation's result, where `tree`, its captured structure, has them.

    A search by type would not do: a real kernel may return None for one that only a backward pass needs.
    """
    if tree is TENSOR:
        return lambda result: [result]
    if type(tree) is Hole or tree[0] is None:
        return lambda result: []
    pickers = [_picker(each) for each in tree[1:]]
    return lambda result: [found for pick, each in zip(pickers, result) for found in pick(each)]


def _as_strided(tensor: Tensor, form: Form) -> Tensor:
    """Evaluate a recorded `as_strided`, after giving its input the memory layout that the step saw."""
    if tensor.stride() != form.ins[0].strides:
        tensor = form.ins[0].empty().copy_(tensor)
    (_, shape, strides, *offset), kwargs = build(form.tree, iter([tensor]))
    return tensor.as_strided(
        shape, strides, tensor.storage_offset() + ([*offset, kwargs.get("storage_offset")][0] or 0)
    )


def counted_labels(labels: Tensor, mean: CountedMean) -> Tensor:
    return (labels >= 0) & (labels != mean.ignored)


def as_sum(call: Callable[[list[Tensor]], list[Tensor]], mean: CountedMean, tensors: list[Tensor]) -> list[Tensor]:
    """Run a fused loss that returns a mean over labels, and return the sum instead, which microbatches can add up.

    If all labels are ignored, the mean would be NaN, so dummy labels are passed and the result is multiplied by 0.
    """
    count = counted_labels(tensors[mean.slot], mean).sum()
    tensors = list(tensors)
    tensors[mean.slot] = torch.where(count > 0, tensors[mean.slot], mean.filler)
    first, *others = call(tensors)
    return [first.float() * count, *others]


def evaluate(nodes: Iterable[Node], known: dict[Value, Tensor]) -> None:
    """Run the nodes in this process, on the whole batch, and add their results to `known`."""
    for node in nodes:
        tensors = [known.get(each, each.data) for each in node.ins]
        if node.form.is_random:
            seed_torch(node.seed, node.form.outs[0].device)
        with torch.set_grad_enabled(node.grad and torch.is_grad_enabled()):
            known.update(zip(node.outs, kernel_of(node.form)(tensors, node.numbers)))  # type: ignore[arg-type]
