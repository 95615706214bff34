"""Lets hooks read and change `optimizer.state` as on one device, and passes their changes to the ranks concerned."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import count, product
from numbers import Number
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_pipe.comm.objects import first_by_key
from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.optim.whole_state import Sharding, StateQuery, WholeState
from lightning_pipe.weights.membership import Holdings
from lightning_pipe.weights.optimizers import tensors_beside_state, weights_of
from lightning_pipe.weights.remote import Remote
from lightning_pipe.weights.store import registration
from lightning_pipe.weights.store.cells import StoreCell
from lightning_pipe.weights.store.store import Store
from lightning_pipe.weights.store.syncing import broadcast_from, joined_reports

_SettingKey = tuple[int, int, str]  # the optimizer's number, the index of a parameter group, and a name such as "lr"


class _Followed(NamedTuple):
    """The record of an optimizer whose state hooks may use: its id on all ranks, its sharding and its `state` view.

    That view shows the state of all the model's weights, whichever rank keeps it.
    """

    number: int  # the same on all ranks
    sharding: Sharding
    view: WholeState | None


class _Edit(NamedTuple):
    """A script's change to one entry of `optimizer.state`, as it is sent to the holders."""

    entry: Any  # as the script has left it
    resolved: Any  # on a holder, with ordinary tensors


def shared_states(store: Store) -> "SharedStates":
    if not isinstance(store.states, SharedStates):
        store.states = SharedStates(store)
    return store.states


