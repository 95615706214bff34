"""torchmetrics in a pipeline: states sync over the replicas only."""

import types
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_pipe.comm import Group
from lightning_pipe.compat.lightning import Trainer, every
from lightning_pipe.tree import ARRAYS, SCALARS

_BARREN = (*ARRAYS, *SCALARS, type, types.ModuleType, types.FunctionType, Dataset, DataLoader)
_LARGEST_CONTAINER = 10_000  # anything longer is data
_PLAIN_OBJECT_DEPTH = 3


def find_metrics(roots: Iterable[object], *, nested: bool = True) -> list[Metric]:
    """The metrics that the roots lead to, in the same order on every rank; with `nested`, also those inside others."""
    found: list[Metric] = []
    seen: dict[int, object] = {}
    barren = (*_BARREN, *every(Trainer))

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, barren) or id(value) in seen:
            return
        if isinstance(value, Metric):
            found.append(value)
        if isinstance(value, nn.Module):
            children: Any = vars(value).values() if nested or not isinstance(value, Metric) else ()
        elif isinstance(value, (dict, list, tuple)):
            children = value.values() if isinstance(value, dict) else value
        elif depth:
            children, depth = getattr(value, "__dict__", {}).values(), depth - 1
        else:
            return
        seen[id(value)] = value
        for child in children if len(children) <= _LARGEST_CONTAINER else ():
            visit(child, depth)

    for root in roots:
        visit(root, _PLAIN_OBJECT_DEPTH)
    return found


class _ReplicaSetting:
    """A metric's setting that refers to the replicas. Copies share it, and a pickle holds the default, None."""

    def __init__(self, replicas: Group) -> None:
        self.replicas = replicas

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ReplicaSetting":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _GatherReplicas(_ReplicaSetting):
    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        if group is None and self.replicas.size == 1:
            return [tensor]
        if group is None:
            self.replicas.barrier(what="a metric's `compute`")  # the gather would wait where nobody sees it
        return gather_all_tensors(tensor, self.replicas.process_group if group is None else group)


class _HasReplicas(_ReplicaSetting):
    def __call__(self) -> bool:
        return self.replicas.size > 1 and dist.is_initialized()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (jit_distributed_available,)


def sync_metrics_over_replicas(roots: Iterable[object], replicas: Group) -> None:
    """Every stage of a pipeline makes the same updates, so a sync over all ranks would count each once per stage."""
    for metric in find_metrics(roots):
        available = getattr(metric.distributed_available_fn, "func", metric.distributed_available_fn)
        is_ours = available is jit_distributed_available or isinstance(available, _ReplicaSetting)
        if metric.process_group is None and isinstance(metric.dist_sync_fn, (_ReplicaSetting, type(None))):
            metric.dist_sync_fn = _GatherReplicas(replicas)
            if is_ours:
                metric.distributed_available_fn = _HasReplicas(replicas)
        elif isinstance(available, _ReplicaSetting):  # the user has since chosen how to sync
            metric.distributed_available_fn = jit_distributed_available
