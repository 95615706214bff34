"""How a value of the whole batch follows from what the microbatches have computed.

Each microbatch's step yields the same formula, with parts of its own at the leaves. Merging the parts and evaluating
the formula once gives what one device would have.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_pipe.tree import replace_tensors

Merge = Literal["sum", "mean", "max", "min", "rows", "list"]


class Node:
    """Stands for a value of the whole batch."""


@dataclass(eq=False)
class Given(Node):
    """The same for every microbatch."""

    value: Any


@dataclass(eq=False)
class Share(Node):
    """One microbatch's contribution. A mean goes by rows, a sum is of `value * factor`, and rows join along `dim`."""

    value: Any
    merge: Merge
    factor: Tensor | float = 1.0
    dim: int = 0


@dataclass(eq=False)
class Total(Node):
    """Already the value of this replica's whole batch. `merge` says how it would cover the other replicas too."""

    value: Any
    merge: Merge
    name: Any  # the same on every replica


@dataclass(eq=False)
class Sized(Node):
    """A number that goes with the count of rows, or with its inverse."""

    value: Any
    power: int
    rows: int  # of the microbatch

    def at(self, rows: int) -> Any:
        if self.power > 0 and isinstance(self.value, int):
            return self.value * rows // self.rows
        return self.value * (rows / self.rows) ** self.power


@dataclass(eq=False)
class Op(Node):
    """A call whose arguments hold nodes. One that `writes` changes its first argument, and stands for that."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: Sequence[Node] = ()
    writes: bool = False
    with_grad: bool = True


def op(function: Callable[..., Any], *args: Any) -> Op:
    return Op(function, args, inputs=[each for each in args if isinstance(each, Node)])


def walk(roots: Sequence[Node]) -> Iterator[Node]:
    """Each node once, after its inputs. Formulas can be deeper than Python's stack."""
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(each, False) for each in reversed(getattr(node, "inputs", ()))]


def evaluate(roots: Sequence[Node], rows: int, known: dict[Node, Any]) -> list[Any]:
    """For a batch of `rows` rows. `known` has the values of the parts, and gains those of all other nodes."""
    for node in walk(roots):
        if node in known:
            continue
        if isinstance(node, Op):
            known[node] = _apply(node, known)
        else:
            assert isinstance(node, (Given, Total, Sized))
            known[node] = node.at(rows) if isinstance(node, Sized) else node.value
    return [known[root] for root in roots]


def _apply(node: Op, known: Mapping[Node, Any]) -> Any:
    args, kwargs = replace_tensors((node.args, node.kwargs), known.__getitem__, Node)
    with torch.set_grad_enabled(torch.is_grad_enabled() and node.with_grad):
        if node.function in (Tensor.view, Tensor.view_as):  # one row is contiguous where several are not
            args = args[0].contiguous(), *args[1:]
        if not node.writes:
            return node.function(*args, **kwargs)
        target = args[0].clone()
        node.function(target, *args[1:], **kwargs)
        return target


def contribution(value: Any, factor: Tensor | float) -> Any:
    """An empty selection adds nothing, though its mean is NaN."""
    if isinstance(factor, Tensor) or factor not in (0, 1):
        return _widened(value) * factor
    return value if factor else _widened(value).nan_to_num() * 0


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
    return value.float() if is_narrow else value


def merged(merge: Merge, values: Sequence[Any], rows: Sequence[int], dim: int = 0) -> Any:
    """One value from those of several microbatches or replicas, which have `rows` rows each."""
    first = values[0]
    if merge == "list":
        return list(values)
    if len(values) == 1:
        return first
    if merge == "rows":
        return torch.cat(list(values), dim)
    if not isinstance(first, Tensor):
        return sum(values)
    if merge in ("max", "min"):
        return reduce(torch.maximum if merge == "max" else torch.minimum, values)
    if merge == "sum":
        # The length of a `bincount` depends on the data.
        stacked = pad_sequence(list(values), batch_first=True) if first.ndim == 1 else torch.stack(list(values))
        return _widened(stacked).sum(0).to(first.dtype)
    if len(set(rows)) == 1:
        return _widened(torch.stack(list(values))).mean(0).to(first.dtype)
    total = reduce(torch.add, (_widened(value) * count for value, count in zip(values, rows)))
    return (total / sum(rows)).to(first.dtype)


def outline(nodes: Sequence[Node]) -> list[Any]:
    """What the formulas of two microbatches or replicas must share for their parts to be merged."""
    return [
        getattr(node.function, "__name__", "") if isinstance(node, Op) else getattr(node, "merge", None)
        for node in nodes
    ]
