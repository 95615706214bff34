import contextlib
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_pipe.comm import Channels, Message, PointToPoint, lane
from lightning_pipe.comm.channels import WATCH_AFTER
from lightning_pipe.comm.payloads import SMALL_BYTES
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.schedule import build_schedule
from tests.comm.helpers import assert_same, awkward_tensors, far_apart, opened
from tests.comm.strict import Device, run_strictly
from tests.comm.test_strict import execute

all_paths = pytest.mark.parametrize("path", ["socket", "in the frame", "separate payloads"])


def on_gloo(program, path, *args):
    with opened(one_machine=path == "socket") as topology:
        channels = Channels(topology, separate_payloads=True) if path == "separate payloads" else topology.channels
        return program(channels, *args)


def send_awkward_tensors(channels):
    p2p, weight = PointToPoint(channels, [0, 1]), torch.ones(3, requires_grad=True)
    if channels.rank == 0:
        tensors = [*awkward_tensors(), weight, weight, torch.eye(2).to_sparse()]
        p2p.send_forward(Message({"shape": torch.Size([2])}, tensors), 0, 0)
        p2p.flush()
        return
    header, (*tensors, first, second, sparse) = p2p.recv_forward(1, 0)
    assert header == {"shape": (2,)}
    for actual, expected in zip(tensors, awkward_tensors(), strict=True):
        assert_same(actual, expected)
    assert torch.equal(sparse.to_dense(), torch.eye(2))
    # In-place writes would raise if the tensors required gradients or shared a version counter.
    loss = (first * weight).sum()
    second.add_(1)
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


@all_paths
def test_tensors_arrive_as_they_were_and_independent(ranks, path):
    ranks.run(2, on_gloo, send_awkward_tensors, path)
    run_strictly(2, send_awkward_tensors, path == "separate payloads")


def send_small_and_large(channels):
    p2p, large = PointToPoint(channels, [0, 1]), torch.arange(float(SMALL_BYTES)).view(4, -1).t()
    tensors = [torch.tensor(True), large, *awkward_tensors(), large + 1, torch.tensor(0.5)]
    p2p.send_forward(Message(None, tensors), channels.rank, 0)
    if (message := p2p.recv_forward(channels.rank, 0)) is not None:
        for actual, expected in zip(message.tensors, tensors, strict=True):
            assert_same(actual, expected)
    p2p.flush()


def test_the_small_tensors_of_a_message_are_one_transfer():
    devices = [Device(lambda: False) for _ in range(2)]
    run_strictly(2, send_small_and_large, devices=devices)
    assert [[each.kind for each in device.launched] for device in devices] == [["send"] * 3, ["recv"] * 3]


def overwrite_after_sending(channels):
    p2p, sizes = PointToPoint(channels, [0, 1]), [1, 5000, 2, 400_000, 400_000, 0, *[3] * 70, 400_000]
    if channels.rank == 0:
        for microbatch, size in enumerate(sizes):
            tensor = torch.full((size,), microbatch)
            p2p.send_forward(Message(None, [tensor]), 0, microbatch)
            tensor.fill_(-1)
    dist.barrier()  # no send has waited for its receive
    if channels.rank == 1:
        for microbatch, size in reversed(list(enumerate(sizes))):
            assert torch.equal(p2p.recv_forward(1, microbatch).tensors[0], torch.full((size,), microbatch))
    p2p.flush()


@all_paths
def test_sends_do_not_wait_and_receives_come_in_any_order(ranks, path):
    ranks.run(2, on_gloo, overwrite_after_sending, path)


def send_giants(path):
    with mock.patch.object(lane, "MAX_CAPACITY", 1 << 16):
        on_gloo(overwrite_after_sending, path)


@pytest.mark.parametrize("path", ["socket", "in the frame"])
def test_frames_too_large_to_keep_a_buffer_for(ranks, path):
    ranks.run(2, send_giants, path)


def run_schedule(channels, name, placement):
    actions = build_schedule(name, placement, 7).actions[channels.rank]
    for _ in range(2):
        execute(channels, placement, actions)
    with torch.inference_mode():
        execute(channels, placement, actions)


@all_paths
@pytest.mark.parametrize("placement", [[0, 1, 0, 1], [0, 1, 2, 0, 1, 2], [0, 1, 2, 2, 1, 0]], ids=str)
def test_schedules_on_gloo(ranks, path, placement):
    ranks.run(max(placement) + 1, on_gloo, run_schedule, path, "interleaved", placement)


