"""Holds back a step's `self.log` calls, and logs one merged value per key on every rank."""

import enum
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_pipe.batch.microbatch import Microbatch
from lightning_pipe.batch.outputs import loss_of, weighted_mean
from lightning_pipe.comm import Group
from lightning_pipe.compat.lightning import LightningModule, every
from lightning_pipe.compat.lightning_internals import set_step_value
from lightning_pipe.rows.replicas import Formula, Terms
from lightning_pipe.rows.witness import Outlet
from lightning_pipe.trainer.steps.metrics import BatchMetrics, MetricCall, metric_outlets
from lightning_pipe.weights.store.table import is_followed


class _SyncGroup(enum.Enum):
    ALREADY_REDUCED = "already reduced"


# The `sync_dist_group` of a value that is the same on every rank. The strategy's `reduce` must leave it as it is.
ALREADY_REDUCED = _SyncGroup.ALREADY_REDUCED

_OPTION_NAMES = tuple(inspect.signature(LightningModule.log).parameters)[3:]
_REDUCTIONS: dict[Any, str] = {
    **{name: name for name in ("mean", "sum", "min", "max")},
    **{"avg": "mean", torch.mean: "mean", torch.sum: "sum", torch.min: "min", torch.max: "max"},
    **{sum: "sum", min: "min", max: "max"},
}


class _Record(NamedTuple):
    """One call of `log`."""

    microbatch: int
    owner: int  # which of the LightningModules was called
    name: str
    given: Any
    value: Any  # a copy, because the step may go on to write to what it gave
    options: dict[str, Any]
    call: MetricCall | None  # the metric call that the value comes from
    path: tuple
    formula: Formula | None


class _Key(NamedTuple):
    owner: int
    name: str
    repeat: int  # a step may log a name twice
    options: tuple[tuple[str, Any], ...]  # differing ones stay apart, for Lightning to refuse


class _Share(NamedTuple):
    """What one replica tells the others about a key."""

    reduction: str
    rows: list[int]
    weights: list[float]
    batch_sizes: list[Any]
    is_double: bool
    metric: int | None  # set if a metric itself was logged
    call: MetricCall | None
    terms: Terms | None


@dataclass
class _BatchSizes:
    """Tells a `batch_size` that counts each microbatch from a constant, which one batch alone may not reveal."""

    first: float
    first_total: float
    looks_constant: bool
    varied: bool = False
    rows: set[int] = field(default_factory=set)

    def is_constant(self, sizes: list[float], rows: list[int]) -> bool:
        self.varied |= any(size != self.first for size in sizes)
        self.rows.update(rows)
        return not self.varied and (self.looks_constant or len(self.rows) > 1)


class StepLog:
    """The logging state of one Trainer run."""

    def __init__(self, module: LightningModule, replicas: Group) -> None:
        self.module, self.replicas = module, replicas
        self.metrics = BatchMetrics(module)
        self.owners: list[LightningModule] = []
        self.batch_sizes: dict[tuple, _BatchSizes] = {}
        self._metric_outlets: list[Outlet] = []
        self._scanned_at: tuple | None = None

    def outlets(self) -> list[Outlet]:
        """The calls that a step is to make once for its batch."""
        self._scan()
        logs = [Outlet(owner, "log", explained=(1, "value")) for owner in self.owners]
        return logs + self._metric_outlets

    def _scan(self) -> None:
        trainer = self.module.trainer
        if self._scanned_at != (moment := (trainer.state.stage, trainer.current_epoch)):
            self._scanned_at = moment
            self.owners = [module for module in self.module.modules() if isinstance(module, every(LightningModule))]
            self.metrics.refresh()
            self._metric_outlets = metric_outlets(self.module)

    @contextmanager
    def capture(self, current: Callable[[], int]) -> Iterator["CapturedLogs"]:
        """Intercept `log` during one batch. `current` gives the index of the running microbatch."""
        self._scan()
        captured = CapturedLogs(self, current)
        own_logs = [vars(owner).get("log") for owner in self.owners]
        try:
            for index, owner in enumerate(self.owners):
                vars(owner)["log"] = partial(captured.record, index)
            with self.metrics.watch(current):
                yield captured
        finally:
            for owner, own_log in zip(self.owners, own_logs):
                vars(owner).pop("log", None)
                if own_log is not None:
                    vars(owner)["log"] = own_log


