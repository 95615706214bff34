"""Trains a case against one device, and tells what the pipeline said of the order of its passes."""

import logging
import warnings
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from lightning_pipe import PipeStrategy
from tests.parity.case import NOTED, Case, assert_close, fit, watching
from tests.parity.plain import Residual, table
from tests.parity.whole import Classifier


class Said(NamedTuple):
    news: str
    warnings: str
    orders: list[int]  # of passes, in each epoch


def fit_pipeline(case, settings):
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    strategy = PipeStrategy(**settings)
    with (
        watching(strategy) as conduct,
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(warnings, "simplefilter"),
        mock.patch.object(logger, "info") as info,
    ):
        warnings.filterwarnings("always")
        _, weights, logs = fit(case, strategy=strategy, devices=torch.distributed.get_world_size())
    lines = (str(call.args[0]) for call in info.call_args_list)
    news = "\n".join(line for line in lines if "_step` " in line or "accumulation" in line)
    return weights, logs, Said(news, "\n".join(str(each.message) for each in caught), list(conduct.orders.values()))


def assert_matches(ranks, size, case, pieces=1, **settings):
    """With `pieces`, one device accumulates over so many parts of each batch."""
    with warnings.catch_warnings():
        start, expected, expected_logs = fit(case, pieces, devices=1)
    assert any(not torch.equal(start[key], expected[key]) for key in expected)
    results = ranks.run(size, fit_pipeline, case, settings)
    assert_close(results, start, expected, expected_logs)
    return results[0][2]


def assert_order(ranks, case, order, size=2, **settings):
    """It matches, and no epoch takes a slower order than this."""
    said = assert_matches(ranks, size, case, **settings)
    assert min(said.orders) >= order, (said.orders, said.news)
    return said


class Stepping(Classifier):
    """Its training step is a plain function of the module, the inputs, the labels and the batch's index."""

    def __init__(self, step, block):
        super().__init__()
        self.step, self.seen = step, {}
        self.body = nn.Sequential(*(block() for _ in range(6)))

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        pass

    def note(self, **values):
        """For comparison with one device. Other ranks than the first may leave a note out."""
        for name, value in values.items():
            self.seen[f"{NOTED}{name} {self.global_step}"] = torch.as_tensor(value).sum().item()


def usual(net, x, y, index):
    return F.cross_entropy(net(x), y)


def case_of(step=usual, block=Residual, **options):
    return Case(partial(Stepping, step, block), table, **options)


def _stopped(case, settings):
    fit(case, strategy=PipeStrategy(**settings), devices=torch.distributed.get_world_size())


def assert_stops(ranks, case, *words, size=2, **settings):
    """Every rank raises, with these words."""
    for error in ranks.errors(size, _stopped, case, settings):
        assert all(each in error for each in words), error
