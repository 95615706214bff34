"""Manages a run's gradients and optimizer steps: their reduction over ranks, gradient hooks, sharding and clipping."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import or_

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pipe import gradient_hooks
from lightning_pipe.comm.script_ranks import as_replica
from lightning_pipe.compat.lightning import LightningModule, MixedPrecision, every, rank_zero_warn
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.graph.weights import Weights
from lightning_pipe.optim.casts import SharedCasts
from lightning_pipe.optim.gradients import Gradients
from lightning_pipe.optim.local_params import LocalParams
from lightning_pipe.optim.one_bit import OneBitAdam
from lightning_pipe.optim.optimizer_shards import OptimizerShard, choose_shards
from lightning_pipe.optim.sharded_weights import ShardedWeights, leave_shards
from lightning_pipe.optim.state import drop_remote_state, move_state, refuse_lost_state
from lightning_pipe.optim.whole_state import Sharding
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.trainer.updates import checks as update_checks
from lightning_pipe.trainer.updates.loss_scale import LossScale
from lightning_pipe.trainer.updates.norms import WholeModel
from lightning_pipe.trainer.updates.optimizers import Optimizers
from lightning_pipe.weights.optimizers import with_inner
from lightning_pipe.weights.shards import local_of


class Updates:
    """Reduces gradients over the ranks and wraps the optimizer's step, for one run of the Trainer.

    The planner moves weights in the first training step, so whatever depends on their ranks is built on demand.
    """

    def __init__(self, module: LightningModule, pipeline: Pipeline) -> None:
        self._module, self._pipeline, self._topology = module, pipeline, pipeline.topology
        self._options = update_checks.checked(pipeline.options.update, self._topology.replicas.size)
        self.loss_scale = LossScale(self._options, self._topology.device)
        self.accumulating = False  # no optimizer step follows this batch
        # On any rank, when this window of accumulation opened. None before the run's first step.
        self.window_has_weight_hooks: bool | None = None
        self._is_summed, self._is_in_step = True, False
        self._has_summed_ties = True
        self._gradients: Gradients | None = None
        self._resting: ShardedWeights | None = None
        self._widened: list[Tensor] = []
        self._local_params: list[LocalParams] = []
        self._one_bit: list[OneBitAdam] = []
        self._casts = SharedCasts(self._topology.device)
        self.optimizers = Optimizers(module.trainer, pipeline.placement, self._sharding_of)

    def adopt(self, optimizers: Sequence[Optimizer]) -> None:
        module, options, topology = self._module, self._options, self._topology
        update_checks.warn_of_idle_options(options, module)
        if self.shards_parameters and not module.automatic_optimization:
            raise PipeConfigError(
                f"Got sharding='parameters', but {type(module).__name__} sets automatic_optimization=False, and so may "
                "need whole weights between its updates. Use sharding='optimizer'."
            )
        self._local_params = []
        self._one_bit = [each for each in optimizers if isinstance(each, OneBitAdam) and topology.replicas.size > 1]
        for each in self._one_bit:
            update_checks.check_one_bit(options)
            each.replicas = topology.replicas
        for optimizer in optimizers:
            had_state, elsewhere = drop_remote_state(optimizer), set()
            elementwise = update_checks.is_elementwise(
                optimizer, module, options, topology.pipeline.size, topology.tensor.size, topology.device
            )
            if update_checks.reason_for_local_params(options, topology.tensor.size):
                self._local_params.append(LocalParams(optimizer, topology, self._shards(elementwise)))
                elsewhere = {key for key, shard in self._local_params[-1].shards().items() if not shard.is_here}
            refuse_lost_state(optimizer, module, had_state, elsewhere, topology.world)
            move_state(optimizer, torch.device("cpu") if options.offload_optimizer else topology.device)
        self.optimizers.listen()
        self.optimizers.follow()

    def _sharding_of(self, optimizer: Optimizer) -> Sharding:
        local_params = self.local_params_of(optimizer)
        if local_params is None or local_params.optimizer.state is not optimizer.state:
            return Sharding()
        return Sharding(local_params.shards(), self._options.sharding != "none")

    def _shards(self, elementwise: bool) -> Callable[[], dict[int, OptimizerShard]]:
        known: tuple[Weights | None, dict[int, OptimizerShard]] = None, {}

        def current() -> dict[int, OptimizerShard]:
            nonlocal known
            if known[0] is not (weights := self._pipeline.placement.weights):
                known = weights, choose_shards(_parameters(weights), self._topology, self._options, elementwise)
            return known[1]

        return current

    def local_params_of(self, optimizer: Optimizer) -> LocalParams | None:
        """The shards or master weights that the optimizer steps on, even if a callback has since wrapped it."""
        nested = with_inner([optimizer])
        return next((each for each in self._local_params if each.optimizer in nested), None)

    @property
    def gradients(self) -> Gradients:
        """The object that holds this rank's gradients and reduces them over replicas and tied weights.

        All ranks rebuild it together after weights have moved.
        """
        placement, plan = self._pipeline.placement, self._pipeline.plan
        weights = placement.weights
        if self._gradients is None or self._gradients.weights is not weights:
            for local_params in self._local_params:
                local_params.shards()  # while the weights are whole
            self.optimizers.refuse_stranded_state()
            if self._options.sharding == "parameters":
                # Metrics read their networks outside the step.
                self._resting = ShardedWeights(weights.tensors, placement.pinned, self._topology)
            order = [name for pieces in (plan.stages if plan else []) for piece in pieces for name in piece.weights]
            order = [name for name in order if name in weights.tensors]
            scattered = self._resting.cuts if self._resting else {}
            unsummed = self._unsummed if self._one_bit else None
            self._gradients = Gradients(weights, self._topology, order, self._options, scattered, unsummed)
            self._widen(self._gradients.held)
        return self._gradients

    def _unsummed(self) -> set[int]:
        """The ids of the weights whose gradients are not summed over replicas, since 1-bit Adam is past its warm-up.

        It sends their compressed momentum instead. Collective over the tensor ranks.
        """
        weights = self._pipeline.placement.weights
        own = {weights.names[id(weight)] for each in self._one_bit for weight in each.frozen()}
        names = self._topology.tensor.reduce_object(own, or_, what="the weights whose warm-up is over")
        return {id(weights.tensors[name]) for name in names}

    def _widen(self, held: list[Tensor]) -> None:
        """Make these weights accumulate gradients in the wider `gradient_dtype`, such as float32 for bf16 weights."""
        if (dtype := update_checks.gradient_dtype_of(self._options)) is not None:
            self._widened = [each for each in held if each.is_floating_point() and each.itemsize < dtype.itemsize]
            for weight in self._widened:
                _set_gradient_dtype(weight, dtype)

    @property
    def is_resting(self) -> bool:
        return self._resting is not None and self._resting.is_resting

    def closed(self) -> AbstractContextManager[None]:
        """A context in which gradients and optimizers see only this rank's weights, even within a hook of the script.

        It closes the weight store, which gives hooks the other ranks' weights, and restores it afterwards.
        """
        return self._pipeline.closed(lambda: self.is_resting)

    def gather_weights(self) -> None:
        """Under `sharding="parameters"`, all-gather the weights from the replicas' shards. Collective.

        They stay whole until the last backward pass before the next optimizer step has ended.
        """
        if self._resting is not None:
            self._resting.gather()

    @contextmanager
    def computing(self, is_last_microbatch: Callable[[], bool], sums_later: bool) -> Iterator[None]:
        """A context around a batch's backward passes, which reduces gradients over ranks if an optimizer step follows.

        The reduction starts once `is_last_microbatch()` is true. `sums_later` leaves it to Lightning's backward call,
        since a hook may still scale the gradients.
        """
        self.undo_tie_sums()
        self._is_summed, self._is_in_step = sums_later or not self.accumulating, True
        self._has_summed_ties = self._is_summed
        is_whole_window = self._module.trainer.accumulate_grad_batches == 1
        hooked = self._hooked(sums_later or is_whole_window)
        try:
            with (
                gradient_hooks.silenced(hooked),
                nullcontext() if self.accumulating or sums_later else self.gradients.reducing(is_last_microbatch),
                self.sharing_casts(),
            ):
                yield
        finally:
            self._is_in_step = False
        if is_whole_window and not sums_later:
            self._run_hooks(hooked, [])
        if self._resting is not None and not self.accumulating:
            self._resting.shard()

    def sum_ties(self) -> None:
        """Sum tied weights' gradients, for a hook within a window of accumulation. Collective over the pipeline."""
        if not (self._has_summed_ties or self._is_in_step or self._topology.closed or self._gradients is None):
            self._gradients.sum_ties()
            self._has_summed_ties = True

    def undo_tie_sums(self) -> None:
        """Prepare for more gradients within a window: what tied weights have now must enter the next sum only once."""
        if self._has_summed_ties:
            self.gradients.undo_ties()
        self._has_summed_ties = False

    def _complete(self) -> AbstractContextManager[None]:
        return nullcontext() if self._is_summed else self.gradients.summed(self._has_summed_ties)

    def sharing_casts(self) -> AbstractContextManager[None]:
        """A context in which autocast's 16-bit copies of a weight share one buffer across microbatches, to save memory.

        The cast itself is still made at each use.
        """
        is_mixed = isinstance(self._module.trainer.precision_plugin, every(MixedPrecision))
        return self._casts.of(self.gradients.held) if is_mixed and self._topology.pipeline.size > 1 else nullcontext()

    def _run_hooks(self, hooked: list[Tensor], earlier: Sequence[Tensor | None]) -> None:
        """Run the user's gradient hooks of the `hooked` weights once, on the gradients of the batch that has just run.

        Then add `earlier`, the gradients that previous batches had accumulated and that were set aside.
        """
        with as_replica(self._topology) if hooked else nullcontext(), gradient_hooks.firing(hooked) as changed:
            self.gradients.add(earlier)
        self.gradients.equalize(changed)

    def open_window(self) -> None:
        """At the start of an accumulation window, agree on whether any rank has gradient hooks on weights.

        Collective over the world, if batches are accumulated.
        """
        self.window_has_weight_hooks = False
        if self._module.trainer.accumulate_grad_batches > 1:
            own, world = (
                bool(gradient_hooks.hooked(_parameters(self._pipeline.placement.weights))),
                self._topology.world,
            )
            self.window_has_weight_hooks = world.reduce_object(own, or_, what="the window of accumulation")

    def _hooked(self, is_batchs_own: bool = True) -> list[Tensor]:
        """This rank's weights with gradient hooks, which must run once on a batch's gradient and not per microbatch.

        It raises if there are any and `is_batchs_own` is false, which says that this gradient is mixed with earlier
        batches'. Under `sharding="parameters"` it only warns, and returns none.
        """
        hooked = gradient_hooks.hooked(self.gradients.held)
        if hooked and self.shards_parameters:
            warnings.warn(
                "Under sharding='parameters', a hook on a weight's gradient gets each microbatch's part of it, which "
                "is right only if the hook is linear. Use sharding='optimizer', or change `.grad` in "
                "on_before_optimizer_step.",
                stacklevel=1,
            )
            return []
        if hooked and not is_batchs_own:
            raise PipeError(
                f"A hook on the gradient of `{self.gradients.weights.names[id(hooked[0])]}` was added within a window "
                "of accumulation, whose batches' gradients are not kept apart. Register it before the window's first "
                "step, as in on_train_start, or change `.grad` in on_before_optimizer_step."
            )
        return hooked

    @contextmanager
    def adding(self, factor: float | Tensor, only: Iterable[Tensor] | None = None) -> Iterator[None]:
        """A context around one `backward` call, whose gradients are multiplied by `factor` and summed over the ranks.

        They are then added to those that the weights already had. If `only` is given, other weights get none.
        """
        gradients, is_scaled = self.gradients, isinstance(factor, Tensor) or factor != 1
        wanted = None if only is None else set(map(id, only))
        hooked = self._hooked()
        earlier = gradients.take() if is_scaled or gradients.has_sums or wanted is not None or hooked else []
        with gradient_hooks.silenced(hooked), gradients.reducing(lambda: False):
            yield
            for weight in gradients.held if earlier else ():
                if wanted is not None and id(weight) not in wanted:
                    weight.grad = None
                elif is_scaled and weight.grad is not None:
                    local_of(weight.grad).mul_(factor)
        self._run_hooks(hooked, earlier)

    @property
    def shards_parameters(self) -> bool:
        return self._options.sharding == "parameters"

    def warn_of_zeroing(self) -> None:
        rank_zero_warn(
            "Under sharding='parameters', gradients are zeroed at the start of each window of accumulation, whatever "
            "`optimizer_zero_grad` does. If it is to keep them, use sharding='optimizer'."
        )

    @contextmanager
    def stepping_by_hand(self) -> Iterator[None]:
        """A context for manual optimization, in which clipping covers the whole model and optimizers step on shards."""
        self.gradients  # noqa: B018  # built while the weights still show where they are
        with ExitStack() as stack:
            stack.enter_context(self._whole_model().in_use())
            for local_params in self._local_params:
                stack.enter_context(local_params.in_use())
            yield

    def _whole_model(self) -> WholeModel:
        return WholeModel(self._topology, lambda: self.gradients, self._complete, self._is_local)

    def _is_local(self) -> bool:
        return not (self._pipeline.is_store_open or self._pipeline.is_capturing)

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        local_params, precision = self.local_params_of(optimizer), self._module.trainer.precision_plugin
        is_manual = not self._module.automatic_optimization
        with (
            nullcontext() if is_manual else self._whole_model().in_use(),
            self.loss_scale.shared(precision, lambda: self.gradients.spread_over),
            nullcontext() if is_manual or local_params is None else local_params.in_use(),
        ):
            yield
        self.optimizers.has_stepped = True

    @contextmanager
    def accumulating_gradients(self) -> Iterator[None]:
        self.accumulating = True
        try:
            with self._whole_model().in_use():
                yield
        finally:
            self.accumulating = False

    def gradient_norm(self, norm_type: float) -> Tensor:
        if self._is_in_step:
            raise PipeError("The gradients are not complete inside training_step. Use on_before_optimizer_step.")
        return self._whole_model().norm(norm_type)

    def close(self) -> None:
        """At a run's end, gather sharded weights, give gradients their weights' dtype again, and unpatch torch.

        After a failure the weights cannot be gathered from the other replicas, and stay shards.
        """
        self._casts.close()
        self.optimizers.close()
        for optimizer in self._one_bit:
            optimizer.replicas = None
        if self._topology.closed:
            leave_shards(self._module)
            return
        self.gather_weights()
        widened, self._widened = self._widened, []
        for weight in widened:
            _set_gradient_dtype(weight, weight.dtype)


def _parameters(weights: Weights) -> list[Tensor]:
    return [each for each in weights.tensors.values() if isinstance(each, nn.Parameter)]


def _set_gradient_dtype(weight: Tensor, dtype: torch.dtype) -> None:
    gradient, weight.grad = weight.grad, None
    weight.grad_dtype = dtype
    weight.grad = None if gradient is None else gradient.to(dtype)
