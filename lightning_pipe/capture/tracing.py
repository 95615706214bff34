"""Traces a unit's call on deferred tensors, and decides whether it can be one node: it must have no side effects."""

import gc
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.capture.calls import DeferredCall
from lightning_pipe.capture.deferred import Cell
from lightning_pipe.capture.guards import Guard
from lightning_pipe.capture.loans import Loan
from lightning_pipe.capture.recorder import Recorder
from lightning_pipe.compat import internals
from lightning_pipe.compat.compiler import refusing_cuda_graphs
from lightning_pipe.compat.modes import without_device_syncs
from lightning_pipe.graph.arguments import Tree, build, containers_in, flatten, is_unchanged, passthroughs_of
from lightning_pipe.graph.ir import Form, Node, Trace, Value, ancestors, digest, in_order


class Untraceable(BaseException):
    """Aborts the trace of a call that needs real data, so that the call is probed instead.

    It is a BaseException, so that the user's `except Exception` does not catch it.
    """

    def __init__(self, obstacle: str | None = None, is_shaped_by_data: bool = False) -> None:
        self.obstacle, self.is_shaped_by_data = obstacle, is_shaped_by_data


class RetryTrace(BaseException):
    """Aborts a unit's trace so that it is tried once more, since a first call may do one-time setup.

    For example, compiling flex attention changes guarded state, which rules out a probe. A second call changes none.
    """


@dataclass
class Frame:
    """What is known so far about a unit's call that is being traced. Nested calls form a stack of these."""

    guard: Guard
    may_open: bool
    start: int  # the order of its first node
    ins: list[Value] = field(default_factory=list)
    has_effects: bool = False  # something other than its result shows that it ran
    is_specialized: bool = False  # its shapes follow from the data of the batch
    reads_batch: bool = False  # it has decided something by that data
    obstacle: str | None = None
    seed: int = field(default_factory=torch.initial_seed)

    @property
    def can_start_over(self) -> bool:
        return not self.may_open or (not self.has_effects and self.guard.is_complete and self.guard.holds())


