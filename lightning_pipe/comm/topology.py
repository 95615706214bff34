"""The ranks of a job as a grid of pipeline x data x tensor, with a group along each axis."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_pipe.comm.channels import Channels
from lightning_pipe.comm.device_watch import finish_queued_work, watchdog_timeout
from lightning_pipe.comm.faults import Faults, open_connections
from lightning_pipe.comm.group import Group
from lightning_pipe.comm.links import connecting_on_demand, is_small
from lightning_pipe.comm.objects import OBJECT_TAG
from lightning_pipe.comm.transport import PAYLOAD_SMS, Transport, neighbours, ring_edges
from lightning_pipe.compat.distributed import nccl_options
from lightning_pipe.compat.pytorch import clear_dtensor_caches
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import duration

BACKENDS = ("nccl", "gloo", "ucc")
DIMENSIONS = ("pipeline_parallel", "data_parallel", "tensor_parallel")


def _validate(sizes: tuple[int, int, int], device: torch.device, backend: str) -> None:
    if not dist.is_initialized():
        raise PipeConfigError("A topology needs the default process group. Call init_process_group first.")
    if backend not in BACKENDS:
        raise PipeConfigError(f"Unknown process group backend {backend!r}. Choose from {', '.join(BACKENDS)}.")
    if backend == "nccl" and device.type != "cuda":
        raise PipeConfigError(f"The nccl backend needs CUDA devices, but the device is {device}. Use gloo.")
    if not dist.is_backend_available(backend):
        raise PipeConfigError(f"This build of torch has no {backend} backend. Use gloo, or another build.")
    world = dist.get_world_size()
    if min(sizes) < 1 or sizes[0] * sizes[1] * sizes[2] != world:
        named = " x ".join(f"{name}_size={size}" for name, size in zip(DIMENSIONS, sizes))
        raise PipeConfigError(
            f"{named} does not fit {world} processes. The sizes must be positive and multiply to {world}: "
            "change them or the number of devices."
        )


def _check_same_sizes(holders: Mapping[tuple[int, int, int], list[int]]) -> None:
    """Raise unless all ranks were given the same pipeline, data and tensor parallel sizes, or they would hang.

    `holders` maps each such triple of sizes to the ranks that were given it.
    """
    for sizes, (rank, *_) in holders.items():
        for name, first, own in zip(DIMENSIONS, next(iter(holders)), sizes):
            if own != first:
                raise PipeConfigError(
                    f"The ranks were started with different settings: {name}_size is {first} on rank 0 but {own} on "
                    f"rank {rank}. Run the same script with the same configuration on every rank."
                )


class Topology:
    """All the process groups of a job. Every rank must build it, with the same arguments but for its own device.

    Tensor ranks are adjacent, then come replicas, and stages are furthest apart. Axes and subgroups with the same
    ranks are one `Group`. Nothing is ever sent on the default process group, so that stays usable after a failure.
    """

    def __init__(
        self,
        pipeline_size: int,
        data_size: int,
        tensor_size: int,
        device: torch.device,
        backend: str,
        timeout: timedelta,
    ) -> None:
        sizes, timeout = (pipeline_size, data_size, tensor_size), duration("timeout", timeout)
        _validate(sizes, device, backend)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device, self.backend, self.timeout = device, backend, timeout
        self._rank, everyone = dist.get_rank(), tuple(range(dist.get_world_size()))
        world = self._build_group(everyone)
        assert world is not None
        # The keys in this store are private to the group, and so to this topology.
        self.faults = Faults(world.get_group_store(), self._rank, len(everyone), timeout)
        self.faults.adopt(world, everyone, backend)
        if backend == "nccl":
            self.faults.watch_device(partial(finish_queued_work, device))
        self._last_tag = OBJECT_TAG
        try:
            self.world = self._wrap(everyone, world)
            self.faults.secret.key = self.world.broadcast_object(secrets.token_bytes(32), what="the job's secret")
            _check_same_sizes(self.world.tally([sizes], what="a check of the parallel sizes"))
            self._groups: dict[tuple[int, ...], Group | None] = {everyone: self.world}
            grid = torch.tensor(everyone, device="cpu").view(sizes)
            rows = [grid.movedim(axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(sizes)]
            self._pipelines: list[list[int]] = rows[0]
            axes = [group for axis in rows for group in self._own_groups(axis)]
            self.pipeline, self.replicas, self.tensor = axes
            groups = [axis.process_group for axis in axes]
            # DTensor would give results the equal mesh of an earlier topology, whose groups may be closed.
            clear_dtensor_caches(device)
            self.mesh = DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=DIMENSIONS)
            self.channels = Channels(self)
        except BaseException as error:
            self.abort(f"{type(error).__name__}: {error}")
            raise

    @property
    def closed(self) -> bool:
        """Whether the process groups have been closed, here or by any rank's failure, and must be built again."""
        return self.faults.closed

    @property
    def reason(self) -> str | None:
        """The error message of the first rank that failed, or None if no failure has stopped the job."""
        return self.faults.reason

    def close(self) -> None:
        """Destroy the groups. It waits for nobody, so peers that still need this rank get a `PeerFailure`."""
        self.faults.close()

    def abort(self, reason: str) -> None:
        """Destroy this rank's process groups, and make all other ranks raise a `PeerFailure` with this `reason`."""
        self.faults.abort(reason)

    def pipeline_subgroup(self, pipeline_ranks: tuple[int, ...]) -> Group | None:
        """A group of the given pipeline ranks within this rank's pipeline, or None if this rank is not one of them.

        Collective over all ranks, since every pipeline gets such a group.
        """
        self.faults.check()
        members = sorted(set(pipeline_ranks))
        if not members or members[0] < 0 or members[-1] >= self.pipeline.size:
            raise PipeConfigError(f"{pipeline_ranks} must name pipeline ranks from 0 to {self.pipeline.size - 1}.")
        rows = [[pipeline[member] for member in members] for pipeline in self._pipelines]
        if any(tuple(row) not in self._groups for row in rows):
            self.world.barrier(what="new groups")  # an abort can end this wait, but not the one inside new_group
        return next(iter(self._own_groups(rows)), None)

    def connect(self, separate_payloads: bool | None = None) -> Transport:
        """Open connections to the previous and next pipeline ranks, for `Channels`. Collective over all ranks.

        With `separate_payloads`, the default except on gloo, device tensors get two-rank process groups of their own.
        """
        self.faults.check()
        if separate_payloads is None:
            separate_payloads = self.backend != "gloo"
        payload_groups = {}
        for ranks in self._pipelines if separate_payloads else ():
            for sender, receiver in ring_edges(len(ranks)):
                if (group := self._new_group(sorted((ranks[sender], ranks[receiver])), PAYLOAD_SMS)) is not None:
                    payload_groups[sender, receiver] = group
        self._last_tag += 1
        own = self.pipeline
        # Payloads that travel apart are retired by what gloo's frames tell of the peer's progress.
        local = {} if separate_payloads else own.local_lanes(neighbours(own.rank, own.size))
        transport = Transport(
            own.ranks, own.rank, self.device, self.faults, own.host, self._last_tag, payload_groups, local
        )
        transport.warm_up()
        return transport

    def _own_groups(self, rows: Sequence[Sequence[int]]) -> list[Group]:
        """Create a process group for each list of ranks in `rows`, and return those that this rank is in.

        Collective over all ranks: torch needs non-members to take part in creating a group.
        """
        keys = [tuple(row) for row in rows]
        for ranks in keys:
            if ranks not in self._groups:
                group = self._new_group(ranks)
                self._groups[ranks] = None if group is None else self._wrap(ranks, group)
        return [own for ranks in keys if (own := self._groups[ranks]) is not None]

    def _new_group(self, ranks: Sequence[int], most_sms: int | None = None) -> dist.ProcessGroup | None:
        if (group := self._build_group(ranks, most_sms)) is not None:
            self.faults.adopt(group, ranks, self.backend)
        return group

    def _build_group(self, ranks: Sequence[int], most_sms: int | None = None) -> dist.ProcessGroup | None:
        timeout = watchdog_timeout(self.timeout) if self.backend == "nccl" else self.timeout
        options = nccl_options(most_sms, timeout) if most_sms and self.backend == "nccl" else None
        with connecting_on_demand(len(ranks), self.backend):
            group = dist.new_group(list(ranks), timeout=timeout, backend=self.backend, pg_options=options)
        if self._rank not in ranks:
            return None
        if self.backend == "gloo" and not is_small(len(ranks)):
            open_connections(group)
        return group

    def _wrap(self, ranks: tuple[int, ...], group: dist.ProcessGroup) -> Group:
        if self.backend == "gloo" or len(ranks) == 1:
            return Group(ranks, group, group, self.device, self.faults)
        wrapped = Group(ranks, group, self._new_host_group(ranks, group), self.device, self.faults)
        wrapped.all_reduce(torch.zeros(1, device=self.device))  # connects now, not in the middle of a schedule
        return wrapped

    def _new_host_group(self, ranks: tuple[int, ...], beside: dist.ProcessGroup) -> dist.ProcessGroupGloo:
        # Not by new_group: if the default group is bound to a GPU, that has the non-members split its communicator.
        store = dist.PrefixStore("host", beside.get_group_store())
        with connecting_on_demand(len(ranks), "gloo"):
            host = dist.ProcessGroupGloo(store, beside.rank(), len(ranks), self.timeout)
        if not is_small(len(ranks)):
            open_connections(host)
        self.faults.adopt(host, ranks, "gloo")
        return host
