import os
import random
import warnings
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from lightning_pipe import PipeStrategy
from lightning_pipe.compat.python import catch_warnings
from lightning_pipe.trainer.data.feeding import share_loader
from lightning_pipe.trainer.data.sharding import round_robin, round_robin_length
from tests.comm.helpers import opened
from tests.trainer.harness import quiet_trainer


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def draws():
    return [torch.rand(()).item(), random.random(), np.random.rand()]


class Augmented(Dataset):
    reads = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, *draws()])


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        for item in self.items:
            yield torch.tensor([item]) if isinstance(item, int) else item()


class Resumable:
    def __init__(self, items):
        self.items, self.position = items, 0

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        while self.position < len(self.items):
            self.position += 1
            yield self.items[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def share(loader, topology, shard=True, predicting=False):
    return share_loader(loader, topology, shard_iterables=shard, predicting=predicting)


def layout(replicas):
    return opened(dist.get_world_size() // replicas, replicas)


def epochs(loader):
    return [[(batch.tolist(), draws()) for batch in loader] for _ in range(2)], len(loader), loader.dataset.reads


def shuffled_epochs():
    with layout(1) as topology:
        seed(dist.get_rank())
        return epochs(share(DataLoader(Augmented(), batch_size=3, shuffle=True), topology))


def test_stages_get_the_batches_random_draws_and_counters_of_one_device(ranks):
    seed(0)
    batches, length, reads = epochs(DataLoader(Augmented(), batch_size=3, shuffle=True))
    assert ranks.run(2, shuffled_epochs) == [(batches, length, reads)] * 2


def is_untouched():
    with layout(1) as topology:
        loader = DataLoader(range(3))
        return share(loader, topology) is loader


def test_one_process_keeps_its_loader(ranks):
    assert ranks.run(1, is_untouched) == [True]


def fail():
    raise OSError("unreadable sample")


def streams():
    found = {}
    with layout(2) as topology, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replica = topology.replicas.rank
        for name, loader, options in [
            ("dealt", DataLoader(Stream(range(5)), batch_size=None), {}),
            ("generator", iter(Stream(range(4))), {}),
            ("sized", range(5), {}),
            ("predicted", range(5), {"predicting": True}),
            ("left alone", range(2), {"shard": False}),
            ("sharded", Stream(range(replica, 6, 2)), {}),
        ]:
            shared = share(share(loader, topology, **options) if name == "sized" else loader, topology, **options)
            length = len(shared) if isinstance(loader, range) else None
            found[name] = [int(batch) for batch in shared]
            assert length in (None, len(found[name]))
            if length is None:
                with pytest.raises(TypeError):
                    len(shared)
    return found, [str(warning.message) for warning in caught]


def test_unsharded_streams_are_dealt_to_the_replicas(ranks):
    results = ranks.run(4, streams)
    even = {"dealt": [0, 2, 4], "generator": [0, 2], "sized": [0, 2, 4], "predicted": [0, 2, 4], "sharded": [0, 2, 4]}
    odd = {"dealt": [1, 3, 0], "generator": [1, 3], "sized": [1, 3, 0], "predicted": [1, 3], "sharded": [1, 3, 5]}
    assert [found for found, _ in results] == [part | {"left alone": [0, 1]} for part in (even, odd, even, odd)]
    [warning] = results[0][1]
    assert "shard it by replica" in warning


@pytest.mark.parametrize("replicas", [2, 3, 5])
def test_dealing_pads_like_the_distributed_sampler(replicas):
    for length in range(1, 12):
        for rank in range(replicas):
            expected = list(DistributedSampler(range(length), replicas, rank, shuffle=False))
            assert list(round_robin(iter(range(length)), replicas, rank, pad=True)) == expected
            assert round_robin_length(length, replicas, rank, pad=True) == len(expected)


BAD = {
    "world sampler": (
        lambda _: DataLoader(range(8), sampler=DistributedSampler(range(8))),
        "distributed_sampler_kwargs",
    ),
    "one shard": (lambda _: DataLoader(range(8), sampler=DistributedSampler(range(8), 2, 0)), "does not fit"),
    "lengths": (lambda replica: DataLoader(range(3 + replica)), "different numbers of batches, [3, 4]"),
    "runs dry": (lambda replica: Stream([replica] * (3 - replica)), "[1] ran out of data after 2 batches"),
    "raises": (lambda replica: Stream([replica, fail if replica else 1]), "OSError: unreadable sample"),
    "raises first": (lambda replica: Stream([fail]), "OSError: unreadable sample"),
}


def read_badly(name):
    with layout(2) as topology, catch_warnings(action="ignore"):
        try:
            for _ in share(BAD[name][0](topology.replicas.rank), topology):
                pass
        except Exception as error:
            return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize("name", BAD)
def test_bad_data_stops_every_rank(ranks, name):
    for error in ranks.run(4, read_badly, name):
        assert BAD[name][1] in error


def resume(dealt):
    with layout(2) as topology, catch_warnings(action="ignore"):
        items = list(range(12))[slice(None) if dealt else slice(topology.replicas.rank, None, 2)]
        loader = share(Resumable(items), topology)
        batches = iter(loader)
        seen = [next(batches), next(batches)]
        state = topology.world.broadcast_object(CombinedLoader(loader)._state_dicts())
        loader = share(Resumable(items), topology)
        CombinedLoader(loader)._load_state_dicts(state)
        return seen + [batch for batch in loader]  # noqa: C416


@pytest.mark.parametrize("dealt", [False, True])
def test_a_stateful_loader_resumes_on_every_replica_from_rank_zeros_state(ranks, dealt):
    assert ranks.run(4, resume, dealt) == [list(range(0, 12, 2)), list(range(1, 12, 2))] * 2


def worker_rank():
    with layout(2) as topology, mock.patch.dict(os.environ, PL_SEED_WORKERS="1"):
        return share(DataLoader(range(4)), topology).worker_init_fn.keywords["rank"]


def test_workers_are_seeded_by_replica(ranks):
    assert ranks.run(4, worker_rank) == [0, 1, 0, 1]


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        self.seen.append({name: None if part is None else part.tolist() for name, part in batch.items()})
        return self.weight * 1

    def predict_step(self, batch, batch_idx):
        return batch * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def fit_combined(mode, shared):
    sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
    loaders = {"a": DataLoader(range(4), 2, sampler=sampler), "b": DataLoader(Stream(range(6)), 2)}
    module = Recorder()
    with catch_warnings(action="ignore"):
        quiet_trainer(PipeStrategy() if shared else None, max_epochs=3).fit(module, CombinedLoader(loaders, mode))
    return module.seen


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_combined_loaders_and_epoch_shuffling_match_one_device(ranks, mode):
    assert ranks.run(2, fit_combined, mode, True) == [fit_combined(mode, False)] * 2


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.written = [batch.tolist() for batch in predictions], batch_indices


def predict(replicas):
    writer = Writer("epoch")
    with catch_warnings(action="ignore"):
        trainer = quiet_trainer(
            PipeStrategy(data_parallel_size=replicas), callbacks=writer, use_distributed_sampler=True
        )
        trainer.predict(Recorder(), DataLoader(range(5), batch_size=2))
    return getattr(writer, "written", None)


def test_each_replica_knows_the_indices_of_its_predictions(ranks):
    assert ranks.run(4, predict, 2) == [([[0, 4], [8]], [[[0, 2], [4]]]), ([[2, 6]], [[[1, 3]]]), None, None]
