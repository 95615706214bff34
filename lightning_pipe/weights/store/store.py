"""The store is *open* while the user's code runs outside a step, and all its tensors then behave as on one device."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pipe.comm import Group, Topology
from lightning_pipe.comm.service import Service
from lightning_pipe.compat import internals
from lightning_pipe.weights.remote import Form, Remote, stand_in, take_over
from lightning_pipe.weights.shards import RESTING_SHARD
from lightning_pipe.weights.store import mending
from lightning_pipe.weights.store.cells import Cell, Handle, Recipe, follow
from lightning_pipe.weights.store.lending import lend_to_exporters
from lightning_pipe.weights.store.meetings import Arrival, Minutes, meet
from lightning_pipe.weights.store.mending import GRADIENT, STATE, History, WeightChange
from lightning_pipe.weights.store.operations import Operations
from lightning_pipe.weights.store.reading import Desk, Question, Questions, WeightReader
from lightning_pipe.weights.store.table import Table


class Notes(NamedTuple):
    """What a rank brings to a meeting, and what all have in common."""

    fresh: dict[str, int]  # how many live companions each recipe has made
    unused: frozenset[Hashable]
    needs_more: bool  # some rank has yet to fetch something, or has changes to pass on
    has_news: bool = False

    def join(self, other: "Notes") -> "Notes":
        fresh = {digest: count for digest, count in self.fresh.items() if other.fresh.get(digest) == count}
        needs_more = self.needs_more or other.needs_more or self.fresh != other.fresh
        return Notes(fresh, self.unused & other.unused, needs_more, self.has_news or other.has_news)


class StateKeeper(Protocol):
    """Shows the optimizers' state while the store is open."""

    def open(self) -> None: ...
    def cell(self, key: tuple) -> Cell: ...
    def answer(self, query: Any) -> Any: ...
    def collect_edits(self) -> bool: ...
    def apply_edits(self) -> None: ...
    def close(self) -> None: ...


