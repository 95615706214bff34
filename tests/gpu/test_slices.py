"""Heads that are sliced, shared or divided, on a device."""

from unittest import mock

import pytest

from lightning_pipe import PipeStrategy
from lightning_pipe.graph.slices import SliceRunner
from lightning_pipe.runtime import slicing, tuning
from tests.parity.case import assert_close, fit
from tests.ranks import hardware
from tests.steps.test_slices import DIVIDED, case_of
from tests.weights.tensor.models import assert_parity_in_16_bits


def fit_head(precision, settings, least_gain=1e9):
    case = case_of("z-loss", trainer={"precision": precision})
    if settings is None:
        return fit(case, **hardware().trainer_options(1))
    with (
        mock.patch.object(tuning.Tuning, "_slice_sizes", lambda *_: [1 << 14]),
        mock.patch.multiple(slicing, _LEAST_GAIN=least_gain, _SHARES_PER_RANK=16),
        mock.patch.object(SliceRunner, "run", autospec=True, side_effect=SliceRunner.run) as runs,
    ):
        strategy = PipeStrategy(**hardware().strategy_options() | settings)
        return *fit(case, strategy=strategy, **hardware().trainer_options(2))[1:], runs.call_count


@pytest.mark.sample(1)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("settings", "least_gain"),
    [({}, 1e9), ({"split_points": ["head.1#2"]}, -1), (DIVIDED, 1e9)],
    ids=["sliced", "shared", "divided"],
)
def test_a_head_matches_one_device(ranks, precision, settings, least_gain):
    results = ranks.run(2, fit_head, precision, settings, least_gain)
    [(start, expected, logs)] = ranks.run(1, fit_head, precision, None)
    assert any(count for *_, count in results)
    if precision == "32-true":
        assert_close(results, start, expected, logs)
    else:
        assert_parity_in_16_bits(results, start, expected, ranks.run(1, fit_head, "32-true", None)[0][1])
