"""Data that shards itself by rank, as it would for DDP, gives one device's result or stops."""

import os
import warnings
from itertools import product

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.distributed import get_rank, get_world_size
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from tests.trainer.helpers import assert_parity, assert_refused, assert_same, on_one_device, on_pipeline, outcome
from tests.trainer.test_data import SAMPLES, Ordered, numbered

SOURCES = {
    "torch": lambda trainer: (get_rank(), get_world_size()),
    "trainer": lambda trainer: (trainer.global_rank, trainer.world_size),
    "environment": lambda trainer: (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])),
}


class Asks(IterableDataset):
    def __init__(self, source, trainer):
        self.source, self.trainer = source, trainer

    def __iter__(self):
        rank, size = SOURCES[self.source](self.trainer)
        return (numbered()[index] for index in range(rank, SAMPLES, size))


class Agrees(IterableDataset):
    """Uses the default group, which must not wait for ranks that do not read."""

    def __iter__(self):
        dist.all_reduce(size := torch.ones((), dtype=torch.long))
        return (numbered()[index] for index in range(dist.get_rank(), SAMPLES, int(size)))


def read_a_stream(new_trainer, source, rows=4, workers=0):
    module, trainer = Ordered(), new_trainer(max_epochs=2, use_distributed_sampler=True)
    stream = Agrees() if source == "collective" else Asks(source, trainer)
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    before = get_rank(), get_world_size()
    trainer.fit(module, DataLoader(stream, rows, **options), DataLoader(stream, rows))
    assert SOURCES["torch"](trainer) == before
    return module.seen, outcome(trainer, module)


@pytest.mark.parametrize(("source", "workers"), [*((source, 0) for source in (*SOURCES, "collective")), ("torch", 1)])
def test_a_stream_that_asks_for_its_rank(ranks, source, workers):
    order, _ = assert_parity(ranks, 2, {"num_microbatches": 2}, read_a_stream, source, workers=workers)[0]
    assert order == [*range(SAMPLES)] * 2


def test_such_a_stream_shards_over_the_replicas(ranks):
    orders, seen = zip(*on_pipeline(ranks, 4, {"data_parallel_size": 2}, read_a_stream, "torch", 2))
    assert list(orders) == [[*range(rank % 2, SAMPLES, 2)] * 2 for rank in range(4)]
    assert_same(list(seen), on_one_device(ranks, read_a_stream, "torch")[1])


class Holds(IterableDataset):
    def __init__(self, select, **state):
        vars(self).update(state, select=select)

    def __iter__(self):
        return (numbered()[index] for index in self.select(self))


class Records(IterableDataset):
    def __init__(self, records):
        self.records = records

    def __iter__(self):
        return iter(self.records)


class Repeating(DistributedSampler):
    def __init__(self, dataset, size, rank):
        super().__init__(dataset, size, rank, shuffle=False)
        self.order = list(super().__iter__())

    def __iter__(self):
        return iter(self.order)


def in_a_closure(rank, size):
    return Holds(lambda _: range(rank, SAMPLES, size))


# Each cuts its share when it is built.
SHARDS = {
    "rank and size": lambda rank, size: Holds(lambda s: range(s.me, SAMPLES, s.all), me=rank, all=size),
    "closure": in_a_closure,
    "interval": lambda rank, size: Holds(
        lambda s: range(s.start, s.end), start=rank * SAMPLES // size, end=(rank + 1) * SAMPLES // size
    ),
    "files": lambda rank, size: Holds(lambda s: map(int, s.files), files=[*map(str, range(SAMPLES))][rank::size]),
    "records": lambda rank, size: Records([*numbered()][rank::size]),
    "subset": lambda rank, size: Subset(numbered(), range(rank, SAMPLES, size)),
    "sampler subclass": lambda rank, size: Repeating(numbered(), size, rank),
    "sampler": lambda rank, size: DistributedSampler(numbered(), size, rank),
}


class Cuts(L.LightningDataModule):
    """Before the run, torch.distributed counts processes."""

    def __init__(self, name, when):
        super().__init__()
        self.name, self.when = name, when
        self.loader = self.cut() if when == "before" else None

    def cut(self):
        torch.rand(())  # a second call must leave no trace in the generators
        data = SHARDS[self.name](get_rank(), get_world_size())
        return DataLoader(numbered(), 4, sampler=data) if isinstance(data, DistributedSampler) else DataLoader(data, 4)

    def setup(self, stage):
        self.loader = self.cut() if self.when == "setup" else self.loader

    def train_dataloader(self):
        return self.cut() if self.when == "hook" else self.loader


def cut_a_share(new_trainer, name, when):
    L.seed_everything(3, verbose=False)
    module, trainer = Ordered(), new_trainer(max_epochs=2)
    trainer.fit(module, Cuts(name, when))
    return module.seen, torch.rand(()), outcome(trainer, module)


@pytest.mark.parametrize(("name", "when"), [*product(SHARDS, ("hook", "setup")), ("sampler", "before")])
def test_a_share_that_is_cut_in_the_run_and_a_sampler_from_anywhere(ranks, name, when):
    order, *_ = assert_parity(ranks, 2, {"num_microbatches": 2, "schedule": "gpipe"}, cut_a_share, name, when)[0]
    assert sorted(order) == sorted([*range(SAMPLES)] * 2)


def test_a_share_is_cut_again_for_each_replica(ranks):
    found = on_pipeline(ranks, 4, {"data_parallel_size": 2}, cut_a_share, "files", "hook")
    assert [order for order, *_ in found] == [[*range(rank % 2, SAMPLES, 2)] * 2 for rank in range(4)]


@pytest.mark.parametrize("name", [name for name in SHARDS if name != "sampler"])
def test_a_share_that_was_cut_earlier_stops_the_run(ranks, name):
    assert_refused(
        ranks, 2, {}, cut_a_share, name, "before", saying=["`loader.", "never be seen", "distributed_sampler_kwargs"]
    )


def use_a_fixed_share(new_trainer):
    new_trainer().fit(Ordered(), DataLoader(numbered(), 4, sampler=DistributedSampler(numbered(), 2, 0)))


def test_a_sampler_that_is_the_same_share_on_every_rank_is_not_widened(ranks):
    assert_refused(ranks, 2, {}, use_a_fixed_share, saying=["DistributedSampler", "does not fit"])


class Unseeded(L.LightningDataModule):
    def __init__(self, kind):
        super().__init__()
        source = torch.Generator().manual_seed(os.getpid())
        records = [numbered()[index] for index in torch.randperm(SAMPLES, generator=source)]
        if kind != "shuffled":
            records = [(torch.randn(x.shape, generator=source), *rest) for x, *rest in records]
        self.data, self.calls = records if kind == "table" else Records(records), 0

    def train_dataloader(self):
        self.calls += 1
        return DataLoader(self.data, 8)


def read_unseeded(new_trainer, kind):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        new_trainer(use_distributed_sampler=True).fit(module := Ordered(), data := Unseeded(kind))
    return sorted(module.seen), data.calls, sum("not if it is a shard" in str(each.message) for each in caught)


@pytest.mark.parametrize(("kind", "calls", "warned"), [("table", 1, 0), ("shuffled", 1, 0), ("random", 2, 1)])
def test_data_that_differs_by_chance_is_not_refused(ranks, kind, calls, warned):
    assert on_pipeline(ranks, 2, {}, read_unseeded, kind)[0] == ([*range(SAMPLES)], calls, warned)