class Store:
    """One for all the modules of a topology. The ranks of a pipeline, with their tensor ranks, open and close it alike.

    Building it is collective over the world.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology, self.table = topology, Table(self)
        self.stage, self.stages = topology.pipeline.rank, frozenset(range(topology.pipeline.size))
        self.is_open = self.is_apart = False
        self.entries = 0  # how often tensors have been entered, which all ranks do together
        self.module_number = -1  # of the module that is running
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.changes: dict[WeightChange, History] = {}  # that other ranks may lack
        self.unaligned: dict[WeightChange, History] = {}  # likewise, for the other replicas
        self.assigned: dict[Hashable, Tensor | None] = {}  # gradients that the program has given to stand-ins, by slot
        self.bound: dict[Hashable, tuple[Cell, tuple]] = {}  # what slots showed before their `.data` was assigned
        self.tied: dict[Hashable, tuple[Cell, tuple]] = {}  # what other ranks hold, and was assigned to a `.data`
        self._gradients: dict[Hashable, Tensor] = {}  # of this rank's weights when the store opened, by slot
        self._passing_cells: dict[Hashable, Cell] = {}  # of gradients and optimizer state, until the store closes
        self._gradient_forms: dict[frozenset[int], dict[Hashable, Form]] = {}
        self._meetings, self._undo = 0, ExitStack()
        self.spans_replicas = False
        self.states: StateKeeper | None = None
        first = topology.tensor.rank
        self._ranks = [
            rank - first + share for rank in topology.pipeline.ranks for share in range(topology.tensor.size)
        ]
        self._minutes = Minutes()
        self.desk = Desk(self.cell, self._describe, topology.device)
        self.service = Service(topology, self._answer, self._ranks)
        self.reader = WeightReader(topology, self.service, self.desk, self.cell)
        lend_to_exporters()
        self.operate = Operations(self).operate

    def _answer(self, question: Question | Arrival) -> Any:
        if isinstance(question, Questions):
            return self.desk.answer_all(question)
        return self._minutes.attend(question) if isinstance(question, Arrival) else self.desk.answer(question)

    def number_of(self, module: Any) -> int:
        self.entries += 1
        return self._numbers.setdefault(module, self.entries)

    def owner(self, holders: frozenset[int]) -> str:
        return f"rank {self.topology.pipeline.ranks[min(holders)]} (pipeline rank {min(holders)})"

    def open(self, is_resting: bool = False) -> None:
        """With `is_resting`, each replica has only a piece of the weights, and all of them open the store together."""
        table, opening = self.table, self.desk.clock[0] + 1
        self.spans_replicas = is_resting
        if is_resting:
            opening = self.topology.replicas.reduce_object(opening, max, what="the start of the hook")
            self._show_shards()
        with internals.without_subclass_overrides():
            for handle in list(table.handles.values()):
                if (tensor := handle()) is None or type(tensor) is Remote:
                    continue
                # The step, or a conversion, may have given the tensor other memory.
                if not handle.path and (handle.slot is not None or handle.cell.has_lost_its_weight):
                    handle.cell.data = tensor.detach()
                if handle.slot is not None and tensor.is_leaf and (gradient := tensor.grad) is not None:
                    self._gradients[handle.slot] = gradient
                table.watch(handle, tensor)
        if self.states is not None:
            self.states.open()
        self.is_open, self.is_apart, self._meetings = True, False, 0
        self.desk.advance((opening, 0))

    def _show_shards(self) -> None:
        """A resting weight passes all operations on to its shard, which takes its slot meanwhile."""
        for slot, handle in list(self.table.slots.items()):
            if not isinstance(weight := handle(), nn.Parameter):
                continue
            self._undo.callback(self._hide_shard, slot, weight, handle.cell, handle.cell.is_divided)
            handle.cell.is_divided = True
            if (shard := vars(weight).get(RESTING_SHARD)) is not None:
                self.table.give_slot(self.table.attach(shard.requires_grad_(weight.requires_grad), handle.cell), slot)

    def _hide_shard(self, slot: Hashable, weight: Tensor, cell: Cell, was_divided: bool) -> None:
        cell.is_divided = was_divided
        if (shown := self.table.slots.get(slot)) is None:
            return
        shown.cell.is_divided = was_divided
        if (shard := shown()) is not weight and shard is not None:
            self.table.give_slot(self.table.attach(weight, shown.cell, shown.path), slot)
            self.table.detach(shown)
            with internals.without_subclass_overrides():
                weight.requires_grad_(shard.requires_grad)

    def close(self, has_news: bool = False) -> bool:
        """Wait until no rank reads any more, and pass on what only some have changed. Returns any rank's news."""
        table = self.table
        try:
            with internals.without_subclass_overrides(), torch.no_grad():
                has_edits = self.states is not None and self.states.collect_edits()
                kept = [cell for cell in list(self._passing_cells.values()) if cell.data is None and cell.handles]
                mending.note_assigned_values(self)
                fresh = self._fresh()
                notes = self._notes(fresh)
                needs_more = bool(notes.needs_more or kept or self.changes or has_edits)
                notes = notes._replace(needs_more=needs_more, has_news=has_news)
                notes = self.combined(notes, Notes.join, "the end of the hook")
                self._resolve(fresh, notes.fresh)
                values = [self.reader.whole(cell) for cell in kept]
                if notes.needs_more:
                    mending.mend(self)
                if notes.needs_more and self.states is not None:
                    self.states.apply_edits()
                for cell, value in zip(kept, values):
                    cell.private = value
                    self.localize(cell)
                self._drop(notes.unused)
                return notes.has_news
        finally:
            self.abandon()
            for handle in list(table.slots.values()):
                if not handle.path:
                    handle.cell.data = None  # or it would outlast sharding and moves

    def abandon(self) -> None:
        """Close without the others."""
        self.is_open, table = False, self.table
        for cell in (cell for cell in list(self._passing_cells.values()) if cell.key is not None):
            for handle, _ in cell.tensors():
                table.detach(handle)
        with internals.without_subclass_overrides():
            for handle in list(table.handles.values()):
                handle.pinned = handle.cell.before = handle.cell.fetched = None
                if (tensor := handle()) is not None:
                    table.unwatch(handle, tensor)
                    if type(tensor) is Remote and tensor.is_leaf:
                        tensor.grad = None
                    elif handle.slot is not None and tensor.is_leaf and table.find(tensor.grad) is not None:
                        tensor.grad = tensor.grad.detach()  # it is a copy no longer
        self._undo.close()
        if self.states is not None:
            self.states.close()
        for each in (self.changes, self.bound, self.tied):
            each.clear()
        for kept in (self.assigned, self._gradients, self._passing_cells, self._gradient_forms):
            kept.clear()

    @property
    def axes(self) -> list[Group]:
        """Those along which the ranks open the store together."""
        return [self.topology.pipeline, self.topology.tensor, *[self.topology.replicas] * self.spans_replicas]

    def combined(self, own: Any, join: Any, what: str) -> Any:
        for group in self.axes:
            own = group.reduce_object(own, join, what=what) if group.size > 1 else own
        return own

    @contextmanager
    def writing(self, purpose: Hashable) -> Iterator[None]:
        """Around a write to cells that other ranks know. They make it too, unless the ranks are apart by then."""
        fresh = self._fresh()
        notes = None if self.is_apart else self._meet(purpose, self._notes(fresh))
        self._resolve(fresh, notes.fresh if notes else {})
        del fresh
        if notes is not None and notes.needs_more:
            self.desk.advance((self.desk.clock[0], self._meetings))  # the new keys hold, even if the ranks part now
            self._meet("all have fetched", Notes({}, frozenset(), False))
        if notes is not None and not self.is_apart:
            self._drop(notes.unused)
        try:
            yield
        finally:
            if not self.is_apart:
                self.desk.advance((self.desk.clock[0], self._meetings))

    def _meet(self, purpose: Hashable, notes: Notes) -> Notes | None:
        self._meetings += 1
        world = self.topology.world
        ranks = range(world.size) if self.spans_replicas else self._ranks
        everyone = meet(self.service, Arrival(self.desk.clock[0], self._meetings, world.rank, ranks, purpose, notes))
        self.is_apart = everyone is None
        return None if everyone is None else reduce(Notes.join, everyone)

    def _fresh(self) -> dict[str, list[Cell]]:
        found = defaultdict(list)
        for cell in list(self.table.fresh.values()):
            if cell.handles:
                can_stay = cell.is_known and not (self.spans_replicas and cell.is_divided)
                found[cell.recipe.digest if cell.recipe and can_stay else ""].append(cell)
        return found

    def _notes(self, fresh: dict[str, list[Cell]]) -> Notes:
        counts = {digest: len(cells) for digest, cells in fresh.items() if digest}
        return Notes(counts, frozenset(self.table.unused), "" in fresh)

    def _resolve(self, fresh: dict[str, list[Cell]], common: dict[str, int]) -> None:
        """Recipes hold only until the next write. What all ranks have made gets a key, and the rest a value."""
        self.table.fresh.clear()
        for digest, cells in fresh.items():
            for index, cell in enumerate(cells):
                if digest in common:
                    cell.key, cell.recipe = (digest, index, self.desk.clock[0], self._meetings), None
                    self.table.cells[cell.key] = cell
                else:
                    self.localize(cell)

    def _drop(self, unused: frozenset[Hashable]) -> None:
        for key in unused:
            self.table.unused.discard(key)
            self.table.cells.pop(key, None)

    def localize(self, cell: Cell) -> None:
        """Make it this rank's own. It becomes ordinary tensors, unless those would fill the device or are in pieces."""
        tensors = cell.tensors()
        remote = [tensor for _, tensor in tensors if isinstance(tensor, Remote)]
        if remote or cell.is_divided:
            cell.private = self.reader.whole(cell, max((each.nbytes for each in remote), default=0))
        cell.key = cell.recipe = None
        if any(handle.slot is not None for handle, _ in tensors):
            return
        if cell.private is None or all(each.is_cpu and not isinstance(each, DTensor) for _, each in tensors):
            for handle, tensor in tensors:
                self.table.detach(handle)
                if cell.private is not None:
                    take_over(tensor, follow(handle.path, cell.private))

    def cell(self, key: Any) -> Cell:
        if key[0] == STATE and self.states is not None:
            return self._passing_cells.get(key) or self._passing_cells.setdefault(key, self.states.cell(key))
        if key[0] != GRADIENT:
            return self.table.cells[key]
        if (cell := self._passing_cells.get(key)) is None:
            own, handle = self._gradients.get(key[1]), self.table.slots.get(key[1])
            weight = handle.cell if handle else Cell("a weight", frozenset({self.stage}))
            cell = Cell(f"{weight.name}.grad", weight.holders, weight.is_divided, weight.leader, key)
            cell.data = None if own is None else own.detach()
            cell = self._passing_cells.setdefault(key, cell)
        return cell

    def gradient(self, weight: Tensor, handle: Handle) -> Tensor | None:
        slot, holders = handle.slot, handle.cell.holders
        if not isinstance(weight, Remote):
            if (own := weight.grad) is not None and own is self._gradients.get(slot) and not self.table.find(own):
                self.table.attach(own, self.cell((GRADIENT, slot)))
            return own
        if slot is None or slot in self.assigned:
            given = self.assigned.get(slot)
        else:
            if holders not in self._gradient_forms:
                self._gradient_forms[holders] = self.reader.ask(holders, None).value
            form = self._gradient_forms[holders].get(slot)
            given = form and self.stand_in(form._replace(device=weight.device), self.cell((GRADIENT, slot)))
        return mending.with_local_gradient(weight, given)

    def _describe(self, query: Any) -> Any:
        if query is not None and self.states is not None:
            return self.states.answer(query)
        return {slot: Form.of(gradient) for slot, gradient in self._gradients.items()}

    def stand_in(self, form: Form, cell: Cell, path: tuple[Recipe, ...] = ()) -> Tensor:
        tensor = stand_in(form, cell.name, self.owner(cell.holders))
        self.table.attach(tensor, cell, path)
        return tensor

    def is_at_hand(self, tensor: Tensor) -> bool:
        """Whether the tensor itself has its value, or this rank's piece of that."""
        handle = self.table.find(tensor)
        return not isinstance(tensor, Remote) and (handle is None or handle.cell.private is None)

    def value(self, tensor: Tensor) -> Tensor:
        """An ordinary tensor on the same device, for reading."""
        with internals.without_subclass_overrides():
            if (handle := self.table.find(tensor)) is None or (self.is_at_hand(tensor) and not handle.cell.is_divided):
                return tensor.detach()
            if handle.path and handle.cell.is_known and not handle.cell.is_divided:
                return self.reader.ask(handle.cell.holders, handle.ref()).value.to(tensor.device)
            whole = self.reader.whole(handle.cell, tensor.numel() * tensor.itemsize)
            return follow(handle.path, whole).to(tensor.device)

    def on_host(self, tensor: Tensor) -> Tensor:
        """A copy that stays where it is for as long as the tensor does."""
        handle = self.table.handles[id(tensor)]
        if (whole := handle.cell.fetched and handle.cell.fetched()) is None:
            whole = self.reader.whole(handle.cell, tensor.numel() * tensor.itemsize)
            handle.cell.fetched = weakref.ref(whole)
        handle.pinned = whole
        return follow(handle.path, whole)


def store_of(topology: Topology) -> Store:
    """Collective over the world the first time."""
    if "store" not in vars(topology):
        vars(topology)["store"] = Store(topology)
    return vars(topology)["store"]
