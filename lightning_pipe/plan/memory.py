"""Predicts each rank's peak memory, by stepping through the actions of its schedule."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_pipe.plan.pieces import Piece
from lightning_pipe.plan.stages import split_at
from lightning_pipe.plan.usage import Usage
from lightning_pipe.schedule import Action, Kind, Layout, Schedule

PART_BYTES = 8 << 20  # in which a weight travels to another rank


class WeightSize(NamedTuple):
    """The device memory that one weight costs its rank, in bytes: itself, its gradient and its optimizer state."""

    weight: int
    gradient: int = 0
    state: int = 0  # of the optimizer, with the master copy
    update: int = 0  # needed during the optimizer's step, for all weights at once
    own_update: int = 0  # needed during that of this weight alone


@dataclass(frozen=True)
class Sizes:
    """The sizes and settings that bear on a rank's memory and do not depend on the microbatches, such as weights."""

    weights: Mapping[str, WeightSize]
    unplaced: int = 0  # the tensors that every rank has
    batch: int = 0  # with what the step computes from it alone
    batches: int = 1  # that are on the device at once
    accumulates: bool = False  # a batch may begin with the gradients of earlier ones
    has_replicas: bool = False
    holders: Mapping[str, Collection[int]] | None = None  # where the weights are now, if they may move
    has_state: bool = False  # the optimizer has some already

    @property
    def everywhere(self) -> int:
        return self.unplaced + self.batch * self.batches


class Savings(NamedTuple):
    """The names of the units whose activations are recomputed, or offloaded to the host, to save device memory."""

    recomputed: frozenset[str] = frozenset()
    offloaded: frozenset[str] = frozenset()


class RankMemory(NamedTuple):
    """A rank's peak memory in bytes, broken down into weights, gradients, activations and so on."""

    weights: float
    gradients: float
    optimizer: float
    copies: float = 0.0  # of weights, in 16 bits
    activations: float = 0.0
    buffers: float = 0.0  # the batch, and messages on their way
    working: float = 0.0  # space for the running pass, or for the optimizer's step

    @property
    def total(self) -> float:
        return sum(self)


@dataclass
class StageMemory:
    """The bytes that one microbatch needs on a stage: its saved activations, and the working space of each pass."""

    activation: float = 0.0
    deferred: float = 0.0  # in place of that, between the halves of a split backward
    forward: float = 0.0  # needed beyond the activation, during the pass
    early: float = 0.0  # likewise, until it offloads a call, which lets go of what an earlier pass was offloading
    backward: float = 0.0
    first_half: float = 0.0  # of a split backward
    second_half: float = 0.0
    leaving: float = 0.0  # for the host when the forward pass ends, and held through later forward passes
    casts: float = 0.0
    message: float = 0.0  # to the next stage, and its gradient back
    gradients: float = 0.0  # that this stage is the first of its rank to make
    offers: list[tuple[Usage, float]] = field(default_factory=list)  # calls, with the bytes that recomputing saves

    def working(self, is_split: bool) -> float:
        return max(self.forward, self.backward, self.first_half * is_split)


def stage_memories(
    pieces: Sequence[Piece], layout: Layout, sizes: Sizes, savings: Savings, scale: float
) -> list[StageMemory]:
    """Each stage's memory for one microbatch that is `scale` times as large as the measured one.

    `sizes` has the weights' bytes, and `savings` names the units that are recomputed or offloaded.
    """
    groups = split_at(pieces, layout.cuts)
    calls = [[call for piece in group for call in piece.calls] for group in groups]
    size_of = {key: size * scale for row in calls for call in row for key, size in call.sizes.items()}
    stages, crossing, held = [], _crossing(calls), set[Hashable]()
    for stage, rank in enumerate(layout.placement):
        # A stage keeps what it has received until its backward pass, which is a copy if it came from another rank.
        held = held if stage and rank == layout.placement[stage - 1] else set()
        received = crossing[stage - 1] - held if stage else set()
        held |= received
        names = [name for piece in groups[stage] for name in piece.weights if name in sizes.weights]
        one_gradient = max((sizes.weights[name].gradient for name in names), default=0)
        memory = _through_calls(calls[stage], size_of, held, savings, scale, sum(size_of[key] for key in received))
        memory.second_half = one_gradient * (1.5 if memory.casts else 1)
        memory.backward += memory.second_half
        memory.message = sum(size_of[key] for key in crossing[stage])
        stages.append(memory)
    counted: set[tuple[int, str]] = set()
    for memory, group, rank in reversed(list(zip(stages, groups, layout.placement))):
        new = {(rank, name) for piece in group for name in piece.weights if name in sizes.weights} - counted
        counted |= new
        memory.gradients = sum(sizes.weights[name].gradient for _, name in new)
    return stages


