"""Describes a torch function before it runs: whether it only asks for metadata, draws at random, or writes."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

_SHAPE_QUERIES = frozenset({
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "element_size", "itemsize",
    "nbytes", "is_floating_point", "is_complex", "is_signed", "is_nested", "is_quantized", "is_mkldnn", "__hash__",
})  # fmt: skip
_DEVICE_QUERIES = frozenset({"device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla"})
# Written in Python, so that aten has no tag for them.
_RANDOM_FUNCTIONS = frozenset({
    "dropout1d", "dropout2d", "dropout3d", "gumbel_softmax", "multi_head_attention_forward", "kaiming_uniform_",
    "fractional_max_pool2d", "fractional_max_pool3d", "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d_with_indices", "svd_lowrank", "pca_lowrank",
})  # fmt: skip
_WRITING_OPERATORS = frozenset({
    "__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__ipow__", "__imod__",
    "__ifloordiv__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__",
})  # fmt: skip
FREEZING = frozenset({"requires_grad_", "requires_grad="})


class Operation(NamedTuple):
    name: str
    asks_shape: bool = False
    asks_device: bool = False
    random: bool = False
    writes_first_argument: bool = False


def describe(function: Any) -> Operation:
    name = getattr(function, "__name__", "function")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
    elif name == "__set__":
        return Operation(f"{function.__self__.__name__}=", writes_first_argument=True)
    return _describe(name)


@cache
def _describe(name: str) -> Operation:
    stem = name.partition(".")[0]
    is_random = stem in _RANDOM_FUNCTIONS or _is_tagged_random(stem)
    writes = stem in _WRITING_OPERATORS or (stem.endswith("_") and not stem.endswith("__"))
    return Operation(name, name in _SHAPE_QUERIES, name in _DEVICE_QUERIES, is_random, writes)


def _is_tagged_random(name: str) -> bool:
    overloads = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if overloads is None or not hasattr(overloads, "overloads"):
        return False
    return any(torch.Tag.nondeterministic_seeded in getattr(overloads, each).tags for each in overloads.overloads())


def declared_writes(operation: Operation, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a torch call changes in place, such as `out=` or batch norm's running statistics."""
    if operation.writes_first_argument or (kwargs and kwargs.get("inplace")):
        return list(args[:1]) or [kwargs.get("tensor")]
    if operation.name == "batch_norm" and kwargs.get("training"):
        return list(args[1:3])
    if operation.name == "instance_norm" and kwargs.get("use_input_stats"):
        return [kwargs.get("running_mean"), kwargs.get("running_var")]
    return [kwargs["out"]] if "out" in kwargs else []


def foreach_subset(args: tuple, indices: Sequence[int]) -> tuple:
    """The arguments of a `torch._foreach_*` call, with each list reduced to the items at these indices."""
    return tuple([each[index] for index in indices] if isinstance(each, (list, tuple)) else each for each in args)
