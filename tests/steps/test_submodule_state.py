"""A submodule runs after the step has gone on, and still sees what it would have seen at its call."""

from contextlib import nullcontext
from contextvars import ContextVar
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.parity.case import KEPT, SCHEDULED, SERIAL, Case
from tests.parity.habits import Classifier
from tests.parity.plain import WIDTH, Residual, table
from tests.steps.helpers import assert_matches, assert_order, assert_stops

GAIN = ContextVar("gain", default=1.0)


class Tuned(Residual):
    """Reads more than its arguments."""

    strength = 1.0

    def __init__(self):
        super().__init__()
        self.options = {"scale": 1.0}

    def forward(self, x):
        return super().forward(x) * (self.options["scale"] * self.strength * GAIN.get())


class Stack(Classifier):
    block, depth = Tuned, 4

    @property
    def is_late(self):
        """When every submodule has been traced."""
        return self.current_epoch > 0


class Keeps(Stack):
    def __init__(self):
        super().__init__()
        self.seen = {"rows": 0, "steps": 0, "sum": 0.0}

    def loss(self, batch):
        logits = self.head(self.features(batch[0]))
        self.seen["rows"] += len(logits)
        self.seen["steps"] += 1
        self.seen["sum"] = self.seen["sum"] + logits.detach().square().sum()
        self.log("largest", logits.max())
        return F.cross_entropy(logits, batch[1])


class SetsVariable(Stack):
    def features(self, x):
        token = GAIN.set(0.5 if self.is_late else 1.0)
        x = super().features(x)
        GAIN.reset(token)
        return x


class SetsOption(Stack):
    def features(self, x):
        for block in self.blocks:
            with mock.patch.dict(block.options, scale=0.5) if self.is_late else nullcontext():
                x = block(x)
        return x


class Switched(Residual):
    def __init__(self):
        super().__init__()
        self.adapters = {"weak": True}

    def forward(self, x):
        return super().forward(x) * (0.5 if "weak" in self.adapters else 1.0)


class RenamesKey(Stack):
    """The dict's values stay as they were."""

    block = Switched

    def features(self, x):
        for block in self.blocks:
            with mock.patch.dict(block.adapters, {"strong": True}, clear=True) if self.is_late else nullcontext():
                x = block(x)
        return x


class SetsClassAttribute(Stack):
    def features(self, x):
        x = self.blocks[2](self.blocks[1](self.blocks[0](x)))
        with mock.patch.object(Tuned, "strength", 0.5) if self.is_late else nullcontext():
            return self.blocks[3](x)


class Branches(Stack):
    """Only one row of the second batch takes the other way."""

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x * 0.5 if x.abs().max() > 20 else x


def with_outlier(rows, index):
    x, y = table(rows, index)
    x[-1, 0] += 30 * (index == 1)
    return x, y


class Clipping(Residual):
    def forward(self, x, side):
        if side.max() > 20:
            side[side > 20] = 1
        return super().forward(x) + side * 0.01


class UnitWrites(Stack):
    """For one row, the first block changes a tensor that every rank has."""

    block = Clipping

    def features(self, x):
        side, x = x.clone(), x.tanh()
        for block in self.blocks:
            x = block(x, side) + 0.1 * side
        return x


class Wrapped:
    def __init__(self, logits):
        self.logits = logits


class ReturnsAnObject(Stack):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def training_step(self, batch, batch_idx):
        logits = self.head(self.features(batch[0]))
        extra = Wrapped(logits.detach()) if self.is_late else None
        return {"loss": F.cross_entropy(logits, batch[1]), "extra": extra}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.is_late:
            self.seen[f"sum {batch_idx}"] = outputs["extra"].logits.sum().item()


class AlwaysReturnsAnObject(ReturnsAnObject):
    is_late = True


@pytest.mark.parametrize(
    ("module", "batch", "order"),
    [
        (Keeps, table, SCHEDULED),
        (SetsVariable, table, SCHEDULED),
        (SetsOption, table, SCHEDULED),
        (RenamesKey, table, SCHEDULED),
        (SetsClassAttribute, table, SCHEDULED),
        (ReturnsAnObject, table, SCHEDULED),
        (AlwaysReturnsAnObject, table, SCHEDULED),
        (Branches, with_outlier, KEPT),
        (UnitWrites, with_outlier, SERIAL),
    ],
)
def test_matches_one_device(ranks, module, batch, order):
    assert_order(ranks, Case(module, batch), order, schedule="1f1b")


class Collecting(Residual):
    def forward(self, x, terms):
        terms["all"].append(self.up(x).square().mean())
        terms["last"] = [x]
        return super().forward(x)


class CollectsTerms(Stack):
    block = Collecting

    def loss(self, batch):
        x, terms = batch[0], {"all": (found := []), "last": None}
        for block in self.blocks:
            x = block(x, terms)
        return F.cross_entropy(self.head(x + terms["last"][0]), batch[1]) + sum(found)


class Replacing(Residual):
    def forward(self, state):
        state[0] = super().forward(state[0])
        return state[0].sin()


class ReplacesItems(Stack):
    block = Replacing

    def features(self, x):
        state = [x]
        return sum(block(state) for block in self.blocks) + state[0]


class ReplacingUntraced(Replacing):
    def forward(self, state):
        return super().forward(state) * (1 if state[0].isfinite().all() else 0)


class ReplacesItemsUntraced(ReplacesItems):
    block = ReplacingUntraced


class Averaging(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(WIDTH))

    def forward(self, x):
        y = super().forward(x - self.center)
        self.center = 0.9 * self.center + 0.1 * x.detach().mean(0)
        return y


class ReplacesBuffers(Stack):
    block = Averaging


@pytest.mark.parametrize("module", [CollectsTerms, ReplacesItems, ReplacesItemsUntraced, ReplacesBuffers])
def test_a_submodule_may_change_its_arguments_and_replace_its_buffers(ranks, module):
    assert_order(ranks, Case(module, table), SCHEDULED, schedule="zbv")


def halve_gradients(module, gradients, _):
    return tuple(each if each is None else each / 2 for each in gradients) if isinstance(module, Residual) else None


class HooksAllModules(Stack):
    def features(self, x):
        with torch.nn.modules.module.register_module_full_backward_hook(halve_gradients):
            return super().features(x.clone().requires_grad_())


def test_a_global_backward_hook_takes_effect(ranks):
    assert_matches(ranks, 2, Case(HooksAllModules, table))


class HooksTheBody(Stack):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(*self.blocks)

    def on_train_start(self):
        self.blocks.register_full_backward_hook(halve_gradients)

    def features(self, x):
        return self.blocks(x)


class HooksTheBodyInTheOldWay(HooksTheBody):
    def on_train_start(self):
        self.blocks.register_backward_hook(halve_gradients)


@pytest.mark.slow
@pytest.mark.parametrize("module", [HooksTheBody, HooksTheBodyInTheOldWay])
def test_a_backward_hook_across_stages_is_refused(ranks, module):
    assert_stops(ranks, Case(module, table), "has a backward hook", "such as blocks")
