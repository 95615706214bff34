"""The dispatch mode. What depends on a weight becomes a node, and what depends on the batch alone runs at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pipe.capture.deferred import Cell, Deferred
from lightning_pipe.capture.recorder import Recorder, aten, constant, script_line
from lightning_pipe.capture.tracing import RetryTrace, Untraceable
from lightning_pipe.capture.units import Units
from lightning_pipe.compat import internals, modes
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import Tree, build, flatten, tensors_in, without_numbers
from lightning_pipe.graph.ir import Node, Spec, Value
from lightning_pipe.graph.rules import REDUCE_MEAN, REDUCE_SUM
from lightning_pipe.randomness import draw_seed

Read = Callable[[Sequence[Value], bool], list[Tensor]]  # the flag says that a shape is wanted, and not a decision

_COUNTED_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
# The shapes of their results follow from their integer inputs alone.
_SHAPED_BY_INDICES = (aten.index, aten.masked_select, aten.repeat_interleave, *internals.SEQUENCE_OPERATIONS)
_FROM_TEMPLATE = (aten.new_zeros, aten.new_ones, aten.new_empty, aten.new_full, aten.new_empty_strided)


class Dispatch(internals.DispatchMode):
    """The dispatch mode that records aten operations as nodes.

    It calls `read` when an operation needs real data, and `collective` for one of `torch.distributed`.
    """

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, units: Units, read: Read, collective: Callable[..., Any]) -> None:
        super().__init__()
        self._recorder, self._units, self._read, self._collective = recorder, units, read, collective
        self._ranges = WeakIdKeyDictionary()  # the results of `arange(count)`, with their versions
        self.is_reused = False  # later batches reuse the graph, so draws and operations on constants are nodes too
        self.follows_integers = True  # in a trace

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with internals.without_overrides():
            return self.handle(op, args, kwargs or {})

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op is aten.arange.default:
            counts = self._handle(op, args, kwargs)
            self._ranges[counts] = internals.version(counts)
            return counts
        if op is aten.index.Tensor and self._picks_by_row(*args):
            return self._picked_by_row(args[0], args[1][1])
        return self._handle(op, args, kwargs)

    def _handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        recorder, is_tracing = self._recorder, bool(self._units.frames)
        if not isinstance(op, internals.OpOverload):
            return self._higher_order(op, args, kwargs)
        if op.namespace == "profiler":
            with modes.profiled(True):
                return op(*args, **kwargs)
        if op.namespace == "c10d":
            return self._collective(partial(internals.call_and_wait, op, **kwargs), args)
        if op.overloadpacket in _FROM_TEMPLATE:
            args = torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:]
        tree = flatten((args, kwargs), tensors := list[Tensor]())
        if not any(map(recorder.is_deferred, tensors)) and not self._follows(op, tensors, kwargs):
            if is_tracing and torch.Tag.data_dependent_output in op.tags:
                self._units.note_plain_read(tensors)
            for each in internals.written_slots(op, args, kwargs):
                self.before_write(each)
            return op(*args, **kwargs)
        if op in _COUNTED_LOSSES and args[3] == REDUCE_MEAN and self._units.traces.splits_means:
            return self._counted_loss(op, *args)
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, args, kwargs)
        is_whole_slice = op is aten.slice.Tensor and _takes_all(*args, **kwargs)
        if is_whole_slice or (op is aten.as_strided.default and _keeps_elements(*args, **kwargs)):
            return self.handle(aten.alias.default, args[:1], {})
        seed = None
        if is_tracing and torch.Tag.nondeterministic_seeded in op.tags:
            frame = self._units.frames[-1]
            if kwargs.get("generator") is not None or torch.initial_seed() != frame.seed:
                frame.obstacle = "it seeds its own draws"  # so all microbatches would get the same
        if kwargs.get("generator") is not None:
            seed, kwargs = draw_seed(kwargs["generator"]), kwargs | {"generator": None}
            tree = flatten((args, kwargs), [])
        return self._defer(op, tree, tensors, seed)

    def _follows(self, op: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
        """Whether an operation becomes a node although it reads no deferred tensor."""
        if not (self._units.frames or self.is_reused):
            return False
        dtypes = [each.dtype for each in tensors] or [kwargs.get("dtype") or torch.float32]
        return _is_followed(op, tensors) and (self.follows_integers or any(each.is_floating_point for each in dtypes))

    def before_write(self, tensor: Tensor) -> None:
        self._recorder.before_write(tensor)
        for guard in self._units.guards:
            for each in [each for each in guard.tensors.values() if not self._recorder.is_deferred(each)]:
                if internals.shares_storage(each, tensor):
                    guard.keep_contents(each)

    def _defer(self, op: Any, tree: Tree, tensors: list[Tensor], seed: int | None) -> Any:
        recorder, numbers = self._recorder, list[float]()
        ins = [self._value(each) for each in tensors]
        if torch.Tag.pointwise in op.tags:
            tree = without_numbers(tree, numbers)
        form = recorder.shapes.form(op, tree, tuple([each.spec for each in ins]), numbers)
        if form is None or not form.outs:  # one without results is a check, which may raise
            return self._with_data(op, tree, tensors, ins, numbers)
        node = recorder.add(form, ins, torch.is_grad_enabled(), None, tuple(numbers))
        if form.is_random:
            node.seed = draw_seed() if seed is None else seed
        return self._results(node, tensors, [None] * len(form.outs))

    def _value(self, tensor: Tensor) -> Value:
        value = self._recorder.value(tensor)
        if not value.grad and tensor.grad_fn is not None and type(tensor) is Deferred and torch.is_grad_enabled():
            self._refuse_unseen_history(tensor, value)
        return value

    def _refuse_unseen_history(self, tensor: Tensor, value: Value) -> None:
        if "CppNode" in tensor.grad_fn.name():  # type: ignore[union-attr]
            if self._units.frames:
                raise Untraceable
            raise PipeError(
                f"The step uses the result of an autograd function that is written in C++ ({script_line()}), whose "
                "backward pass the pipeline cannot see. Call it inside the forward of a submodule that has weights."
            )

    def _results(self, node: Node, tensors: list[Tensor], known: Sequence[Tensor | None]) -> Any:
        form, recorder = node.form, self._recorder
        count = len(form.outs) - len(form.written)
        for slot, value in zip(form.written, node.outs[count:]):
            if form.label.endswith(("batch_norm.default", "batch_norm_legit.default")):
                value.grad = False
            self._units.write(tensors[slot], value, node.grad)
        if form.written and internals.returns_its_arguments(form.op):
            return internals.returned_arguments(form.op, [tensors[slot] for slot in form.written])
        cells = [Cell(each) for each in node.outs[:count]]
        if form.op.is_view and recorder.is_deferred(tensors[0]):
            parent = recorder.cell(tensors[0])
            cells = [cell.as_view(parent, form, index) for index, cell in enumerate(cells)]
        return build(form.result, (recorder.tensor(cell) if real is None else real for cell, real in zip(cells, known)))

    def _with_data(self, op: Any, tree: Tree, tensors: list[Tensor], ins: list[Value], numbers: list[float]) -> Any:
        """Handle an operation that needs real data, such as `item` or `nonzero`, by evaluating its inputs now.

        It is also recorded as a node if a result needs a gradient, or an input that was not evaluated: for `x[mask]`,
        only the mask is, to find the result's shape.
        """
        is_shape = torch.Tag.data_dependent_output not in op.tags or op.overloadpacket in _SHAPED_BY_INDICES
        skips_floats = op.overloadpacket in _SHAPED_BY_INDICES
        wanted = [each for each in ins if not (skips_floats and each.spec.is_float)]
        data = dict(zip(wanted, self._read(wanted, is_shape)))
        given = [data[each] if each in data else _zeros(each.spec) for each in ins]
        if numbers:
            tree = flatten(build(tree, iter(tensors), iter(numbers)), [])
        form, result = self._recorder.shapes.form_by_running(op, tree, given)
        results = [*internals.leaves(result), *[None] * len(form.outs)]
        results = [each for each in results if each is None or isinstance(each, Tensor)]
        is_final = not skips_floats and not (torch.is_grad_enabled() and any(each.grad for each in ins))
        known = [
            each if each is not None and (is_final or not spec.is_float) else None
            for each, spec in zip(results, form.outs)
        ]
        if skips_floats and op.overloadpacket not in internals.SEQUENCE_OPERATIONS:
            known = [None] * len(known) if any(each not in data for each in ins) else results[: len(known)]
        if not form.written and all(each is not None for each in known):
            return result
        # What was read is a constant from here on, so the shapes hold however often the node runs.
        ins = [
            constant(data[each]) if each in data and not each.grad and not each.is_constant else each for each in ins
        ]
        return self._results(self._recorder.add(form, ins, torch.is_grad_enabled()), tensors, known)

    def _picks_by_row(self, tensor: Tensor, indices: Sequence[Tensor | None]) -> bool:
        """Whether an indexing picks one element of each row, as `logits[arange(len(logits)), labels]` does."""
        rows, picks = indices if len(indices) == 2 else (None, None)
        if rows is None or picks is None or self._ranges.get(rows) != internals.version(rows):
            return False
        is_alike = rows.shape == picks.shape == tensor.shape[:1] and rows.dtype == picks.dtype == torch.int64
        return is_alike and picks.device == tensor.device and self._recorder.is_deferred(tensor)

    def _picked_by_row(self, tensor: Tensor, picks: Tensor) -> Any:
        """Compute `tensor[arange(len(tensor)), picks]` as a gather, which can run on microbatches."""
        run, (rows, count, *rest) = self.handle, tensor.shape
        picks = run(aten.add.Tensor, (picks, run(aten.lt.Scalar, (picks, 0), {})), {"alpha": count})
        picks = run(aten.view.default, (picks, (rows, 1, *[1] * len(rest))), {})
        picked = run(aten.gather.default, (tensor, 1, run(aten.expand.default, (picks, (rows, 1, *rest)), {})), {})
        return run(aten.squeeze.dim, (picked, 1), {})

    def _counted_loss(self, op: Any, scores: Tensor, labels: Tensor, weight: Any, _: int, ignored: int) -> Any:
        """Record a mean `nll_loss` as a sum divided by the count of labels, so that it splits into microbatches.

        `weight` has the classes' weights, and `ignored` is the `ignore_index`, whose labels do not count.
        """
        run = self.handle
        counted = run(aten.ne.Scalar, (labels, ignored), {})
        if weight is not None:
            classes = run(aten.mul.Tensor, (labels, counted), {})
            counted = run(aten.mul.Tensor, (run(aten.index.Tensor, (weight, [classes]), {}), counted), {})
        wide = torch.promote_types(scores.dtype, torch.float32)
        count = run(aten.sum.default, (counted,), {"dtype": wide})
        if wide == scores.dtype:
            total = run(op, (scores, labels, weight, REDUCE_SUM, ignored), {})[0]
        else:  # a sum in 16 bits could overflow
            total = run(aten.sum.default, (run(op, (scores, labels, weight, 0, ignored), {})[0],), {"dtype": wide})
        mean = run(aten.div.Tensor, (total, count), {})
        if wide != scores.dtype:
            mean, count = (run(internals.TO_COPY, (each,), {"dtype": scores.dtype}) for each in (mean, count))
        return mean, count

    def _view_in_place(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        tensor, name = args[0], op.overloadpacket.__name__
        if type(tensor) is not Deferred or not hasattr(aten, name[:-1]) or name.startswith(("resize", "set")):
            if name == "detach_":
                return tensor
            if self._units.frames and self._units.frames[-1].can_start_over:
                raise Untraceable
            raise PipeError(
                f"The step calls `{name}` on a tensor that has no data yet ({script_line()}). Make a new one."
            )
        view = self.handle(internals.out_of_place(op), args, kwargs)
        tensor.cell = view.cell
        internals.set_geometry(tensor, view.shape, view.stride())
        return tensor

    def _higher_order(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if any(map(self._recorder.is_deferred, tensors_in((args, kwargs)))):
            self.refuse_outside_units(op.name())
        return op(*args, **kwargs)

    def refuse_outside_units(self, name: str) -> None:
        """Handle a higher-order operator, such as flex attention, which capture cannot record as a node.

        Inside a unit, this aborts the trace, so that the unit runs untraced. Outside any, it raises an error.
        """
        for frame in self._units.frames[-1:]:
            if frame.can_start_over:
                raise Untraceable
            if not frame.has_effects and not self._units.is_retry:  # it may have just compiled the operator
                raise RetryTrace
        raise PipeError(f"The step calls `{name}` outside a unit ({script_line()}). Call it in a submodule's forward.")


def _is_followed(op: Any, tensors: list[Tensor]) -> bool:
    """Whether to record an operation in a unit's trace although it reads only constants, and could run at once.

    A trace must show all that depends on the number of rows, such as an `arange`.
    """
    is_plain = all(Spec.of(each).strides is not None for each in tensors)
    return op.namespace == "aten" and is_plain and op is not aten.lift_fresh.default and internals.returns_tensors(op)


def _takes_all(tensor: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> bool:
    return not start and step == 1 and (end is None or end >= tensor.shape[dim])


def _keeps_elements(tensor: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: Any = None) -> bool:
    """Whether an `as_strided` changes only the strides of dimensions of size 1, as global pooling does."""
    pairs = zip(size, stride, tensor.stride())
    is_alike = all(new == old for each, new, old in pairs if each > 1)
    return is_alike and storage_offset is None and tuple(size) == tensor.shape


def _zeros(spec: Spec) -> Tensor:
    return torch.zeros((), dtype=spec.dtype, device=spec.device).expand(spec.shape)
