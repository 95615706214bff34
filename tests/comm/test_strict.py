"""Every schedule, through the real channels, on connections as strict as NCCL's."""

import random

import pytest
import torch

from lightning_pipe.comm import Message, PointToPoint
from lightning_pipe.comm.payloads import SMALL_BYTES
from lightning_pipe.schedule import SCHEDULES, Kind, build_schedule, forward_only
from tests.comm.strict import Deadlock, Device, run_strictly

NAMES = (*SCHEDULES, "forward_only")
PLACEMENTS = {
    "line": lambda ranks: [*range(ranks)],
    "two loops": lambda ranks: [*range(ranks)] * 2,
    "three loops": lambda ranks: [*range(ranks)] * 3,
    "v": lambda ranks: [*range(ranks), *reversed(range(ranks))],
}
USUAL = {"interleaved": "two loops", "zbv": "v"}
RAMP = torch.arange(300.0)


def schedule_for(name, placement, microbatches):
    if name == "forward_only":
        return forward_only(placement, microbatches)
    return build_schedule(name, placement, microbatches)


def payload(step, stage, microbatch):
    """Its values say where it is from, and its size changes from one message to the next."""
    start = 10 * microbatch + stage
    return RAMP[start : start + 3 + step + (stage + microbatch) % 3]


def execute(channels, placement, actions):
    """Returns the most sends that were ever held."""
    p2p, held = PointToPoint(channels, placement), 0
    for kind, stage, microbatch in actions:
        if kind is Kind.WEIGHT_GRAD:
            continue
        step = 1 if kind is Kind.FORWARD else -1
        receive, send = (p2p.recv_forward, p2p.send_forward) if step == 1 else (p2p.recv_backward, p2p.send_backward)
        message, source = receive(stage, microbatch), stage - step
        if 0 <= source < len(placement):
            assert message.header == (step, source, microbatch)
            assert torch.equal(message.tensors[0], payload(step, source, microbatch))
        else:
            assert message is None
        send(Message((step, stage, microbatch), [payload(step, stage, microbatch)]), stage, microbatch)
        held = max(held, channels.in_flight)
    p2p.flush()
    assert channels.in_flight == 0
    return held


def run(placement, actions, **options):
    return run_strictly(len(actions), lambda channels: execute(channels, placement, actions[channels.rank]), **options)


def run_every_size(name, shape):
    for ranks in range(1, 9):
        for microbatches in range(1, 21):
            placement = PLACEMENTS[shape](ranks)
            run(placement, schedule_for(name, placement, microbatches).actions)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_every_schedule_runs_on_1_to_8_ranks_with_1_to_20_microbatches(name):
    run_every_size(name, USUAL.get(name, "line"))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", PLACEMENTS)
@pytest.mark.sample(2)
def test_every_schedule_runs_on_every_placement(name, shape):
    run_every_size(name, shape)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("placement", [[0, 1, 1, 0], [0, 1, 2, 2, 1, 0], [0, 1, 2, 1, 0, 2, 2, 0]], ids=str)
def test_routes_that_turn_back(name, placement):
    run(placement, schedule_for(name, placement, 5).actions)


def test_a_crossed_order_of_actions_is_caught():
    first, last = build_schedule("1f1b", [0, 1], 2).actions
    assert [action.kind for action in first[:3]] == [Kind.FORWARD, Kind.FORWARD, Kind.BACKWARD]
    # Rank 0 now wants a gradient before its second forward, and rank 1 wants that forward before its first backward.
    crossed = [first[0], first[2], first[1], first[3]], sorted(last)
    with pytest.raises(Deadlock, match="rank 0 waits in a recv, rank 1 waits in a recv"):
        run([0, 1], crossed)


def test_sends_that_cross_on_one_communicator_are_caught():
    """This is the mistake that passes on gloo and hangs on NCCL."""
    actions = build_schedule("1f1b", [0, 1], 4).actions
    run([0, 1], actions)
    with pytest.raises(Deadlock):
        run([0, 1], actions, share_directions=True)


@pytest.mark.parametrize("separate_payloads", [False, True])
@pytest.mark.parametrize("name", ["1f1b", "interleaved", "forward_only"])
def test_held_sends_do_not_grow_with_the_microbatches(name, separate_payloads):
    placement = PLACEMENTS[USUAL.get(name, "line")](3)
    few, many = (
        max(run(placement, schedule_for(name, placement, count).actions, separate_payloads=separate_payloads))
        for count in (24, 72)
    )
    assert many <= few < 24


def run_with_syncs(schedule, chance, follows=True):
    """Each message is two transfers. Returns the most receives that waited, and the most that lay unclaimed."""
    rng, large = random.Random(0), torch.zeros(SMALL_BYTES + 1, dtype=torch.uint8)
    devices = [Device(lambda: rng.random() < chance) for _ in schedule.actions]

    def program(channels):
        p2p, device, taken, most = PointToPoint(channels, schedule.placement), devices[channels.rank], 0, 0
        if follows:
            p2p.follow(schedule)
        for kind, stage, microbatch in schedule.actions[channels.rank]:
            if kind is not Kind.WEIGHT_GRAD:
                is_forward = kind is Kind.FORWARD
                source = stage + (-1 if is_forward else 1)
                if (message := (p2p.recv_forward if is_forward else p2p.recv_backward)(stage, microbatch)) is not None:
                    assert message.tensors[1].tolist() == [source, microbatch]
                    taken += schedule.placement[source] != channels.rank
                message = Message(None, [large, torch.tensor([stage, microbatch])])
                (p2p.send_forward if is_forward else p2p.send_backward)(message, stage, microbatch)
            most = max(most, sum(each.kind == "recv" for each in device.launched) // 2 - taken)
        p2p.flush()
        return most

    unclaimed = run_strictly(len(devices), program, devices=devices)
    return max(device.most_waiting_receives for device in devices), max(unclaimed)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("chance", [0.3, 1])
def test_syncs_inside_the_calls_and_the_bound_on_waiting_receives(name, chance):
    for ranks in (2, 3, 5):
        waiting, _ = run_with_syncs(schedule_for(name, PLACEMENTS[USUAL.get(name, "line")](ranks), 11), chance)
        assert waiting <= 4  # one message from each neighbour


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zbv"])
def test_syncs_deadlock_a_schedule_that_is_not_followed(name):
    with pytest.raises(Deadlock):
        run_with_syncs(schedule_for(name, PLACEMENTS[USUAL.get(name, "line")](4), 8), 1, follows=False)


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zbv", "forward_only"])
def test_early_receives_do_not_grow_with_the_microbatches(name):
    placement = PLACEMENTS[USUAL.get(name, "line")](3)
    few, many = (run_with_syncs(schedule_for(name, placement, count), 0)[1] for count in (12, 36))
    assert 0 < many <= few <= 6
