"""Values, nodes and forms. The graph is pure: capture makes writes functional, so any part can be evaluated again."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_pipe.graph.arguments import Tree, portable

NO_WEIGHTS: frozenset[str] = frozenset()


class Spec(NamedTuple):
    """A tensor's metadata: its shape, strides, dtype and device."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for a sparse or nested tensor
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor, device: torch.device | None = None) -> "Spec":
        if tensor.is_nested:
            return cls((tensor.size(0),), None, tensor.dtype, tensor.device)
        strides = tensor.stride() if tensor.layout is torch.strided else None
        return cls(tuple(tensor.shape), strides, tensor.dtype, device or tensor.device)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def resized(self, shape: Sequence[int]) -> "Spec":
        """The same tensor description with another shape, and the same order of dimensions in memory."""
        if tuple(shape) == self.shape or self.strides is None:
            return self._replace(shape=tuple(shape))
        strides, step = [0] * len(shape), 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.strides[dim], -dim)):  # type: ignore[index]
            if self.strides[dim] or self.shape[dim] == 1:
                strides[dim], step = step, step * max(shape[dim], 1)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def empty(self, device: torch.device | str | None = None) -> Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device or self.device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device or self.device)


class Line(NamedTuple):
    """A file and a line number in the user's code, for messages."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Call(Protocol):
    """One call of a unit or of an autograd function, whose Python runs when its node is evaluated."""

    label: str
    weights: tuple[str, ...]
    module: torch.nn.Module | None
    variant: Any  # differs between calls that may compute something else from the same inputs

    def bind(self, form: "Form") -> Callable[[list[Tensor]], list[Tensor]]:
        """Return a function that runs the call on a list of real tensors, with the other arguments from `form`.

        Use it within the present pass only, since the user's code may then change the module's state.
        """


class Trace(NamedTuple):
    """The graph of the operations inside one call of a unit, with its inputs and outputs."""

    nodes: list["Node"]
    ins: list["Value"]
    outs: list["Value"]
    label: str = ""  # of the unit that was traced, which stands for all that are built alike


class CountedMean(NamedTuple):
    """Describes a fused loss that returns a mean over labels, so that it can be split into microbatches as a sum.

    The labels are input number `slot`. Those that are negative or equal to `ignored` do not count.
    """

    slot: int
    ignored: int
    filler: int  # a label that counts
    is_tested: bool = True  # if not, all labels have counted so far. It may weigh replicas, but is not split.


@dataclass(eq=False)
class Form:
    """What all nodes of one operation or unit on the same shapes share: arguments, results' shapes, and any trace."""

    op: Any  # None for a call
    label: str
    tree: Tree  # of the positional and the keyword arguments
    ins: tuple[Spec, ...]
    outs: tuple[Spec, ...]  # the results, and then the new values of the `written` inputs
    result: Tree
    written: tuple[int, ...] = ()
    is_random: bool = False
    # For calls
    kind: str = ""  # the same for calls that are believed to run the same code
    trace: Trace | None = None
    grads: tuple[bool, ...] = ()  # which results require a gradient
    passthroughs: tuple[int | None, ...] = ()  # for each tensor that is returned, the input that it is, if any
    obstacle: str | None = None  # why it must run on all rows at once
    is_shaped_by_data: bool = False  # a microbatch may give other shapes than were predicted
    is_specialized: bool = False  # its shapes were found from this batch's constants
    counted: CountedMean | None = None  # if set, the node gives that mean's sum
    distributed: tuple[int, ...] = ()  # which results are DTensors
    cache: dict[Hashable, Any] = field(default_factory=dict)  # for what is derived from it

    @cached_property
    def name(self) -> str:
        """The aten operation's bare name, such as `add` for `aten.add_.Tensor`. Empty for a call of a unit."""
        return self.label.removeprefix("aten.").partition(".")[0].rstrip("_") if self.op else ""

    @cached_property
    def digest(self) -> int:
        """A hash of the operation, by which ranks compare their graphs. It omits sizes, as tensor ranks' may differ."""
        return digest((self.label, self.tree, self.kind, self.obstacle is None))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": {}}