class SharedStates:
    """Swaps each optimizer's `state` for a whole-model view while the store is open, and syncs changes on closing.

    An optimizer is tracked for as long as it lives, also after its run.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._numbers = store, count()
        self.followed: weakref.WeakKeyDictionary[Optimizer, _Followed] = weakref.WeakKeyDictionary()
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # on this rank's own weights, followed or not
        self._swapped: list[Optimizer] = []
        self._views: dict[int, WholeState] = {}  # that answer other ranks
        self._targets: dict[int, WholeState] = {}  # that take the edits. They differ if `state` has been assigned.
        self._edits: dict[tuple[int, int], _Edit] = {}
        self._settings: dict[_SettingKey, Any] = {}  # as they were when the store opened

    def follow(self, optimizer: Optimizer, sharding: Sharding) -> None:
        """Register an optimizer, so that hooks see its state for the whole model. All ranks do so in the same order."""
        if isinstance(vars(optimizer).get("state"), MutableMapping):
            known = self.followed.get(optimizer) or _Followed(next(self._numbers), sharding, None)
            self.followed[optimizer] = known._replace(sharding=sharding)

    def open(self) -> None:
        by_table: dict[int, WholeState] = {}
        for optimizer, known in list(self.followed.items()):
            found = vars(optimizer)["state"]
            own = found.own if isinstance(found, WholeState) else found
            if (view := by_table.get(id(own))) is None:  # a wrapper may share it with the optimizer inside
                view = known.view
                if view is None or view.own is not own:
                    view = WholeState(own, known.number, self._store)
                by_table[id(own)] = view
                view.open(weights_of(optimizer), known.sharding)
                self.followed[optimizer] = known._replace(view=view)
            vars(optimizer)["state"] = view
            self._swapped.append(optimizer)
        self._views = {view.number: view for view in by_table.values()}
        self._targets = dict(self._views)
        self._settings = dict(self._current_settings())

    def _groups(self) -> dict[tuple[int, int], dict[str, Any]]:
        numbered = ((self.followed[each].number, each.param_groups) for each in self._swapped)
        return {(number, index): group for number, groups in numbered for index, group in enumerate(groups)}

    def _current_settings(self) -> Iterator[tuple[_SettingKey, Any]]:
        for key, group in self._groups().items():
            yield from (((*key, name), value) for name, value in group.items() if _is_numeric(value))

    def _changed_settings(self) -> dict[_SettingKey, Any]:
        return {key: value for key, value in self._current_settings() if self._settings.get(key) != value}

    def _view(self, number: int) -> WholeState:
        if (view := self._views.get(number)) is None:
            raise PipeError("An optimizer is gone on a rank that has a part of its state. Keep it on all ranks.")
        return view

    def cell(self, key: tuple) -> StoreCell:
        return self._view(key[1]).cell(key)

    def answer(self, query: StateQuery) -> Any:
        return self._view(query.number).answer(query)

    def collect_edits(self) -> bool:
        """Note what a hook has changed in `optimizer.state` and `param_groups`, and return whether it changed any.

        It runs before the store closes, while other ranks' tensors can still be read.
        """
        for optimizer in self._swapped:
            if not isinstance(assigned := vars(optimizer)["state"], WholeState):  # as by `load_state_dict`
                known = self.followed[optimizer]
                view = WholeState(defaultdict(getattr(assigned, "default_factory", None)), known.number, self._store)
                vars(optimizer)["state"] = self._targets[known.number] = view
                view.open(weights_of(optimizer), known.sharding)
                view.replace(assigned)
        for number, view in self._targets.items():
            for position, entry in view.edits().items():
                is_held = self._store.stage in view.holders(position)
                self._edits[number, position] = _Edit(entry, self._resolved(entry) if is_held else None)
        for view in self._views.values():
            view.edits()  # lets go of the tensors that it has handed out
        return bool(self._edits or self._changed_settings())

    def _resolved(self, entry: Any) -> Any:
        return internals.map_only(Tensor, self._store.value, entry)

    def apply_edits(self) -> None:
        """Apply a hook's changes to `optimizer.state` on the ranks that hold the weights, sending them where needed.

        Collective over the ranks that close the store together.
        """
        store, entries = self._store, {}
        here, everyone = (
            tuple(axis.rank for axis in store.axes),
            list(product(*(range(axis.size) for axis in store.axes))),
        )
        own = {key: {here: self._targets[key[0]].holders(key[1])} for key in self._edits}
        for key, makers in sorted(store.combined(own, joined_reports, "the changes to the optimizers").items()):
            holders = makers[min(makers)]
            if all(at in makers for at in everyone if at[0] in holders):
                entry = self._edits[key].resolved if store.stage in holders else None
            else:
                entry = broadcast_from(store, min(makers), lambda key=key: self._resolved(self._edits[key].entry))
            if store.stage in holders and key[0] in self._targets:
                entries[key] = entry
        for (number, position), entry in entries.items():
            self._targets[number].apply(position, entry)
        self._share_settings()

    def _share_settings(self) -> None:
        """Copy a hook's changes to `param_groups`, such as a learning rate, to all ranks. The lowest rank wins."""
        groups, changed = self._groups(), self._changed_settings()
        for (number, index, name), value in self._store.combined(changed, first_by_key, "the rates").items():
            if (number, index) in groups:
                groups[number, index][name] = value

    def close(self) -> None:
        for optimizer in self._swapped:
            if isinstance(found := vars(optimizer)["state"], WholeState):
                vars(optimizer)["state"] = found.own
        for view in (*self._views.values(), *self._targets.values()):
            view.close()
        self._swapped, self._views, self._targets, self._edits = [], {}, {}, {}


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if type(value) is tuple else isinstance(value, Number)


def enter_copies(optimizers: Sequence[Optimizer], weights: Holdings, store: Store) -> None:
    """Register in the store the copies of weights that optimizers keep outside `state`, as Lookahead may.

    Like its weight, such a copy has data on the holders and is remote elsewhere. Collective over the pipeline.
    """
    pipeline = store.topology.pipeline
    tensors = {
        (index, *path): tensor
        for index, optimizer in enumerate(optimizers)
        for path, tensor in tensors_beside_state(optimizer)
        if store.table.find(tensor) is None
    }
    own = {
        path: {pipeline.rank: (tuple(each.shape), each.weight_name if isinstance(each, Remote) else None)}
        for path, each in tensors.items()
    }
    reports: Mapping[tuple, dict] = pipeline.reduce_object(own, joined_reports, what="the optimizers' copies")
    store.entries += 1
    for path, found in reports.items():
        names, shapes = {name for _, name in found.values()} - {None}, {shape for shape, _ in found.values()}
        holders = frozenset(rank for rank, (_, name) in found.items() if name is None)
        if len(found) == pipeline.size and len(shapes) == 1 and names and holders:
            weight = store.table.find(weights.tensors.get(name := min(names)))
            is_divided, leader = (weight.cell.is_divided, weight.cell.leader) if weight else (False, None)
            registration.enter(
                store, tensors[path], StoreCell(name, holders, is_divided, leader, ("kept", store.entries, path))
            )
