"""Tracks a run's optimizers, so that hooks can read all ranks' state and no weight moves without its state."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_pipe import gradient_hooks
from lightning_pipe.compat import internals
from lightning_pipe.compat.lightning import Trainer, TrainerFn
from lightning_pipe.errors import PipeError
from lightning_pipe.optim.state_sharing import enter_copies, shared_states
from lightning_pipe.optim.whole_state import Sharding
from lightning_pipe.weights.optimizers import has_only_state, is_torch_optimizer, weights_of, with_inner
from lightning_pipe.weights.placement import Placement


class Optimizers:
    """Registers a run's optimizers with the weight store, and tells the placement which weights must not move.

    `sharding_of(optimizer)` says how an optimizer's state is split over the ranks.
    """

    def __init__(self, trainer: Trainer, placement: Placement, sharding_of: Callable[[Optimizer], Sharding]) -> None:
        self._trainer, self._placement, self._sharding_of = trainer, placement, sharding_of
        self._store, self._topology = placement.members.store, placement.topology
        self._states = shared_states(self._store)
        self._listener: RemovableHandle | None = None
        self._is_sharded = False  # over the replicas
        self.has_stepped = False  # since the optimizers' copies were last entered in the store
        # A wrapper may copy the weights before it calls its closure, in which the first plan moves them.
        placement.find_anchored, placement.before_move = self._anchored, self._enter_copies

    def listen(self) -> None:
        """Register a global hook on `optimizer.step`, to find optimizers that the script steps without the Trainer.

        Their state cannot move between ranks, so a new plan must leave their weights where they are.
        """
        if self._listener is None and self._topology.pipeline.size > 1:
            self._listener = register_optimizer_step_pre_hook(self._note_step)

    def close(self) -> None:
        if self._listener is not None:
            self._listener.remove()

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._store.is_open:  # or else its state is made of copies, which move with their weights
            self._states.stepped.add(optimizer)

    def follow(self) -> None:
        """Register the Trainer's current optimizers with the weight store, so hooks can read other ranks' state.

        It is called before each opening of the store, since a hook may replace them. Collective over the pipeline.
        """
        if self._store.is_open or self._topology.closed or self._topology.world.size == 1:
            return
        optimizers = with_inner(self._trainer.optimizers)
        for optimizer in optimizers if self._trainer.state.fn == TrainerFn.FITTING else ():
            self._states.follow(optimizer, sharding := self._sharding_of(optimizer))
            if sharding.over_replicas and not self._is_sharded:
                self._is_sharded, world = True, self._topology.world
                self._store.rpc.peers = [rank for rank in world.ranks if rank != world.rank]  # any may read
        if self.has_stepped:
            self._enter_copies()
        self.has_stepped = False

    def _enter_copies(self) -> None:
        optimizers = with_inner(self._trainer.optimizers)
        if not all(map(is_torch_optimizer, optimizers)) and self._topology.pipeline.size > 1:
            enter_copies(optimizers, self._placement.weights, self._store)

    def wait_for_readers(self) -> None:
        """At a hook's end, wait for the other replicas, which may still be reading this rank's optimizer state."""
        if self._is_sharded and self._store.is_open and not (self._store.spans_replicas or self._topology.closed):
            self._topology.replicas.barrier(what="the end of the hook")

    def _anchored(self) -> set[str]:
        """The names of the weights that a new plan must not move to another rank, since something would stay behind.

        That is a gradient hook, or optimizer state outside the `state` dicts of the Trainer's optimizers.
        """
        weights, known = self._placement.weights, with_inner(self._trainer.optimizers)
        opaque = [each for each in known if not has_only_state(each)] + [*set(self._states.stepped).difference(known)]
        tensors = [weight for each in opaque for weight in weights_of(each)]
        tensors += gradient_hooks.hooked(list(weights.tensors.values()))
        return {weights.names[id(each)] for each in tensors if id(each) in weights.names} & weights.tensors.keys()

    def refuse_stranded_state(self) -> None:
        """Raise if an optimizer that the script steps itself has state for a weight that is now on another rank.

        Only the state of the Trainer's optimizers moves with the weights, as when a second `fit` has another plan.
        """
        if any(self._stranded()):
            gc.collect()
        for reason in self._stranded():
            raise PipeError(
                f"{reason}, but this run places the weight on another rank. Return that optimizer from "
                "`configure_optimizers`, clear its state, or keep the layout with `split_points`."
            )

    def _stranded(self) -> Iterator[str]:
        names = self._placement.weights.names
        for optimizer in set(self._states.stepped).difference(
            self._states.followed, with_inner(self._trainer.optimizers)
        ):
            for weight in (each for each in weights_of(optimizer) if each.is_meta and id(each) in names):
                tensors = (each for each in internals.leaves(optimizer.state.get(weight)) if isinstance(each, Tensor))
                if any(each.ndim and not each.is_meta for each in tensors):
                    name = names[id(weight)]
                    yield f"A {type(optimizer).__name__} that the script steps itself has state for `{name}`"
