"""All stages of a pipeline see the same batch, one of them loads it, and each replica has its own shard."""

import os
import random

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from tests.trainer.helpers import (
    WIDTH,
    Net,
    assert_parity,
    assert_same,
    loader,
    merged,
    on_pipeline,
    outcome,
    table,
)

SAMPLES = 16
LOADED = []  # by this process; a counter in the dataset would show the reader's count on every rank


class Augmented(Dataset):
    """The label encodes the input, which is random in a way that no seed controls."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        LOADED.append(index)
        noise = random.SystemRandom().random()
        return torch.full((WIDTH,), noise), torch.tensor(noise), index


class Shuffled(IterableDataset):
    """Shards by itself, and shuffles without a seed."""

    def __init__(self, rank, num_replicas):
        self.source, self.indices = Augmented(), range(rank, SAMPLES, num_replicas)

    def __iter__(self):
        return (self.source[index] for index in random.SystemRandom().sample(self.indices, len(self.indices)))


class Carrier(torch.nn.Linear):
    """Passes its input on in the first column."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return torch.cat([x[:, :1], super().forward(x)[:, 1:]], 1)


class Pairing(Net):
    def __init__(self):
        super().__init__(4, Carrier)
        self.epochs = []

    def on_train_epoch_start(self):
        self.epochs.append([])

    def on_train_batch_start(self, batch, batch_idx):
        self.epochs[-1] += zip(batch[2].tolist(), batch[1].tolist())

    def loss(self, batch):
        carried = self.blocks(batch[0])
        assert torch.equal(carried[:, 0], batch[1])
        return (self.head(carried) - batch[1][:, None]).square().mean()


def load_randomly(new_trainer, iterable, workers=0):
    module, trainer = Pairing(), new_trainer(max_epochs=2, use_distributed_sampler=True)
    torch.manual_seed(os.getpid())
    LOADED.clear()
    dataset = Shuffled(**trainer.strategy.distributed_sampler_kwargs) if iterable else Augmented()
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    trainer.fit(module, DataLoader(dataset, batch_size=4, shuffle=not iterable, **options))
    return module.epochs, len(LOADED)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("iterable", [False, True], ids=["map", "iterable"])
def test_random_loading_keeps_inputs_and_labels_together(ranks, iterable, replicas):
    pipe = {"data_parallel_size": replicas, "num_microbatches": 2, "schedule": "1f1b"}
    epochs, loaded = zip(*on_pipeline(ranks, 4, pipe, load_randomly, iterable))
    assert all(epochs[rank] == epochs[rank % replicas] for rank in range(4))
    orders = [[index for replica in range(replicas) for index, _ in epochs[replica][epoch]] for epoch in (0, 1)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(SAMPLES))
    assert orders[0] != orders[1]
    assert loaded == (2 * SAMPLES // replicas,) * replicas + (0,) * (4 - replicas)


def test_random_loading_in_a_worker_process(ranks):
    (first, _), (second, _) = on_pipeline(ranks, 2, {}, load_randomly, False, workers=1)
    assert first == second
    assert sorted(index for index, _ in first[1]) == list(range(SAMPLES))


class Ordered(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.seen += batch[2].tolist()


def numbered():
    return TensorDataset(*table(SAMPLES)[0], torch.arange(SAMPLES))


def shuffle(new_trainer, shuffled):
    L.seed_everything(7, verbose=False)
    module = Ordered()  # it draws its weights between the seeding and the first shuffle
    trainer = new_trainer(max_epochs=3, use_distributed_sampler=True, num_sanity_val_steps=1)
    trainer.fit(module, DataLoader(numbered(), batch_size=6, shuffle=shuffled), DataLoader(numbered(), batch_size=16))
    return module.seen, outcome(trainer, module)


@pytest.mark.parametrize("shuffled", [True, False])
def test_a_seeded_loader_gives_the_order_of_one_device(ranks, shuffled):
    order, _ = assert_parity(ranks, 2, {"num_microbatches": 3}, shuffle, shuffled)[0]
    assert (order != list(range(SAMPLES)) * 3) == shuffled


class Stream(IterableDataset):
    """Knows nothing of replicas, and has no length."""

    def __iter__(self):
        return iter(numbered()[index] for index in range(SAMPLES))


def read_stream(new_trainer, rows):
    module, trainer = Ordered(), new_trainer(max_epochs=2, use_distributed_sampler=True, accumulate_grad_batches=3)
    trainer.fit(module, DataLoader(Stream(), batch_size=rows), DataLoader(Stream(), batch_size=rows))
    return module.seen, outcome(trainer, module)


def test_a_stream_without_a_length(ranks):
    assert_parity(ranks, 2, {"schedule": "zbv", "num_microbatches": 2}, read_stream, 4)


def test_a_stream_is_dealt_out_to_the_replicas(ranks):
    orders, seen = zip(*on_pipeline(ranks, 4, {"data_parallel_size": 2}, read_stream, 2))
    assert orders[0] == orders[2] == [0, 1, 4, 5, 8, 9, 12, 13] * 2
    assert orders[1] == orders[3] == [2, 3, 6, 7, 10, 11, 14, 15] * 2
    assert_same(list(seen), on_pipeline(ranks, 1, None, read_stream, 4)[0][1])


class Numbers(L.LightningDataModule):
    def __init__(self, by_world):
        super().__init__()
        self.by_world = by_world

    def train_dataloader(self):
        shard = {} if self.by_world else self.trainer.distributed_sampler_kwargs
        return DataLoader(numbered(), batch_size=4, sampler=DistributedSampler(numbered(), shuffle=False, **shard))


def use_own_sampler(new_trainer, by_world):
    module = Ordered()
    new_trainer(use_distributed_sampler=True).fit(module, Numbers(by_world))
    return module.seen


@pytest.mark.parametrize("by_world", [False, True])
def test_a_sampler_of_the_users_own_shards_over_the_replicas(ranks, by_world):
    found = on_pipeline(ranks, 4, {"data_parallel_size": 2}, use_own_sampler, by_world)
    assert found == [list(range(rank % 2, SAMPLES, 2)) for rank in range(4)]


def start_unseeded(new_trainer):
    module, trainer = Net(), new_trainer()
    torch.manual_seed(trainer.global_rank)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    trainer.fit(module, loader(table(4, seed=trainer.global_rank)))
    return outcome(trainer, module)["weights"]


def test_replicas_start_equal_without_a_seed(ranks):
    found = on_pipeline(ranks, 4, {"data_parallel_size": 2}, start_unseeded)
    assert_same(found, merged(found))
    assert found[0].keys() == found[1].keys()
