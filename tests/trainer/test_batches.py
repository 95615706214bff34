"""Batches of any size, length and structure are split rightly, or refused with the name of the field."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.trainer.helpers import (
    CLASSES,
    WIDTH,
    Net,
    TiedNet,
    TokenMean,
    assert_parity,
    assert_refused,
    assert_same,
    fit,
    loader,
    on_one_device,
    on_pipeline,
    outcome,
    table,
    text,
)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_lengths_change_from_step_to_step(ranks, schedule):
    assert_parity(ranks, 2, {"schedule": schedule}, fit, TiedNet, text(8, 13, 5, 13))


class Trimming(TokenMean):
    """Drops the columns that are padding in all its rows, so each microbatch has a length of its own."""

    def loss(self, batch):
        length = int((batch[1] != -100).sum(1).max())
        return super().loss([field[:, :length] for field in batch])


@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])
def test_lengths_change_inside_a_step(ranks, schedule):
    lengths = torch.tensor([8, 13, 5, 13])[:, None]
    batches = [
        (ids, labels.masked_fill(torch.arange(13) >= lengths.roll(step, 0), -100))
        for step, (ids, labels) in enumerate(text(13, 13, 13, rows=4))
    ]
    assert_parity(ranks, 3, {"schedule": schedule, "num_microbatches": 4}, fit, Trimming, batches)


def fit_samples(new_trainer, samples):
    module, trainer, data = Net(), new_trainer(), DataLoader(TensorDataset(*table(samples)[0]), batch_size=8)
    trainer.fit(module, data, data)
    return outcome(trainer, module), torch.cat(trainer.predict(module, data))


@pytest.mark.parametrize(("samples", "schedule"), [(23, "gpipe"), (25, "zbv")])
def test_every_sample_counts_once(ranks, samples, schedule):
    _, predictions = assert_parity(ranks, 2, {"num_microbatches": 3, "schedule": schedule}, fit_samples, samples)[0]
    assert len(predictions) == samples


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


@dataclass
class Sample:
    x: torch.Tensor
    y: torch.Tensor
    names: list[str]


def encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x, "y": y})


def detections(x, y):
    """A list of rows, each with its own number of boxes."""
    return [{"x": row, "y": label, "boxes": torch.ones(index % 3, 4)} for index, (row, label) in enumerate(zip(x, y))]


def from_rows(batch):
    assert all(row["boxes"].shape[1] == 4 for row in batch)
    return torch.stack([row["x"] for row in batch]), torch.stack([row["y"] for row in batch])


def from_sample(batch):
    assert batch.names == [f"class {label}" for label in batch.y.tolist()]
    return batch.x, batch.y


KINDS = {
    "list": (lambda x, y: [x, y], lambda batch: batch),
    "rows": (detections, from_rows),
    "namedtuple": (Pair, lambda batch: (batch.x, batch.y)),
    "dataclass": (lambda x, y: Sample(x, y, [f"class {label}" for label in y.tolist()]), from_sample),
    "batch_encoding": (encoding, lambda batch: (batch.x, batch["y"])),
}


class Unpacking(Net):
    def __init__(self, unpack):
        super().__init__(4)
        self.unpack, self.rows = unpack, []

    def training_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        self.rows.append(len(y))
        loss = self.loss((x, y))
        self.log("loss", loss, on_epoch=True, batch_size=len(y))
        return loss


def fit_kind(new_trainer, kind):
    pack, unpack = KINDS[kind]
    module, trainer = Unpacking(unpack), new_trainer()
    trainer.fit(module, loader([pack(*batch) for batch in table(9, 7)]))
    return module.rows, outcome(trainer, module)


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.slow] * ("_" in kind)) for kind in KINDS])
@pytest.mark.parametrize(("meet", "rows"), [("auto", [9, 7]), ("microbatch", [3, 3, 3, 3, 2, 2])])
def test_kinds_of_batch(ranks, kind, meet, rows):
    if kind == "batch_encoding":
        pytest.importorskip("transformers")
    seen, outcomes = zip(*on_pipeline(ranks, 2, {"num_microbatches": 3, "rows_meet_in": meet}, fit_kind, kind))
    assert seen == (rows, rows)
    assert_same(list(outcomes), on_one_device(ranks, fit_kind, kind)[1])


class TwoSources(Net):
    def __init__(self):
        super().__init__(4)
        self.rows = []

    def loss(self, batch):
        self.rows.append([len(part[0]) for part in batch.values()])
        joined = self(torch.cat([part[0] for part in batch.values()])).split(self.rows[-1])
        return sum(F.cross_entropy(logits, part[1]) for logits, part in zip(joined, batch.values()))

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def fit_two_loaders(new_trainer):
    module, trainer = TwoSources(), new_trainer()
    sizes = {"large": 8, "small": 4}
    trainer.fit(module, {name: DataLoader(TensorDataset(*table(2 * n, seed=n)[0]), n) for name, n in sizes.items()})
    return module.rows, outcome(trainer, module)


@pytest.mark.parametrize(("meet", "rows"), [("auto", [[8, 4]] * 2), ("microbatch", [[2, 1]] * 8)])
def test_a_dict_of_several_loaders(ranks, meet, rows):
    pipe = {"num_microbatches": 4, "schedule": "1f1b", "rows_meet_in": meet}
    seen, outcomes = zip(*on_pipeline(ranks, 2, pipe, fit_two_loaders))
    assert seen == (rows, rows)
    assert_same(list(outcomes), on_one_device(ranks, fit_two_loaders)[1])


class Packed(Net):
    """Its batch has the tokens of all rows in one tensor, as graph and packed-sequence loaders give them."""

    def loss(self, batch):
        logits = self(batch["tokens"])
        pooled = torch.zeros(len(batch["y"]), CLASSES).index_add(0, batch["row"], logits)
        return F.cross_entropy(pooled, batch["y"])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, batch_size=len(batch["y"]))
        return loss


class PackedWithHook(Packed):
    def split_batch(self, batch, count):
        size, parts = math.ceil(len(batch["y"]) / count), []
        for index, labels in enumerate(batch["y"].split(size)):
            own = batch["row"] // size == index
            parts.append({"tokens": batch["tokens"][own], "row": batch["row"][own] - index * size, "y": labels})
        return parts


def fit_packed(new_trainer, model):
    module, trainer, batches = model(), new_trainer(), []
    for _, labels in table(7, 5):
        row = torch.arange(len(labels)).repeat_interleave(torch.arange(len(labels)) % 3 + 1)
        batches.append({"tokens": torch.randn(len(row), WIDTH), "row": row, "y": labels})
    trainer.fit(module, loader(batches))
    return outcome(trainer, module)


@pytest.mark.parametrize("meet", ["auto", "microbatch"])
def test_a_batch_that_does_not_split_by_rows_runs_whole(ranks, meet):
    assert_parity(ranks, 2, {"rows_meet_in": meet}, fit_packed, Packed)


def test_split_batch_cuts_a_packed_batch(ranks):
    assert_parity(ranks, 3, {"num_microbatches": 3}, fit_packed, PackedWithHook)


class Normalized(Net):
    def __init__(self):
        super().__init__()
        self.blocks.insert(5, torch.nn.BatchNorm1d(WIDTH))


@pytest.mark.parametrize("pipe", [{}, {"rows_meet_in": "batch", "loss_reduction": "sum"}])
def test_the_count_of_microbatches_does_not_change_a_batch_norm(ranks, pipe):
    assert_parity(ranks, 2, pipe | {"num_microbatches": 2}, fit, Normalized)


class Summed(Net):
    def loss(self, batch):
        return 0.1 * F.cross_entropy(self(batch[0]), batch[1], reduction="sum")


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_summed_losses_of_parts_are_added_up(ranks, size):
    assert_parity(ranks, size, {"loss_reduction": "sum", "pipeline_parallel_size": 2}, fit, Summed)


def fit_answers(new_trainer):
    """The first rows have no labels, so a part, or all of a replica's batch, has no weight."""
    batches = [
        (ids, labels.masked_fill(torch.arange(8)[:, None] < 4 - step, -100))
        for step, (ids, labels) in enumerate(text(5, 5, 5))
    ]
    return fit(new_trainer, TokenMean, batches)["weights"]


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_parts_count_by_their_weights(ranks, size):
    assert_parity(ranks, size, {"num_microbatches": 4, "pipeline_parallel_size": 2}, fit_answers)


class Indexed(Net):
    def predict_step(self, batch, batch_idx):
        return {"logits": self(batch[0]), "rows": len(batch[0]), "index": batch_idx}


def predict(new_trainer):
    return new_trainer().predict(Indexed(), loader(table(4, 4, 4, 3)))


def test_outputs_of_parts_are_joined(ranks):
    assert_parity(ranks, 2, {"num_microbatches": 2, "rows_meet_in": "microbatch"}, predict)


class SplitsBadly(Net):
    def split_batch(self, batch, count):
        return [batch] * (count + 1)


class WeighsBadly(Net):
    def microbatch_weight(self, microbatch):
        return -1


@pytest.mark.parametrize(
    ("model", "saying"), [(SplitsBadly, ["split_batch", "1 to 2 batches"]), (WeighsBadly, ["microbatch_weight", "-1"])]
)
def test_hooks_that_return_nonsense_are_refused(ranks, model, saying):
    assert_refused(ranks, 2, {"num_microbatches": 2}, fit, model, saying=saying)
