"""`lightning-pipe plan`: prints the stages, timeline and memory that training would have, without training."""

import argparse
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_pipe import limits, options
from lightning_pipe.cli.config import read_config
from lightning_pipe.cli.dry_run import plan_in_dry_run
from lightning_pipe.cli.search_report import SEARCH_FLAGS, add_search_flags, search_and_report
from lightning_pipe.cli.summary import PlanSummary, plan_without_model
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.schedule import SCHEDULES, draw_svg, draw_text, schedule_name

_DESCRIPTION = (
    "Print the stages, bubble and peak memory of a pipeline, and draw its timeline. It needs no cluster. "
    "With --global-batch, search for the fastest layout instead. "
    "A config's classes are imported, and its training step is traced once, on the first batch."
)


def add_commands(commands: Any) -> None:
    plan = commands.add_parser("plan", help="show the stages, bubble, memory and timeline", description=_DESCRIPTION)
    plan.add_argument("configs", nargs="*", metavar="CONFIG", help="LightningCLI YAML files; later ones override")
    sizes = plan.add_argument_group("sizes, which override the config")
    sizes.add_argument("--ranks", metavar="N", help="ranks in one pipeline")
    sizes.add_argument("--microbatches", metavar="N", help="by default four per rank")
    sizes.add_argument("--schedule", metavar="NAME", help=f"auto, {', '.join(SCHEDULES)}")
    sizes.add_argument("--chunks-per-rank", metavar="N", help="stages on each rank")
    sizes.add_argument("--activation-memory", metavar="SHARE", type=float, help="allowance, relative to 1f1b")
    sizes.add_argument("--memory-limit", metavar="SIZE", help="of each rank, such as 80GiB; needs a config")
    bare = plan.add_argument_group("without a config")
    bare.add_argument(
        "--units", metavar="N", help="equal blocks in the model; by default two per rank, or one per chunk"
    )
    config = plan.add_argument_group("with a config")
    config.add_argument("--model", metavar="CLASS", help="the LightningModule that the script fixes, such as train.Net")
    config.add_argument("--data", metavar="CLASS", help="the LightningDataModule that the script fixes")
    config.add_argument("--accelerator", choices=("cpu", "gpu", "cuda"), help="the hardware to estimate costs for")
    add_search_flags(plan)
    picture = plan.add_argument_group("picture")
    picture.add_argument("--svg", metavar="FILE", type=Path, help="also write the timeline as SVG")
    picture.add_argument("--width", metavar="N", help="columns of the timeline; by default the terminal's")
    plan.set_defaults(run=_plan)


def _plan(arguments: argparse.Namespace) -> None:
    if arguments.global_batch is not None:
        _search(arguments)
        return
    if flag := _first_given(arguments, SEARCH_FLAGS):
        raise PipeConfigError(f"{flag} is for the search for a layout. Give --global-batch too, or leave it out.")
    width = _count("--width", arguments.width, limits.WIDTH) or shutil.get_terminal_size((120, 24)).columns
    summary = _summarize(arguments)
    print(summary.stages, *summary.remarks, summary.describe_ranks(), draw_text(summary.timeline, width), sep="\n\n")
    if arguments.svg is not None:
        _write(arguments.svg, draw_svg(summary.timeline))
        print(f"Wrote {arguments.svg}")


def _search(arguments: argparse.Namespace) -> None:
    if flag := _first_given(arguments, ("units", "svg", "width")):
        raise PipeConfigError(f"{flag} is for the plan of one layout. Leave out either it or --global-batch.")
    if not arguments.configs and not arguments.model:
        raise PipeConfigError("--global-batch needs a config or --model.")
    if (path := arguments.yaml) is not None and path.resolve() in {Path(each).resolve() for each in arguments.configs}:
        raise PipeConfigError(f"--yaml would overwrite the config {path}. Give another file: it has only the layout.")
    ranks, given = _count("--ranks", arguments.ranks, limits.PIPELINE_RANKS), _given_options(arguments)
    report, layout = search_and_report(
        arguments, read_config(arguments.configs, arguments.model, arguments.data), ranks, given
    )
    print(report)
    if path is not None:
        _write(path, layout)


def _first_given(arguments: argparse.Namespace, names: Sequence[str]) -> str | None:
    return next((f"--{name.replace('_', '-')}" for name in names if getattr(arguments, name) is not None), None)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise PipeConfigError(f"Cannot write {path}: {error.strerror}.") from error


def _summarize(arguments: argparse.Namespace) -> PlanSummary:
    ranks, given = _count("--ranks", arguments.ranks, limits.PIPELINE_RANKS), _given_options(arguments)
    if arguments.configs or arguments.model:
        if arguments.units is not None:
            raise PipeConfigError("--units is for bare sizes, but a config's units come from its model. Leave it out.")
        config = read_config(arguments.configs, arguments.model, arguments.data)
        chosen = replace(config.options(), **given)
        sizes = (ranks, chosen.data_size or 1) if ranks else chosen.sizes(config.processes())
        return plan_in_dry_run(config, chosen, *sizes, config.device(arguments.accelerator))
    for flag in ("data", "accelerator", "memory_limit"):
        if getattr(arguments, flag):
            raise PipeConfigError(f"--{flag.replace('_', '-')} needs a config or --model.")
    if ranks is None:
        raise PipeConfigError("Give a LightningCLI config, or bare sizes such as --ranks 4 --microbatches 8.")
    return plan_without_model(options.Options(**given), ranks, _count("--units", arguments.units, limits.BARE_UNITS))


def _given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given: dict[str, Any] = {}
    if arguments.microbatches is not None:
        given["microbatches"] = _count("--microbatches", arguments.microbatches, limits.MICROBATCHES)
    if arguments.chunks_per_rank is not None:
        given["chunks_per_rank"] = _count("--chunks-per-rank", arguments.chunks_per_rank, limits.CHUNKS)
    if arguments.schedule is not None:
        given["schedule"] = schedule_name(arguments.schedule)
    if arguments.activation_memory is not None:
        given["activation_memory"] = options.positive(
            "--activation-memory", arguments.activation_memory, limits.ACTIVATION_MEMORY
        )
    if arguments.memory_limit is not None:
        given["memory_limit"] = options.memory("--memory-limit", arguments.memory_limit)
    return given


def _count(flag: str, text: str | None, limit: limits.Limit) -> int | None:
    return None if text is None else options.count_or_auto(flag, int(text) if text.isdecimal() else text, limit)
