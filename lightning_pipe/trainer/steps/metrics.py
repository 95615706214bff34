"""torchmetrics in a pipeline: states sync over the replicas only, and a step's value covers its whole batch."""

import copy
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers import Running

from lightning_pipe.comm import Group
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import Trainer, every
from lightning_pipe.errors import PipeError
from lightning_pipe.rows.witness import Outlet
from lightning_pipe.tree import ARRAYS, SCALARS, fields_of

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


def metric_outlets(module: nn.Module) -> list[Outlet]:
    """A collection comes too, since it looks at the states of its members."""
    collections = [each for each in module.modules() if isinstance(each, MetricCollection)]
    return [
        Outlet(metric, name, answers=name == "forward", is_refused=name == "compute")
        for metric in (*collections, *find_metrics([module], nested=False))
        for name in ("forward", "update", "reset", "compute")
    ]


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


def _blank_copy(metric: Metric, owner: nn.Module) -> Metric:
    """A copy with empty states and no hooks, which shares the networks and weights inside the metric."""
    memo: dict[int, Any] = {id(owner): owner}
    memo |= {id(tensor): tensor for tensor in (*metric.parameters(), *metric.buffers())}
    for part in metric.modules():
        if not any(isinstance(inner, Metric) for inner in part.modules()):
            memo[id(part)] = part
            continue
        memo |= {id(table): OrderedDict() for table in internals.hook_tables(part)}
        if isinstance(part, Metric):
            # These may be large or belong to an autograd graph. `reset` replaces them all.
            memo |= {id(state): [] if isinstance(state, list) else state for state in part.metric_state.values()}
            memo |= {id(kept): kept for kept in internals.kept_values(part)}
    blank = copy.deepcopy(metric, memo)
    for part in blank.modules():
        if isinstance(part, Metric):
            # Members of a collection may share their lists, but a copy is updated by itself.
            vars(part).update({name: [] for name, state in part.metric_state.items() if isinstance(state, list)})
            Metric.reset(part)
    return blank


class MetricCall(NamedTuple):
    """The nth call of a metric in a step. The calls with one number in all microbatches make one whole-batch call."""

    metric: int
    number: int


class _Shadows:
    """The copies of one metric, one for each of its calls in a step."""

    def __init__(self, metric: Metric, owner: nn.Module) -> None:
        self.metric, self._owner = metric, owner
        self.copies: list[Metric] = []
        self.used = 0
        self.failure: Exception | None = None
        try:
            # A running metric answers a call with the value of that call alone, not that of its window.
            self._template = _blank_copy(metric.base_metric if isinstance(metric, Running) else metric, owner)
            self.copies.append(_blank_copy(self._template, owner))
        except Exception as error:  # matters only if a step's value is ever logged
            self.failure = error

    def update(self, number: int, args: tuple, kwargs: dict[str, Any]) -> None:
        if self.failure is None:
            if number == len(self.copies):
                self.copies.append(_blank_copy(self._template, self._owner))
            self.used = max(self.used, number + 1)
            self.copies[number].update(*args, **kwargs)

    def clear(self) -> None:
        # A probe may have left states without data, so they are replaced, not reset in place.
        for shadow in self.copies[: self.used]:
            for part, blank in zip(shadow.modules(), self._template.modules()):
                if isinstance(part, Metric) and isinstance(blank, Metric):
                    fresh = blank.metric_state.items()
                    vars(part).update({name: [] if isinstance(state, list) else state for name, state in fresh})
                    Metric.reset(part)
            shadow.reset()
        self.used = 0


class BatchMetrics:
    """Repeats each `metric(...)` call on a copy that starts empty with every batch."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._shadows: list[_Shadows] = []
        self._counts: Counter[tuple[int, int]] = Counter()
        self._results: dict[int, tuple[Tensor, MetricCall, tuple]] = {}
        self._values: dict[MetricCall, Any] = {}

    def refresh(self) -> None:
        """Look for the module's metrics again."""
        known = {id(shadows.metric): shadows for shadows in self._shadows}
        metrics = find_metrics([self._module], nested=False)
        self._shadows = [known.get(id(metric)) or _Shadows(metric, self._module) for metric in metrics]

    @contextmanager
    def watch(self, current: Callable[[], int]) -> Iterator[None]:
        """Follow the calls of one batch. `current` gives the running microbatch."""
        self._counts.clear()
        self._values.clear()
        handles = []
        try:
            for index, shadows in enumerate(self._shadows):
                shadows.clear()
                hook = partial(self._after_call, index, current)
                handles.append(shadows.metric.register_forward_hook(hook, with_kwargs=True))
            yield
        finally:
            self._results.clear()
            for handle in handles:
                handle.remove()

    def _after_call(
        self, index: int, current: Callable[[], int], _: Metric, args: tuple, kwargs: dict[str, Any], result: Any
    ) -> None:
        call = MetricCall(index, self._counts[index, current()])
        self._counts[index, current()] += 1
        self._shadows[index].update(call.number, args, kwargs)
        self._remember(result, call, ())

    def _remember(self, result: Any, call: MetricCall, path: tuple) -> None:
        if isinstance(result, Tensor):
            if result.numel() == 1:  # nothing else can be logged, and keeping a tensor makes it travel
                self._results[id(result)] = result, call, path
        else:
            for key, child in (fields_of(result) or {}).items():
                self._remember(child, call, (*path, key))

    def origin(self, value: object) -> tuple[MetricCall, tuple] | None:
        """The call that returned this very tensor, and its place in what the call returned."""
        found = self._results.get(id(value))
        return found[1:] if found else None

    def index(self, metric: Metric) -> int | None:
        return next((index for index, shadows in enumerate(self._shadows) if shadows.metric is metric), None)

    def metric(self, index: int) -> Metric:
        return self._shadows[index].metric

    def last_call(self, index: int | None, microbatch: int) -> MetricCall | None:
        count = 0 if index is None else self._counts[index, microbatch]
        return MetricCall(index, count - 1) if index is not None and count else None

    def compute(self, call: MetricCall, replicas: Group | None) -> None:
        """Work out a call's whole-batch value. With `replicas`, all of them must do so together."""
        shadows = self._shadows[call.metric]
        if shadows.failure is not None:
            raise PipeError(
                f"The step value of {type(shadows.metric).__name__} over all microbatches needs a copy of the metric, "
                f"but copying it failed: {shadows.failure!r}. Make it support `copy.deepcopy`, or call `update` and "
                "log the metric with `on_step=False`."
            ) from shadows.failure
        shadow = shadows.copies[call.number]
        for part in shadow.modules():
            if isinstance(part, Metric):
                part.process_group = None
                internals.set_syncs_on_compute(part, replicas is not None)
                if replicas is not None:
                    part.dist_sync_fn, part.distributed_available_fn = _GatherReplicas(replicas), _HasReplicas(replicas)
        self._values[call] = shadow.compute()

    def value(self, call: MetricCall, path: tuple = ()) -> Any:
        """What `compute` found, or None if this replica did not make the call."""
        value = self._values.get(call)
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else (fields_of(value) or {}).get(key)
        return value
