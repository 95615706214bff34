"""Runs the step once, on the whole batch and on every rank, and pipelines the largest calls in it that can be split.

Between those calls each rank has the real tensors and does what one device would, so nothing needs merging.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, update_wrapper
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pipe.batch.microbatch import Microbatch
from lightning_pipe.compat import internals
from lightning_pipe.engine.executor import intercepting
from lightning_pipe.engine.pipeline import Course, Pipeline
from lightning_pipe.engine.settle import settle
from lightning_pipe.patching import replaced
from lightning_pipe.replay.intercept import is_innermost
from lightning_pipe.replay.operations import FREEZING, Operation, declared_writes, describe, refuse_if_unsupported
from lightning_pipe.replay.randomness import derive_seed
from lightning_pipe.replay.route import Route
from lightning_pipe.replay.run import Run
from lightning_pipe.replay.scratch import Scratch
from lightning_pipe.replay.structure import put_together, take_apart
from lightning_pipe.rows.doubt import current_site
from lightning_pipe.tree import Arguments, replace_tensors
from lightning_pipe.ways.draining import is_input, leaves_of, with_graph
from lightning_pipe.ways.splitter import Splitter
from lightning_pipe.ways.work import Work

RowDims = tuple[int | None, ...]  # for each tensor among a call's arguments, the dimension that has the rows
_VIEWS = ("T", "mT", "H", "mH", "real", "imag")  # the attributes of a weight through which gradients flow
_GRAPHLESS = frozenset({
    "detach", "item", "tolist", "__float__", "__bool__", "__repr__", "__format__", "isfinite", "isnan", "isinf",
    "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like",
})  # fmt: skip


class WholeStep(TorchFunctionMode):
    """For one kind of step. As a function mode, it sends operations on weights to the ranks that hold them."""

    def __init__(self, pipeline: Pipeline, course: Course, bytes_per_row: float) -> None:
        super().__init__()
        self._pipeline, self._course, self._bytes_per_row = pipeline, course, bytes_per_row
        self._store = pipeline.placement.members.store
        self._splitters: dict[Hashable, Splitter] = {}
        self._courses: dict[Hashable, Course] = {}
        self._on_device = torch.empty(0, device=pipeline.topology.device)
        self._declining: set[object] = set()  # modules whose call could not be split, and is running
        self._work: Work | None = None
        self.pipelined: set[str] = set()  # the calls that have been split

    @contextmanager
    def running(self, work: Work) -> Iterator[None]:
        """Within this, the step can be called, and its loss differentiated, as on one device."""
        findings = self._course.findings
        self._pipeline.placement.current_weights()
        with ExitStack() as stack:
            stack.enter_context(intercepting(self._pipeline.interceptor, findings.tree, work.job, {}))
            names = {module: name or "self" for name, module in findings.tree.root.named_modules()}
            units = [unit.module for unit in findings.tree.units.values()]
            calls = {
                module: partial(self._call, names[module], module, internals.current_call(module), module in units)
                for module in (*units, *filter(self._spans_ranks, findings.tree.opened))
            }
            stack.enter_context(internals.calls_replaced(calls))
            for module, name in self._methods():
                method = partial(self._call, f"{names[module]}.{name}", (module, name), getattr(module, name), False)
                stack.enter_context(replaced(module, name, update_wrapper(method, getattr(module, name))))
            # A backward pass may resume coroutines, which belong to this thread.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(replaced(self, "_work", work))
            stack.enter_context(self)
            yield

    def _spans_ranks(self, module: nn.Module) -> bool:
        weights = self._pipeline.placement.weights
        names = filter(None, (weights.names.get(id(each)) for each in module.parameters()))
        return len({min(weights.holders[name]) for name in names}) > 1

    def _methods(self) -> list[tuple[nn.Module, str]]:
        """Those through which the probe saw the step reach weights."""
        findings = self._course.findings
        return [
            (module, name)
            for module in filter(self._spans_ranks, findings.tree.opened)
            for name in findings.methods_of(type(module))
            if name not in vars(module)
        ]

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if self._pipeline.is_working:
            return func(*args, **(kwargs or {}))
        return self._operate(func, args, kwargs or {})

    @torch.compiler.disable
    def _operate(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        operation = describe(func)
        is_once = self._work is not None and bool(self._work.rehearsals)
        if operation.name != "backward" or not is_once:
            refuse_if_unsupported(func, operation.name, kwargs)
        if operation.asks_shape or operation.name in ("requires_grad", "is_leaf", *FREEZING):
            return func(*args, **kwargs)
        tensors = Arguments(args, kwargs).tensors
        if not any(map(self._is_placed, tensors)):
            return func(*args, **kwargs)
        if self._store.is_open and (operation.asks_device or not _extends_graph(operation, tensors)):
            return func(*args, **kwargs)
        if operation.asks_device:
            return func(self._on_device, *args[1:], **kwargs)
        if is_once and self._is_upkeep(func, operation, args, kwargs):
            return func(*args, **kwargs)
        with self._pipeline.closed(), self._stepping_aside():
            return self._in_turn((current_site(), operation.name), func, args, kwargs)

    def _is_placed(self, tensor: Tensor) -> bool:
        """Whether it is a weight, or a copy or view of one that only some ranks have."""
        if id(tensor) in self._pipeline.placement.weights.names:
            return True
        handle = self._store.table.find(tensor) if self._store.is_open else None
        return handle is not None and handle.cell.holders != self._store.stages

    def _is_upkeep(self, func: Any, operation: Operation, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Whether it changes weights or looks at their gradients, as a hook may, and is no part of any graph."""
        if getattr(func, "__name__", "") == "__get__":
            return operation.name not in _VIEWS
        written = Arguments(declared_writes(operation, args, kwargs), {})
        return operation.name.startswith("register_") or any(map(self._is_placed, written.tensors))

    @contextmanager
    def _stepping_aside(self) -> Iterator[None]:
        """Nothing of the step's own surroundings but autocast applies to the pipeline's work."""
        with ExitStack() as stack:
            if is_innermost(self):
                stack.callback(internals.push_function_mode, internals.pop_function_mode())
            if internals.top_saved_tensor_hooks() is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            stack.enter_context(self._pipeline.working())
            yield

    @torch.compiler.disable
    def _call(self, name: str, target: Any, function: Callable, is_unit: bool, /, *args: Any, **kwargs: Any) -> Any:
        if self._pipeline.is_working or (isinstance(target, tuple) and target in self._declining):
            return function(*args, **kwargs)
        if self._store.is_open:
            with self._pipeline.closed():
                return self._call(name, target, function, is_unit, *args, **kwargs)
        with self._stepping_aside():
            key = current_site(), name
            if is_unit:
                return self._in_turn(key, function, args, kwargs)
            finish = self._split(key, function, args, kwargs)
        if finish is not None:
            self.pipelined.add(name)
            return finish()
        self._declining.add((target, "forward"))
        try:
            return function(*args, **kwargs)
        finally:
            self._declining.discard((target, "forward"))

    def _work_for(self, function: Callable, args: tuple, kwargs: dict[str, Any], layout: RowDims) -> Work:
        assert self._work is not None
        # Drawn from torch's generator, which a checkpoint puts back before it repeats the call.
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        job = replace(self._work.job, step=partial(_call_with, function), precision=nullcontext, recomputed=())
        return Work(
            job, (args, kwargs), partial(_cut, layout), self._work.count, partial(derive_seed, seed),
            self._work.surround, current_site(), inputs=leaves_of((args, kwargs)),
        )  # fmt: skip

    def _course_for(self, key: Hashable) -> Course:
        if key not in self._courses:
            route = Route(self._course.route.size)
            route.learn([], {}, self._pipeline.placement.weights)
            self._courses[key] = Course(self._course.findings, route)
        return self._courses[key]

    def _split(self, key: Hashable, function: Callable, args: tuple, kwargs: dict) -> Callable[[], Any] | None:
        given = Arguments(args, kwargs)
        # Each microbatch would write to the same object.
        if self._course.findings.rereads or any(
            hasattr(each, "__dict__") and not callable(each) for each in given.objects
        ):
            return None
        if any(isinstance(each, (list, dict)) and not each for each in (*args, *kwargs.values())):
            return None
        for layout in _layouts(given.tensors):
            work, known = self._work_for(function, args, kwargs, layout), (key, layout, torch.is_grad_enabled())
            if (splitter := self._splitters.get(known)) is None:
                splitter = Splitter(self._pipeline, self._course_for(known), self._bytes_per_row, None)
                self._splitters[known] = splitter
                splitter.examine(work)
            if (finish := splitter.run(work, splitter.cut(work)).finish) is not None:
                return finish
        return None

    def _in_turn(self, key: Hashable, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Make a call on all its rows at once, each part of it on the rank that has the weights."""
        pipeline, course, given = self._pipeline, self._course_for(key), Arguments(args, kwargs)
        work = self._work_for(function, args, kwargs, (None,) * len(given.tensors))
        job = work.job_for(work.cut(work.batch, 1))
        job.drains_later = torch.is_grad_enabled()
        context = pipeline.context(course, job, Scratch())

        def attend(run: Run) -> tuple[bytes | None, list[Tensor], dict[int, Tensor]]:
            copies = _copies(job.inputs[0])
            structure, results = take_apart(function(*copies[0], **copies[1]), given.objects)
            entries = [entry.rare.writes for entry in (*run.tape.entries, *run.recorder.entries) if entry.rare]
            changed = {identity for writes in filter(None, entries) for identity, _ in writes.updated}
            values = [(context.values.find(each), each) for each in Arguments(*copies).tensors]
            written = {at: each for at, (value, each) in enumerate(values) if value and value.id in changed}
            tensors = {id(each): each for each in (*results, *written.values()) if context.values.find(each)}
            roots[:] = [each for each in tensors.values() if job.drains_later and each.requires_grad]
            return structure, results, written

        roots: list[Tensor] = []
        context.roots_of = lambda _: roots
        executor = pipeline.execute(course, job, context, attend)
        settle(context.values, pipeline.topology.pipeline, pipeline.topology.device)
        structure, results, written = executor.outputs.pop()
        joined = with_graph(pipeline, course, job, executor, [(0, *each) for each in enumerate(roots)], work.inputs)
        swaps = dict(zip(map(id, roots), joined))
        for position, tensor in written.items():
            swaps[id(tensor)] = given.tensors[position].copy_(swaps.get(id(tensor), tensor))
        return put_together(structure, [swaps.get(id(each), each) for each in results], given.objects)


def _extends_graph(operation: Operation, tensors: list[Tensor]) -> bool:
    if not torch.is_grad_enabled() or operation.name in _GRAPHLESS:
        return False
    with internals.without_subclass_overrides():
        return any(each.requires_grad for each in tensors)


def _layouts(tensors: list[Tensor]) -> list[RowDims]:
    """The rows may come first, or second as in a time-major tensor. Other arguments may have them elsewhere."""
    data = [each for each in tensors if each.ndim and _is_cuttable(each)]
    found: dict[RowDims, None] = {}
    for dim, anywhere in ((0, False), (0, True), (1, False), (1, True)):
        if data and data[0].ndim > dim and (rows := data[0].shape[dim]) > 1:
            sizes = [tuple(each.shape) if _is_cuttable(each) else () for each in tensors]
            elsewhere = [shape.index(rows) if anywhere and rows in shape else None for shape in sizes]
            found[
                tuple(dim if shape[dim : dim + 1] == (rows,) else other for shape, other in zip(sizes, elsewhere))
            ] = None
    return list(found)


def _is_cuttable(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _cut(layout: RowDims, batch: Any, count: int) -> list[Microbatch]:
    """Tensors that need a gradient become leaves."""
    tensors = Arguments(*batch).tensors
    dims = {id(tensor): dim for tensor, dim in zip(tensors, layout)}
    rows = next((tensor.shape[dim] for tensor, dim in zip(tensors, layout) if dim is not None), 1)
    sizes = list(map(len, np.array_split(range(rows), min(count, rows))))

    def piece(tensor: Tensor, start: int, size: int) -> Tensor:
        if (dim := dims[id(tensor)]) is None and not is_input(tensor):
            return tensor
        part = tensor.detach() if dim is None else tensor.detach().narrow(dim, start, size)
        return part.requires_grad_(tensor.requires_grad)

    microbatches = []
    for size, stop in zip(sizes, accumulate(sizes)):
        pieces = {id(tensor): piece(tensor, stop - size, size) for tensor in tensors}
        microbatches.append(Microbatch(replace_tensors(batch, lambda each: pieces[id(each)]), size, size))  # noqa: B023
    return microbatches


def _copies(data: Any) -> Any:
    """The function may write to its arguments, which neither a leaf nor a view of the whole batch may suffer."""
    copies = {id(each): each for each in Arguments(*data).tensors}
    copies = {
        key: each if isinstance(each, nn.Parameter) or each.is_meta else each.clone() for key, each in copies.items()
    }
    return replace_tensors(data, lambda each: copies[id(each)])


def _call_with(function: Callable, data: Any) -> Any:
    args, kwargs = data
    return function(*args, **kwargs)
