"""`optimizer.state` for the whole model, which a script sees while the store of weights is open.

A rank's optimizer has entries only for the weights that it updates. `WholeState` stands in for that dict, and fetches
the others by RPC. It leaves the dict as it is until the store closes, since other ranks read it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pipe.compat import internals
from lightning_pipe.optim.local_params import narrow_state
from lightning_pipe.optim.optimizer_shards import OptimizerShard
from lightning_pipe.weights.digests import checksum
from lightning_pipe.weights.remote import TensorMeta
from lightning_pipe.weights.shards import DATA_AXIS, TENSOR_AXIS, box_of
from lightning_pipe.weights.store.cells import StoreCell
from lightning_pipe.weights.store.changes import STATE
from lightning_pipe.weights.store.reading import check_room
from lightning_pipe.weights.store.store import Store


class StateQuery(NamedTuple):
    """An RPC request for another rank's optimizer state: the shapes of all of it, or the tensors of one weight's."""

    number: int  # of the optimizer
    position: int | None = None  # of the weight among the optimizer's


class Sharding(NamedTuple):
    """How an optimizer's state is sharded: what this rank updates of each weight, and whether replicas differ in it."""

    shards: Mapping[int, OptimizerShard] = {}  # by the weight's id
    over_replicas: bool = False


class _EntryOutline(NamedTuple):
    """A description of one weight's optimizer state on one rank, with indices and shapes in place of its tensors."""

    entry: Any
    metas: list[TensorMeta]
    box: tuple[tuple[int, ...], ...] | None  # the weight's shape, and the offsets and shape of the shard


class _Leaf:
    """A placeholder for the n-th tensor of a weight's optimizer state, in a message that leaves out the data."""

    def __init__(self, index: int) -> None:
        self.index = index


def own_state(optimizer: Optimizer) -> MutableMapping:
    """The entries of `optimizer.state` that this rank itself keeps, as for measuring their memory.

    In a hook, `optimizer.state` also shows the entries of other ranks.
    """
    return optimizer.state.own if isinstance(optimizer.state, WholeState) else optimizer.state


