"""Trains a case against one device, and tells what the pipeline said about its way."""

import logging
import warnings
from typing import NamedTuple
from unittest import mock

import torch

from lightning_pipe import PipeStrategy
from tests.parity.case import assert_close, fit


class Said(NamedTuple):
    news: str
    warnings: str


def _fit_pipeline(case, settings):
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(warnings, "simplefilter"),
        mock.patch.object(logger, "info") as info,
    ):
        warnings.filterwarnings("always")
        _, weights, logs = fit(case, strategy=PipeStrategy(**settings), devices=torch.distributed.get_world_size())
    lines = (str(call.args[0]) for call in info.call_args_list)
    news = "\n".join(line for line in lines if "_step` " in line or "accumulation" in line)
    return weights, logs, Said(news, "\n".join(str(each.message) for each in caught))


def assert_matches(ranks, size, case, pieces=1, **settings):
    """With `pieces`, one device accumulates over so many parts of each batch."""
    with warnings.catch_warnings():
        start, expected, expected_logs = fit(case, pieces, devices=1)
    assert any(not torch.equal(start[key], expected[key]) for key in expected)
    results = ranks.run(size, _fit_pipeline, case, settings)
    assert_close(results, start, expected, expected_logs)
    return results[0][2]
