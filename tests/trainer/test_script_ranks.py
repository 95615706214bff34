"""To the script, the job is DDP with one rank for each replica."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.distributed import all_reduce, get_rank
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_pipe.comm.script_ranks import as_replica, script_rank, world_rank
from lightning_pipe.errors import PipeError
from lightning_pipe.trainer.data import batches
from tests.comm.helpers import opened
from tests.trainer.helpers import (
    Net,
    assert_parity,
    assert_same,
    fit,
    loader,
    on_one_device,
    on_pipeline,
    outcome,
    table,
)
from tests.trainer.test_data import SAMPLES, Ordered, numbered

slow = pytest.mark.slow
TWO_BY_TWO = {"data_parallel_size": 2}


@pytest.mark.parametrize(("stages", "replicas", "shares"), [(2, 1, 1), (3, 2, 1), (2, 3, 2)])
def test_first_ranks_come_first(stages, replicas, shares):
    grid = torch.arange(stages * replicas * shares).view(stages, replicas, shares)
    numbers = grid.clone().apply_(lambda rank: script_rank(rank, replicas, shares))
    assert numbers[0, :, 0].tolist() == list(range(replicas))
    assert (numbers % replicas == torch.arange(replicas)[:, None]).all()
    assert numbers.apply_(lambda number: world_rank(number, replicas, shares)).equal(grid)


class Asks(Net):
    def ask(self, *_, **__):
        trainer = self.trainer
        sizes = {trainer.world_size, dist.get_world_size()}
        sizes |= {int(os.environ.get("WORLD_SIZE", trainer.world_size))}  # Lightning removes it before `on_fit_end`
        sizes |= {trainer.num_devices * trainer.num_nodes, len(self.all_gather(torch.ones(())))}
        self.seen.append(({self.global_rank, get_rank(), int(os.environ["RANK"])}, sizes, trainer.is_global_zero))

    setup = on_before_optimizer_step = on_fit_end = teardown = ask


def ask(new_trainer):
    module, trainer = Asks(), new_trainer()
    before = trainer.global_rank, trainer.world_size
    trainer.fit(module, loader(table(4)))
    assert (trainer.global_rank, trainer.world_size) == before
    return module.seen, (get_rank(), dist.get_world_size(), int(os.environ["RANK"]))


@pytest.mark.parametrize(
    ("pipe", "numbers", "size"),
    [({}, [0, 1], 1), pytest.param(TWO_BY_TWO | {"tensor_parallel_size": 2}, [0, 2, 1, 3], 2, marks=slow)],
)
def test_every_source_counts_replicas_from_the_first_hook_to_the_last(ranks, pipe, numbers, size):
    pipe = pipe and pipe | {"tensor_parallel_plan": {"blocks.*.linear": "colwise_gather_output"}}
    for rank, (seen, afterwards) in enumerate(on_pipeline(ranks, len(numbers), pipe, ask)):
        assert seen == [({numbers[rank]}, {size}, rank == 0)] * 4
        assert afterwards == (rank, len(numbers), rank)


def collectives():
    """Each as it is written for DDP."""
    rank, size, found = get_rank(), dist.get_world_size(), {}
    own = torch.tensor([rank + 1.0])
    all_reduce(total := own.clone())
    dist.all_reduce(later := own.clone(), dist.ReduceOp.MAX, async_op=True).wait()
    dist.all_gather(parts := [torch.empty(1) for _ in range(size)], own)
    dist.all_gather_into_tensor(joined := torch.empty(size), own)
    dist.all_gather_object(found.setdefault("objects", [None] * size), f"from {rank}")
    dist.broadcast_object_list(found.setdefault("name", ["chosen" if rank == 0 else None]))
    dist.broadcast(last := own.clone(), size - 1)
    dist.gather_object(rank, gathered := [None] * size if rank == 0 else None)
    dist.scatter(dealt := torch.empty(1), list(torch.arange(float(size)).split(1)) if rank == 0 else None, src=0)
    group = dist.new_group(backend="gloo")
    dist.broadcast(first := own.clone(), 0, group)
    dist.barrier()
    tensors = torch.cat([total, later, *parts, joined, last, first]).tolist()
    return found | {"tensors": tensors, "size": dist.get_world_size(group)}, dealt.item(), gathered


class Communicates(Net):
    def on_train_epoch_end(self):
        self.seen = collectives()
        with pytest.raises(PipeError, match="names rank 2, but the world size is 2"):
            dist.broadcast(torch.ones(1), 2)


def communicate(new_trainer):
    new_trainer().fit(module := Communicates(), loader(table(4)))
    return module.seen


def test_collectives_in_a_hook_give_what_they_give_under_ddp(ranks):
    expected = ranks.run(2, collectives)
    found = on_pipeline(ranks, 4, TWO_BY_TWO, communicate)
    assert found == [*expected, *((*each[:2], None) for each in expected)]


class FromAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        dist.all_gather(parts := [torch.empty_like(rows) for _ in range(dist.get_world_size())], rows)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, upstream):
        return upstream.chunk(dist.get_world_size())[get_rank()]


def on_the_last_stage():
    with opened(2, 2) as topology:
        found = None
        if topology.pipeline.rank == 1:
            with as_replica(topology):
                rows = torch.tensor([get_rank() + 1.0], requires_grad=True)
                (whole := FromAll.apply(rows)).backward(torch.tensor([10.0, 20.0]))
                dist.barrier()
                found = whole.tolist(), rows.grad.item(), topology.mesh.get_local_rank("pipeline_parallel")
        topology.world.barrier()
    return found


def test_a_stage_acts_for_its_replica_without_the_other_stages(ranks):
    assert ranks.run(4, on_the_last_stage) == [None, None, ([1, 2], 10, 1), ([1, 2], 20, 1)]


def beside_a_stage():
    with opened(2, 1) as topology, as_replica(topology), ThreadPoolExecutor() as pool:
        return get_rank(), pool.submit(lambda: get_rank()).result()


def test_the_scripts_other_threads_keep_their_rank_while_a_stage_runs(ranks):
    assert ranks.run(2, beside_a_stage) == [(0, 0), (0, 1)]


class Told(IterableDataset):
    rank, size = 0, 1

    def __iter__(self):
        return (numbered()[index] for index in range(self.rank, SAMPLES, self.size))


class Tells(L.Callback):
    def on_fit_start(self, trainer, module):
        trainer.datamodule.data.rank, trainer.datamodule.data.size = trainer.global_rank, trainer.world_size


class ForDDP(L.LightningDataModule):
    def __init__(self, way):
        super().__init__()
        self.way, self.data = way, Told()

    def setup(self, stage):
        if self.way == "chunks":
            self.data = [
                numbered()[each]
                for each in torch.arange(SAMPLES).chunk(self.trainer.world_size)[self.trainer.global_rank]
            ]

    def train_dataloader(self):
        sampler = None
        if self.way.endswith("sampler"):
            place = (self.trainer.world_size, self.trainer.global_rank) if self.way == "sampler" else ()
            sampler = DistributedSampler(numbered(), *place, shuffle=False)
        return DataLoader(self.data if sampler is None else numbered(), 4 // self.trainer.world_size, sampler=sampler)


def shard(new_trainer, way):
    module, trainer = Ordered(), new_trainer(callbacks=[Tells()] if way == "told" else [])
    trainer.fit(module, ForDDP(way))
    return module.seen, outcome(trainer, module)


@pytest.mark.parametrize("way", ["told", "chunks", "sampler", "default sampler"])
def test_data_for_ddp_is_read_once_in_batches_of_the_full_size(ranks, way):
    assert assert_parity(ranks, 2, {}, shard, way)[0][0] == list(range(SAMPLES))


@slow
@pytest.mark.parametrize("way", ["told", "sampler", "default sampler"])
def test_such_data_is_shared_out_among_replicas(ranks, way):
    orders, outcomes = zip(*on_pipeline(ranks, 4, TWO_BY_TWO, shard, way))
    assert list(orders) == [list(range(rank % 2, SAMPLES, 2)) for rank in range(4)]
    assert_same([each["weights"] for each in outcomes], on_one_device(ranks, shard, way)[1]["weights"])


class RowsOfAll(Net):
    def training_step(self, batch, batch_idx):
        total = F.cross_entropy(self(batch[0]), batch[1], reduction="sum")
        return total / self.all_gather((batch[1] >= 0).sum()).sum() * self.trainer.world_size


class RowsByTorch(Net):
    def training_step(self, batch, batch_idx):
        dist.all_reduce(rows := (batch[1] >= 0).sum())
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum") / rows * dist.get_world_size()


@pytest.mark.parametrize("module", [RowsOfAll, RowsByTorch])
def test_a_loss_that_is_scaled_by_the_world_size(ranks, module):
    assert_parity(ranks, 2, {}, fit, module)


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        torch.save((torch.cat(predictions), batch_indices), self.folder / f"{trainer.global_rank}.pt")
        trainer.strategy.barrier()
        dist.barrier()


def write(new_trainer, folder):
    writer = Writer("epoch")
    writer.folder = folder
    new_trainer(callbacks=[writer], use_distributed_sampler=True).predict(Net(), DataLoader(numbered(), 4))


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=slow)])
def test_each_prediction_is_written_once(ranks, tmp_path, replicas):
    on_pipeline(ranks, 2 * replicas, {"data_parallel_size": replicas}, write, tmp_path)
    assert sorted(each.name for each in Path(tmp_path).iterdir()) == [f"{rank}.pt" for rank in range(replicas)]
    rows, indices = zip(*map(torch.load, tmp_path.iterdir()))
    assert sum(map(len, rows)) == SAMPLES
    assert sorted(index for each in indices for batch in each[0] for index in batch) == list(range(SAMPLES))


class Shuffles(L.LightningDataModule):
    def train_dataloader(self):
        return loader(table(*[8] * 4))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        order = random.SystemRandom().sample(range(8), 8) if self.trainer.global_step == 2 else range(8)
        return tuple(each[list(order)] for each in batch)


class Remembers(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(batch[0].tolist())


def shuffle(new_trainer):
    module, trainer = Remembers(), new_trainer()
    trainer.fit(module, Shuffles())
    return module.seen, outcome(trainer, module)


def test_a_data_module_may_shuffle_any_batch_by_chance(ranks):
    seen, outcomes = zip(*on_pipeline(ranks, 2, {}, shuffle))
    assert seen[0] == seen[1]
    assert_same(list(outcomes), on_one_device(ranks, shuffle)[1])


def digests(new_trainer):
    with mock.patch.object(batches, "_digest") as digest:
        fit(new_trainer, Remembers, enable_progress_bar=True)
    return digest.call_count


def test_batches_are_not_compared_unless_a_hook_is_given_them(ranks):
    assert on_pipeline(ranks, 2, {}, digests) == [0, 0]
