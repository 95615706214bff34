"""A submodule that takes another path in a later batch, or updates itself unseen, still gives one device's result.

Most of the later paths mix rows, so a submodule that is still cut into microbatches gives other weights.
"""

import weakref
from collections import OrderedDict, deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.parity.case import Case
from tests.parity.habits import Classifier
from tests.parity.plain import WIDTH, Residual, table
from tests.steps.helpers import assert_matches


def centered(y):
    return y - y.mean(0)


class Stack(Classifier):
    depth = 4

    def on_train_epoch_start(self):
        for index, block in enumerate(self.blocks):
            block.begin_epoch(self, index)

    on_fit_start = on_train_epoch_start


class Block(Residual):
    def begin_epoch(self, owner, index):
        pass

    def forward(self, x):
        return self.after(super().forward(x))

    def after(self, y):
        return y


class ReadsATensorAttribute(Block):
    def __init__(self):
        super().__init__()
        self.gain = torch.tensor(1.0)

    def begin_epoch(self, owner, index):
        self.gain.fill_(1 - owner.current_epoch / 2)

    def after(self, y):
        return centered(y) * self.gain.item()


class ListsATensorAttribute(ReadsATensorAttribute):
    def after(self, y):
        return centered(y) * self.gain.tolist()


class ComputesWithATensorAttribute(ReadsATensorAttribute):
    def after(self, y):
        return centered(y) * (2 - self.gain)


class GetsNewData(ReadsATensorAttribute):
    def begin_epoch(self, owner, index):
        self.gain.data = torch.tensor(1 - owner.current_epoch / 2)

    def after(self, y):
        return centered(y) * self.gain


class KnowsItsOwnerWeakly(Block):
    def begin_epoch(self, owner, index):
        self.owner = weakref.ref(owner)

    def after(self, y):
        return centered(y) if self.owner().current_epoch else y


class ComputesASettingsName(Block):
    def __init__(self):
        super().__init__()
        self.config, self.number = SimpleNamespace(scale_1=1.0), 1

    def begin_epoch(self, owner, index):
        self.config.scale_1 = 1 - owner.current_epoch / 2

    def after(self, y):
        return centered(y) * getattr(self.config, f"scale_{self.number}")


class FillsALongQueue(Block):
    def __init__(self):
        super().__init__()
        self.recent = deque([0] * 300, maxlen=300)

    def after(self, y):
        self.recent.append(1)
        return y * (1 - sum(self.recent) / 20)


class HasAnIntegerSwitch(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("is_on", torch.tensor(0))

    def begin_epoch(self, owner, index):
        self.is_on.fill_(owner.current_epoch)

    def after(self, y):
        return centered(y) if self.is_on else y


class Routed(Block):
    """Cannot be traced, since it picks rows by their values."""

    def __init__(self):
        super().__init__()
        self.gate, self.is_late = nn.Linear(WIDTH, 2), False
        self.register_buffer("load", torch.zeros(WIDTH))

    def begin_epoch(self, owner, index):
        self.is_late = owner.current_epoch > 0

    def forward(self, x):
        scores = self.gate(x).softmax(-1)
        rows = torch.where(scores.argmax(-1) == 0)[0]
        return self.after(x.index_add(0, rows, Residual.forward(self, x[rows]) * scores[rows, :1]))


class RoutedAndSwitched(Routed):
    def after(self, y):
        return centered(y) if self.is_late else y


class RoutedAndUnfrozen(Routed):
    def begin_epoch(self, owner, index):
        self.requires_grad_(owner.current_epoch > 0 or index > 0)


class RoutedAndMarkedOnOneRank(Routed):
    def begin_epoch(self, owner, index):
        if owner.trainer.is_global_zero:
            self.last_reported = owner.current_epoch


class RoutedAndWritesData(Routed):
    def after(self, y):
        self.load.data.lerp_(y.detach().mean(0), 0.1)
        return y


class RoutedAndAssignsData(Routed):
    def after(self, y):
        self.load.data = self.load.lerp(y.detach().mean(0), 0.1)
        return y


class RoutedAndWritesAWeight(Routed):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def after(self, y):
        self.codes.data.lerp_(y.detach().mean(0), 0.1)
        return y


BLOCKS = [
    ReadsATensorAttribute, ListsATensorAttribute, KnowsItsOwnerWeakly, ComputesASettingsName, FillsALongQueue,
    HasAnIntegerSwitch, RoutedAndSwitched, RoutedAndWritesData, RoutedAndAssignsData, RoutedAndWritesAWeight,
    ComputesWithATensorAttribute, GetsNewData, RoutedAndUnfrozen, RoutedAndMarkedOnOneRank,
]  # fmt: skip


class StackOf(Stack):
    def __init__(self, block):
        self.block = block
        super().__init__()


@pytest.mark.slow
@pytest.mark.sample(len(BLOCKS))
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_is_followed_as_it_changes(ranks, block):
    assert_matches(ranks, 2, Case(partial(StackOf, block), table, rows_interact=True), schedule="1f1b")


class Starting(Block):
    def begin_epoch(self, owner, index):
        self.start = 9 if index < 2 else 1

    def forward(self, x, epoch):
        y = Residual.forward(self, x)
        return centered(y) if epoch >= self.start else y


class BlocksPartWays(Stack):
    """All blocks have the same trace in the first epoch."""

    block = Starting

    def features(self, x):
        for block in self.blocks:
            x = block(x, self.current_epoch)
        return x


class Checked(Block):
    def forward(self, x, context):
        y = Residual.forward(self, x) * context.scale
        assert not y.isnan().any()
        return y


class Context:
    scale = 1.0


class SetsAnArgumentsField(Stack):
    block = Checked

    def features(self, x):
        context = Context()
        for index, block in enumerate(self.blocks):
            context.scale = 1 - index / 10
            x = block(x, context)
        return x


class Ordered(Block):
    def __init__(self):
        super().__init__()
        self.scales = OrderedDict(whole=1.0, half=0.5)

    def after(self, y):
        return y * next(iter(self.scales.values()))


class ReordersAfterTheCall(Stack):
    block = Ordered

    def features(self, x):
        x = super().features(x)
        for block in self.blocks if self.current_epoch else ():
            block.scales.move_to_end(next(iter(block.scales)))
        return x


class WritesAfterTheCall(Stack):
    block = ComputesWithATensorAttribute

    def features(self, x):
        x = super().features(x)
        for block in self.blocks if self.global_step == 3 else ():
            block.gain.add_(0.5)
        return x


@pytest.mark.slow
@pytest.mark.sample(4)
@pytest.mark.parametrize("module", [BlocksPartWays, SetsAnArgumentsField, ReordersAfterTheCall, WritesAfterTheCall])
def test_a_block_sees_what_the_step_gives_it(ranks, module):
    assert_matches(ranks, 2, Case(module, table, rows_interact=True), schedule="1f1b")
