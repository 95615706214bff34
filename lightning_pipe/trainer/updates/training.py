"""Scales the gradients of one training batch, and directs them to the weights or sets them aside."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_pipe import gradient_hooks
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.trainer.updates.handing import Handover
from lightning_pipe.trainer.updates.loss_scale import loss_scale
from lightning_pipe.trainer.updates.stepping import Updates
from lightning_pipe.weights.shards import local_of


class BatchGradients:
    """Tells the pipeline's backward passes how to scale one batch's gradients, and where to put them.

    `row_fraction` is this replica's fraction of all replicas' rows; the replicas' gradients are averaged, as under DDP.
    `handover` is None under manual optimization, where the step makes its own backward calls.
    """

    def __init__(
        self,
        module: LightningModule,
        pipeline: Pipeline,
        updates: Updates,
        row_fraction: float,
        handover: Handover | None,
    ) -> None:
        self._trainer, self._pipeline, self._updates = module.trainer, pipeline, updates
        # Replicas average their gradients and do not sum them, so that one which an autograd function adds is right.
        self._factor = row_fraction * pipeline.topology.replicas.size
        self._handover, self.is_manual = handover, handover is None
        self.may_wait = False  # for the later batches of its window
        self._has_begun = False  # from then on, the weights' gradients may be this batch's

    def scale(self) -> float | Tensor:
        scale = loss_scale(self._trainer.precision_plugin, self._pipeline.topology.device)
        return scale if self.is_manual else scale * (self._factor / self._trainer.accumulate_grad_batches)

    @contextmanager
    def computing(self, only: Sequence[Tensor] | None = None) -> Iterator[None]:
        self._has_begun = True
        if self._handover is None:
            with self._updates.adding(self._factor, only), self._updates.sharing_casts():
                yield
        else:
            with self._handover.computing(self._pipeline.is_in_last_backward):
                yield

    @contextmanager
    def aside(self) -> Iterator[list[Tensor | None]]:
        gradients, found = self._updates.gradients, list[Tensor | None]()
        if self._handover is not None and not self._has_begun:
            self._handover.drop_spent_gradients()
        self._has_begun = True
        earlier = gradients.take()
        try:
            with (
                gradient_hooks.silenced(gradient_hooks.hooked(gradients.held)),
                gradients.unwatched(),
                self._updates.sharing_casts(),
            ):
                yield found
            found += gradients.take()
        finally:
            gradients.put(earlier)

    def add(self, gradients: Sequence[Tensor | None], factor: Tensor | None) -> None:
        for each in gradients:
            if each is not None and factor is not None:
                local_of(each).mul_(factor)
        self._updates.gradients.add(gradients)
