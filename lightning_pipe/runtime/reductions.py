"""Finds whether a fused loss is a sum or a mean, by comparing its value on a test batch with those on each half."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_pipe.graph.evaluate import Span, counted_labels, join
from lightning_pipe.graph.ir import CountedMean
from lightning_pipe.graph.rules import Partial
from lightning_pipe.runtime.row_tests import Outcome, TrialCall, local_dense

RowReduction = Partial | CountedMean
_MARGIN = 8  # by which the best candidate must beat the next
_LARGEST_ERROR = {False: 1 / 1024, True: 1 / 64}  # that the best may have, in 32 and in 16 bits


def find_reduction(trial: TrialCall, ignorable: Sequence[int]) -> RowReduction | None:
    """Test whether a fused loss is a sum, a mean over rows or a mean over labels. None if that cannot be told.

    `ignorable` are the numbers among its arguments that may be an `ignore_index`.
    """
    if (base := trial.finite_inputs()) is None:
        return None
    inputs = trial.all_mixed(base, trial.inputs(1), trial.halves[0])
    cut = [slot for slot, place in enumerate(trial.ins) if place]
    labels = [slot for slot in cut if not inputs[slot].is_floating_point()]
    found: dict[CountedMean | None, RowReduction | None]
    if means := _possible_means(inputs, labels, ignorable):
        found = {mean: _reduction_shown(trial, _with_few_labels(trial, inputs, mean, means), mean) for mean in means}
    else:
        found = {None: _reduction_shown(trial, inputs, None)}
    if None in found.values():
        return None
    if counted := [each for each in found.values() if isinstance(each, CountedMean)]:
        ignores_negatives = all(each in counted for each in means if each.ignored < 0)
        is_clear = ignores_negatives and sum(each.ignored >= 0 for each in counted) <= 1
        return max(counted, key=lambda each: each.ignored) if is_clear else None
    kinds = set(found.values())
    if kinds == {Partial.MEAN} and not means and len(labels) == 1 and inputs[labels[0]].dtype != torch.bool:
        return CountedMean(labels[0], -1, 0, is_tested=False)
    # A mean may be over labels or a mask, of which this batch happens to have none that do not count.
    masks = [slot for slot in cut if slot not in labels and not trial.node.ins[slot].grad]
    has_only_a_target = len(masks) == 1 and not labels and _is_target(trial, masks[0])
    is_over_rows = (bool(means) or not labels) and (not masks or has_only_a_target)
    return kinds.pop() if len(kinds) == 1 and (is_over_rows or Partial.SUM in kinds) else None


def _possible_means(inputs: list[Tensor], slots: list[int], ignorable: Sequence[int]) -> list[CountedMean]:
    if len(slots) != 1 or (labels := inputs[slots[0]]).dtype == torch.bool:
        return []
    ignorable = sorted({*ignorable, *labels[labels < 0].tolist()})
    filler = next((each for each in (int(labels.max()), 1, 0) if each >= 0 and each not in ignorable), None)
    return [] if filler is None else [CountedMean(slots[0], each, filler) for each in ignorable]


def _is_target(trial: TrialCall, slot: int) -> bool:
    """Whether a fused loss's input `slot` looks like a regression target: varied values, in the prediction's shape.

    Anything else might be a mask or a weight for each row, by whose total the loss could be divided.
    """
    ins = trial.node.ins
    is_like_prediction = any(each.grad and each.spec.shape == ins[slot].spec.shape for each in ins)
    return is_like_prediction and trial.inputs()[slot].unique().numel() > 2


def _with_few_labels(
    trial: TrialCall, inputs: list[Tensor], mean: CountedMean, means: list[CountedMean]
) -> list[Tensor]:
    """Test inputs in which most labels of the later rows are ignored, to tell a mean over labels from one over rows.

    `mean` has the `ignore_index` under test. Labels that the other candidates in `means` would ignore are made valid.
    """
    labels = inputs[mean.slot]
    ignorable = torch.tensor([each.ignored for each in means], device=labels.device)
    labels = labels.masked_fill(torch.isin(labels, ignorable), mean.filler).contiguous()
    later = labels.view(-1)[trial.halves[1].start * (labels.numel() // trial.size) :]
    later[torch.arange(len(later), device=later.device) % 3 > 0] = mean.ignored
    return [labels if slot == mean.slot else each for slot, each in enumerate(inputs)]


def _reduction_shown(trial: TrialCall, inputs: list[Tensor], mean: CountedMean | None) -> RowReduction | None:
    halves: Sequence[Span] = trial.halves
    parts = [trial.select_rows(inputs, span) for span in halves]
    whole, *results = (trial.run(each, lambda at, out: torch.full_like(out, at == 0)) for each in (inputs, *parts))
    shares: dict[RowReduction, list[float]] = {Partial.SUM: [1, 1], Partial.MEAN: [h.size / h.rows for h in halves]}
    if mean is not None:
        counts = [float(counted_labels(each[mean.slot], mean).sum()) for each in parts]
        shares[mean] = [each / sum(counts) for each in counts]
    errors = {kind: _error(trial, whole, results, weights) for kind, weights in shares.items()}
    best, second = sorted(errors, key=errors.__getitem__)[:2]
    return best if errors[best] <= min(errors[second] / _MARGIN, _LARGEST_ERROR[trial.is_narrow(inputs)]) else None


def _error(trial: TrialCall, whole: Outcome, halves: Sequence[Outcome], weights: Sequence[float]) -> float:
    """How far a weighted sum of the losses of two halves of the rows is from the loss of all rows.

    It is the largest relative error, over the loss and its gradients.
    """
    pairs = [(sum(weight * each.outs[0].double() for weight, each in zip(weights, halves)), whole.outs[0].double())]
    for slot, gradient in enumerate(whole.grads):
        own = [each.grads[slot] for each in halves]
        terms = [weight * local_dense(each).float() for weight, each in zip(weights, own) if each is not None]
        if gradient is not None:
            place = trial.ins[slot] if slot < len(trial.ins) else None
            pairs.append((join(terms, place or Partial.SUM, trial.size), local_dense(gradient).float()))
    return max(float((found - expected).norm() / found.norm().clamp(min=1e-30)) for expected, found in pairs)
