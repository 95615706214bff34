"""Where the cuts fall, which rank holds what, and the table that says so."""

import logging
import re
from collections import Counter
from logging.handlers import BufferingHandler

import pytest
import torch
from lightning_utilities.core import rank_zero
from torch import nn

from tests.trainer.helpers import WIDTH, Block, Net, assert_parity, fit, loader, on_pipeline, outcome, table

RUNS = Counter()  # outside the module, and counted in backward, which the probe does not run


class _Count(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        ctx.block = block
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        RUNS[ctx.block] += 1
        return gradient, None


class Counted(Block):
    def forward(self, x):
        return _Count.apply(super().forward(x), self.number)


def count_runs(new_trainer):
    module, trainer = Net(7, Counted), new_trainer()
    for number, block in enumerate(module.blocks):
        block.number = number
    RUNS.clear()
    trainer.fit(module, loader(table(4)))
    return dict(RUNS), list(outcome(trainer, module)["weights"])


@pytest.mark.parametrize(
    ("size", "pipe"), [(3, {"schedule": "1f1b"}), (2, {"schedule": "interleaved", "chunks_per_rank": 2})]
)
def test_seven_blocks_run_once_each_on_the_rank_that_holds_them(ranks, size, pipe):
    found = on_pipeline(ranks, size, {**pipe, "num_microbatches": 1}, count_runs)
    assert sorted(item for runs, _ in found for item in runs.items()) == [(block, 1) for block in range(7)]
    for runs, held in found:
        assert runs.keys() == {int(name.split(".")[1]) for name in held if name.startswith("blocks")} != set()
    assert_parity(ranks, size, pipe, fit)


@pytest.mark.parametrize(
    ("schedule", "points", "first"),
    [
        ("auto", ["blocks.1"], {"blocks.0"}),
        ("gpipe", ["head"], {f"blocks.{index}" for index in range(7)}),
        ("interleaved", ["blocks.1", "blocks.3", "blocks.4"], {"blocks.0", "blocks.3"}),
        ("zbv", ["blocks.1", "blocks.3", "blocks.6"], {"blocks.0", "blocks.6", "head"}),
    ],
)
def test_split_points_begin_the_stages(ranks, schedule, points, first):
    found = assert_parity(ranks, 2, {"schedule": schedule, "split_points": points}, fit)
    held = [{re.sub(r"(\.linear)?\.\w+$", "", name) for name in each["weights"]} for each in found]
    assert held[0] == first
    assert held[0].isdisjoint(held[1])


def printed_by_fit(new_trainer, model=Net):
    module, trainer, handler = model(), new_trainer(max_epochs=2), BufferingHandler(1000)
    logger = rank_zero.log  # whichever copy of Lightning was imported last has set it
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        trainer.fit(module, loader(table(8, 8)), loader(table(8)))
    finally:
        logger.removeHandler(handler)
    tables = [record.getMessage() for record in handler.buffer if "stage" in record.getMessage()]
    return tables, list(outcome(trainer, module)["weights"])


def cells(printed):
    return [re.split(r"  +", line) for line in printed.splitlines()[1:-1]]


def test_rank_zero_prints_one_table_of_the_stages(ranks):
    points = ["blocks.1", "blocks.3", "blocks.6"]
    pipe = {"data_parallel_size": 2, "schedule": "interleaved", "split_points": points, "num_microbatches": 4}
    (printed,), *others = [tables for tables, _ in on_pipeline(ranks, 4, pipe, printed_by_fit)]
    assert not any(others)
    assert printed.splitlines()[0] == "Pipeline of 2 ranks x 2 replicas, 4 microbatches"
    header, *rows = cells(printed)
    assert header == ["stage", "rank", "modules", "parameters", "cost"]
    assert [row[:4] for row in rows] == [
        ["0", "0", "blocks.0", "72"],
        ["1", "1", "blocks.1, blocks.2", "144"],
        ["2", "0", "blocks.3 ... blocks.5", "216"],
        ["3", "1", "blocks.6, head", "99"],
    ]
    costs = [int(row[4].removesuffix("%")) for row in rows]
    assert costs[0] < costs[1] < costs[2]
    assert sum(costs) == pytest.approx(100, abs=2)


def test_the_printed_settings_pin_the_plan(ranks):
    chosen = on_pipeline(ranks, 3, {}, printed_by_fit)
    settings = eval(f"dict({chosen[0][0][0].partition('To pin this plan:')[2]})")
    assert settings["split_points"]
    assert on_pipeline(ranks, 3, settings, printed_by_fit) == chosen


class Repeating(nn.Linear):
    """Few weights and much work."""

    def forward(self, x):
        return super().forward(x.expand(20_000, -1, -1)).mean(0)


class DearStart(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0] = Repeating(WIDTH, WIDTH)


def test_stages_are_balanced_by_work_and_not_by_weights(ranks):
    (_, first), _ = on_pipeline(ranks, 2, {"schedule": "1f1b", "num_microbatches": 2}, printed_by_fit, DearStart)
    assert first == ["blocks.0.weight", "blocks.0.bias"]
