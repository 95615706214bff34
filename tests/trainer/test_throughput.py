"""The rates are checked against a clock on which each batch takes one second."""

from types import SimpleNamespace
from unittest import mock

import pytest
from lightning.pytorch.callbacks import ThroughputMonitor, throughput_monitor
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_pipe import PipeConfigError, PipelineMonitor, PipelineTrace
from lightning_pipe.trainer.steps import throughput
from tests.trainer.helpers import Net, on_pipeline, shares, table

ROWS, FLOPS, PEAK = 8, 600, 1000


class Clocked(Net):
    flops_per_batch, now = FLOPS, 0.0

    def on_train_batch_start(self, batch, batch_idx):
        self.now += 1

    def on_validation_batch_start(self, batch, batch_idx):
        self.now += 100


class Logged(DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_metrics(self, metrics, step=None):
        self.rows.setdefault(step, {}).update(metrics)


def monitored(new_trainer, path, **options):
    module, logger = Clocked(), Logged()
    ours = PipelineMonitor(lambda batch: batch[0].numel(), 2, PEAK)
    theirs = ThroughputMonitor(lambda batch: len(batch[0]), window_size=2)
    trainer = new_trainer(callbacks=[PipelineTrace(path), ours, theirs], logger=logger, log_every_n_steps=1, **options)
    clock = SimpleNamespace(perf_counter=lambda: module.now)
    with (
        mock.patch.object(throughput, "time", clock),
        mock.patch.multiple(throughput_monitor, time=clock, get_available_flops=lambda *_: PEAK),
    ):
        trainer.fit(module, shares(trainer, table(*[ROWS] * 8)), shares(trainer, table(ROWS)))
    return logger.rows, type(trainer.strategy.steps.pipeline.observer).__name__


@pytest.mark.parametrize(("size", "replicas", "accumulation"), [(2, 1, 1), (2, 2, 2), (4, 2, 1)])
def test_a_pipeline_counts_its_batch_once(ranks, tmp_path, size, replicas, accumulation):
    options = {"accumulate_grad_batches": accumulation, "val_check_interval": 3}
    found = on_pipeline(ranks, size, {"data_parallel_size": replicas}, monitored, tmp_path / "t.json", **options)
    rows, share = found[0][0], FLOPS * replicas / (PEAK * size)
    reports = {step: row for step, row in rows.items() if "pipeline_mfu" in row}
    assert list(reports) == list(range(1, 8 // accumulation, 2))
    for step, report in reports.items():
        assert [report[f"pipeline_{name}_per_sec"] for name in ("samples", "tokens")] == [ROWS, ROWS * 8]
        assert report["pipeline_mfu"] == pytest.approx(share)
        assert 0 <= report["pipeline_bubble"] < 1
        assert all(0.05 < report[f"pipeline_peak_gib/rank_{rank}"] < 16 for rank in range(size))
        assert all(other[step].items() <= report.items() for other, _ in found)
    last = [row for row in rows.values() if "train/samples_per_sec" in row][-1]
    assert last["train/samples_per_sec"] == pytest.approx(ROWS)
    assert last["train/device/samples_per_sec"] == pytest.approx(ROWS / size)
    assert last["train/device/mfu"] == pytest.approx(share)
    assert {observer for _, observer in found} == {"Observer"}


@pytest.mark.parametrize("bad", [{"tokens_fn": 3}, {"every_n_steps": 0}, {"peak_flops": 1e30}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(PipeConfigError, match=f"Got {next(iter(bad))}="):
        PipelineMonitor(**bad)
