"""Makes the Trainer's ranks and device counts look like those of a DDP job with one process per replica.

`comm/script_ranks.py` does the same for `torch.distributed`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any, TypeVar

from torch.utils.data import DistributedSampler

from lightning_pipe.comm import Topology
from lightning_pipe.comm.script_ranks import as_process, as_replica, script_ranks
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.distributed import collectives_begun
from lightning_pipe.compat.lightning import ClusterEnvironment, Trainer, every, pl
from lightning_pipe.patching import replaced

T = TypeVar("T")


@contextmanager
def as_ddp(trainer: Trainer, topology: Topology, environment: ClusterEnvironment) -> Iterator[None]:
    """A context around a run in which the Trainer and `torch.distributed` look like DDP with one rank per replica."""
    ranks = script_ranks(topology)
    if ranks.size == topology.world.size:
        yield
        return
    nodes, ranks.has_hook_asked = math.gcd(trainer.num_nodes, ranks.size), False
    with ExitStack() as stack:
        stack.enter_context(as_process(topology))
        stack.enter_context(replaced(environment, "global_rank", lambda: ranks.rank))
        stack.enter_context(replaced(environment, "world_size", lambda: ranks.size))
        # Scripts multiply these two to count the replicas.
        for name, count in {"num_nodes": nodes, "num_devices": ranks.size // nodes}.items():
            read = partial(_count_of, trainer, count, getattr(type(trainer), name))
            stack.enter_context(replaced(type(trainer), name, property(read)))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, every(pl.callbacks.BasePredictionWriter)):
                for name in ("write_on_batch_end", "write_on_epoch_end"):
                    write = partial(_on_first_rank, topology, getattr(callback, name))
                    stack.enter_context(replaced(callback, name, write))
        stack.enter_context(internals.setup_hooks_wrapped(trainer, partial(_set_up, topology)))
        yield


def _count_of(trainer: Trainer, count: int, original: property, asked: Trainer) -> int:
    return count if asked is trainer else original.__get__(asked)


def _on_first_rank(topology: Topology, call: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if script_ranks(topology).is_first:
        with as_replica(topology):
            call(*args, **kwargs)


def _set_up(topology: Topology, hook: Callable[[], T]) -> T:
    with script_ranks(topology).noting_requests():
        return with_fallback_to_replica(topology, hook)


def with_fallback_to_replica(topology: Topology, hook: Callable[[], T]) -> T:
    """Call a data hook such as `setup`, and if it raises, call it again with the replica's number as the rank.

    All but a replica's first process see a rank of `world_size` or more, which code that shards data may refuse. There
    is no second call if the first has made a collective call.
    """
    ranks, counts = script_ranks(topology), topology.faults.waits.counts
    before = dict(counts), collectives_begun()
    try:
        return hook()
    except Exception:
        if ranks.is_first or topology.closed or before != (counts, collectives_begun()):
            raise
    with ranks.showing(ranks.replica, is_delegate=False):
        return hook()


@cache
def let_samplers_take(rank: int, replicas: int) -> None:
    """Patch `DistributedSampler` to accept this process's rank, which is beyond the world size that the script sees.

    The sampler then uses `rank % replicas`, the number of this process's replica. The patch is never undone.
    """
    original, refused = DistributedSampler.__init__, (replicas, rank)

    @wraps(original)
    def initialize(
        self: Any, dataset: Any, num_replicas: Any = None, rank: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        rank = rank % replicas if (num_replicas, rank) == refused else rank
        original(self, dataset, num_replicas, rank, *args, **kwargs)

    DistributedSampler.__init__ = initialize  # type: ignore[method-assign]
