"""What crosses a cut arrives whole, and its gradient goes back. The cuts are pinned, so that it does cross."""

from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pipe.schedule import SCHEDULES
from tests.parity.case import assert_parity
from tests.trainer import helpers
from tests.trainer.helpers import CLASSES, WIDTH, Block, Net, fit, table


@pytest.mark.parametrize("points", [["blocks.4"], ["blocks.3", "blocks.6"]], ids=["2 stages", "3 stages"])
def test_an_early_penalty_is_the_only_gradient_of_a_weight(ranks, points):
    assert_parity(ranks, len(points) + 1, "habits.PenaltyIsOnlyGradient", schedule="1f1b", split_points=points)


def test_a_skip_from_the_first_stage_to_the_fourth(ranks):
    assert_parity(ranks, 4, "plain.unet", schedule="1f1b", split_points=["down.1", "up.0", "up.3"])


@pytest.mark.parametrize("schedule", [name for name in SCHEDULES if name != "auto"])
@pytest.mark.slow
@pytest.mark.sample(1)
def test_a_dataclass_none_a_string_and_a_nested_dict(ranks, schedule):
    assert_parity(ranks, 2, "habits.OddArguments", schedule=schedule, num_microbatches=2)


ORDERS = list(permutations(["x", "ids", "mask", "untouched"]))


class Carrying(Block):
    def forward(self, order, *tensors):
        given = dict(zip(order, tensors))
        x = super().forward(given["x"] + given["untouched"] * given["mask"] + 0.1 * given["ids"])
        given |= {"x": x, "ids": x.argmax(1, True), "mask": x > 0}
        return tuple(given[name] for name in order)


class Passengers(Net):
    """Each batch has another order."""

    def __init__(self):
        super().__init__(2, Carrying)
        self.stem = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        order, x = ORDERS[self.global_step], self.stem(x)
        given = {"x": x, "ids": x.argmax(1, True), "mask": x > 0, "untouched": x.sin()}
        tensors = [given[name] for name in order]
        for block in self.blocks:
            tensors = block(order, *tensors)
        return self.head(tensors[order.index("x")])


def test_ids_a_mask_and_an_untouched_tensor_in_every_order(ranks):
    pipe = {"split_points": ["blocks.1"], "num_microbatches": 2}
    helpers.assert_parity(ranks, 2, pipe, fit, Passengers, table(*[4] * len(ORDERS)))


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 3),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
}


class Arranging(nn.Linear):
    def __init__(self, layout):
        super().__init__(WIDTH, 2 * 3 * 4)
        self.layout = layout

    def forward(self, x):
        return LAYOUTS[self.layout](super().forward(x).view(-1, 2, 3, 4))


class Summing(nn.Linear):
    """The gradient that it sends back has strides of zero."""

    def forward(self, x):
        return super().forward(x.sum((1, 2, 3))[:, None])


class Pooling(nn.Linear):
    def forward(self, x):
        return super().forward(F.avg_pool2d(x.square(), 2).flatten(1)[:, :1])


class Strided(Net):
    def __init__(self, layout, head):
        super().__init__(1, lambda: Arranging(layout))
        self.head = head(1, CLASSES)


def fit_strided(new_trainer, layout, head):
    return fit(new_trainer, lambda: Strided(layout, head))


@pytest.mark.parametrize("head", [Summing, Pooling])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_activation_that_is_not_contiguous(ranks, layout, head):
    helpers.assert_parity(ranks, 2, {"split_points": ["head"], "num_microbatches": 2}, fit_strided, layout, head)
