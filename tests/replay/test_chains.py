from unittest import mock

import pytest
import torch
from lightning_pipe.replay.run import Run
from torch import nn

from lightning_pipe import PipeStrategy
from tests.parity.case import Case, assert_parity, fit
from tests.parity.plain import table
from tests.parity.sequences import Stack


@pytest.mark.parametrize("name", ["LateSlices", "LateChanges"])
def test_a_stack_may_be_used_in_other_ways_later(ranks, name):
    assert_parity(ranks, 2, f"sequences.{name}", schedule="zbv")


class LateBorrower(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[2].register_forward_hook(self.borrow)

    def borrow(self, module, args, output):
        return output + self.head.bias.sum() if self.global_step else output


def train_late_borrower():
    fit(Case(LateBorrower, table), strategy=PipeStrategy(split_points=["blocks.5"]), devices=2)


def test_members_are_never_run_twice_for_a_weight_that_one_of_them_lacks(ranks):
    for error in ranks.errors(2, train_late_borrower):
        assert "`blocks.4`, or a module before it" in error and "head.bias" in error


def replayed_calls():
    call, names = Run.call, {}

    def noting(run, made):
        if made.unit is not None and run.context.observer is None:
            names[made.name] = None
        return call(run, made)

    before = nn.Module.__setattr__, vars(torch.autograd.Function.__base__).get("apply")
    with mock.patch.object(Run, "call", noting):
        fit(Case(Stack, table), strategy=PipeStrategy(split_points=["blocks.5"]), devices=2)
    assert before == (nn.Module.__setattr__, vars(torch.autograd.Function.__base__).get("apply"))
    return list(names)


def test_the_members_on_a_stage_are_one_call_and_torch_is_left_as_it_was(ranks):
    assert ranks.run(2, replayed_calls) == [["blocks.4", "blocks.11", "blocks.13", "head"]] * 2
