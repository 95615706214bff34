"""Turns one call of a step hook into a pipelined batch, and its results into what the Trainer expects."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import add
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pipe.adapters.logging import StepLog
from lightning_pipe.adapters.loss_scale import loss_scale
from lightning_pipe.adapters.updates import Updates
from lightning_pipe.batch.microbatch import Microbatch, split_batch
from lightning_pipe.batch.outputs import loss_of, merge_outputs
from lightning_pipe.compat.internals import unsaved_buffers
from lightning_pipe.compat.lightning import LightningModule, TrainerFn, is_overridden, rank_zero_info, rank_zero_warn
from lightning_pipe.errors import PipeError
from lightning_pipe.partition.report import describe_plan
from lightning_pipe.replay.randomness import derive_seed
from lightning_pipe.runtime.job import Job, Tracer
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.runtime.recompute import choose_recomputed
from lightning_pipe.runtime.shards import copy_from, local_of

_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Steps:
    """The steps of one `fit`, `validate`, `test` or `predict` call."""

    def __init__(self, module: LightningModule, pipeline: Pipeline, seed: int) -> None:
        self.module, self.pipeline, self.seed = module, pipeline, seed
        self.tracer = Tracer()
        self.updates = Updates(module, pipeline)
        self._log = StepLog(module, pipeline.topology.replicas)
        self._recomputed = choose_recomputed(module, pipeline.options.recomputed)
        self._has_trained = False

    def adopt_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self.updates.adopt(optimizers)

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        return self.updates.stepping(optimizer)

    def accumulating_gradients(self) -> AbstractContextManager[None]:
        return self.updates.accumulating_gradients()

    def gradient_norm(self, norm_type: float = 2.0) -> Tensor:
        return self.updates.gradient_norm(norm_type)

    def close(self) -> None:
        self.pipeline.close()
        self.updates.close()

    def evaluate(self, hook: str, batch: Any, *rest: Any) -> Any:
        job, microbatches = self._job(hook, batch, rest)
        self.updates.gather_weights()
        self._prepare((hook, *rest[1:]), job)
        return self._run((hook, *rest[1:]), job, microbatches, nullcontext())

    def train(self, batch: Any, *rest: Any) -> Any:
        trainer = self.module.trainer
        job, microbatches = self._job("training_step", batch, rest)
        job.scales = self._scales(microbatches)
        job.recomputed, job.reentrant = self._recomputed, self.pipeline.options.reentrant
        self.updates.gather_weights()
        self._prepare(("training_step",), job)
        if not self._has_trained:
            self._has_trained = True
            self._warn_of_batch_norm(len(microbatches))
        # Lightning zeroes gradients after the step, so they are held back until it calls backward.
        opens_window = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0
        gradients = self.updates.gradients
        if opens_window:
            gradients.take()
        computing = self.updates.computing(lambda: job.current == len(job.inputs) - 1)
        output = self._run(("training_step",), job, microbatches, computing)
        if not self.updates.accumulating:
            self._copy_first_replicas_buffers()
        return self._with_backward(output, gradients.take() if opens_window else None)

    def _job(self, hook: str, batch: Any, rest: tuple) -> tuple[Job, list[Microbatch]]:
        trainer, topology = self.module.trainer, self.pipeline.topology
        count = self.pipeline.options.microbatch_count(topology.pipeline.size)
        microbatches = split_batch(self.module, batch, count)
        step = getattr(self.module, hook)
        moment = (hook, trainer.current_epoch, trainer.global_step, self._batch_index(), *rest[1:])
        seeds = [derive_seed(self.seed, *moment, topology.replicas.rank, index) for index in range(len(microbatches))]
        precision = getattr(trainer.precision_plugin, _CONTEXTS[hook])
        inputs = [microbatch.data for microbatch in microbatches]
        return Job(lambda data: step(data, *rest), inputs, seeds, precision, tracer=self.tracer), microbatches

    def _batch_index(self) -> int:
        trainer = self.module.trainer
        if trainer.training:
            loop: Any = trainer.fit_loop.epoch_loop
        elif trainer.state.fn == TrainerFn.FITTING:
            loop = trainer.fit_loop.epoch_loop.val_loop
        else:
            loop = (
                trainer.predict_loop
                if trainer.predicting
                else trainer.test_loop
                if trainer.testing
                else trainer.validate_loop
            )
        return int(loop.batch_progress.current.ready) - 1

    def _scales(self, microbatches: list[Microbatch]) -> list[float | Tensor]:
        trainer, replicas = self.module.trainer, self.pipeline.topology.replicas
        if self.pipeline.options.loss_reduction == "sum":
            shares = [float(microbatch.weight > 0) for microbatch in microbatches]
        else:
            total = replicas.reduce_object(sum(each.weight for each in microbatches), add, what="the batch's size")
            shares = [microbatch.weight / (total or 1) for microbatch in microbatches]
        scale = loss_scale(trainer.precision_plugin, self.pipeline.topology.device)
        return [share and share / trainer.accumulate_grad_batches * scale for share in shares]

    def _prepare(self, kind: tuple, job: Job) -> None:
        pipeline, trainer = self.pipeline, self.module.trainer
        if pipeline.is_prepared(kind):
            return
        if trainer.state.fn == TrainerFn.FITTING:
            replan = trainer.training
        else:
            # Replicas may predict different numbers of batches, even none, so they cannot plan together.
            is_settled = pipeline.plan is not None or (
                pipeline.placement.was_split and not pipeline.options.split_points
            )
            replan = not is_settled and not (trainer.predicting and pipeline.topology.replicas.size > 1)
        pipeline.prepare(kind, job, self._isolated, trainer.optimizers if replan else None)
        if replan and pipeline.plan is not None:
            tensors, topology = pipeline.placement.weights.tensors, pipeline.topology
            sizes = topology.replicas.size, topology.tensor.size, len(job.inputs)
            rank_zero_info(describe_plan(pipeline.plan, tensors, *sizes))

    @contextmanager
    def _isolated(self, job: Job) -> Iterator[None]:
        with self._log.capture(lambda: job.current):
            yield

    def _run(self, kind: tuple, job: Job, microbatches: list[Microbatch], around: AbstractContextManager) -> Any:
        reduction = self.pipeline.options.loss_reduction
        with self._log.capture(lambda: job.current) as captured, around:
            outputs = self.pipeline.run(kind, job)
        if job.scales is not None and len({output is None for output in outputs}) > 1:
            raise PipeError("training_step returned None for some microbatches only. Return `loss * 0` to skip one.")
        captured.publish(microbatches, outputs, reduction)
        return merge_outputs(outputs, microbatches, reduction, self._batch_index())

    def _with_backward(self, output: Any, held_back: list[Tensor | None] | None) -> Any:
        """The output with a loss whose backward hands over the gradients, between Lightning's backward hooks."""
        loss, trainer = loss_of(output), self.module.trainer
        if not isinstance(loss, Tensor):
            return output
        expected = loss_scale(trainer.precision_plugin, self.pipeline.topology.device) / trainer.accumulate_grad_batches
        may_rescale = is_overridden("backward", self.module)

        def hand_over(gradient: Tensor) -> None:
            if may_rescale and not abs(float(gradient) / float(expected) - 1) < 0.01:
                raise PipeError(
                    "The module's `backward` scales the loss, but the pipeline has computed the gradients by then. "
                    "Scale the loss in training_step."
                )
            if held_back:
                self.updates.gradients.put(held_back)
                held_back.clear()

        loss = loss.detach().requires_grad_()
        loss.register_hook(hand_over)
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _copy_first_replicas_buffers(self) -> None:
        """As under DDP, so that running statistics do not drift apart."""
        replicas = self.pipeline.topology.replicas
        if replicas.size > 1:
            buffers = [
                local_of(buffer.data)
                for part in self.module.modules()
                for name, buffer in part.named_buffers(recurse=False)
                if not buffer.is_meta and name not in unsaved_buffers(part)
            ]
            copy_from(0, (buffer for buffer in buffers if 0 not in buffer.stride()), replicas)

    def _warn_of_batch_norm(self, microbatches: int) -> None:
        norms = [name for name, part in self.module.named_modules() if isinstance(part, _BATCH_NORMS) and part.training]
        if norms and microbatches > 1:
            rank_zero_warn(
                f"Batch norm (`{norms[0]}`) sees one of {microbatches} microbatches at a time, as under gradient "
                "accumulation. Fewer microbatches give it more rows."
            )
