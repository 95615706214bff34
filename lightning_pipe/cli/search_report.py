"""`lightning-pipe plan --global-batch`: prints the fastest ways to train on a cluster, and the YAML for the best."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from lightning_pipe import limits, options
from lightning_pipe.cli.cluster import CLUSTER_FLAGS, add_cluster_flags, read_cluster
from lightning_pipe.cli.config import Config
from lightning_pipe.cli.dry_run import search_in_dry_run
from lightning_pipe.cli.estimates import CapturedStep, Simulated
from lightning_pipe.cli.search import MEMORY, SHOWN, Findings, Search, SearchRequest
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options
from lightning_pipe.plan.report import table
from lightning_pipe.plan.usage import in_bytes

SEARCH_FLAGS = (*CLUSTER_FLAGS, "batch_key", "yaml")
_STRATEGIES = {
    "lightning.pytorch": "lightning_pipe.PipeStrategy",
    "pytorch_lightning": "lightning_pipe.pytorch_lightning.PipeStrategy",
}


def add_search_flags(plan: argparse.ArgumentParser) -> None:
    group = plan.add_argument_group("to search for the layout, with a config and --memory-limit")
    group.add_argument("--global-batch", metavar="ROWS", help="in one optimizer step, over all replicas")
    group.add_argument("--batch-key", metavar="KEY", help="lets it set the loader's batch: data.init_args.batch_size")
    add_cluster_flags(group)
    group.add_argument("--yaml", metavar="FILE", type=Path, help="also write the config for the best layout")


def search_and_report(
    arguments: argparse.Namespace, config: Config, ranks: int | None, given: Mapping[str, Any]
) -> tuple[str, str]:
    """Run the layout search, and return the report to print and the best layout's settings as YAML.

    `given` are the strategy's options that command-line flags have set.
    """
    before, key = config.options(), arguments.batch_key
    request = _request(arguments, config, replace(before, pipeline_size=ranks), given)
    configured = None if key is None else _batch_size(config, key)

    def search(step: CapturedStep) -> tuple[CapturedStep, Findings]:
        if configured not in (None, step.rows):
            raise PipeConfigError(
                f"--batch-key names {key}={configured}, but the first batch has {step.rows} rows. Name the key that "
                "sets the rows of the training loader's batch."
            )
        return step, Search(request, step).run()

    # A step that is called for each part of its batch keeps the config's parts.
    parts = replace(request.options, microbatches=given.get("microbatches", before.microbatches))
    step, found = search_in_dry_run(config, parts, request.cluster, search)
    if not found.outcomes:
        raise PipeConfigError(_nothing_found(request, found))
    text = yaml.safe_dump(_overrides(arguments, config, before, request, found.outcomes[0]), sort_keys=False)
    basis = (
        "These are estimates, simulated from the step's graph. They rest on these figures for each card, per second, "
        f"which you can set:\n{request.cluster.describe()}"
    )
    last = f"# The first layout. Give it after your config: --config CONFIG --config THIS\n{text}"
    sections = [_ranking(request, step, found), "\n".join(_left_out(found)), *step.remarks, basis, last.rstrip()]
    return "\n\n".join(filter(None, sections)), text


def _request(arguments: argparse.Namespace, config: Config, chosen: Options, given: Mapping[str, Any]) -> SearchRequest:
    rows = options.count("--global-batch", arguments.global_batch, limits.GLOBAL_BATCH)
    cluster = read_cluster(arguments, config)
    if (ranks := chosen.pipeline_size) is not None and cluster.cards % ranks:
        raise PipeConfigError(f"--ranks {ranks} does not divide {cluster.cards} cards. Leave it out, to search for it.")
    searched = {"data_size": None, "microbatches": None, "split_points": (), "recomputed": None}
    chosen = replace(chosen, **{**searched, **given})
    if chosen.memory_limit is None:
        raise PipeConfigError("The search needs the memory of a card. Give --memory-limit, such as 80GiB.")
    return SearchRequest(cluster, chosen, rows, arguments.batch_key is not None)


def _batch_size(config: Config, key: str) -> int:
    """Read the loader's batch size from the config, at a dotted path such as `data.batch_size`."""
    section, _, rest = key.partition(".")
    for each in (key, f"{section}.init_args.{rest}") if all(key.split(".")) and " " not in key else ():
        if each in config.parsed and type(value := config.parsed[each]) is int:
            return value
    raise PipeConfigError(
        f"Got --batch-key={key!r}, but the config has no whole number there. Give the path to the loader's batch size, "
        "such as data.init_args.batch_size."
    )


