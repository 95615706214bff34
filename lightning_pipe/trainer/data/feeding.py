"""One rank of each replica reads the loader, and hands every batch to the other stages and tensor ranks."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from lightning_pipe import randomness
from lightning_pipe.comm import Topology
from lightning_pipe.comm.codec import Pinned
from lightning_pipe.comm.script_ranks import as_replica, from_first_rank
from lightning_pipe.comm.together import together
from lightning_pipe.compat.lightning import pl_worker_init_function, rank_zero_warn, sized_len
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.trainer.data import sharding
from lightning_pipe.trainer.data import state as data_state

T = TypeVar("T")
Exchanging = Callable[[], AbstractContextManager[None]]
REPLICA_STATES = "lightning_pipe_replica_states"


def share_loader(
    loader: Any, topology: Topology, *, shard_iterables: bool, predicting: bool, exchanging: Exchanging = nullcontext
) -> object:
    """Wrap a loader so that one rank of each replica reads it, and broadcasts the batches to the others.

    All ranks must call this, and iterate the result, together. `exchanging()` is a context to enter around each batch's
    communication, but not around the reading itself.
    """
    if isinstance(loader, SharedLoader):  # a CombinedLoader keeps what an earlier run put into it
        loader = loader.__wrapped__
    if topology.world.size == 1:
        return loader
    if int(os.environ.get("PL_SEED_WORKERS", 0)) and getattr(loader, "worker_init_fn", False) is None:
        loader.worker_init_fn = partial(pl_worker_init_function, rank=topology.replicas.rank)
    is_stateful = all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))
    feed = _Feed(loader, topology, predicting, exchanging)
    feed.prepare(shard_iterables)
    return (SharedStatefulLoader if is_stateful else SharedLoader)(loader, feed)


class SharedLoader:
    """A proxy for a DataLoader: iterating it reads a batch on one rank of the replica and broadcasts it to the rest."""

    __wrapped__: Any
    _feed: "_Feed"

    def __init__(self, loader: Any, feed: "_Feed") -> None:
        vars(self).update(__wrapped__=loader, _feed=feed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _identity, (self.__wrapped__,)  # process groups mean nothing elsewhere

    def __len__(self) -> int:
        if self._feed.length is None:
            raise TypeError(f"{type(self.__wrapped__).__name__} has no length")
        return self._feed.length

    def __iter__(self) -> Iterator[Any]:
        return self._feed.start()


class SharedStatefulLoader(SharedLoader):
    """A `SharedLoader` for a loader with a resumable position, such as torchdata's `StatefulDataLoader`.

    Its `state_dict` gathers the states of all replicas, since Lightning saves only what rank 0 returns.
    """

    def state_dict(self) -> dict[str, Any]:
        if self._feed.topology.closed:  # a callback tries to save after a failure, which the strategy declines
            return {}
        found = self._feed.on_all_readers(self.__wrapped__.state_dict, list)
        return found[0] if len(found) == 1 else {REPLICA_STATES: found}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        states = state[REPLICA_STATES] if is_per_replica(state) else [state]
        replicas = self._feed.topology.replicas
        if len(states) != replicas.size:
            rank_zero_warn(
                f"The loader's state was saved with {len(states)} data-parallel replica(s) and is resumed with "
                f"{replicas.size}, so the rest of this epoch may repeat or skip samples."
            )
        self._feed.opened = None

        def load() -> None:
            self.__wrapped__.load_state_dict(states[replicas.rank % len(states)])

        self._feed.on_all_readers(load, list, across_replicas=False)


def is_per_replica(state: Any) -> bool:
    return isinstance(state, dict) and REPLICA_STATES in state


def from_reader(value: Any, topology: Topology) -> Any:
    """Broadcast a value from the rank that reads the loader to the other ranks of its replica."""
    return from_first_rank(value, topology, "the loader's data")


def _start_workers(loader: Any) -> Iterator[Any]:
    """Return `iter(loader)`, with existing objects hidden from the garbage collector while its workers are forked.

    A worker would crash if it collected a closed gloo group that it had inherited.
    """
    if not getattr(loader, "num_workers", 0) or gc.get_freeze_count():
        return iter(loader)
    gc.freeze()
    try:
        return iter(loader)
    finally:
        gc.unfreeze()


def _identity(value: Any) -> Any:
    return value


class _Effects(NamedTuple):
    """The side effects of reading a loader, for the ranks that do not read: changed attributes and random states."""

    changes: list[data_state.Update]
    torch_state: randomness.TorchState
    host_state: randomness.HostState


class _Feed:
    """Reads a loader on one rank of a replica, and broadcasts its batches, length and errors to the other ranks."""

    def __init__(self, loader: Any, topology: Topology, predicting: bool, exchanging: Exchanging) -> None:
        self.loader, self.topology, self.predicting, self.exchanging = loader, topology, predicting, exchanging
        self.reads = topology.pipeline.rank == topology.tensor.rank == 0
        self.length: int | None = None
        self.is_round_robin = False
        self.opened: Iterator[Any] | None = None  # an epoch that was begun to look at its first batch
        self._watch = data_state.Watch(loader)
        self._is_alone = topology.replicas.size == topology.world.size

    def watched(self, action: Callable[[], Any]) -> Any:
        """Run `action`, such as fetching a batch, and record its changes to the loader, to send to the other ranks."""
        if self._is_alone:
            return action()
        with self._watch.watching(), as_replica(self.topology):
            return action()

    def broadcast(self, value: Any) -> Any:
        """Send a value from the rank that reads the loader to the rest of its replica.

        The side effects of reading go with it: changed attributes of the loader, and the random generators' states.
        """
        if self._is_alone:
            return value
        device = self.topology.device
        if self.reads:
            effects = _Effects(self._watch.changes, randomness.torch_state(device), randomness.host_state())
            from_reader((effects, value), self.topology)
            return value
        effects, value = from_reader(None, self.topology)
        data_state.apply(effects.changes, self.loader)
        randomness.set_torch_state(effects.torch_state, device)
        randomness.set_host_state(effects.host_state)
        return value

    def on_all_readers(
        self, action: Callable[[], Any], combine: Callable[[list[Any]], T], *, across_replicas: bool = True
    ) -> T:
        """Run `action` on the rank of each replica that reads the loader, and return `combine(results)` on all ranks.

        If it fails anywhere, all ranks raise.
        """
        return self.on_reader(lambda: self.among_readers(action, combine, across_replicas))

    def among_readers(self, action: Callable[[], Any], combine: Callable[[list[Any]], T], across_replicas: bool) -> T:
        if across_replicas and self.topology.replicas.size > 1:
            return self.topology.replicas.together(partial(self.watched, action), combine, what="the replicas' loaders")
        return combine([self.watched(action)])

    def on_reader(self, action: Callable[[], T]) -> T:
        """Run `action` only on the rank that reads the loader, and give its result or error to the whole replica."""
        return together(action if self.reads else lambda: None, self.broadcast)

    def prepare(self, shard_iterables: bool) -> None:
        self.on_all_readers(partial(sharding.sampler_shard, self.loader), sharding.check_sampler_shards)
        if shard_iterables and self.topology.replicas.size > 1:
            is_stream, are_alike = self.on_all_readers(
                self._peek, lambda prints: (prints[0] is not None, len(set(prints)) == 1)
            )
            self.is_round_robin = is_stream and are_alike
            if is_stream and not are_alike:
                rank_zero_warn(
                    "The replicas' iterable data begins with different batches, so it is taken to be sharded already. "
                    "If it only shuffles, every replica reads all of it: then seed it, or shard it by replica."
                )
        self._update_length(lambda: None)

    def _peek(self) -> bytes | None:
        if not sharding.is_stream(self.loader):
            return None
        batches = _start_workers(self.loader)
        first = list(islice(batches, 1))
        self.opened = chain(first, batches)  # kept, because a stream may not start over
        return sharding.fingerprint(first)

    def _update_length(self, first: Callable[[], None]) -> None:
        """Give all ranks the loader's current number of batches, which may change between epochs. Collective.

        The rank that reads the loader calls the function `first` beforehand, as to start the epoch's iterator.
        """
        replicas = self.topology.replicas

        def length() -> int | None:
            first()
            found = sized_len(self.loader)
            if found is None or not self.is_round_robin:
                return found
            return sharding.round_robin_length(found, replicas.size, replicas.rank, pad=not self.predicting)

        self.length = self.on_all_readers(length, sharding.common_length, across_replicas=not self.predicting)

    def start(self) -> Iterator[Any]:
        epoch = _Epoch(self)
        self._update_length(epoch.open)
        return epoch


class _Epoch:
    """The iterator for one epoch of a `SharedLoader`. It raises if some replicas run out of batches before others."""

    def __init__(self, feed: _Feed) -> None:
        self._feed, self._topology = feed, feed.topology
        self._batches: Iterator[Any] = iter(())
        self._count = 0
        self._ended = False

    def open(self) -> None:
        feed, replicas = self._feed, self._topology.replicas
        self._batches, feed.opened = feed.opened or _start_workers(feed.loader), None
        if feed.is_round_robin:
            self._batches = sharding.round_robin(self._batches, replicas.size, replicas.rank, pad=not feed.predicting)

    def __iter__(self) -> "_Epoch":
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        with ExitStack() as stack:
            if not self._feed.reads:
                stack.enter_context(self._feed.exchanging())
            message = self._feed.on_reader(partial(self._read, stack))
        if message is None:
            self._ended = True
            raise StopIteration
        self._count += 1
        return message.value

    def _read(self, stack: ExitStack) -> Pinned | None:
        feed = self._feed
        taken: list[Any] = []

        def take() -> bool:
            try:
                taken.extend(islice(self._batches, 1))
            finally:
                stack.enter_context(feed.exchanging())
            return bool(taken)

        if not feed.among_readers(take, self._all_have_more, not feed.predicting):
            return None
        return Pinned(taken[0])  # or its copy to the device would make the host wait

    def _all_have_more(self, have_more: list[bool]) -> bool:
        if any(have_more) and (dry := [replica for replica, has in enumerate(have_more) if not has]):
            raise PipeConfigError(
                f"Replica(s) {dry} ran out of data after {self._count} batches while the others have more. Give every "
                "replica as many batches, by padding or dropping the last ones."
            )
        return have_more[0]
