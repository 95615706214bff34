"""Turns one call of a step hook into a pipelined batch, and its results into what the Trainer expects."""

import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_pipe.batch.microbatch import Microbatch, Uncuttable, split_batch, weighed
from lightning_pipe.batch.outputs import merge_outputs
from lightning_pipe.compat.internals import has_backward_hooks, unsaved_buffers
from lightning_pipe.compat.lightning import (
    LightningModule,
    TrainerFn,
    is_param_in_hook_signature,
    rank_zero_info,
    rank_zero_warn,
)
from lightning_pipe.engine.job import Job, Tracer
from lightning_pipe.engine.notes import share_notes
from lightning_pipe.engine.pipeline import Pipeline
from lightning_pipe.engine.recompute import choose_recomputed
from lightning_pipe.errors import PipeError
from lightning_pipe.optim.sizes import sizes_of
from lightning_pipe.options import Options
from lightning_pipe.plan.memory import Sizes
from lightning_pipe.plan.report import describe_plan
from lightning_pipe.replay.randomness import derive_seed
from lightning_pipe.rows.iterators import peeking
from lightning_pipe.rows.kept import Kept
from lightning_pipe.rows.replicas import Counts
from lightning_pipe.rows.steady import BATCH_NORMS
from lightning_pipe.rows.witness import Outlet
from lightning_pipe.trainer.mesh import follow_replaced_weights
from lightning_pipe.trainer.steps.alike import share_generators
from lightning_pipe.trainer.steps.logging import CapturedLogs, StepLog
from lightning_pipe.trainer.steps.manual import Manual, reading_steps
from lightning_pipe.trainer.steps.skipping import SKIPPED
from lightning_pipe.trainer.steps.surroundings import Surroundings
from lightning_pipe.trainer.steps.window import Windows
from lightning_pipe.trainer.updates.handing import Handover, OverriddenHooks
from lightning_pipe.trainer.updates.loss_scale import loss_scale
from lightning_pipe.trainer.updates.stepping import Updates
from lightning_pipe.ways.errands import warn_of_trial
from lightning_pipe.ways.once import Once
from lightning_pipe.ways.way import Way
from lightning_pipe.ways.work import Surround, Turn, Work, screened
from lightning_pipe.weights.shards import copy_from, local_of

_TRAINING = ("training_step",)
_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


