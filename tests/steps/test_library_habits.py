"""Small forms of what published libraries do. tests/libraries uses the libraries themselves."""

import copy
import io
import warnings
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune, rnn

from lightning_pipe import PipeStrategy
from tests.parity.case import KEPT, SCHEDULED, Case, Data
from tests.parity.plain import WIDTH, Residual, table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_order, case_of


class Packing(nn.LSTM):
    def forward(self, x, lengths, state=None):
        packed, state = super().forward(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False), state)
        return rnn.pad_packed_sequence(packed, batch_first=True)[0], state


class Forecaster(Classifier):
    def __init__(self, is_ragged):
        super().__init__()
        self.is_ragged = is_ragged
        self.encoder, self.decoder = (Packing(WIDTH, WIDTH, batch_first=True) for _ in range(2))

    def loss(self, batch):
        x, y = batch
        lengths = y % 3 + 1 if self.is_ragged else torch.full_like(y, 3)
        steps = torch.stack([x, x.sin(), x.cos()], 1)
        _, state = self.encoder(steps, lengths)
        return F.cross_entropy(self(self.decoder(steps, lengths, state)[0].mean(1)), y)


@pytest.mark.parametrize(("is_ragged", "order"), [(False, SCHEDULED), (True, KEPT)])
@pytest.mark.slow
@pytest.mark.sample(1)
def test_a_unit_that_packs_its_sequences(ranks, is_ragged, order):
    assert_order(ranks, Case(partial(Forecaster, is_ragged), table), order)


def with_derived_weights():
    block = Residual()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        nn.utils.weight_norm(block.up)
    prune.l1_unstructured(block.down, "weight", 0.25)
    return block


def test_weights_that_a_hook_derives(ranks):
    assert_order(ranks, case_of(block=with_derived_weights), SCHEDULED)


class Recurrent(Residual):
    """Its projection gets a transposed tensor, unless that has one row."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return super().forward(self.rnn(x.unsqueeze(1).expand(-1, 9, -1))[0]).mean(1)


def test_a_linear_layer_after_a_recurrent_one(ranks):
    said = assert_order(ranks, case_of(block=Recurrent), SCHEDULED)
    assert "all rows" not in said.news


def with_columns_put(net, x, y, index):
    hidden, columns = net.body[:3](x).clone(), torch.tensor([0, 2])
    hidden[..., columns] = hidden[..., columns].flip(1)
    return F.cross_entropy(net.head(net.body[3:](hidden)), y)


def test_a_write_to_chosen_columns(ranks):
    assert_order(ranks, case_of(with_columns_put), SCHEDULED)


def between_views(net, x, y, index):
    views = torch.stack([net(x), net(x.flip(1))])
    losses = -torch.einsum("tbd,sbd->ts", views.detach().softmax(-1), views.log_softmax(-1))
    return losses.fill_diagonal_(0).sum() / len(x)


def test_a_loss_from_a_table_of_sums(ranks):
    assert_order(ranks, case_of(between_views), SCHEDULED)


def normed():
    return nn.Sequential(Residual(), nn.BatchNorm1d(WIDTH))


def reading(net, x, y, index):
    net.note(loss=(loss := F.cross_entropy(net(x), y)).item())
    return loss


def test_a_barrier_is_told_once_and_by_a_line_of_the_script(ranks):
    said = assert_order(ranks, case_of(reading, normed, rows_interact=True), KEPT)
    [line] = [each for each in said.news.splitlines() if "batch_norm" in each]
    assert "whole.py" in line


def trainers_from_the_same_arguments():
    size, strategy = torch.distributed.get_world_size(), PipeStrategy(num_microbatches=2)
    arguments = {"accelerator": "cpu", "devices": size, "strategy": strategy, "max_epochs": 1, "barebones": True}
    case, file = case_of(), io.BytesIO()
    module, first = case.module(), L.Trainer(**arguments)
    first.fit(module, Data(case, 1))
    torch.save(arguments, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    counts = []
    for each in (arguments, copy.deepcopy(arguments), loaded):
        trainer = L.Trainer(**each)
        trainer.fit(module, Data(case, 1))
        counts.append((trainer.global_step, trainer.strategy.steps.pipeline.microbatches))
    return first.strategy is strategy, counts


def test_a_used_strategy_serves_more_trainers_and_can_be_saved(ranks):
    assert ranks.run(2, trainers_from_the_same_arguments) == [(True, [(3, 2)] * 3)] * 2
