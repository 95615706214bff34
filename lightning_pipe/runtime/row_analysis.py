"""Decides whether a call may run on microbatches: by the batching rules on its trace, or else by trials."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from math import prod
from textwrap import shorten
from typing import Any

import torch

from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import Hole, Tree, portable
from lightning_pipe.graph.batching import Batching, follow_trace, is_routed
from lightning_pipe.graph.evaluate import spans, spec_in
from lightning_pipe.graph.ir import CountedMean, Form, Node, Trace
from lightning_pipe.graph.rules import FACTORIES, RESHAPES, BatchDim, BatchDims, Partial, arguments
from lightning_pipe.runtime import row_tests
from lightning_pipe.runtime.reductions import find_reduction
from lightning_pipe.runtime.retracing import Retracing
from lightning_pipe.runtime.row_tests import TrialCall
from lightning_pipe.runtime.trials import Trials

# Which of these a trace has depends on strides, and so on whether a dimension has the size 1.
_LAYOUT = RESHAPES | {"expand", "clone", "alias", "detach", "t", "transpose"}
_PRODUCTS = ("mm", "bmm", "addmm")
_FAILS = "it fails on a part of its rows"
_DIFFERS_ON_ONE_ROW = "it treats one row differently from two"
_LONGEST_ERROR = 160
_VOID_CLASS = 255  # the usual `ignore_index` in segmentation
_PRESUMED = {"rows": None, "one row": True, "arguments": True, "reduction": Partial.MEAN}  # where no test can run
_LEAST_FOR_A_REDUCTION = 12  # elements along the batch dimension, so that a third of one half is some


class RowAnalysis:
    """Decides whether a call keeps its rows apart, and so may run on microbatches.

    All ranks of a replica use it together. The results of trials are cached for each kind of call, whatever its shapes.
    """

    def __init__(self, trials: Trials, retracing: Retracing) -> None:
        self._trials, self._retracing = trials, retracing
        self._verdicts: dict[Hashable, Any] = {}
        self._alike: dict[Hashable, tuple[int, int]] = {}  # the least and most elements at which traces were alike
        self.unsplit: set[str] = set()  # kinds whose microbatches have not had the shapes that were predicted

    def batch_dims(self, count: int, node: Node, slot: int, place: BatchDim, rows: int) -> BatchDims | None:
        """The batching rule of a call: the batch dimension of all inputs and outputs, given its `place` in one `slot`.

        None if the call cannot run on `count` microbatches.
        """
        form, key = node.form, ("batch_dims", slot, place, rows, count)
        if form.kind in self.unsplit:
            form.cache["reason"] = "its shapes depend on which rows are together"
            return None
        if key not in form.cache:
            form.cache[key] = None if form.obstacle else self._find_batch_dims(count, node, slot, place, rows)
        return form.cache[key]

    def _find_batch_dims(self, count: int, node: Node, slot: int, place: BatchDim, rows: int) -> BatchDims | None:
        form, sizes = node.form, sorted({each.size for each in spans(rows, count)})
        if (reduction := form.cache.get("reduction")) is not None:
            summed = (*[place if each else None for each in reduction[0]], reduction[1], *[None] * (len(form.outs) - 1))
            return summed if not place.dim and summed[slot] == place else None
        if form.trace is not None:
            followed = follow_trace(form.trace, slot, place, rows, partial(self.batch_dims, count))
            if (batch_dims := followed.batch_dims) is not None:
                is_alike = all(self._is_alike(node, batch_dims, followed.dims_by_node, size, rows) for size in sizes)
                return (
                    batch_dims
                    if is_alike and self._shared_calls_are_linear(form.trace, followed.dims_by_node)
                    else None
                )
            if followed.is_readable:
                return None
        is_routing = form.is_shaped_by_data if form.trace is None else is_routed(form.trace.nodes)
        is_routing = is_routing or _has_indices(node)
        test = partial(row_tests.why_rows_meet, is_routed=is_routing)
        reasons = []
        for batch_dims in _guesses(node, slot, place, rows):
            if (reason := self._verdict("rows", node, batch_dims, rows, max(sizes[-1], 2), test)) is None:
                return batch_dims if sizes[0] > 1 or self._takes_one_row(node, batch_dims, rows, is_routing) else None
            reasons.append(reason)
        if reasons:  # a wrong guess fails, and says less than one that ran
            form.cache.setdefault("reason", min(reasons, key=lambda each: each.startswith(_FAILS)))
        return None

    def _takes_one_row(self, node: Node, batch_dims: BatchDims, rows: int, is_routed: bool) -> bool:
        test = partial(row_tests.is_alike_on_one_row, is_routed=is_routed)
        if self._verdict("one row", node, batch_dims, rows, 2, test) is True:
            return True
        node.form.cache["reason"] = _DIFFERS_ON_ONE_ROW
        return False

    def _shared_calls_are_linear(self, trace: Trace, dims_by_node: dict[Node, BatchDims]) -> bool:
        """Whether a trace's calls without a batch dimension, such as a weight quantizer, have a linear backward pass.

        They must, since each microbatch repeats them and the gradients are summed.
        """
        for node in (each for each in trace.nodes if each.call is not None and each not in dims_by_node):
            if node.form.trace is not None:
                is_linear = self._shared_calls_are_linear(node.form.trace, {})
            else:
                test = partial(row_tests.why_rows_meet, is_routed=False)
                is_linear = not (node.form.obstacle or self._verdict("rows", node, _without_rows(node), 1, 1, test))
            if not is_linear:
                return False
        return True

    def _is_alike(
        self, node: Node, batch_dims: BatchDims, dims_by_node: dict[Node, BatchDims], size: int, rows: int
    ) -> bool:
        """Whether a unit runs the same operations on `size` rows as on all `rows`, found by tracing it again.

        One trace cannot show that its Python depends on the batch size, as through `len(x)`.
        """
        form = node.form
        assert form.trace is not None
        if (key := ("alike", batch_dims, size, rows)) not in form.cache:
            # A bound on a size cannot lie between two lengths at which the steps were the same, and were alike.
            steps, elements = (*key, node.label, _outline(form.trace)), sum(prod(each.shape) for each in form.ins)
            least, most = self._alike.get(steps, (elements, elements))
            is_known = steps in self._alike and least <= elements <= most
            form.cache[key] = is_known or self._retraces_alike(node, batch_dims, dims_by_node, size, rows)
            if form.cache[key]:
                self._alike[steps] = min(least, elements), max(most, elements)
        return form.cache[key]

    def _retraces_alike(
        self, node: Node, batch_dims: BatchDims, dims_by_node: dict[Node, BatchDims], size: int, rows: int
    ) -> bool:
        form = node.form
        specs = [spec_in(spec, place, size, rows) for spec, place in zip(form.ins + form.outs, batch_dims)]
        small = self._retracing.resized(node, specs[: len(form.ins)])
        return (
            small is not None
            and small.trace is not None
            and form.trace is not None
            and [each.shape for each in small.outs] == [each.shape for each in specs[len(form.ins) :]]
            and self._steps_are_alike(form.trace, small.trace, dims_by_node, size, rows)
        )

    def _steps_are_alike(
        self, whole: Trace, small: Trace, dims_by_node: dict[Node, BatchDims], size: int, rows: int
    ) -> bool:
        first, second = _essential(whole), _essential(small)
        if len(first) != len(second) or _squeezed(small) > _squeezed(whole):
            return False
        for one, other in zip(first, second):
            batch_dims = dims_by_node.get(one) or _without_rows(one)
            if one.call is None and one.form.name not in _PRODUCTS:
                outs = zip(one.form.outs, batch_dims[len(one.ins) :])
                if [prod(spec_in(*each, size, rows).shape) for each in outs] != [
                    prod(each.shape) for each in other.form.outs
                ]:
                    return False
            if first[one] != second[other]:
                return False
            has_other_arguments = one.call is not None and one.form.tree != other.form.tree
            if has_other_arguments and not self._ignores(one, other.form, batch_dims, size, rows):
                return False
        return True

    def _ignores(self, node: Node, other: Form, batch_dims: BatchDims, size: int, rows: int) -> bool:
        """Whether an untraced call gives the same results with its own non-tensor arguments as with those of `other`.

        `other` is its form on a microbatch of `size` rows, where an argument such as `len(x)` differs.
        """
        test = partial(row_tests.computes_alike, other=other)
        return node.form.trace is None and self._verdict("arguments", node, batch_dims, rows, size, test) is True

    def reduction(self, node: Node) -> tuple[list[bool], Partial | CountedMean] | None:
        """Test whether a fused loss is a sum or a mean over its rows. None if that cannot be told.

        Returns whether each input has a batch dimension, and the kind of reduction.
        """
        first = next((each for each in node.ins if each.weights is None and each.spec.shape), None)
        if first is None or node.form.obstacle or (rows := first.spec.shape[0]) < 2:
            return None
        has_rows = [each.spec.shape[:1] == (rows,) and not each.weights for each in node.ins]
        batch_dims = (*[BatchDim(0) if each else None for each in has_rows], *[None] * len(node.outs))
        inner = min((prod(each.spec.shape[1:]) for each, cut in zip(node.ins, has_rows) if cut), default=1)
        size = 2 * -(-_LEAST_FOR_A_REDUCTION // (2 * max(inner, 1)))
        classes = max((max(each.spec.shape, default=0) for each in node.ins if each.spec.is_float), default=0)
        ignorable = [each for each in _integers(node.form.tree) if each < min(classes, 2) or each == _VOID_CLASS]
        found = self._verdict("reduction", node, batch_dims, rows, size, partial(find_reduction, ignorable=ignorable))
        return (has_rows, found) if isinstance(found, (Partial, CountedMean)) else None

    def _verdict(
        self, name: str, node: Node, batch_dims: BatchDims, rows: int, size: int, test: Callable[[TrialCall], Any]
    ) -> Any:
        """Run `test` as a trial of the node on `size` rows, and return its result, or the text of its error.

        The result is cached under the test's `name`, for all calls of the same kind.
        """
        assert node.call is not None
        if not self._trials.has_weights:
            return _PRESUMED[name]
        form = node.form
        kinds = [(len(each.shape), each.dtype) for each in form.ins]
        key = name, form.kind, portable(_without_floats(form.tree)), batch_dims, form.grads, *kinds

        def run() -> Any:
            try:
                return test(TrialCall(self._trials, node, batch_dims, rows, size))
            except (PipeError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                return f"{_FAILS} ({shorten(repr(error), _LONGEST_ERROR)})"

        if key not in self._verdicts:
            own = self._trials.on_owner(node.call, node.ins, run)
            found = self._trials.topology.tensor.distinct(own, what="a test of rows")
            self._verdicts[key] = found[0] if len(found) == 1 else "its tensor ranks disagree"
        return self._verdicts[key]


def most_microbatches(nodes: Iterable[Node], batching: Batching, batch_rows: int) -> int | None:
    """The limit on the count of microbatches if some call needs two rows in each. None if no call does."""
    rows = min((each.rows for each in batching.cuts.values()), default=batch_rows)
    reasons = (node.form.cache.get("reason") for node in nodes if node not in batching.cuts)
    return rows // 2 if rows >= 4 and _DIFFERS_ON_ONE_ROW in reasons else None


def _without_rows(node: Node) -> BatchDims:
    return (None,) * (len(node.ins) + len(node.outs))


def _has_indices(node: Node) -> bool:
    """Whether an input of the node is an integer activation, such as a router's choices."""
    return any(each.weights is None and each.spec.dtype in (torch.int32, torch.int64) for each in node.ins)


