"""What differs between versions of torch. Features are looked for, because vendors' builds lie between releases."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, debug
from torch.utils import checkpoint

from lightning_pipe.patching import replaced

# From 2.14, `autograd.Function.apply` is written in C++.
APPLY_IS_NATIVE = not inspect.ismethod(torch.autograd.Function.apply)
# From 2.10.
HAS_GRAPH_GROUPS = hasattr(checkpoint, "GraphExecGroup")
HAS_CACHE_CLEARING = hasattr(debug, "_clear_sharding_prop_cache")

# Public from 2.10.
grouped_mm: Callable[..., Tensor] = getattr(torch.nn.functional, "grouped_mm", None) or torch._grouped_mm


def reduce_scatter_single(own: Tensor, flat: Tensor, **options: Any) -> Any:
    """It has this name from 2.13."""
    return (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(own, flat, **options)


def forget_shardings() -> None:
    """Empty DTensor's cache of how each operation's result is sharded."""
    if HAS_CACHE_CLEARING:
        debug._clear_sharding_prop_cache()
    else:
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()


def shared_recomputation() -> AbstractContextManager[Any]:
    """All backward passes inside this context, which can be entered again, recompute a checkpointed region once."""
    return checkpoint.GraphExecGroup() if HAS_GRAPH_GROUPS else _OneGraphTask()


class _OneGraphTask:
    """A checkpoint files what it recomputes under the id of the running backward pass, so give it always the same."""

    def __enter__(self) -> None:
        true_id = torch._C._current_graph_task_id

        def task_id() -> object:
            # Multi-gradient hooks count by the same id, and must still tell the passes apart.
            return self if sys._getframe(1).f_globals is vars(checkpoint) else true_id()

        self._patch = replaced(torch._C, "_current_graph_task_id", task_id)
        self._patch.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patch.__exit__(*error)
