"""Saves and removes checkpoints when the Trainer asks, with all ranks together and optionally in the background."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from lightning_pipe.checkpoint import names, ownership, state, writer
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
    TrainerStatus,
    every,
    rank_zero_warn,
)
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.patching import replaced
from lightning_pipe.trainer.lifecycle import resume
from lightning_pipe.trainer.lifecycle.loading import CheckpointLoader
from lightning_pipe.trainer.steps import forward_check
from lightning_pipe.trainer.steps.running import Steps

_ROLL_CALL = timedelta(seconds=5)  # how long a rank that saves because of an exception waits for the others
_PULSE = 0.25  # seconds between a waiting rank's looks at the others
_SaveStep = Callable[[Ranks], None]  # the part of a save that may run in the background


class Checkpoints:
    """The strategy's `checkpoints`: saves a checkpoint with all ranks, and keeps track of background saves.

    Its `loader` restores a run from one.
    """

    def __init__(self, *, sharded: bool, asynchronous: bool, verify_forward: bool) -> None:
        self.sharded, self._asynchronous, self._verify_forward = sharded, asynchronous, verify_forward
        self._background = Background()
        self._background_step, self._snapshots = -1, Snapshots()
        self._changing: set[str] = set()  # the paths that saves and removals in the background may yet change
        self._steps: Steps | None = None
        self._has_begun = self._is_training = False
        self._patches = ExitStack()

    def begin(self, trainer: Trainer, topology: Topology, io: CheckpointIO) -> None:
        """Set up saving and loading for one run, and patch `ModelCheckpoint` to allow for background saves.

        Collective.
        """
        self._trainer, self._topology, self._io = trainer, topology, io
        self._steps, self._has_begun = None, True
        self._has_plugin = type(io) not in every(TorchCheckpointIO)
        self.loader = CheckpointLoader(trainer, topology, io if self._has_plugin else None, self._verify_forward)
        if self._has_plugin and self.sharded:
            raise PipeConfigError(
                f"{type(io).__name__} is given whole checkpoints, but save_distributed_checkpoint=True asks for a "
                "folder of shards. Leave out one of the two."
            )
        self._patches.close()
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, every(ModelCheckpoint)):
                self._adapt(callback)
        self._patches.enter_context(internals.resume_path_mapped(trainer, self.loader.resume_path))
        runs = topology.world.broadcast_object(os.urandom(8).hex())
        store, world = topology.faults.store, topology.world
        self._in_background, self._roll_call = (
            StoreRanks(store.under(f"{name}/{runs}"), world.rank, world.size, limit, topology.faults)
            for name, limit in (("checkpoint", topology.timeout), ("roll-call", min(_ROLL_CALL, topology.timeout)))
        )

    def _adapt(self, callback: ModelCheckpoint) -> None:
        self._patches.enter_context(replaced(callback, "file_exists", partial(self._exists, callback.file_exists)))
        if internals.links_as_lightning_does(callback):  # which deletes whatever folder has that name
            self._patches.enter_context(replaced(callback, internals.LINK_CHECKPOINT, self._link))

    def _exists(self, file_exists: Callable[[Any, Trainer], bool], filepath: Any, trainer: Trainer) -> bool:
        """Whether a checkpoint exists, once any write to it has ended.

        `ModelCheckpoint` numbers its files by the answer, so it must not depend on how far a write has come.
        """
        location, world = Location.of(filepath), self._topology.world
        if self.is_abandoned:
            return file_exists(filepath, trainer)
        if location.identity in self._changing:
            self.wait()
        if not file_exists(filepath, trainer):
            return False
        return location.is_local or not world.broadcast_object(world.rank == 0 and ownership.is_unfinished(location))

    def attach(self, steps: Steps) -> None:
        """Enable saving and loading, now that the module is split over the ranks and `steps` can run it.

        If a checkpoint was read before the split, its weights are loaded now.
        """
        self._steps = steps
        if self._verify_forward:
            forward_check.require_example(steps.module)
        self.loader.attach(steps)

    def on_train_start(self) -> None:
        self._is_training = True
        self.loader.on_train_start()

    def check(self) -> None:
        """Raise the error of a background save that has failed, without waiting for one that is still running."""
        if self._background.has_failed:
            self.wait()

    def wait(self) -> None:
        """Block until all background saves have finished, and raise the error of one that has failed."""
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
        self._is_training = False
        if self._has_begun:
            self.loader.end()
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
        """The module's `state_dict` for a checkpoint, taken within `opened()`, which opens the weight store.

        Collective. It is empty if the job has failed, since the ranks can then no longer save together.
        """
        if self._steps is not None and self._is_interrupted and not self._topology.closed:
            self._abort_unless_together()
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
        what = "take the module's state_dict for `save_checkpoint`"
        agree(self._topology.world, what, lambda: bool(found.result()))
        return found.result()

    def _abort_unless_together(self) -> None:
        """Before a save on an exception, abort the job unless all ranks are about to save, at the same global step."""
        try:
            step = self._trainer.global_step
            is_together = agree(self._roll_call, "meet", lambda: step, lambda steps: len(set(steps)) == 1)
        except (PipeError, RuntimeError):
            is_together = False
        if not is_together:
            error = sys.exc_info()[1]
            self._topology.abort(f"{type(error).__name__}: {error}")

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
        writer_class = FolderWriter if self.sharded or not target.is_local else FileWriter
        save = writer.Save(
            checkpoint,
            writer_class(target, summary | resume.layout(self._topology)),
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
        """Whether this save may run in the background: only in training, and if nothing needs the file at once.

        A SLURM requeue does, and so does a logger that uploads checkpoints.
        """
        if not self._is_training or self._is_interrupted or os.path.basename(path).startswith("hpc_ckpt_"):
            return False
        if reason := next(_needs_files_at_once(self._trainer), None):
            rank_zero_warn(f"async_checkpoint=True has no effect, because {reason}.")
        return reason is None

    def _completed(self, checkpoint: dict[str, Any], steps: Steps) -> dict[str, Any]:
        """Lightning's checkpoint made ready to write, with weights and optimizer state keyed by the weights' names.

        Those lose the `_orig_mod` of `torch.compile`. It adds what an exact resume needs, such as random states and the
        plan.
        """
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
            if (plan := steps.pipeline.tuning.planner.saved_plan) is not None:
                checkpoint[resume.KEY]["plan"] = plan._asdict()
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
        return self.loader.read(path, weights_only)


def _needs_files_at_once(trainer: Trainer) -> Iterator[str]:
    for callback in (each for each in trainer.checkpoint_callbacks if isinstance(each, every(ModelCheckpoint))):
        name = type(callback).__name__
        if callback.save_last == "link":
            yield f"{name} with save_last='link' would point at a checkpoint that is not there yet"
        if internals.handles_files_itself(callback):
            yield f"{name} saves or removes in a way of its own, and may need the files at once"
        for logger in filter(internals.reads_checkpoints, trainer.loggers):
            yield f"{type(logger).__name__} may read each checkpoint as soon as {name} has saved it"
