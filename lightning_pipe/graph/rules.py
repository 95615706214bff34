"""The batching rules of aten operations: given the batch dimension of one operand, where it is in the others.

A rule gives the batch dimension of each input and output of a node, which may then run on microbatches. Each answer is
right on its own, so a poor choice or a missing rule costs a barrier, and never the result.
"""

from collections.abc import Sequence
from enum import Enum
from itertools import repeat
from math import prod
from typing import Any, NamedTuple

import torch

from lightning_pipe.compat.internals import arguments_by_name
from lightning_pipe.graph.arguments import build
from lightning_pipe.graph.divided import OnShares
from lightning_pipe.graph.ir import Form
from lightning_pipe.graph.primitives import Scatter, strided_rows

REDUCE_NONE, REDUCE_MEAN, REDUCE_SUM = range(3)  # the `reduction` argument of aten's losses


class BatchDim(NamedTuple):
    """Where a tensor has its batch dimension: in `dim`, which may be flattened together with other dimensions.

    `outer` is the size of those flattened in front of it, such as T for `(T, batch)` viewed as `(T * batch,)`.
    """

    dim: int
    outer: int = 1


class Partial(Enum):
    """How the microbatches' partial results combine when an operation reduces over the batch dimension."""

    SUM = "sum"
    MEAN = "mean"  # weighted by rows
    MAX = "amax"
    MIN = "amin"


Place = BatchDim | Partial | None  # None: the same for all rows
BatchDims = tuple[Place, ...]  # of a node's inputs, and then of its outputs
Labels = list[Sequence[Any]]  # as in einsum, for each input and output. A dimension without a label cannot be cut.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = _words("view _unsafe_view reshape _reshape_alias squeeze unsqueeze")
FACTORIES = _words("zeros ones empty full rand randn new_zeros new_ones new_empty new_full")
LOSSES = _words("""
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss
""")
_ELEMENTWISE = LOSSES | _words("""
    _to_copy detach alias clone copy fill zero expand native_dropout bernoulli uniform normal exponential random
    log_sigmoid_forward zeros_like ones_like empty_like full_like rand_like randn_like randint_like masked_fill
    floor_divide hardswish hardtanh hardsigmoid leaky_relu elu celu gelu silu mish softplus softshrink hardshrink
    threshold relu _prelu_kernel where complex polar lift_fresh overwritten as_leaf _conj
""")
_REDUCTIONS = _words("""
    sum nansum mean amax amin max min argmax argmin any all var std var_mean std_mean prod logsumexp norm aminmax
    linalg_vector_norm count_nonzero median kthvalue mode _is_all_true _is_any_true
""")
_ALONG = _words("""
    _softmax _safe_softmax _log_softmax cumsum cumprod cummax cummin logcumsumexp cat stack split unsafe_split
    split_with_sizes unsafe_split_with_sizes unbind slice select slice_scatter select_scatter flip roll sort topk gather
    scatter scatter_add scatter_reduce glu _fft_r2c _fft_c2r _fft_c2c
""")
_PARTIALS = {
    "sum": Partial.SUM, "nansum": Partial.SUM, "count_nonzero": Partial.SUM, "mean": Partial.MEAN,
    "amax": Partial.MAX, "max": Partial.MAX, "any": Partial.MAX, "_is_any_true": Partial.MAX,
    "amin": Partial.MIN, "min": Partial.MIN, "all": Partial.MIN, "_is_all_true": Partial.MIN,
}  # fmt: skip
_EINSUMS = {  # the tensor arguments and results in order
    "mm": "ik kj ij", "bmm": "bik bkj bij", "mv": "ik k i", "dot": "k k _", "addmm": "_ i. .j ij",
    "baddbmm": "_ bi. b.j bij", "mkldnn_rnn_layer": ".b _ _ _ _ b b .b b b _", "grid_sampler_2d": "b b b",
    "_thnn_fused_lstm_cell": "b b b _ _ b b b", "_thnn_fused_gru_cell": "b b b _ _ b b",
}  # fmt: skip
# Of these, the first argument and the first results have the rows in dimension 0, and the rest are weights.
_PER_IMAGE = (
    "convolution", "avg_pool", "max_pool", "_adaptive_avg", "adaptive_avg", "adaptive_max", "upsample_", "_upsample_",
    "reflection_pad", "replication_pad", "pixel_shuffle", "pixel_unshuffle", "native_group_norm", "im2col", "col2im",
)  # fmt: skip


