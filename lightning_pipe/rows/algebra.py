"""What torch's operations mean for the rows of a batch, where the values of a few rows could mislead."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pipe.compat import internals
from lightning_pipe.rows.formulas import Merge

_MERGES: dict[str, Merge] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero", "bincount"), "sum"),
    **dict.fromkeys(("max", "amax", "any", internals.ANY_TRUE), "max"),
    **dict.fromkeys(("min", "amin", "all", internals.ALL_TRUE), "min"),
    "mean": "mean",
}  # fmt: skip
_REDUCTIONS: dict[Any, Merge] = {"sum": "sum", "mean": "mean", "batchmean": "mean"}
_CONTRACTIONS = frozenset({"dot", "matmul", "__matmul__", "mm", "mv", "einsum", "tensordot", "inner"})
# Linear in all their tensors together, in any one of them, and in the first.
_ADDING = frozenset({
    "add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "neg", "negative", "pos", "sum", "mean", "stack", "cat",
    "concat", "hstack", "setitem", "copy", "clone", "contiguous", "detach", "data", "to", "float", "double", "half",
    "bfloat16", "type", "cpu", "cuda", "view", "reshape", "flatten", "squeeze", "unsqueeze", "unbind", "t", "T",
})  # fmt: skip
_MULTIPLYING = frozenset({"mul", "rmul", "imul", "multiply", "dot", "matmul"})
_DIVIDING = frozenset({"div", "truediv", "itruediv", "idiv", "divide", "true_divide", "getitem"})
# These pick, reorder or compare along a dimension: its position among the arguments, and its default.
_ORDERING = {
    "sort": (1, -1), "argsort": (1, -1), "msort": (9, 0), "topk": (2, -1), "cummax": (1, 0), "cummin": (1, 0),
    "narrow": (1, 0), "split": (2, 0), "chunk": (2, 0), "tensor_split": (2, 0), "cumsum": (1, 0), "cumprod": (1, 0),
    "normalize": (2, 1),
}  # fmt: skip
# The shapes of their results depend on the data.
_DATA_SHAPED = frozenset({"unique", "unique_consecutive", "nonzero", "argwhere", internals.PACK_SEQUENCES})
HOST_READS = frozenset({
    "item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__complex__", "__array__", "equal",
    "__contains__", "allclose", "is_nonzero", "__format__", "__repr__", "__reduce_ex__", "__dlpack__", "register_hook",
})  # fmt: skip
SIZE_READS = frozenset({"shape", "size", "numel", "nelement", "__len__", "nbytes"})
LABEL_MEANS = (F.cross_entropy, F.nll_loss)


def merge_of(name: str, kwargs: dict[str, Any], results: int, adds: bool) -> Merge | None:
    """How the microbatches' results of a call that takes the rows away make up that of the batch."""
    if results != 1 or kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        return None
    if "reduction" in kwargs:
        # With weights, these divide by the weights' sum.
        is_weighted = name in ("mse_loss", "l1_loss", "huber_loss") and kwargs.get("weight") is not None
        return None if is_weighted and kwargs["reduction"] != "sum" else _REDUCTIONS.get(kwargs["reduction"])
    return _MERGES.get(name) or ("sum" if adds and name in _CONTRACTIONS else None)


def is_linear(name: str, kwargs: dict[str, Any], varying: Sequence[bool]) -> bool:
    """Whether a call is linear in those of its tensors that are `varying`, but for a constant."""
    stem = name.strip("_")
    if stem in _DIVIDING:
        return not any(varying[1:]) and kwargs.get("rounding_mode") is None
    if stem == "where":
        return len(varying) > 1 and not varying[0]
    return stem in _ADDING or (stem in _MULTIPLYING and sum(varying) == 1)


def shape_depends_on_data(name: str, args: tuple) -> bool:
    if name == "repeat_interleave":
        return len(args) != 3 or isinstance(args[1], Tensor)
    return name in _DATA_SHAPED or (name == "where" and len(args) == 1)


def picks_rows(name: str, args: tuple, kwargs: dict[str, Any], dim: int) -> bool:
    """Whether a call treats the rows along `dim` of its first argument by their position or their rank."""
    if name in ("__getitem__", "__setitem__"):
        index = _index_at(args[1], dim, args[0].ndim)
        return isinstance(index, slice) and index != slice(None)
    if name not in _ORDERING:
        return False
    position, default = _ORDERING[name]
    along = args[position] if position < len(args) else kwargs.get("dim", kwargs.get("axis", default))
    dims = along if isinstance(along, (tuple, list)) else [along]
    return any(not isinstance(each, int) or each % args[0].ndim == dim for each in dims)


def _index_at(index: Any, dim: int, ndim: int) -> Any:
    """The part of an index that applies to this dimension."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    widths = [0 if part is ... else part.ndim if _is_mask(part) else 1 for part in parts]
    reached = 0
    for part, width in zip(parts, widths):
        reached += ndim - sum(widths) if part is ... else width
        if reached > dim:
            return part
    return None


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def selecting_masks(name: str, args: tuple) -> list[Tensor]:
    """The masks by which a call selects elements."""
    if name not in ("__getitem__", "masked_select") or len(args) < 2:
        return []
    return list(filter(_is_mask, args[1] if isinstance(args[1], tuple) else args[1:2]))


def weight_of_labels(labels: Tensor, weights: Tensor | None, ignored: int) -> Tensor:
    """What torch's losses over class labels divide their sum by."""
    counted = labels != ignored
    return counted.sum() if weights is None else (weights[labels.long() * counted] * counted).sum()


def sum_over_labels(loss: Any, scores: Tensor, labels: Tensor, divisor: Tensor, **options: Any) -> Tensor:
    """The sum of a loss over class labels, divided. It is taken in full precision, since float16 would overflow."""
    each = loss(scores, labels, **options | {"reduction": "none"})
    return (each.sum(dtype=torch.promote_types(each.dtype, torch.float32)) / divisor).to(each.dtype)
