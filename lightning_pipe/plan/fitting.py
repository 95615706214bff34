"""Searches for the fastest plan within the memory limit, by moving cuts and by offloading or recomputing units.

Layouts are compared by a quick estimate. Only the best few get a schedule, and an exact prediction of memory.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from lightning_pipe.options import MICROBATCHES_PER_RANK, Options
from lightning_pipe.plan.costs import Machine, time_factor
from lightning_pipe.plan.memory import (
    RankMemory,
    Savings,
    Sizes,
    StageMemory,
    before_training,
    between_batches,
    first_batch_memory,
    peak_memories,
    stage_memories,
)
from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.stages import holders_of, split_at
from lightning_pipe.schedule import Layout, StageCost, build_schedule, stage_costs
from lightning_pipe.schedule.bound import lower_bound
from lightning_pipe.schedule.build import WHOLE_BACKWARD
from lightning_pipe.schedule.costs import rank_totals
from lightning_pipe.schedule.cuts import shifted
from lightning_pipe.schedule.layouts import first_layouts
from lightning_pipe.schedule.memory import memory_limit
from lightning_pipe.schedule.simulator import price

HEADROOM = 0.95  # the share of the limit that a prediction may fill
_BLENDS = (0.0, 0.5, 0.9, 0.99)  # how much memory counts beside time, in the cuts that the search starts from
_EFFORT = 600_000  # calls and weights that the search for cuts looks at. It is never timed, so every run plans alike.
_DISAPPOINTING = 1.1  # times its estimate, from which a plan is built again with each of the cautions
_CAUTIONS = (1.5, 2.0, 3.0)
_CLIMBED, _BUILT, _TIGHTENINGS, _OWN_TIGHTENINGS = 6, 3, 6, 2


class Cutting(NamedTuple):
    """One way to cut the batch: the number of microbatches, and their size relative to the one that was measured."""

    microbatches: int
    scale: float = 1.0  # of a microbatch, against the measured one


def scheduled(microbatches: int, window: int, ranks: int, options: Options) -> int:
    """The number of microbatches in the schedule to plan for, when `window` accumulated batches may run as one.

    Each batch has `microbatches`. Joining is counted only up to four per rank, since peak memory stops growing there.
    """
    joined = min(microbatches * window, MICROBATCHES_PER_RANK * ranks) if ranks > 1 else 1
    return microbatches if options.schedule == "gpipe" else max(microbatches, joined)


@dataclass(frozen=True)
class Fit:
    """A layout with its predicted time and peak memory, and the units that it offloads or recomputes."""

    layout: Layout
    cutting: Cutting
    costs: tuple[StageCost, ...]
    savings: Savings
    room: Sequence[float] | None  # of each rank for activations, if that decides the order of actions
    peaks: list[RankMemory]
    starting: list[float]  # each rank's peak before the first step
    time: float

    @property
    def needed(self) -> float:
        """The smallest `memory_limit` under which this plan fits, in bytes."""
        return max(*self.starting, *(peak.total for peak in self.peaks)) / HEADROOM


class _Estimate(NamedTuple):
    """A quick score of a layout, first by its bytes over the limit and then by its time. Lower is better."""

    excess: float  # over the limit, with all that could be saved
    time: float
    spread: float  # breaks ties in favour of even ranks


@dataclass(frozen=True)
class Problem:
    """The search for the fastest plan that fits a memory limit, with all its inputs.

    `cuts`, `layout` and `holders`, if given, fix the cuts, the stages' ranks and the weights' ranks.
    """

    pieces: Sequence[Piece]
    sizes: Sizes
    options: Options
    ranks: int
    machine: Machine
    limit: float
    cuttings: Sequence[Cutting]
    overhead: float
    update_time: Callable[[Layout], float]
    cuts: Sequence[int] | None = None
    layout: Layout | None = None
    holders: Mapping[str, frozenset[int]] | None = None
    pinned: Collection[str] = ()  # weights that every rank holds
    holds_all: bool = False  # every microbatch goes forward before any goes backward
    window: int = 1  # the batches that may share a schedule
    caution: float = 1.0  # the estimate of the microbatches in flight is multiplied by it
    compared: int = _BUILT  # layouts that fit, of which the fastest is taken

    def _count(self, cutting: Cutting) -> int:
        return scheduled(cutting.microbatches, 1 if self.holds_all else self.window, self.ranks, self.options)

    def as_it_is(self, layout: Layout, costs: Sequence[StageCost]) -> Fit:
        """Predict the time and memory of a given layout, without changing anything to meet the memory limit."""
        offloaded = [call.unit for piece in self.pieces for call in piece.calls if call.unit and self.options.offloads]
        return self._predict(layout, self.cuttings[0], tuple(costs), Savings(offloaded=frozenset(offloaded)), None)

    def solve(self) -> Fit:
        """The fastest plan that fits the memory limit. If none does, the one that needs the least memory."""
        fits, ranking = list[Fit](), self._ranking()
        for layout, cutting in ranking[: 2 * _BUILT]:
            if sum(fit.needed <= self.limit for fit in fits) < self.compared:
                fits.append(self._build(layout, cutting))
        if self.compared > 1:
            fits += list(self._alternatives(fits, ranking))
        if all(fit.needed > self.limit for fit in fits):
            fits.append(self.smallest())
        return min(fits, key=self._preference)

    def _alternatives(self, fits: Sequence[Fit], ranking: Sequence[tuple[Layout, Cutting]]) -> Iterator[Fit]:
        """Yield more plans to compare with `fits`, those built so far, in case the quick estimate misranked them.

        They are the best 1f1b layout in `ranking` and, if the best plan is slower than estimated, variants of it that
        recompute or offload more units, so that more microbatches can be in flight.
        """
        if all(fit.layout.schedule != "1f1b" for fit in fits):
            yield from (self._build(*each) for each in [each for each in ranking if each[0].schedule == "1f1b"][:1])
        best = min(fits, key=self._preference)
        if best.time > _DISAPPOINTING * self._estimate(best.layout, best.cutting)[0].time:
            yield from (replace(self, caution=each)._build(best.layout, best.cutting) for each in _CAUTIONS)

    def _preference(self, fit: Fit) -> tuple[float, float]:
        return max(fit.needed, self.limit), fit.time

    def roughly(self) -> tuple[float, float]:
        """Quickly estimate (bytes over the memory limit, seconds) for the best of the layouts with balanced cuts.

        It neither moves cuts nor builds a schedule, as `solve` does.
        """
        layouts = dict.fromkeys(self._starts(cutting := self.cuttings[0]))
        return min(self._estimate(layout, cutting)[0] for layout in layouts)[:2]

    def copying(self, layout: Layout, savings: Savings) -> float:
        """The seconds that the busiest rank needs to copy one microbatch's offloaded activations to the host."""
        calls = [[call for piece in group for call in piece.calls] for group in split_at(self.pieces, layout.cuts)]
        moved = [sum(call.inner for call in row if call.unit in savings.offloaded) for row in calls]
        return max(rank_totals(layout.placement, moved)) / (self.machine.host_bytes or math.inf)

    def smallest(self) -> Fit:
        """The plan that needs the least memory.

        It is found without regard to the limit, so an error message can name a `memory_limit` that is sure to work.
        """
        return self._smallest

    @cached_property
    def _smallest(self) -> Fit:
        tight = replace(self, limit=0, cuttings=self.cuttings[-1:])
        return tight._build(*tight._ranking()[0])

    def _starts(self, cutting: Cutting) -> Iterator[Layout]:
        if self.layout is not None:
            yield self.layout
            if self.options.schedule == "auto":
                yield replace(self.layout, schedule="1f1b" if len(self.layout.cuts) == self.ranks else "interleaved")
            return
        times = [piece.cost.time for piece in self.pieces]
        sizes = [
            sum(sum(self.sizes.weights[name][:4]) for name in piece.weights if name in self.sizes.weights)
            + piece.cost.activation * cutting.scale
            for piece in self.pieces
        ]
        time, size, options = sum(times) or 1, sum(sizes) or 1, self.options
        for blend in _BLENDS:
            mixed = [(1 - blend) * each / time + blend * other / size for each, other in zip(times, sizes)]
            yield from first_layouts(
                mixed, self.ranks, self._count(cutting), options.schedule, options.chunks_per_rank, self.cuts
            )

    def _ranking(self) -> list[tuple[Layout, Cutting]]:
        """Candidate layouts, best estimate first: one for each schedule, order of ranks and count of microbatches."""
        best: dict[tuple, tuple[_Estimate, Layout, Cutting]] = {}
        for cutting in self.cuttings:
            for layout in dict.fromkeys(self._starts(cutting)):
                found = self._estimate(layout, cutting)[0], layout, cutting
                key = layout.schedule, layout.placement, cutting
                best[key] = min(best.get(key, found), found, key=lambda each: each[0])
        ranking = sorted(best.values(), key=lambda each: each[0])
        if self.layout is None and self.cuts is None:
            ranking[:_CLIMBED] = [self._climb(*each) for each in ranking[:_CLIMBED]]
        return [each[1:] for each in sorted(ranking, key=lambda each: each[0])]

    def _climb(self, estimate: _Estimate, layout: Layout, cutting: Cutting) -> tuple[_Estimate, Layout, Cutting]:
        """Improve a layout's cuts by hill climbing: move one piece at a time between stages while the score improves.

        `estimate` is its quick score so far, and `cutting` the number and size of the microbatches, which stay fixed.
        """
        effort = _EFFORT // _CLIMBED // (sum(len(piece.calls) for piece in self.pieces) + len(self.sizes.weights))
        stages, has_moved = range(len(layout.cuts)), True
        moves = sorted(((a, b) for a in stages for b in stages if a != b), key=lambda move: abs(move[0] - move[1]))
        while has_moved:
            has_moved = False
            for source, target in moves:
                while effort > 0 and [*layout.cuts, len(self.pieces)][source + 1] - layout.cuts[source] > 1:
                    effort -= 1
                    moved = replace(layout, cuts=shifted(layout.cuts, source, target))
                    if (found := self._estimate(moved, cutting)[0]) >= estimate:
                        break
                    estimate, layout, has_moved = found, moved, True
        return estimate, layout, cutting

    def _apart_from_batches(self, layout: Layout) -> tuple[list[RankMemory], list[float]]:
        holders = self.holders or holders_of(split_at(self.pieces, layout.cuts), layout.placement, self.sizes.weights)
        holders = {**holders, **dict.fromkeys(self.pinned, frozenset(range(self.ranks)))}
        starting = before_training(holders, self.sizes, self.ranks, self._first_batch)
        return between_batches(holders, self.sizes, self.ranks), starting

    @cached_property
    def _first_batch(self) -> float:
        """The peak activation bytes of the first batch, whose calls are run to find their costs before planning."""
        return first_batch_memory(self.pieces, self.cuttings[-1].scale)

    def _costs(self, layout: Layout, cutting: Cutting, savings: Savings) -> tuple[StageCost, ...]:
        costs = []
        for piece in self.pieces:
            cost, fixed = piece.repeating(savings.recomputed), sum(call.fixed_time for call in piece.calls)
            factor = time_factor(cost.time, fixed, cutting.scale)
            times = cost.forward * factor, cost.input_grad * factor, cost.weight_grad * factor
            costs.append(StageCost(*times, 0, cost.transfer, cost.splitting))
        return stage_costs(costs, layout.cuts)

    def _estimate(
        self, layout: Layout, cutting: Cutting, margins: Sequence[float] | None = None
    ) -> tuple[_Estimate, Savings, list[float]]:
        """Score a layout without building its schedule, and choose the units to offload or recompute.

        `cutting` is the number and size of the microbatches. Returns the score, those units, and the bytes that each
        rank has left for activations if it keeps its `margins`, also in bytes, free.
        """
        count, placement, costs = self._count(cutting), layout.placement, self._costs(layout, cutting, Savings())
        stages = stage_memories(self.pieces, layout, self.sizes, Savings(), cutting.scale)
        loads = rank_totals(placement, [cost.time + 2 * self.overhead for cost in costs])
        period, is_split = max(loads) or 1.0, layout.schedule not in WHOLE_BACKWARD and not self.holds_all
        # By Little's law, a stage holds as many microbatches as begin while one goes to the end and back.
        lives = list(accumulate(cost.time + 2 * (self.overhead + cost.transfer) for cost in reversed(costs)))[::-1]
        holds_all = self.holds_all or layout.schedule == "gpipe"
        flying = [count if holds_all else min(count, max(1.0, self.caution * life / period)) for life in lives]
        choices = []
        for rank, (rest, start) in enumerate(zip(*self._apart_from_batches(layout))):
            own = [index for index, each in enumerate(placement) if each == rank]
            free = self.limit * HEADROOM - (margins[rank] if margins else 0)
            near = [stages[index].message for stage in own for index in (stage - 1, stage) if index >= 0]
            working = max(stages[index].working(is_split) for index in own) + 2 * max(near)
            room = free - rest.total + rest.working - working - sum(stages[index].casts for index in own)
            held = [(stages[index], flying[index], count if holds_all else 1) for index in own]
            choice = self._choose_savings(held, room, loads[rank], period, cutting.scale, is_split)
            choices.append(choice._replace(excess=max(choice.excess, max(rest.total, start) - self.limit * HEADROOM)))
        slowest = max(choice.period for choice in choices)
        time = lower_bound(placement, costs, count, is_split, self.overhead) + (count - 1) * (slowest - period)
        time = time * cutting.microbatches * self.window / count + self.update_time(layout)
        excesses = [max(choice.excess, 0) for choice in choices]
        spread = sum(each**2 for each in excesses) or sum(choice.period**2 for choice in choices)
        savings = Savings(*(frozenset().union(*each) for each in zip(*(choice.savings for choice in choices))))
        return _Estimate(max(excesses), float(f"{time:.6g}"), spread), savings, [choice.room for choice in choices]

    def _choose_savings(
        self, held: list[tuple[StageMemory, float, int]], room: float, load: float, period: float, scale: float,
        is_split: bool,
    ) -> "_Choice":  # fmt: skip
        """Choose the units that one rank offloads or recomputes, so that its activations fit in `room` bytes.

        `held` has its stages, each with its microbatches in flight at full speed and at the least. `load` is its time
        per microbatch, `period` the slowest rank's, `scale` a microbatch's relative size; `is_split` means zero-bubble.
        """
        options, link = self.options, self.machine.host_bytes
        sizes = [stage.activation for stage, _, _ in held]
        floors = [stage.deferred * is_split for stage, _, _ in held]
        offers = [(call, saved, at) for at, (stage, _, _) in enumerate(held) for call, saved in stage.offers]
        offers.sort(key=lambda offer: offer[0].cost.forward / (offer[0].inner * held[offer[2]][1]))
        may_offload = bool(link) and options.offloads is not False and not is_split
        recomputed, offloaded, copying, pinned, working = list[str](), list[str](), 0.0, 0.0, 0.0

        def now() -> _Choice:
            left, each = room - working, list(map(max, sizes, floors))
            wanted = sum(size * count for size, (_, count, _) in zip(each, held))
            least = sum(size * count for size, (_, _, count) in zip(each, held))
            waiting = period * wanted / max(left, least) if wanted > left and least else 0.0
            savings = Savings(frozenset(recomputed), frozenset(offloaded))
            return _Choice(max(least - left, 0), max(load, copying, waiting, period), savings, left)

        best = now()
        for call, saved, at in offers:
            if not best.excess and best.period <= period and not options.offloads:
                break
            size, unit = call.inner * scale, str(call.unit)
            # No more is pinned on the host than the device may hold.
            is_cheap = copying + size / (link or 1) <= load and pinned + size * held[at][1] <= self.limit
            if options.offloads or (may_offload and (is_cheap or options.recomputed is not None or saved <= 0)):
                offloaded.append(unit)
                copying, pinned = copying + size / (link or math.inf), pinned + size * held[at][1]
                sizes[at], working = sizes[at] - size, max(working, size * min(len(offloaded), 2))
            elif options.recomputed is None and saved > 0:
                recomputed.append(unit)
                sizes[at], working, load = sizes[at] - saved, max(working, size), load + call.cost.forward * scale
            if (choice := now())[:2] < best[:2] or options.offloads:
                best = choice
        return best

    def _build(self, layout: Layout, cutting: Cutting) -> Fit:
        """Build a layout's schedule for `cutting`, a number and size of microbatches, and predict its time and memory.

        While a rank is over the memory limit, it retries a few times with less room for activations.
        """
        margins, fits = [0.0] * self.ranks, []
        for attempt in range(_TIGHTENINGS):
            _, savings, room = self._estimate(layout, cutting, margins)
            fits.append(fit := self._predict(layout, cutting, self._costs(layout, cutting, savings), savings, room))
            if fit.needed <= self.limit or not self.limit:
                break
            excesses = [max(peak.total - self.limit * HEADROOM, 0) for peak in fit.peaks]
            if attempt >= _OWN_TIGHTENINGS:  # messages that waited at one rank now wait at the next
                excesses = [max(excesses)] * self.ranks
            margins = [1.5 * margin + excess if excess else margin for margin, excess in zip(margins, excesses)]
        return min(fits, key=lambda fit: fit.needed)

    def _predict(
        self, layout: Layout, cutting: Cutting, costs: tuple[StageCost, ...], savings: Savings,
        room: Sequence[float] | None,
    ) -> Fit:  # fmt: skip
        stages = stage_memories(self.pieces, layout, self.sizes, savings, cutting.scale)
        count = self._count(cutting)
        name, share = ("gpipe", 1.0) if self.holds_all else (layout.schedule, self.options.activation_memory)
        if room is not None:
            sizes = [max(each.activation, each.deferred * (name not in WHOLE_BACKWARD), 1) for each in stages]
            costs = tuple(replace(cost, activation=size) for cost, size in zip(costs, sizes))
            most = memory_limit(layout.placement, costs, count, share) if share != 1 else math.inf
            room = None if name == "gpipe" else tuple(min(each, most) for each in room)
        schedule = build_schedule(name, layout.placement, count, costs, share, room)
        resting, starting = self._apart_from_batches(layout)
        peaks = peak_memories(schedule, stages, resting, self.sizes)
        copying = self.copying(layout, savings) * cutting.scale
        time = max(price(schedule.actions, layout.placement, costs, self.overhead), copying * count)
        time = time * cutting.microbatches * self.window / count + self.update_time(layout)
        return Fit(layout, cutting, costs, savings, room, peaks, starting, time)


class _Choice(NamedTuple):
    excess: float
    period: float  # from one microbatch to the next
    savings: Savings
    room: float
