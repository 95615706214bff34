"""Runs `training_step` and the other step hooks through the pipeline, and returns what the Trainer expects of them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_pipe.batch.splitting import guess_rows
from lightning_pipe.compat.internals import unsaved_buffers
from lightning_pipe.compat.lightning import LightningModule, TrainerFn, rank_zero_info, rank_zero_warn
from lightning_pipe.optim.sizes import sizes_of
from lightning_pipe.options import Options
from lightning_pipe.plan.memory import Sizes
from lightning_pipe.plan.report import describe_plan
from lightning_pipe.randomness import derive_seed
from lightning_pipe.runtime.orders import describe_idling
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.runtime.planning import Decision
from lightning_pipe.trainer.mesh import follow_replaced_weights
from lightning_pipe.trainer.steps.calling import StepCall
from lightning_pipe.trainer.steps.manual import Manual
from lightning_pipe.trainer.steps.metrics import BatchMetrics
from lightning_pipe.trainer.steps.parts import Parts
from lightning_pipe.trainer.steps.replicas import shares_of
from lightning_pipe.trainer.steps.window import Window
from lightning_pipe.trainer.updates.handing import Handover, OverriddenHooks
from lightning_pipe.trainer.updates.stepping import Updates
from lightning_pipe.trainer.updates.training import BatchGradients
from lightning_pipe.weights.shards import copy_from, local_of


class Steps:
    """Runs the user's step hooks through the pipeline, during one `fit`, `validate`, `test` or `predict`."""

    def __init__(self, module: LightningModule, pipeline: Pipeline, seed: int) -> None:
        self.module, self.pipeline, self.seed = module, pipeline, seed
        self.updates = Updates(module, pipeline)
        self.manual = Manual(module, pipeline, self.updates)
        self.window = Window(module.trainer, pipeline)
        self._most_rows: int | None = 0  # of the training batches before the first update, and None after it
        self._overridden = OverriddenHooks(module)
        self.metrics, self._parts = BatchMetrics(module, pipeline.topology.replicas), Parts(module, pipeline)
        self._printed: set[tuple[Hashable, str]] = set()
        pipeline.optimizers = lambda: module.trainer.optimizers
        pipeline.on_plan, pipeline.tell = self._describe, self._print_once
        trainer = module.trainer
        if trainer.state.fn == TrainerFn.FITTING:
            pipeline.plans_for_training = True
        elif (
            pipeline.plan is None
            and pipeline.ranks > 1
            and not (pipeline.placement.was_split and not pipeline.options.split_points)
        ):
            # Replicas may predict different numbers of batches, even none, so they cannot plan together.
            is_apart = trainer.state.fn == TrainerFn.PREDICTING and pipeline.topology.replicas.size > 1
            pipeline.plans_for_training = None if is_apart else False

    def adopt_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self.updates.adopt(optimizers)
        self.pipeline.tuning.planner.sizes = self._sizes

    def _sizes(self, options: Options) -> Sizes:
        planner, trainer = self.pipeline.tuning.planner, self.module.trainer
        sizes = sizes_of(planner.placement, trainer.optimizers, options, planner.replicas, planner.device)
        return replace(sizes, accumulates=trainer.accumulate_grad_batches > 1)

    def follow_changes(self) -> None:
        """Assign ranks to the weights that a hook has added to the module or replaced, and keep the rest of the plan.

        Collective over all ranks.
        """
        if self.pipeline.placement.members.has_changed:
            self.updates.gather_weights()
            if self.pipeline.placement.follow_changes():
                self.pipeline.forget_model()
                self.pipeline.tuning.keep_plan()
                follow_replaced_weights(self.module.trainer.optimizers)

    def evaluate(self, hook: str, batch: Any, *rest: Any) -> Any:
        self.updates.gather_weights()
        return self._call(self._step_call(hook, rest), hook, batch, None, [])

    def train(self, batch: Any, *rest: Any) -> Any:
        self.updates.gather_weights()
        rows = guess_rows(batch)
        fractions = self._row_fractions(rows)
        if self.module.automatic_optimization:
            output = self._train_automatically(batch, rest, rows, fractions)
        else:
            fraction = fractions[self.pipeline.topology.replicas.rank]
            gradients = BatchGradients(self.module, self.pipeline, self.updates, fraction, None)
            with self.manual.optimizing(gradients):
                call = self._step_call("training_step", rest)
                output = self._call(call, "training_step", batch, gradients, fractions)
        if not self.updates.accumulating:
            self._copy_first_replicas_buffers()
        self._warn_if_idle(rows)
        return output

    def _train_automatically(self, batch: Any, rest: tuple, rows: int, fractions: list[float]) -> Any:
        trainer, updates, window = self.module.trainer, self.updates, self.window
        opens_window = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0
        if opens_window or updates.window_has_weight_hooks is None:  # a run may resume within a window
            updates.open_window()
        handover = Handover(self.module, updates, self._overridden.now(), opens_window)
        can_join = (
            window.is_possible and not handover.has_gradient_hooks and not self._parts.are_wanted("training_step")
        )
        self.pipeline.tuning.planner.window = trainer.accumulate_grad_batches if can_join else 1
        if opens_window and not handover.keeps_separate:
            self._change_plan_if_slow()
        fraction = fractions[self.pipeline.topology.replicas.rank]
        gradients = BatchGradients(self.module, self.pipeline, updates, fraction, handover)
        gradients.may_wait = can_join and window.admits(rows, updates.accumulating)
        call = self._step_call("training_step", rest)
        output = self._call(call, "training_step", batch, gradients, fractions)
        window.end_step(updates.accumulating)
        if not self.pipeline.waiting:
            return handover.attached(output) if call.is_differentiable else output  # `backward` raises, as it should
        handover.postpone()
        return output

    def _warn_if_idle(self, rows: int) -> None:
        if self._most_rows is None:
            return
        pipeline, self._most_rows = self.pipeline, max(self._most_rows, rows)
        if not self.updates.accumulating:
            counts = pipeline.topology.pipeline.size, pipeline.most_microbatches, self._most_rows, pipeline.microbatches
            if text := describe_idling(*counts, self.module.trainer.accumulate_grad_batches):
                rank_zero_warn(text)
            self._most_rows = None

    def _step_call(self, hook: str, rest: tuple) -> StepCall:
        trainer, replica = self.module.trainer, self.pipeline.topology.replicas.rank
        moment = hook, trainer.current_epoch, trainer.global_step, self._batch_index(), *rest[1:]
        return StepCall(self.module, self.pipeline, self.metrics, hook, rest, derive_seed(self.seed, *moment, replica))

    def _call(
        self, call: StepCall, hook: str, batch: Any, gradients: BatchGradients | None, fractions: list[float]
    ) -> Any:
        if self._parts.are_wanted(hook):
            return call.on_parts(batch, gradients, self._parts)
        # What a metric gives for a batch must be merged before the next batch updates it.
        is_in_window = gradients is not None and not gradients.is_manual and self.metrics.is_empty
        return call.on_batch(batch, gradients, fractions, self.window.unpublished if is_in_window else None)

    def _row_fractions(self, rows: int) -> list[float]:
        """Each replica's fraction of all replicas' rows in this batch, by which its gradients are weighted.

        All are 1 if batches are cut into parts, which are weighted separately.
        """
        replicas = self.pipeline.topology.replicas
        if replicas.size == 1 or self._parts.are_wanted("training_step"):
            return [1.0] * replicas.size
        return shares_of(replicas.all_gather_object(max(rows, 1), what="the batch's size"))

    def _change_plan_if_slow(self) -> None:
        trainer, tuning = self.module.trainer, self.pipeline.tuning
        has_times = tuning.has_times
        if trainer.accumulate_grad_batches > 1:  # one replica may have had fewer and longer schedules
            has_times = all(self.pipeline.topology.replicas.distinct(has_times, what="the timed steps"))
        if has_times:
            steps = math.inf if (total := trainer.estimated_stepping_batches) < 0 else total - trainer.global_step
            if tuning.finds_better_plan(steps):
                rank_zero_info("The first steps were timed, and another plan is faster.")
                self.updates.gradients.take()
                self.pipeline.plans_for_training = True

    def _batch_index(self) -> int:
        trainer = self.module.trainer
        if trainer.training:
            loop: Any = trainer.fit_loop.epoch_loop
        elif trainer.state.fn == TrainerFn.FITTING:
            loop = trainer.fit_loop.epoch_loop.val_loop
        elif trainer.predicting:
            loop = trainer.predict_loop
        else:
            loop = trainer.test_loop if trainer.testing else trainer.validate_loop
        return int(loop.batch_progress.current.ready) - 1

    def _describe(self, decision: Decision, is_training: bool) -> None:
        pipeline, topology = self.pipeline, self.pipeline.topology
        if (plan := pipeline.plan) is None:
            return
        sizes = topology.replicas.size, topology.tensor.size, decision.microbatches
        rank_zero_info(describe_plan(plan, pipeline.placement.weights.tensors, *sizes))
        if (used := len(set(plan.layout.placement))) < pipeline.ranks:
            rank_zero_warn(
                f"The step calls only {used} part(s) of the model, so {pipeline.ranks - used} of {pipeline.ranks} "
                f"pipeline ranks stay idle. Set pipeline_parallel_size={used} to make replicas of them."
            )
        if is_training and (memory := pipeline.tuning.describe_memory()):
            rank_zero_info(memory)

    def _print_once(self, kind: Hashable, text: str) -> None:
        """Print a notice on rank 0, such as why a step runs in a slow order, once for each `kind` of step.

        `kind` is the step hook's name, perhaps with a loader's index.
        """
        if (key := (kind, text.partition(": ")[0])) not in self._printed:  # the details may have sizes
            self._printed.add(key)
            rank_zero_info(f"`{kind[0] if isinstance(kind, tuple) else kind}` {text}.")

    def _copy_first_replicas_buffers(self) -> None:
        """Broadcast the first replica's buffers to the others, as DDP does, so that running statistics stay equal."""
        replicas = self.pipeline.topology.replicas
        if replicas.size > 1:
            buffers = [
                local_of(buffer.data)
                for part in self.module.modules()
                for name, buffer in part.named_buffers(recurse=False)
                if not buffer.is_meta and name not in unsaved_buffers(part)
            ]
            copy_from(0, (buffer for buffer in buffers if 0 not in buffer.stride()), replicas)