def _guesses(node: Node, slot: int, place: BatchDim, rows: int) -> Iterator[BatchDims]:
    """Yield guesses, by shape, at the batch dimensions of an untraced call's tensors. Trials then test each guess."""
    values = [*node.ins, *node.outs]
    size, rank = values[slot].spec.shape[place.dim], len(values[slot].spec.shape)
    tests: list[Callable[[tuple[int, ...]], bool]] = [
        lambda shape: shape[place.dim] in (size, rows),
        lambda shape: shape[place.dim] % rows == 0,
        lambda shape: shape[place.dim] == size and len(shape) >= min(rank, 2),
    ]
    shapes = [None if each.weight or not any(each.spec.shape[place.dim :][:1]) else each.spec.shape for each in values]
    guesses = [tuple(place if shape and has_rows(shape) else None for shape in shapes) for has_rows in tests]
    # A recurrent layer may have the rows first in its sequences, and second in its states.
    dims = [[] if each.weight else [dim for dim, n in enumerate(each.spec.shape[:2]) if n == rows] for each in values]
    guesses += [tuple(BatchDim(pick(own)) if own else None for own in dims) for pick in (min, max)]
    return (each for each in dict.fromkeys(guesses) if each[slot] == place and any(each[len(node.ins) :]))


def _essential(trace: Trace) -> dict[Node, Hashable]:
    """A trace's operations without views and copies, so that traces compare equal if only their strides differ.

    `mm` followed by the addition of a bias counts as `addmm`, since `linear` chooses between them by strides.
    """
    steps: dict[Node, Hashable] = {}
    for node in trace.nodes:
        if (product := _biased_product(node)) is not None and steps.get(product) == "mm":
            steps[product] = "addmm"
        elif node.call is not None or node.form.name not in _LAYOUT:
            steps[node] = _step(node, trace)
    return steps


