"""Dividing an autograd graph between the two halves of a split backward.

Nodes that lead to a stage input form the *trunk*. The others lead only to weights, and each connected group of them
is a *branch*. A branch runs whole in one half or the other, so every weight, however often it is used, gets its full
gradient at once. A *fork* is a trunk node with an edge into a branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.autograd.graph import GradientEdge, Node

from lightning_pipe.runtime.backward import nodes

_Edges = tuple[tuple[Node | None, int], ...]


@dataclass(eq=False, slots=True)
class Branch:
    """Connected autograd nodes that lead only to weights, and the edges by which gradients enter them."""

    nodes: list[Node] = field(default_factory=list)
    leaves: list[Node] = field(default_factory=list)
    forks: list[tuple[Node, int, GradientEdge]] = field(default_factory=list)  # The fork, its output slot, the edge.
    roots: list[int] = field(default_factory=list)  # Positions among the roots of the backward pass.


@dataclass(slots=True)
class Halves:
    """How an autograd graph is divided for a split backward: which weight gradients wait for the second half.

    With no deferred branch, the first half is a plain backward.
    """

    inputs: list[Node]  # those that the roots lead to
    deferred: list[Branch] = field(default_factory=list)
    eager_leaves: list[Node] = field(default_factory=list)
    overwriting: set[Node] = field(default_factory=set)  # in either half


def plan_split(roots: Sequence[GradientEdge], inputs: Sequence[Node], shares_inputs: bool) -> Halves | None:
    """Choose the weight gradients that wait for the second half of a split backward.

    None if no root leads to one of the stage's `inputs`, so that the whole backward pass can wait. `shares_inputs` says
    that an earlier stage in this process might overwrite the inputs before then.
    """
    if not inputs:
        return None
    in_trunk, edges = _walk(roots, set(inputs))
    if not any(in_trunk[root.node] for root in roots):
        return None
    plan = Halves([node for node in inputs if node in in_trunk])
    if nodes.needs_whole_backward(edges):
        return plan
    plan.overwriting = nodes.overwriting(edges)
    # What a branch has saved itself, such as a detached activation, cannot be copied out of a kernel's reach.
    is_exposed = shares_inputs or any(in_trunk[node] for node in plan.overwriting)
    for branch in _branches(roots, in_trunk, edges):
        is_safe = not (is_exposed and any(map(nodes.saves_floats, branch.nodes)))
        if is_safe and _worth_deferring(branch) and _can_defer(branch):
            plan.deferred.append(branch)
        else:
            plan.eager_leaves += branch.leaves
    return plan


def _walk(roots: Sequence[GradientEdge], inputs: set[Node]) -> tuple[dict[Node, bool], dict[Node, _Edges]]:
    """Walk the autograd graph from `roots`. Returns whether each node leads to a stage input, and each node's edges.

    Children are listed before their parents.
    """
    in_trunk: dict[Node, bool] = {}
    edges: dict[Node, _Edges] = {}
    stack = [root.node for root in roots]
    while stack:
        node = stack.pop()
        if node in in_trunk:
            continue
        if node in inputs:
            in_trunk[node] = True
            continue
        if node not in edges:
            edges[node] = node.next_functions
            stack.append(node)
            for child, _ in edges[node]:
                if child is not None:
                    stack.append(child)
            continue
        in_trunk[node] = False
        for child, _ in edges[node]:
            if child is not None and in_trunk[child]:
                in_trunk[node] = True
                break
    return in_trunk, edges


def _branches(roots: Sequence[GradientEdge], in_trunk: dict[Node, bool], edges: dict[Node, _Edges]) -> list[Branch]:
    branch_of: dict[Node, Branch] = {}
    for node, is_trunk in in_trunk.items():
        if is_trunk:
            for slot, (child, number) in enumerate(edges.get(node, ())):
                if child is not None and child in branch_of:
                    branch_of[child].forks.append((node, slot, GradientEdge(child, number)))
            continue
        branch = None
        for child, _ in edges[node]:
            if child is not None:
                branch = branch_of[child] if branch is None else _merge(branch, branch_of[child], branch_of)
        if branch is None:
            branch = Branch([], [node], [], [])
        branch.nodes.append(node)
        branch_of[node] = branch
    for position, root in enumerate(roots):
        if root.node in branch_of:
            branch_of[root.node].roots.append(position)
    return list(dict.fromkeys(branch_of.values()))


def _merge(first: Branch, second: Branch, branch_of: dict[Node, Branch]) -> Branch:
    if first is second:
        return first
    small, large = (first, second) if len(first.nodes) < len(second.nodes) else (second, first)
    branch_of.update(dict.fromkeys(small.nodes, large))
    large.nodes += small.nodes
    large.leaves += small.leaves
    large.forks += small.forks
    return large


def _worth_deferring(branch: Branch) -> bool:
    # Norms and biases are not: their gradients cost little, and deferring them would keep more activations alive.
    for fork, slot, _ in branch.forks:
        if nodes.has_formula(fork, slot):
            return True
    return any(map(nodes.is_costly, branch.nodes))


def _can_defer(branch: Branch) -> bool:
    return all(nodes.is_custom(fork) or nodes.allow_second_read(fork) for fork, _, _ in branch.forks)
