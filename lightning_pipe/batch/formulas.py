"""Combines the replicas' sums and means into the loss and gradient that one device would get for all their rows."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.batch.terms import PRODUCTS, QUOTIENTS, SUMS, Reduction, Term, is_in_place
from lightning_pipe.compat import internals

Scalar = Any  # a number, or a tensor without dimensions

_LINEAR = SUMS | {
    "neg", "clone", "contiguous", "float", "double", "half", "bfloat16", "view", "reshape", "squeeze", "unsqueeze",
    "flatten", "stack", "hstack", "cat", "getitem", "sum", "mean", "to", "type", "cpu", "cuda",
}  # fmt: skip


class Formula:
    """A loss or logged value as an expression of sums and means over rows, such as `errors.sum() / mask.sum()`.

    `scalars` are this replica's sums, means and counts, to send to the others; for a loss, only those that its gradient
    needs. `outline` is the expression's structure, which must be the same on all replicas.
    """

    def __init__(self, term: Term, is_loss: bool) -> None:
        self.term, self.scalars = term, list[Scalar]()
        self.factors: list[int] = []  # the constants among the scalars that multiply something
        self.is_understood = True  # all its reductions are known
        self._indices: dict[tuple[Term, str], int] = {}
        self.outline = self._visit(term, needs_value=not is_loss)

    def _visit(self, term: Term, needs_value: bool) -> Hashable:
        if term.reduction is not None:
            self.is_understood &= term.reduction is not Reduction.UNKNOWN
            is_exchanged = needs_value and (term.reduction is not Reduction.CONSTANT or _may_differ(term.value))
            count = self._index(term, "count") if term.reduction is Reduction.MEAN else None
            return term.reduction.value, count, self._index(term, "value") if is_exchanged else None
        linear = term.operands if needs_value else _linear_operands(term)
        outlines = [self._visit(each, needs_value or each not in linear) for each in term.operands if linear]
        if term.name in PRODUCTS:
            constants = (each for each in term.operands if each.reduction is Reduction.CONSTANT)
            self.factors += [self._indices[each, "value"] for each in constants if (each, "value") in self._indices]
        return term.name, *outlines

    def _index(self, term: Term, field: str) -> int:
        if (term, field) not in self._indices:
            self._indices[term, field] = len(self.scalars)
            self.scalars.append(getattr(term, field))
        return self._indices[term, field]

    def column(self, term: Term, field: str, scalars: Sequence[Sequence[Scalar]]) -> list[Scalar] | None:
        index = self._indices.get((term, field))
        return None if index is None else [each[index] for each in scalars]


class JoinedBatch:
    """Evaluates a loss or logged value for all replicas' rows together, from the sums and means of each replica."""

    def __init__(self, formula: Formula, scalars: Sequence[Sequence[Scalar]], shares: Sequence[float]) -> None:
        self._formula, self._scalars, self._shares = formula, scalars, shares

    def value(self, term: Term) -> Any:
        """The value that a step's scalar, given by its recorded expression, would have for all replicas' rows."""
        if term.reduction is None:
            return self._apply(term, self.value)
        if (values := self._formula.column(term, "value", self._scalars)) is None:
            return term.value
        if not isinstance(term.value, Tensor):
            return values[0] if len(set(values)) == 1 else sum(values) / len(values)
        joined = torch.as_tensor(combine(term.reduction.value, values, self._weights(term)))
        is_whole = term.reduction in (Reduction.SUM, Reduction.MAX, Reduction.MIN) or term.value.dtype is torch.bool
        is_kept = is_whole and not term.value.is_floating_point()
        return joined.to(term.value.device, term.value.dtype if is_kept else _wide(term.value))

    def contribution(self, term: Term, replica: int, needs_value: bool = False) -> Any:
        """One replica's share of the loss `term` over all replicas' rows. The shares' gradients add up to the true one.

        Only the gradient is sure to be right: a mean over no tokens stays NaN. With `needs_value` that becomes 0, as is
        needed where a learned factor multiplies it.
        """
        if term.reduction is Reduction.SUM:
            return term.value
        if linear := _linear_operands(term):
            needs_value |= any(_learns(each) for each in term.operands if each not in linear)
            return self._apply(
                term, lambda each: self.contribution(each, replica, needs_value) if each in linear else self.value(each)
            )
        value, weights = term.value, self._weights(term)
        if not isinstance(value, Tensor):
            return value * weights[replica] / sum(weights)
        if any(isinstance(each, Tensor) for each in weights):
            weight = (weights[replica] / sum(weights)).to(value.device, _wide(value))
            return (torch.where(weight > 0, value, 0) if needs_value else value) * weight  # an empty mean is NaN
        return value * (weights[replica] / (sum(weights) or 1))

    def _weights(self, term: Term) -> Sequence[Scalar]:
        if term.reduction is Reduction.CONSTANT:
            return [1] * len(self._shares)
        return self._formula.column(term, "count", self._scalars) or self._shares

    def _apply(self, term: Term, operand: Callable[[Term], Any]) -> Tensor:
        assert term.function is not None
        args, kwargs = internals.map_only(Term, operand, term.arguments)
        if is_in_place(term.function):
            args = args[0].clone(), *args[1:]
        result = term.function(*args, **kwargs)
        # What a sum is divided by is taken for a count, such as `len(x)`, and so is added up too.
        if term.name in QUOTIENTS and term.operands[0].degree > 0 and term.operands[-1].degree == 0:
            return result / len(self._shares)
        return result


