"""Runs a unit's Python again on deferred tensors: to open its node, or to see what it does with fewer rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_pipe.capture.callees import Traces
from lightning_pipe.capture.calls import DeferredCall
from lightning_pipe.capture.capture import Capture
from lightning_pipe.capture.recorder import script_line
from lightning_pipe.capture.tracing import Untraceable
from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import Tree, tensors_in
from lightning_pipe.graph.ir import Form, Node, Spec, Value, ancestors
from lightning_pipe.randomness import private_torch_generators
from lightning_pipe.runtime.probe import Probe
from lightning_pipe.runtime.trials import Trials


class Retracing:
    """Captures a unit's call again, outside the step and without data. All ranks of a pipeline use it together."""

    is_waiting = False

    def __init__(self, traces: Traces, trials: Trials, probe: Probe) -> None:
        self.traces, self._trials, self._probe = traces, trials, probe

    def opened(self, node: Node) -> tuple[list[Node], list[Value]] | None:
        """Open a unit's node: return the nodes inside its call, and their results. None if that fails."""
        call, form, ins = node.call, node.form, node.ins
        assert isinstance(call, DeferredCall)
        with self._capturing(call) as capture:
            capture.dispatch.is_reused = True
            with internals.without_overrides():
                for attribute in call.variant.guard.tensors.values():
                    if not capture.recorder.is_deferred(attribute):  # no alias, as the script may assign its `data`
                        capture.recorder.value(attribute).data = attribute
            tensors = capture.units.tensors_for(ins, call.grads)
            args, kwargs = call.arguments(form.tree, tensors)
            returned = tensors_in(call.callee.function(*args, **kwargs))
            results = [each for each, source in zip(returned, form.passthroughs) if source is None]
            outs = [capture.recorder.value(each) for each in (*results, *[tensors[slot] for slot in form.written])]
            nodes, outside = ancestors(outs, set(ins).__contains__), script_line()
            for each in nodes:  # torch's own modules have no line in the script but that of their call
                each.line = node.line if each.line == outside else each.line
            return nodes, outs
        return None

    def resized(self, node: Node, specs: Sequence[Spec]) -> Form | None:
        """Trace a unit's call again on inputs of these shapes, and return its form. None if it is then not one node."""
        call = node.call
        assert isinstance(call, DeferredCall)
        values = {each: Value(spec, None, each.grad) for each, spec in zip(node.ins, specs)}
        for each in values.values():
            each.weights = None
        with self._capturing(call) as capture:
            tensors = capture.units.tensors_for([values[each] for each in node.ins], call.grads)
            try:
                capture.units.call(call.callee, *call.arguments(node.form.tree, tensors))
            except PipeError:
                raise
            except Exception:  # it works on the whole batch only, as after a bare `squeeze` of one row
                return None
            calls = [(each.call.module, each.form) for each in capture.recorder.nodes if each.call is not None]
            return calls[-1][1] if calls and calls[-1][0] is call.module else None
        return None

    @contextmanager
    def _capturing(self, call: DeferredCall) -> Iterator[Capture]:
        """A context in which to capture a unit's call again, under its original settings, such as autocast.

        If the call reads a tensor's data, the block is left without an error.
        """
        device = self._trials.topology.device
        capture = Capture(self._trials.weights(), self.traces, device, self)
        try:
            with private_torch_generators(device), call.as_it_was(), capture.running():
                yield capture
        except Untraceable:
            pass
        finally:
            capture.units.end(has_failed=True)

    def probe(self, call: DeferredCall, tree: Tree, ins: Sequence[Value], reason: Untraceable) -> Form | None:
        return self._probe.form(call, tree, ins, reason, self._probe.key(call, tree, ins))

    def is_stored(self, tensor: Tensor) -> bool:
        return False

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise Untraceable

    fetch = synchronize = backward = open_store = value_of = finish = _refuse


def can_open(node: Node) -> bool:
    return node.call is not None and node.form.trace is not None and node.form.obstacle is None