class WholeState(MutableMapping):
    """The mapping behind `optimizer.state`: all weights' entries while the store is open, or else this rank's."""

    def __init__(self, own: MutableMapping, number: int, store: Store) -> None:
        self.own, self.number, self._store = own, number, store
        self._weights: Sequence[Tensor] = ()
        self._sharding = Sharding()
        self._positions: dict[int, int] = {}
        self._entries: dict[int, Any] = {}  # as the script has them. None is for one that it has deleted.
        self._originals: dict[int, tuple[list[Any], Any]] = {}  # their leaves and structure when they were handed out
        self._checksums: dict[int, int] = {}  # of the tensors that were joined from shards, by id
        self._outlines: dict[frozenset[int], list[tuple[dict[str, int], dict[int, _EntryOutline]]]] = {}

    def open(self, weights: Sequence[Tensor], sharding: Sharding) -> None:
        self._weights, self._sharding = weights, sharding
        self._positions = {id(each): index for index, each in enumerate(weights) if self._store.table.find(each)}

    def close(self) -> None:
        self._positions = {}
        for kept in (self._entries, self._originals, self._checksums, self._outlines):
            kept.clear()

    def replace(self, entries: Mapping) -> None:
        """Replace the optimizer's whole state by these entries, as `load_state_dict` in a hook does."""
        self._entries = dict.fromkeys(self._positions.values())
        self.update(entries)

    def __getitem__(self, key: Any) -> Any:
        if (position := self._positions.get(id(key))) is None:
            return self.own[key]
        if key not in self:
            if (make := getattr(self.own, "default_factory", None)) is None:
                raise KeyError(key)
            self._entries[position] = make()
            if not self._found(position):  # looking at it is no change
                self._originals[position] = internals.flatten(make())
        elif position not in self._entries:
            with internals.without_subclass_overrides():
                self._entries[position] = entry = self._show(position)
            self._originals[position] = internals.flatten(entry)
        return self._entries[position]

    def __setitem__(self, key: Any, entry: Any) -> None:
        if (position := self._positions.get(id(key))) is None:
            self.own[key] = entry
        else:
            self._entries[position] = entry

    def __delitem__(self, key: Any) -> None:
        if (position := self._positions.get(id(key))) is None:
            del self.own[key]
        elif key in self:
            self._entries[position] = None
        else:
            raise KeyError(key)

    def __contains__(self, key: Any) -> bool:
        if (position := self._positions.get(id(key))) is None:
            return key in self.own
        return self._entries[position] is not None if position in self._entries else bool(self._found(position))

    def __iter__(self) -> Iterator[Any]:
        weights = (self._weights[position] for position in self._positions.values())
        return iter([*(each for each in weights if each in self), *self._other_keys()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.copy())

    def _other_keys(self) -> list[Any]:
        return [key for key in self.own if id(key) not in self._positions]

    def copy(self) -> dict:
        return defaultdict(getattr(self.own, "default_factory", None), self.items())

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return {}.pop(key, *default)
        entry = self[key]
        del self[key]
        return entry

    def clear(self) -> None:
        self.replace({})
        for key in self._other_keys():
            del self.own[key]

    def holders(self, position: int) -> frozenset[int]:
        return self._weight_cell(position).holders

    def _weight_cell(self, position: int) -> StoreCell:
        handle = self._store.table.find(self._weights[position])
        return handle.cell if handle else StoreCell("a weight", frozenset({self._store.stage}))

    @property
    def _is_divided(self) -> bool:
        return self._sharding.over_replicas or self._store.topology.tensor.size > 1

    def _found(self, position: int) -> list[tuple[dict[str, int], _EntryOutline]]:
        """Ask a weight's holders for the shapes of its optimizer state. `position` is its index in the optimizer.

        Returns the replica and tensor rank of each one that has any, with its answer.
        """
        holders, topology = self.holders(position), self._store.topology
        if holders not in self._outlines:
            replicas = range(topology.replicas.size) if self._sharding.over_replicas else [topology.replicas.rank]
            coordinates = [
                {DATA_AXIS: one, TENSOR_AXIS: other} for one, other in product(replicas, range(topology.tensor.size))
            ]
            query = StateQuery(self.number)
            self._outlines[holders] = [(at, self._store.reader.ask(holders, query, at).value) for at in coordinates]
        return [(at, outlines[position]) for at, outlines in self._outlines[holders] if position in outlines]

    def _show(self, position: int) -> Any:
        store, outline = self._store, self._found(position)[0][1]
        if self._is_divided:
            tensors = self._joined(position)
        else:
            cells = [store.cell((STATE, self.number, position, index)) for index in range(len(outline.metas))]
            tensors = [self._showing(cell, meta) for cell, meta in zip(cells, outline.metas)]
        return internals.map_only(_Leaf, lambda leaf: tensors[leaf.index], outline.entry)

    def _showing(self, cell: StoreCell, meta: TensorMeta) -> Tensor:
        if cell.data is None:
            device = meta.device if meta.device.type == "cpu" else self._store.topology.device
            return self._store.make_proxy(meta._replace(device=device), cell)
        self._store.table.attach(tensor := cell.data.detach(), cell)
        return tensor

    def _joined(self, position: int) -> list[Tensor]:
        """Fetch the shards of a weight's optimizer state from their ranks, and join them on the host.

        `position` is the weight's index in the optimizer.
        """
        store, name = self._store, f"state of {self._weight_cell(position).name}"
        by_box = {outline.box: (at, outline) for at, outline in self._found(position)}
        metas, wholes = next(iter(by_box.values()))[1].metas, dict[int, Tensor]()
        check_room(name, len(by_box) * sum(math.prod(meta.shape) * meta.dtype.itemsize for meta in metas))
        for box, (at, _) in by_box.items():
            given = store.reader.ask(self.holders(position), StateQuery(self.number, position), at).value
            for index, local in enumerate(given):
                if box is not None and local.shape == box[2] != box[0]:
                    if index not in wholes:
                        wholes[index] = local.new_zeros(box[0])
                    box_of(wholes[index], *box[1:]).copy_(local)
                else:
                    wholes.setdefault(index, local)
        tensors = []
        for meta, (_, whole) in zip(metas, sorted(wholes.items())):
            cell = StoreCell(name, self.holders(position), private=whole)
            is_plain = meta.device.type == "cpu"
            tensors.append(whole if is_plain else store.make_proxy(TensorMeta.of(whole, store.topology.device), cell))
            self._checksums[id(tensors[-1])] = checksum(whole)
        return tensors

    def _own_tensors(self, position: int) -> list[Tensor]:
        return [each for each in internals.leaves(self.own.get(self._weights[position])) if isinstance(each, Tensor)]

    def cell(self, key: tuple) -> StoreCell:
        """The weight store's record of one tensor of optimizer state, through which this rank and others read it.

        `key` ends with the weight's index in the optimizer, and the tensor's index in that weight's state.
        """
        *_, position, index = key
        weight = self._weight_cell(position)
        cell = StoreCell(f"state of {weight.name}", weight.holders, False, weight.leader, key)
        if self._store.stage in weight.holders:
            cell.data = self._own_tensors(position)[index].detach()
        return cell

    def answer(self, query: StateQuery) -> Any:
        if query.position is not None:
            return [each.detach().to("cpu", copy=True) for each in self._own_tensors(query.position)]
        return {index: self._outline(each) for index, each in enumerate(self._weights) if each in self.own}

    def _outline(self, weight: Tensor) -> _EntryOutline:
        metas: list[TensorMeta] = []

        def number(tensor: Tensor) -> _Leaf:
            metas.append(TensorMeta.of(tensor))
            return _Leaf(len(metas) - 1)

        shard = self._sharding.shards.get(id(weight))
        entry = internals.map_only(Tensor, number, self.own[weight])
        return _EntryOutline(entry, metas, (shard.whole, shard.offsets, shard.shape) if shard else None)

    def edits(self) -> dict[int, Any]:
        """The entries of `optimizer.state` that the script has changed, by their weight's index in the optimizer.

        Unchanged tensors in them are replaced by placeholders, so that they need not be sent.
        """
        found = {}
        for position, entry in self._entries.items():
            before, structure = self._originals.get(position, ([], None))
            tensors = (each for each in before if isinstance(each, Tensor))
            kept = {id(each): _Leaf(index) for index, each in enumerate(tensors) if not self._is_rewritten(each)}
            now, own_structure = internals.flatten(entry)
            is_same = all(
                one is other and (id(one) in kept or not isinstance(one, Tensor)) for one, other in zip(now, before)
            )
            if not is_same or own_structure != structure:
                found[position] = internals.map_only(Tensor, lambda each, kept=kept: kept.get(id(each), each), entry)
        for kept_here in (self._entries, self._originals):
            kept_here.clear()
        return found

    def _is_rewritten(self, tensor: Tensor) -> bool:
        """Whether the script has written in place to a tensor of optimizer state that was joined from shards.

        Such a tensor is a copy, so a checksum tells. The store passes on all other writes itself.
        """
        return id(tensor) in self._checksums and checksum(self._store.value(tensor)) != self._checksums[id(tensor)]

    @torch.no_grad()
    def apply(self, position: int, entry: Any) -> None:
        """Set the optimizer state of the weight at index `position` to `entry`, as the script has edited it in a hook.

        It runs on the weight's holders, each of which keeps only its own shard of the state. None deletes the state.
        """
        weight, tensors = self._weights[position], self._own_tensors(position)
        shard = self._sharding.shards.get(id(weight))
        if entry is None or (shard is not None and not shard.is_here):
            self.own.pop(weight, None)
            return
        self.own[weight] = internals.map_only(_Leaf, lambda leaf: tensors[leaf.index], entry)
        if shard is not None:
            narrow_state(self.own, shard)
