"""Makes torchmetrics sync over the replicas only, and makes a metric's value in a step cover all replicas' rows."""

import copy
import types
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import and_
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, SumMetric
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers import Running

from lightning_pipe.comm import Group
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import Trainer, every
from lightning_pipe.tree import ARRAYS, SCALARS, walk

_WITHOUT_METRICS = (*ARRAYS, *SCALARS, type, types.ModuleType, types.FunctionType, Dataset, DataLoader)
_LARGEST_CONTAINER = 10_000  # anything longer is data
_PLAIN_OBJECT_DEPTH = 3


def find_metrics(roots: Iterable[object], *, nested: bool = True) -> list[Metric]:
    """The torchmetrics in the attributes and containers of `roots`, such as the module and callbacks, in a fixed order.

    With `nested`, also the metrics inside other metrics.
    """
    found: list[Metric] = []
    seen: dict[int, object] = {}
    skipped = (*_WITHOUT_METRICS, *every(Trainer))

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, skipped) or id(value) in seen:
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


class _SyncFunction:
    """The base of the functions that are set on a torchmetric, such as its `dist_sync_fn`, to sync over the replicas.

    It holds process groups, so a deep copy of the metric shares it, and a pickle leaves it out.
    """

    def __init__(self, replicas: Group) -> None:
        self.replicas = replicas

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SyncFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _GatherReplicas(_SyncFunction):
    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        if group is None and self.replicas.size == 1:
            return [tensor]
        if group is None:
            self.replicas.barrier(what="a metric's `compute`")  # the gather would wait where nobody sees it
        return gather_all_tensors(tensor, self.replicas.process_group if group is None else group)


class _HasReplicas(_SyncFunction):
    def __call__(self) -> bool:
        return self.replicas.size > 1 and dist.is_initialized()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (jit_distributed_available,)


def sync_metrics_over_replicas(roots: Iterable[object], replicas: Group) -> None:
    """Make torchmetrics sync over the replicas only. A sync over all ranks would count each update once per stage."""
    for metric in find_metrics(roots):
        available = getattr(metric.distributed_available_fn, "func", metric.distributed_available_fn)
        is_ours = available is jit_distributed_available or isinstance(available, _SyncFunction)
        if metric.process_group is None and isinstance(metric.dist_sync_fn, (_SyncFunction, type(None))):
            metric.dist_sync_fn = _GatherReplicas(replicas)
            if is_ours:
                metric.distributed_available_fn = _HasReplicas(replicas)
        elif isinstance(available, _SyncFunction):  # the user has since chosen how to sync
            metric.distributed_available_fn = jit_distributed_available


class MetricResult(NamedTuple):
    """Identifies a scalar that a step got from calling a torchmetric: which metric, which call, and which output."""

    metric: int
    call: int  # its number among the step's calls of that metric
    path: tuple  # within what the call returned


