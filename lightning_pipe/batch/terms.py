"""Records how a step computes its loss and logged values from sums and means over rows, to combine them over replicas.

The captured graph cannot tell: a count of labels is a constant in it, and a model with one stage is not captured.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.compat import internals

_MOST_TERMS = 256  # in one formula
_IGNORED_LABEL = -100  # torch's default
_COUNTED_LOSSES = ("cross_entropy", "nll_loss", "linear_cross_entropy")

PRODUCTS = frozenset({"mul", "rmul", "imul", "multiply"})
QUOTIENTS = frozenset({"div", "idiv", "truediv", "itruediv", "divide", "true_divide"})
SUMS = frozenset({"add", "radd", "iadd", "sub", "rsub", "isub", "subtract"})
_INVERSES = frozenset({"reciprocal", "rdiv", "rtruediv"})


class Reduction(Enum):
    """How a scalar reduces a batch's rows, such as by sum or mean, which says how to combine it over the replicas."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    UNKNOWN = "unknown"  # it depends on the batch in some other way
    CONSTANT = "constant"  # it does not depend on the batch: a number, a weight or a penalty


_REDUCTIONS = {
    "sum": Reduction.SUM, "nansum": Reduction.SUM, "count_nonzero": Reduction.SUM, "mean": Reduction.MEAN,
    "max": Reduction.MAX, "amax": Reduction.MAX, "min": Reduction.MIN, "amin": Reduction.MIN,
}  # fmt: skip


class Source(Flag):
    """Flags for what a tensor in a step was computed from, such as the batch or a collective call."""

    NOTHING = 0
    BATCH = auto()
    ROWS = auto()  # it still has the batch dimension
    COUNT = auto()  # it has been divided by a sum over the batch, so its own sum is a mean
    REPLICAS = auto()  # a collective call


_OF_ROWS = Source.BATCH | Source.ROWS


@dataclass(eq=False)
class Term:
    """A node in the recorded expression of a scalar such as the loss.

    It is a reduction over rows, a constant, or a `function` of other terms.
    """

    value: Any
    reduction: Reduction | None = None
    count: int | Tensor = 1  # of the elements in a mean
    function: Callable[..., Tensor] | None = None
    arguments: Any = ()  # positional and keyword, with terms in place of the operands
    operands: tuple["Term", ...] = ()
    size: int = 1

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def degree(self) -> int:
        """How the scalar grows with the batch size, as an exponent: 1 for a sum over rows, and 0 for a mean."""
        degrees = [each.degree for each in self.operands]
        if not degrees:
            return int(self.reduction is Reduction.SUM)
        if self.name in PRODUCTS:
            return sum(degrees)
        if self.name in QUOTIENTS:
            return degrees[0] - (degrees[-1] or degrees[0] > 0)
        return -degrees[0] if self.name in _INVERSES else max(degrees)


def name_of(function: Any) -> str:
    """A torch function's name without underscores at its ends, so that `add`, `add_` and `__add__` are the same."""
    return getattr(function, "__name__", "").strip("_")


def is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__") or name[-1:] == "_" != name[-2:-1]


