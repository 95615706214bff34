"""Holds back a step's `self.log` calls, and logs one value for all parts of its batch and all replicas."""

import enum
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_pipe.batch.formulas import Formula, JoinedBatch, Scalar, combine
from lightning_pipe.batch.splitting import BatchPart
from lightning_pipe.batch.terms import Reduction, Term, Terms
from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.comm import Topology
from lightning_pipe.compat import internals
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.compat.lightning_internals import running_hook, set_step_value
from lightning_pipe.patching import replaced
from lightning_pipe.trainer.steps.metrics import BatchMetrics, MetricResult
from lightning_pipe.trainer.steps.replicas import Report, exchange, shares_of


class _SyncGroup(enum.Enum):
    ALREADY_REDUCED = "already reduced"


# The `sync_dist_group` of a value that is the same on every rank. The strategy's `reduce` leaves it as it is.
ALREADY_REDUCED = _SyncGroup.ALREADY_REDUCED

_OPTION_NAMES = tuple(inspect.signature(LightningModule.log).parameters)[3:]
_REDUCTIONS: dict[Any, str] = {
    **{name: name for name in ("mean", "sum", "min", "max")},
    **{"avg": "mean", torch.mean: "mean", torch.sum: "sum", torch.min: "min", torch.max: "max"},
    **{sum: "sum", min: "min", max: "max"},
}


class _Key(NamedTuple):
    name: str
    repeat: int  # a step may log a name twice
    options: tuple[tuple[str, Any], ...]  # differing ones stay apart, for Lightning to refuse


class _Details(NamedTuple):
    """What a replica sends the others about a `self.log` call besides its value, such as its reduction and rows."""

    reduction: str  # over parts and replicas
    rows: int
    weight: float
    has_batch_size: bool
    is_double: bool
    metric: int | None  # the number of a metric that was logged itself
    outline: Any = None


@dataclass
class _Record:
    """One held-back call of `self.log`, with its value and how that combines over parts and replicas."""

    given: Any
    value: Scalar  # a copy, since the step may go on to write to what it gave
    batch_size: Scalar | None
    details: _Details
    term: Term | None
    result: MetricResult | None
    formula: Formula | None = None

    def report(self) -> Report:
        size = 0 if self.batch_size is None else self.batch_size
        return Report(self.details, [self.value, size, *(self.formula.scalars if self.formula else ())])


