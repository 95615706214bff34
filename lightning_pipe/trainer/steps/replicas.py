"""Reweights each replica's loss so that the gradient is that of one device with the rows of all replicas.

This matters if they differ in rows or counted tokens. A script that already weighs its loss for DDP keeps that.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_pipe.batch.formulas import Formula, JoinedBatch, Scalar, stack_scalars
from lightning_pipe.batch.terms import Reduction, Source, Term, Terms
from lightning_pipe.comm import Topology
from lightning_pipe.comm.script_ranks import script_ranks
from lightning_pipe.compat import internals
from lightning_pipe.graph.arguments import tensors_in
from lightning_pipe.graph.rules import Partial
from lightning_pipe.patching import replaced
from lightning_pipe.runtime.fused_losses import FusedLosses
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.tree import Arguments

Key = TypeVar("Key")


class Report(NamedTuple):
    """What a replica sends the others about one loss or logged value: its sums and counts, and how to combine them."""

    details: Any
    scalars: Sequence[Scalar]


def exchange(own: Mapping[Key, Report], topology: Topology, what: str) -> list[Mapping[Key, Report]]:
    """All-gather the sums and counts behind each replica's loss or logged values. Returns every replica's `own`.

    Tensors stay on the device, so no host waits for them. `what` names the exchange in error messages.
    """
    replicas = topology.replicas
    if replicas.size == 1:
        return [own]
    tensors = [each for report in own.values() for each in report.scalars if isinstance(each, Tensor)]
    plain = {
        key: (details, [None if isinstance(each, Tensor) else each for each in scalars])
        for key, (details, scalars) in own.items()
    }
    gathered = replicas.all_gather_object((plain, len(tensors)), what=what)
    rows: list[Any] = [()] * replicas.size
    if longest := max(count for _, count in gathered):
        rows = replicas.all_gather(stack_scalars([*tensors, *[0] * (longest - len(tensors))], topology.device))
    return [
        {
            key: Report(details, [next(row) if each is None else each for each in scalars])
            for key, (details, scalars) in reports.items()
        }
        for (reports, _), row in zip(gathered, map(iter, rows))
    ]


def shares_of(rows: Sequence[float]) -> list[float]:
    return [each / sum(rows) if sum(rows) else 1 / len(rows) for each in rows]


class ReplicaLoss:
    """Reweights one step's loss so that, say, a mean over tokens becomes the mean over the tokens of all replicas.

    `shares` are the replicas' fractions of the rows, by which their gradients are multiplied afterwards.
    """

    def __init__(self, pipeline: Pipeline, batch: Any, shares: Sequence[float], is_manual: bool) -> None:
        self._pipeline, self._topology, self._shares = pipeline, pipeline.topology, shares
        self.terms = Terms(Arguments((batch,), {}).tensors, self.weighed if is_manual else None)
        self._fused: FusedLosses | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A context that records how the step computes its loss from sums and means, and which collectives it calls."""
        ranks = script_ranks(self._topology)
        own = ranks.call

        def collective(function: Callable[..., Any], args: tuple) -> Any:
            result = own(function, args)
            with internals.without_overrides():
                self.terms.note_collective((args, result))
            return result

        with replaced(ranks, "call", collective), self.terms:
            yield

    def weighed(self, loss: Any) -> Any:
        """The loss, reweighted so that the replicas' gradients combine to that of all their rows.

        Collective over the replicas.
        """
        formula, is_for_ddp = None, False
        if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
            with internals.without_overrides():
                term, is_for_ddp = self.terms.term(loss), Source.REPLICAS in self.terms.source(loss)
            self.read_fused_losses([term])
            formula = Formula(term, is_loss=True)
        reports = self._exchange(Report((formula and formula.outline, is_for_ddp), formula.scalars if formula else []))
        if formula is None or any(each.details[0] != formula.outline for each in reports):
            return loss
        replica, scalars = self._topology.replicas.rank, [each.scalars for each in reports]
        correction = 1 / self._shares[replica]
        # A factor that differs between the replicas is the script's own weight.
        tests = [each[index] != scalars[0][index] for index in formula.factors for each in scalars[1:]]
        if any(each.details[1] for each in reports) or any(each is True for each in tests):
            return loss * (correction / len(reports))
        own = JoinedBatch(formula, scalars, self._shares).contribution(formula.term, replica) * correction
        if on_device := [each for each in tests if isinstance(each, Tensor)]:
            return torch.where(torch.stack(on_device).any(), loss * (correction / len(reports)), own)
        return own

    def read_fused_losses(self, terms: Sequence[Term]) -> None:
        """Find the fused losses in `terms`, the recorded expressions of a step's scalars, and mark each a sum or mean.

        That says how to combine it over the replicas, and only trial runs of the kernel show it. Collective over a
        replica.
        """
        if (session := self._pipeline.session) is None:
            return
        fused = self._fused = self._fused or FusedLosses(self._pipeline, session)
        fused.test_new()
        pending = list(terms)
        for term in pending:
            pending += term.operands
            found = fused.reduction_of(term.value) if term.reduction is Reduction.UNKNOWN else None
            if isinstance(found, Tensor):
                term.reduction, term.count = Reduction.MEAN, found
            elif found is Partial.SUM:
                term.reduction = Reduction.SUM

    def _exchange(self, report: Report) -> list[Report]:
        def call(scalars: list[Scalar]) -> list[Report]:
            own = {"loss": Report(report.details, scalars)}
            return [each["loss"] for each in exchange(own, self._topology, "the counts that the loss divides by")]

        if (session := self._pipeline.session) is None:
            return call(list(report.scalars))
        with internals.without_overrides():
            is_deferred = any(map(session.capture.recorder.is_deferred, tensors_in(list(report.scalars))))
        if is_deferred:  # a count that follows from the weights takes a pass
            return session.capture.collective(call, (list(report.scalars),))
        with session.capture.suspended():
            return call(list(report.scalars))
