"""Tests by value whether rows stay apart in a call that no rule can read.

They compare bits at equal shapes, since a tolerance is blind in 16 bits. Closeness can only veto.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pipe.capture.calls import DeferredCall
from lightning_pipe.graph.evaluate import Span, counted_labels, join, piece, spec_in
from lightning_pipe.graph.ir import CountedMean, Form, Node
from lightning_pipe.graph.rules import BatchDim, Partial, Place, Thread
from lightning_pipe.randomness import seed_torch, torch_state
from lightning_pipe.runtime.samples import Trials, made_up, with_gradients

_FACTOR = 64.0  # a power of two, so that a linear backward pass scales its gradients exactly
_COARSE = 1 / 8  # of a tensor's norm: more than any other order of summation explains


class _Outcome(NamedTuple):
    outs: list[Tensor]
    grads: list[Tensor | None]  # of the inputs, and then of the weights


class Sample:
    """A call with inputs for `size` of its rows."""

    def __init__(self, trials: Trials, node: Node, thread: Thread, rows: int, size: int) -> None:
        assert isinstance(node.call, DeferredCall)
        self._trials, self.node, self.call, self.rows, self.size = trials, node, node.call, rows, size
        self.ins, self.outs = thread[: len(node.ins)], thread[len(node.ins) :]
        self._device, self._is_positive, self.draws = trials.topology.device, False, False
        self.learns = node.call.modes.grad and any(node.form.grads)

    def inputs(self, variation: int = 0) -> list[Tensor]:
        """Other variations have other rows of the batch, and activations that are larger and off centre."""
        found = []
        for slot, (value, place) in enumerate(zip(self.node.ins, self.ins)):
            data, is_cut = self._trials.data_of(value), isinstance(place, BatchDim)
            if data is None:
                spec = spec_in(value.spec, place, self.size, self.rows)
                data = made_up(spec, 2 * slot + (variation and is_cut), self._is_positive)
                data = data * 4 + 1 if variation and is_cut and spec.is_float and not self._is_positive else data
            elif isinstance(place, BatchDim):
                order = range(self.rows)[:: -1 if variation else 1]
                chosen = [order[index % self.rows] for index in range(self.size)]
                data = join([piece(data, place, Span(row, 1, self.rows)) for row in chosen], place, self.size)
            found.append(data)
        return found

    def finite_inputs(self) -> list[Tensor] | None:
        """NaN would equal anything. A logarithm, say, needs positive inputs."""
        for is_positive in (False, True):
            self._is_positive = is_positive
            inputs = self.inputs()
            if not any(each.isnan().any() for each in self.run(inputs).outs):
                return inputs
        return None

    def run(
        self,
        inputs: Sequence[Tensor],
        upstream: Callable[[int, Tensor], Tensor] | None = None,
        form: Form | None = None,
    ) -> _Outcome:
        """With `upstream`, which gives the gradient of each result, backward too."""
        call, leaves = self.call, with_gradients(inputs, self.call.grads)
        seed_torch(0, self._device)
        before = torch_state(self._device)
        with torch.set_grad_enabled(call.modes.grad):
            outs = call.bind(form or self.node.form)(leaves)
        self.draws |= torch_state(self._device) != before
        roots = [(each, upstream(slot, each)) for slot, each in enumerate(outs) if upstream and each.requires_grad]
        sources = [*leaves, *call.version.tensors.values()]
        wanted = [each for each in sources if each.requires_grad]
        found = (
            torch.autograd.grad([t for t, _ in roots], wanted, [g for _, g in roots], allow_unused=True)
            if roots and wanted
            else ()
        )
        grads = dict(zip(map(id, wanted), found))
        return _Outcome([each.detach() for each in outs], [grads.get(id(each)) for each in sources])

    def rows_of(self, tensors: Sequence[Tensor | None], places: Sequence[Place], span: Span) -> list[Tensor]:
        pairs = zip(tensors, places)
        return [piece(each, place, span) for each, place in pairs if isinstance(place, BatchDim) and each is not None]

    def mixed(self, first: Tensor, second: Tensor, place: Place, kept: Span) -> Tensor:
        """The kept rows of the first, and the others of the second."""
        if not isinstance(place, BatchDim):
            return first
        rows = [
            piece(first if 0 <= row - kept.start < kept.size else second, place, Span(row, 1, self.size))
            for row in range(self.size)
        ]
        return join(rows, place, self.size)


def _noise(slot: int, like: Tensor, seed: int = 0) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(1000 * seed + slot)
    return torch.empty(like.shape, dtype=like.dtype, device=like.device).normal_(0, 1 / _FACTOR, generator=generator)


def _identical(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> bool:
    return len(first) == len(second) and all(
        one is other or (one is not None and other is not None and torch.equal(one.to_dense(), other.to_dense()))
        for one, other in zip(first, second)
    )


def _near(first: Sequence[Tensor], second: Sequence[Tensor], bound: float) -> bool:
    pairs = [
        (one.double().nan_to_num(0, 0, 0), other.double().nan_to_num(0, 0, 0)) for one, other in zip(first, second)
    ]
    return all(one.shape == other.shape and (one - other).norm() <= bound * one.norm() for one, other in pairs)


def _is_zero(tensors: Sequence[Tensor | None]) -> bool:
    return not any(each is not None and bool(each.to_dense().ne(0).any()) for each in tensors)


def why_rows_meet(sample: Sample, is_routed: bool) -> str | None:
    """None if they stay apart. Routing changes the shapes of a call's kernels, so there the gradients decide."""
    if (base := sample.finite_inputs()) is None:
        return "it gave NaN for the values that it was tested on"
    half, other, first = sample.size // 2, sample.inputs(1), sample.run(base)
    expected = [
        spec_in(spec, place, sample.size, sample.rows).shape for spec, place in zip(sample.node.form.outs, sample.outs)
    ]
    if [each.shape for each in first.outs] != expected:
        return "its shapes do not follow its rows"
    for kept in (Span(0, half, sample.size), Span(half, sample.size - half, sample.size)) if half else ():
        changed = [sample.mixed(one, two, place, kept) for one, two, place in zip(base, other, sample.ins)]
        before, after = (_seen(sample, each.outs, kept) for each in (first, sample.run(changed)))
        if not (_identical(before, after) or (is_routed and (sample.draws or _near(before, after, _COARSE)))):
            return "a row's result depends on the other rows"
        if sample.learns and (reason := _why_gradients_meet(sample, base, kept)):
            return reason
    if sample.learns and (reason := _why_not_linear(sample, base)):
        return reason
    return (
        None
        if sample.draws or not half or _is_alike_on_fewer(sample, base, is_routed)
        else "it reads its count of rows"
    )


