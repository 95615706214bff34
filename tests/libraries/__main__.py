"""Uses published libraries on one device and in a pipeline, and compares: `python -m tests.libraries [NAME ...]`.

A name is a library or one of its cases, such as `darts` or `darts.tft`. A case is a generator of named results. It is
given a function that makes the Trainer's arguments, and a folder. Each process is forked, so the imports are paid once.
"""

import importlib
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

LIBRARIES = ("forecasting", "darts", "gluonts", "lightly")
RANKS = int(os.environ.get("RANKS", 2))
TOLERANCE = 1e-4  # of a result's largest element
PATIENCE_SECONDS = 200


def on_one_device():
    return {"accelerator": "cpu", "devices": 1}


def in_a_pipeline(library):
    return {"accelerator": "cpu", "devices": RANKS, "strategy": library.PipeStrategy()}


def as_array(value):
    return np.array(value.detach().cpu().tolist() if isinstance(value, torch.Tensor) else value, dtype=float)


def run(case, arguments, folder, name, environment):
    """Leaves the results in a file, also those from before an error."""
    os.environ.update(environment)
    os.chdir(folder)
    with open(f"{name}.log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    results = {}
    try:
        torch.manual_seed(0)
        np.random.seed(0)
        for key, value in case(arguments, folder):
            parts = value.items() if isinstance(value, dict) else [("", value)]
            results |= {(key, part): as_array(each) for part, each in parts}
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    except BaseException:
        traceback.print_exc()
        raise SystemExit(1) from None
    finally:
        Path(folder, f"{name}.results").write_bytes(pickle.dumps(results))


def launch(case, arguments, folder, environments):
    """The results of each process, and whether all have ended well."""
    folder.mkdir()
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=run, args=(case, arguments, folder, *each)) for each in enumerate(environments)]
    deadline = time.monotonic() + PATIENCE_SECONDS
    for each in processes:
        each.start()
    for rank, each in enumerate(processes):
        each.join(max(deadline - time.monotonic(), 0))
        each.kill()
        if each.exitcode != 0:
            print(f"  process {rank} of {folder} has failed:\n{Path(folder, f'{rank}.log').read_text()[-2000:]}")
    files = sorted(folder.glob("*.results"))
    return [pickle.loads(each.read_bytes()) for each in files], all(each.exitcode == 0 for each in processes)


def rank_environments():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "GROUP_RANK": 0}
    common |= {"WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "TORCHELASTIC_RUN_ID": "libraries"}
    ranks = [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(RANKS)]
    return [{name: str(value) for name, value in each.items()} for each in ranks]


def error_of(found, expected):
    if found is None or found.shape != expected.shape or not np.array_equal(np.isnan(found), np.isnan(expected)):
        return np.inf
    return np.nanmax(np.abs(found - expected), initial=0) / np.nanmax(np.abs(expected), initial=0.1)


def compare(library, case):
    """Prints the largest error of each result, and what rank 0 has said of the order of passes."""
    folder = Path(tempfile.mkdtemp(prefix="libraries-"))
    [expected], is_sound = launch(case, on_one_device, folder / "one", [{}])
    if not is_sound:
        return False
    ranks, has_ended = launch(case, partial(in_a_pipeline, library), folder / "pipeline", rank_environments())
    errors = {}
    for (key, part), value in expected.items():
        error = max((error_of(each.get((key, part)), value) for each in ranks), default=np.inf)
        errors[key] = max(errors.get(key, 0), error)
    print("  " + ", ".join(f"{key} {error:.0e}" for key, error in errors.items()))
    for line in dict.fromkeys((folder / "pipeline" / "0.log").read_text().splitlines()):
        if "_step` " in line:
            print(f"  {line[line.index('`') :]}")
    return has_ended and max(errors.values()) <= TOLERANCE


def import_torchvision():
    """Its kernels may be for another build of torch. None is used here, but its import needs the names of two."""
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        for name in [each for each in sys.modules if each.startswith("torchvision.")]:
            del sys.modules[name]


def main(names):
    import_torchvision()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    failed = []
    for name in names:
        short, _, wanted = name.partition(".")
        library = importlib.import_module(f"tests.libraries.use_{short}")
        for each in [wanted] if wanted else library.CASES:
            print(f"{short}.{each}", flush=True)
            failed += [] if compare(library, library.CASES[each]) else [f"{short}.{each}"]
    print(f"Failed: {', '.join(failed)}" if failed else "All match one device.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or LIBRARIES))
