"""Sees the real runs of a unit. A plain side effect would open the unit, and happen once, during capture."""

import weakref

import lightning as L
import torch
from torch import Tensor

RUNS: list[int] = []  # the tags, since the batch began
ALIVE: list[int] = []  # at each run, how many of the results so far were still in memory
_RESULTS: list[weakref.ref] = []


@torch.library.custom_op("tests::spy", mutates_args=())
def spy(x: Tensor, tag: int) -> Tensor:
    """A copy."""
    result = x.clone()
    _RESULTS.append(weakref.ref(result.untyped_storage()))
    RUNS.append(tag)
    ALIVE.append(sum(each() is not None for each in _RESULTS))
    return result


spy.register_fake(lambda x, tag: torch.empty_like(x))
spy.register_autograd(lambda ctx, gradient: (gradient, None))


class Clears(L.Callback):
    def on_train_batch_start(self, *_):
        for each in (RUNS, ALIVE, _RESULTS):
            each.clear()
