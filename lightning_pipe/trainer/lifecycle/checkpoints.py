"""The Trainer's side of saving and loading."""

import copy
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from lightning_pipe.checkpoint import lazy, names, ownership, state, writer
from lightning_pipe.checkpoint.agreement import StoreRanks, agree
from lightning_pipe.checkpoint.background import Background
from lightning_pipe.checkpoint.file import FileWriter
from lightning_pipe.checkpoint.folder import FolderWriter
from lightning_pipe.checkpoint.gathering import Gathering
from lightning_pipe.checkpoint.location import Location, identity_of
from lightning_pipe.checkpoint.snapshots import Snapshots
from lightning_pipe.comm import Topology
from lightning_pipe.comm.together import Ranks
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import (
    CheckpointIO,
    ModelCheckpoint,
    TorchCheckpointIO,
    Trainer,
    TrainerFn,
    TrainerStatus,
    every,
    rank_zero_warn,
)
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.patching import replaced
from lightning_pipe.trainer.lifecycle import requeue, resume
from lightning_pipe.trainer.steps import forward_check
from lightning_pipe.trainer.steps.running import Steps

_ROLL_CALL = timedelta(seconds=5)  # how long a rank that saves because of an exception waits for the others
_PULSE = 0.25  # seconds between a waiting rank's looks at the others
_SaveStep = Callable[[Ranks], None]  # the part of a save that may run in the background