def _squeezed(trace: Trace) -> int:
    """How many dimensions a trace's `squeeze` calls remove. With one row they may remove the batch dimension too."""
    forms = (node.form for node in trace.nodes if node.form.name == "squeeze")
    return sum(len(form.ins[0].shape) - len(form.outs[0].shape) for form in forms)


def _biased_product(node: Node) -> Node | None:
    """For a node that adds a bias, as in `mm(x, w) + b`, the node of the other operand, here `mm`. Otherwise None."""
    if node.form.name != "add" or len(node.ins) != 2 or not node.ins[1].weights or arguments(node.form)["alpha"] != 1:
        return None
    source = node.ins[0].node
    while source is not None and source.form.name in _LAYOUT:
        source = source.ins[0].node
    return source


def _outline(trace: Trace) -> Hashable:
    """A signature by which to compare traces: operations, source lines and plain arguments, but no shapes."""
    steps: list[Hashable] = []
    for node in _essential(trace):
        steps += [_step(node, trace), node.line]
        if node.call is not None:
            steps += [node.form.tree, None if node.form.trace is None else _outline(node.form.trace)]
    return tuple(steps)


def _step(node: Node, trace: Trace) -> Hashable:
    form = node.form
    if node.call is not None:
        return node.call.label.removeprefix(trace.label)
    if form.name in _PRODUCTS:
        return "addmm" if form.name == "addmm" else "mm"
    if form.name in FACTORIES or form.name == "native_group_norm":
        return form.label, portable(_without_floats(form.tree, int))
    return form.label, form.tree, node.numbers


def _without_floats(tree: Tree, kind: type = float) -> Tree:
    if type(tree) is Hole or not isinstance(tree, tuple) or not tree:
        return tree
    if tree[0] is None:
        return None if tree[2] is kind else tree
    return tuple(_without_floats(each, kind) for each in tree)


def _integers(tree: Tree) -> Iterator[int]:
    if isinstance(tree, tuple) and tree:
        if tree[0] is None and tree[2] is int:
            yield tree[1]
        elif tree[0] is not None:
            yield from (found for each in tree for found in _integers(each))
