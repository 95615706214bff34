"""Finds whether a loss is linear in the microbatches' terms. Each one's backward pass can then begin at once."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pipe.graph.batching import Cut
from lightning_pipe.graph.evaluate import evaluate
from lightning_pipe.graph.ir import Node, Value, ancestors
from lightning_pipe.graph.rules import RESHAPES, Partial, arguments

_LINEAR = RESHAPES | {
    "add", "sub", "rsub", "to", "neg", "sum", "mean", "stack", "cat", "select", "slice", "clone", "alias", "_to_copy",
    "copy", "expand", "unbind", "scatter_view", "strided", "strided_rows", "as_strided", "permute", "t", "transpose",
    "diagonal", "fill", "flip", "tril", "triu",
}  # fmt: skip


class LinearTail(NamedTuple):
    """The nodes that turn the microbatches' terms into the loss, where that is linear, as a sum or a scaling is."""

    terms: list[Value]
    nodes: list[Node]

    def term_gradients(self, seeds: Mapping[Value, Tensor], constants: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        """The gradient of the loss for each term, found before the terms are computed, since the tail is linear.

        `seeds` has the gradient from which each loss's backward pass starts, and `constants` the tail's constant
        tensors.
        """
        if not self.nodes:
            return {each: seeds[each] for each in self.terms}
        inner = {each for node in self.nodes for each in node.outs}
        outer = {each for node in self.nodes for each in node.ins if each not in inner}
        known = {each: constants[each] if each in constants else each.spec.empty().zero_() for each in outer}
        terms = [known[each].requires_grad_() for each in self.terms if each in known]
        with torch.enable_grad():
            evaluate(self.nodes, known)
        roots = [each for each in seeds if each in inner]
        found = torch.autograd.grad([known[each] for each in roots], terms, [seeds[each] for each in roots])
        gradients = dict(zip([each for each in self.terms if each in known], found))
        return gradients | {each: seeds[each] + gradients.get(each, 0) for each in self.terms if each in seeds}

    @property
    def constants(self) -> list[Value]:
        return [each for node in self.nodes for each in node.ins if each.is_constant and not each.grad]


def linear_tail(
    roots: Sequence[Value], learning: Collection[Value], phase: Collection[Node], cuts: Mapping[Node, Cut]
) -> LinearTail | Node:
    """The nodes from the last `phase` on microbatches to the losses, `roots`, if those are linear in its results.

    Otherwise, returns the node that prevents it. `learning` has the values that get a gradient, and `cuts` each node's
    batch dimensions.
    """
    later = ancestors(roots, lambda value: value.node in phase or value not in learning)
    dependent, terms, nodes = set[Value](), {each: None for each in roots if each.node in phase}, []
    for node in later:
        slots = [
            slot for slot, each in enumerate(node.ins) if each in learning and (each.node in phase or each in dependent)
        ]
        if not slots:
            continue
        sources = [node.ins[slot] for slot in slots if node.ins[slot].node in phase]
        if not _is_linear(node, slots) or not all(_is_a_term(each, cuts) for each in sources):
            return node
        terms |= dict.fromkeys(sources)
        dependent.update(node.outs)
        nodes.append(node)
    for value in (*terms, *dependent):
        if value.hooks and value.node is not None:
            return value.node
    return LinearTail(list(terms), nodes)


def _is_a_term(value: Value, cuts: Mapping[Node, Cut]) -> bool:
    assert value.node is not None
    return cuts[value.node].place_of(value) in (Partial.SUM, Partial.MEAN, None)


def _is_linear(node: Node, slots: list[int]) -> bool:
    """Whether the node is linear in its inputs at the indices `slots`, with a gradient that constants alone decide."""
    name, factors = node.form.name, [each for slot, each in enumerate(node.ins) if slot not in slots]
    if name in _LINEAR:
        return True
    if name == "where":
        return node.ins[0].is_constant
    if len(slots) > 1 or not all(each.is_constant and not each.grad for each in factors):
        return False
    return name in ("mul", "dot") or (name == "div" and slots == [0] and not arguments(node.form).get("rounding_mode"))
