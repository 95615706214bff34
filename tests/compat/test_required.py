"""A version of torch or Lightning that lacks a private name stops the run with that name."""

import re
import sys
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.fabric.utilities import distributed
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from lightning_pipe import PipeError, PipeStrategy
from lightning_pipe.compat import required
from lightning_pipe.compat.lightning import PACKAGES, namespace_of
from tests.trainer.helpers import QUIET, Net, loader, table

NAMESPACE = namespace_of(L.Trainer)


def test_all_that_torch_lacks_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_swap_tensor_impl")
    monkeypatch.delattr(torch.nn.Module, "_call_impl")
    monkeypatch.setitem(sys.modules, "torch.utils._foreach_utils", None)
    names = (
        "torch._C._swap_tensor_impl, torch.utils._foreach_utils._foreach_supported_types, torch.nn.Module._call_impl"
    )
    with pytest.raises(PipeError, match=re.escape(f"torch {torch.__version__} lacks {names}, which")):
        required.check_torch()


def test_what_lightning_lacks_is_named(monkeypatch):
    monkeypatch.delattr(distributed, "_sync_ddp")
    with pytest.raises(PipeError, match=r"lacks \S+\.utilities\.distributed\._sync_ddp, which"):
        required.check_lightning(*PACKAGES[NAMESPACE])


@pytest.mark.parametrize(("version", "runs"), [("2.5.6", False), ("2.10.0rc1", True), ("3.0.0.dev0", True)])
def test_only_an_older_lightning_is_refused_for_its_number(version, runs):
    with mock.patch(f"{NAMESPACE}.__version__", version):
        if runs:
            required.check_lightning(*PACKAGES[NAMESPACE])
        else:
            with pytest.raises(PipeError, match=r"2\.6 or later, but this is 2\.5\.6"):
                required.check_lightning(*PACKAGES[NAMESPACE])


def fit_without_a_method():
    method = _TrainingEpochLoop._broadcast_sigterm_tensor
    del _TrainingEpochLoop._broadcast_sigterm_tensor
    try:
        L.Trainer(**QUIET | {"strategy": PipeStrategy(), "devices": 2}).fit(Net(), loader(table(2)))
    finally:
        _TrainingEpochLoop._broadcast_sigterm_tensor = method


def test_a_run_stops_on_every_rank_at_what_the_trainer_lacks(ranks):
    for error in ranks.errors(2, fit_without_a_method):
        assert re.match(r"PipeError: .* lacks Trainer\.fit_loop\.epoch_loop\._broadcast_sigterm_tensor, which", error)
