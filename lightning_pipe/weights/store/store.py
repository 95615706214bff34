"""The weight store: lets code outside a step use weights that are spread over the ranks as if one device had them.

It is *open* while hooks and the lines after `fit` run. Reads of another rank's tensor then go by RPC, and writes are
made by the holders. Closing it passes on the writes that only some ranks have made.
"""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from lightning_pipe.comm import Topology
from lightning_pipe.compat import internals
from lightning_pipe.weights.remote import Remote
from lightning_pipe.weights.shards import RESTING_SHARD
from lightning_pipe.weights.store import syncing
from lightning_pipe.weights.store.cells import StoreCell
from lightning_pipe.weights.store.exporters import wrap_exporters
from lightning_pipe.weights.store.operations import Operations
from lightning_pipe.weights.store.state import RankStatus, StoreState


class Store(StoreState):
    """The weight store of one topology, for all its modules. A pipeline's ranks open and close it together.

    Building it is collective over the world.
    """

    def __init__(self, topology: Topology) -> None:
        super().__init__(topology)
        wrap_exporters()
        self.operate = Operations(self).operate

    def open(self, is_resting: bool = False) -> None:
        """Begin to intercept operations on the tensors.

        With `is_resting`, each replica has only a piece of the weights, and all of them open the store together.
        """
        table, opening = self.table, self.server.clock[0] + 1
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
        self.is_open, self.has_diverged, self._rendezvous_count = True, False, 0
        self.server.advance((opening, 0))

    def _show_shards(self) -> None:
        """Register each sharded parameter's shard in the store, since the parameter forwards operations to it."""
        for slot, handle in list(self.table.slots.items()):
            if not isinstance(weight := handle(), nn.Parameter):
                continue
            self._undo.callback(self._hide_shard, slot, weight, handle.cell, handle.cell.is_divided)
            handle.cell.is_divided = True
            if (shard := vars(weight).get(RESTING_SHARD)) is not None:
                self.table.give_slot(self.table.attach(shard.requires_grad_(weight.requires_grad), handle.cell), slot)

    def _hide_shard(self, slot: Hashable, weight: Tensor, cell: StoreCell, was_divided: bool) -> None:
        cell.is_divided = was_divided
        if (shown := self.table.slots.get(slot)) is None:
            return
        shown.cell.is_divided = was_divided
        if (shard := shown()) is not weight and shard is not None:
            self.table.give_slot(self.table.attach(weight, shown.cell, shown.path), slot)
            self.table.detach(shown)
            with internals.without_subclass_overrides():
                weight.requires_grad_(shard.requires_grad)

    def close(self, has_changed: bool = False) -> bool:
        """Wait until no rank reads any more, and sync the writes. Returns whether any rank `has_changed`."""
        table = self.table
        try:
            with internals.without_subclass_overrides(), torch.no_grad():
                has_edits = self.states is not None and self.states.collect_edits()
                kept = [cell for cell in list(self._transient_cells.values()) if cell.data is None and cell.handles]
                syncing.note_assigned_values(self)
                fresh = self._fresh()
                status = self._status(fresh)
                needs_more = bool(status.needs_more or kept or self.changes or has_edits)
                status = status._replace(needs_more=needs_more, has_changed=has_changed)
                status = self.combined(status, RankStatus.join, "the end of the hook")
                self._resolve(fresh, status.fresh)
                values = [self.reader.whole(cell) for cell in kept]
                if status.needs_more:
                    syncing.sync_changes(self)
                if status.needs_more and self.states is not None:
                    self.states.apply_edits()
                for cell, value in zip(kept, values):
                    cell.private = value
                    self.localize(cell)
                self._drop(status.unused)
                return status.has_changed
        finally:
            self.abandon()
            for handle in list(table.slots.values()):
                if not handle.path:
                    handle.cell.data = None  # or it would outlast sharding and moves

    def abandon(self) -> None:
        """Close the store without waiting for the other ranks."""
        self.is_open, table = False, self.table
        for cell in (cell for cell in list(self._transient_cells.values()) if cell.key is not None):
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
        for kept in (self.assigned, self._gradients, self._transient_cells, self._gradient_forms):
            kept.clear()


def store_of(topology: Topology) -> Store:
    """The topology's weight store. The first call builds it, and is collective over the world."""
    if "store" not in vars(topology):
        vars(topology)["store"] = Store(topology)
    return vars(topology)["store"]
