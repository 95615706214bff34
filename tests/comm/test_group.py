import operator
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_pipe.comm import links
from lightning_pipe.errors import PipeConfigError, PipeError
from tests.comm.helpers import assert_same, awkward_tensors, opened


def exchange_objects(fan_out, one_machine):
    with mock.patch.object(links, "FAN_OUT", fan_out), opened(one_machine=one_machine) as topology:
        group = topology.world
        assert group.reduce_object(str(group.rank), operator.add, what="digits") == "0123"[: group.size]
        assert group.gather_object(-group.rank, what="x") == (None if group.rank else [0, -1, -2, -3][: group.size])
        parities = group.tally([group.rank % 2, "all"], what="x")
        assert (parities["all"], parities[0]) == (list(range(group.size)), list(range(0, group.size, 2)))
        for src in range(group.size):
            batch = group.broadcast_object({"x": awkward_tensors()} if group.rank == src else None, src)
            for actual, expected in zip(batch["x"], awkward_tensors(), strict=True):
                assert actual.tolist() == expected.tolist()
            group.barrier()
            group.broadcast(tensor := torch.full((2, 3), group.rank).t(), src)
            group.all_reduce(tensor)
            assert tensor.unique().tolist() == [src * group.size]
        for size in (1, 100_000, 3, 300_000, 300_000, 0):
            gathered = group.all_gather_object(torch.full((size + group.rank,), group.rank))
            assert all(torch.equal(part, torch.full((size + rank,), rank)) for rank, part in enumerate(gathered))
            assert len(gathered) == group.size


@pytest.mark.parametrize(
    ("size", "fan_out", "one_machine"), [(1, 8, True), (2, 8, True), (4, 8, True), (4, 2, True), (4, 2, False)]
)
def test_objects_of_changing_size(ranks, size, fan_out, one_machine):
    ranks.run(size, exchange_objects, fan_out, one_machine)


def fail_together():
    with opened() as topology:
        group = topology.world

        def raising(error, ranks):
            def action():
                if group.rank in ranks:
                    raise error

            return action

        assert group.together(lambda: group.rank, sum, what="x") == 3
        with pytest.raises(KeyError, match="cheese") as caught:
            group.together(raising(KeyError("cheese"), [1]), sum, what="x")
        assert group.rank == 1 or "raised on rank 1" in caught.value.__notes__[0]
        with pytest.raises(PipeConfigError, match=r"^On rank 1: cheese"):
            group.together(raising(PipeConfigError("cheese"), [1, 2]), sum, what="x")
        with pytest.raises(PipeConfigError, match=r"^cheese"):
            group.together(raising(PipeConfigError("cheese"), [0, 1, 2]), sum, what="x")
        with pytest.raises(ZeroDivisionError):
            group.together(lambda: group.rank, lambda results: 1 / results[0], what="x")
        with pytest.raises(ValueError if group.rank == 2 else PipeError, match="unpicklable"):
            group.together(raising(ValueError("unpicklable", lambda: None), [2]), sum, what="x")


def test_an_error_on_one_rank_is_raised_on_all_and_the_group_goes_on(ranks):
    ranks.run(3, fail_together)


def count_sockets(fan_out):
    def sockets():
        return {path.name for path in Path("/proc/self/fd").iterdir() if path.is_socket()}

    before = sockets()
    with mock.patch.object(links, "FAN_OUT", fan_out), opened(one_machine=False) as topology:
        topology.world.all_reduce(torch.ones(100))
        topology.world.all_gather(torch.ones(100))
        topology.world.broadcast(torch.ones(100), 1)
        return len(sockets() - before)


def test_gloo_connects_a_large_group_only_along_the_ring_and_the_tree(ranks):
    """Of four ranks, 0 and 2 are no neighbours, and nor are 1 and 3."""
    dense, sparse = (ranks.run(4, count_sockets, fan_out) for fan_out in (8, 2))
    assert [count - 1 for count in dense] == sparse


def count_sends():
    with opened(one_machine=False) as topology:
        group = topology.world
        group.host = mock.Mock(wraps=group.host)
        for lane in group._lanes.values():  # opened while the topology was built
            lane._host = group.host
        counts = []
        for obj in ("small", torch.zeros(100_000), torch.zeros(100_000), "small", torch.zeros(100_001)):
            group.host.reset_mock()
            group.broadcast_object(obj)
            counts.append(group.host.send.call_count)
        return counts


def test_an_object_costs_one_message_unless_it_is_the_largest_so_far(ranks):
    assert ranks.run(2, count_sends) == [[1, 2, 1, 1, 1], [0] * 5]


def move_tensors():
    with opened() as topology:
        group = topology.world
        for expected in awkward_tensors():
            target = expected if group.rank == group.size - 1 else torch.zeros_like(expected)
            group.broadcast(target, src=group.size - 1)
            assert target.tolist() == expected.tolist()
            gathered = group.all_gather(expected)
            assert [part.tolist() for part in gathered] == [expected.tolist()] * group.size
        assert group.all_gather(torch.tensor(group.rank)) == list(range(group.size))


@pytest.mark.parametrize("size", [1, 3])
def test_broadcast_and_all_gather_take_any_tensor(ranks, size):
    ranks.run(size, move_tensors)


def reduce_tensors():
    with opened() as topology:
        group, rank = topology.world, dist.get_rank()
        for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.int64):
            for op, expected in (("sum", 3), ("max", 2), ("min", 1)):
                whole = torch.full((2, 4), rank + 1, dtype=dtype)
                group.all_reduce(whole[:, ::2], op)
                assert whole.tolist() == [[expected, rank + 1] * 2] * 2
        for op, expected in (("sum", True), ("max", True), ("min", False)):
            flags = torch.tensor([True, bool(rank), False])
            group.all_reduce(flags, op)
            assert flags.view(torch.uint8).tolist() == [1, expected, 0]

        weight, turned = torch.nn.Parameter(torch.ones(2)), torch.arange(6.0).view(2, 3).t()
        wave, sparse, empty = torch.tensor(1 + 2j), (torch.eye(2) * rank).to_sparse(), torch.zeros(0)
        handles = [group.all_reduce(tensor, async_op=True) for tensor in (weight, turned, wave, sparse, empty)]
        for handle in handles * 2:
            handle.wait()
        assert (weight.tolist(), wave.item(), sparse.to_dense().tolist()) == ([2, 2], 2 + 4j, [[1, 0], [0, 1]])
        assert_same(turned, 2 * torch.arange(6.0).view(2, 3).t())
        topology.tensor.all_reduce(weight, async_op=True).wait()
        assert weight.tolist() == [2, 2]

        with pytest.raises(PipeConfigError, match="sum, max, min"):
            group.all_reduce(weight, "mean")
        with pytest.raises(PipeConfigError, match="from 0 to 1"):
            group.broadcast_object(None, src=2)


def test_all_reduce(ranks):
    ranks.run(2, reduce_tensors)
