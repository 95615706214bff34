"""Loads a checkpoint into a module that is split over the ranks, and into its optimizers, to resume or evaluate."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

from lightning_pipe.checkpoint import lazy, names, ownership, state
from lightning_pipe.checkpoint.agreement import agree
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.comm import Topology
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import CheckpointIO, Trainer, TrainerFn, rank_zero_warn
from lightning_pipe.trainer.lifecycle import requeue, resume
from lightning_pipe.trainer.steps import forward_check
from lightning_pipe.trainer.steps.running import Steps


class CheckpointLoader:
    """Reads checkpoints for one run of the Trainer, and restores weights, optimizers and random state from them.

    Lightning asks to load the weights before the module is split over the ranks, so that is put off until `attach`.
    """

    def __init__(self, trainer: Trainer, topology: Topology, plugin: CheckpointIO | None, verify_forward: bool) -> None:
        self._trainer, self._topology, self._plugin, self._verify_forward = trainer, topology, plugin, verify_forward
        self._steps: Steps | None = None
        self._waiting: tuple[Mapping[str, Any], bool] | None = None
        self._versions: dict[str, int] = {}
        self._loaded_since: set[str] = set()
        self._resumed: dict[str, Any] | None = None
        self._is_training = False
        self._path = ""

    def resume_path(self, chosen: Any) -> Any:
        """The checkpoint path for all ranks to resume from: `chosen`, which Lightning has picked, as rank 0 has it.

        If that is a SLURM restart checkpoint whose save was cut short, it is the newest complete one instead.
        """
        world = self._topology.world
        path = requeue.whole_restart_path(self._trainer, chosen) if world.rank == 0 else None
        return world.broadcast_object(path, what="the checkpoint to start from")

    def before_split(self) -> None:
        """Note which weights a callback has overwritten since a checkpoint was read, as with averaged weights.

        The checkpoint's weights are loaded only after the module is split over the ranks, and must not overwrite these.
        """
        if self._waiting is not None:
            now = state.versions(self._trainer.lightning_module)
            self._loaded_since = {name for name, count in now.items() if self._versions.get(name, count) != count}

    def attach(self, steps: Steps) -> None:
        """Once the module is split over the ranks, load into it the weights of a checkpoint that was read earlier."""
        self._steps = steps
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            checkpoint, strict = waiting
            weights = copy.copy(checkpoint["state_dict"])
            own = steps.module.state_dict() if self._loaded_since else {}
            weights.update((names.plain_name(name), own[name]) for name in self._loaded_since & own.keys())
            self.load_weights({**checkpoint, "state_dict": weights}, strict)

    def on_train_start(self) -> None:
        self._is_training = True
        # In the run that saved, this epoch's iterator had made its draws by then.
        if self._resumed is not None and resume.is_mid_epoch(self._trainer):
            resume.restore_generators(self._resumed, self._topology)
        self._resumed = None

    def end(self) -> None:
        self._is_training, self._waiting = False, None

    def _agree(self, what: str, action: Callable[[], Any]) -> None:
        agree(self._topology.world, what, action)

    def read(self, path: str | os.PathLike, weights_only: bool | None) -> dict[str, Any]:
        self._path = self._topology.world.broadcast_object(os.fspath(path))
        found: list[dict[str, Any]] = []
        self._agree(f"load {self._path}", lambda: found.append(self._open(weights_only is not False)))
        return resume.with_replicas_loaders(found[0], self._topology)

    def _open(self, weights_only: bool) -> dict[str, Any]:
        if self._plugin is not None and not ownership.has_folder_at(self._path):
            return self._plugin.load_checkpoint(self._path, weights_only=weights_only)
        return lazy.open_checkpoint(Location.of(self._path), weights_only, checks_sizes=self._topology.world.rank == 0)

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        if self._steps is None:
            self._waiting = checkpoint, strict
            self._versions = state.versions(self._trainer.lightning_module)
            return
        steps, what = self._steps, f"load the weights of {self._path}"
        self._agree(what, lambda: state.load_module_state(steps.module, checkpoint["state_dict"], strict))
        if not self._verify_forward:
            return
        if saved := checkpoint.get(resume.KEY, {}).get("forward"):
            self._agree(what, lambda: forward_check.compare(steps, saved))
        else:
            rank_zero_warn(f"{self._path} was saved without verify_checkpoint_forward, so it has no output to compare.")

    def load_training_state(self, checkpoint: Mapping[str, Any]) -> None:
        """Restore the optimizers' state from a checkpoint and, when a fit resumes, its seed, loss scaling and plan."""
        assert self._steps is not None
        trainer, module, updates = self._trainer, self._steps.module, self._steps.updates

        def load() -> None:
            for optimizer, saved in zip(trainer.optimizers, checkpoint["optimizer_states"]):
                state.load_optimizer_state(module, optimizer, saved, local_params=updates.local_params_of(optimizer))

        self._agree(f"load the optimizer state of {self._path}", load)
        if self._is_training or trainer.state.fn != TrainerFn.FITTING:
            return
        # `estimated_stepping_batches` or an earlier fit may have opened them, and Lightning would drop their state.
        internals.forget_training_loaders(trainer)
        resume.skip_finished_epoch(trainer, checkpoint)
        if "seed" in (entry := checkpoint.get(resume.KEY, {})):
            self._steps.seed, self._resumed = entry["seed"], entry
            updates.loss_scale.overflows.fill_(entry.get("overflows", 0))
            self._steps.pipeline.resume(entry.get("plan", {}))
            resume.restore_generators(entry, self._topology)
