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
    """The store for all modules on one grid of ranks. A pipeline's ranks open and close it together.

    Building it is collective over the world.
    """

    def __init__(self, topology: Topology) -> None:
        super().__init__(topology)
        wrap_exporters()
        self.operate = Operations(self).operate

    def open(self, is_resting: bool = False) -> None:
        """Begin to intercept operations on the weights, so that a hook can use those of all ranks.

        With `is_resting`, each replica has only a shard of the weights, and all replicas open the store together.
        """
        table, opening = self.table, self.server.clock[0] + 1
        self.spans_replicas = is_resting
        if is_resting:
            opening = self.topology.replicas.reduce_object(opening, max, what="the start of the hook")
            self._register_shards()
        with internals.without_subclass_overrides():
            for handle in list(table.handles.values()):
                if (tensor := handle()) is None or type(tensor) is Remote:
                    continue
                # The step, or a conversion, may have given the tensor other memory.
                if not handle.path and (handle.weight_id is not None or handle.cell.has_lost_its_weight):
                    handle.cell.data = tensor.detach()
                if handle.weight_id is not None and tensor.is_leaf and (gradient := tensor.grad) is not None:
                    self._gradients[handle.weight_id] = gradient
                table.watch(handle, tensor)
        if self.states is not None:
            self.states.open()
        self.is_open, self.has_diverged, self._rendezvous_count = True, False, 0
        self.server.advance((opening, 0))

    def _register_shards(self) -> None:
        """While weights are resting, have the store track each one's shard under the weight's id, until it closes.

        The weight itself has no data then, and forwards its operations to the shard.
        """
        for weight_id, handle in list(self.table.weights.items()):
            if not isinstance(weight := handle(), nn.Parameter):
                continue
            self._undo.callback(self._unregister_shard, weight_id, weight, handle.cell, handle.cell.is_divided)
            handle.cell.is_divided = True
            if (shard := vars(weight).get(RESTING_SHARD)) is not None:
                self.table.set_weight_id(
                    self.table.attach(shard.requires_grad_(weight.requires_grad), handle.cell), weight_id
                )

    def _unregister_shard(self, weight_id: Hashable, weight: Tensor, cell: StoreCell, was_divided: bool) -> None:
        cell.is_divided = was_divided
        if (shown := self.table.weights.get(weight_id)) is None:
            return
        shown.cell.is_divided = was_divided
        if (shard := shown()) is not weight and shard is not None:
            self.table.set_weight_id(self.table.attach(weight, shown.cell, shown.path), weight_id)
            self.table.detach(shown)
            with internals.without_subclass_overrides():
                weight.requires_grad_(shard.requires_grad)

    def close(self, has_changed: bool = False) -> bool:
        """Stop intercepting operations on weights once all ranks end the hook, and pass on writes that only some made.

        `has_changed` says that the hook replaced a submodule or tensor here. Returns whether it did on any rank.
        Collective.
        """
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
            for handle in list(table.weights.values()):
                if not handle.path:
                    handle.cell.data = None  # or it would outlast sharding and moves

    def abandon(self) -> None:
        """Stop intercepting operations on weights, without waiting for other ranks or passing on this rank's writes."""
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
                    elif handle.weight_id is not None and tensor.is_leaf and table.find(tensor.grad) is not None:
                        tensor.grad = tensor.grad.detach()  # it is a copy no longer
        self._undo.close()
        if self.states is not None:
            self.states.close()
        for each in (self.changes, self.bound, self.tied):
            each.clear()
        for kept in (self.assigned, self._gradients, self._transient_cells, self._gradient_metadata):
            kept.clear()


def store_of(topology: Topology) -> Store:
    """The store of this grid of ranks. The first call builds it, and is collective over the world."""
    if "store" not in vars(topology):
        vars(topology)["store"] = Store(topology)
    return vars(topology)["store"]
