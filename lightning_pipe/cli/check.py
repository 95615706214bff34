"""`lightning-pipe check`: trains a config's model through the pipeline and on one device, and compares them."""

import argparse
from typing import Any

from lightning_pipe import limits, options
from lightning_pipe.cli.check_runs import CheckSettings, Recording, train_alone, train_pipelined
from lightning_pipe.cli.comparison import compare
from lightning_pipe.cli.config import Config, importing_from_here, read_config
from lightning_pipe.cli.dropout import without_dropout
from lightning_pipe.errors import PipeConfigError, PipeError

_DESCRIPTION = (
    "Train a config's module for a few steps through the pipeline, then on one device from the same weights and "
    "batches, and compare the losses and weights. Both runs use plain SGD and no dropout. The exit status is 1 if "
    "they differ. The model must fit on one device."
)
_RANDOM = (
    "The step draws random numbers even without dropout, and the pipeline draws other ones than one device. "
    "Turn that off for the check, or draw them in the dataset."
)
_UNKNOWN = (
    "If --precision 64-true passes, rounding is the cause. If not, the step depends on its rank or on state outside "
    "the module, or the pipeline has a bug."
)
_TOLERANCES = {"32-true": 1e-3, "64-true": 1e-6, "bf16-mixed": 5e-2}


def add_commands(commands: Any) -> None:
    check = commands.add_parser("check", help="compare the pipeline with one device", description=_DESCRIPTION)
    check.add_argument("configs", nargs="*", metavar="CONFIG", help="LightningCLI YAML files; later ones override")
    check.add_argument("-c", "--config", action="append", default=[], metavar="CONFIG", help="the same, as an option")
    check.add_argument("--model", metavar="CLASS", help="the LightningModule that the script fixes, such as train.Net")
    check.add_argument("--data", metavar="CLASS", help="the LightningDataModule that the script fixes")
    job = check.add_argument_group("hardware, which overrides the config")
    job.add_argument("--accelerator", choices=("cpu", "gpu", "cuda"))
    job.add_argument("--devices", metavar="N", type=int, help="devices on each node")
    job.add_argument("--num-nodes", metavar="N", type=int)
    test = check.add_argument_group("comparison")
    test.add_argument("--steps", metavar="N", type=int, default=3, help="optimizer steps (default: 3)")
    test.add_argument("--lr", metavar="RATE", type=float, default=0.01, help="SGD's learning rate (default: 0.01)")
    test.add_argument("--precision", choices=_TOLERANCES, default="32-true", help="(default: 32-true)")
    test.add_argument("--tolerance", metavar="SHARE", type=float, help="relative error (default in 32-true: 0.001)")
    check.set_defaults(run=_check)


def _check(arguments: argparse.Namespace) -> None:
    steps = options.count("--steps", arguments.steps, limits.CHECKED_STEPS)
    rate = options.positive("--lr", arguments.lr, limits.LEARNING_RATE)
    tolerance = _TOLERANCES[arguments.precision]
    if arguments.tolerance is not None:
        tolerance = options.positive("--tolerance", arguments.tolerance, limits.TOLERANCE)
    settings = CheckSettings(_config(arguments), steps, rate, arguments.precision)
    with importing_from_here(), without_dropout():
        recording = train_pipelined(settings)
        if recording is not None:  # on the first rank
            _judge(settings, recording, tolerance)


def _config(arguments: argparse.Namespace) -> Config:
    paths = [*arguments.config, *arguments.configs]
    if not paths and not arguments.model:
        raise PipeConfigError("Give a LightningCLI config with --config, or a LightningModule with --model.")
    given = {key: getattr(arguments, key) for key in ("accelerator", "devices", "num_nodes")}
    return read_config(paths, arguments.model, arguments.data, **given)


def _judge(settings: CheckSettings, recording: Recording, tolerance: float) -> None:
    whole = train_alone(settings, recording)
    comparison = compare(recording.start, whole, recording.result, tolerance)
    if not comparison.agrees and len(recording.batches[0]) > 1 and recording.parts == 1:
        # A mean over tokens covers all replicas, while rows that meet do so within each.
        joined = compare(recording.start, train_alone(settings, recording, joins=True), recording.result, tolerance)
        comparison = joined if joined.agrees else comparison
    print(comparison.report(), flush=True)
    if comparison.agrees:
        print(f"PASS: the pipeline gives the losses and weights of one device, within {tolerance:g}.")
        return
    cause = _RANDOM if whole.drew_random_numbers else _UNKNOWN
    raise PipeError(f"FAIL: the pipeline and one device differ by more than {tolerance:g}. {cause}")
