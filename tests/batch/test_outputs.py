import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from lightning_pipe.batch.outputs import PerMicrobatch, merge_outputs
from lightning_pipe.batch.splitting import BatchPart, split_batch

Pair = namedtuple("Pair", "values total")
TABLE = torch.arange(12.0)


@dataclass
class Result:
    values: torch.Tensor
    mean: float


STEPS = {
    "loss": lambda x: x.mean(),
    "rows": lambda x: x * 2,
    "none": lambda x: None,
    "dict": lambda x: {"loss": x.mean(), "top": x.argmax(1), "mean": x.mean().item(), "extra": None, "table": TABLE},
    "counts": lambda x: {"n": len(x), "positive": (x > 0).sum(), "batch_idx": 13, "dataloader_idx": 1},
    "unnamed index": lambda x: (x, 13, len(x)),
    "pair": lambda x: (x[:, 0], x[:, 1]),
    "pair of scalars": lambda x: (x.mean(), x.square().mean()),
    "list of fields": lambda x: [x, x[:, 0]],
    "flattened": lambda x: (x.flatten(), -x.flatten()),
    "numpy": lambda x: {"x": x.numpy(), "mean": x.numpy().mean()},
    "lists": lambda x: (x[:, 0].tolist(), [{"row": row} for row in x]),
    "namedtuple": lambda x: Pair(x, x.numel()),
}
CONSTANTS = {"counts": {("output", "batch_idx"), ("output", "dataloader_idx")}, "unnamed index": {("output", 1)}}


def merged(outputs, rows, weights=None, loss_reduction="mean"):
    microbatches = [BatchPart(None, size, weight) for size, weight in zip(rows, weights or rows)]
    return merge_outputs(outputs, microbatches, loss_reduction)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", STEPS)
def test_merged_outputs_are_those_of_the_whole_batch(name):
    rng, step = random.Random(name), STEPS[name]
    for rows, count in [(4, 2), (2, 2), *((rng.randint(1, 11), rng.randint(1, 5)) for _ in range(25))]:
        batch = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows))
        microbatches = split_batch(None, batch, count)
        result = merge_outputs([step(m.data) for m in microbatches], microbatches, "mean", CONSTANTS.get(name, ()))
        expected = step(batch)
        assert type(result) is type(expected)
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-6)


def test_strings_constants_and_dataclasses():
    outputs = [{"names": (f"a{i}", f"b{i}"), "task": "t", "out": Result(torch.full((2,), i), i)} for i in (1.0, 2.0)]
    result = merged(outputs, [2, 2])
    assert (result["names"], result["task"]) == (("a1.0", "b1.0", "a2.0", "b2.0"), "t")
    assert (result["out"].values.tolist(), result["out"].mean) == ([1, 1, 2, 2], 1.5)


def test_a_microbatch_without_weight_or_output_is_left_out():
    losses = [torch.tensor(1.0), torch.tensor(float("nan")), torch.tensor(4.0), None]
    assert merged(losses, [2] * 4, [2, 0, 1, 5]) == 2


def test_only_losses_are_summed_under_sum():
    outputs = [{"loss": torch.tensor(value), "accuracy": torch.tensor(value)} for value in (1.0, 3.0)]
    assert merged(outputs, [2, 2], loss_reduction="sum") == {"loss": 4, "accuracy": 2}
    assert merged([output["loss"] for output in outputs], [2, 2], loss_reduction="sum") == 4


@pytest.mark.parametrize("count", [1, 2])
def test_results_are_detached(count):
    weight = torch.ones(2, requires_grad=True)
    result = merged([{"loss": weight.sum(), "rows": [weight * 2]} for _ in range(count)], [2] * count)
    assert not result["loss"].requires_grad
    assert not result["rows"][0].requires_grad


def test_selections_and_time_major_tensors_are_joined_along_their_own_dimension():
    assert merged([np.ones((0, 4)), np.ones((5, 4))], [2, 2]).shape == (5, 4)
    assert merged([torch.ones(7, 3), torch.ones(7, 2)], [3, 2]).shape == (7, 5)
    assert merged([torch.ones(1), torch.full((1,), 3.0)], [2, 2]).tolist() == [2]


@pytest.mark.parametrize("shapes", [[(2, 5), (2, 7)], [(5, 5), (5, 5)], [(8, 2), (8, 2)]])
def test_tensors_that_do_not_line_up_stay_apart(shapes):
    with pytest.warns(UserWarning, match=r"output\['tokens'\].*one entry per microbatch"):
        result = merged([{"tokens": torch.ones(shape)} for shape in shapes], [2, 2])["tokens"]
    assert isinstance(result, PerMicrobatch)
    assert [tuple(part.shape) for part in result] == shapes


@pytest.mark.filterwarnings("error")
def test_a_model_output_merges_around_its_cache():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    caches = [object(), object()]
    parts = [
        outputs.CausalLMOutputWithPast(
            loss=torch.tensor(loss),
            logits=torch.ones(2, 5),
            past_key_values=cache,
            hidden_states=(torch.ones(2, 3),) * 2,
        )
        for loss, cache in zip((1.0, 2.0), caches)
    ]
    result = merged(parts, [2, 2])
    assert (result.loss, result["loss"], parts[0].loss) == (1.5, 1.5, 1.0)
    assert (result.logits.shape, result.past_key_values, result.attentions) == ((4, 5), caches, None)
    assert [state.shape for state in result.hidden_states] == [(4, 3)] * 2
