"""The base of the store: its records, reading a tensor's value from any rank, and the protocol around each write."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_pipe.comm import Group, Topology
from lightning_pipe.comm.rpc import Rpc
from lightning_pipe.comm.waits import user_code
from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.weights.remote import Remote, TensorMeta, make_proxy, take_over
from lightning_pipe.weights.store.cells import Handle, Recipe, StoreCell, follow
from lightning_pipe.weights.store.changes import GRADIENT, STATE, History, WeightChange
from lightning_pipe.weights.store.reading import PrefetchRequests, ReadRequest, ReadServer, WeightReader
from lightning_pipe.weights.store.rendezvous import Arrival, RendezvousLog, rendezvous
from lightning_pipe.weights.store.table import Table


class RankStatus(NamedTuple):
    """What a rank tells the others before a write and at a hook's end: which dependents it has made or dropped.

    `join` merges two ranks' reports, and keeps only the dependents that are in both.
    """

    fresh: dict[str, int]  # how many live dependents each recipe has made
    unused: frozenset[Hashable]
    needs_more: bool  # some rank has yet to fetch something, or has changes to pass on
    has_changed: bool = False

    def join(self, other: "RankStatus") -> "RankStatus":
        fresh = {digest: count for digest, count in self.fresh.items() if other.fresh.get(digest) == count}
        needs_more = self.needs_more or other.needs_more or self.fresh != other.fresh
        return RankStatus(fresh, self.unused & other.unused, needs_more, self.has_changed or other.has_changed)


class StateKeeper(Protocol):
    """The interface through which the store lets a hook read and write `optimizer.state` entries on other ranks."""

    def open(self) -> None: ...
    def cell(self, key: tuple) -> StoreCell: ...
    def answer(self, query: Any) -> Any: ...
    def collect_edits(self) -> bool: ...
    def apply_edits(self) -> None: ...
    def close(self) -> None: ...


class StoreState:
    """What one rank knows of the tensors in the store, and its RPC endpoint for reading those of other ranks.

    `Store` adds opening, closing and the dispatch of torch operations. Building it is collective over the world.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology, self.table = topology, Table(self)
        self.stage, self.stages = topology.pipeline.rank, frozenset(range(topology.pipeline.size))
        self.is_open = self.has_diverged = False
        self.entries = 0  # how often tensors have been entered, which all ranks do together
        self.module_number = -1  # of the module that is running
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.changes: dict[WeightChange, History] = {}  # that other ranks may lack
        self.unaligned: dict[WeightChange, History] = {}  # likewise, for the other replicas
        # The next four go by `weight_id`.
        self.assigned: dict[Hashable, Tensor | None] = {}  # gradients that the script has given to remote weights
        self.bound: dict[Hashable, tuple[StoreCell, tuple]] = {}  # the cell and path before `.data` was assigned
        self.tied: dict[Hashable, tuple[StoreCell, tuple]] = {}  # what other ranks hold, and was assigned to a `.data`
        self._gradients: dict[Hashable, Tensor] = {}  # of this rank's weights when the store opened
        self._transient_cells: dict[Hashable, StoreCell] = {}  # of gradients and optimizer state, while open
        self._gradient_metadata: dict[frozenset[int], dict[Hashable, TensorMeta]] = {}
        self._rendezvous_count, self._undo = 0, ExitStack()
        self.spans_replicas = False
        self.states: StateKeeper | None = None
        first = topology.tensor.rank
        self._ranks = [
            rank - first + share for rank in topology.pipeline.ranks for share in range(topology.tensor.size)
        ]
        self._rendezvous_log = RendezvousLog()
        self.server = ReadServer(self.cell, self._describe, topology.device)
        self.rpc = Rpc(topology, self._answer, self._ranks)
        self.reader = WeightReader(topology, self.rpc, self.server, self.cell)

    def _answer(self, request: ReadRequest | Arrival) -> Any:
        if isinstance(request, PrefetchRequests):
            return self.server.answer_all(request)
        return self._rendezvous_log.arrive(request) if isinstance(request, Arrival) else self.server.answer(request)

    def number_of(self, module: Any) -> int:
        self.entries += 1
        return self._numbers.setdefault(module, self.entries)

    def owner(self, holders: frozenset[int]) -> str:
        return f"rank {self.topology.pipeline.ranks[min(holders)]} (pipeline rank {min(holders)})"

    @property
    def axes(self) -> list[Group]:
        """The groups that open the store together: pipeline, tensor ranks and, for resting weights, replicas."""
        return [self.topology.pipeline, self.topology.tensor, *[self.topology.replicas] * self.spans_replicas]

    def combined(self, own: Any, join: Any, what: str) -> Any:
        for group in self.axes:
            own = group.reduce_object(own, join, what=what) if group.size > 1 else own
        return own

    @contextmanager
    def writing(self, purpose: Hashable) -> Iterator[None]:
        """A context for a hook's write to weights. It first waits for all ranks to reach the write named `purpose`.

        Once some rank has failed to come (`has_diverged`), later writes in that hook do not wait.
        """
        fresh = self._fresh()
        status = None if self.has_diverged else self._rendezvous(purpose, self._status(fresh))
        self._resolve(fresh, status.fresh if status else {})
        del fresh
        if status is not None and status.needs_more:
            # The new keys hold, even if the ranks diverge now.
            self.server.advance((self.server.clock[0], self._rendezvous_count))
            self._rendezvous("all have fetched", RankStatus({}, frozenset(), False))
        if status is not None and not self.has_diverged:
            self._drop(status.unused)
        try:
            yield
        finally:
            if not self.has_diverged:
                self.server.advance((self.server.clock[0], self._rendezvous_count))

    def _rendezvous(self, purpose: Hashable, status: RankStatus) -> RankStatus | None:
        self._rendezvous_count += 1
        world = self.topology.world
        ranks = range(world.size) if self.spans_replicas else self._ranks
        everyone = rendezvous(
            self.rpc, Arrival(self.server.clock[0], self._rendezvous_count, world.rank, ranks, purpose, status)
        )
        self.has_diverged = everyone is None
        return None if everyone is None else reduce(RankStatus.join, everyone)

    def _fresh(self) -> dict[str, list[StoreCell]]:
        found = defaultdict(list)
        for cell in list(self.table.fresh.values()):
            if cell.handles:
                can_stay = cell.is_known and not (self.spans_replicas and cell.is_divided)
                found[cell.recipe.digest if cell.recipe and can_stay else ""].append(cell)
        return found

    def _status(self, fresh: dict[str, list[StoreCell]]) -> RankStatus:
        counts = {digest: len(cells) for digest, cells in fresh.items() if digest}
        return RankStatus(counts, frozenset(self.table.unused), "" in fresh)

    def _resolve(self, fresh: dict[str, list[StoreCell]], common: dict[str, int]) -> None:
        """Drop the recipes of the new dependents, `fresh`, since a write to their weights would outdate those.

        One that all ranks have made (`common`) stays with its holder under a key. Any other is fetched here now.
        """
        self.table.fresh.clear()
        for digest, cells in fresh.items():
            for index, cell in enumerate(cells):
                if digest in common:
                    cell.key, cell.recipe = (digest, index, self.server.clock[0], self._rendezvous_count), None
                    self.table.cells[cell.key] = cell
                else:
                    self.localize(cell)

    def _drop(self, unused: frozenset[Hashable]) -> None:
        for key in unused:
            self.table.unused.discard(key)
            self.table.cells.pop(key, None)

    def localize(self, cell: StoreCell) -> None:
        """Give this rank its own copy of a dependent, fetched from the holder, as when no other rank has made it.

        Its tensors become ordinary ones. DTensors and remote GPU tensors stay in the store, backed by host memory.
        """
        tensors = cell.tensors()
        remote = [tensor for _, tensor in tensors if isinstance(tensor, Remote)]
        if remote or cell.is_divided:
            cell.private = self.reader.whole(cell, max((each.nbytes for each in remote), default=0))
        cell.key = cell.recipe = None
        if any(handle.weight_id is not None for handle, _ in tensors):
            return
        if cell.private is None or all(each.is_cpu and not isinstance(each, DTensor) for _, each in tensors):
            for handle, tensor in tensors:
                self.table.detach(handle)
                if cell.private is not None:
                    take_over(tensor, follow(handle.path, cell.private))

    def cell(self, key: Any) -> StoreCell:
        if key[0] == STATE and self.states is not None:
            return self._transient_cells.get(key) or self._transient_cells.setdefault(key, self.states.cell(key))
        if key[0] != GRADIENT:
            return self.table.cells[key]
        if (cell := self._transient_cells.get(key)) is None:
            own, handle = self._gradients.get(key[1]), self.table.weights.get(key[1])
            weight = handle.cell if handle else StoreCell("a weight", frozenset({self.stage}))
            cell = StoreCell(f"{weight.name}.grad", weight.holders, weight.is_divided, weight.leader, key)
            cell.data = None if own is None else own.detach()
            cell = self._transient_cells.setdefault(key, cell)
        return cell

    def gradient(self, weight: Tensor, handle: Handle) -> Tensor | None:
        weight_id, holders = handle.weight_id, handle.cell.holders
        if not isinstance(weight, Remote):
            if (own := weight.grad) is not None and own is self._gradients.get(weight_id) and not self.table.find(own):
                self.table.attach(own, self.cell((GRADIENT, weight_id)))
            return own
        if weight_id is None or weight_id in self.assigned:
            given = self.assigned.get(weight_id)
        else:
            if holders not in self._gradient_metadata:
                self._gradient_metadata[holders] = self.reader.ask(holders, None).value
            metadata = self._gradient_metadata[holders].get(weight_id)
            given = metadata and self.make_proxy(
                metadata._replace(device=weight.device), self.cell((GRADIENT, weight_id))
            )
        return _with_local_gradient(weight, given)

    def _describe(self, query: Any) -> Any:
        if query is not None and self.states is not None:
            return self.states.answer(query)
        return {weight_id: TensorMeta.of(gradient) for weight_id, gradient in self._gradients.items()}

    def make_proxy(self, metadata: TensorMeta, cell: StoreCell, path: tuple[Recipe, ...] = ()) -> Tensor:
        tensor = make_proxy(metadata, cell.name, self.owner(cell.holders))
        self.table.attach(tensor, cell, path)
        return tensor

    def is_local(self, tensor: Tensor) -> bool:
        """Whether this tensor object has its current data, or this rank's shard of it.

        False for a remote tensor, and for one whose current value this rank keeps apart, in host memory.
        """
        handle = self.table.find(tensor)
        return not isinstance(tensor, Remote) and (handle is None or handle.cell.private is None)

    def value(self, tensor: Tensor) -> Tensor:
        """A tensor's whole value as an ordinary tensor on its device, fetched if need be. Only for reading."""
        with internals.without_subclass_overrides():
            if (handle := self.table.find(tensor)) is None or (self.is_local(tensor) and not handle.cell.is_divided):
                return tensor.detach()
            if handle.path and handle.cell.is_known and not handle.cell.is_divided:
                return self.reader.ask(handle.cell.holders, handle.ref()).value.to(tensor.device)
            whole = self.reader.whole(handle.cell, tensor.numel() * tensor.itemsize)
            return follow(handle.path, whole).to(tensor.device)

    def on_host(self, tensor: Tensor) -> Tensor:
        """The tensor's whole value in host memory, kept alive so that what `data_ptr` or `numpy` gave stays valid."""
        handle = self.table.handles[id(tensor)]
        if (whole := handle.cell.fetched and handle.cell.fetched()) is None:
            whole = self.reader.whole(handle.cell, tensor.numel() * tensor.itemsize)
            handle.cell.fetched = weakref.ref(whole)
        handle.pinned = whole
        return follow(handle.path, whole)


def _with_local_gradient(weight: Remote, gradient: Tensor | None) -> Tensor | None:
    """The `grad` that a remote weight shows: the holder's, or one that a backward pass in a hook has left here.

    Raises if both exist.
    """
    if not weight.is_leaf or (local := weight.grad) is None:
        return gradient
    if gradient is not None:
        raise PipeError(
            f"The code {user_code()} reads a gradient of `{weight.weight_name}` that adds a backward pass in a hook "
            "to an earlier one. Call `zero_grad()` before that pass, or use `torch.autograd.grad`."
        )
    return local