class Tracing:
    """One attempt to trace a call of a unit or an autograd function, by running its Python on deferred tensors.

    The call gets aliases of its tensor arguments, which mark where the trace begins in the step's graph.
    """

    def __init__(self, recorder: Recorder, call: DeferredCall, tree: Tree, tensors: Sequence[Tensor]) -> None:
        self._recorder, self._call, self._tree, self._tensors = recorder, call, tree, tensors
        self.frame = Frame(call.variant.guard, call.module is not None, next(recorder.order))
        cells: dict[int, Cell] = {}
        for each in tensors:
            cells[id(each)] = cells.get(id(each)) or Cell(recorder.fresh(recorder.value(each)))
        self._cells = [cells[id(each)] for each in tensors]
        aliases = {id(each): recorder.tensor(cells[id(each)], each.requires_grad) for each in tensors}
        self._aliases = [aliases[id(each)] for each in tensors]
        self.frame.ins = [cell.value for cell in self._cells]
        self._loans = [each for each in call.objects if type(each) is Loan]
        self._result: Any = None
        self._containers: list[Any] = []  # the call's copies of those among its arguments
        self._region = recorder.current_region()

    def run(self, opens_losses: bool) -> Form | None:
        """Trace the call and return its form, or None if it must be opened, as when it has side effects.

        With `opens_losses`, a unit that returns a float scalar is opened too, so that the graph shows its sum or mean.
        """
        recorder, frame, first = self._recorder, self.frame, len(self._recorder.made)
        objects = [each.ref() if type(each) is Loan else each for each in self._call.objects]
        arguments = build(self._tree, iter(self._aliases), iter(objects))
        self._containers = containers_in(arguments)
        before, counts = [loan.contents()[0] for loan in self._loans], [len(loan.calls) for loan in self._loans]
        with ExitStack() as stack:
            for loan in self._loans:
                stack.enter_context(loan.without_filling())
            stack.enter_context(refusing_cuda_graphs(self._call.label, self._call.modes.device))
            with without_device_syncs(), frame.guard.watching():
                self._result = self._call.callee.function(*arguments[0], **arguments[1])
        after = [loan.contents() for loan in self._loans]
        has_skipped = counts != [len(loan.calls) for loan in self._loans]
        self._call.variant.fills_loans |= has_skipped or before != [data for data, _ in after]
        frame.has_effects |= any(loan.is_recalled for loan in self._loans)
        shape = flatten(self._result, returned := list[Tensor](), others := list[Any]())
        passthroughs = passthroughs_of(returned, self._aliases)
        cells = [recorder.cell(each) for each, source in zip(returned, passthroughs) if source is None]
        grads = [each.requires_grad for each, source in zip(returned, passthroughs) if source is None]
        is_pure = not frame.has_effects and frame.guard.is_complete and frame.guard.holds()
        is_pure = is_pure and not frame.guard.reads_deferred and (frame.is_specialized or not frame.reads_batch)
        keeps_arguments = is_unchanged(arguments, self._tree, self._aliases)
        is_loss = opens_losses and any(not each.value.spec.shape and each.value.spec.is_float for each in cells)
        if not frame.may_open:
            if not keeps_arguments:
                raise Untraceable
            frame.obstacle = frame.obstacle or (None if is_pure else "it changes the script's state")
        elif others or not is_pure or not keeps_arguments or is_loss or self._shares_memory(cells):
            return None
        form = self._form(shape, passthroughs, cells, grads)
        self._result = None
        del returned
        lent = [each for _, found in after for each in found]
        if frame.may_open and (form is None or self._has_escapes(first, lent)):
            made = iter([recorder.tensor(cell, grad) for cell, grad in zip(cells, grads)])
            self._result = build(
                shape, (next(made) if source is None else self._aliases[source] for source in passthroughs)
            )
            return None
        return form

    def inline_result(self, arguments: tuple) -> Any:
        """What the step gets from a call that was traced but must be opened: the traced operations stay in the graph.

        The call ran on aliases and copies of `arguments`, so its in-place changes are applied to the originals.
        """
        recorder = self._recorder
        for tensor, cell, before in zip(self._tensors, self._cells, self.frame.ins):
            if cell.value is not before and cell.parent is None:
                recorder.assign(tensor, cell.value, is_differentiable=True)
            if cell.parent is None and recorder.is_deferred(tensor):
                assert before.node is not None
                recorder.current(parent := recorder.cell(tensor))
                cell.as_view(parent, before.node.form)
        originals = {id(alias): tensor for alias, tensor in zip(self._aliases, self._tensors)}
        pairs = list(zip(self._containers, containers_in(arguments)))
        originals |= {id(copy): original for copy, original in pairs}
        for copy, original in pairs:
            if type(copy) is list:
                original[:] = [originals.get(id(each), each) for each in copy]
            elif type(copy) is dict:
                original.clear()
                original.update({key: originals.get(id(each), each) for key, each in copy.items()})
        if id(self._result) in originals:
            return originals[id(self._result)]
        if not any(id(each) in originals for each in internals.leaves(self._result)):
            return self._result
        return internals.map_only(Tensor, lambda each: originals.get(id(each), each), self._result)

    def _shares_memory(self, cells: list[Cell]) -> bool:
        """Whether a result of the traced call is a view of an argument, a weight or another result.

        Such a call is opened, since a later in-place write to the result would have to change both.
        """
        roots = [cell.root for cell in cells]
        is_old = any(root in self._cells or root.value.node is None for root in roots)
        is_shared = any(cell.parent is None and roots.count(cell) > 1 for cell in cells)
        return (
            is_old
            or is_shared
            or (not cells and all(cell.value is each for cell, each in zip(self._cells, self.frame.ins)))
        )

    def _has_escapes(self, first: int, lent: list[Tensor]) -> bool:
        allowed = {id(each) for tensor in lent for each in (tensor, internals.view_base(tensor))}
        if all(id(each) in allowed for each in self._recorder.alive(first)):
            return False
        gc.collect()  # all ranks must come to the same answer
        return any(id(each) not in allowed for each in self._recorder.alive(first))

    def _form(
        self, shape: Tree, passthroughs: tuple[int | None, ...], cells: list[Cell], grads: list[bool]
    ) -> Form | None:
        frame, ins = self.frame, self.frame.ins
        written = tuple(slot for slot, cell in enumerate(self._cells) if cell.value is not ins[slot])
        outs = [*map(self._recorder.current, cells), *[self._cells[slot].value for slot in written]]
        trace = _copy(ins, outs, frame.start, self._region) if frame.may_open else None
        if frame.may_open and (trace is None or not _weights_in(trace) <= set(self._call.weights)):
            return None
        trace = trace and trace._replace(label=self._call.label)
        nodes = trace.nodes if trace else ancestors(outs, lambda each: each in ins)
        if trace is None:
            kind = f"{digest(self._call.label):x}"
        else:
            steps = sorted({each.form.name for each in nodes}) if frame.is_specialized else _steps_of(trace)
            sizes = [(tuple(each.shape), each.dtype) for each in self._call.variant.tensors.values()]
            kind = f"{digest((type(self._call.module).__qualname__, *sizes, *steps)):x}"
        return Form(
            None, "call", self._tree, tuple(each.spec for each in ins), tuple(each.spec for each in outs), shape,
            written, any(each.form.is_random for each in nodes), kind, None if frame.is_specialized else trace,
            (*grads, *[self._aliases[slot].requires_grad for slot in written]), passthroughs, frame.obstacle,
            frame.is_specialized or any(each.form.is_shaped_by_data for each in nodes), frame.is_specialized,
        )  # fmt: skip