def _crossing(stages: Sequence[Sequence[Usage]]) -> list[set[Hashable]]:
    """For each stage, the ids of the tensors that it sends to the next, including those that it only passes on."""
    last_read = {key: stage for stage, calls in enumerate(stages) for call in calls for key in call.given}
    crossing: list[set[Hashable]] = [set() for _ in stages]
    for stage, calls in enumerate(stages):
        for key in (key for call in calls for key in call.made):
            for passed in crossing[stage : last_read.get(key, 0)]:
                passed.add(key)
    return crossing


def _through_calls(
    calls: Sequence[Usage], size_of: Mapping[Hashable, float], held: set[Hashable], savings: Savings, scale: float,
    received: float,
) -> StageMemory:  # fmt: skip
    """Predict a stage's memory for one microbatch, by adding up what its calls allocate and save, in order.

    `size_of` has tensors' bytes by id, `held` the ids already counted, and `received` the bytes of the stage's inputs.
    `savings` names the units to recompute or offload. `scale` is the microbatch's size relative to the measured one.
    """
    memory, live, moving = StageMemory(forward=received, early=received), received, 0.0
    for call in calls:
        is_recomputed, inner = call.is_recomputed or call.unit in savings.recomputed, call.inner * scale
        is_offloaded = call.unit in savings.offloaded and not is_recomputed
        given = sum(size_of.get(key, 0) for key in set(call.given) - held)
        memory.forward = max(memory.forward, live + given + call.forward * scale + call.casts * is_recomputed + moving)
        memory.early = memory.early if moving else memory.forward
        saved = set(call.given if call.unit in savings.recomputed else call.saved) - held
        held |= saved
        kept = sum(size_of.get(key, 0) for key in saved)
        live += kept + call.retained * scale + inner * (not is_recomputed and not is_offloaded)
        again = inner + call.casts if is_recomputed else inner * is_offloaded
        needed = live + call.backward * scale + again + moving
        memory.backward = max(memory.backward, needed)
        # By the time that the pass reaches the earlier calls, this one has left what it defers.
        memory.first_half = max(memory.first_half + call.deferred * scale, needed)
        moving = inner if is_offloaded else moving  # its copy overlaps with the next call, in both directions
        memory.casts += call.casts * (not is_recomputed)
        memory.deferred += call.deferred * scale
        if call.unit is not None and inner and not is_recomputed and not is_offloaded:
            unsaved = sum(size_of.get(key, 0) for key in set(call.given) - held)
            memory.offers.append((call, (inner - unsaved) * call.is_repeatable))
    memory.first_half, memory.leaving, memory.early = max(memory.first_half - live, 0), moving, memory.early - live
    memory.activation, memory.forward, memory.backward = live, memory.forward - live, max(memory.backward - live, 0)
    return memory


def between_batches(holders: Mapping[str, Collection[int]], sizes: Sizes, ranks: int) -> list[RankMemory]:
    """Each rank's memory between batches: during the gradient reduction or the optimizer's step, whichever is more."""
    own: list[list[WeightSize]] = [[WeightSize(0)] for _ in range(ranks)]
    summed = [0] * ranks
    for name, size in sizes.weights.items():
        for rank in holders[name]:
            own[rank].append(size)
            summed[rank] += size.gradient * (sizes.has_replicas or len(holders[name]) > 1)
    found = []
    for row, exchanged in zip(own, summed):
        weights, gradients, state, update, _ = map(sum, zip(*row))
        working = max(update + max(size.own_update for size in row), exchanged)
        found.append(RankMemory(weights, gradients, state, buffers=sizes.everywhere, working=working))
    return found


def first_batch_memory(pieces: Sequence[Piece], scale: float) -> float:
    """The peak activation bytes of the first batch before it has a plan, in trials and forward-only passes.

    No activations are kept then, so it is the largest need of one call, on `scale` times the measured microbatch.
    """
    sizes = {key: size for piece in pieces for call in piece.calls for key, size in call.sizes.items()}
    most = 0.0
    for piece in pieces:
        for call in piece.calls:
            given = sum(sizes.get(key, 0) for key in set(call.given))
            most = max(most, call.trial, (call.forward + given + piece.sent) * scale + call.casts)
    return most


def before_training(holders: Mapping[str, Collection[int]], sizes: Sizes, ranks: int, first: float) -> list[float]:
    """Each rank's peak bytes at startup: while the first batch is measured, and while weights move to follow the plan.

    `holders` are the ranks that each weight moves to, and `first` is the peak activation bytes of that measuring.
    """
    old, new, largest, leaving, coming, passing = ([0.0] * ranks for _ in range(6))
    for name, size in sizes.weights.items():
        before, after = set((sizes.holders or holders)[name]), set(holders[name])
        total = size.weight + size.state * sizes.has_state
        for amounts, members in ((old, before), (new, after), (leaving, before - after), (coming, after - before)):
            for rank in members:
                amounts[rank] += total
        if not after <= before:
            for rank in after ^ before:
                largest[rank] = max(largest[rank], total)
            if min(size.weight, PART_BYTES) > min(passing):  # all other ranks take part, with room for one part
                part = min(size.weight, PART_BYTES)
                passing = [each if rank in after | before else max(each, part) for rank, each in enumerate(passing)]
    # A rank that trades weights may get one before it can give one away.
    extra = map(max, map(min, largest, leaving, coming), passing)
    return [sizes.unplaced + sizes.batch + max(a + first, max(a, b) + c) for a, b, c in zip(old, new, extra)]


