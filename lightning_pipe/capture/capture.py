"""The entry point of capture: records a step as a graph, and pauses when the step needs real data, as for `item`."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from lightning_pipe.capture.autograd_functions import autograd_functions_routed
from lightning_pipe.capture.callees import Traces
from lightning_pipe.capture.calls import Callee, DeferredCall
from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.capture.dispatch import Dispatch
from lightning_pipe.capture.functions import Functions
from lightning_pipe.capture.recorder import Recorder, aten, constant, script_line
from lightning_pipe.capture.tracing import Untraceable
from lightning_pipe.capture.units import Units, backward_hook_error
from lightning_pipe.compat import internals, modes, module_hooks
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import Tree
from lightning_pipe.graph.batching import is_routed
from lightning_pipe.graph.evaluate import evaluate
from lightning_pipe.graph.ir import Form, Value, ancestors
from lightning_pipe.graph.weights import Weights
from lightning_pipe.tree import replace_tensors

_PATIENCE_SECONDS = 600  # of another thread, for the step to end
_POSTPONED = (aten.detach.default, aten.clone.default, aten.div.Tensor)  # what a training loop does with a step's loss


class Coordinator(Protocol):
    """What a capture asks of the runtime when it needs other ranks, as to read a value. `Session` implements it."""

    is_waiting: bool  # the step has returned, and its graph is yet to be evaluated

    def fetch(self, values: Sequence[Value]) -> None:
        """Run a pass so that this rank has the data of these graph values, or can compute them by itself."""

    def probe(self, call: DeferredCall, tree: Tree, ins: Sequence[Value], reason: Untraceable) -> Form | None: ...

    def synchronize(self) -> None:
        """Wait until all ranks reach this point of the step, and meanwhile join the passes that their reads need."""

    def backward(self, roots: Sequence[Value], gradients: Sequence[Tensor], only: Sequence[Tensor] | None) -> None: ...

    def open_store(self) -> None:
        """Open the store in mid-step, so that the step can read any weight's `.grad`, whichever rank holds it."""

    def value_of(self, tensor: Tensor) -> Tensor:
        """Fetch a copy of a tensor that the store manages, such as the gradient of another rank's weight."""

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether the store manages this tensor, as it does the gradient of another rank's weight."""

    def finish(self) -> None:
        """Evaluate the graph of a step that has returned, so that its tensors become ordinary ones."""


