"""Calls a step hook such as `training_step` on one batch, or on each part of it, with its backward pass and logging."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pipe.batch.outputs import loss_of
from lightning_pipe.batch.splitting import BatchPart, guess_rows
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.errors import PipeError
from lightning_pipe.patching import replaced
from lightning_pipe.randomness import derive_seed
from lightning_pipe.runtime.passes import Training
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.schedule import Action, Kind
from lightning_pipe.trainer.steps.logging import BatchLog
from lightning_pipe.trainer.steps.metrics import BatchMetrics
from lightning_pipe.trainer.steps.parts import PartGradients, Parts
from lightning_pipe.trainer.steps.replicas import ReplicaLoss
from lightning_pipe.trainer.updates.training import BatchGradients

_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


class _StepResult(NamedTuple):
    """The result of calling a step hook: its output, its loss, and whether it may wait to run with later batches."""

    output: Any
    loss: Any  # what to differentiate
    may_wait: bool  # for later steps, to share their schedule


class StepCall:
    """The call of a step hook, such as `training_step`, for one batch, with its other arguments and its random seed."""

    def __init__(
        self, module: LightningModule, pipeline: Pipeline, metrics: BatchMetrics, hook: str, rest: tuple, seed: int
    ) -> None:
        self._module, self._pipeline, self._metrics = module, pipeline, metrics
        self._hook, self._rest, self._seed, self._kind = hook, rest, seed, (hook, *rest[1:])
        self.is_differentiable = False  # whether the step has returned a loss that requires a gradient

    def on_batch(
        self,
        batch: Any,
        gradients: BatchGradients | None,
        row_fractions: Sequence[float],
        later: list[Callable[[], None]] | None,
    ) -> Any:
        """Call the step hook once on the whole batch, and combine its loss and logged values with the other replicas'.

        `row_fractions` has each replica's fraction of the rows, in training. If the list `later` is given, the logged
        values are not combined now: a function that does so is appended to it.
        """
        pipeline, rows = self._pipeline, guess_rows(batch)
        whole = BatchPart(batch, rows, rows)
        step = partial(self._step, batch, gradients is not None and gradients.may_wait)
        # Prediction cannot log, and its replicas may have different numbers of batches.
        if pipeline.topology.replicas.size == 1 or self._module.trainer.predicting:
            return self._run(step, whole, gradients, self._seed)
        log = BatchLog(self._module, pipeline.topology, self._metrics)
        joined = ReplicaLoss(pipeline, batch, row_fractions, gradients is not None and gradients.is_manual)

        def joined_step() -> _StepResult:
            try:
                with log.recording(whole, joined.terms), joined.recording():
                    output, loss, may_wait = step()
                log.find_formulas(joined.read_fused_losses)
                loss = loss if gradients is None or gradients.is_manual else joined.weighed(loss)
                return _StepResult(output, loss, may_wait and (later is not None or not log.needs_results))
            finally:
                joined.terms.clear()

        output = self._run(joined_step, whole, gradients, self._seed)
        if later is None:
            log.publish()
        else:
            later.append(log.publish)
        return output

    def on_parts(self, batch: Any, gradients: BatchGradients | None, cutter: Parts) -> Any:
        pipeline, parts, outputs = self._pipeline, cutter.cut(self._kind, batch), []
        log = None if self._module.trainer.predicting else BatchLog(self._module, pipeline.topology, self._metrics)
        scales, held = cutter.scales(parts) if gradients is not None else [], list[Tensor | None]()

        def step(part: BatchPart) -> _StepResult:
            with nullcontext() if log is None else log.recording(part, None):
                result = self._step(part.data, len(parts) > 1)
            if log is not None and cutter.sums_losses:
                log.note_summed_loss(result.loss)
            return result if part.weight else result._replace(loss=None)

        for index, part in enumerate(parts):
            training = gradients and PartGradients(gradients, scales[index], held, index == len(parts) - 1)
            # All replicas plan together, and only a first part is sure to have a counterpart in each.
            with replaced(pipeline, "plans_for_training", None) if index else nullcontext():
                seed = derive_seed(self._seed, index)
                outputs.append(self._run(partial(step, part), part, training, seed, len(parts)))
        pipeline.run_waiting()
        if gradients is not None and len({each is None for each in outputs}) > 1:
            raise PipeError("training_step returned None for some microbatches only. Return `loss * 0` to skip one.")
        if log is not None:
            log.publish()
        return cutter.merged(self._kind, outputs, parts, self._rest)

    def _step(self, batch: Any, may_wait: bool) -> _StepResult:
        with getattr(self._module.trainer.precision_plugin, _CONTEXTS[self._hook])():
            output = getattr(self._module, self._hook)(batch, *self._rest)
        self.is_differentiable |= isinstance(loss := loss_of(output), Tensor) and loss.requires_grad
        return _StepResult(output, loss, may_wait)

    def _run(
        self, step: Callable[[], _StepResult], part: BatchPart, training: Training | None, seed: int, parts: int = 1
    ) -> Any:
        pipeline = self._pipeline
        with pipeline.seeded(seed):
            if not pipeline.needs_graph:
                return self._run_at_once(step, training)
            with pipeline.stepping(self._kind, part.data, part.rows, training, parts) as session:
                output, loss, may_wait = session.call(step)
                session.end(loss, may_wait)
                return output

    def _run_at_once(self, step: Callable[[], _StepResult], training: Training | None) -> Any:
        """Run the step and its backward pass as plain PyTorch, without capture: for one stage with one microbatch.

        `training` says how to scale the gradients and where to put them. It is None in evaluation.
        """
        observer = self._pipeline.observer
        with observer.action(Action(Kind.FORWARD, 0, 0)):
            output, loss, _ = step()
        if training is not None and not training.is_manual:
            with training.computing(), observer.action(Action(Kind.BACKWARD, 0, 0)):
                if isinstance(loss, Tensor):
                    loss.backward(torch.ones_like(loss) * training.scale())
        return output
