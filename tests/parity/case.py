"""A case is an ordinary module with its data. It is trained on one device and in a pipeline, and the two compared."""

import importlib
import os
import random
import re
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple
from unittest import mock

import lightning as L
import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy
from lightning_pipe.runtime.executor import Executor
from lightning_pipe.schedule import Kind
from tests.ranks import hardware

ROWS = (8, 6, 2)  # an epoch: a full batch, an uneven one, and one with fewer rows than microbatches
LAYOUTS = [
    (2, {}),
    (3, {}),
    (4, {"schedule": "interleaved", "chunks_per_rank": 2}),
    (3, {"schedule": "gpipe"}),
    (2, {"schedule": "zbv"}),
    (4, {"schedule": "zero_bubble"}),
    (4, {"schedule": "1f1b", "pipeline_parallel_size": 2}),
]
# Lightning's advice for any distributed job, and ours for a drawn layout with fewer microbatches than ranks.
EXPECTED = ("does not have many workers", "sync_dist=True", "The pipeline is idle most of the time")
SERIAL, KEPT, SCHEDULED = range(3)  # the orders of passes, slowest first
NOTED = "noted "  # begins the names of figures that ranks other than the first may lack


@dataclass(frozen=True)
class Case:
    module: Callable[[], L.LightningModule]
    batch: Callable[[int, int], Any]  # (rows, batch index) -> one collated batch
    trainer: dict[str, Any] = field(default_factory=dict)
    rows_interact: bool = False  # the result depends on which rows meet, so all forward passes may come first
    unseeded_loader: bool = False  # it reorders each batch's rows differently in every process
    arrange: Callable[[Any], Any] | None = None  # makes the batch of a replica's rows, if those do not come first
    one_replica: bool = False  # it adds up, per replica, what one device sees whole
    # What the pipeline may do for this case only. A right result that is got in these ways is slow.
    warns: str | None = None  # a pattern
    is_serial: bool = False  # its batch need not be cut at all
    # What the script does after `fit`, by default on rank 0 alone. It may leave figures in the module's `seen`.
    after: Callable[[L.LightningModule], None] | None = None
    is_after_on_all: bool = False


class Base(L.LightningModule):
    """Trains and validates on `self.loss(batch)`. SGD, because Adam hides a wrong gradient scale."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def take(batch, rows):
    if isinstance(batch, torch.Tensor):
        return batch[rows]
    if isinstance(batch, dict):
        return {key: take(value, rows) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(take(value, rows) for value in batch)
    return [batch[row] for row in rows]


class Data(L.LightningDataModule):
    """Fixed batches. Each replica takes its share of the rows, and cuts that into `pieces`."""

    def __init__(self, case, pieces):
        super().__init__()
        self.case, self.pieces = case, pieces
        torch.manual_seed(1)
        sizes = (ROWS[0],) * 2 if case.rows_interact else ROWS
        self.batches = [(case.batch(rows, index), rows) for index, rows in enumerate(sizes)]

    def train_dataloader(self):
        replica = getattr(self.trainer.strategy, "distributed_sampler_kwargs", {"num_replicas": 1, "rank": 0})
        items = []
        for batch, rows in self.batches:
            share = torch.arange(rows).chunk(replica["num_replicas"])[replica["rank"]]
            items += [(batch, piece.tolist()) for piece in share.tensor_split(self.pieces)]
        return DataLoader(items, batch_size=None, collate_fn=self.collate)

    val_dataloader = train_dataloader

    def collate(self, item):
        batch, rows = item
        batch = take(batch, random.SystemRandom().sample(rows, len(rows)) if self.case.unseeded_loader else rows)
        return self.case.arrange(batch) if self.case.arrange else batch


def names(*families):
    return [f"{family.__name__.rpartition('.')[2]}.{name}" for family in families for name in family.CASES]


def find(name):
    family, _, case = name.partition(".")
    return importlib.import_module(f"tests.parity.{family}").CASES[case]


def held(module):
    """The state that this process has, whole. Collective over the tensor ranks."""
    state = {name: tensor.detach() for name, tensor in module.state_dict().items() if not tensor.is_meta}
    return {
        name: (t.full_tensor() if isinstance(t, DTensor) else t).cpu().double().clone() for name, t in state.items()
    }


def logged(trainer):
    """With the numbers that the module has left in `seen`."""
    seen = getattr(trainer.lightning_module, "seen", None)
    values = trainer.callback_metrics | (seen if isinstance(seen, dict) else {})
    return {name: float(value) for name, value in values.items()}


def fit(case, pieces=1, **options):
    torch.manual_seed(0)
    module = case.module()
    start = held(module)
    trainer = L.Trainer(
        max_epochs=2, use_distributed_sampler=False, logger=False, num_sanity_val_steps=1,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        **{"accelerator": "cpu", "accumulate_grad_batches": pieces, **case.trainer, **options},
    )  # fmt: skip
    trainer.fit(module, Data(case, pieces))
    weights = held(module)
    if case.after is not None and (trainer.is_global_zero or case.is_after_on_all):
        case.after(module)
    if case.after is not None and trainer.num_devices * trainer.num_nodes > 1:
        torch.distributed.barrier()
    return start, weights, logged(trainer)


class Conduct(NamedTuple):
    """How a rank came by its result."""

    warnings: dict[str, str]
    orders: dict[int, int]  # the fastest order of passes that each epoch's training batches took


@contextmanager
def hearing():
    """Where each warning came from, by its text."""
    heard = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield heard
    heard |= {str(each.message): f"{each.filename}:{each.lineno}" for each in caught}


def order_of(schedule):
    if not any(one.microbatch > after.microbatch for own in schedule.actions for one, after in pairwise(own)):
        return KEPT if schedule.microbatches > 1 else SERIAL
    return SCHEDULED if any(each.kind in (Kind.BACKWARD, Kind.INPUT_GRAD) for each in schedule.actions[0]) else KEPT


@contextmanager
def watching(strategy):
    follow = Executor._follow

    def watched(executor, schedule, slots, *arguments):
        follow(executor, schedule, slots, *arguments)
        trainer, phase = strategy.lightning_module.trainer, slots[0][1]
        if trainer.training and phase.has_model and phase.learns:
            orders, epoch = conduct.orders, trainer.current_epoch
            orders[epoch] = max(orders.get(epoch, SERIAL), order_of(schedule))

    with hearing() as heard, mock.patch.object(Executor, "_follow", watched):
        yield (conduct := Conduct(heard, {}))


def fit_pipeline(name, settings):
    case = find(name)
    strategy = PipeStrategy(**hardware().strategy_options() | settings)
    with watching(strategy) as conduct:
        found = fit(case, strategy=strategy, **hardware().trainer_options(torch.distributed.get_world_size()))
    return *found[1:], conduct


@cache
def reference(name):
    with hearing() as heard:
        return *fit(find(name), **hardware().trainer_options(1)), heard


def assert_close(results, start, expected, expected_logs):
    """Each rank's result begins with its weights and its logged values."""
    assert set().union(*(result[0] for result in results)) == set(expected)
    for rank, (weights, logs, *_) in enumerate(results):
        for key, value in weights.items():
            error, moved = (value - expected[key]).abs().max(), (expected[key] - start.get(key, 0)).abs().max()
            assert error <= 2e-6 + 1e-3 * moved, f"rank {rank}: {key} is off by {error:.1e}, and moved {moved:.1e}"
        wanted = {
            key: value for key, value in expected_logs.items() if key in logs or not (rank and key.startswith(NOTED))
        }
        assert logs.keys() == wanted.keys()
        for key, value in wanted.items():
            assert abs(logs[key] - value) <= 1e-4 * max(abs(value), 0.1), f"rank {rank}: logged {key}"