def arguments(form: Form, tensors: Sequence[Any] | None = None) -> dict[str, Any]:
    """An aten call's arguments by name, defaults included. Without `tensors`, each tensor's index stands for it."""
    args, kwargs = build(form.tree, iter(range(len(form.ins)) if tensors is None else tensors), repeat(0.5))
    return arguments_by_name(form.op, args, kwargs)


def has_rule(form: Form) -> bool:
    """Whether the operation has a batching rule. If so, a failure of that rule means that rows really mix in it."""
    return form.name in RESHAPES or isinstance(form.op, Scatter) or _labels(form) is not None


def batch_dims_of(form: Form, slot: int, place: BatchDim, rows: int) -> BatchDims | None:
    """Where the batch dimension is in all inputs and outputs of an operation, given where it is in one. Or None."""
    shapes = [spec.shape for spec in form.ins + form.outs]
    if isinstance(form.op, Scatter):
        return _through_scatter(form.op, slot, place, rows)
    if form.name in RESHAPES and form.ins[0].dtype == form.outs[0].dtype:
        return _through_reshape(shapes, slot, place, rows)
    words, partial = _labels(form) or ([()] * len(shapes), None)
    if place.dim >= len(words[slot]) or (label := words[slot][place.dim]) is None:
        return None
    dims, size = [list(word).index(label) if label in word else None for word in words], shapes[slot][place.dim]
    allowed = (size,) if form.name in _ALONG else (0, 1, size)
    if any(dim is not None and shape[dim] not in allowed for dim, shape in zip(dims, shapes)):
        return None
    if any(dim is not None and spec.strides is None for dim, spec in zip(dims, form.ins)):
        return None
    batch_dims = [
        None if dim is None or shape[dim] <= 1 else BatchDim(dim, place.outer) for dim, shape in zip(dims, shapes)
    ]
    if batch_dims[len(form.ins)] is not None:
        return tuple(batch_dims)
    return None if partial is None else (*batch_dims[: len(form.ins)], *[partial] * len(form.outs))


