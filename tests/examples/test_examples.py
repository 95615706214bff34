import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import ENVIRONMENT, LOOPBACK, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(660)]


def run(script, steps, folder):
    """What the example prints, and the losses in it."""
    environment = {**os.environ, **ENVIRONMENT, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    command = [sys.executable, EXAMPLES / script, f"--steps={steps}"]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=600)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)  # the example starts its other ranks itself
            raise
    assert job.returncode == 0, output
    return output, [float(loss) for loss in re.findall(r"^step +\d+ +loss (\S+)", output, re.MULTILINE)]


def test_the_demo_learns_and_prints_a_sample(tmp_path):
    output, losses = run("demo.py", 30, tmp_path)
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 1
    assert len(output.partition("Sample: The value of the ")[2]) > 100


def test_fine_tuning_lowers_the_loss(tmp_path):
    pytest.importorskip("transformers")
    output, _ = run("finetune_gpt2.py", 5, tmp_path)
    before, after = map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups())
    assert before < 6  # pretrained: random weights give about 11
    assert after < before - 0.1