def combine(reduction: str, values: Sequence[Scalar], weights: Sequence[Scalar]) -> Scalar:
    """Combine the scalars of several replicas or parts by "sum", "max" or "min", or else by their weighted mean.

    A mean leaves out values of weight zero, which may be NaN.
    """
    if len(values) == 1:
        return values[0]
    device = next((each.device for each in (*values, *weights) if isinstance(each, Tensor)), None)
    stacked = stack_scalars(values, device)
    if reduction in ("sum", "max", "min"):
        return getattr(torch, reduction)(stacked)
    counts = stack_scalars(weights, device)
    counts = counts + (counts.sum() == 0)
    return torch.where(counts > 0, stacked * counts, 0).sum() / counts.sum()


def stack_scalars(scalars: Sequence[Scalar], device: torch.device | None) -> Tensor:
    """Stack numbers and scalar tensors in float64, which holds any count, without making the host wait."""
    return torch.stack([
        each.detach().reshape(()).to(device, torch.float64) if isinstance(each, Tensor)
        else torch.full((), float(each), dtype=torch.float64, device=device)
        for each in scalars
    ])  # fmt: skip


def _linear_operands(term: Term) -> Sequence[Term]:
    """The operands in which one operation of a loss is linear, so that each replica can differentiate its own share.

    They are both in `a + b`, `a` in `a / count`, and none in `a.sqrt()`.
    """
    if term.reduction is not None or not term.value.requires_grad:
        return ()
    if term.name in _LINEAR:
        return term.operands if term.name in SUMS or all(map(_is_float, term.operands)) else ()
    learning = [each for each in term.operands if each.reduction is not Reduction.CONSTANT and _learns(each)]
    is_quotient = term.name in QUOTIENTS and learning == [term.operands[0]] and not term.arguments[1]
    return learning if is_quotient or (term.name in PRODUCTS and len(learning) == 1) else ()


def _learns(term: Term) -> bool:
    return isinstance(term.value, Tensor) and term.value.requires_grad


def _is_float(term: Term) -> bool:
    return term.value.is_floating_point()


def _may_differ(value: Any) -> bool:
    """Whether a constant in a loss may differ between replicas, so that they must exchange its values.

    That is any number or scalar tensor that needs no gradient.
    """
    return not isinstance(value, Tensor) or not (value.ndim or value.requires_grad)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
