"""Saving a SLURM job's state and putting the job back in the queue."""

import logging
import os
import re
import signal
import subprocess

from lightning_pipe.checkpoint import ownership
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import SLURMEnvironment, Trainer, every, rank_zero_info, rank_zero_warn

SCONTROL_SECONDS = 60
_RESTART_NAME = re.compile(r"hpc_ckpt_(\d+)\.ckpt")
_log = logging.getLogger(__name__)


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal that asks for a requeue, or None unless this is a SLURM job that Lightning would requeue."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if isinstance(environment, every(SLURMEnvironment)) and environment.auto_requeue:
        return environment.requeue_signal
    return None


def save_for_restart(trainer: Trainer) -> None:
    """Save the checkpoint from which Lightning resumes a SLURM job by itself. Collective."""
    for logger in trainer.loggers:
        logger.save()
    path = internals.restart_path(trainer)
    trainer.save_checkpoint(path)
    rank_zero_info(f"Saved step {trainer.global_step} to {path}.")


def whole_restart_path(trainer: Trainer, path: str | os.PathLike | None) -> str | os.PathLike | None:
    """The checkpoint to restart a SLURM job from: `path`, or the newest complete one if that save was cut short.

    Lightning just takes the highest number, which on an object store may be the remains of a killed save.
    """
    if not path or not _RESTART_NAME.fullmatch(os.path.basename(path)):
        return path
    if not ownership.is_unfinished(Location.of(path)) or path != internals.newest_restart_path(trainer):
        return path
    folder = Location.of(path).parent
    found = sorted(filter(None, map(_RESTART_NAME.fullmatch, folder.names())), key=lambda match: -int(match[1]))
    whole = next((str(folder / match[0]) for match in found if not ownership.is_unfinished(folder / match[0])), None)
    rank_zero_warn(f"The save of {path} did not finish, so the run starts from {whole or 'the beginning'}.")
    return whole


def requeue() -> bool:
    """Ask SLURM to run this job again, and say whether it will."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(
            ["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=SCONTROL_SECONDS
        )
    except (OSError, subprocess.SubprocessError) as error:
        # A requeue ends all of the job's processes, and may reach scontrol before that has returned.
        if getattr(error, "returncode", None) != -signal.SIGTERM:
            said = getattr(error, "stderr", None) or error
            _log.warning("Could not requeue SLURM job %s, so training goes on: %s", job, said)
            return False
    rank_zero_info(f"Requeued SLURM job {job}.")
    return True
