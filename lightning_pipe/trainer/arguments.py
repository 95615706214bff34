"""Checks the arguments of `PipeStrategy`, and groups them into option objects for the rest of the package."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from lightning_pipe import limits, options
from lightning_pipe.comm.topology import BACKENDS
from lightning_pipe.schedule import schedule_name

T = TypeVar("T")
_SAVING = ("save_distributed_checkpoint", "async_checkpoint", "verify_checkpoint_forward")


class Settings(NamedTuple):
    """The checked arguments of the strategy."""

    options: options.Options
    backend: str | None
    timeout: timedelta
    saving: dict[str, bool]  # under their public names


def check_arguments(given: Mapping[str, Any]) -> Settings:
    """Check all of the strategy's arguments, given by name, and group them into settings. Raises on a bad value."""

    def checked(check: Callable[..., T], name: str, *more: Any) -> T:
        return check(name, given[name], *more)

    def optional(check: Callable[..., T], name: str, *more: Any) -> T | None:
        return None if given[name] is None else checked(check, name, *more)

    def text(name: str) -> str | None:
        return None if given[name] is None else str(given[name])

    tensor = options.TensorOptions(
        size=checked(options.count, "tensor_parallel_size", limits.TENSOR_RANKS),
        plan=given["tensor_parallel_plan"],
        sequence_parallel=checked(options.flag, "sequence_parallel"),
    )
    update = options.UpdateOptions(
        sharding=checked(options.one_of, "sharding", ("none", "optimizer", "parameters")),
        gradient_dtype=(dtype := text("gradient_dtype")) and dtype.removeprefix("torch."),
        master_weights=checked(options.flag, "master_weights"),
        offload_optimizer=checked(options.flag, "offload_optimizer"),
        comm_hook=given["comm_hook"],
        comm_state=given["comm_state"],
        loss_scale_window=optional(options.count, "loss_scale_window", limits.LOSS_SCALE_STEPS),
        loss_scale_hysteresis=checked(options.count, "loss_scale_hysteresis", limits.LOSS_SCALE_STEPS),
        min_loss_scale=optional(options.positive, "min_loss_scale", limits.LOSS_SCALE),
    )
    pipeline = options.Options(
        pipeline_size=checked(options.count_or_auto, "pipeline_parallel_size", limits.PIPELINE_RANKS),
        data_size=checked(options.count_or_auto, "data_parallel_size", limits.REPLICAS),
        microbatches=checked(options.count_or_auto, "num_microbatches", limits.MICROBATCHES),
        schedule=schedule_name(given["schedule"]),
        chunks_per_rank=checked(options.count_or_auto, "chunks_per_rank", limits.CHUNKS),
        split_points=checked(options.names, "split_points"),
        activation_memory=checked(options.positive, "activation_memory", limits.ACTIVATION_MEMORY),
        memory_limit=optional(options.memory, "memory_limit"),
        offloads=optional(options.flag, "offload_activations"),
        loss_reduction=checked(options.one_of, "loss_reduction", ("mean", "sum")),
        rows_meet_in=checked(options.one_of, "rows_meet_in", ("auto", "batch", "microbatch")),
        recomputed=checked(options.interval_or_classes, "activation_checkpointing"),
        reentrant=checked(options.flag, "reentrant_checkpointing"),
        pretrained_weights=text("pretrained_weights"),
        pretrained_prefix=given["pretrained_prefix"],
        tensor=tensor,
        update=update,
    )
    backend = given["process_group_backend"] and checked(options.one_of, "process_group_backend", BACKENDS)
    return Settings(pipeline, backend, checked(options.duration, "timeout"), {name: given[name] for name in _SAVING})
