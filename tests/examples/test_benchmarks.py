import ast
import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "examples" / "benchmarks"


def run(command, folder):
    script, *arguments = command.split()
    with subprocess.Popen(
        [sys.executable, BENCHMARKS / script, *arguments],
        cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True,
    ) as job:  # fmt: skip
        try:
            output, _ = job.communicate(timeout=200)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)  # with the ranks that it started
            raise
    assert job.returncode == 0, output
    return output.splitlines()


def cells(row):
    return [cell.strip() for cell in row.strip("|").split("|")]


def test_the_scripts_import_only_names_that_the_package_has():
    nodes = [node for script in BENCHMARKS.glob("*.py") for node in ast.walk(ast.parse(script.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_pipe")]
    assert imports
    for node in imports:
        module = importlib.__import__(node.module, fromlist=[each.name for each in node.names])
        assert [each.name for each in node.names if not hasattr(module, each.name)] == [], node.module


@pytest.mark.slow
@pytest.mark.timeout(660)
@pytest.mark.skipif(sys.platform != "linux", reason="the scripts read /proc")
@pytest.mark.spare
def test_the_scripts_run_and_report(tmp_path):
    lines = run("peers.py --peer single pipe:zbv torch:1F1B --workload tiny --steps 2 --warmup 1", tmp_path)
    assert [json.loads(line)["max_loss_error"] < 1e-5 for line in lines[1:]] == [True, True]

    for way in ("--chatty", "--accumulate 4"):
        lines = run(f"peers.py --peer single pipe:bare --workload tiny --steps 2 --warmup 1 {way}", tmp_path)
        assert json.loads(lines[1])["max_loss_error"] < 1e-5

    # gpipe keeps every microbatch, so the measurement must tell it from 1f1b.
    rows = run("memory.py --schedule 1f1b gpipe --microbatches 4 16 --steps 4", tmp_path)[2:]
    flat, growing = (float(cells(row)[3]) for row in rows)
    assert flat < 1.2 < growing

    assert cells(run("simulated.py --ranks 4 --transfer 0", tmp_path)[-1])[:4] == [
        "4", "16", f"{3 / 19:.1%} / 1.00 / 1.00", f"{3 / 19:.1%} / 1.00 / 4.00",
    ]  # fmt: skip
