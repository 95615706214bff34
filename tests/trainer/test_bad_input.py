"""What cannot work stops every rank before training, with the remedy."""

import inspect
import math
import re
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch

from lightning_pipe import PipeConfigError, PipelineTrace, PipeStrategy
from lightning_pipe.comm import Topology
from lightning_pipe.options import Options
from lightning_pipe.plan import stages as plan
from lightning_pipe.trainer.lifecycle import launch
from tests.trainer.helpers import QUIET, Net, assert_parity, assert_refused, fit, loader, on_pipeline, table


class NeverSteps(Net):
    def on_before_optimizer_step(self, optimizer):
        raise AssertionError("Training has begun.")


def refused(ranks, size, pipe, *saying, model=NeverSteps, **options):
    assert_refused(ranks, size, pipe, fit, model, saying=saying, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "interleave"}, "Did you mean 'interleaved'"),
        ({"schedule": "zero-buble"}, "Did you mean 'zero_bubble'"),
        ({"schedule": "fastest"}, "Choose from: auto, gpipe, 1f1b, interleaved, zero_bubble, zbv"),
        ({"num_microbatches": 0}, "num_microbatches=0.*at least 1"),
        ({"pipeline_parallel_size": 1.5}, "pipeline_parallel_size=1.5.*whole number"),
        ({"data_parallel_size": -1}, "data_parallel_size=-1.*at least 1"),
        ({"chunks_per_rank": True}, "chunks_per_rank=True.*whole number"),
        ({"split_points": "blocks.3"}, "Give a list of module names"),
        ({"loss_reduction": "summ"}, "Did you mean 'sum'"),
        ({"process_group_backend": "glo"}, "Did you mean 'gloo'"),
        ({"timeout": "soon"}, "timedelta"),
        ({"timeout": timedelta(0)}, "positive"),
    ],
    ids=str,
)
def test_bad_options_are_refused_when_they_are_given(options, message):
    with pytest.raises(PipeConfigError, match=message):
        PipeStrategy(**options)


LIMITS = {
    "pipeline_parallel_size": 1024,
    "data_parallel_size": 10**6,
    "tensor_parallel_size": 1024,
    "num_microbatches": 10**6,
    "chunks_per_rank": 128,
    "activation_memory": 10**9,
    "activation_checkpointing": 10**6,
    "loss_scale_window": 2**31 - 1,
    "loss_scale_hysteresis": 2**31 - 1,
    "min_loss_scale": 2**32,
    "timeout": 10**9,
}


def test_every_numeric_option_has_its_limit_in_the_docs():
    options = inspect.signature(PipeStrategy).parameters
    assert {name for name, each in options.items() if re.search(r"\b(int|float)\b", str(each.annotation))} == {
        *LIMITS,
        "split_points",  # whose numbers are names
        "memory_limit",  # which has units
    }
    rows = (Path(__file__).parents[2] / "docs/options.md").read_text().partition("## Limits")[2].splitlines()
    for name, most in LIMITS.items():
        assert any(f"`{name}`" in row and f"| {most:,}" in row for row in rows), name


@pytest.mark.parametrize(("name", "most"), LIMITS.items())
def test_a_number_is_taken_up_to_its_limit(name, most):
    PipeStrategy(**{name: most})
    for value in (most + 1, 10**400):
        with pytest.raises(PipeConfigError, match=rf"{name}={value}, but the limit is {most:,}\. \w"):
            PipeStrategy(**{name: value})


def test_a_memory_limit_is_taken_up_to_its_limit():
    PipeStrategy(memory_limit="1024TiB")
    for value in ("1025TiB", 10**400, 0):
        with pytest.raises(PipeConfigError, match="memory_limit="):
            PipeStrategy(memory_limit=value)


@pytest.mark.parametrize("timeout", [1e10, timedelta.max, math.inf, math.nan, timedelta(microseconds=10)], ids=str)
def test_a_timeout_that_torch_cannot_count(timeout):
    with pytest.raises(PipeConfigError, match="timeout="):
        PipeStrategy(timeout=timeout)
    with pytest.raises(PipeConfigError, match="timeout="):
        Topology(1, 1, 1, torch.device("cpu"), "gloo", timeout)


@pytest.mark.parametrize(
    ("steps", "message"), [(range(10**30), "limit is 10,000 steps"), (10**12 + 1, "steps=1000000000001, but the limit")]
)
def test_too_much_to_trace(steps, message):
    with pytest.raises(PipeConfigError, match=message):
        PipelineTrace(steps=steps)


def fit_ten_rows(new_trainer):
    return fit(new_trainer, batches=table(10, 10))


