"""Finds the shapes of a torch call's results and which are views of its arguments, also for weights without data."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pipe.compat import internals
from lightning_pipe.weights.remote import CONVERTING, TensorMeta, converted_metadata

ALIASING = frozenset({"data", "detach"})
_BY_ELEMENT = ALIASING | CONVERTING | {
    "clone", "contiguous", "float", "double", "half", "bfloat16", "copy", "zero", "fill", "zeros_like", "ones_like",
    "empty_like", "full_like", "rsub", "rdiv", "truediv", "rtruediv", "rmul", "radd", "iadd", "isub", "imul", "idiv",
}  # fmt: skip


class InferredResult(NamedTuple):
    """One result of an operation: its metadata, and the argument that it is a view of, if any."""

    metadata: TensorMeta
    base: int | None  # the given tensor whose memory it shows
    is_base: bool = False


def results_of(result: Any) -> Sequence[Tensor]:
    """A call's result as a sequence of tensors. Empty unless it is a tensor, or a list or tuple of only tensors."""
    results = result if type(result) in (tuple, list) else (result,)
    return results if all(isinstance(each, Tensor) for each in results) else ()


def outcome_of(result: Tensor, given: Sequence[Tensor], device: torch.device | None = None) -> InferredResult:
    metadata = TensorMeta.of(result, device)
    for position, tensor in enumerate(given):
        if result is tensor or (metadata.strides is not None and internals.shares_storage(result, tensor)):
            return InferredResult(metadata, position, result is tensor)
    return InferredResult(metadata, None)


def is_copy(metadata: TensorMeta, tracked: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether a result is as large as the weights that it comes from, like `weight * 2` and unlike `weight.norm()`.

    Such a result stays on the holder, as a dependent.
    """
    largest, size = max(tracked, key=Tensor.numel), torch.Size(metadata.shape).numel()
    extra = max((each.numel() for each in others), default=1)
    return extra < largest.numel() and (metadata.shape == largest.shape or (size > largest.numel() and extra == 1))


@cache
def is_by_element(name: str) -> bool:
    stem = name.strip("_")
    overloads = getattr(torch.ops.aten, stem, None)
    tags = [getattr(overloads, each).tags for each in overloads.overloads()] if hasattr(overloads, "overloads") else []  # type: ignore[union-attr]
    return stem in _BY_ELEMENT or any(torch.Tag.pointwise in each for each in tags)


def infer_outcomes(
    function: Any, name: str, args: tuple, kwargs: dict[str, Any]
) -> tuple[type | None, list[InferredResult]]:
    """Infer the shapes of a call's results, and which are views, by running it on meta tensors.

    Returns the result's class if it is a sequence, and the list of results, which is empty if they depend on data.
    """
    if name in CONVERTING:
        before = TensorMeta.of(args[0])
        metadata = converted_metadata(before, name, args[1:], kwargs)
        return None, [
            InferredResult(metadata, 0, True)
            if metadata == before and not kwargs.get("copy")
            else InferredResult(metadata, None)
        ]
    try:
        return _infer_cached(function, _frozen(args), _frozen(tuple(kwargs.items())))
    except TypeError:  # an argument that cannot be hashed
        return None, []


class _Slice(NamedTuple):
    """A hashable stand-in for a slice argument, for the key of the cache of calls' inferred result shapes."""

    bounds: tuple


class _Number(NamedTuple):
    """A number with its type, so that the cache of inferred shapes tells the arguments 1, 1.0 and True apart."""

    kind: type
    value: Any


def _frozen(item: Any) -> Any:
    if isinstance(item, Tensor):
        return TensorMeta.of(item)
    if isinstance(item, (tuple, list)):
        return (type(item) is list, *map(_frozen, item))
    if isinstance(item, slice):
        return _Slice(_frozen((item.start, item.stop, item.step)))
    return _Number(type(item), item) if isinstance(item, (float, bool)) else item


def _thawed(item: Any, given: list[tuple[TensorMeta, Tensor]]) -> Any:
    if isinstance(item, TensorMeta):
        given.append((item, item.meta()))
        return given[-1][1]
    if isinstance(item, _Slice):
        return slice(*_thawed(item.bounds, given))
    if isinstance(item, _Number):
        return item.value
    if type(item) is tuple:
        return (list if item[0] else tuple)(_thawed(each, given) for each in item[1:])
    return item


@lru_cache(maxsize=4096)
def _infer_cached(function: Any, args: tuple, kwargs: tuple) -> tuple[type | None, list[InferredResult]]:
    given: list[tuple[TensorMeta, Tensor]] = []
    args, named = _thawed(args, given), dict(_thawed(kwargs, given))
    device = max((metadata for metadata, _ in given), key=lambda metadata: len(metadata.shape)).device
    if named.get("device") is not None:
        device, named["device"] = converted_metadata(given[0][0], "to", (named["device"],), {}).device, "meta"
    with suppress(Exception), internals.without_modes():  # if the call itself is wrong, making it says so
        result = function(*args, **named)
        if all(each.is_meta for each in results_of(result)):
            outcomes = [outcome_of(each, [meta for _, meta in given], device) for each in results_of(result)]
            return None if isinstance(result, Tensor) else type(result), outcomes
    return None, []