def peak_memories(
    schedule: Schedule, stages: Sequence[StageMemory], between: Sequence[RankMemory], sizes: Sizes
) -> list[RankMemory]:
    """Predict each rank's peak memory under a schedule. `between` is each rank's memory between batches."""
    peaks = []
    for order, on_the_way, rest in zip(schedule.actions, _messages_held(schedule, stages), between):
        peak, live, casts, leaving, flying = rest, 0.0, 0.0, 0.0, Counter[int]()
        gradients = rest.gradients if sizes.accumulates else 0.0
        for (kind, index, microbatch), buffers in zip(order, on_the_way):
            stage = stages[index]
            moments = [] if kind is Kind.FORWARD else [(gradients, casts, live)]
            if kind is Kind.FORWARD:
                live += stage.activation
                casts += stage.casts * (not flying[index])
                flying[index] += 1
            elif kind is Kind.INPUT_GRAD:
                live += stage.deferred - stage.activation
            else:
                live -= stage.activation if kind is Kind.BACKWARD else stage.deferred
                flying[index] -= 1
                casts -= stage.casts * (not flying[index])
                gradients = min(gradients + stage.gradients * (not microbatch), rest.gradients)
            working = {
                Kind.FORWARD: max(stage.forward, stage.early + leaving),
                Kind.INPUT_GRAD: stage.first_half,
                Kind.WEIGHT_GRAD: stage.second_half,
            }.get(kind, stage.backward)
            leaving = (stage.leaving or leaving) * (kind is Kind.FORWARD)
            if sizes.has_replicas and microbatch == schedule.microbatches - 1 and kind is not Kind.FORWARD:
                working += gradients * (kind is not Kind.INPUT_GRAD) * (index == min(flying))
            for moment in moments if kind is Kind.INPUT_GRAD else (*moments, (gradients, casts, live)):
                if rest.weights + rest.optimizer + rest.buffers + sum(moment) + buffers + working > peak.total:
                    peak = RankMemory(
                        rest.weights, moment[0], rest.optimizer, *moment[1:], rest.buffers + buffers, working
                    )
        peaks.append(peak)
    return peaks


def _messages_held(schedule: Schedule, stages: Sequence[StageMemory]) -> list[list[float]]:
    """For each rank and action, the bytes in its message buffers: unacknowledged sends, and early receives.

    A send is acknowledged by a later message from its receiver. Messages between two ranks arrive in order.
    """
    placement = dict(enumerate(schedule.placement))

    def ends(rank: int, action: Action) -> tuple[int, int, int]:
        step = 1 if action.kind is Kind.FORWARD else -1 * (action.kind is not Kind.WEIGHT_GRAD)
        return placement.get(action.stage - step, rank), placement.get(action.stage + step, rank), step

    numbers: dict[tuple[int, int, int], int] = {}  # by the direction, the stage that receives, and the microbatch
    channels: dict[tuple[int, int], list[float]] = defaultdict(list)  # the sizes of their messages
    for rank, order in enumerate(schedule.actions):
        for action in order:
            _, target, step = ends(rank, action)
            if target != rank:
                channels[rank, target].append(stages[action.stage - (step < 0)].message)
                numbers[step, action.stage + step, action.microbatch] = len(channels[rank, target])
    answers: dict[tuple[int, int], list[int]] = defaultdict(list)  # how many its sender had read, for each message
    for rank, order in enumerate(schedule.actions):
        read = Counter[int]()
        for action in order:
            source, target, step = ends(rank, action)
            if source != rank:
                read[source] = max(read[source], numbers[step, action.stage, action.microbatch])
            answers[rank, target].append(read[target])
    rows = []
    for rank, order in enumerate(schedule.actions):
        read, sent, retired, held, row = Counter[int](), Counter[int](), Counter[int](), 0.0, []
        for action in order:
            source, target, step = ends(rank, action)
            if source != rank:
                arriving, number = channels[source, rank], numbers[step, action.stage, action.microbatch]
                held += sum(arriving[read[source] : number]) - arriving[number - 1]
                read[source] = max(read[source], number)
                answered = answers[source, rank][read[source] - 1]
                held -= sum(channels[rank, source][retired[source] : answered])
                retired[source] = answered
            # A gradient is there while the pass runs, and a forward message may be read just before it is due.
            row.append(held + (arriving[number - 1] if source != rank else 0))
            if target != rank:
                held += channels[rank, target][sent[target]]
                sent[target] += 1
        rows.append(row)
    return rows
