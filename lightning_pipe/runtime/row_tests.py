"""Tests whether a call that no batching rule covers keeps its rows apart, by running it with some rows changed.

The unchanged rows' results must keep their exact bits, since in 16 bits a tolerance would hide a small dependence.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_pipe.capture.calls import DeferredCall
from lightning_pipe.capture.recorder import script_line
from lightning_pipe.compat import internals
from lightning_pipe.graph.evaluate import Span, join, rows_of, spec_in
from lightning_pipe.graph.ir import Form, Line, Node
from lightning_pipe.graph.rules import BatchDim, BatchDims, Place
from lightning_pipe.randomness import seed_torch, torch_state
from lightning_pipe.runtime.distributed_tensors import whole
from lightning_pipe.runtime.trials import Trials, made_up, with_gradients

_FACTOR = 64.0  # a power of two, so that a linear backward pass scales its gradients exactly
_COARSE = 1 / 8  # of a tensor's norm: more than any other order of summation explains


class Outcome(NamedTuple):
    outs: list[Tensor]
    grads: list[Tensor | None]  # of the inputs, and then of the weights


class TrialCall:
    """Makes up inputs with `size` rows for one call, and runs it on them, to test whether rows affect each other."""

    def __init__(self, trials: Trials, node: Node, batch_dims: BatchDims, rows: int, size: int) -> None:
        self._trials, self.node, self.rows, self.size = trials, node, rows, size
        self.call = cast(DeferredCall, node.call)
        self.ins, self.outs = batch_dims[: len(node.ins)], batch_dims[len(node.ins) :]
        self._device, self._is_positive, self.draws = trials.topology.device, False, False
        self.learns = self.call.modes.grad and any(node.form.grads)
        self.halves = Span(0, size // 2, size), Span(size // 2, size - size // 2, size)

    def inputs(self, variation: int = 0) -> list[Tensor]:
        """Test inputs for the call: real data where this rank has it, and made-up activations otherwise.

        `variation=1` gives a second, different set: other rows of the batch, and activations that are scaled and
        shifted.
        """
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
                data = join([rows_of(data, place, Span(row, 1, self.rows)) for row in chosen], place, self.size)
            found.append(data)
        return found

    def anywhere(self, is_true: object) -> bool:
        """Whether a condition holds on any tensor rank, so that all take the same branch before the next collective."""
        return any(self._trials.topology.tensor.distinct(bool(is_true), what="a test of rows"))

    def finite_inputs(self) -> list[Tensor] | None:
        """Test inputs for which the call gives no NaN: positive ones if need be, as for a logarithm. Otherwise None."""
        for is_positive in (False, True):
            self._is_positive = is_positive
            inputs = self.inputs()
            if not self.anywhere(any(each.isnan().any() for each in self.run(inputs).outs)):
                return inputs
        return None

    def run(
        self,
        inputs: Sequence[Tensor],
        upstream: Callable[[int, Tensor], Tensor] | None = None,
        form: Form | None = None,
    ) -> Outcome:
        """Run the call on test inputs with a fixed seed, and return its results and any gradients.

        It also runs backward if `upstream(index, result)` gives the results' gradients. `form` replaces the call's own,
        for other non-tensor arguments.
        """
        call, leaves = self.call, with_gradients(inputs, self.call.grads)
        seed_torch(0, self._device)
        before = torch_state(self._device)
        with torch.set_grad_enabled(call.modes.grad):
            # A backward pass may write over the inputs and results that it has saved, and over its gradients.
            own = [each if value.weights else each.clone() for each, value in zip(leaves, self.node.ins)]
            given = self._trials.as_given(self.node.ins, own)
            outs = list(map(whole, call.bind(form or self.node.form)(given)))
        self.draws |= torch_state(self._device) != before
        roots = [(each, upstream(slot, each)) for slot, each in enumerate(outs) if upstream and each.requires_grad]
        found = [each.detach().clone() if roots else each.detach() for each in outs]
        sources = [*leaves, *call.variant.tensors.values()]
        wanted = [each for each in sources if each.requires_grad]
        grads = {}
        if roots and wanted:
            results, seeds = zip(*roots)
            grads = dict(zip(map(id, wanted), torch.autograd.grad(results, wanted, seeds, allow_unused=True)))
        return Outcome(found, [grads.get(id(each)) for each in sources])

    def rows_of(self, tensors: Sequence[Tensor | None], places: Sequence[Place], span: Span) -> list[Tensor]:
        pairs = zip(tensors, places)
        return [rows_of(each, place, span) for each, place in pairs if isinstance(place, BatchDim) and each is not None]

    def select_rows(self, inputs: Sequence[Tensor], span: Span) -> list[Tensor]:
        pairs = zip(inputs, self.ins)
        return [rows_of(each, place, span) if isinstance(place, BatchDim) else each for each, place in pairs]

    def is_narrow(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the call computes in 16 bits or fewer, by its tensors' dtypes or under autocast."""
        has_narrow = any(each.is_floating_point() and each.itemsize < 4 for each in tensors)
        return has_narrow or self.call.modes.autocast is not None

    def all_mixed(self, first: Sequence[Tensor], second: Sequence[Tensor], kept: Span) -> list[Tensor]:
        return [self.mixed(one, other, place, kept) for one, other, place in zip(first, second, self.ins)]

    def mixed(self, first: Tensor, second: Tensor, place: Place, kept: Span) -> Tensor:
        """A tensor with the `kept` rows from `first`, and the rest from `second`. `place` is the batch dimension."""
        if not isinstance(place, BatchDim):
            return first
        rows = [
            rows_of(first if 0 <= row - kept.start < kept.size else second, place, Span(row, 1, self.size))
            for row in range(self.size)
        ]
        return join(rows, place, self.size)