class BatchMetrics:
    """Computes what each `metric(preds, target)` call would return for the rows of all parts and replicas together.

    It repeats the call on an empty copy of the metric, which is synced at the batch's end.
    """

    def __init__(self, module: nn.Module, replicas: Group) -> None:
        self._module, self._replicas = module, replicas
        self._metrics: list[Metric] = []
        self._copies: dict[tuple[int, int], Metric | None] = {}
        self._calls = Counter[int]()
        self._bookkeeping = vars(SumMetric()).keys()  # torchmetrics' own attributes
        self._results: dict[int, tuple[Tensor, MetricResult]] = {}

    def refresh(self) -> None:
        """Find the module's torchmetrics again, since a hook may have added or replaced some."""
        self._metrics, self._copies = find_metrics([self._module], nested=False), {}

    @property
    def is_empty(self) -> bool:
        return not self._metrics

    def number(self, metric: Metric) -> int | None:
        return next((number for number, each in enumerate(self._metrics) if each is metric), None)

    def metric(self, number: int) -> Metric:
        return self._metrics[number]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A context around a step in which each torchmetric call is repeated on a copy that sees only this batch.

        Syncing that copy later gives the call's value for the rows of all parts and replicas together.
        """
        with ExitStack() as stack:
            stack.callback(self._calls.clear)
            stack.callback(self._results.clear)
            for number, metric in enumerate(self._metrics):
                stack.enter_context(metric.register_forward_pre_hook(partial(self._follow_settings, number)))
                stack.enter_context(metric.register_forward_hook(partial(self._repeat, number), with_kwargs=True))
            yield

    def _follow_settings(self, number: int, metric: Metric, args: tuple) -> None:
        """A forward pre-hook that copies a torchmetric's settings, such as a changed threshold, to its per-batch copy.

        That copy computes the metric of one batch over all replicas. `number` is the metric's index in the module.
        """
        if (spare := self._copies.get((number, self._calls[number]))) is None:
            return
        for part, twin in zip(
            (metric.base_metric if isinstance(metric, Running) else metric).modules(), spare.modules()
        ):
            settings = {name: each for name, each in vars(part).items() if isinstance(each, (int, float, str))}
            vars(twin).update({name: settings[name] for name in settings.keys() - self._bookkeeping})

    def _repeat(self, number: int, metric: Metric, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        key = number, self._calls[number]
        self._calls[number] += 1
        if key not in self._copies:
            # A running metric answers a call with the value of that call alone, and not with that of its window.
            self._copies[key] = _empty_copy(metric.base_metric if isinstance(metric, Running) else metric, self._module)
        if (spare := self._copies[key]) is not None:
            spare.update(*args, **kwargs)
        for path, each in walk(result):
            if isinstance(each, Tensor) and each.numel() == 1:
                self._results[id(each)] = each, MetricResult(*key, tuple(path))

    def origin(self, value: object) -> MetricResult | None:
        """Which call of a torchmetric in this step returned this very tensor, or None if none did."""
        return self._results[id(value)][1] if id(value) in self._results else None

    def last_result(self, metric: Metric) -> Tensor | None:
        number = self.number(metric)
        return next((each for each, origin in reversed(self._results.values()) if origin.metric == number), None)

    def whole_values(self, results: Sequence[MetricResult]) -> dict[Any, Tensor]:
        """Map each logged result of a torchmetric call to its value for this batch's rows in all parts and replicas.

        Collective over the replicas, at the batch's end. A call that only some replicas made is left out.
        """
        if not self._metrics:
            return {}
        calls = {(each.metric, each.call) for each in results if self._copies[each.metric, each.call] is not None}
        values: dict[Any, Any] = {}
        for key in sorted(self._replicas.reduce_object(calls, and_, what="the logged metrics")):
            spare = self._copies[key]
            assert spare is not None
            values |= {MetricResult(*key, tuple(path)): each for path, each in walk(spare.compute())}
        for spare in self._copies.values():
            if spare is not None:
                spare.reset()
        return values


def _empty_copy(metric: Metric, owner: nn.Module) -> Metric | None:
    """A reset copy of a metric, without hooks and sharing any networks inside it. None if it cannot be copied."""
    memo: dict[int, Any] = {id(each): each for each in (owner, *metric.parameters(), *metric.buffers())}
    for part in metric.modules():
        if not any(isinstance(inner, Metric) for inner in part.modules()):
            memo[id(part)] = part
            continue
        memo |= {id(table): OrderedDict() for table in internals.hook_tables(part)}
        if isinstance(part, Metric):  # these may be large or deferred, and `reset` replaces them all
            memo |= {id(state): [] if isinstance(state, list) else state for state in part.metric_state.values()}
            memo |= {id(kept): kept for kept in internals.kept_values(part)}
    try:
        spare = copy.deepcopy(metric, memo)
    except (TypeError, RuntimeError, copy.Error):
        return None
    for part in (each for each in spare.modules() if isinstance(each, Metric)):
        # Members of a collection may share their states, but a copy is updated by itself.
        states = part.metric_state.items()
        vars(part).update({name: [] if isinstance(state, list) else state.clone() for name, state in states})
        internals.set_syncs_on_compute(part, True)
        Metric.reset(part)
    return spare