def test_the_largest_values_train_as_one_device_does(ranks):
    names = ("num_microbatches", "activation_memory", "activation_checkpointing", "timeout")
    assert_parity(ranks, 2, {name: LIMITS[name] for name in names}, fit_ten_rows)


def planned_counts(new_trainer):
    with mock.patch.object(plan, "plan_layout", wraps=plan.plan_layout) as planner:
        fit_ten_rows(new_trainer)
    return [call.args[2] for call in planner.call_args_list]


def test_the_plan_is_for_the_microbatches_that_the_batch_gives(ranks):
    assert on_pipeline(ranks, 2, {"num_microbatches": 1000}, planned_counts)[0][-1] == 10


@pytest.mark.parametrize(
    "pipe",
    [{"pipeline_parallel_size": 3}, {"data_parallel_size": 8}, {"pipeline_parallel_size": 2, "data_parallel_size": 1}],
    ids=str,
)
def test_sizes_that_do_not_fit_the_processes(ranks, pipe):
    given = [f"{name}={size}" for name, size in pipe.items()]
    refused(ranks, 4, pipe, *given, "4 processes", "4x1, 2x2, 1x4")


def test_fewer_devices_than_torchrun_has_started(ranks, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    refused(ranks, 3, {}, "devices=2", "started 3 task", devices=2)


def test_more_chunks_than_units(ranks):
    pipe = {"schedule": "interleaved", "chunks_per_rank": 128}
    refused(ranks, 2, pipe, "256 stages from 3 units", "smaller chunks_per_rank", model=partial(NeverSteps, 2))


@pytest.mark.parametrize(
    ("pipe", "saying"),
    [
        ({"split_points": ["block.3"]}, ["block.3", "Did you mean", "blocks.3"]),
        ({"split_points": ["blocks.2", "blocks.4"]}, ["3 stages", "a multiple of 2"]),
        ({"split_points": ["blocks.4", "blocks.2", "head"]}, ["`blocks.2` does not run after blocks.4", "order"]),
        ({"split_points": ["blocks.0"]}, ["a stage would be empty"]),
        ({"schedule": "1f1b", "chunks_per_rank": 2}, ["needs chunks_per_rank=1", "schedule='interleaved'"]),
        ({"process_group_backend": "nccl"}, ["needs GPUs", "Use gloo"]),
    ],
    ids=["unknown", "count", "order", "first", "chunks", "backend"],
)
def test_layouts_that_cannot_work(ranks, pipe, saying):
    refused(ranks, 2, pipe, *saying)


class WithSpare(NeverSteps):
    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(1, 1)


def test_a_split_point_that_never_runs(ranks):
    refused(ranks, 2, {"split_points": ["spare"]}, "never calls", "spare", "blocks.0", model=WithSpare)


class Searching(NeverSteps):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class Manual(NeverSteps):
    automatic_optimization = False


class Foreign(NeverSteps):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), torch.ones(5, requires_grad=True)], lr=0.1)


@pytest.mark.parametrize(
    ("model", "saying"),
    [
        (Searching, ["LBFGS", "SGD or AdamW"]),
        (Foreign, ["shape (5,)", "nn.Parameter"]),
    ],
    ids=["lbfgs", "foreign_tensor"],
)
def test_modules_that_cannot_train(ranks, model, saying):
    refused(ranks, 2, {}, "PipeConfigError", *saying, model=model)


def test_manual_optimization_needs_whole_weights(ranks):
    pipe = {"pipeline_parallel_size": 1, "sharding": "parameters"}
    refused(ranks, 2, pipe, "automatic_optimization=False", "sharding='optimizer'", model=Manual)


def evaluate_manual(new_trainer):
    return new_trainer().validate(Manual(), loader(table(8)), verbose=False)


def test_a_module_with_manual_optimization_can_still_be_evaluated(ranks):
    assert_parity(ranks, 2, {}, evaluate_manual)


def test_trainer_settings_that_cannot_work(ranks):
    refused(ranks, 2, {}, "sync_batchnorm", "GroupNorm", sync_batchnorm=True)


@pytest.mark.parametrize("script", [None, "<stdin>"], ids=["notebook", "piped"])
def test_ranks_cannot_be_started_without_a_script(monkeypatch, script):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setitem(sys.modules, "__main__", mock.Mock(__file__=script))
    with pytest.raises(PipeConfigError, match=r"2 processes.*notebook.*Put the code in a file"):
        L.Trainer(strategy="pipe", devices=2, **QUIET)


def test_settings_that_differ_between_ranks_are_named_as_the_strategy_takes_them():
    names = {name for name, _ in launch._flattened(Options())}
    assert names - inspect.signature(PipeStrategy).parameters.keys() == set()
