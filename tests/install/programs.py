"""Runs a command as a user would: in a new process, which may start ranks of its own."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from tests.ranks import ENVIRONMENT, LOOPBACK, free_port

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def run_program(command, folder, **variables):
    """What it prints. A failure fails the test."""
    environment = {**os.environ, **ENVIRONMENT, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    environment.pop("PYTHONPATH", None)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment | variables, start_new_session=True, **streams) as job:
        try:
            output, errors = job.communicate(timeout=170)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == 0, output + errors
    return output
