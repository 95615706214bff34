"""Splitting a module, splitting it again in another way, and moving weights between ranks."""

from contextlib import contextmanager, nullcontext
from datetime import timedelta
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy
from lightning_pipe.comm import Topology
from lightning_pipe.compat.python import catch_warnings
from lightning_pipe.options import Options
from lightning_pipe.weights.building.context import deferring
from lightning_pipe.weights.placement import Placement
from lightning_pipe.weights.transfer import Delivery, lean_order
from tests.weights.test_building import Stack, assert_same, held, peak_bytes, tensors_of, trainer_for

WIDTH = 32


@contextmanager
def layout(stages):
    replicas = dist.get_world_size() // stages
    topology = Topology(stages, replicas, 1, torch.device("cpu"), "gloo", timedelta(seconds=30))
    yield topology
    topology.world.barrier()
    topology.close()


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("scale", scale)

    def forward(self, x):
        return super().forward(x) * self.scale


class Backwards(L.LightningModule):
    """Declared against the order of execution, so that the first training step moves nearly every weight."""

    def __init__(self):
        super().__init__()
        scale = torch.rand(WIDTH) + 0.5
        self.last = Scaled(scale)
        self.parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        with catch_warnings(action="ignore"):
            self.normed = nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.hooked = nn.Linear(WIDTH, WIDTH)
        self.first = Scaled(scale)
        for parameter in (*self.hooked.parameters(), *self.last.parameters()):
            parameter.register_hook(lambda gradient: gradient * 3)

    def training_step(self, batch, batch_idx):
        x, _ = self.lstm(self.hooked(self.first(batch)))
        return (self.last(self.parametrized(self.normed(x))) - batch).square().mean()

    def configure_optimizers(self):
        # It has state from the start.
        return torch.optim.Adagrad(self.parameters(), lr=0.05, initial_accumulator_value=0.1)


def train_on(layouts, deferred):
    torch.manual_seed(0)
    with deferring() if deferred else nullcontext():
        module = Backwards()
    data, shares = torch.randn(8, 3, WIDTH), []  # every replica reads all of it
    for stages in layouts:
        trainer = trainer_for(stages and PipeStrategy(pipeline_parallel_size=stages, num_microbatches=2))
        trainer.fit(module, DataLoader(data, batch_size=4))
        shares.append(held(module))
    return shares


@pytest.mark.parametrize(("layouts", "deferred"), [((4, 2, 1), False), ((2, 4), True)])
def test_trainers_with_other_layouts_continue_a_split_module(ranks, layouts, deferred):
    expected = train_on([None] * len(layouts), False)
    for stages, whole, shares in zip(layouts, expected, zip(*ranks.run(4, train_on, layouts, deferred))):
        assert set().union(*shares) == set(whole)
        assert sum("hooked.weight" in share for share in shares) == 4 // stages
        for share in shares:
            torch.testing.assert_close(share, {name: whole[name] for name in share})


def build_unseeded(seed):
    torch.manual_seed(seed)
    module = Stack()
    module.blocks[7].load_state_dict(module.blocks[0].state_dict())
    module.projection = torch.randn(64, 64)
    return module


def split_unseeded(deferred):
    with deferring() if deferred else nullcontext():
        module = build_unseeded(dist.get_rank())
    with layout(2) as topology:
        Placement(module, topology, Options())
    assert type(module.tables["offsets"][0]) is torch.Tensor
    return held(module), module.projection


@pytest.mark.parametrize("deferred", [False, True])
def test_unseeded_ranks_end_with_the_weights_of_the_first(ranks, deferred):
    expected = held(build_unseeded(0))
    shares, projections = zip(*ranks.run(4, split_unseeded, deferred))
    for share in shares:
        assert "embedding.weight" in share
        assert_same(share, {name: expected[name] for name in share})
    assert set().union(*shares) == set(expected)
    assert_same(projections[2:], projections[:2])


def bytes_held(module, optimizer=None):
    states = [each for state in optimizer.state.values() for each in state.values()] if optimizer else []
    return sum(each.nbytes for each in (*tensors_of(module).values(), *states) if not each.is_meta)


def reverse_stages():
    torch.manual_seed(0)
    outcome = {}

    def act():
        with deferring():
            module = nn.Sequential(*(nn.Linear(128, 128) for _ in range(32)))
        placement = Placement(module, topology, Options())
        optimizer = torch.optim.Adagrad(module.parameters())
        for index, parameter in enumerate(module.parameters()):
            if not parameter.is_meta:
                optimizer.state[parameter]["sum"].fill_(index)
                optimizer.state[parameter]["step"].fill_(-index)
        outcome.update(before=bytes_held(module, optimizer), module=module, optimizer=optimizer)
        holders = {name: frozenset(3 - rank for rank in ranks) for name, ranks in placement.weights.holders.items()}
        placement.move(SimpleNamespace(stages=[], holders=holders), [optimizer])

    with layout(4) as topology:
        peak = peak_bytes(act)
    module, optimizer = outcome["module"], outcome["optimizer"]
    for index, parameter in enumerate(module.parameters()):
        if parameter.is_meta:
            assert parameter not in optimizer.state
        else:
            assert_same(
                optimizer.state[parameter],
                {"sum": torch.full_like(parameter, index), "step": torch.tensor(0.0 - index)},
            )
    return held(module), peak, max(outcome["before"], bytes_held(module, optimizer))


def test_ranks_that_trade_all_their_weights_stay_within_their_share(ranks):
    torch.manual_seed(0)
    expected = held(nn.Sequential(*(nn.Linear(128, 128) for _ in range(32))))
    block_with_state = 2 * 4 * 129 * 128
    for rank, (share, peak, larger_share) in enumerate(ranks.run(4, reverse_stages)):
        names = list(expected)[16 * (3 - rank) :][:16]
        assert_same(share, {name: expected[name] for name in names})
        assert larger_share <= peak <= larger_share + 1.5 * block_with_state  # and parts in transit


def test_the_order_of_transfers_bounds_every_rank():
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randint(1, 100, (400,), generator=generator).tolist()
    transfers = [
        Delivery(str(index), size, index // 100, frozenset({(index // 100 + 1 + index % 100 // 40) % 4}), False)
        for index, size in enumerate(sizes)
    ]
    ordered, growth, history = list(lean_order(transfers)), [0] * 4, []
    for transfer in ordered:
        growth[transfer.source] -= transfer.nbytes
        growth[min(transfer.receivers)] += transfer.nbytes
        history.append(list(growth))
    assert sorted(ordered) == sorted(transfers)
    for rank in range(4):
        assert max(step[rank] for step in history) <= max(growth[rank], 0) + max(sizes)


def split_by_rank():
    with layout(4) as topology:
        Placement(nn.Sequential(*(nn.Linear(2, 2 + (dist.get_rank() == 3)) for _ in range(4))), topology, Options())


def test_different_models_are_refused_on_every_rank(ranks):
    for error in ranks.errors(4, split_by_rank):
        assert "different models: `0.bias`" in error