class _Path(TorchFunctionMode):
    """Records which torch functions some code calls, and from which lines, to tell whether two runs branch alike."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: set[tuple[str, Line]] = set()
        self.has_other_rows = False  # flex attention takes a mask for any count of rows, and counts from the first

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.calls.add((getattr(func, "__name__", ""), script_line()))
        if (rows := internals.rows_in_attention(func, args)) is not None:
            self.has_other_rows |= rows[1] not in (1, rows[0])
        return func(*args, **(kwargs or {}))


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


def why_rows_meet(trial: TrialCall, is_routed: bool) -> str | None:
    """Test whether a call's rows affect each other, and return the reason as text, or None if they do not.

    `is_routed` says that it routes rows, as to experts. Other rows then change its kernels' shapes, so results need
    only be close, not identical.
    """
    if (base := trial.finite_inputs()) is None:
        return "it gave NaN for the values that it was tested on"
    half, other = trial.size // 2, trial.inputs(1)
    with _Path() as path:
        first = trial.run(base)
    if trial.anywhere(path.has_other_rows):
        return "its block mask is for the whole batch. Pass the mask to it as an argument"
    expected = [
        spec_in(spec, place, trial.size, trial.rows).shape for spec, place in zip(trial.node.form.outs, trial.outs)
    ]
    if trial.anywhere([each.shape for each in first.outs] != expected):
        return "its shapes do not follow its rows"
    for kept in trial.halves if half else ():
        changed = trial.all_mixed(base, other, kept)
        before, after = (_seen(trial, each.outs, kept) for each in (first, trial.run(changed)))
        is_kept = _identical(before, after) or (is_routed and (trial.draws or _near(before, after, _COARSE)))
        if trial.anywhere(not is_kept):
            return "a row's result depends on the other rows"
        if trial.learns and (reason := _why_gradients_meet(trial, base, kept)):
            return reason
    if trial.learns and (reason := _why_not_linear(trial, base)):
        return reason
    if half and not trial.anywhere(trial.draws) and not _is_alike_on_fewer(trial, base, is_routed):
        return "it reads its count of rows"
    return None


def is_alike_on_one_row(trial: TrialCall, is_routed: bool) -> bool:
    """Whether a call runs the same code, with the same results, on one row as on two copies of that row.

    Equal results alone do not suffice: a special case for one row, as for packed documents, may differ on other data.
    """
    if (base := trial.finite_inputs()) is None:
        return False
    one = trial.select_rows(base, trial.halves[1])
    paths = []
    for inputs in (one, [join([each, each], place, 2) for each, place in zip(one, trial.ins)]):
        trial.run(inputs)  # which may fill caches for these shapes
        with _Path() as path:
            trial.run(inputs)
        paths.append(path)
    if trial.anywhere(paths[0].calls != paths[1].calls or paths[0].has_other_rows):
        return False
    return trial.anywhere(trial.draws) or _is_alike_on_fewer(trial, base, is_routed)


def _seen(trial: TrialCall, outs: Sequence[Tensor], kept: Span) -> list[Tensor]:
    return trial.rows_of(outs, trial.outs, kept) + [each for each, place in zip(outs, trial.outs) if place is None]


def _why_gradients_meet(trial: TrialCall, base: list[Tensor], kept: Span) -> str | None:
    def upstream(others: Callable[[int, Tensor], Tensor]) -> Callable[[int, Tensor], Tensor]:
        return lambda slot, out: trial.mixed(_noise(slot, out), others(slot, out), trial.outs[slot], kept)

    alone = upstream(lambda _, out: torch.zeros_like(out))
    grads = trial.run(base, alone).grads
    rest = trial.halves[not kept.start]
    if trial.anywhere(not _is_zero(trial.rows_of(grads, trial.ins, rest))):
        return "a row gets a gradient from the other rows"
    among_others = trial.run(base, upstream(lambda slot, out: _FACTOR * _noise(slot, out, 1))).grads
    own, beside = (trial.rows_of(each, trial.ins, kept) for each in (grads, among_others))
    if not trial.anywhere(not _identical(own, beside)):
        return None
    # A kernel that adds in no fixed order differs from itself.
    is_noisy = not _identical(own, trial.rows_of(trial.run(base, alone).grads, trial.ins, kept))
    is_explained = trial.anywhere(is_noisy) and _near(own, beside, _COARSE)
    return "a row's gradient depends on the other rows" if trial.anywhere(not is_explained) else None


def _why_not_linear(trial: TrialCall, base: list[Tensor]) -> str | None:
    """Why the call's backward pass is not linear in its incoming gradient, or None if it is.

    It must be, since a weight's gradient is summed over the microbatches.
    """
    if trial.anywhere(not _is_zero(trial.run(base, lambda _, out: torch.zeros_like(out)).grads)):
        return "its backward pass adds a gradient of its own"
    places = [*trial.ins, *[None] * len(trial.call.weights)]
    small = trial.run(base, _noise).grads
    large = trial.run(base, lambda slot, out: _FACTOR * _noise(slot, out)).grads
    shared = [(one, other) for one, other, place in zip(small, large, places) if place is None and one is not None]
    pairs = [(local_dense(one) * _FACTOR, local_dense(other)) for one, other in shared if other is not None]
    is_linear = all(_identical([one], [other]) or _near([one], [other], _COARSE / 8) for one, other in pairs)
    return "its backward pass is not linear in the gradient" if trial.anywhere(not is_linear) else None


def local_dense(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).to_dense()


def _is_alike_on_fewer(trial: TrialCall, base: list[Tensor], is_routed: bool) -> bool:
    """Whether half of the rows of the inputs `base` give nearly the same results and gradients alone as among all.

    The other half are copies of them, to expose a call that counts equal tokens. `is_routed`, as for a mixture of
    experts, widens the tolerance.
    """
    first, kept = trial.halves
    copies = trial.select_rows(base, Span(kept.start, first.size, kept.rows))
    halves = zip(copies, trial.select_rows(base, kept), trial.ins)
    base = [join([copy, own], place, trial.size) for copy, own, place in halves]

    def upstream(_: int, out: Tensor) -> Tensor:
        return torch.cos(out.detach()).nan_to_num() / _FACTOR

    def upstream_of_kept(slot: int, out: Tensor) -> Tensor:
        return trial.mixed(upstream(slot, out), torch.zeros_like(out), trial.outs[slot], kept)

    def seen(outcome: Outcome, span: Span) -> list[Tensor]:
        pairs = zip_longest(outcome.grads, trial.ins)
        shared = [local_dense(each) for each, place in pairs if place is None and each is not None]
        # As one figure, since some are zero but for rounding, and an expert without rows has none.
        size = sum((each.abs().sum(dtype=torch.float32) for each in shared), torch.zeros(()))
        return [*_seen(trial, outcome.outs, span), *trial.rows_of(outcome.grads, trial.ins, span), size]

    before = seen(trial.run(base, upstream_of_kept if trial.learns else None), kept)
    few_rows = trial.run(trial.select_rows(base, kept), upstream if trial.learns else None)
    after = seen(few_rows, Span(0, kept.size, kept.size))
    bound = _COARSE if trial.is_narrow(before) or is_routed else _COARSE / 16
    return len(before) == len(after) and _near(before, after, bound)


def computes_alike(trial: TrialCall, other: Form) -> bool:
    """Whether a call gives identical results and gradients with the non-tensor arguments of the form `other`."""
    if (base := trial.finite_inputs()) is None:
        return False
    upstream, form = _noise if trial.learns else None, replace(trial.node.form, tree=other.tree)
    one, two = trial.run(base, upstream), trial.run(base, upstream, form)
    return _identical(one.outs, two.outs) and _identical(one.grads, two.grads)
