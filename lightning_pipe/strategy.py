"""The Lightning strategy. It adapts the Trainer's hooks and leaves the work to the other parts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _init_dist_connection, _sync_ddp
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pipe import options
from lightning_pipe.adapters import checks
from lightning_pipe.adapters.building import building_context
from lightning_pipe.adapters.checkpoints import Checkpoints
from lightning_pipe.adapters.collectives import gather_over, reduce_over
from lightning_pipe.adapters.data import share_loader
from lightning_pipe.adapters.logging import ALREADY_REDUCED
from lightning_pipe.adapters.metrics import sync_metrics_over_replicas
from lightning_pipe.adapters.precision import shared_overflow, whole_model_norm
from lightning_pipe.adapters.steps import Steps
from lightning_pipe.adapters.summary import adapt_summaries
from lightning_pipe.comm import Topology
from lightning_pipe.comm.topology import BACKENDS
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.replay.randomness import derive_seed
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.schedule import schedule_name

T = TypeVar("T")
Count = int | Literal["auto"]


class PipeStrategy(ParallelStrategy):
    """Trains an unmodified LightningModule as a pipeline of stages, with replicas of it if wanted.

    Args:
        pipeline_parallel_size: Ranks in one pipeline. By default, all that the replicas leave.
        data_parallel_size: Replicas of the pipeline. By default 1, or what a given pipeline size leaves.
        tensor_parallel_size: Must be 1.
        num_microbatches: Parts that each batch is cut into. By default four per pipeline rank.
        schedule: auto, gpipe, 1f1b, interleaved, zero_bubble or zbv.
        chunks_per_rank: Stages on each rank.
        split_points: Names of the modules that begin the second and later stages. By default, balanced by cost.
        activation_memory: Allowance for activations, relative to the fullest rank under 1f1b.
        activation_checkpointing: What to recompute in backward: every nth block, or the modules of these classes.
        reentrant_checkpointing: Whether to recompute with torch's reentrant checkpoint.
        pretrained_weights: A safetensors file, or a folder of them, that each rank reads its own weights from.
        pretrained_prefix: The submodule that those weights belong to. By default it is found from their names.
        loss_reduction: Whether the step's loss is a mean or a sum over its rows.
        save_distributed_checkpoint: Whether a checkpoint is a folder with a shard for each rank, or a single file.
        async_checkpoint: Whether training goes on while a checkpoint is written, from a copy in host memory.
        verify_checkpoint_forward: Whether to save the output for `example_input_array`, and compare it on loading.
        process_group_backend: nccl, gloo or ucc. By default nccl on GPUs and gloo on CPUs.
        timeout: How long a rank waits for another before it raises an error.
    """

    strategy_name = "pipe"
    is_distributed = True

    def __init__(
        self,
        *,
        pipeline_parallel_size: Count = "auto",
        data_parallel_size: Count = "auto",
        tensor_parallel_size: int = 1,
        num_microbatches: Count = "auto",
        schedule: str = "auto",
        chunks_per_rank: Count = "auto",
        split_points: list[str] | None = None,
        activation_memory: float = 1.0,
        activation_checkpointing: int | list[str] | list[type[nn.Module]] | None = None,
        reentrant_checkpointing: bool = False,
        pretrained_weights: str | Path | None = None,
        pretrained_prefix: str | None = None,
        loss_reduction: Literal["mean", "sum"] = "mean",
        save_distributed_checkpoint: bool = True,
        async_checkpoint: bool = False,
        verify_checkpoint_forward: bool = False,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        super().__init__()
        if tensor_parallel_size != 1:
            raise PipeConfigError(f"Got tensor_parallel_size={tensor_parallel_size!r}, but only 1 is supported.")
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise PipeConfigError(f"Got timeout={timeout!r}. Give a positive datetime.timedelta.")
        self._options = options.Options(
            options.count_or_auto("pipeline_parallel_size", pipeline_parallel_size),
            options.count_or_auto("data_parallel_size", data_parallel_size),
            options.count_or_auto("num_microbatches", num_microbatches),
            schedule_name(schedule),
            options.count_or_auto("chunks_per_rank", chunks_per_rank),
            options.names("split_points", split_points),
            options.positive("activation_memory", activation_memory),
            options.one_of("loss_reduction", loss_reduction, ("mean", "sum")),
            options.interval_or_classes("activation_checkpointing", activation_checkpointing),
            bool(reentrant_checkpointing),
            None if pretrained_weights is None else str(pretrained_weights),
            pretrained_prefix,
        )
        self._backend = process_group_backend and options.one_of(
            "process_group_backend", process_group_backend, BACKENDS
        )
        self._timeout = timeout
        self.num_nodes = 1
        self.checkpoints = Checkpoints(
            sharded=save_distributed_checkpoint, asynchronous=async_checkpoint, verify_forward=verify_checkpoint_forward
        )
        self._topology: Topology | None = None
        self._steps: Steps | None = None
        self._shard_iterables: bool | None = None

    @property
    def topology(self) -> Topology:
        """The groups of ranks, from the start of the first run."""
        if self._topology is None:
            raise PipeError("The strategy has no process groups until the Trainer starts a run.")
        return self._topology

    @property
    def steps(self) -> Steps:
        if self._steps is None:
            raise PipeError("The module is not split until the Trainer starts a run.")
        return self._steps

    @property
    @override
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank]

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        _, replicas = self._options.sizes(self.world_size)
        return {"num_replicas": replicas, "rank": self.global_rank % replicas}

    def set_world_ranks(self) -> None:
        if self.cluster_environment is not None:
            per_node = len(self.parallel_devices or ())
            self.cluster_environment.set_global_rank(self.node_rank * per_node + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * per_node)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    @override
    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        checks.check_accelerator(self.accelerator)
        per_node = len(self.parallel_devices or ())
        self._options.sizes(per_node * self.num_nodes)
        if isinstance(self.cluster_environment, LightningEnvironment) and per_node * self.num_nodes == 1:
            return
        if not self.cluster_environment.creates_processes_externally:
            checks.check_can_start_ranks(per_node)
        # Under torchrun and srun it starts nothing, but checks that the job fits `devices` and `num_nodes`.
        self._launcher = _SubprocessScriptLauncher(self.cluster_environment, per_node, self.num_nodes)

    @override
    def setup_environment(self) -> None:
        assert self.cluster_environment is not None
        assert self.lightning_module is not None
        super().setup_environment()
        reset_seed()
        self.set_world_ranks()
        sizes = self._options.sizes(self.world_size)
        backend = self._backend or ("nccl" if self.root_device.type == "cuda" else "gloo")
        if backend == "nccl" and self.root_device.type != "cuda":
            raise PipeConfigError(
                f"process_group_backend='nccl' needs GPUs, but the device is {self.root_device}. Use gloo."
            )
        _init_dist_connection(self.cluster_environment, backend, timeout=self._timeout)
        if self._topology is None or self._topology.closed:
            self._topology = Topology(*sizes, 1, self.root_device, backend, self._timeout)
        self.checkpoints.begin(self.lightning_module.trainer, self._topology, self.checkpoint_io)
        checks.check_module(self.lightning_module.trainer, self.lightning_module, sizes[0])

    @override
    def setup(self, trainer: Trainer) -> None:
        module, topology = self.lightning_module, self.topology
        assert self.accelerator is not None
        assert module is not None
        self.accelerator.setup(trainer)
        if self._layer_sync is not None and trainer.state.fn == TrainerFn.FITTING:
            checks.refuse_sync_batchnorm()
        self.precision_plugin.convert_module(module)
        # Read without drawing, so that loaders shuffle as they would on one device.
        seed = topology.world.broadcast_object(derive_seed(torch.get_rng_state().numpy().tobytes()))
        self._steps = Steps(module, Pipeline(module, topology, self._options), seed)
        self.model_to_device()
        self.checkpoints.attach(self._steps)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            checks.check_optimizers(self.optimizers, module)
        self.setup_precision_plugin()
        adapt_summaries(trainer)
        self._adapt_metrics()
        # Tensors made in inference mode keep no count of writes, and replay needs it.
        trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False
        trainer.predict_loop.inference_mode = False

    @override
    def connect(self, model: Any) -> None:
        super().connect(model)
        connector = model.trainer._accelerator_connector
        if self._shard_iterables is None:
            self._shard_iterables = connector.use_distributed_sampler
        # The sampler that Lightning adds would shuffle even for a single replica.
        connector.use_distributed_sampler &= self.distributed_sampler_kwargs["num_replicas"] > 1

    def _adapt_metrics(self) -> None:
        assert self.lightning_module is not None
        callbacks = self.lightning_module.trainer.callbacks  # type: ignore[attr-defined]
        sync_metrics_over_replicas([self.lightning_module, *callbacks], self.topology.replicas)

    on_validation_start = on_test_start = on_predict_start = _adapt_metrics

    @override
    def on_train_start(self) -> None:
        self._adapt_metrics()
        self.checkpoints.on_train_start()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.checkpoints.check()

    @override
    def teardown(self) -> None:
        self.checkpoints.end()
        super().teardown()

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.checkpoints.module_state()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        self.checkpoints.save(checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        self.checkpoints.remove(filepath)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoints.load(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.checkpoints.load_weights(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.checkpoints.load_training_state(checkpoint)

    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return building_context(self.precision_plugin, empty_init)

    @override
    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        self.lightning_module.to(self.root_device)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module is not None
        predicting = self.lightning_module.trainer.predicting
        return share_loader(
            dataloader, self.topology, shard_iterables=bool(self._shard_iterables), predicting=predicting
        )

    @override
    def training_step(self, *args: Any) -> Any:
        return self.steps.train(*args)

    @override
    def validation_step(self, *args: Any) -> Any:
        return self.steps.evaluate("validation_step", *args)

    @override
    def test_step(self, *args: Any) -> Any:
        return self.steps.evaluate("test_step", *args)

    @override
    def predict_step(self, *args: Any) -> Any:
        return self.steps.evaluate("predict_step", *args)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        self.steps.accumulating = True
        try:
            yield
        finally:
            self.steps.accumulating = False

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with (
            whole_model_norm(self.topology, lambda: self.steps.gradients),
            shared_overflow(self.precision_plugin, self.topology),
        ):
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Combine a value over the replicas. The stages of one pipeline all have the same."""
        if not isinstance(tensor, Tensor) or group is ALREADY_REDUCED or self._topology is None:
            return tensor
        if group is None or group is dist.group.WORLD:
            return reduce_over(tensor, self.topology.replicas, reduce_op)
        return _sync_ddp(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Stack a value of each replica."""
        if self._topology is not None and (group is None or group is dist.group.WORLD):
            return gather_over(tensor, self.topology.replicas, sync_grads)
        return super().all_gather(tensor, group, sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self.checkpoints.is_abandoned:
            return decision
        decisions = self.topology.world.all_gather_object(bool(decision))
        return False not in decisions if all else True in decisions

    @override
    def barrier(self, name: str | None = None) -> None:
        if self._topology is not None and not self.checkpoints.is_abandoned:
            self.topology.world.barrier()

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj if self._topology is None else self.topology.world.broadcast_object(obj, src)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._topology is not None:
            notes = "".join(f" ({note})" for note in getattr(exception, "__notes__", ()))
            self._topology.abort(f"{type(exception).__name__}: {exception}{notes}")
