"""An error on one rank of the tensor axis stops all ranks with its cause, long before the timeout."""

from functools import partial

import pytest
import torch.distributed as dist

from lightning_pipe.patching import replaced
from lightning_pipe.weights.tensor import agreement
from tests.weights.tensor.models import PLAN, Gpt, fit, gpt
from tests.weights.tensor.test_training import SEQUENCE, ParallelisesItself


def fail_on(rank, module, args):
    if dist.group.WORLD.rank() == rank:
        raise ValueError("Broken in the probe")


def broken(kind, name, rank):
    module = kind()
    module.get_submodule(name).register_forward_pre_hook(partial(fail_on, rank))
    return module


def fit_impatiently(case, settings):
    with replaced(agreement, "PATIENCE_SECONDS", 0.5):
        fit(case, {"timeout": 600, "split_points": ["blocks.1"]} | settings)


@pytest.mark.parametrize(
    ("kind", "name", "rank", "settings"),
    [
        (Gpt, "blocks.0.mlp", 1, {"tensor_parallel_plan": PLAN}),
        (Gpt, "blocks.0.dropout", 0, SEQUENCE),
        (Gpt, "head", 3, {"tensor_parallel_plan": PLAN}),
        (ParallelisesItself, "blocks.1.mlp", 2, {}),
    ],
    ids=["before_a_sum", "on_whole_weights", "after_the_last_collective", "torch_styles"],
)
def test_an_error_in_the_probe(ranks, kind, name, rank, settings):
    case = gpt(kind=partial(broken, kind, name, rank))
    errors = ranks.errors(4, fit_impatiently, case, settings, time_limit=40)
    assert all("Broken in the probe" in (error or "") for error in errors), errors