class Checkpoints:
    """The strategy's saving and loading.

    Lightning reads a checkpoint before the module is split, so its weights wait here until `attach`.
    """

    def __init__(self, *, sharded: bool, asynchronous: bool, verify_forward: bool) -> None:
        self.sharded, self._asynchronous, self._verify_forward = sharded, asynchronous, verify_forward
        self._background = Background()
        self._background_step, self._snapshots = -1, Snapshots()
        self._changing: set[str] = set()  # the places that saves and removals in the background may yet change
        self._steps: Steps | None = None
        self._waiting: tuple[Mapping[str, Any], bool] | None = None
        self._versions: dict[str, int] = {}
        self._loaded_since: set[str] = set()
        self._resumed: dict[str, Any] | None = None
        self._has_begun = self._is_training = False
        self._path = ""
        self._patches = ExitStack()

    def begin(self, trainer: Trainer, topology: Topology, io: CheckpointIO) -> None:
        """Prepare for a run."""
        self._trainer, self._topology, self._io = trainer, topology, io
        self._steps = self._waiting = self._resumed = None
        self._has_begun = True
        self._has_plugin = type(io) not in every(TorchCheckpointIO)
        if self._has_plugin and self.sharded:
            raise PipeConfigError(
                f"{type(io).__name__} is given whole checkpoints, but save_distributed_checkpoint=True asks for a "
                "folder of shards. Leave out one of the two."
            )
        self._patches.close()
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, every(ModelCheckpoint)):
                self._adapt(callback)
        self._patches.enter_context(internals.resume_path_mapped(trainer, self._resume_path))
        runs = topology.world.broadcast_object(os.urandom(8).hex())
        store, world = topology.faults.store, topology.world
        self._in_background, self._roll_call = (
            StoreRanks(store.under(f"{name}/{runs}"), world.rank, world.size, limit, topology.faults)
            for name, limit in (("checkpoint", topology.timeout), ("roll-call", min(_ROLL_CALL, topology.timeout)))
        )

    def _resume_path(self, chosen: Any) -> Any:
        world = self._topology.world
        path = requeue.whole_restart_path(self._trainer, chosen) if world.rank == 0 else None
        return world.broadcast_object(path, what="the checkpoint to start from")

    def _adapt(self, callback: ModelCheckpoint) -> None:
        self._patches.enter_context(replaced(callback, "file_exists", partial(self._exists, callback.file_exists)))
        if internals.links_as_lightning_does(callback):  # which deletes whatever folder has that name
            self._patches.enter_context(replaced(callback, internals.LINK_CHECKPOINT, self._link))

    def _exists(self, look: Callable[[Any, Trainer], bool], filepath: Any, trainer: Trainer) -> bool:
        """Whether a checkpoint exists, once any write to it has ended.

        `ModelCheckpoint` numbers its files by the answer, so it must not depend on how far a write has come.
        """
        place, world = Location.of(filepath), self._topology.world
        if self.is_abandoned:
            return look(filepath, trainer)
        if place.identity in self._changing:
            self.wait()
        if not look(filepath, trainer):
            return False
        return place.is_local or not world.broadcast_object(world.rank == 0 and ownership.is_unfinished(place))

    def before_split(self) -> None:
        """Before the module is split, note the weights that have changed since a checkpoint was read.

        They keep what a callback, such as one that averages, gave them when that checkpoint is loaded.
        """
        if self._waiting is not None:
            now = state.versions(self._trainer.lightning_module)
            self._loaded_since = {name for name, count in now.items() if self._versions.get(name, count) != count}

    def attach(self, steps: Steps) -> None:
        """Once the module is split over the ranks, load into it the weights of a checkpoint that was read earlier."""
        self._steps = steps
        if self._verify_forward:
            forward_check.require_example(steps.module)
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

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._background.has_failed:
            self.wait()

    def wait(self) -> None:
        """Return when all checkpoints that were begun are whole, or raise the error of one."""
        self._changing.clear()
        while not self._background.ends_within(_PULSE):
            self._topology.faults.look_for_lost_ranks("a checkpoint with")
            if self._topology.faults.has_lost_rank:
                self._background.abandon()
                raise PipeError(str(self._topology.reason))
            if self._topology.closed:
                self._in_background.show_life()
        self._background.wait()

    def end(self) -> None:
        self._is_training, self._waiting = False, None
        self._patches.close()
        has_saved, self._background_step = self._background_step >= 0, -1
        try:
            try:
                self.wait()
            finally:
                if has_saved and not self._topology.closed:  # a rank that left now would be taken for lost
                    self._topology.world.barrier()
        except Exception as error:
            if not self._is_interrupted:
                raise
            rank_zero_warn(f"The last checkpoint may not have been saved. {error}")
        finally:
            self._snapshots = Snapshots()

    @property
    def _is_interrupted(self) -> bool:
        return self._trainer.state.status == TrainerStatus.INTERRUPTED

    @property
    def is_abandoned(self) -> bool:
        """Whether to skip a save because the job has failed. A further error would hide the first."""
        if sys.exc_info()[1] is None or not self._has_begun or not self._is_interrupted:
            return False
        return self._steps is None or self._topology.closed

    def module_state(self, opened: Callable[[], AbstractContextManager]) -> dict[str, Any]:
        """The module's state dict, which is the first thing that a save asks for, before any collective."""
        if self._steps is not None and self._is_interrupted and not self._topology.closed:
            self._meet()
        if self.is_abandoned:
            return {}
        if self._steps is None:
            raise PipeError("The module is not split yet. Save from `on_fit_start` or later.")
        found: Future[dict[str, Any]] = Future()
        with opened():
            try:
                found.set_result(self._trainer.lightning_module.state_dict())
            except Exception as error:
                found.set_exception(error)
        self._agree("take the module's state_dict for `save_checkpoint`", lambda: bool(found.result()))
        return found.result()

    def _meet(self) -> None:
        """Before a save on an exception, check that all ranks have come to it at one step, or else abort the job."""
        try:
            step = self._trainer.global_step
            is_together = agree(self._roll_call, "meet", lambda: step, lambda steps: len(set(steps)) == 1)
        except (PipeError, RuntimeError):
            is_together = False
        if not is_together:
            error = sys.exc_info()[1]
            self._topology.abort(f"{type(error).__name__}: {error}")

    def _agree(self, what: str, action: Any) -> None:
        agree(self._topology.world, what, action)

    def save(self, checkpoint: dict[str, Any], path: str | os.PathLike, storage_options: Any) -> None:
        if self.is_abandoned:
            rank_zero_warn(f"{path} was not saved: the job has failed, so the ranks cannot save together.")
            return
        assert self._steps is not None
        world = self._topology.world
        path = world.broadcast_object(os.fspath(path), what="`save_checkpoint`")
        # Only rank 0 may have been given a logger.
        in_background = self._asynchronous and world.broadcast_object(self._may_finish_later(path))
        # The best and the last checkpoint of one step may queue. More would pile up copies of the state.
        if not in_background or self._background_step != self._trainer.global_step:
            self.wait()
        checkpoint = self._completed(checkpoint, self._steps)
        prepare = self._prepare_for_plugin if self._has_plugin else self._prepare
        write = prepare(checkpoint, path, storage_options, in_background)
        if in_background:
            self._background_step = self._trainer.global_step
            self._changing.add(identity_of(path))
            self._background.submit(partial(write, self._in_background))
        else:
            write(world)

    def _prepare(self, checkpoint: dict[str, Any], path: str, storage_options: Any, copies: bool) -> _SaveStep:
        target = Location.of(path, storage_options)
        summary = {"global_step": self._trainer.global_step, "epoch": self._trainer.current_epoch}
        # An object store cannot be written to at an offset.
        form = FolderWriter if self.sharded or not target.is_local else FileWriter
        save = writer.Save(
            checkpoint,
            form(target, summary | resume.layout(self._topology)),
            self._topology.world,
            module=self._trainer.lightning_module,
            snapshots=self._snapshots if copies else None,
        )
        return partial(save.write, job=self._topology.faults)

    def _prepare_for_plugin(
        self, checkpoint: dict[str, Any], path: str, storage_options: Any, copies: bool
    ) -> _SaveStep:
        what, world = f"save {os.path.basename(path)}", self._topology.world
        whole = Gathering(checkpoint, world, what, self._trainer.lightning_module, copies).result

        def write() -> None:
            if ownership.has_folder_at(path):
                raise PipeError(f"{path} is a sharded checkpoint, which a plugin cannot replace. Give another path.")
            self._io.save_checkpoint(whole, path, storage_options=storage_options)

        return lambda ranks: agree(ranks, what, write if world.rank == 0 else lambda: None)

    def _may_finish_later(self, path: str) -> bool:
        """Whether this save may be asynchronous: not if somebody relies on the files as soon as the call returns."""
        if not self._is_training or self._is_interrupted or os.path.basename(path).startswith("hpc_ckpt_"):
            return False
        if reason := next(_needs_files_at_once(self._trainer), None):
            rank_zero_warn(f"async_checkpoint=True has no effect, because {reason}.")
        return reason is None

    def _completed(self, checkpoint: dict[str, Any], steps: Steps) -> dict[str, Any]:
        """The checkpoint with the names that it has on disk, and the strategy's own entry."""
        checkpoint = dict(checkpoint)
        if "state_dict" in checkpoint:
            checkpoint["state_dict"] = names.renamed(checkpoint["state_dict"], names.plain_name)
        if self._verify_forward and not self._is_interrupted:
            checkpoint[resume.KEY] = {"forward": forward_check.record(steps)}
        if "optimizer_states" in checkpoint:
            pairs = zip(self._trainer.optimizers, checkpoint["optimizer_states"] or ())
            checkpoint["optimizer_states"] = [
                state.named_optimizer_state(steps.module, optimizer, saved, steps.updates.local_params_of(optimizer))
                for optimizer, saved in pairs
            ]
            checkpoint = resume.with_run_state(checkpoint, self._topology, steps.seed)
            checkpoint[resume.KEY]["overflows"] = int(steps.updates.loss_scale.overflows)
            steps.pipeline.tuning.keep_plan()  # a run that resumes from here could not repeat the timing
            if (pin := steps.pipeline.tuning.planner.pin) is not None:
                checkpoint[resume.KEY]["plan"] = pin._asdict()
        return checkpoint

    def remove(self, path: str | os.PathLike) -> None:
        self._after_saves(os.fspath(path), partial(self._remove, os.fspath(path)))

    def _remove(self, path: str) -> None:
        if self._has_plugin and not ownership.has_folder_at(path):
            self._io.remove_checkpoint(path)
        else:
            ownership.remove(Location.of(path))

    def _link(self, trainer: Trainer, source: str, path: str) -> None:
        self._after_saves(path, partial(ownership.link, Location.of(source), Location.of(path)))
        trainer.strategy.barrier()

    def _after_saves(self, path: str, change: Callable[[], None]) -> None:
        """Run a file operation, such as removing a checkpoint, on rank 0 once earlier background saves have ended."""
        if self._topology.world.rank != 0 or self.is_abandoned:
            return
        if self._background.is_idle:
            change()
        else:
            self._changing.add(identity_of(path))
            self._background.submit(change)

    def load(self, path: str | os.PathLike, weights_only: bool | None) -> dict[str, Any]:
        self.wait()
        self._path = self._topology.world.broadcast_object(os.fspath(path))
        found: list[dict[str, Any]] = []
        self._agree(f"load {self._path}", lambda: found.append(self._open(weights_only is not False)))
        return resume.with_replicas_loaders(found[0], self._topology)

    def _open(self, weights_only: bool) -> dict[str, Any]:
        if self._has_plugin and not ownership.has_folder_at(self._path):
            return self._io.load_checkpoint(self._path, weights_only=weights_only)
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
        """Restore the training state. It is the last of the strategy's hooks in a resume."""
        assert self._steps is not None
        trainer, module, updates = self._trainer, self._steps.module, self._steps.updates

        def load() -> None:
            for optimizer, saved in zip(trainer.optimizers, checkpoint["optimizer_states"]):
                state.load_optimizer_state(module, optimizer, saved, local_params=updates.local_params_of(optimizer))

        self._agree(f"load the optimizer state of {self._path}", load)
        if self._is_training or trainer.state.fn != TrainerFn.FITTING:
            return
        resume.reopen_loaders(trainer)
        resume.skip_finished_epoch(trainer, checkpoint)
        if "seed" in (entry := checkpoint.get(resume.KEY, {})):
            self._steps.seed, self._resumed = entry["seed"], entry
            updates.loss_scale.overflows.fill_(entry.get("overflows", 0))
            self._steps.pipeline.resume(entry.get("plan", {}))
            resume.restore_generators(entry, self._topology)


def _needs_files_at_once(trainer: Trainer) -> Iterator[str]:
    for callback in (each for each in trainer.checkpoint_callbacks if isinstance(each, every(ModelCheckpoint))):
        name = type(callback).__name__
        if callback.save_last == "link":
            yield f"{name} with save_last='link' would point at a checkpoint that is not there yet"
        if internals.handles_files_itself(callback):
            yield f"{name} saves or removes in a way of its own, and may need the files at once"
        for logger in filter(internals.reads_checkpoints, trainer.loggers):
            yield f"{type(logger).__name__} may read each checkpoint as soon as {name} has saved it"
