"""With no setting, a step gives the whole batch's result, in the fastest order that does."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.parity.case import KEPT, SCHEDULED, SERIAL, Case
from tests.parity.whole import CASES, Contrastive, views
from tests.steps.helpers import assert_matches, assert_order

ORDERS = {
    **dict.fromkeys(("contrastive", "decorrelated", "late_contrast", "reward_halves", "prototypes"), KEPT),
    "carried_state": SERIAL,
}


@pytest.mark.parametrize(("name", "size"), [(name, 2 + index % 3) for index, name in enumerate(CASES)])
@pytest.mark.slow
@pytest.mark.sample(4)
def test_matches_one_device_in_the_expected_order(ranks, name, size):
    assert_order(ranks, CASES[name], ORDERS.get(name, SCHEDULED), size)


@pytest.mark.parametrize(
    "name",
    ["masked_tokens", *(pytest.param(each, marks=pytest.mark.slow) for each in ("masked_by_hand", "class_weights"))],
)
@pytest.mark.sample(1)
def test_a_mean_over_labels_covers_all_replicas(ranks, name):
    assert_order(ranks, CASES[name], SCHEDULED, 4, pipeline_parallel_size=2)


def test_the_line_where_rows_meet_is_named(ranks):
    line = Contrastive.loss.__code__.co_firstlineno + 2
    assert assert_matches(ranks, 2, CASES["contrastive"]).news.count(f"whole.py:{line} needs all rows at once") == 1


EVEN = Case(Contrastive, views, rows_interact=True)


def test_rows_may_meet_in_microbatches_alone(ranks):
    assert_order(ranks, EVEN, SCHEDULED, pieces=2, num_microbatches=2, rows_meet_in="microbatch")


def test_a_count_of_microbatches_changes_no_result(ranks):
    assert_order(ranks, EVEN, KEPT, num_microbatches=2)


def test_rows_meet_within_a_replica(ranks):
    assert_matches(ranks, 4, EVEN, pieces=2, pipeline_parallel_size=2)


class Unweighable(Contrastive):
    def microbatch_weight(self, microbatch):
        assert not self.trainer.predicting
        return len(microbatch[0])

    def loss(self, batch):
        return self(batch[0]).square().mean()


def test_a_weight_of_the_users_own_is_believed(ranks):
    assert_matches(ranks, 2, replace(EVEN, module=Unweighable, rows_interact=False))


class WritesToArguments(Contrastive):
    def forward(self, x, notes):
        x.mul_(0.5)
        notes.append(len(x))
        return super().forward(x)

    def loss(self, batch):
        x, notes = batch[0] + batch[1].flip(0), []
        return self(x, notes).square().mean() * x.abs().mean() * torch.tensor(notes).sum() / 8


def test_a_call_may_write_to_its_arguments(ranks):
    assert_matches(ranks, 2, Case(WritesToArguments, views))


class Masked(Contrastive):
    """Two means over the rows that have a label, and one over all rows."""

    def training_step(self, batch, batch_idx):
        scores, is_labelled = self(batch[0]), batch[1][:, 0] > -0.5
        labels = torch.where(is_labelled, 1, -100)
        by_hand = (scores.square().mean(1) * is_labelled).sum() / is_labelled.sum()
        return F.cross_entropy(scores, labels) + by_hand + scores[is_labelled].abs().mean()

    def validation_step(self, batch, batch_idx):
        pass


class ByLabels(Masked):
    def microbatch_weight(self, microbatch):
        return (microbatch[1][:, 0] > -0.5).sum()


class Alike(Masked):
    def microbatch_weight(self, microbatch):
        return 1


class Halved(Masked):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) / min(len(self.trainer.device_ids), 2)


def unevenly_labelled(rows, index):
    first, second = views(rows, index)
    second[:, 0] = torch.tensor([-1, 1, -1, -1, 1, 1, -1, 1])
    return first, second


@pytest.mark.parametrize(
    ("module", "pieces", "settings"),
    [(ByLabels, 1, {}), (Alike, 2, {}), (Halved, 2, {"loss_reduction": "sum"}), (Alike, 1, {"rows_meet_in": "batch"})],
    ids=["by labels", "alike", "summed", "overruled"],
)
def test_a_loss_that_the_script_weighs_counts_only_its_own_rows(ranks, module, pieces, settings):
    case = replace(EVEN, module=module, batch=unevenly_labelled)
    assert_matches(ranks, 2, case, pieces, num_microbatches=2, **settings)


class SeedsItsNoise(Contrastive):
    def loss(self, batch):
        with torch.random.fork_rng([]):
            torch.manual_seed(7)
            noise = torch.randn_like(batch[0])
        return self(batch[0] + noise).square().mean()


class SeedsLater(Contrastive):
    """Makes the same calls from the start."""

    def loss(self, batch):
        if self.current_epoch:
            torch.manual_seed(7)
        return self(batch[0] + torch.randn_like(batch[0]) * float(self.current_epoch)).square().mean()


class SeededNoise(torch.nn.Linear):
    def forward(self, x):
        with torch.random.fork_rng([]):
            torch.manual_seed(7)
            return super().forward(x) * torch.rand(len(x), 1)


class SeedsInsideAUnit(Contrastive):
    def __init__(self):
        super().__init__()
        self.head = SeededNoise(self.head.in_features, self.head.out_features)

    def loss(self, batch):
        return self(batch[0]).square().mean()


@pytest.mark.parametrize("module", [SeedsItsNoise, SeedsLater, SeedsInsideAUnit])
def test_rows_get_draws_of_their_own_after_the_step_has_seeded(ranks, module):
    assert_matches(ranks, 2, Case(module, views))
