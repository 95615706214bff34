"""Builds a step's graph: maps each tensor to a graph value, and turns in-place writes and views into pure nodes."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_pipe.capture.deferred import Cell, Deferred, Owner, deferred, with_history
from lightning_pipe.capture.shapes import Shapes
from lightning_pipe.compat import internals
from lightning_pipe.compat.python import frame_at
from lightning_pipe.graph import primitives
from lightning_pipe.graph.ir import Call, Form, Line, Node, Spec, Value
from lightning_pipe.graph.rules import RESHAPES
from lightning_pipe.graph.weights import Weights

aten = torch.ops.aten
_PLUMBING = ("torch.", "lightning_pipe.", "contextlib")


@dataclass
class Written:
    """An ordinary tensor's storage to which the step has written a deferred value, as in `self.total += loss`.

    Its contents live in the graph until the step ends, and are then copied to the real storage.
    """

    cell: Cell  # of all of it, as one contiguous tensor
    tensors: list[weakref.ref] = field(default_factory=list)


class Recorder:
    """Builds the graph of one step: it keeps the nodes, and knows which graph value each tensor has now."""

    def __init__(self, weights: Weights, shapes: Shapes, owner: Owner) -> None:
        self.weights, self.shapes, self._owner = weights, shapes, owner
        self.nodes: list[Node] = []
        self.made: list[weakref.ref[Deferred]] = []
        self.written = weakref.WeakKeyDictionary[UntypedStorage, Written]()
        self.written_weights: dict[int, tuple[Tensor, Cell]] = {}
        self.region: Hashable = None
        self.order = count()
        self._weight_cells: dict[int, tuple[Tensor, Cell]] = {}
        self._constants: dict[Any, dict[Hashable, Value]] = {}  # by storage
        self._unique: dict[Hashable, Node] = {}
        self._regions: dict[object, int] = {}
        self._anchor = torch.zeros((), requires_grad=True, device="cpu")

    def forget_weights(self) -> None:
        """Forget the weights' graph values after an update, so that later operations on them make new nodes."""
        self._weight_cells.clear()

    def clear(self) -> None:
        for each in (self.nodes, self.written, self.written_weights, self._weight_cells, self._constants, self._unique):
            each.clear()

    # Values

    def is_deferred(self, tensor: Tensor) -> bool:
        """Whether operations on this tensor are recorded, not run: it is a weight, is deferred, or needs a gradient."""
        if type(tensor) is Deferred or id(tensor) in self.weights.names or tensor.requires_grad:
            return True
        return self.is_written(tensor)

    def is_written(self, tensor: Tensor) -> bool:
        """Whether this ordinary tensor has a postponed write of a deferred value, as after `self.total += loss`."""
        return bool(self.written) and type(tensor) is not Deferred and _storage_of(tensor) in self.written

    def keep_old_buffers(self) -> None:
        """Give the graph its own copies of the module's buffers that the step has written to, before they change.

        A later backward pass may recompute the forward, and must then see the old contents.
        """
        written = {key for key, (tensor, _) in self.written_weights.items() if not isinstance(tensor, nn.Parameter)}
        for value in {each for node in self.nodes for each in node.ins if each.weight and id(each.kept) in written}:
            if value.kept is not None and not value.kept.is_meta:
                value.kept = value.kept.detach().clone()

    def value(self, tensor: Tensor) -> Value:
        cell = tensor.cell if type(tensor) is Deferred else self.cell(tensor)
        return cell.value if cell.parent is None else self.current(cell)

    def current(self, cell: Cell) -> Value:
        if cell.parent is not None and (base := self.current(cell.parent)) is not cell.seen:
            cell.value, cell.seen = self.add(cell.view, [base], cell.value.grad or base.grad).outs[cell.index], base
        return cell.value

    def cell(self, tensor: Tensor) -> Cell:
        if type(tensor) is Deferred:
            return tensor.cell
        if (name := self.weights.names.get(id(tensor))) is not None:
            return self._weight_cell(tensor, name)
        storage = _storage_of(tensor)
        if self.written and (written := self.written.get(storage)) is not None:
            return self._view_of(written.cell, tensor)
        spec, has_grad = Spec.of(tensor), tensor.requires_grad
        key = id(tensor) if has_grad or storage is None else (spec, tensor.storage_offset())
        known = self._constants.setdefault(storage, {})
        if key not in known:
            with internals.without_dispatch():
                known[key] = constant(tensor if has_grad or storage is None else tensor.detach())
        return Cell(known[key])

    def _weight_cell(self, tensor: Tensor, name: str) -> Cell:
        found = self._weight_cells.get(id(tensor))
        if found is None or (found[1].value.grad != tensor.requires_grad and id(tensor) not in self.written_weights):
            value = Value(Spec.of(tensor), None, tensor.requires_grad, hash(name))
            value.weight, value.weights, value.kept = name, frozenset({name}), tensor
            found = self._weight_cells[id(tensor)] = tensor, Cell(value)
        return found[1]

    def _view_of(self, whole: Cell, tensor: Tensor) -> Cell:
        if tuple(tensor.shape) == whole.value.spec.shape and tensor.is_contiguous():
            return whole
        base, shape, strides, offset = whole.value.spec, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        row = prod(base.shape[1:])
        last = offset + sum((size - 1) * stride for size, stride in zip(shape[1:], strides[1:]))
        if shape and shape[:1] == base.shape[:1] and strides[0] == row and last < row:
            view = self.emit(primitives.strided_rows, whole.value, shape[1:], strides[1:], offset)
        else:
            view = self.emit(primitives.strided, whole.value, shape, strides, offset)
        assert view.node is not None
        return Cell(view).as_view(whole, view.node.form)

    def tensor(self, cell: Cell, has_history: bool = False) -> Tensor:
        """Make the deferred tensor that stands for a graph value. `has_history` gives it a `grad_fn`."""
        if has_history:
            return with_history(lambda: self.tensor(cell), self._anchor)
        tensor = deferred(cell, self._owner)
        self.made.append(weakref.ref(tensor))
        return tensor

    def alive(self, first: int = 0) -> list[Deferred]:
        return [tensor for each in self.made[first:] if type(tensor := each()) is Deferred]

    # Nodes

    def add(self, form: Form, ins: Sequence[Value], grad: bool, call: Call | None = None, numbers: tuple = ()) -> Node:
        """Add a node to the graph, or reuse an existing one for the same operation on the same inputs.

        The reuse keeps the ranks' graphs equal when one rank has made a node earlier than the others.
        """
        key = None if call or form.is_random else (form, grad, numbers, *ins)
        if (node := self._unique.get(key)) is None:
            node = Node(form, ins, grad, next(self.order), call, numbers)
            node.line, node.region = script_line(), self.current_region()
            if key is not None:
                self._unique[key] = node
        self.nodes.append(node)
        return node

    def emit(self, op: Any, *args: Any, grad: bool = True, **kwargs: Any) -> Value:
        """Add a node for an operation that the package itself inserts, and return its result."""
        with internals.without_dispatch():
            form, ins = self.shapes.applied(op, *args, **kwargs)
        return self.add(form, ins, grad).outs[0]

    def fresh(self, value: Value) -> Value:
        """Return a new graph value that equals `value` but is distinct from it, to mark an input of a trace.

        It is the result of an `alias` node that, unlike other nodes, is never merged with an equal one.
        """
        alias = self.emit(aten.alias.default, value).node
        assert alias is not None
        self.nodes[-1] = alias.like([value], next(self.order))
        return self.nodes[-1].outs[0]

    def current_region(self) -> Hashable:
        if self.region is None and (region := internals.checkpoint_region()) is not None:
            return self.new_region(region)
        return self.region

    def new_region(self, token: object) -> int:
        return self._regions.setdefault(token, len(self._regions))

    # Writes

    def before_write(self, tensor: Tensor) -> None:
        """Before a write to a tensor, copy the graph's constants that share its storage, so they keep their values."""
        for value in self._constants.pop(_storage_of(tensor), {}).values():
            assert value.data is not None
            with internals.without_dispatch():
                value.data = value.data.detach().clone()

    def assign(self, tensor: Tensor, value: Value, is_differentiable: bool) -> None:
        if type(tensor) is not Deferred and id(tensor) not in self.weights.names:
            self._take_over(tensor)
        cell = self.cell(tensor)
        self._assign(cell, value, is_differentiable)
        if self._weight_cells:
            root = cell.root
            self.written_weights |= {key: each for key, each in self._weight_cells.items() if each[1] is root}

    def _assign(self, cell: Cell, value: Value, is_differentiable: bool) -> None:
        old = self.current(cell)
        if cell.parent is None:
            cell.value = value if is_differentiable or not old.grad else self.emit(primitives.overwritten, old, value)
            return
        base, name = cell.parent.value, cell.view.name
        is_differentiable = is_differentiable and name != "detach"
        if name in RESHAPES or name in ("alias", "detach"):
            whole = self.emit(aten.view.dtype, value, base.spec.dtype) if value.spec.dtype != base.spec.dtype else value
            whole = self.emit(aten.reshape.default, whole, base.spec.shape, grad=is_differentiable)
        else:
            scatter = self.shapes.scatter(cell.view, cell.index, value.spec)
            whole = self.add(scatter, [base, value], is_differentiable).outs[0]
        self._assign(cell.parent, whole, is_differentiable)
        if name == "detach":  # it may have a history of its own now
            cell.value, cell.seen = value, cell.parent.value

    def _take_over(self, tensor: Tensor) -> None:
        """Prepare for the step's write of a deferred value to an ordinary tensor, as in `self.total += loss`.

        From here on a graph value stands for the storage's contents, and the real write waits until the step ends.
        """
        storage, base = tensor.untyped_storage(), internals.view_base(tensor)
        if storage not in self.written:
            is_all = base.is_contiguous() and base.nbytes == storage.nbytes()
            with internals.without_dispatch():
                whole = base.detach() if is_all else base.detach().new_empty(0).set_(storage)
                old = constant(whole.clone())
            self.before_write(tensor)
            self.written[storage] = Written(Cell(old))
        self.written[storage].tensors.append(weakref.ref(base))


def constant(tensor: Tensor) -> Value:
    value = Value(Spec.of(tensor), None, tensor.requires_grad)
    value.data = tensor
    return value


def script_line() -> Line:
    """The file and line of the user's code that is running now, for error messages and reports."""
    frame = frame_at(2)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _storage_of(tensor: Tensor) -> Any:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and internals.has_memory(tensor)
    return tensor.untyped_storage() if is_dense else None
