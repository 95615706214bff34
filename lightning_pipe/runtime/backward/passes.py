"""A stage's backward pass, whole or split into input gradients now and weight gradients later.

The first half is one call of the autograd engine that leaves out the deferred branches (see `division.py`) and
frees saved tensors as it goes. Hooks on the forks keep what those branches need: for a matrix product or convolution
the incoming gradient and the other operand, and for any other node the finished gradient. The second half evaluates
the products and starts the engine at the branches. No node's hooks fire twice, and no graph is retained.

Two kinds of hook can tell the difference. One put on a fork itself (`grad_fn.register_hook`) sees None in place of a
deferred gradient, and a `register_multi_grad_hook` fires in each call of the engine that reaches one of its tensors.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from lightning_pipe.compat.autograd import run_engine
from lightning_pipe.compat.internals import version
from lightning_pipe.compat.pytorch import owners_of, shared_recomputation
from lightning_pipe.runtime.backward import nodes
from lightning_pipe.runtime.backward.division import Halves, plan_split
from lightning_pipe.runtime.backward.kept import BranchSeed, Kept

# The second half accumulates gradients once it has this many elements. Small ones then share a call of the engine,
# and large ones do not all exist at the same time.
_FLUSH_ELEMENTS = 1 << 16
_Keep = Callable[[BranchSeed], None]


def whole_backward(roots: Sequence[GradientEdge], grads: Sequence[Tensor]) -> None:
    """Run a plain backward pass from `roots`, whose gradients are `grads`."""
    if roots:
        run_engine(roots, grads)


def input_backward(
    roots: Sequence[GradientEdge], grads: Sequence[Tensor], inputs: Sequence[Node], shares_inputs: bool = False
) -> Callable[[], None]:
    """Run the first half of a split backward, for the gradients of `inputs`. Returns a function for the second half.

    Weight gradients that are cheap or inseparable are accumulated at once. Pass `shares_inputs` if `grads`, the inputs
    or their gradients may be overwritten between the halves: what the second half needs of them is then copied.
    """
    plan = plan_split(roots, inputs, shares_inputs)
    if plan is None:
        return partial(
            _second_half, [[BranchSeed(root, [grad]) for root, grad in zip(roots, grads)]], nullcontext(), []
        )
    if not plan.deferred:
        whole_backward(roots, grads)
        return lambda: None
    overwrites = [not plan.overwriting.isdisjoint(branch.nodes) for branch in plan.deferred]
    kept = Kept(overwrites)
    for number, branch in enumerate(plan.deferred):
        for i in branch.roots:
            kept.add(number, BranchSeed(roots[i], [grads[i]]))
    later = {i for branch in plan.deferred for i in branch.roots}
    now = [i for i in range(len(roots)) if i not in later]
    targets = [GradientEdge(node, 0) for node in (*plan.inputs, *plan.eager_leaves)]
    group = shared_recomputation()
    hooks = _watch_forks(plan, kept) + _prevent_aliasing(plan.eager_leaves)
    hooks += [node.register_prehook(kept.protect) for node in plan.overwriting]
    try:
        with group:
            run_engine([roots[i] for i in now], [grads[i] for i in now], targets)
    finally:
        for hook in hooks:
            hook.remove()  # A fork and its hook refer to each other.
    if shares_inputs or any(overwrites):
        kept.protect()
    return partial(_second_half, kept.seeds, group, owners_of(roots))


def _second_half(seeds: list[list[BranchSeed]], group: AbstractContextManager[Any], owners: list[GradientEdge]) -> None:
    """Compute the weight gradients that a split backward has put off, from `seeds`, the starting gradients by branch.

    `group` lets it reuse what checkpoints have recomputed in the first half, and `owners` keep the autograd graph
    alive. Both lists are emptied, to free their tensors.
    """
    edges: list[GradientEdge] = []
    grads: list[Tensor] = []
    elements = 0
    with group, torch.no_grad():
        while seeds:
            branch = seeds.pop()
            while branch:
                edges.append(branch[-1].edge)
                grads.append(branch.pop().gradient())
                elements += grads[-1].numel()
            if elements >= _FLUSH_ELEMENTS or not seeds:
                whole_backward(edges, grads)
                edges, grads, elements = [], [], 0
    owners.clear()


def _watch_forks(plan: Halves, kept: Kept) -> list[RemovableHandle]:
    """Hook the autograd nodes at which a branch leaves the trunk, so that they save what the second half will need."""
    hooks = []
    for number, branch in enumerate(plan.deferred):
        keep = partial(kept.add, number)
        for fork, slot, edge in branch.forks:
            if nodes.is_custom(fork):
                hooks.append(fork.register_hook(partial(_keep_output, slot, edge, keep)))
            elif not nodes.has_formula(fork, slot):
                hooks.append(fork.register_prehook(partial(_compute_output, fork, slot, edge, keep)))
            elif nodes.is_checkpointed(fork):
                hooks.append(fork.register_prehook(partial(_keep_recomputed, fork, slot, edge, keep)))
            else:
                # Reading the operands here is several times faster than between kernels, with cold caches.
                compute, operands = nodes.formula(fork, slot)
                hooks.append(fork.register_prehook(partial(_keep_incoming, BranchSeed(edge, operands, compute), keep)))
    return hooks


def _keep_incoming(seed: BranchSeed, keep: _Keep, grads: Sequence[Tensor]) -> None:
    if grads[0] is not None:
        seed.tensors.append(grads[0])
        seed.versions.append(version(grads[0]))
        keep(seed)


def _keep_recomputed(fork: Node, slot: int, edge: GradientEdge, keep: _Keep, grads: Sequence[Tensor]) -> None:
    compute, operands = nodes.formula(fork, slot)
    _keep_incoming(BranchSeed(edge, operands, compute), keep, grads)


def _compute_output(fork: Node, slot: int, edge: GradientEdge, keep: _Keep, grads: Sequence[Tensor]) -> None:
    output = nodes.compute_output(fork, grads, slot, edge)
    if output is not None:
        keep(BranchSeed(edge, [output]))


def _keep_output(slot: int, edge: GradientEdge, keep: _Keep, outputs: Sequence[Tensor], _: object) -> None:
    # A Python backward computes all its outputs, wanted or not.
    if outputs[slot] is not None:
        keep(BranchSeed(edge, [outputs[slot]]))


def _prevent_aliasing(leaves: Sequence[Node]) -> list[RemovableHandle]:
    """Hook these weights so that the first gradient that each gets in a split backward's first half is copied.

    Otherwise torch adopts it as `.grad` even if it is a view of a gradient kept for the second half, as in `linear(x) +
    table[None]`, and the next microbatch would add to the kept one.
    """
    fresh = [leaf for leaf in leaves if hasattr(leaf, "variable") and leaf.variable.grad is None]
    return [leaf.register_prehook(_copy) for leaf in fresh]


def _copy(grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(grad if grad is None else grad.clone() for grad in grads)
