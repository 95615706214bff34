"""Schedules on simulated devices, whose syncs wait for every transfer and collective that the rank has launched."""

import random
from collections import Counter, defaultdict, deque

import pytest

from lightning_pipe.schedule import SCHEDULES, Kind, StageCost, build_schedule, forward_only, one_at_a_time, simulate
from lightning_pipe.schedule.costs import SPLIT_SURCHARGE
from lightning_pipe.schedule.textbook import looped_placement, v_placement
from lightning_pipe.schedule.transfers import Transfer, early_receives
from tests.schedule.cases import random_pipelines


def steps_of(schedule, rank, early):
    """The rank's actions, each between its receive and its send, and the early receives before those."""
    placement = dict(enumerate(schedule.placement))
    for action in schedule.actions[rank]:
        kind, stage, microbatch = action
        direction, step = ("forward", 1) if kind is Kind.FORWARD else ("backward", -1)
        for source, target in ((stage - step, stage), (stage, stage + step)):
            if source == stage:
                yield action
            if kind is not Kind.WEIGHT_GRAD and placement.get(source, rank) != placement.get(target, rank):
                transfer = Transfer(placement[source], placement[target], (direction, target, microbatch))
                yield from (*early.get(transfer, ()), transfer)


class Devices:
    """Pipelines side by side. With two, each action launches a collective with its twin, as on a tensor axis."""

    def __init__(self, schedule, early, syncs, pipelines=1):
        self.syncs, self.pipelines = syncs, pipelines
        self.frames, self.launches = defaultdict(deque), Counter()
        self.ranks = {
            (pipeline, rank): self.run(pipeline, rank, steps_of(schedule, rank, early[rank] if early else {}))
            for pipeline in range(pipelines)
            for rank in range(len(schedule.actions))
        }

    def run(self, pipeline, rank, steps):
        """Yields what it waits for. A receive reads its channel in order, and launches all that it passes."""
        launched, read = [], set()

        def sync(in_action=False):
            if launched and (in_action or self.syncs != "in actions") and self.draws():
                while launched:
                    while self.launches[launched[-1]] < 2:
                        yield launched[-1]
                    launched.pop()

        def launch(operation):
            yield from sync()
            self.launches[operation] += 1
            self.wake(operation)
            launched.append(operation)
            yield from sync()

        for step in steps:
            if not isinstance(step, Transfer):
                if self.pipelines == 2:
                    yield from launch(step)
                yield from sync(in_action=True)
                continue
            channel = "channel", pipeline, step.sender, step.receiver
            if step.sender == rank:
                yield from sync()
                self.frames[channel].append(step)
                self.wake(channel)
                yield from launch((pipeline, step))
            while step.receiver == rank and step not in read:
                while not self.frames[channel]:
                    yield channel
                read.add(found := self.frames[channel].popleft())
                yield from launch((pipeline, found))

    def draws(self):
        return isinstance(self.syncs, str) or self.syncs()

    def wake(self, event):
        self.ready += self.waiting.pop(event, ())

    def stuck(self):
        self.ready, self.waiting = list(self.ranks), defaultdict(list)
        while self.ready:
            if (event := next(self.ranks[name := self.ready.pop()], None)) is not None:
                self.waiting[event].append(name)
        return sorted(name for names in self.waiting.values() for name in names)


def usual(name, ranks, microbatches, costs=None):
    placement = v_placement(ranks) if name == "zbv" else looped_placement(ranks, 1 + (name == "interleaved"))
    if name == "forward_only":
        return forward_only(looped_placement(ranks, 2), microbatches)
    return build_schedule(name, placement, microbatches, costs and [costs() for _ in placement])


def assert_safe(schedule, rng, pipelines):
    early, chance = early_receives(schedule), rng.choice([0.05, 0.3, 0.7])
    assert not Devices(schedule, early, "everywhere", pipelines).stuck()
    assert not Devices(schedule, early, lambda: rng.random() < chance, pipelines).stuck()


@pytest.mark.parametrize("name", [*SCHEDULES, "auto", "forward_only"])
def test_syncs_at_any_points_on_2_to_64_ranks(name):
    rng = random.Random(name)
    for ranks in (2, 3, 4, 5, 8, 16, 33, 64):
        assert_safe(usual(name, ranks, 2 * ranks + 1 if ranks <= 8 else 8), rng, 1 + (ranks <= 8))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SCHEDULES, "forward_only"])
def test_syncs_in_the_steady_state_of_64_ranks(name):
    assert_safe(usual(name, 64, 128), random.Random(name), 1)


def test_syncs_on_any_placement_with_any_costs():
    rng = random.Random(0)
    for placement, microbatches, costs in rng.sample(list(random_pipelines("syncs")), 40):
        assert_safe(build_schedule(rng.choice(SCHEDULES), placement, microbatches, costs), rng, 2)
        assert_safe(one_at_a_time(placement, 2, backward=True), rng, 2)


@pytest.mark.parametrize(
    ("name", "syncs"), [("interleaved", "in actions"), ("zbv", "in actions"), ("1f1b", "everywhere")]
)
def test_receives_that_wait_until_they_are_needed_deadlock(name, syncs):
    schedule = usual(name, 4, 8)
    assert not Devices(schedule, None, lambda: False).stuck()
    assert Devices(schedule, None, syncs).stuck()


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_early_receive_waits_if_the_costs_are_right(name):
    rng = random.Random(name)
    schedule = usual(name, 4, 12, lambda: StageCost(*(rng.uniform(0.5, 1.5) for _ in range(3))))
    timeline = simulate(schedule, schedule.costs, split_surcharge=SPLIT_SURCHARGE)
    ends = {action: end for row in timeline.actions for action, _, end in row}
    sent = {}
    for rank in range(4):
        for step in steps_of(schedule, rank, {}):
            if not isinstance(step, Transfer):
                now = ends[step]
            elif step.sender == rank:
                sent[step] = now
    for early in early_receives(schedule):
        assert all(sent[other] <= sent[transfer] for transfer, others in early.items() for other in others)
    assert len(set(schedule.costs)) > 1
