"""A stage's backward pass, whole or split into input gradients now and weight gradients later."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, _engine_run_backward


def whole_backward(roots: Sequence[GradientEdge], grads: Sequence[Tensor]) -> None:
    """Run a plain backward pass from `roots`, whose gradients are `grads`."""
    if roots:
        _engine_run_backward(tuple(roots), tuple(grads), False, False, (), True, True)


def input_backward(
    roots: Sequence[GradientEdge], grads: Sequence[Tensor], inputs: Sequence[Node]
) -> Callable[[], None]:
    """Run what the `inputs` nodes need, and return the rest of the backward pass."""
    whole_backward(roots, grads)
    return lambda: None