def assert_parity(ranks, size, name, **settings):
    is_on_cpus = ranks.hardware(size).accelerator == "cpu"
    results = ranks.run(size, fit_pipeline, name, settings)
    start, expected, expected_logs, heard = reference(name) if is_on_cpus else ranks.run(1, reference, name)[0]
    assert_close(results, start, expected, expected_logs)
    assert any(not torch.equal(start[key], expected[key]) for key in expected if key in start)
    if settings.get("pipeline_parallel_size") != 1:
        for rank, (weights, *_) in enumerate(results):
            assert weights.keys() != expected.keys(), f"rank {rank} holds the whole model"
    return [conduct for *_, conduct in results], heard


def assert_pipelined(case, conducts, heard_on_one_device):
    for rank, conduct in enumerate(conducts):
        excuses = case.warns, case.is_serial and "one stage after the other"
        allowed = "|".join(filter(None, (*excuses, *EXPECTED)))
        news = {text: place for text, place in conduct.warnings.items() if text not in heard_on_one_device}
        news = [(place, text) for text, place in news.items() if not re.search(allowed, text)]
        assert not news, f"rank {rank} warns: {news}"
        slowest = SERIAL if case.is_serial else KEPT if case.rows_interact else SCHEDULED
        assert conduct.orders.keys() == {0, 1}
        assert min(conduct.orders.values()) >= slowest, f"rank {rank} took the orders {conduct.orders}"


def draw_layout(name):
    """The number of ranks, and the strategy's settings. Each seed gives the cases other layouts."""
    chance, case = random.Random(f"{os.environ.get('PARITY_SEED', 0)} {name}"), find(name)
    size, settings = chance.choice(LAYOUTS)
    if case.rows_interact or case.one_replica:
        settings = {key: value for key, value in settings.items() if key != "pipeline_parallel_size"}
    return size, settings | chance.choice([{}, {"num_microbatches": chance.choice([2, 3, 4, 5])}])


def check(ranks, name):
    size, settings = draw_layout(name)
    print(f"{size} ranks with {settings}")
    conducts, heard = assert_parity(ranks, size, name, **settings)
    assert_pipelined(find(name), conducts, heard)