class CapturedLogs:
    """The `log` calls of one batch."""

    def __init__(self, step_log: StepLog, current: Callable[[], int]) -> None:
        self._step_log, self._current = step_log, current
        self._metrics, self._replicas = step_log.metrics, step_log.replicas
        self._real_logs: list[Callable[..., None]] = [owner.log for owner in step_log.owners]
        self._records: list[_Record] = []

    @torch.compiler.disable
    def record(self, owner: int, /, name: str, value: Any, *args: Any, **options: Any) -> None:
        microbatch, kept, formula = self._current(), value, options.pop("formula", None)
        options.update(zip(_OPTION_NAMES, args))
        call, path = self._metrics.origin(value) or (None, ())
        if isinstance(value, Metric):
            call = self._metrics.last_call(self._metrics.index(value), microbatch)
        elif isinstance(value, Tensor) and (not options.get("rank_zero_only") or is_followed(value)):
            # In replay, a call that only rank 0 makes must run no tensor operation, or the stages' steps would differ.
            kept = value.detach().clone()
        self._records.append(_Record(microbatch, owner, name, value, kept, options, call, path, formula))

    def publish(self, microbatches: Sequence[Microbatch], outputs: Sequence[Any], loss_reduction: str) -> None:
        """Log the batch's values. Every replica must call this, also one that logged nothing."""
        local = self._by_key()
        shares = {key: self._share(records, microbatches, outputs, loss_reduction) for key, records in local.items()}
        private = {key: [shares.pop(key)] for key in local if dict(key.options).get("rank_zero_only")}
        # Prediction cannot log, and its replicas may run different numbers of batches.
        alone = self._replicas.size == 1 or self._step_log.module.trainer.predicting
        gathered = [shares] if alone else self._replicas.all_gather_object(shares)
        common: dict[_Key, list[_Share]] = {}
        for replica in gathered:
            for key, share in replica.items():
                common.setdefault(key, []).append(share)
        position = 0 if alone else self._replicas.rank
        self._log_merged(common, local, gathered, position)
        if private:
            self._log_merged(private, local, [{key: found[0] for key, found in private.items()}], 0)

    def _by_key(self) -> dict[_Key, list[_Record]]:
        keyed: dict[_Key, list[_Record]] = {}
        repeats: Counter[tuple] = Counter()
        # Microbatches interleave differently on each stage.
        for record in sorted(self._records, key=lambda record: record.microbatch):
            options = dict(record.options)
            reduce_fx = options.get("reduce_fx", "mean")
            reduction = _REDUCTIONS.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx)
            is_scalar = record.value.numel() == 1 if isinstance(record.value, Tensor) else False
            if reduction is None or not (is_scalar or isinstance(record.value, (Number, Metric))):
                self._real_logs[record.owner](record.name, record.value, **options)  # for Lightning to refuse
                continue
            for name in ("batch_size", "sync_dist", "sync_dist_group"):
                options.pop(name, None)
            options["reduce_fx"] = reduction
            place = record.microbatch, record.owner, record.name
            key = _Key(record.owner, record.name, repeats[place], tuple(sorted(options.items())))
            repeats[place] += 1
            keyed.setdefault(key, []).append(record)
        self._records.clear()
        return keyed

    def _share(
        self, records: list[_Record], microbatches: Sequence[Microbatch], outputs: Sequence[Any], loss_reduction: str
    ) -> _Share:
        first = records[0]
        reduce_fx = first.options.get("reduce_fx", "mean")
        reduction = _REDUCTIONS[reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx]
        is_loss = isinstance(first.given, Tensor) and all(r.given is loss_of(outputs[r.microbatch]) for r in records)
        is_metric = isinstance(first.value, Metric)
        call = first.call if all((r.call, r.path) == (first.call, first.path) for r in records) else None
        if is_metric:
            on_step = first.options.get("on_step")
            call = call if (self._step_log.module.trainer.training if on_step is None else on_step) else None
            reduction = "metric"
        elif call is not None:
            reduction = "mean"
        elif is_loss:
            reduction = loss_reduction
        sizes = [record.options.get("batch_size") for record in records]
        if all(isinstance(size, Tensor) for size in sizes):
            sizes = torch.stack([size.reshape(()) for size in sizes if size is not None]).tolist()
        return _Share(
            reduction,
            [microbatches[record.microbatch].rows for record in records],
            [microbatches[record.microbatch].weight for record in records],
            [size.item() if isinstance(size, Tensor) else size for size in sizes],
            getattr(first.value, "dtype", None) == torch.float64,
            self._metrics.index(first.value) if is_metric else None,
            call,
            first.formula.terms if first.formula else None,
        )

    def _log_merged(
        self,
        keys: dict[_Key, list[_Share]],
        local: dict[_Key, list[_Record]],
        gathered: list[dict[_Key, _Share]],
        position: int,
    ) -> None:
        """Merge each key over the replicas whose shares are in `gathered`, ours at `position`, and log it."""
        self._compute_metrics(gathered, position)
        values, totals, batch_sizes = {}, {}, {}
        for key, shares in keys.items():
            if shares[0].reduction != "metric":
                weights, batch_sizes[key] = self._weigh(key, [replica.get(key) for replica in gathered])
                totals[key] = [None if each is None else sum(each) for each in weights]
                values[key] = (
                    self._reduce(local[key], gathered[position][key], weights[position]) if key in local else 0
                )
        for key in filter(values.__contains__, keys if len(gathered) > 1 else ()):
            terms = [share.terms for share in keys[key] if share.terms is not None]
            if len(terms) == len(gathered) and all(each[0] == terms[0][0] for each in terms):
                formula = local[key][0].formula
                assert formula is not None
                value = formula.over_replicas(terms, [share.rows[0] for share in keys[key]])
                values[key] = value.detach().reshape(()) if isinstance(value, Tensor) else value
                keys[key] = [share._replace(reduction="mean") for share in keys[key]]
        if len(gathered) > 1 and values:
            values = self._reduce_replicas(values, totals, keys)
        for key, shares in keys.items():
            value = values[key] if key in values else self._metric_of(local.get(key), shares, len(gathered))
            if value is not None:
                options = dict(key.options, sync_dist=True, sync_dist_group=ALREADY_REDUCED)
                self._real_logs[key.owner](key.name, value, batch_size=batch_sizes.get(key), **options)

    def _compute_metrics(self, gathered: list[dict[_Key, _Share]], position: int) -> None:
        calls = [{share.call for share in replica.values() if share.call} for replica in gathered]
        for call in sorted(calls[position]):
            together = len(gathered) > 1 and all(call in made for made in calls)
            self._metrics.compute(call, self._replicas if together else None)

    def _weigh(self, key: _Key, shares: list[_Share | None]) -> tuple[list[Any], Any]:
        """Each replica's weights for its microbatches, and the weight of the batch in the epoch."""
        present = [share for share in shares if share]
        rows = [size for share in present for size in share.rows]
        sizes = [size for share in present for size in share.batch_sizes]
        weights = [share.weights if share else None for share in shares]
        if None in sizes:
            return weights, sum(rows) if len(shares) > 1 else None  # alone, Lightning infers it as on one device
        is_batch_rows = len(rows) > 1 and sizes[0] in (sum(rows), sum(present[0].rows)) and sizes != rows
        place = key, self._step_log.module.trainer.state.stage
        history = self._step_log.batch_sizes.setdefault(place, _BatchSizes(sizes[0], sum(sizes), is_batch_rows))
        if history.is_constant(sizes, rows):
            return weights, history.first_total  # only the ratios between batches matter
        return [share.batch_sizes if share else None for share in shares], sum(sizes)

    def _reduce(self, records: list[_Record], share: _Share, weights: list[float]) -> Any:
        """The value of this replica's batch."""
        if share.call is not None and (whole := self._metrics.value(share.call, records[0].path)) is not None:
            return whole.reshape(())
        values = [record.value for record in records]
        if tensors := [value for value in values if isinstance(value, Tensor)]:
            dtype, device = torch.float64 if share.is_double else torch.float32, tensors[0].device
            values = [torch.as_tensor(value, dtype=dtype, device=device).detach() for value in values]
            values = [value.reshape(()) if value.ndim else value for value in values]
        return _combine(share.reduction, values, weights)

    def _reduce_replicas(
        self, values: dict[_Key, Any], totals: dict[_Key, list[Any]], keys: dict[_Key, list[_Share]]
    ) -> dict[_Key, Any]:
        device = self._step_log.module.device
        ours = torch.stack([_on_device(value, device) for value in values.values()])
        columns = torch.stack(self._replicas.all_gather(ours)).unbind(1)
        merged = {}
        for key, column in zip(values, columns):
            parts = [(value, total) for value, total in zip(column, totals[key]) if total is not None]
            first = keys[key][0]
            value = _combine(first.reduction, *zip(*parts))
            merged[key] = value if first.is_double else value.float()
        return merged

    def _metric_of(self, records: list[_Record] | None, shares: list[_Share], replicas: int) -> Metric | None:
        """The logged metric, holding the step's value. A replica that did not log it must join its epoch's sync."""
        first = shares[0]
        if not records and first.metric is None:
            return None
        metric = records[0].value if records else self._metrics.metric(first.metric or 0)
        calls = [share.call for share in shares]
        if call := next(filter(None, calls), None):
            value = self._metrics.value(call)
            if calls != [call] * replicas:
                value = next(each for each in self._replicas.all_gather_object(value) if each is not None)
            set_step_value(metric, value)
        return metric


def _on_device(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float64)
    return torch.full((), float(value), dtype=torch.float64, device=device)


def _combine(reduction: str, values: Sequence[Any], weights: Sequence[float]) -> Any:
    if len(values) == 1:
        return values[0]
    if reduction == "mean":
        return weighted_mean(values, weights)
    if isinstance(values[0], Tensor):
        return getattr(torch, reduction)(torch.stack(list(values)))
    if any(map(math.isnan, values)):
        return math.nan
    return sum(values) if reduction == "sum" else min(values) if reduction == "min" else max(values)