class Value:
    """A tensor in the graph, at the whole batch's size: a node's result, a weight or a constant."""

    __slots__ = ("data", "grad", "holders", "hooks", "kept", "key", "node", "spec", "weight", "weights")

    def __init__(self, spec: Spec, node: "Node | None" = None, grad: bool = False, key: int = 0) -> None:
        self.spec, self.node, self.grad = spec, node, grad
        self.key = key  # names its place in the graph, alike from batch to batch
        self.data: Tensor | None = None  # if this rank has it
        self.holders: frozenset[int] | None = None  # the ranks that all know to have computed it
        self.kept: Tensor | None = None  # on those ranks
        self.weight: str | None = None  # its name, if it is a parameter or a unit's buffer
        # What it follows from besides constants, if any rank with those weights can compute it. Otherwise None.
        self.weights: frozenset[str] | None = NO_WEIGHTS
        self.hooks: dict[int, Callable[[Tensor], Tensor | None]] | None = None

    @property
    def is_constant(self) -> bool:
        return self.weights is not None and not self.weights


class Node:
    """One aten operation, or one call of a unit, in the graph. `grad` is the grad mode at its capture."""

    __slots__ = ("call", "form", "grad", "ins", "line", "numbers", "order", "outs", "region", "seed")

    def __init__(
        self, form: Form, ins: Sequence[Value], grad: bool, order: int, call: Call | None = None, numbers: tuple = ()
    ) -> None:
        self.form, self.ins, self.grad, self.order, self.call, self.numbers = form, ins, grad, order, call, numbers
        self.line: Line | None = None
        self.region: Hashable = None  # nodes of one region are recomputed together in the backward pass
        self.seed = 0
        key = hash((call.label if call else form.label, *[each.key for each in ins]))
        weights: frozenset[str] | None = None if call or form.is_random else NO_WEIGHTS
        for each in ins:
            if weights is not None and each.weights is not NO_WEIGHTS:
                weights = each.weights and (weights | each.weights if weights else each.weights)
        if weights and not _keeps_to_weights(form, ins):
            weights = None
        flows = grad and form.name not in _STOPPING_GRADIENTS and any(each.grad for each in ins)
        grads = form.grads or [flows and spec.is_float for spec in form.outs]
        self.outs = [Value(spec, self, grads[index], key + index) for index, spec in enumerate(form.outs)]
        for each in self.outs:
            each.weights = weights

    @property
    def label(self) -> str:
        return self.call.label if self.call else self.form.name

    def like(self, ins: Sequence[Value], order: int | None = None) -> "Node":
        """A copy of this node with other inputs and new outputs. `order`, if given, is its position in the graph."""
        node = Node(self.form, ins, self.grad, self.order if order is None else order, self.call, self.numbers)
        node.line, node.region, node.seed = self.line, self.region, self.seed
        for new, old in zip(node.outs, self.outs):
            new.grad, new.hooks = old.grad, old.hooks
            new.weights = None if old.hooks else new.weights
        return node

    def __str__(self) -> str:
        return f"`{self.label}`" + (f" at {self.line}" if self.line else "")


_STOPPING_GRADIENTS = frozenset(
    {"detach", "zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"}
)


def _keeps_to_weights(form: Form, ins: Sequence[Value]) -> bool:
    """Whether an operation on weights gives a weight-like result, such as a scaled or masked weight.

    Any rank with those weights can compute that for itself. A weight applied to the batch gives an activation instead.
    """
    shapes = {each.spec.shape for each in ins if each.weights}
    is_elementwise = torch.Tag.pointwise in getattr(form.op, "tags", ()) or form.name in ("overwritten", "copy")
    return (is_elementwise and form.outs[0].shape in shapes) or all(each.weights or not each.spec.shape for each in ins)


def digest(item: Hashable) -> int:
    """A hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(portable(item).encode(), digest_size=7).digest(), "big")


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool]) -> list[Node]:
    """The nodes that the values need, in order of creation. The search ends at values for which `stop` holds."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if (node := value.node) is not None and node not in found and not stop(value):
            found.add(node)
            pending += node.ins
    return sorted(found, key=lambda node: node.order)


def differentiated(nodes: Sequence[Node], roots: Iterable[Value]) -> set[Value]:
    """The values that get a gradient in a backward pass from `roots`, the losses."""
    reached = {each for each in roots if each.grad}
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outs):
            reached.update(each for each in node.ins if each.grad)
    return reached


def in_order(wanted: Sequence[Value], needed: set[Node]) -> list[Node]:
    """Sort the `needed` nodes, which compute the `wanted` values, topologically and in the same way on every rank.

    Units keep the order of their calls. Other nodes, which ranks may record at different times, go where first needed.
    """
    calls = sorted((node for node in needed if node.call), key=lambda node: -node.order)
    pending = [each.node for each in reversed(wanted) if each.node is not None and each.node in needed] + calls
    done: dict[Node, None] = {}
    while pending:
        sources = (each.node for each in reversed(pending[-1].ins))
        if missing := [node for node in sources if node is not None and node in needed and node not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)