def _through_reshape(shapes: list[tuple[int, ...]], slot: int, place: BatchDim, rows: int) -> BatchDims | None:
    """Where the batch dimension is before and after a reshape, given its `place` in the input (`slot` 0) or output (1).

    None if the reshape spreads the rows over several dimensions.
    """
    outside, other = prod(shapes[slot][: place.dim]) * place.outer, shapes[1 - slot]
    for dim in range(len(other) if prod(other) else 0):
        if outside % prod(other[:dim]) == 0 and prod(other[: dim + 1]) % (outside * rows) == 0:
            found = BatchDim(dim, outside // prod(other[:dim]))
            return (found, place) if slot else (place, found)
    return None


def _through_scatter(scatter: Scatter, slot: int, place: BatchDim, rows: int) -> BatchDims | None:
    of_view = batch_dims_of(scatter.view, 1 + scatter.index if slot == 1 else 0, place, rows)
    return of_view and (of_view[0], of_view[1 + scatter.index], of_view[0])


def _labels(form: Form) -> tuple[Labels, Partial | None] | None:
    """An operation's batching rule as einsum-like labels, one for each dimension of its inputs and outputs.

    Also returns how microbatches' results combine, as by a sum, if it reduces over the batch. None without a rule.
    """
    if "labels" not in form.cache:
        form.cache["labels"] = _find_labels(form)
    return form.cache["labels"]


def _find_labels(form: Form) -> tuple[Labels, Partial | None] | None:
    name, ranks = form.name, [len(spec.shape) for spec in form.ins + form.outs]
    top, tags = max(ranks, default=0), getattr(form.op, "tags", ())
    if torch.Tag.pointwise in tags or name in _ELEMENTWISE:
        reduction = arguments(form)["reduction"] if name in LOSSES else REDUCE_NONE
        return [range(top - rank, top) for rank in ranks], (None, Partial.MEAN, Partial.SUM)[reduction]
    if isinstance(form.op, OnShares):
        kept = [None if dim == form.op.dim else dim for dim in range(top)]
        return ([kept, kept], None) if form.op.whole is None else _labels(form.op.whole)
    if form.op is strided_rows:
        return [[0], [0]], None
    if not form.label.startswith("aten.") or form.written not in ((), (0,)):
        return None
    named = arguments(form)
    if name in _REDUCTIONS or name in _ALONG:
        return _along(form, named, ranks)
    if name in _EINSUMS:
        words = [[each if each.isalpha() else None for each in word] for word in _EINSUMS[name].split()]
        if "add" in name:
            words[0] = words[-1][len(words[-1]) - ranks[0] :]
        return (list(words), None if "add" in name else Partial.SUM) if len(words) == len(ranks) else None
    if name in ("nll_loss_forward", "nll_loss2d_forward") and ranks[0] > 1 and named["reduction"] != REDUCE_MEAN:
        labelled = range(ranks[1])
        return [[0, None, *labelled[1:]], labelled, *[[]] * (len(form.ins) - 2), labelled[: ranks[-2]], []], Partial.SUM
    labels = _indexing(form, named, ranks) or _leading(form, named, ranks)
    return None if labels is None else (labels, None)


def _along(form: Form, named: dict[str, Any], ranks: list[int]) -> tuple[Labels, Partial | None]:
    """The batching rule of an operation along a `dim`, such as `sum`: einsum-like labels, and how partial results join.

    `named` has its arguments by name, and `ranks` each tensor's number of dimensions.
    """
    top, given = max(ranks), named.get("dim", named.get("dims"))
    dims = {dim % max(top, 1) for dim in ([given] if isinstance(given, int) else given or range(top))}
    partial = _PARTIALS.get(form.name) if len(form.outs) == 1 else None
    rest = [dim for dim in range(top) if dim not in dims]
    masked = [dim if dim in rest else None for dim in range(top)]
    words: Labels = [masked if rank == top else rest if rank == len(rest) else [] for rank in ranks]
    return [range(top), *words[1:]] if partial else words, partial


def _indexing(form: Form, named: dict[str, Any], ranks: list[int]) -> Labels | None:
    """The batching rule of an operation that moves or picks elements, such as `permute`. None for other operations.

    It gives einsum-like labels. `named` has the arguments by name, and `ranks` each tensor's number of dimensions.
    """
    name, top = form.name, ranks[0] if ranks else 0
    if name in ("t", "transpose", "permute") and top:
        order, first, second = list(range(top)), named.get("dim0", 0), named.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
        return [range(top), [dim % top for dim in named.get("dims", order)]]
    if name == "embedding":
        looked_up = range(0 if named["scale_grad_by_freq"] else ranks[1])
        return [[], looked_up, looked_up]
    if name == "repeat":
        kept = [dim if times == 1 else None for dim, times in enumerate(named["repeats"])]
        return [kept[len(kept) - top :], kept]
    if name == "unfold":
        kept = [None if dim == named["dimension"] % top else dim for dim in range(top)]
        return [kept, kept]
    if name in ("index", "index_select") and len(ranks) == 3 and form.ins[1].dtype != torch.bool:
        dim = named["indices"].index(1) if name == "index" else named["dim"] % top
        picked = [f"index {each}" for each in range(ranks[1])]
        return [[*range(dim), None, *range(dim + 1, top)], picked, [*range(dim), *picked, *range(dim + 1, top)]]
    if name == "index_put" and len(ranks) == 4 and form.ins[1].dtype != torch.bool:
        dim = named["indices"].index(1)
        kept = [None if each == dim else each for each in range(top)]
        given = [*[None] * ranks[2], *kept[:dim], *[None] * ranks[1], *kept[dim + 1 :]]
        return [kept, [], given[len(given) - ranks[2] :], kept]
    if name in FACTORIES:
        return [*[[]] * len(form.ins), range(ranks[-1])]
    return None


def _leading(form: Form, named: dict[str, Any], ranks: list[int]) -> Labels | None:
    """The batching rule of an operation that treats leading dimensions as a batch, such as a layer norm. Else None.

    It gives einsum-like labels. `named` has the arguments by name, and `ranks` each tensor's number of dimensions.
    """
    name, count = form.name, len(form.ins)
    if name.startswith("_scaled_dot_product") and ranks[0] == 4:
        return [[0, 1] if rank == 4 or (rank == 3 and slot >= count) else [] for slot, rank in enumerate(ranks)]
    if name in ("native_layer_norm", "_fused_rms_norm"):
        lead = ranks[0] - len(named["normalized_shape"])
    elif name == "constant_pad_nd":
        lead = ranks[0] - len(named["pad"]) // 2
    elif name in ("tril", "triu", "view_as_real", "view_as_complex"):
        lead = min(ranks) - 2 * name.startswith("tri")
    elif name.startswith(_PER_IMAGE) and ranks[0] > 2 + name.startswith(("pixel", "im2")):
        lead = 1
    elif "batch_norm" in name and not named.get("training"):
        return [[0], *[[]] * (count - 1), [0], *[[]] * (len(ranks) - count - 1)]
    else:
        return None
    return [range(lead) if slot == 0 or slot >= count else [] for slot in range(len(ranks))]
