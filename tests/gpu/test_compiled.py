"""CUDA graphs keep one set of results, and a pipeline has several microbatches in flight."""

import pytest
import torch

from lightning_pipe import PipeConfigError
from lightning_pipe.trainer.checks import refuse_cuda_graphs
from tests.gpu.models import Gpt, train
from tests.trainer.helpers import play

WAYS = {
    "wrapped": lambda module, mode: module.blocks.__setitem__(1, torch.compile(module.blocks[1], mode=mode)),
    "in place": lambda module, mode: module.blocks[1].compile(mode=mode),
    "forward": lambda module, mode: setattr(module.blocks[1], "forward", torch.compile(torch.relu, mode=mode)),
}


def compiled(way="in place", mode="reduce-overhead"):
    WAYS[way](module := Gpt(), mode)
    return module


@pytest.mark.parametrize("way", WAYS)
def test_only_modes_with_cuda_graphs_are_refused(way):
    refuse_cuda_graphs(compiled(way, "default"))
    refuse_cuda_graphs(compiled(way, "max-autotune-no-cudagraphs"))
    for mode in ("reduce-overhead", "max-autotune"):
        with pytest.raises(PipeConfigError, match=r"`blocks\.1` is compiled with CUDA graphs"):
            refuse_cuda_graphs(compiled(way, mode))


def test_every_rank_refuses_before_training(ranks):
    errors = ranks.errors(2, play, train, {}, compiled)
    assert ["compiled with CUDA graphs" in each for each in errors] == [True, True], errors
