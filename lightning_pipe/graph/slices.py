"""Evaluates a head in slices of positions, forward and backward, so that its logits never exist whole."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pipe.compat import internals
from lightning_pipe.graph.batching import Cut
from lightning_pipe.graph.evaluate import Span, kernel_of, microbatch_gradient, rows_of, spans, spec_in
from lightning_pipe.graph.heads import Head, HeadNode, makes_logits
from lightning_pipe.graph.ir import Form, Node, Spec, Value
from lightning_pipe.graph.rules import BatchDim, Partial, Place, arguments

FEWEST_POSITIONS = 16  # in a slice. Each slice reads the whole weight.
_Gradients = Sequence[Tensor | None]


class _Step(NamedTuple):
    """A node of a head, with its shapes and sequence dimensions for microbatches of one size."""

    head_node: HeadNode
    form: Form
    slots: list[int | None]  # for each input, its number among the call's, unless a node of the head makes it
    places: list[Place]  # of the positions, in its inputs and results
    learns: bool
    spent: list[Value]  # those that no later node reads


class Result(NamedTuple):
    """One slice's contribution to a result of the head, with the range of positions that it covers."""

    number: int
    tensor: Tensor
    place: Place
    span: Span


@dataclass(eq=False)
class SlicedHead:
    """The call of a node that stands in for a head: it computes the sequence positions in `share`, a slice at a time.

    Its results are zero at other positions, so those of the nodes for all shares add up to the head's.
    """

    label: str
    head: Head
    share: range
    most_bytes: float  # of any value of a slice
    cuts: Mapping[Node, Cut]  # of the head's nodes
    learning: Collection[Value]
    ins: Sequence[tuple[Value, Place]]  # with the place of the rows
    weights: tuple[str, ...] = ()  # they are among its inputs
    module: torch.nn.Module | None = None
    variant: Any = None
    _steps: dict[int, list[_Step]] = field(default_factory=dict)

    def bind(self, form: Form) -> Callable[[list[Tensor]], list[Tensor]]:
        raise TypeError("A sliced head is bound to the size of a microbatch, by `SliceRunner`.")

    def steps(self, size: int) -> list[_Step]:
        """The head's nodes, each with its shapes and sequence dimensions for a microbatch of `size` rows. Cached."""
        if size not in self._steps:
            head_nodes = self.head.nodes
            last_use = {value: each for each in head_nodes for value in (*each.node.ins, *each.node.outs)}
            spent = [[value for value in self.head.places if last_use[value] is each] for each in head_nodes]
            self._steps[size] = [self._step(each, size, values) for each, values in zip(head_nodes, spent)]
        return self._steps[size]

    def _step(self, head_node: HeadNode, size: int, spent: list[Value]) -> _Step:
        node, count = head_node.node, len(head_node.node.ins)
        batch_dims, rows = self.cuts.get(node) or ((None,) * (count + len(node.outs)), 1)
        specs = [spec_in(spec, place, size, rows) for spec, place in zip(node.form.ins + node.form.outs, batch_dims)]
        form = replace(node.form, ins=tuple(specs[:count]), outs=tuple(specs[count:]), cache={})
        slots = [None if each[0] in self.head.places else self.ins.index(each) for each in zip(node.ins, batch_dims)]
        positions = head_node.batch_dims or (self.head.places[node.outs[0]][0],) * 2
        places = [_in_microbatch(*each, size, rows) for each in zip(positions, batch_dims)]
        return _Step(head_node, form, slots, places, any(each in self.learning for each in node.outs), spent)

    def slices(self, size: int) -> list[range]:
        """Split this node's sequence positions into ranges to compute one at a time, for a microbatch of `size` rows.

        They are as few as keep each tensor within the limit `most_bytes`, but not of very few tokens each.
        """
        steps, share = self.steps(size), self.share
        largest = max(spec.nbytes for step in steps for spec in step.form.outs) * len(share) / self.head.positions
        tokens = steps[0].form.outs[0].shape[0] * len(share) // self.head.positions
        count = max(min(ceil(largest / self.most_bytes), tokens // FEWEST_POSITIONS, len(share)), 1)
        return [share[start : start + length] for start, length, _ in spans(len(share), count)]


def _in_microbatch(positions: Place, rows_place: Place, size: int, rows: int) -> Place:
    """Where the sequence dimension is in a microbatch's tensor, given its place, `positions`, in the whole batch's.

    The two differ if it is flattened into one dimension with the batch, which is at `rows_place`.
    """
    if isinstance(positions, BatchDim) and isinstance(rows_place, BatchDim) and positions.dim == rows_place.dim:
        return positions._replace(outer=positions.outer // rows * size) if rows_place < positions else positions
    return positions


class SliceRunner:
    """Runs a head slice by slice on one microbatch of `size` rows. `numbers` gives a node's float arguments."""

    def __init__(self, call: SlicedHead, size: int, numbers: Callable[[Node], tuple]) -> None:
        self._steps, self._numbers, self.slices = call.steps(size), numbers, call.slices(size)
        self._places, self._outs = call.head.places, {value: index for index, value in enumerate(call.head.outs)}
        specs = {value: spec for step in self._steps for value, spec in zip(step.head_node.node.outs, step.form.outs)}
        self._specs = [specs[each] for each in call.head.outs]
        self._learning_ins = [value in call.learning for value, _ in call.ins]
        self.learning_outs = [value in call.learning for value in call.head.outs]
        self.weights = {slot: call.ins[slot][0] for slot in self._weights_of_products()}

    def _weights_of_products(self) -> Iterator[int]:
        """The slots of the head's weights whose gradient can be accumulated over slices in place, with `addmm_`.

        That saves a temporary of the weight's size for each slice.
        """
        uses = Counter(slot for step in self._steps for slot in step.slots)
        for step in (each for each in self._steps if makes_logits(each.head_node.node) and each.learns):
            states, weight = step.slots[-2:]
            is_plain = step.places[-2] is None and arguments(step.form).get("alpha", 1) == 1
            is_exact = len(self.slices) == 1 or _wide(step.form.ins[-1].dtype) == step.form.ins[-1].dtype
            learns = all(slot is not None and self._learning_ins[slot] for slot in (states, weight))
            if weight is not None and uses[weight] == 1 and is_plain and is_exact and learns:
                yield weight

    def __call__(
        self, tensors: Sequence[Tensor], out_grads: _Gradients | None, is_last: bool = True
    ) -> Sequence[Tensor]:
        """Run the head in slices. Given its results' gradients as `out_grads`, each slice goes backward at once.

        Otherwise it is recomputed in the backward pass. Weights' gradients may go straight into `.grad`, except in the
        last microbatch (`is_last`), for which gradient hooks must fire.
        """
        if not (torch.is_grad_enabled() and any(self.learning_outs)):
            return self.run(tensors, None)[0]
        found = {} if is_last else {slot: _gradient_so_far(each, tensors[slot]) for slot, each in self.weights.items()}
        return _Sliced.apply(
            self, out_grads, {slot: each for slot, each in found.items() if each is not None}, *tensors
        )

    def evaluate(self, tensors: Sequence[Tensor], positions: range, sums: Mapping[int, Tensor]) -> Iterator[Result]:
        """Run the head forward on one slice of sequence positions, and yield its results.

        `sums` has, by slot, the tensors into which the slice's backward pass accumulates weights' gradients.
        """
        known, has_grad = dict[Value, Tensor](), torch.is_grad_enabled()
        for (node, batch_dims, covered), form, slots, places, learns, spent in self._steps:
            first = max(positions.start, covered.start)
            span = Span(first - covered.start, min(positions.stop, covered.start + covered.size) - first, covered.size)
            if span.size > 0:
                with torch.set_grad_enabled(has_grad and learns and node.grad):
                    ins = [
                        known[value] if slot is None else _part(tensors[slot], place, span)
                        for value, slot, place in zip(node.ins, slots, places)
                    ]
                    if batch_dims is None:
                        place, earlier = self._places[node.ins[0]]
                        assert isinstance(place, BatchDim)
                        offset = first - max(positions.start, earlier.start)
                        outs: Sequence[Tensor] = [ins[0].narrow(place.dim, offset, span.size)]
                    else:
                        outs = kernel_of(form, batch_dims, span.size, span.rows)(ins, self._numbers(node))
                if slots[-1] is not None and slots[-1] in sums:
                    outs[0].register_hook(partial(_add_product, sums[slots[-1]], ins[-2].detach()))
                known.update(zip(node.outs, outs))
                del ins, outs
                for value, place in zip(node.outs, places[len(slots) :]):
                    if value in self._outs:
                        yield Result(self._outs[value], known[value], place, span)
            for value in spent:
                known.pop(value, None)

    def run(
        self, tensors: Sequence[Tensor], out_grads: _Gradients | None, earlier: Mapping[int, Tensor] = {}
    ) -> tuple[list[Tensor], _Gradients]:
        """Run all slices, and return the head's results and, given their gradients as `out_grads`, those of its inputs.

        `earlier` has, by slot, existing gradients of weights, to which the new ones are added in place.
        """
        own = [slot for slot in self.weights if out_grads and slot not in earlier and len(self.slices) > 1]
        sums = {slot: torch.zeros_like(tensors[slot]) for slot in own}
        totals, gradients = dict[int, Tensor](), [sums.get(slot) for slot in range(len(tensors))]
        sums |= earlier
        learning = [out_grads is not None and each and slot not in sums for slot, each in enumerate(self._learning_ins)]
        leaves = [tensor.detach().requires_grad_(learns) for tensor, learns in zip(tensors, learning)]
        for positions in self.slices:
            with torch.set_grad_enabled(out_grads is not None):
                results = list(self.evaluate(leaves, positions, sums))
            for each in results:
                totals[each.number] = _added(totals.get(each.number), each, self._specs[each.number])
            for slot, gradient in _gradients(results, leaves, out_grads or ()):
                gradients[slot] = self._summed(gradients[slot], gradient)
        found = [
            totals[i].to(spec.dtype) if i in totals else spec.empty().zero_() for i, spec in enumerate(self._specs)
        ]
        return found, gradients

    def _summed(self, total: Tensor | None, gradient: Tensor) -> Tensor:
        if total is not None:
            return total.add_(gradient)
        return gradient.to(_wide(gradient.dtype), copy=True) if len(self.slices) > 1 else gradient


def _gradient_so_far(value: Value, tensor: Tensor) -> Tensor | None:
    """For a head's input that is `weight.t()`, return `weight.grad.t()`, so that slices can add to it in place.

    None if the weight has no gradient yet, or has gradient hooks.
    """
    weight = internals.view_base(tensor)
    is_transposed = value.node is not None and value.node.form.name == "t" and value.node.ins[0].weight is not None
    if not is_transposed or type(weight) is not torch.nn.Parameter or internals.has_gradient_hooks(weight):
        return None
    gradient = weight.grad
    return gradient.t() if type(gradient) is Tensor and Spec.of(gradient) == Spec.of(weight) else None


def _add_product(total: Tensor, states: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        total.addmm_(states.mH, gradient)


def _part(tensor: Tensor, place: Place, span: Span) -> Tensor:
    return rows_of(tensor, place, span) if isinstance(place, BatchDim) else tensor


def _wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which slices are summed: 32 bits or more, since one device rounds such a sum only once."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _added(total: Tensor | None, result: Result, spec: Spec) -> Tensor:
    tensor, place, span = result.tensor.detach(), result.place, result.span
    if isinstance(place, BatchDim):
        total = spec._replace(strides=None).empty().zero_() if total is None else total
        own = total.unflatten(place.dim, (place.outer, span.rows, -1)).narrow(place.dim + 1, span.start, span.size)
        own.copy_(tensor.reshape(own.shape))
        return total
    tensor = tensor.to(_wide(tensor.dtype), copy=True)
    if place is Partial.MEAN:
        tensor *= span.size / span.rows
    combine = {Partial.MAX: torch.maximum, Partial.MIN: torch.minimum}.get(place, torch.add)  # type: ignore[arg-type]
    return tensor if total is None else combine(total, tensor)


def _gradients(results: Sequence[Result], leaves: Sequence[Tensor], out_grads: _Gradients) -> list[tuple[int, Tensor]]:
    """Backpropagate `out_grads` from the `results` of one slice of a head to the head's inputs, `leaves`.

    Returns the index and the gradient of each input that gets one.
    """
    roots = [each for each in results if each.tensor.requires_grad and out_grads[each.number] is not None]
    slots = [slot for slot, each in enumerate(leaves) if each.requires_grad]
    if not (roots and slots):
        return []
    seeds = [microbatch_gradient(out_grads[each.number], each.place, each.span) for each in roots]  # type: ignore[arg-type]
    found = torch.autograd.grad(
        [each.tensor for each in roots],
        [leaves[slot] for slot in slots],
        seeds,
        allow_unused=True,
    )
    return [(slot, each) for slot, each in zip(slots, found) if each is not None]


class _Sliced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, runner: SliceRunner, out_grads: _Gradients | None, earlier: dict[int, Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results, gradients = runner.run(tensors, out_grads, earlier)
        ctx.runner, ctx.gradients = runner, None if out_grads is None else gradients
        ctx.save_for_backward(*(tensors if out_grads is None else ()))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for each, learns in zip(results, runner.learning_outs) if not learns))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, *(gradients or ctx.runner.run(ctx.saved_tensors, out_grads)[1])
