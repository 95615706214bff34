"""Inspects single autograd nodes for the split backward, and computes their weight gradients separately."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from lightning_pipe.compat.autograd import CheckpointHolder, expected_shape, run_engine, saved, saved_tensor_fields
from lightning_pipe.compat.pytorch import grouped_mm, has_hidden_packing, is_packed

# A weight gradient that has not been computed: a function of the operands and of the node's incoming gradient.
WeightGradient = tuple[Callable[..., Tensor], list[Tensor]]

# Reentrant checkpoints refuse a partial backward. FSDP2 reduces a block's weight gradients and frees its weights as
# soon as the block's input gradient is done, so it would miss the deferred ones.
_NEEDS_WHOLE = re.compile(r"checkpoint|Register(Pre|Post)Backward", re.IGNORECASE)
# Nodes generated from torch's derivative formulas are pure and compute only the outputs asked for, except that
# fused attention and recurrent kernels always compute all of them.
_REPEATABLE = re.compile(r"(?!.*(Attention|Rnn|Lstm|Gru))\w+Backward\d+")


def is_custom(node: Node) -> bool:
    """Whether the node belongs to a Python `autograd.Function`, which a compiled block is too."""
    return issubclass(type(node), BackwardCFunction)


def overwriting(graph: Collection[Node]) -> set[Node]:
    """The autograd nodes of custom functions, whose kernels may overwrite their gradients or saved tensors."""
    kinds = set(filter(_is_foreign, set(map(type, graph))))
    return {node for node in graph if type(node) in kinds} if kinds else set()


def _is_foreign(kind: type) -> bool:
    return issubclass(kind, BackwardCFunction) or kind.__name__ == "CppFunction"


def needs_whole_backward(graph: Collection[Node]) -> bool:
    """Whether this autograd graph cannot be split in two halves, as when it has a reentrant checkpoint."""
    if has_hidden_packing(graph):
        return True
    kinds = set(map(type, graph))
    return any(issubclass(kind, BackwardCFunction) and _NEEDS_WHOLE.search(kind.__name__) for kind in kinds)


def saves_floats(node: Node) -> bool:
    """Whether a built-in autograd node has saved tensors other than indices, which a fused kernel might overwrite."""
    return _saves_floats(type(node))


@cache
def _saves_floats(kind: type) -> bool:
    return not (_is_foreign(kind) or kind.__name__.startswith("Embedding")) and bool(saved_tensor_fields(kind))


def is_costly(node: Node) -> bool:
    """Whether an autograd node, such as a matrix product's, is slow enough to defer in a split backward."""
    name = type(node).__name__
    return name in _FORMULAS or name.startswith("Embedding") or is_custom(node)


def has_formula(node: Node, slot: int) -> bool:
    """Whether this package has its own formula for an autograd node's gradient for its input `slot`.

    It has for matrix products and convolutions, so that a split backward can defer their weight gradients.
    """
    return slot in _FORMULAS.get(type(node).__name__, ())


def formula(node: Node, slot: int) -> WeightGradient:
    """A function and saved operands with which to compute an autograd node's gradient for its input `slot` later.

    The function takes the operands and then the incoming gradient, so the node itself can be freed.
    """
    return _FORMULAS[type(node).__name__][slot](node)


def is_checkpointed(node: Node) -> bool:
    """Whether an autograd node is inside an activation checkpoint, so that reading its saved tensors may recompute."""
    return any(is_packed(getattr(node, name)) for name in _saved_names(type(node)) or ())


def allow_second_read(node: Node) -> bool:
    """Let a built-in autograd node's saved tensors be read twice, for input and for weight gradients.

    Under an activation checkpoint they would be dropped at the first read. False if the node must not run twice.
    """
    names = _saved_names(type(node))
    if names is None:
        return False
    for name in names:
        field = getattr(node, name)
        for packed in field if isinstance(field, tuple) else (field,):
            if packed is None or not is_packed(packed):
                continue
            if not isinstance(packed.data, CheckpointHolder):
                return False  # An unknown hook may hand its tensor out only once, or pay for a transfer each time.
            packed.data.handles = _KeptHandles(packed.data.handles)
    return True


