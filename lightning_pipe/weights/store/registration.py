"""Registers a module's tensors in the store, and moves dependents along when their weights move to other ranks."""

from collections.abc import Hashable, Iterable, Mapping
from operator import or_

import torch
from torch import Tensor

from lightning_pipe.weights.remote import Remote, TensorMeta
from lightning_pipe.weights.store.cells import Recipe, StoreCell
from lightning_pipe.weights.store.store import Store
from lightning_pipe.weights.store.syncing import rebind_views
from lightning_pipe.weights.transfer import broadcast


def close_stores(own: Store, tensors: Iterable[Tensor]) -> None:
    """Before the tensors are placed anew, close this run's store, `own`, and unregister them from earlier Trainers'.

    Collective. Closing ends the interception of operations on weights, and passes on pending writes.
    """
    tensors = list(tensors)
    earlier = dict.fromkeys(store for each in tensors if isinstance(store := getattr(each, "store", None), Store))
    for store in (store for store in earlier if store is not own):
        if was_open := store.is_open:
            store.abandon() if store.topology.closed else store.close()
        for handle in [handle for each in tensors if (handle := store.table.find(each))]:
            store.table.detach(handle)
        if was_open and not store.topology.closed:
            store.open()
    if own.is_open:
        own.close()


def enter(
    store: Store, tensor: Tensor, cell: StoreCell, weight_id: Hashable = None, path: tuple[Recipe, ...] = ()
) -> None:
    """Register a tensor in the store as the storage `cell`, and move the script's existing views of it there too.

    `weight_id` identifies a module's own tensor. `path` has the view operations if it is a view of that storage.
    """
    table = store.table
    if (handle := table.find(tensor)) is not None and handle.cell is not cell and not handle.path:
        old = handle.cell
        for view, shown in old.tensors():
            if view.weight_id is None:
                table.attach(shown, cell, view.path)
        table.cells.pop(old.key, None)
    table.cells[cell.key] = cell
    store.table.set_weight_id(table.attach(tensor, cell, path), weight_id)
    if not path:
        rebind_views(store, cell, None if isinstance(tensor, Remote) else tensor.detach())


def replace_tensor(store: Store, old: Tensor, new: Tensor) -> None:
    """Register the tensor that a step has put in the place of another, such as a buffer, and drop the old one."""
    if (handle := store.table.find(old)) is not None and store.table.find(new) is None:
        store.table.set_weight_id(store.table.attach(new, handle.cell), handle.weight_id)
        handle.cell.data = None if isinstance(new, Remote) else new.detach()
        store.table.detach(handle)


def move_dependents(store: Store, wanted: Mapping[StoreCell, frozenset[int]]) -> None:
    """Send each dependent to the ranks that `wanted` names for it, or else to the holders of the weight it comes from.

    Collective over the pipeline.
    """
    table, pipeline, own = store.table, store.topology.pipeline, {}
    for cell in list(table.cells.values()):
        if cell.data is None or cell.is_divided or any(handle.weight_id is not None for handle, _ in cell.tensors()):
            continue
        leader = table.weights.get(cell.leader)
        holders = wanted.get(cell) or (leader.cell.holders if leader else cell.holders)
        if holders != cell.holders and store.stage == min(cell.holders):
            own[cell.key] = TensorMeta.of(cell.data), store.stage, holders
    for key, (metadata, source, holders) in pipeline.reduce_object(own, or_, what="the copies of the weights").items():
        cell = table.cells.get(key) or StoreCell("", holders)
        device = metadata.device if metadata.device.type == "cpu" else store.topology.device
        is_new = cell.data is None and store.stage in holders
        data = (
            cell.data
            if cell.data is not None
            else torch.empty_like(metadata.meta(), device=device if is_new else "meta")
        )
        broadcast(data, pipeline, source, device)
        cell.holders = holders
        rebind_views(store, cell, data if store.stage in holders else None)


def dependents(store: Store) -> dict[str, list[tuple[Tensor, StoreCell]]]:
    """The store's copies and views of weights that only some ranks hold, so that a step can use them like weights.

    Maps a name that is the same on all ranks to its (tensor, cell) pairs.
    """
    found: dict[str, list[tuple[Tensor, StoreCell]]] = {}
    for handle in list(store.table.handles.values()):
        is_loose = handle.weight_id is None or handle.weight_id[0] != store.module_number  # type: ignore[index]
        if is_loose and handle.cell.key and handle.cell.holders != store.stages and (tensor := handle()) is not None:
            found.setdefault(f"{handle.cell.name} (copy {handle.ref()!r})", []).append((tensor, handle.cell))
    return found