class Capture:
    """Records one call of the step as a graph. It owns the dispatch mode, the function mode and the recorder."""

    def __init__(self, weights: Weights, traces: Traces, device: torch.device, coordinator: Coordinator) -> None:
        self.coordinator = weakref.proxy(coordinator)
        self.recorder = Recorder(weights, traces.shapes, self)
        self.units = Units(self.recorder, traces, device, self._probe)
        self.dispatch = Dispatch(self.recorder, self.units, self.read, self.collective)
        self.functions = Functions(self)
        self._thread, self._has_ended = threading.get_ident(), threading.Event()
        self._outside: modes.ThreadState | None = None
        self._patches: ExitStack | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """A context in which the script's tensor operations and module calls are recorded in this capture's graph.

        It may be entered again while capture is paused, as for an optimizer's closure.
        """
        outer, self._outside = self._outside, modes.ThreadState.now()
        try:
            # The step's own autograd graph is thrown away, so it saves nothing.
            with self._patched(), modes.saving_nothing(), modes.profiled(False), self.functions, self.dispatch:
                yield
        finally:
            self._outside = outer

    @contextmanager
    def _patched(self) -> Iterator[None]:
        self._patch()
        try:
            yield
        finally:
            self._unpatch()

    def _patch(self) -> None:
        self._patches = stack = ExitStack()
        stack.enter_context(modes.module_calls_routed(self.units.call_module, self._is_capturing))
        stack.enter_context(autograd_functions_routed(self._apply, self._is_capturing))
        stack.enter_context(modes.compilers_off())
        stack.enter_context(internals.inference_mode_as_no_grad())

    def _unpatch(self) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.close()

    def _is_capturing(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def is_running(self) -> bool:
        return self._patches is not None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """A context in which capture is off, so that operations really run, in the modes from before the step."""
        if not self.is_running:
            yield
            return
        assert self._outside is not None
        self._unpatch()
        tracer = sys.gettrace()
        if self.units.frames:  # a guard must watch the same on all ranks, and not what one does for the others
            sys.settrace(None)
        try:
            with self._outside.restored():
                yield
        finally:
            if self.units.frames:
                sys.settrace(tracer)
            self._patch()

    def end(self) -> None:
        self._has_ended.set()

    # Autograd functions and custom operators

    def _apply(self, kind: Any, apply: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if kind is CheckpointFunction:
            with self.units.recomputing():
                return args[0](*args[2:])
        if kind is module_hooks.BackwardHookFunction and not self.units.frames:
            raise backward_hook_error()
        if internals.is_of_higher_order_operator(kind):
            self.dispatch.refuse_outside_units(kind.__name__)
        if self.units.frames and not self.units.frames[-1].may_open:  # only the shapes of its result are wanted
            return apply(*args, **kwargs)
        if (operator := internals.operator_behind(kind)) is not None:
            return self.call_operator(operator, args[:-1], args[-1].keyword_only_args)
        return self._call(kind, f"{kind.__qualname__}.apply", apply, args, kwargs)

    def call_operator(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self._call(op, str(op), op, args, kwargs)

    def _call(self, key: Any, label: str, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        with internals.without_overrides():
            tensors = (each for each in internals.leaves((args, kwargs)) if isinstance(each, Tensor))
            is_deferred = bool(self.units.frames) or any(map(self.recorder.is_deferred, tensors))
        if not is_deferred or (self.units.frames and not self.units.frames[-1].may_open):
            return function(*args, **kwargs)
        callees = self.units.traces.callees
        if (callee := callees.get(key)) is None:
            callee = callees[key] = Callee(label, function)
        return self.units.call(callee, args, kwargs)

    # Reads

    def _probe(self, call: DeferredCall, tree: Tree, ins: Sequence[Value], reason: Untraceable) -> Form | None:
        with self.suspended():
            return self.coordinator.probe(call, tree, ins, reason)

    def collective(self, function: Callable[..., Any], args: tuple) -> Any:
        """Run a `torch.distributed` collective that the step calls, such as `all_reduce`, at once and on real data.

        Deferred arguments are evaluated first, and what the collective writes to them goes back into the graph.
        """
        if not (self.is_running and self._is_capturing()):
            return function(*args)
        if (frames := self.units.frames) and frames[-1].can_start_over:
            raise Untraceable("it waits for other ranks")
        with internals.without_overrides():
            found = {id(each): each for each in internals.leaves(args) if isinstance(each, Tensor)}
            waiting = [each for each in found.values() if self.recorder.is_deferred(each)]
            values = [self.recorder.value(each) for each in waiting]
        data = self.read(values)
        with self.suspended():
            self.coordinator.synchronize()
            copies = {id(tensor): each.clone() for tensor, each in zip(waiting, data)}
            for key in found.keys() - copies.keys():
                self.dispatch.before_write(found[key])
            result = function(*replace_tensors(args, lambda each: copies.get(id(each), each)))
            if waiting and isinstance(result, torch.distributed.Work):
                result.wait()
            written = [
                (each, copies[id(each)]) for each, old in zip(waiting, data) if not torch.equal(copies[id(each)], old)
            ]
        with internals.without_overrides():
            for tensor, new in written:
                self.units.write(tensor, constant(new), False)
        return result

    def read(self, values: Sequence[Value], is_shape: bool = False) -> list[Tensor]:
        """Evaluate graph values in mid-step and return their data, as `loss.item()` needs. It may take a pass.

        `is_shape` says that the data only sets a result's shape, as in `x[mask]`, and decides no branch.
        """
        if self.units.frames:
            self._note_read(values, is_shape)
        with self.suspended():
            if missing := [each for each in values if not is_computable(each)]:
                self.coordinator.fetch(missing)
            return compute(values)

    def _note_read(self, values: Sequence[Value], is_shape: bool) -> None:
        """Decide what becomes of a unit that reads the data of `values` while it is traced, as in `if mask.any()`.

        As a rule it is opened if this rank can compute the data alone, and probed otherwise. `is_shape` says that the
        data only sets a result's shape, as in `x[mask]`: if computable, that merely ties the trace to this batch.
        """
        frames = self.units.frames
        frame, is_cheap = frames[-1], all(map(is_computable, values))
        nodes = ancestors(values, lambda each: each in frame.ins)
        reached = {*values, *(each for node in nodes for each in node.ins)}
        if is_cheap and frame.may_open and not any(each in reached for each in frame.ins):
            is_fixed = not any(each.node is None for each in reached)
            frame.has_effects |= not (is_fixed or frame.is_specialized)  # which is traced in every batch
        elif is_cheap and frame.may_open:
            frame.is_specialized |= is_shape
            frame.reads_batch = True
        elif frame.can_start_over:
            has_indices = any(not each.spec.is_float and each.spec.dtype != torch.bool for each in reached)
            is_by_index = has_indices and not reached.isdisjoint(frame.ins) and not _has_float_test(nodes)
            is_routing = is_shape or is_cheap or is_routed(nodes) or is_by_index
            raise Untraceable(None if is_routing else f"it decides by a value of its rows at {script_line()}", True)
        else:
            frame.has_effects = True

    def read_through(self, method: str, tensor: Tensor, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call a tensor method that bypasses the dispatcher, such as `tolist`, on a deferred tensor's real data."""
        if not (self.is_running and self._is_capturing()):
            return self.run_outside(lambda each: getattr(each, method)(*args, **kwargs), (tensor,), {})
        is_memory = method not in ("tolist", "__repr__", "__format__", "__reduce_ex__")
        if is_memory and self.units.frames and self.units.frames[-1].can_start_over:
            raise Untraceable
        with internals.without_overrides():
            value, has_gradient = self.recorder.value(tensor), tensor.requires_grad
        [data] = self.read([value])
        with self.suspended():
            data = data.clone() if method == "data_ptr" else data.detach()
            result = getattr(data.requires_grad_(has_gradient), method)(*args, **kwargs)
        if method == "data_ptr":  # a kernel may write there
            with internals.without_overrides():
                self.units.write(tensor, constant(data.requires_grad_(False)), False)
        return result

    def run_outside(self, op: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run an operation on a deferred tensor that capture did not intercept: in another thread, or after the step.

        As a rule it first waits until the step's graph is evaluated, so that the tensor has data.
        """
        if self._is_capturing() and self.is_running:
            with internals.without_overrides():
                return self.dispatch.handle(op, args, kwargs)
        if not self._is_capturing():
            self._has_ended.wait(_PATIENCE_SECONDS)
        elif not self._has_ended.is_set():
            if self.coordinator.is_waiting and op in _POSTPONED and _has_only_deferred(args):
                with internals.without_overrides():
                    return self.dispatch.handle(op, args, kwargs)
            self.coordinator.finish()
            args, kwargs = internals.map_only(Deferred, self._data_of, (args, kwargs))
        if any(type(each) is Deferred for each in internals.leaves((args, kwargs))):
            raise PipeError("A tensor has no data, because the step that made it has failed or has not ended.")
        return op(*args, **kwargs)

    def _data_of(self, tensor: Deferred) -> Tensor:
        return self.read([self.recorder.value(tensor)])[0]


def _has_only_deferred(args: tuple) -> bool:
    return all(type(each) is Deferred for each in args if isinstance(each, Tensor))


def _has_float_test(nodes: Sequence[Any]) -> bool:
    return any(node.ins and node.ins[0].spec.is_float and not node.outs[0].spec.is_float for node in nodes)


def is_computable(value: Value) -> bool:
    """Whether this rank can compute the value alone: from data that it has, with no unit's call or random draw."""
    if value.data is not None:
        return True
    nodes = ancestors([value], lambda each: each.data is not None)
    leaves = (each for node in nodes for each in node.ins if each.node is None)
    return (
        value.node is not None
        and not any(node.call or node.form.is_random for node in nodes)
        and all(each.data is not None for each in leaves)
    )


def compute(values: Sequence[Value]) -> list[Tensor]:
    """Evaluate values that this rank can compute alone, without gradients, and return their data."""
    if nodes := ancestors(values, lambda each: each.data is not None):
        known: dict[Value, Tensor] = {}
        with torch.no_grad():
            evaluate(nodes, known)
        for each in values:
            each.data = known.get(each, each.data)
    return [each.data.detach() for each in values]  # type: ignore[union-attr]