class Steps:
    """The steps of one `fit`, `validate`, `test` or `predict` call."""

    def __init__(self, module: LightningModule, pipeline: Pipeline, seed: int) -> None:
        self.module, self.pipeline, self.seed = module, pipeline, seed
        self.tracer = Tracer()
        self.updates = Updates(module, pipeline)
        self._log = StepLog(module, pipeline.topology.replicas)
        self._recomputed = choose_recomputed(module, pipeline.options.recomputed)
        self._surroundings = Surroundings(module)
        self._ways: dict[tuple, Way] = {}
        self.manual = Manual(module, pipeline, self.updates)
        self.windows = Windows(module, pipeline, self._surroundings.of_steps_and_data)
        self._reading_hooks = {
            hook for hook in _CONTEXTS if is_param_in_hook_signature(getattr(module, hook), "dataloader_iter", True)
        }
        self._overridden = OverriddenHooks(module)
        self._has_trained = False

    def adopt_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self.updates.adopt(optimizers)
        self.pipeline.tuning.planner.sizes = self._sizes

    def _sizes(self, options: Options) -> Sizes:
        planner, trainer = self.pipeline.tuning.planner, self.module.trainer
        sizes = sizes_of(planner.placement, trainer.optimizers, options, planner.replicas, planner.device)
        return replace(sizes, accumulates=trainer.accumulate_grad_batches > 1)

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        return self.updates.stepping(optimizer)

    def accumulating_gradients(self) -> AbstractContextManager[None]:
        return self.updates.accumulating_gradients()

    def gradient_norm(self, norm_type: float = 2.0) -> Tensor:
        return self.updates.gradient_norm(norm_type)

    def close(self) -> None:
        self.windows.close()
        self.pipeline.close()
        self.updates.close()

    def follow_changes(self) -> None:
        """Collective over the world, if a hook has changed the module. What has been planned stays where it is."""
        if self.pipeline.placement.members.has_changed:
            self.updates.gather_weights()
            if self.pipeline.placement.follow_changes():
                self.pipeline.courses.clear()
                self.pipeline.tuning.keep_plan()
                self._ways.clear()
                self._recomputed = choose_recomputed(self.module, self.pipeline.options.recomputed)
                follow_replaced_weights(self.module.trainer.optimizers)

    def evaluate(self, hook: str, batch: Any, *rest: Any) -> Any:
        kind, work = (hook, *rest[1:]), self._work(hook, batch, rest)
        self.updates.gather_weights()
        way, is_predicting = self._way(kind, work), self.module.trainer.predicting
        return self._run(way, way.begin(work, _as_they_are if is_predicting else partial(weighed, self.module)))

    def rehearse(self, batch: Any, *rest: Any) -> Way:
        """Prepare for training on this batch, and stop short of it."""
        return self._way(_TRAINING, self._training_work(batch, rest))

    def train(self, batch: Any, *rest: Any) -> Any:
        self.updates.gather_weights()
        output = self._train(batch, rest) if self.module.automatic_optimization else self._train_by_hand(batch, rest)
        if not self.updates.accumulating:
            self._copy_first_replicas_buffers()
        self.windows.after_step(self.updates.accumulating)
        may_skip = self.module.automatic_optimization and self.pipeline.topology.replicas.size == 1
        return SKIPPED if output is None and may_skip else output

    def _train(self, batch: Any, rest: tuple) -> Any:
        trainer, windows, way = self.module.trainer, self.windows, self._ways.get(_TRAINING)
        opens_window = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0
        if opens_window:
            self.updates.open_window()
        handover = Handover(self.module, self.updates, self._overridden.now(), opens_window)
        if opens_window and not handover.is_apart:
            self._change_plan_if_slow()
        if way is not None and not opens_window:
            windows.go_on(way)

        def work_for(batch: Any, ahead: int) -> Work:
            return replace(self._training_work(batch, rest, ahead), undo=handover.undo)

        if way is not None and not opens_window and (turn := windows.take_turn()) is not None:
            output = self._run(way, turn)
            with handover.computing(lambda: False):  # which sums the gradients at the window's end
                pass
            return handover.attached(output)
        work = work_for(batch, 0)
        way = self._way(_TRAINING, work)
        with handover.computing(self.pipeline.is_in_last_backward):
            if opens_window:
                obstacle = "a hook has a say in the gradients of each batch" if handover.is_apart else None
                windows.open(way, batch, work_for, obstacle)
            turn = windows.take_turn()
            with windows.stepping(), nullcontext() if turn else self.pipeline.tuning.applied(work.job):
                turn = turn or way.begin(work, _as_they_are)
                with self._log.capture(lambda: turn.job.current) as captured:
                    outputs = turn.run()
            if way.exchanges_counts and work.counts is not None:
                work.counts.exchange()
        if len({output is None for output in outputs}) > 1:
            raise PipeError("training_step returned None for some microbatches only. Return `loss * 0` to skip one.")
        return handover.attached(self._published(way, turn, captured, outputs))

    def _change_plan_if_slow(self) -> None:
        trainer, tuning = self.module.trainer, self.pipeline.tuning
        if tuning.has_times:
            steps = math.inf if (total := trainer.estimated_stepping_batches) < 0 else total - trainer.global_step
            if tuning.finds_better_plan(steps):
                rank_zero_info("The first steps were timed, and another plan is faster.")
                self.updates.gradients.take()
                self.windows.close()
                self.pipeline.courses.clear()
                self._has_trained = False

    def _train_by_hand(self, batch: Any, rest: tuple) -> Any:
        work = self._training_work(batch, rest)
        way = self._way(_TRAINING, work)
        assert work.scales is not None
        [share] = work.scales(work.cut(work.batch, 1))
        with self.manual.optimizing(share), self.pipeline.tuning.applied(work.job):
            return self._run(way, way.begin(replace(work, scales=None, sees_one_model=True), _as_they_are))

    def _training_work(self, batch: Any, rest: tuple, ahead: int = 0) -> Work:
        work = self._work("training_step", batch, tuple(each + ahead for each in rest), ahead)
        work.job.recomputed, work.job.reentrant = self._recomputed, self.pipeline.options.reentrant
        work.job.window = self.module.trainer.accumulate_grad_batches
        if not self.module.automatic_optimization:
            work.rehearsals = self.manual.rehearsals(next(iter(work.rehearsals), work.job.step))
        self._weigh(work)
        return work

    def _work(self, hook: str, batch: Any, rest: tuple, ahead: int = 0) -> Work:
        trainer, topology = self.module.trainer, self.pipeline.topology
        method = getattr(self.module, hook)
        moment = (hook, trainer.current_epoch, trainer.global_step, self._batch_index() + ahead, *rest[1:])
        precision = getattr(trainer.precision_plugin, _CONTEXTS[hook])
        code = getattr(inspect.unwrap(method), "__code__", None)
        work = Work(
            Job(lambda data: method(data, *rest), [], [], precision, tracer=self.tracer),
            batch,
            partial(split_batch, self.module),
            self.pipeline.microbatches,
            partial(derive_seed, self.seed, *moment, topology.replicas.rank),
            self._surround(self._log.outlets()),
            code and (code, -1),
        )
        work.job.holders = work.surround.holders
        if hook in self._reading_hooks:
            work.batch, work.job.step, rehearsal = reading_steps(work.job.step, batch)
            work.rehearsals = [rehearsal]
        else:
            work.is_batch_read_later = self._surroundings.hook_uses_batch(hook, "end")
        return work

    def _surround(self, outlets: Sequence[Outlet]) -> Surround:
        surround = self._surroundings.now(outlets)
        surround.may_halt_alone, surround.is_lenient = self.pipeline.topology.tensor.size == 1, self._is_lenient()
        return surround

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

    def _weigh(self, work: Work) -> None:
        """Give a training batch its scales, by its share of all replicas' batches."""
        trainer, options, replicas = self.module.trainer, self.pipeline.options, self.pipeline.topology.replicas
        believes = options.rows_meet_in != "batch"
        has_weights = believes and callable(getattr(self.module, "microbatch_weight", None))
        is_summed = believes and options.loss_reduction == "sum"
        if has_weights:
            work.cut = lambda batch, count: weighed(self.module, split_batch(self.module, batch, count))
        sizes = [(0, 0.0)]
        if replicas.size > 1:
            try:
                parts = work.microbatches()
            except Uncuttable:
                parts = work.cut(work.batch, 1)
            own = sum(each.rows for each in parts), sum(each.weight for each in parts)
            sizes = replicas.all_gather_object(own, what="the batch's size")
        scale: float | Tensor = 1 / trainer.accumulate_grad_batches
        if self.module.automatic_optimization:  # otherwise `manual_backward` scales the loss
            scale *= loss_scale(trainer.precision_plugin, self.pipeline.topology.device)

        def scales(microbatches: Sequence[Microbatch]) -> list[float | Tensor]:
            if is_summed:
                return [scale if each.weight > 0 else 0.0 for each in microbatches]
            total = sum(weight for _, weight in sizes) or sum(each.weight for each in microbatches) or 1
            return [each.weight and each.weight / total * scale for each in microbatches]

        counts = Counts(replicas, [rows for rows, _ in sizes])
        work.scales, work.counts = scales, None if has_weights or is_summed else counts

    def _way(self, kind: tuple, work: Work) -> Way:
        pipeline, trainer = self.pipeline, self.module.trainer
        # So that the loss in validation is the one that is trained on.
        work.stands_alone = kind != _TRAINING and _TRAINING in self._ways and self._ways[_TRAINING].stands_alone
        if (way := self._ways.get(kind)) is not None and not way.is_outdated:
            return way
        if trainer.state.fn == TrainerFn.FITTING:
            replan = trainer.training and not self._has_trained
            self._has_trained |= trainer.training
        else:
            # Replicas may predict different numbers of batches, even none, so they cannot plan together.
            is_settled = pipeline.plan is not None or (
                pipeline.placement.was_split and not pipeline.options.split_points
            )
            replan = not is_settled and not (trainer.predicting and pipeline.topology.replicas.size > 1)
        self._surroundings.look_at_submodules()
        work.surround = self._surround(work.surround.outlets)
        work.job.holders = work.surround.holders
        share_generators([*self.module.modules(), *work.surround.holders], pipeline.topology)
        isolate, is_manual = (
            partial(self._isolated, work.surround),
            kind == _TRAINING and not self.module.automatic_optimization,
        )
        way = (
            Once(pipeline, kind, isolate, False)
            if work.rehearsals
            else Way(pipeline, kind, isolate, self._is_lenient())
        )
        self._ways[kind] = way
        with self.manual.rehearsing() if is_manual else nullcontext():
            microbatches = way.microbatches = way.prepare(work, trainer.optimizers if replan else None)
        if way.lacks_plan:
            self._has_trained = False
            return way
        if replan and trainer.training and pipeline.tuning.must_plan_again(way.holds_all, microbatches):
            del self._ways[kind]
            self._has_trained, work.count = False, pipeline.microbatches
            return self._way(kind, work)
        if replan and pipeline.plan is not None:
            tensors, topology = pipeline.placement.weights.tensors, pipeline.topology
            sizes = topology.replicas.size, topology.tensor.size, microbatches
            rank_zero_info(describe_plan(pipeline.plan, tensors, *sizes))
            if (used := len(set(pipeline.plan.layout.placement))) < pipeline.ranks:
                rank_zero_warn(
                    f"The step calls only {used} part(s) of the model, so {pipeline.ranks - used} of {pipeline.ranks} "
                    f"pipeline ranks stay idle. Set pipeline_parallel_size={used} to make replicas of them."
                )
            if trainer.training and (memory := pipeline.tuning.describe_memory()):
                rank_zero_info(memory)
        if trainer.training:
            self._warn_of_batch_norm(microbatches)
            self._warn_of_backward_hooks(microbatches)
        return way

    def _is_lenient(self) -> bool:
        """Whether rows that meet may do so within each microbatch."""
        options = self.pipeline.options
        if options.rows_meet_in != "auto":
            return options.rows_meet_in == "microbatch"
        has_methods = any(callable(getattr(self.module, name, None)) for name in ("split_batch", "microbatch_weight"))
        return has_methods or options.microbatches is not None or options.loss_reduction == "sum"

    @contextmanager
    def _isolated(self, surround: Surround, job: Job) -> Iterator[None]:
        def skip(reason: str) -> bool:
            if not surround.skips_in_probe:
                warn_of_trial(reason)
            return surround.skips_in_probe

        with (
            self._log.capture(lambda: job.current),
            screened(surround, lambda _: True, skip),
            peeking(surround.iterators, lambda: job.current, job.seeds[0], self.pipeline.topology.device),
        ):
            kept = Kept([self.module, *surround.holders], None, ())
            try:
                yield
            finally:
                kept.undo_strays()

    def _run(self, way: Way, turn: Turn) -> Any:
        with self._log.capture(lambda: turn.job.current) as captured:
            outputs = turn.run()
        return self._published(way, turn, captured, outputs)

    def _published(self, way: Way, turn: Turn, captured: CapturedLogs, outputs: list[Any]) -> Any:
        while way.news:
            rank_zero_info(f"{way.name}: {way.news.pop(0)}")
        share_notes(way.notes, self.pipeline.placement)
        reduction = self.pipeline.options.loss_reduction
        captured.publish(turn.microbatches, outputs, reduction)
        return merge_outputs(outputs, turn.microbatches, reduction, way.constants)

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
        norms = [name for name, part in self.module.named_modules() if isinstance(part, BATCH_NORMS) and part.training]
        if norms and microbatches > 1:
            rank_zero_warn(
                f"Batch norm (`{norms[0]}`) sees one of {microbatches} microbatches at a time, as under gradient "
                "accumulation. Fewer microbatches give it more rows."
            )

    def _warn_of_backward_hooks(self, microbatches: int) -> None:
        name = next((name for name, part in self.module.named_modules() if has_backward_hooks(part)), None)
        if name is not None and (microbatches > 1 or self.pipeline.ranks > 1):
            warnings.warn(
                f"The backward hook of `{name}` sees one of {microbatches} microbatches at a time, and only on the "
                "rank that runs the module. For the batch's gradient, call `register_hook` on the tensor in the step.",
                stacklevel=1,
            )


def _as_they_are(microbatches: list[Microbatch]) -> list[Microbatch]:
    return microbatches