def _seen(sample: Sample, outs: Sequence[Tensor], kept: Span) -> list[Tensor]:
    return sample.rows_of(outs, sample.outs, kept) + [each for each, place in zip(outs, sample.outs) if place is None]


def _why_gradients_meet(sample: Sample, base: list[Tensor], kept: Span) -> str | None:
    def upstream(others: Callable[[int, Tensor], Tensor]) -> Callable[[int, Tensor], Tensor]:
        return lambda slot, out: sample.mixed(_noise(slot, out), others(slot, out), sample.outs[slot], kept)

    alone = upstream(lambda _, out: torch.zeros_like(out))
    grads = sample.run(base, alone).grads
    rest = Span(0, kept.start, kept.rows) if kept.start else Span(kept.size, kept.rows - kept.size, kept.rows)
    if not _is_zero(sample.rows_of(grads, sample.ins, rest)):
        return "a row gets a gradient from the other rows"
    own, beside = (
        sample.rows_of(each, sample.ins, kept)
        for each in (grads, sample.run(base, upstream(lambda slot, out: _FACTOR * _noise(slot, out, 1))).grads)
    )
    if _identical(own, beside):
        return None
    # A kernel that adds in no fixed order differs from itself.
    is_noisy = not _identical(own, sample.rows_of(sample.run(base, alone).grads, sample.ins, kept))
    return None if is_noisy and _near(own, beside, _COARSE) else "a row's gradient depends on the other rows"


