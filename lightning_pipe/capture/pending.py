"""Carries results from a step that waits in a window of accumulation, and has not run yet, into the next step.

There they are *pending*: constants of the new graph that get their data once the earlier step has run.
"""

from collections.abc import Iterable, Sequence

import torch

from lightning_pipe.capture.capture import Capture, compute
from lightning_pipe.capture.deferred import Cell
from lightning_pipe.capture.recorder import Recorder, Written
from lightning_pipe.compat import internals
from lightning_pipe.graph.ir import Node, Value


def is_pending(value: Value) -> bool:
    """Whether a graph value stands for a result of an earlier step that still waits in its window of accumulation."""
    return value.node is None and value.weight is None and value.data is None


def take_over(earlier: Capture, later: Capture) -> dict[Value, Value]:
    """Move the deferred tensors and postponed writes of a step that has not run yet into the next step's capture.

    Returns, for each value of the earlier graph, the constant without data that stands for it in the later one.
    """
    old, new, pending = earlier.recorder, later.recorder, dict[Value, Value]()

    def cell_for(cell: Cell) -> Cell:
        value = old.current(cell)
        return Cell(pending.setdefault(value, Value(value.spec)))

    for tensor, cell in [(each, cell_for(each.cell)) for each in old.alive()]:
        tensor.cell, tensor.owner = cell, later
    new.made, old.made = [each for each in old.made if each() is not None], []
    new.written.update({storage: Written(cell_for(each.cell), each.tensors) for storage, each in old.written.items()})
    old.written.clear()
    later.units.guards |= earlier.units.guards
    return pending


def fill_pending(pending: dict[Value, Value]) -> None:
    """Give the constants that stand for an earlier step's results their data, once this rank can compute it."""
    for constant, data in zip(pending.values(), compute(list(pending))):
        constant.data = data


def before_pending(nodes: Iterable[Node], values: Sequence[Value]) -> list[Value]:
    """The values to compute for a step while an earlier step of its window has not run yet.

    A value that needs the earlier step's result, such as `total + loss`, is replaced by its other inputs: `loss`.
    """
    blocked: set[Node] = set()
    for node in nodes:
        is_operation = node.call is None and not node.form.is_random
        if is_operation and any(each.node in blocked or is_pending(each) for each in node.ins):
            blocked.add(node)
    seen, stack = dict[Value, None](), list(reversed(values))
    while stack:
        if (value := stack.pop()) not in seen:
            seen[value] = None
            stack += value.node.ins if value.node is not None and value.node in blocked else ()
    return [each for each in seen if each.node not in blocked and not is_pending(each)]


def copy_constants(recorder: Recorder) -> None:
    """Copy the graph's constants, such as the batch, for a step that will run later: a loader may reuse its buffers."""
    read = {each for node in recorder.nodes for each in node.ins if each.node is None}
    for value in read:
        if (data := value.data) is not None and not value.grad:
            is_dense = value.spec.strides is not None and internals.has_memory(data)
            value.data = compact(data).clone().expand(data.shape) if is_dense else data.clone()


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the tensor in which each expanded dimension has size 1, so that no element repeats."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
