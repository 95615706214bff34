"""The Lightning strategy. This file has its options, and `trainer/adapter.py` its hooks."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import nn
from typing_extensions import override

from lightning_pipe.trainer.adapter import TrainerAdapter
from lightning_pipe.trainer.arguments import check_arguments
from lightning_pipe.trainer.lifecycle.checkpoints import Checkpoints

# No option is a Literal, since LightningCLI would then refuse other spellings before they get here.
Count = int | str


class PipeStrategy(TrainerAdapter):
    """Trains an unmodified LightningModule as a pipeline of stages, with replicas of it if wanted.

    Args:
        pipeline_parallel_size: Ranks in one pipeline. By default, all that the replicas leave.
        data_parallel_size: Replicas of the pipeline. By default 1, or what a given pipeline size leaves.
        tensor_parallel_size: Ranks that share each stage.
        num_microbatches: Parts that each batch is cut into. By default four per pipeline rank.
        schedule: auto, gpipe, 1f1b, interleaved, zero_bubble or zbv.
        chunks_per_rank: Stages on each rank.
        split_points: Names of the modules that begin the second and later stages. By default, balanced by cost.
        activation_memory: Allowance for activations, relative to the fullest rank under 1f1b.
        memory_limit: What a rank may hold on its device: bytes, or text such as "40GiB". By default what its card has
            free, and no limit on a CPU.
        offload_activations: Whether activations wait in pinned host memory. By default, as far as the limit asks.
        activation_checkpointing: What to recompute in backward: every nth block, or the modules of these classes.
        reentrant_checkpointing: Whether to recompute with torch's reentrant checkpoint.
        pretrained_weights: A safetensors file, or a folder of them, that each rank reads its own weights from.
        pretrained_prefix: The submodule that those weights belong to. By default it is found from their names.
        loss_reduction: "sum" calls the step for each microbatch, and adds up the losses as they are.
        rows_meet_in: What a step is called with: the whole batch, or each microbatch in turn. By default the batch,
            unless loss_reduction is "sum", or the module has `split_batch` or `microbatch_weight`.
        tensor_parallel_plan: Styles by module-name pattern. By default, the plan that the model ships.
        sequence_parallel: Whether the tensor ranks also share the sequence between blocks.
        sharding: What the replicas share out among themselves: none, optimizer or parameters.
        gradient_dtype: The dtype in which gradients are accumulated and reduced, such as float32.
        master_weights: Whether low-precision weights are updated through fp32 copies.
        offload_optimizer: Whether the optimizer's state and update are on the host.
        comm_hook: How to compress the reduction between replicas: bf16, fp16, or a hook as for DDP.
        comm_state: The first argument of that hook.
        loss_scale_window: Under 16-mixed, the steps without an overflow after which the loss scale grows.
        loss_scale_hysteresis: The overflows after which it shrinks.
        min_loss_scale: Its lower limit.
        save_distributed_checkpoint: Whether a checkpoint is a folder of shards, as at a URL, instead of one file.
        async_checkpoint: Whether training goes on while a checkpoint is written, from a copy in host memory.
        verify_checkpoint_forward: Whether to save the output for `example_input_array`, and compare it on loading.
        process_group_backend: nccl, gloo or ucc. By default nccl on GPUs and gloo on CPUs.
        timeout: How long a rank waits before it raises an error: a timedelta (h:mm:ss in YAML), or seconds.
    """

    strategy_name = "pipe"

    def __init__(
        self,
        *,
        pipeline_parallel_size: Count = "auto",
        data_parallel_size: Count = "auto",
        tensor_parallel_size: int = 1,
        num_microbatches: Count = "auto",
        schedule: str = "auto",
        chunks_per_rank: Count = "auto",
        split_points: Sequence[str | int] | None = None,
        activation_memory: float = 1.0,
        memory_limit: int | float | str | None = None,
        offload_activations: bool | None = None,
        activation_checkpointing: bool | int | str | list[str] | list[type[nn.Module]] | None = None,
        reentrant_checkpointing: bool = False,
        pretrained_weights: str | Path | None = None,
        pretrained_prefix: str | None = None,
        loss_reduction: str = "mean",
        rows_meet_in: str = "auto",
        tensor_parallel_plan: dict[str, Any] | None = None,
        sequence_parallel: bool = False,
        sharding: str = "none",
        gradient_dtype: str | None = None,
        master_weights: bool = False,
        offload_optimizer: bool = False,
        comm_hook: str | Callable[..., Any] | None = None,
        comm_state: Any = None,
        loss_scale_window: int | None = None,
        loss_scale_hysteresis: int = 1,
        min_loss_scale: float | None = None,
        save_distributed_checkpoint: bool = False,
        async_checkpoint: bool = False,
        verify_checkpoint_forward: bool = False,
        process_group_backend: str | None = None,
        timeout: timedelta | float = timedelta(minutes=30),
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        settings = check_arguments(arguments)
        checkpoints = Checkpoints(
            sharded=save_distributed_checkpoint, asynchronous=async_checkpoint, verify_forward=verify_checkpoint_forward
        )
        super().__init__(settings, checkpoints)
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy only the strategy's settings, without the state of a run such as process groups.

        Some libraries save the Trainer's arguments, and so the strategy, with their models.
        """
        own = vars(_unused(type(self), self._arguments))
        added = {name: value for name, value in vars(self).items() if name not in own}
        return _unused, (type(self), self._arguments), added

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _unused(kind: type[PipeStrategy], arguments: Mapping[str, Any]) -> PipeStrategy:
    """Make a fresh strategy for unpickling. It skips a subclass's `__init__`, which may take other arguments."""
    strategy = kind.__new__(kind)
    PipeStrategy.__init__(strategy, **arguments)
    return strategy