def compute_output(node: Any, grads: Sequence[Tensor | None], slot: int, edge: GradientEdge) -> Tensor | None:
    """Compute just one gradient of a built-in autograd node, number `slot`, without firing hooks or freeing tensors."""
    # A node computes an output if the running backward wants the node behind it. So call it from inside a backward
    # of one dummy leaf, which wants that node and cannot reach it.
    results: list[Any] = []
    dummy = torch.empty(0, device="cpu", requires_grad=True)
    dummy.register_hook(lambda _: results.append(node(*grads)))
    run_engine([dummy], [dummy.detach()], [dummy, edge])
    output = results.pop()[slot]
    if output is None or output.is_nested:
        return output
    # The engine would undo broadcasting later, but until then the gradient would be as large as an activation.
    shape = expected_shape(edge)
    return output if output.shape == shape else output.sum_to_size(shape)


class _KeptHandles(dict[Any, Any]):
    """Replaces an activation checkpoint's record of a recomputed tensor, so that backward can read the tensor twice.

    Torch would drop it at the first read. This keeps it until its autograd node is freed.
    """

    def __setitem__(self, key: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(key, handle)


@cache
def _saved_names(kind: type) -> tuple[str, ...] | None:
    """The attributes in which a type of autograd node saves tensors.

    None if a split backward must not run such a node twice, as for a custom function or fused attention.
    """
    if not _REPEATABLE.fullmatch(kind.__name__):
        return None
    return saved_tensor_fields(kind)


def _product(kernel: Callable[..., Tensor], left: str, right: str, of_left: bool, node: Any) -> WeightGradient:
    """A function and the saved operand with which to compute the gradient of one factor of a matrix product later.

    The autograd `node` saves the factors under the names `left` and `right`. `of_left` picks one; `kernel` multiplies.
    """
    own, other = (left, right) if of_left else (right, left)
    strides: Sequence[int] = saved(node, f"{own}_sym_strides", ())
    # The gradient is laid out like the weight, so that accumulating it needs no transposing copy.
    transposed = len(strides) > 1 and strides[-2] == 1 and strides[-1] == saved(node, f"{own}_sym_sizes")[-2]
    alpha = saved(node, "alpha", 1)
    multiply = partial(kernel, offs=saved(node, "offs")) if kernel is grouped_mm else kernel

    def compute(operand: Tensor, grad: Tensor) -> Tensor:
        if transposed and operand.layout == torch.strided:
            result = (multiply(operand, grad.mT) if of_left else multiply(grad.mT, operand)).mT
        else:
            operand = operand.transpose(-2, -1)
            result = multiply(grad, operand) if of_left else multiply(operand, grad)
        return result if alpha == 1 else result * alpha.conjugate()

    return compute, [saved(node, other).detach().conj()]


def _factors(
    kernel: Callable[..., Tensor], first_slot: int, left: str, right: str
) -> dict[int, Callable[[Any], WeightGradient]]:
    return {
        first_slot: partial(_product, kernel, left, right, True),
        first_slot + 1: partial(_product, kernel, left, right, False),
    }


def _convolution_weight(node: Any) -> WeightGradient:
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    settings = [saved(node, name) for name in names]
    weight = saved(node, "weight").detach()  # only for its shape and layout

    def compute(image: Tensor, grad: Tensor) -> Tensor:
        return torch.ops.aten.convolution_backward(grad, image, weight, None, *settings, (False, True, False))[1]

    return compute, [saved(node, "input").detach()]


def _convolution_bias(node: Any) -> WeightGradient:
    # Cheap in itself, but asked for the bias gradient, some kernels compute the weight gradient as well.
    return lambda grad: grad.sum([0, *range(2, grad.dim())]), []


_FORMULAS: dict[str, dict[int, Callable[[Any], WeightGradient]]] = {
    "MmBackward0": _factors(torch.mm, 0, "self", "mat2"),
    "BmmBackward0": _factors(torch.bmm, 0, "self", "mat2"),
    "GroupedMmBackward0": _factors(grouped_mm, 0, "self", "mat2"),
    "AddmmBackward0": _factors(torch.mm, 1, "mat1", "mat2"),
    "BaddbmmBackward0": _factors(torch.bmm, 1, "batch1", "batch2"),
    "ConvolutionBackward0": {1: _convolution_weight, 2: _convolution_bias},
}
