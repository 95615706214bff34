import json
import time
import warnings
from collections import Counter
from itertools import count, pairwise
from types import SimpleNamespace
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn

from lightning_pipe import PipeConfigError, PipeStrategy
from lightning_pipe.runtime import observer
from lightning_pipe.schedule import Action, Kind, build_schedule, simulate
from lightning_pipe.trainer.steps import trace
from lightning_pipe.trainer.steps.trace import (
    ActionSpan,
    ActionTimer,
    PipelineTrace,
    TracedBatch,
    bubble_share,
    clock_offset,
)
from tests.trainer.harness import quiet_trainer

MICROBATCHES = 3


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        self.recording = []

    def training_step(self, batch, batch_idx):
        return self.layers(batch).square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.recording.append(isinstance(self.trainer.strategy.steps.pipeline.observer, ActionTimer))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(24, 4), batch_size=6)


class Logged(DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_metrics(self, metrics, step=None):
        self.rows[step] = metrics


def fit(path, steps, **options):
    """Every rank's clock is an hour ahead of the last one's, as on separate machines."""
    skewed = SimpleNamespace(perf_counter=lambda: time.perf_counter() + 3600 * dist.group.WORLD.rank())
    module, logger, strategy = Net(), Logged(), PipeStrategy(num_microbatches=MICROBATCHES, **options)
    trainer = quiet_trainer(strategy, max_epochs=1, logger=logger, callbacks=[PipelineTrace(path, steps)])
    with (
        mock.patch.object(trace, "time", skewed),
        mock.patch.object(observer, "time", skewed),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        trainer.fit(module)
    return SimpleNamespace(recording=module.recording, logged=logger.rows, warnings=str([*map(str, caught)]))


def slices(path, *categories):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") in categories]


def test_one_file_has_every_action_of_the_chosen_steps_on_one_clock(ranks, tmp_path):
    path = tmp_path / "new" / "trace.json"
    first, second = ranks.run(2, fit, path, [0, 2], schedule="zbv")
    assert first.recording == second.recording == [True, False, True, False]
    assert list(first.logged) == [0, 2]
    assert first.logged == second.logged
    assert 0 < first.logged[2]["pipeline_bubble"] < 1
    everywhere = Counter((step, stage, part) for step in (0, 2) for stage in range(4) for part in range(MICROBATCHES))
    for kinds in (["forward"], ["backward", "input_grad"], ["backward", "weight_grad"]):
        assert Counter(tuple(event["args"].values()) for event in slices(path, *kinds)) == everywhere
    events = slices(path, "wait", "forward", "backward", "input_grad", "weight_grad")
    assert 0 <= min(event["ts"] for event in events) < max(event["ts"] for event in events) < 1800e6
    for earlier, later in pairwise(sorted(events, key=lambda event: (event["tid"], event["ts"], event["dur"]))):
        assert earlier["tid"] != later["tid"] or earlier["ts"] + earlier["dur"] <= later["ts"]


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_each_replica_is_a_group_of_tracks(ranks, tmp_path, world):
    results = ranks.run(world, fit, tmp_path / "trace.json", 1, data_parallel_size=2)
    batches = slices(tmp_path / "trace.json", "batch")
    assert len({event["tid"] for event in batches}) == world
    assert list(Counter(event["pid"] for event in batches).values()) == [world // 2] * 2
    assert results[0].logged == {1: {"pipeline_bubble": batches[0]["args"]["bubble"]}}


def test_a_step_that_never_comes_is_warned_of(ranks, tmp_path):
    assert "none of the steps [9]" in ranks.run(2, fit, tmp_path / "trace.json", 9)[0].warnings
    assert not (tmp_path / "trace.json").exists()


def test_the_bubble_of_a_simulated_timeline_is_the_simulators():
    timeline = simulate(build_schedule("1f1b", (0, 1, 2), 4))
    # Each action waits from time -5, which must not count, and the second replica begins later.
    pipeline = [
        TracedBatch(rank, 0, (-9, 99), [ActionSpan(action, -5, start, end) for action, start, end in row])
        for rank, row in enumerate(timeline.actions)
    ]
    later = [rank.shifted(50)._replace(replica=1) for rank in pipeline]
    assert bubble_share(pipeline + later) == pytest.approx(2 / 6)


def test_the_tightest_barriers_decide_the_offset():
    reference = [(0, 10), (20, 22), (30, 31)]
    assert clock_offset([(109, 140), (121, 123), (129, 131)], reference) == 100
    assert clock_offset([(9, 11), (21, 24), (30, 33)], reference) == 0


def test_a_gpu_is_timed_by_events_and_waited_for_only_afterwards(monkeypatch):
    ticks, waits = count(step=1000), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.milliseconds = next(ticks)

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, other):
            assert other in waits
            return other.milliseconds - self.milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    recorder = ActionTimer(torch.device("cuda"))
    with recorder.action(Action(Kind.FORWARD, 0, 0)):
        recorder.received()
    assert not waits
    (began, ended), [span] = recorder.finish()
    assert [moment - began for moment in (*span[1:], ended)] == pytest.approx([1, 2, 3, 4])


def test_another_strategy_is_refused():
    with pytest.raises(PipeConfigError, match="SingleDeviceStrategy"):
        quiet_trainer(max_epochs=1, callbacks=[PipelineTrace()]).fit(Net())


@pytest.mark.parametrize("steps", [[], -1, "3", [1.5], True, None])
def test_bad_steps_are_refused(steps):
    with pytest.raises(PipeConfigError, match="steps="):
        PipelineTrace(steps=steps)