class BatchLog:
    """Collects the `self.log` calls of one batch, and logs each value once, merged over its parts and the replicas."""

    def __init__(self, module: LightningModule, topology: Topology, metrics: BatchMetrics) -> None:
        self._module, self._topology, self._metrics, self._log = module, topology, metrics, module.log
        self._records: dict[tuple[_Key, int], _Record] = {}  # with the number of the part
        self._part = -1

    @contextmanager
    def recording(self, part: BatchPart, terms: Terms | None) -> Iterator[None]:
        """A context that holds back the `self.log` calls of one call of the step.

        With `terms`, the record of the step's sums and means, a value is computed for all replicas' rows together, and
        not as a mean of their values.
        """
        self._part += 1
        hook, repeats = running_hook(self._module), Counter[str]()

        @torch.compiler.disable
        def log(name: str, value: Any, *args: Any, **options: Any) -> None:
            options.update(zip(_OPTION_NAMES, args))
            reduce_fx = options.get("reduce_fx", "mean")
            reduction = _REDUCTIONS.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx)
            is_own = running_hook(self._module) == hook and not options.get("rank_zero_only")
            if not is_own or reduction is None or not self._can_merge(value):
                return self._log(name, value, **options)
            options = {key: each for key, each in options.items() if key not in ("sync_dist", "sync_dist_group")}
            batch_size = options.pop("batch_size", None)
            record = self._record(value, batch_size, reduction, options.get("on_step"), part, terms)
            key = _Key(name, repeats[name], tuple(sorted((options | {"reduce_fx": reduction}).items())))
            self._records[key, self._part] = record
            repeats[name] += 1
            return None

        with replaced(self._module, "log", log), self._metrics.recording():
            yield

    def _can_merge(self, value: Any) -> bool:
        if isinstance(value, Metric):
            return self._metrics.number(value) is not None
        return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)

    def _record(
        self, given: Any, batch_size: Any, reduction: str, on_step: bool | None, part: BatchPart, terms: Terms | None
    ) -> _Record:
        value, metric, term = given, None, None
        if isinstance(given, Metric):
            is_shown = self._module.trainer.training if on_step is None else on_step
            value, metric = self._metrics.last_result(given) if is_shown else None, self._metrics.number(given)
        result = self._metrics.origin(value)
        with internals.without_overrides():
            if terms is not None and result is None and value is not None:
                term = terms.term(value)
            value = value.detach().clone() if isinstance(value, Tensor) else float("nan" if value is None else value)
            batch_size = batch_size.clone() if isinstance(batch_size, Tensor) else batch_size
        is_double = getattr(value, "dtype", None) is torch.float64
        details = _Details(reduction, part.rows, part.weight, batch_size is not None, is_double, metric)
        return _Record(given, value, batch_size, details, term, result)

    def find_formulas(self, read_fused_losses: Callable[[Sequence[Term]], None]) -> None:
        """Work out how each logged value is built from sums and means over rows, to combine it over the replicas.

        `read_fused_losses` finds whether each fused loss in them is a sum or a mean. All ranks of a replica call this
        at the step's end.
        """
        read_fused_losses([each.term for each in self._records.values() if each.term is not None])
        for record in self._records.values():
            with internals.without_overrides():
                record.formula = None if record.term is None else _formula_of(record.term, record.details.reduction)
            record.details = record.details._replace(outline=record.formula and record.formula.outline)
            record.term = None

    @property
    def needs_results(self) -> bool:
        """Whether any logged value is still deferred, so that logging must wait until the step's graph has run."""
        return any(type(each) is Deferred for record in self._records.values() for each in record.report().scalars)

    def note_summed_loss(self, loss: Any) -> None:
        """Mark the logged values that are the loss itself to be summed over the parts, for loss_reduction="sum"."""
        for record in self._records.values():
            if record.given is loss:
                record.details = record.details._replace(reduction="sum")

    def publish(self) -> None:
        """Merge the values of a batch's postponed `self.log` calls over its parts and the replicas, and log each once.

        All replicas must call it.
        """
        records, self._records = self._records, {}
        values = self._metrics.whole_values([each.result for each in records.values() if each.result])
        for record in (each for each in records.values() if each.result in values):
            record.value, record.details = values[record.result], record.details._replace(reduction="mean")
        own = {call: record.report() for call, record in records.items()}
        merged: dict[_Key, list[Report]] = {}
        for replica in exchange(own, self._topology, "the logged values"):
            for (key, _), report in replica.items():
                merged.setdefault(key, []).append(report)
        for key, reports in merged.items():
            self._log_merged(key, reports, records[key, 0].formula if (key, 0) in records else None)

    def _log_merged(self, key: _Key, reports: Sequence[Report], formula: Formula | None) -> None:
        details, sizes = [each.details for each in reports], [each.scalars[1] for each in reports]
        first, has_sizes = details[0], all(each.has_batch_size for each in details)
        is_everywhere = len(reports) == self._topology.replicas.size
        if formula is not None and is_everywhere and all(each.outline == formula.outline for each in details):
            shares = shares_of([each.rows for each in details])
            with torch.no_grad():
                value = JoinedBatch(formula, [each.scalars[2:] for each in reports], shares).value(formula.term)
        else:
            # A `batch_size` that is a constant says nothing about the parts.
            counts = has_sizes and any(isinstance(each, Tensor) or each != sizes[0] for each in sizes)
            weights = sizes if counts else [each.weight for each in details]
            value = combine(first.reduction, [each.scalars[0] for each in reports], weights)
        if isinstance(value, Tensor):
            value = value.to(torch.float64 if first.is_double else torch.float32)
        if first.metric is not None:  # a replica that has not logged it must join its sync at the epoch's end too
            set_step_value(metric := self._metrics.metric(first.metric), torch.as_tensor(value))
            value = metric
        batch_size: Any = sum(sizes) if has_sizes else sum(each.rows for each in details)
        if isinstance(batch_size, Tensor):
            batch_size = batch_size.float()
        options: dict[str, Any] = dict(key.options, sync_dist=True, sync_dist_group=ALREADY_REDUCED)
        self._log(key.name, value, batch_size=batch_size, **options)


def _formula_of(term: Term, reduction: str) -> Formula | None:
    """A logged value's expression in sums and means over rows, to evaluate for the rows of all replicas together.

    None if the values are simply to be reduced by `reduce_fx`, as for `mean * len(x)` logged with "sum".
    """
    if term.reduction in (Reduction.CONSTANT, Reduction.UNKNOWN):
        return None
    formula = Formula(term, is_loss=False)
    return formula if reduction == "mean" or (formula.is_understood and not formula.factors) else None