def _ranking(request: SearchRequest, step: CapturedStep, found: Findings) -> str:
    cluster, rate = request.cluster, "tokens/s" if step.tokens else "rows/s"
    rows = [
        ("pipeline", "tensor", "data", "sharding", "batches", "microbatches", "schedule", "recomputed", "offloaded",
         "memory", "bubble", rate),
    ]  # fmt: skip
    for candidate, fit, seconds, bubble in found.outcomes[:SHOWN]:
        speed = float(f"{request.global_batch * (step.tokens or 1) / seconds:.3g}")
        rows.append((
            *map(str, candidate.mesh), candidate.sharding, f"{candidate.accumulation} x {candidate.rows}",
            str(candidate.microbatches), "gpipe" if step.survey.holds_all else fit.layout.schedule,
            *(str(len(units)) for units in fit.savings),
            in_bytes(max(*fit.starting, *(peak.total for peak in fit.peaks))), f"{bubble:.1%}", f"{speed:,.10g}",
        ))  # type: ignore[arg-type]  # fmt: skip
    return (
        f"The best of {len(found.meshes)} layouts of {cluster.cards} cards, {cluster.per_node} to a node, with "
        f"{in_bytes(request.options.memory_limit or 0)} each, for steps of {request.global_batch} rows"
        + f" of {step.tokens} tokens"
        * bool(step.tokens)
        + f"\n{table(rows)}\nbatches: accumulated x the loader's rows. recomputed, offloaded: units of the model. "
        "memory: the fullest card's peak."
    )


def _left_out(found: Findings) -> list[str]:
    """The report's lines on rejected layouts: for each cause, such as memory, their number and the first's error."""
    causes = {cause: meshes for cause, meshes in found.left_out.items() if meshes}
    return [
        f"Left out {len(meshes)} for {cause}" + ("." if cause == MEMORY else f": {next(iter(meshes.values()))}")
        for cause, meshes in causes.items()
    ]


def _nothing_found(request: SearchRequest, found: Findings) -> str:
    text = f"No layout of {request.cluster.cards} cards can train this job."
    if not found.meshes:
        size = request.options.tensor.size
        return f"{text} The module divides itself among tensor_parallel_size={size} ranks. Give a multiple of that."
    if short := [each for each in found.left_out.pop(MEMORY, {}).items() if each[1]]:
        mesh, reason = short[0]
        text += (
            f" The nearest in memory is pipeline x tensor x data = {mesh}. {reason} Or use more cards, "
            "offload_optimizer=True or precision='bf16-true'."
        )
    return " ".join([text, *_left_out(found)])


def _overrides(
    arguments: argparse.Namespace, config: Config, before: Options, request: SearchRequest, best: Simulated
) -> dict[str, Any]:
    """The settings to lay over the user's config so that training uses the `best` layout that the search found.

    `before` has the config's own options, some of which must be reset. No units are named to recompute or offload,
    since training chooses those itself under `memory_limit`.
    """
    candidate, cluster = best.candidate, request.cluster
    settings: dict[str, Any] = {f"{axis}_parallel_size": size for axis, size in candidate.mesh._asdict().items()}
    settings |= {"sharding": candidate.sharding, "num_microbatches": candidate.num_microbatches}
    for name in ("schedule", "chunks_per_rank", "activation_memory"):
        if getattr(arguments, name) is not None:
            settings[name] = getattr(request.options, name) or "auto"
    settings |= {"schedule": candidate.schedule} if candidate.schedule else {}
    settings |= {"memory_limit": arguments.memory_limit} if arguments.memory_limit is not None else {}
    settings |= {"split_points": None} if before.split_points else {}
    settings |= {"activation_checkpointing": None} if before.recomputed is not None else {}
    trainer: dict[str, Any] = {"accelerator": arguments.accelerator} if arguments.accelerator else {}
    if arguments.cards is not None or arguments.cards_per_node is not None:
        trainer |= {"devices": cluster.per_node, "num_nodes": cluster.cards // cluster.per_node}
    trainer["accumulate_grad_batches"] = candidate.accumulation
    trainer["strategy"] = {"class_path": config.strategy_path() or _STRATEGIES[config.namespace], "init_args": settings}
    overrides = Namespace(trainer=trainer)
    if arguments.batch_key is not None:
        overrides[arguments.batch_key] = candidate.rows
    return overrides.as_dict()