def _why_not_linear(sample: Sample, base: list[Tensor]) -> str | None:
    """What all rows share gets the sum of the microbatches' gradients."""
    if not _is_zero(sample.run(base, lambda _, out: torch.zeros_like(out)).grads):
        return "its backward pass adds a gradient of its own"
    places = [*sample.ins, *[None] * len(sample.call.weights)]
    small = sample.run(base, _noise).grads
    large = sample.run(base, lambda slot, out: _FACTOR * _noise(slot, out)).grads
    shared = [(one, other) for one, other, place in zip(small, large, places) if place is None and one is not None]
    pairs = [(_whole(one) * _FACTOR, _whole(other)) for one, other in shared if other is not None]
    is_linear = all(_identical([one], [other]) or _near([one], [other], _COARSE / 8) for one, other in pairs)
    return None if is_linear else "its backward pass is not linear in the gradient"


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).to_dense()


def _is_alike_on_fewer(sample: Sample, base: list[Tensor], is_routed: bool) -> bool:
    kept = Span(0, sample.size // 2, sample.size)
    few = [piece(each, place, kept) if isinstance(place, BatchDim) else each for each, place in zip(base, sample.ins)]
    ones = (lambda _, out: torch.cos(out.detach()).nan_to_num() / _FACTOR) if sample.learns else None
    all_rows, few_rows = sample.run(base, ones), sample.run(few, ones)
    every = Span(0, kept.size, kept.size)
    before = _seen(sample, all_rows.outs, kept) + sample.rows_of(all_rows.grads, sample.ins, kept)
    after = _seen(sample, few_rows.outs, every) + sample.rows_of(few_rows.grads, sample.ins, every)
    is_narrow = sample.call.modes.autocast is not None or any(each.dtype.itemsize < 4 for each in before)
    return _near(before, after, _COARSE if is_narrow or is_routed else _COARSE / 16)


def computes_alike(sample: Sample, other: Form) -> bool:
    """Whether the call gives the same bits with the plain arguments of another form."""
    if (base := sample.finite_inputs()) is None:
        return False
    upstream, form = _noise if sample.learns else None, replace(sample.node.form, tree=other.tree)
    one, two = sample.run(base, upstream), sample.run(base, upstream, form)
    return _identical(one.outs, two.outs) and _identical(one.grads, two.grads)


def find_reduction(sample: Sample, ignorable: Sequence[int]) -> Partial | CountedMean | None:
    """How a fused loss adds its rows up, from two halves for which a sum and either kind of mean are far apart."""
    if (base := sample.finite_inputs()) is None:
        return None
    half = Span(0, sample.size // 2, sample.size)
    rest = Span(half.size, sample.size - half.size, sample.size)
    inputs = [sample.mixed(one, two, place, half) for one, two, place in zip(base, sample.inputs(1), sample.ins)]
    labelled = [slot for slot, each in enumerate(inputs) if sample.ins[slot] and not each.is_floating_point()]
    masks = [
        slot for slot, each in enumerate(sample.node.ins) if sample.ins[slot] and each.spec.is_float and not each.grad
    ]
    found: set[Partial | CountedMean | None] = set()
    trials: list[CountedMean | None] = [None]
    if len(labelled) == 1 and inputs[labelled[0]].dtype != torch.bool:
        labels = inputs[labelled[0]]
        ignorable = sorted({*ignorable, *labels[labels < 0].tolist()})
        filler = next((each for each in (int(labels.max()), 1, 0) if each >= 0 and each not in ignorable), None)
        trials = [CountedMean(labelled[0], each, filler) for each in ignorable if filler is not None] or trials
    for mean in trials:
        given = inputs if mean is None else _with_few_labels(inputs, mean, sample.ins[mean.slot], half, ignorable)
        found.add(_reduction_shown(sample, given, (half, rest), mean))
    counted = [each for each in found if isinstance(each, CountedMean)]
    if len({each.ignored for each in counted if each.ignored >= 0}) > 1 or None in found:
        return None
    if counted:
        return (
            max(counted, key=lambda each: each.ignored)
            if all(each.ignored >= 0 or each in counted for each in trials if each)
            else None
        )
    # A mean may be over labels or a mask, of which this batch happens to have none that do not count.
    is_sure = (
        found == {Partial.SUM}
        or (trials != [None] or not labelled)
        and (not masks or len(masks) == 1 and not labelled and _is_target(sample, masks[0]))
    )
    return found.pop() if len(found) == 1 and is_sure else None


def _is_target(sample: Sample, slot: int) -> bool:
    """A mask or a weight for each row could divide the sum, but not what has the shape of the prediction and varies."""
    data = sample.inputs()[slot]
    return data.unique().numel() > 2 and any(
        each.grad and each.spec.shape == sample.node.ins[slot].spec.shape for each in sample.node.ins
    )


def _with_few_labels(
    inputs: list[Tensor], mean: CountedMean, place: Place, half: Span, ignorable: Sequence[int]
) -> list[Tensor]:
    """All labels count in the first half, and a third of them in the second."""
    assert isinstance(place, BatchDim)
    labels = inputs[mean.slot]
    labels = labels.masked_fill(
        torch.isin(labels, torch.tensor(ignorable, device=labels.device)), mean.filler
    ).contiguous()
    later = labels.view(-1)[half.size * (labels.numel() // half.rows) :]
    later[torch.arange(len(later), device=later.device) % 3 > 0] = mean.ignored
    return [labels if slot == mean.slot else each for slot, each in enumerate(inputs)]


def _reduction_shown(
    sample: Sample, inputs: list[Tensor], halves: Sequence[Span], mean: CountedMean | None
) -> Partial | CountedMean | None:
    def run(given: Sequence[Tensor]) -> _Outcome:
        return sample.run(given, lambda slot, out: torch.full_like(out, slot == 0))

    parts = [
        [piece(each, place, span) if isinstance(place, BatchDim) else each for each, place in zip(inputs, sample.ins)]
        for span in halves
    ]
    whole, results = run(inputs), [run(each) for each in parts]
    shares: dict[Partial | CountedMean, list[float]] = {
        Partial.SUM: [1, 1],
        Partial.MEAN: [each.size / each.rows for each in halves],
    }
    if mean is not None:
        counts = [float(counted_labels(each[mean.slot], mean).sum()) for each in parts]
        shares[mean] = [each / sum(counts) for each in counts]

    def error(weights: list[float]) -> float:
        expected = [sum(weight * each.outs[0].double() for weight, each in zip(weights, results))]
        found = [whole.outs[0].double()]
        for slot, gradient in enumerate(whole.grads):
            place = sample.ins[slot] if slot < len(sample.ins) else None
            if gradient is not None:
                terms = [weight * _whole(each.grads[slot]).float() for weight, each in zip(weights, results)]  # type: ignore[arg-type]
                expected.append(join(terms, place or Partial.SUM, sample.size))
                found.append(_whole(gradient).float())
        return max(float((one - other).norm() / other.norm().clamp(min=1e-30)) for one, other in zip(expected, found))

    errors = {kind: error(weights) for kind, weights in shares.items()}
    best, second = sorted(errors, key=errors.__getitem__)[:2]
    is_narrow = sample.call.modes.autocast is not None or any(
        each.is_floating_point() and each.itemsize < 4 for each in inputs
    )
    return best if errors[best] <= min(errors[second] / 8, 1 / 64 if is_narrow else 1 / 1024) else None
