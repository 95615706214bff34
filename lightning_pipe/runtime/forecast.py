"""Predicts a step's loss from earlier batches, so that the pass for a read such as `loss.item()` can run backward."""

from collections.abc import Collection, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pipe.capture.capture import compute, is_computable
from lightning_pipe.capture.recorder import Recorder
from lightning_pipe.graph.ir import Node, Value
from lightning_pipe.graph.linear import LinearTail
from lightning_pipe.graph.primitives import Scatter
from lightning_pipe.graph.rules import RESHAPES

_LONGEST_ENDING = 256  # operations
_MOST_REMEMBERED = 1024
_SCALINGS = RESHAPES | {"mul", "div", "neg", "clone", "alias", "_to_copy", "add", "sub", "mean", "sum"}
_MOST_LOST, _PAUSE = 2, 16  # after so many wrong guesses in a row, so many batches go without one


class Guess(NamedTuple):
    """A value that is expected to become the step's loss, with the weights' gradients that were computed from it."""

    root: Value
    gradients: list[Tensor | None]
    may_rescale: bool

    def covers(self, roots: Sequence[Value]) -> bool:
        """Whether the step's real loss, `roots`, is the predicted one, or that scaled or shifted.

        If so, the gradients that were computed in advance from the predicted loss can be used.
        """
        if len(roots) != 1:
            return False
        return roots[0] is self.root or (
            self.may_rescale and any(self.root in each.ins for each in scalings_of(roots[0]))
        )

    def factor(self, loss: Value, gradient: Tensor, guessed_gradient: Tensor) -> Tensor:
        """The factor from the guessed loss's gradients to those of the real `loss`: 0.5 if that is `guess / 2`.

        `gradient` and `guessed_gradient` are the gradients from which their backward passes start.
        """
        base = self.root
        nodes = [each for each in scalings_of(loss) if base.node is not None and each.order > base.node.order][::-1]
        known = [each for node in nodes for each in node.ins if not each.grad]
        gradients = LinearTail([base], nodes).term_gradients({loss: gradient}, dict(zip(known, compute(known))))
        factor = gradients[base].reshape(()).float() / guessed_gradient.reshape(()).float()
        return factor.nan_to_num(0, 0, 0)  # a mean over no labels divides by 0, and has no gradient


class Forecast:
    """Predicts from earlier batches which value will be a step's loss, and what else the step will read.

    There is one for each kind of step. Values are remembered by their keys, which do not depend on shapes.
    """

    def __init__(self) -> None:
        self._ending: dict[int, tuple[Any, ...]] = {}  # the operations after the last call, by their first result
        self._loss: int | None = None
        self._read: set[int] = set()
        self._lost = 0

    def extend(self, recorder: Recorder) -> tuple[Value | None, list[Value]]:
        """Record in advance the operations that followed in earlier batches, such as the loss after a read of logits.

        Returns the likely loss, and the values that are likely to be read. Operations that need a constant, such as
        labels, are left out, since this batch's is not known yet.
        """
        table = {each.key: each for node in recorder.nodes for each in node.outs}
        for key, (op, tree, grad, numbers, keys) in self._ending.items():
            ins = [table[each] for each in keys if each in table]
            if key not in table and len(ins) == len(keys):
                try:
                    form = recorder.shapes.form(op, tree, tuple(each.spec for each in ins), numbers)
                except (RuntimeError, IndexError, ValueError):  # it was made for other shapes
                    continue
                if form is not None and not form.is_random:
                    table |= {each.key: each for each in recorder.add(form, ins, grad, None, numbers).outs}
        loss = None if self._lost >= _MOST_LOST or self._loss is None else table.get(self._loss)
        return loss, [value for key, value in table.items() if key in self._read]

    def learn(self, nodes: Sequence[Node], loss: Value | None, read: Collection[Value], first_read: int | None) -> None:
        """At a step's end, remember its loss, its reads and its last operations, to predict them in the next batch.

        `first_read` is the position in the graph at which the step first read a value.
        """
        self._loss = self._loss if loss is None else loss.key
        ending = list(takewhile(lambda node: node.call is None, islice(reversed(nodes), _LONGEST_ENDING)))[::-1]
        if len(self._ending) > _MOST_REMEMBERED:
            self._ending, self._read = {}, set()
        unforeseen: set[Node] = set()
        for node in ending:
            if isinstance(node.form.op, Scatter) or any(
                each.node is None or each.node in unforeseen for each in node.ins
            ):
                unforeseen.update([node] if first_read is not None and node.order > first_read else ())
            elif node.outs:
                keys = [each.key for each in node.ins]
                self._ending[node.outs[0].key] = node.form.op, node.form.tree, node.grad, node.numbers, keys
        if first_read is not None:
            wanted = [*read, *(each for node in unforeseen for each in node.ins)]
            self._read |= {each.key for each in wanted if each.node is not None and each.node not in unforeseen}

    def note(self, was_right: bool | None) -> None:
        """Record whether this step's loss was predicted. After two misses in a row, prediction pauses for a while.

        `was_right` is None if nothing was predicted.
        """
        if was_right is not None:
            self._lost = 0 if was_right else self._lost + 1
        elif self._lost >= _MOST_LOST:
            self._lost = self._lost + 1 if self._lost < _MOST_LOST + _PAUSE else _MOST_LOST - 1


def scalings_of(loss: Value) -> list[Node]:
    """The last nodes before a loss that only scale or shift a scalar, such as `loss / 2`. The latest comes first."""
    nodes = []
    while (node := loss.node) is not None and node.form.name in _SCALINGS and not loss.hooks:
        learning = [each for each in node.ins if each.grad]
        is_scalar = len(learning) == 1 and all(size == 1 for size in learning[0].spec.shape)
        if not is_scalar or (node.form.name == "div" and node.ins[0] is not learning[0]):
            break
        if not all(each.is_constant or is_computable(each) for each in node.ins if not each.grad):
            break
        nodes.append(node)
        loss = learning[0]
    return nodes
