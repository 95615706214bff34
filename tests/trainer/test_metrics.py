import copy
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch import nn

from lightning_pipe.trainer.steps.metrics import BatchMetrics, find_metrics, sync_metrics_over_replicas
from tests.comm.helpers import opened


def totals(replicas):
    module = nn.Module()
    module.direct, module.wrapped = tm.SumMetric(), tm.wrappers.MultioutputWrapper(tm.SumMetric(), 1)
    module.hidden = {"list": [tm.SumMetric()]}
    callback = SimpleNamespace(helper=SimpleNamespace(metric=tm.SumMetric()))
    module.own_group = tm.SumMetric(process_group=dist.group.WORLD)
    module.own_function = tm.SumMetric(dist_sync_fn=lambda tensor, group: [tensor * 100])
    with opened(dist.get_world_size() // replicas, replicas) as topology:
        for _ in range(2):
            sync_metrics_over_replicas([module, callback], topology.replicas)
        synced = [module.direct, module.wrapped, module.hidden["list"][0], callback.helper.metric]
        synced.append(copy.deepcopy(module.direct))
        metrics = [*synced, module.own_group, module.own_function, pickle.loads(pickle.dumps(module.direct))]
        for metric in metrics:
            metric.update(torch.ones(1, 1))
        return [metric.compute().item() for metric in metrics]


@pytest.mark.parametrize(("world", "replicas"), [(2, 1), (4, 2)])
def test_states_sync_over_the_replicas_unless_the_user_chose(ranks, world, replicas):
    assert ranks.run(world, totals, replicas) == [[replicas] * 5 + [world, 100, world]] * world


def test_the_search_ends_on_cycles():
    holder = SimpleNamespace(items=[tm.SumMetric()])
    holder.items += [holder, holder.items]
    assert len(find_metrics([holder])) == 1


class Scored(tm.MeanMetric):
    def __init__(self):
        super().__init__()
        self.network = nn.Linear(1, 1, bias=False)

    def update(self, x):
        super().update(self.network(x))


ALONE = SimpleNamespace(reduce_object=lambda own, combine, what: own)


def batch_value(watcher, metric, *parts):
    for value in parts:
        with watcher.recording():
            origin = watcher.origin(metric(torch.tensor([value])))
    return watcher.whole_values([origin]).get(origin)


def watching(metric):
    watcher = BatchMetrics(nn.ModuleList([metric]), ALONE)
    watcher.refresh()
    return watcher


def test_a_copy_uses_the_metrics_own_network_and_starts_empty():
    metric = Scored()
    metric.update(torch.tensor([50.0]))
    watcher = watching(metric.to("cpu"))
    metric.network.weight = nn.Parameter(torch.full((1, 1), 2.0))
    assert batch_value(watcher, metric, 1.0, 3.0) == 4
    assert batch_value(watcher, metric, 5.0, 7.0) == 12
    assert metric.update_count == 5


def test_a_running_metric_gives_the_whole_batch_whatever_its_window():
    metric = tm.wrappers.Running(tm.SumMetric(), window=2)
    assert batch_value(watching(metric), metric, 1.0, 2.0, 4.0) == 7


def test_a_metric_that_cannot_be_copied_has_no_value_for_the_whole_batch():
    metric = tm.SumMetric()
    metric.lock = threading.Lock()
    assert batch_value(watching(metric), metric, 1.0, 2.0) is None
    assert metric.compute() == 3
