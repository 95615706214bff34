"""A route serves the steps that are being run, and its messages carry no more than they must."""

import pickle
from collections import defaultdict
from unittest import mock

import torch.distributed as dist
import torch.nn.functional as F
from lightning_pipe.replay.route import Route

from lightning_pipe import PipeStrategy
from lightning_pipe.comm import PointToPoint
from lightning_pipe.graph.weights import Weights
from tests.parity.case import Case, assert_close, fit
from tests.parity.plain import table
from tests.parity.whole import Classifier


class LoopsOnce(Classifier):
    def __init__(self):
        super().__init__()
        self.body = self.body[:4]

    def loss(self, batch):
        x = batch[0]
        for _ in range(12 if self.global_step == 1 and self.training else 1):
            x = 0.8 * self.body(x)
        return F.cross_entropy(self.head(x), batch[1])


def _sent(case):
    """With the sizes of the headers that this rank sends forward, by training batch."""
    strategy, sizes, send = (
        PipeStrategy(schedule="1f1b", num_microbatches=2),
        defaultdict(list),
        PointToPoint.send_forward,
    )

    def noting(link, message, *rest):
        if strategy.lightning_module.trainer.training:
            sizes[strategy.lightning_module.global_step].append(len(pickle.dumps(message.header)))
        send(link, message, *rest)

    with mock.patch.object(PointToPoint, "send_forward", noting):
        return *fit(case, strategy=strategy, devices=dist.get_world_size())[1:], sizes


def test_one_long_batch_does_not_lengthen_the_later_ones(ranks):
    case = Case(LoopsOnce, table)
    results = ranks.run(2, _sent, case)
    assert_close(results, *fit(case, devices=1))
    sizes = results[0][2]
    assert len(sizes[2]) == 24
    assert len(sizes[5]) == 2
    assert max(sizes[5]) < 1000  # the state of torch's generator alone has 5056 bytes


def test_stages_that_are_needed_again_and_again_are_kept():
    route, weights, lengths = Route(2), Weights(0, {}, {}), []
    route.ranks = [0, 1] * 6
    for batch in range(100):
        needed = 12 if batch % 10 == 0 else 1
        lengths.append(len(route.ranks))
        if needed > len(route.ranks):
            route.learn([], {}, weights)
        route.note_use(needed)
    assert lengths[:12] == [12] * 4 + [2] * 7 + [12]
    assert set(lengths[11:]) == {12}
