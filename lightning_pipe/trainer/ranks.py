"""The base class of the strategy that launches processes, builds their groups and offers Lightning's collectives."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_pipe.comm import Group, Topology
from lightning_pipe.comm.links import connecting_on_demand
from lightning_pipe.comm.reuse import shared_topology
from lightning_pipe.comm.script_ranks import script_rank, script_ranks, world_rank
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.lightning import LightningEnvironment, every, rank_zero_only
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.options import Options
from lightning_pipe.patching import replaced
from lightning_pipe.trainer import checks
from lightning_pipe.trainer.collectives import gather_over, reduce_over
from lightning_pipe.trainer.lifecycle.launch import check_task_count
from lightning_pipe.trainer.lifecycle.supervision import Supervisor
from lightning_pipe.trainer.lifecycle.world import as_ddp, let_samplers_take
from lightning_pipe.trainer.steps.logging import ALREADY_REDUCED
from lightning_pipe.trainer.steps.running import Steps

T = TypeVar("T")


class RanksStrategy(internals.BaseStrategy):
    """The base of `PipeStrategy` that starts the ranks, numbers them, and makes collective calls."""

    is_distributed = True

    def __init__(self, options: Options, backend: str | None, timeout: timedelta) -> None:
        super().__init__()
        self.num_nodes = 1
        self.supervisor = Supervisor()
        self._options, self._backend, self._timeout = options, backend, timeout
        self._topology: Topology | None = None
        self._steps: Steps | None = None
        self._until_return: ExitStack | None = None  # of the Trainer's method that is running

    @property
    def _is_alone(self) -> bool:
        """Whether this rank must skip collectives because the others will never join, as in a save after a failure."""
        return False

    @property
    def steps(self) -> Steps:
        if self._steps is None:
            raise PipeError("The module is not split until the Trainer starts a run.")
        return self._steps

    @property
    def topology(self) -> Topology:
        """The process groups of the pipeline, the replicas and the tensor ranks.

        Raises before the Trainer's first run.
        """
        if self._topology is None:
            raise PipeError("The strategy has no process groups until the Trainer starts a run.")
        return self._topology

    @property
    @override
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank]

    @property
    def _processes(self) -> int:
        return len(self.parallel_devices or ()) * self.num_nodes or 1

    @property
    @override
    def world_size(self) -> int:
        """The number of replicas, not of processes, so that a script sees the job as DDP with one rank per replica."""
        if self._topology is None:
            return self._options.sizes(self._processes)[1]
        ranks = script_ranks(self._topology)
        ranks.size_requests += 1
        return ranks.size

    @property
    @override
    def global_rank(self) -> int:
        """The rank that the script sees: on a replica's first process, the replica's number.

        Its other processes get numbers beyond `world_size`, such that `rank % world_size` is still the replica.
        """
        if self._topology is None:
            return script_rank(super().global_rank, self.world_size, self._options.tensor.size)
        return script_ranks(self._topology).rank

    @property
    @override
    def is_global_zero(self) -> bool:
        if self._topology is None:
            return super().global_rank == 0
        return self._participants.rank == 0

    @property
    def _participants(self) -> Group:
        """The group for a barrier or broadcast that the script calls: all ranks, as a rule.

        In code that one rank runs for its whole replica, such as a loader, it is one rank of each replica.
        """
        return self.topology.replicas if self._is_delegate else self.topology.world

    @property
    def _is_delegate(self) -> bool:
        return self._topology is not None and script_ranks(self._topology).is_delegate

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank % self.world_size}

    def set_world_ranks(self) -> None:
        if self.cluster_environment is not None:
            per_node = len(self.parallel_devices or ())
            self.cluster_environment.set_global_rank(self.node_rank * per_node + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * per_node)
        rank_zero_only.rank = super().global_rank  # type: ignore[attr-defined]

    @override
    def choose_launcher(self) -> internals.ScriptLauncher | None:
        assert self.cluster_environment is not None
        checks.check_accelerator(self.accelerator)
        per_node = len(self.parallel_devices or ())
        check_task_count(self.cluster_environment, per_node, self.num_nodes)
        if self.global_rank >= self.world_size:
            let_samplers_take(self.global_rank, self.world_size)
        if isinstance(self.cluster_environment, every(LightningEnvironment)) and per_node * self.num_nodes == 1:
            return None
        if not self.cluster_environment.creates_processes_externally:
            checks.check_can_start_ranks(per_node)
        # Under torchrun and srun it starts nothing, but checks that the job fits `devices` and `num_nodes`.
        launcher = self.script_launcher(self.cluster_environment, per_node, self.num_nodes)
        launcher.launch = partial(self._launch, launcher.launch)  # type: ignore[method-assign]
        return launcher

    def _launch(self, launch: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run a Trainer method such as `fit` through `launch`, then undo the patches that make the job look like DDP.

        They change the ranks and world size that the script sees. The strategy's `teardown` is too early to undo them,
        since some of the script's hooks follow it.
        """
        with ExitStack() as stack, replaced(self, "_until_return", stack):
            return launch(*args, **kwargs)

    @override
    def setup_environment(self) -> None:
        assert self.cluster_environment is not None
        assert self.lightning_module is not None
        super().setup_environment()
        self.set_world_ranks()
        sizes, device = (*self._options.sizes(self._processes), self._options.tensor.size), self.root_device
        backend = self._backend or ("nccl" if device.type == "cuda" else "gloo")
        if backend == "nccl" and device.type != "cuda":
            raise PipeConfigError(f"process_group_backend='nccl' needs GPUs, but the device is {device}. Use gloo.")
        with connecting_on_demand(self._processes, backend):
            internals.join_process_group(self.cluster_environment, backend, timeout=self._timeout)
        self._topology = shared_topology(sizes, device, backend, self._timeout)
        if self._until_return is not None:
            trainer = self.lightning_module.trainer
            self._until_return.enter_context(as_ddp(trainer, self._topology, self.cluster_environment))

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduce a tensor over the replicas only, since the ranks within a replica all have the same value."""
        if not isinstance(tensor, Tensor) or self._topology is None or group is ALREADY_REDUCED:
            return tensor
        if group is None or group is dist.group.WORLD:
            is_alone = self.topology.replicas.size == 1
            return (reduce_over if is_alone else partial(self._collective, reduce_over))(
                tensor, self.topology.replicas, reduce_op
            )
        return self._collective(internals.reduce_in_group, tensor, group, reduce_op)

    def _collective(self, function: Callable[..., T], *args: Any) -> T:
        return script_ranks(self.topology).call(function, args)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Gather one tensor from each replica, stacked along a new first dimension."""
        if self._topology is not None and (group is None or group is dist.group.WORLD):
            needs_data = self.topology.replicas.size > 1 and not (sync_grads and tensor.requires_grad)
            return (partial(self._collective, gather_over) if needs_data else gather_over)(
                tensor, self.topology.replicas, sync_grads
            )
        return super().all_gather(tensor, group, sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._is_alone:
            return decision
        combine = operator.and_ if all else operator.or_
        reduce = partial(self._participants.reduce_object, what="`strategy.reduce_boolean_decision`")
        return self._collective(reduce, bool(decision), combine)

    @override
    def barrier(self, name: str | None = None) -> None:
        if self._topology is not None and not self._is_alone:
            self._collective(partial(self._participants.barrier, what="`strategy.barrier`"))

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._topology is None:
            return obj
        if not self._is_delegate:
            src = world_rank(src, self._topology.replicas.size, self._topology.tensor.size)
        return self._collective(partial(self._participants.broadcast_object, what="`strategy.broadcast`"), obj, src)

    @override
    def on_validation_end(self) -> None:
        self.supervisor.on_validation_end()

    @override
    def on_exception(self, exception: BaseException) -> None:
        self.supervisor.on_exception(exception)
