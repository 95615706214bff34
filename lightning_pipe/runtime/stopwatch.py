"""Times each unit's forward and backward passes in a real batch, and the pipeline's overhead for an action."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_pipe.graph.ir import Call
from lightning_pipe.graph.weights import Weights
from lightning_pipe.plan.timing import Timing
from lightning_pipe.runtime.observer import Bound, Observer, mark_time
from lightning_pipe.schedule import Action, Kind

_BEGINS, _ENDS, _HAS_GRADIENT = range(3)  # what a mark says of its unit


class ActionTiming(NamedTuple):
    """The measured length of one action, and when its units began and ended, in seconds since its input arrived."""

    action: Action
    marks: list[tuple[float, int, str]]
    length: float


class Stopwatch(Observer):
    """An observer that times each action and unit of one batch. On a GPU it records events, so nothing waits."""

    def __init__(self, observer: Observer, device: torch.device, weights: Weights) -> None:
        self._observer, self._device, self._weights = observer, device, weights
        self._hooks: dict[int, RemovableHandle] = {}
        self._actions: list[tuple[Action, Any, list[tuple[Any, int, str]], Any]] = []
        self._kind: Kind | None = None
        self._start: Any = None
        self._marks: list[tuple[Any, int, str]] = []
        self._now = partial(mark_time, device)

    @contextmanager
    def action(self, action: Action) -> Iterator[None]:
        with self._observer.action(action):
            self._kind, self._start, self._marks = action.kind, self._now(), []
            try:
                yield
            finally:
                self._kind = None
            self._actions.append((action, self._start, self._marks, self._now()))

    def received(self) -> None:
        self._observer.received()
        self._start = self._now()

    def _mark(self, meaning: int, unit: str, *_: Any) -> None:
        if self._kind is not None and (meaning != _HAS_GRADIENT or self._kind is Kind.WEIGHT_GRAD):
            self._marks.append((self._now(), meaning, unit))

    def wrap(self, call: Call, function: Bound) -> Bound:
        function = self._observer.wrap(call, function)
        if call.module is None:
            return function
        for weight in (self._weights.tensors[name] for name in call.weights):
            if weight.requires_grad and weight.is_leaf and id(weight) not in self._hooks:
                mark = partial(self._mark, _HAS_GRADIENT, call.label)
                self._hooks[id(weight)] = weight.register_post_accumulate_grad_hook(mark)
        return partial(self._call, call.label, function)

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    def _call(self, unit: str, function: Bound, tensors: list[Tensor]) -> list[Tensor]:
        if self._kind is not Kind.FORWARD:
            return function(tensors)
        self._mark(_BEGINS, unit)
        results = function(tensors)
        self._mark(_ENDS, unit)
        for each in results:
            if each.grad_fn is not None:
                each.grad_fn.register_prehook(partial(self._mark, _BEGINS, unit))
        return results

    def timed_actions(self) -> list[ActionTiming]:
        on_gpu = self._device.type == "cuda"
        if on_gpu and self._actions:
            self._actions[-1][3].synchronize()

        def since(start: Any, moment: Any) -> float:
            return max(float(start.elapsed_time(moment) / 1000 if on_gpu else moment - start), 0)

        return [
            ActionTiming(action, [(since(start, moment), *rest) for moment, *rest in marks], since(start, end))  # type: ignore[misc]
            for action, start, marks, end in self._actions
        ]


def margins(timed_actions: Sequence[ActionTiming]) -> list[tuple[float, float]]:
    """For each stage, the median time in a forward action before its first unit begins and after its last one ends."""
    found: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for action, marks, length in timed_actions:
        if action.kind is Kind.FORWARD and marks:
            found[action.stage].append((marks[0][0], length - marks[-1][0]))
    return [(median(before for before, _ in rows), median(after for _, after in rows)) for rows in found.values()]


def timing_of(
    timed_actions: Sequence[ActionTiming], before: float, after: float, recomputed: Collection[str]
) -> Timing:
    """From one rank's timed actions, find each unit's time for a microbatch, and the pipeline's overhead for an action.

    `before` and `after` are the usual overheads at an action's two ends. Time far beyond them is glue, such as the
    loss, and is charged to the nearest unit. The time to run `recomputed` units again is left out.
    """
    totals: dict[str, dict[Kind, float]] = defaultdict(lambda: defaultdict(float))
    runs: dict[tuple[str, Kind], set[int]] = defaultdict(set)
    overheads = []
    for (kind, _, microbatch), marks, length in timed_actions:
        begins = [(moment, unit) for moment, meaning, unit in marks if meaning == _BEGINS]
        if kind is Kind.WEIGHT_GRAD and not begins:
            ends = [(0.0, ""), *((moment, unit) for moment, _, unit in marks)]
            shares = [(unit, end - start) for (start, _), (end, unit) in pairwise(ends)]
        elif begins:
            is_forward = kind is Kind.FORWARD
            end = marks[-1][0] if is_forward else max(length - after, begins[-1][0])
            shares = [(unit, stop - start) for (start, unit), (stop, _) in pairwise([*begins, (end, "")])]
            glue = length - end - 2 * after if is_forward else begins[0][0] - 2 * (before + after)
            shares.append((begins[-1 if is_forward else 0][1], max(glue, 0)))
            kind = Kind.BACKWARD if kind is Kind.WEIGHT_GRAD else kind  # all of it had been put off
        else:
            continue
        overheads.append(length - sum(seconds for _, seconds in shares))
        for unit, seconds in shares:
            totals[unit][kind] += seconds
            runs[unit, kind].add(microbatch)
    count, times = len({action.microbatch for action, _, _ in timed_actions}), {}
    for unit, by_kind in totals.items():
        forward, whole, inputs, weights = (by_kind[kind] / count for kind in list(Kind)[:4])
        again = forward * (unit in recomputed)
        inputs_alone = max(inputs - again * len(runs[unit, Kind.INPUT_GRAD]) / count, 0)
        share = weights / (inputs_alone + weights) if inputs_alone else None
        times[unit] = forward, max(whole + inputs + weights - again, 0), share
    return Timing(times, fmean(overheads or [0]))
