"""Activation checkpointing and compiled blocks give what plain blocks give."""

import pytest
import torch
from torch import nn

from lightning_pipe import PipeConfigError, PipeStrategy
from lightning_pipe.runtime.recompute import choose_recomputed
from lightning_pipe.schedule import SCHEDULES
from tests.parity.case import Case, assert_parity, fit
from tests.parity.habits import Classifier
from tests.parity.plain import Residual, table
from tests.parity.spies import RUNS, Clears, spy


@pytest.mark.parametrize(
    ("name", "choice", "reentrant"),
    [
        ("plain.tied_gpt", ["Attention"], False),
        ("plain.unet", 1, True),
        ("plain.batch_norm", 2, False),
        ("plain.frozen_backbone", 1, True),
        ("plain.side_loss", 1, True),
        ("habits.OddArguments", 1, True),
        pytest.param("hub.llama", ["LlamaDecoderLayer"], False, marks=pytest.mark.slow),
        pytest.param("hub.gpt2", 1, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.sample(3)
@pytest.mark.slow
def test_recomputed_blocks_match_one_device(ranks, name, choice, reentrant):
    assert_parity(ranks, 2, name, schedule="zbv", activation_checkpointing=choice, reentrant_checkpointing=reentrant)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [None, 1])
@pytest.mark.parametrize("schedule", [name for name in SCHEDULES if name != "auto"])
@pytest.mark.sample(2)
def test_compiled_blocks_match_one_device(ranks, schedule, recompute):
    assert_parity(ranks, 2, "habits.CompiledBlocks", schedule=schedule, activation_checkpointing=recompute)


class Dropping(Residual):
    def forward(self, x):
        return nn.functional.dropout(spy(super().forward(x), 0), 0.3, self.training)


class WithDropout(Classifier):
    block = Dropping


def train_with_dropout(settings):
    strategy = PipeStrategy(schedule="zero_bubble", split_points=["blocks.4"], num_microbatches=2, **settings)
    case = Case(WithDropout, table, {"callbacks": [Clears()]})
    return fit(case, strategy=strategy, devices=2, limit_val_batches=0)[1], len(RUNS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_replayed_exactly(ranks, reentrant):
    plain = ranks.run(2, train_with_dropout, {})
    recomputed = ranks.run(2, train_with_dropout, {"activation_checkpointing": 2, "reentrant_checkpointing": reentrant})
    for (expected, plain_runs), (weights, runs) in zip(plain, recomputed):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
        assert runs - plain_runs == 2 * 2  # half of four blocks, for each microbatch of the last batch


def test_an_unknown_class_is_refused_with_the_nearest():
    with pytest.raises(PipeConfigError, match="Did you mean Residual"):
        choose_recomputed(Classifier(), ("Residul",))