def stream_one_way(channels):
    p2p, held = PointToPoint(channels, [0, 1]), 0
    for microbatch in range(100):
        p2p.send_forward(Message(None, [torch.zeros(10)]), channels.rank, microbatch)
        p2p.recv_forward(channels.rank, microbatch)
        held = max(held, channels.in_flight)
        dist.barrier()
        time.sleep(0.001)
    p2p.flush()
    return held


@all_paths
def test_sends_are_released_when_nothing_comes_back(ranks, path):
    assert ranks.run(2, on_gloo, stream_one_way, path)[0] <= 4 * WATCH_AFTER


def count_gloo_sends(one_machine):
    with opened() as topology, contextlib.nullcontext() if one_machine else far_apart():
        host = topology.pipeline.host = mock.Mock(wraps=topology.pipeline.host)
        p2p, stage = PointToPoint(Channels(topology), [0, 1]), topology.pipeline.rank
        for microbatch in range(10):
            p2p.send_forward(Message("header", [torch.zeros(50_000 + microbatch), torch.zeros(2)]), stage, microbatch)
            p2p.recv_forward(stage, microbatch)
        p2p.flush()
        return host.send.call_count


def test_a_message_is_one_gloo_send_after_the_first_and_none_on_one_machine(ranks):
    assert ranks.run(2, count_gloo_sends, False) == [11, 0]
    assert ranks.run(2, count_gloo_sends, True) == [0, 0]


def one_pipeline_talks():
    with opened(2, 2) as topology:
        if topology.replicas.rank == 1:
            run_schedule(topology.channels, "1f1b", [0, 1])


def test_one_pipeline_needs_no_other(ranks):
    ranks.run(4, one_pipeline_talks)


def exchange_in_every_way(channels):
    p2p, stage = PointToPoint(channels, [0, 1, 2]), channels.rank
    forward, backward = Message(f"from {stage}", []), Message(f"back from {stage}", [])
    received = [
        p2p.send_forward_recv_forward(forward, (stage, 0), (stage, 0)),
        p2p.send_backward_recv_backward(backward, (stage, 0), (stage, 0)),
    ]
    p2p.send_backward(backward, stage, 1)
    gradient = p2p.send_forward_recv_backward(forward, (stage, 2), (stage, 1))
    received += [p2p.send_backward_recv_forward(backward, (stage, 3), (stage, 2)), gradient]
    received += p2p.send_forward_backward_recv_forward_backward(
        forward,
        backward,
        send_forward=(stage, 4),
        send_backward=(stage, 5),
        recv_forward=(stage, 4),
        recv_backward=(stage, 3),
    )
    p2p.recv_backward(stage, 5)
    p2p.flush()
    return [message and message.header for message in received]


def test_combined_exchanges_and_the_two_ends():
    expected = [[None, "back from 1"] * 3, ["from 0", "back from 2"] * 3, ["from 1", None] * 3]
    assert run_strictly(3, exchange_in_every_way) == expected


def talk_to_oneself(channels):
    p2p, tensor = PointToPoint(channels, [0, 0]), torch.ones(2, requires_grad=True)
    for header in ("first", "second"):
        p2p.send_forward(Message(header, [tensor]), 0, 0)
    first, second = p2p.recv_forward(1, 0), p2p.recv_forward(1, 0)
    assert (first.header, second.header) == ("first", "second")
    assert first.tensors[0].data_ptr() == tensor.data_ptr() and not first.tensors[0].requires_grad
    with pytest.raises(PipeError, match="from itself"):
        p2p.recv_forward(1, 0)


def test_a_message_to_oneself_is_not_copied():
    run_strictly(1, talk_to_oneself)


def misuse(channels):
    with pytest.raises(PipeConfigError, match="not neighbours"):
        PointToPoint(channels, [0, 2])
    with pytest.raises(PipeConfigError, match="from 0 to 3"):
        PointToPoint(channels, [3, 4])
    with pytest.raises(PipeConfigError, match="Build it for this one"):
        PointToPoint(channels, range(4)).follow(build_schedule("1f1b", [0, 1], 2))
    with pytest.raises(PipeConfigError, match=r"\. Pass the caller's own stage"):
        PointToPoint(channels, range(4)).recv_forward((channels.rank + 1) % 4, 0)


def test_bad_placements_and_stages_are_refused():
    run_strictly(4, misuse)


def run_source(source):
    namespace = {}
    exec(source, namespace)
    return namespace["layer"].weight.grad


def test_the_documented_example(ranks):
    page = Path(__file__).parents[2] / "docs" / "point-to-point.md"
    source = page.read_text().split("```python")[1].split("```")[0]
    assert all(gradient.any() for gradient in ranks.run(2, run_source, source))