class Terms(TorchFunctionMode):
    """A torch function mode that records how a step computes its loss and logged values from sums and means over rows.

    That is needed to combine them over replicas. If the step itself calls `loss.backward()`, the loss is first replaced
    by `on_backward(loss)`, which reweights it.
    """

    def __init__(self, batch: Iterable[Tensor], on_backward: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self._on_backward = on_backward
        self._sources = WeakIdKeyDictionary(dict.fromkeys(batch, _OF_ROWS))
        self._terms = WeakIdKeyDictionary()
        self._numbers: dict[int, tuple[float, Term]] = {}  # that `item` has returned

    def clear(self) -> None:
        """Forget how the step computed its loss and logged values from sums and means, to free the tensors."""
        self._terms.clear()
        self._sources.clear()
        self._numbers.clear()

    def source(self, tensor: Tensor) -> Source:
        """Flags for whether a tensor comes from the batch or a collective call, and still has the batch dimension.

        Operations inside a unit are not recorded, so its output is assumed to come from the batch and to have rows.
        """
        if (found := self._sources.get(tensor)) is not None:
            return found
        is_computed = type(tensor) is Deferred or (tensor.requires_grad and not isinstance(tensor, nn.Parameter))
        return _OF_ROWS if is_computed else Source.NOTHING

    def term(self, value: Any) -> Term:
        if not isinstance(value, Tensor):
            return self._numbers[id(value)][1] if id(value) in self._numbers else Term(value, Reduction.CONSTANT)
        term = self._terms.get(value)
        if term is not None and term.value.requires_grad == value.requires_grad:  # or an autograd function made it
            return term
        if Source.BATCH not in self.source(value):
            return Term(value, Reduction.CONSTANT)
        term = self._terms[value] = Term(value.clone(), Reduction.UNKNOWN)
        return term

    def note_collective(self, items: Any) -> None:
        """Record that the tensors in `items` have passed through a collective call that the script made.

        A loss built on them is taken to be weighted for DDP already, and is not reweighted by the replicas' row counts.
        """
        for each in internals.leaves(items):
            if isinstance(each, Tensor):
                self._terms.pop(each, None)
                self._sources[each] = self.source(each) | Source.REPLICAS

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (name := name_of(func)) == "get":
            return func(*args, **kwargs)
        if func is Tensor.backward and self._on_backward is not None:
            return func(self._on_backward(args[0]), *args[1:], **kwargs)
        before = None
        if args and isinstance(args[0], Tensor) and is_in_place(func):
            with internals.without_overrides():
                before = self._before_write(args[0])
        result = func(*args, **kwargs)
        with internals.without_overrides():
            if getattr(func, "__module__", None) == torch.distributed.distributed_c10d.__name__:
                self.note_collective((args, kwargs))
            elif name in ("register_hook", "retain_grad"):  # the gradient has to pass this very tensor
                self._terms.update({args[0]: Term(args[0], Reduction.UNKNOWN)} if not args[0].ndim else {})
            elif type(result) is float and name in ("item", "float") and Source.BATCH in self.source(args[0]):
                self._numbers[id(result)] = result, self.term(args[0])
            elif isinstance(result, (Tensor, tuple, list)) or name == "setitem":
                self._note(func, args, kwargs, args[0] if name == "setitem" else result, before)
        return result

    def _before_write(self, tensor: Tensor) -> Term | None:
        if tensor.ndim or not _is_plain(tensor):
            return self._terms.get(tensor)
        term = self.term(tensor)
        return Term(tensor.clone(), Reduction.CONSTANT) if term.reduction is Reduction.CONSTANT else term

    def _note(self, func: Any, args: tuple, kwargs: dict[str, Any], result: Any, before: Term | None) -> None:
        results, ins = _tensors([result]), _tensors([*args, *kwargs.values()])
        if not results:
            return
        name, source = name_of(func), Source.NOTHING
        for each in ins:
            source |= self.source(each)
        term = None
        if isinstance(result, Tensor) and _is_plain(result) and Source.BATCH in source and name != "setitem":
            if all(not each.ndim or each in self._terms or Source.BATCH not in self.source(each) for each in ins):
                term = self._operation(func, args, kwargs, result, before)
            elif not result.ndim and Source.ROWS in source and Source.COUNT not in source:
                term = _reduction(func, args, kwargs, result)
        if name in QUOTIENTS and len(ins) == 2 and ins[1] in self._terms and self._terms[ins[1]].degree > 0:
            source |= Source.COUNT
        for each in results:
            self._terms.pop(each, None)
            is_reduced = not each.ndim or (name in _REDUCTIONS and _reduces_first_dimension(args, kwargs))
            self._sources[each] = source & ~(Source.ROWS | Source.COUNT) if is_reduced else source
        if term is not None:
            self._terms[result] = term

    def _operation(
        self, func: Any, args: tuple, kwargs: dict[str, Any], result: Tensor, before: Term | None
    ) -> Term | None:
        if result.numel() > _MOST_TERMS:
            return None
        operands: list[Term] = []

        def operand(value: Any) -> Term:
            operands.append(before if before is not None and value is args[0] else self.term(value))
            if operands[-1].value is value and type(value) is Tensor and not value.requires_grad:
                operands[-1] = Term(value.clone(), Reduction.CONSTANT)  # it may change before the step is logged
            return operands[-1]

        kinds = (Tensor, int, float) if name_of(func) in PRODUCTS | QUOTIENTS | SUMS else (Tensor,)
        arguments = internals.map_only(kinds, operand, args), internals.map_only(Tensor, operand, kwargs)
        if (size := 1 + sum(each.size for each in operands)) > _MOST_TERMS:
            return None
        return Term(result.clone(), None, 1, func, arguments, tuple(operands), size)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Deferred) and tensor.layout is torch.strided and not tensor.is_complex()


def _tensors(items: Iterable[Any]) -> list[Tensor]:
    nested = (item if isinstance(item, (tuple, list)) else (item,) for item in items)
    return [each for item in nested for each in item if isinstance(each, Tensor)]


def _reduces_first_dimension(args: tuple, kwargs: dict[str, Any]) -> bool:
    dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    if isinstance(dims, Tensor) or not args:
        return False
    dims = dims if isinstance(dims, (tuple, list)) else [dims]
    return any(dim in (0, -args[0].ndim, None) for dim in dims)


def _reduction(func: Any, args: tuple, kwargs: dict[str, Any], result: Tensor) -> Term | None:
    """The record of a torch call that reduces a batch's rows to a scalar: its result, its kind and a mean's count.

    It knows sums, means, maxima, minima and loss functions, and returns None for other calls.
    """
    name, first = name_of(func), _tensors([*args, *kwargs.values()])[0]
    if name in _REDUCTIONS:
        return Term(result.clone(), _REDUCTIONS[name], first.numel())
    kind = kwargs.get("reduction") if name != "ctc_loss" or kwargs.get("reduction") == "sum" else None
    if kind == "sum":
        return Term(result.clone(), Reduction.SUM)
    if kind == "mean" and name in _COUNTED_LOSSES:
        return Term(result.clone(), Reduction.MEAN, _counted_labels(_signature(func).bind(*args, **kwargs).arguments))
    if kind in ("mean", "batchmean"):
        return Term(result.clone(), Reduction.MEAN, first.numel() if kind == "mean" else len(first))
    return None


_signature = cache(inspect.signature)


def _counted_labels(arguments: dict[str, Any]) -> int | Tensor:
    labels, weight, ignored = arguments["target"], arguments.get("weight"), arguments.get("ignore_index")
    if labels.is_floating_point():
        return labels.numel()
    counted = labels != (_IGNORED_LABEL if ignored is None else ignored)
    return counted.sum() if weight is None else (weight.detach()[labels * counted] * counted).sum(dtype=torch.float32)
