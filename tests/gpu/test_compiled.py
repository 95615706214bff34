"""A compiled model's units are compiled. CUDA graphs are refused: they keep one set of results for all microbatches."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_pipe import PipeConfigError
from lightning_pipe.trainer.checks import refuse_cuda_graphs
from tests.gpu.models import TENSOR_AXIS, Gpt, assert_parity, train
from tests.trainer.helpers import Net, assert_same, loader, on_one_device, on_pipeline, play, table, weights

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


class Calling(nn.Module):
    """No attribute of a module shows its compiled function."""

    def __init__(self, reads, **options):
        super().__init__()
        self.reads, self.norm, self.functions = reads, nn.LayerNorm(16), [torch.compile(torch.tanh, **options)]

    def forward(self, x):
        return x if self.reads and x.isnan().any() else self.functions[0](self.norm(x))


def calling(reads=False, **options):
    (module := Gpt()).blocks[1] = Calling(reads, **options)
    return module


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(compiled, id="block"),
        pytest.param(partial(calling, mode="reduce-overhead"), id="function"),
        pytest.param(partial(calling, True, backend="cudagraphs"), id="untraced", marks=pytest.mark.spare),
    ],
)
def test_every_rank_refuses(ranks, model):
    errors = ranks.errors(2, play, train, {}, model)
    assert ["`blocks.1` is compiled with CUDA graphs" in each for each in errors] == [True, True], errors


class Unlogged(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def _wrapped(module, **options):
    module.blocks = torch.compile(module.blocks, **options)
    return module


def _function(module, **options):
    module.loss = torch.compile(module.loss, **options)
    return module


WHOLE = {
    "module": torch.compile,
    "wrapped": _wrapped,
    "in place": lambda module, **options: module.blocks.compile(**options) or module,
    "function": _function,
}


def fit_whole(new_trainer, way):
    """With the options, the rows and the count of weights of each graph that has run."""
    ran, module = [], Unlogged(4)

    def backend(graph, examples, options):
        def run(*inputs):
            rows = [len(each) for each in inputs if type(each) is torch.Tensor]
            ran.append((options["note"], rows, sum(isinstance(each, nn.Parameter) for each in inputs)))
            return graph(*inputs)

        return run

    torch.compiler.reset()
    new_trainer().fit(WHOLE[way](module, backend=backend, fullgraph=True, options={"note": 7}), loader(table(8, 8)))
    return weights(module), ran


@pytest.mark.parametrize("way", ["module", *(pytest.param(way, marks=pytest.mark.spare) for way in list(WHOLE)[1:])])
def test_the_units_of_a_compiled_model_are_compiled_with_its_options(ranks, way):
    split = "blocks._orig_mod.2" if way == "wrapped" else "blocks.2"
    found = on_pipeline(ranks, 2, {"num_microbatches": 2, "schedule": "1f1b", "split_points": [split]}, fit_whole, way)
    assert_same([each for each, _ in found], on_one_device(ranks, fit_whole, way)[0])
    has_head = way in ("module", "function")
    assert [ran for _, ran in found] == [[(7, [4], 2)] * 4 * units for units in (2, 2 + has_head)]


def compiled_features():
    module = Gpt(depth=2)
    module.features = torch.compile(module.features, backend="aot_eager")
    return module


@pytest.mark.spare
@pytest.mark.parametrize("pipe", [TENSOR_AXIS, {"activation_checkpointing": 1}], ids=["divided", "recomputed"])
def test_a_compiled_model_with_other_settings(ranks, pipe):
    assert_parity(ranks, 2, pipe, compiled_features)