def _weights_in(trace: Trace) -> set[str]:
    """The names of all weights that a trace reads, also those reached through a plain attribute or a closure."""
    direct = {each.weight for node in trace.nodes for each in node.ins if each.weight is not None}
    return direct.union(*(node.call.weights for node in trace.nodes if node.call))


def _steps_of(trace: Trace) -> list[tuple]:
    """A trace's operations as plain tuples without the names of weights, so that blocks built alike compare equal."""
    numbers: dict[Value, object] = {each: index for index, each in enumerate(trace.ins)}
    steps = []
    for node in trace.nodes:
        ins = [numbers.setdefault(each, (len(numbers), each.spec.shape, each.grad)) for each in node.ins]
        numbers |= {each: len(numbers) + index for index, each in enumerate(node.outs)}
        steps.append((node.form.digest, node.numbers, node.grad, *ins))
    return [*steps, tuple(map(numbers.get, trace.outs))]


def _copy(ins: list[Value], outs: list[Value], start: int, region: Hashable) -> Trace | None:
    """Copy the nodes that lead from `ins` to `outs` out of the step's graph, as the trace of a unit's call.

    None if it reads an activation that is no argument and was made before `start`, the number of its first node.
    `region` is the activation checkpoint around the whole call, if any, which the copies do not record.
    """
    copies = {each: Value(each.spec, None, each.grad) for each in ins}
    for each in copies.values():
        each.weights = None
    nodes: list[Node] = []
    for node in in_order(outs, set(ancestors(outs, copies.__contains__))):
        if node.order < start and node.outs[0].weights is None:
            return None
        nodes.append(node.like([copies.get(each, each) for each in node.ins], len(nodes)))
        nodes[-1].region = None if node.region == region else node.region
        copies.update(zip(node.outs, nodes[-1].outs))
    return Trace(nodes, [copies[each] for each in ins], [copies.get(each, each) for each in outs])
