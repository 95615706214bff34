"""Entering a module's tensors in the store, and taking dependents along when their weights move."""

from collections.abc import Hashable, Iterable, Mapping
from operator import or_

import torch
from torch import Tensor

from lightning_pipe.weights.remote import Remote, TensorMeta
from lightning_pipe.weights.store.cells import Recipe, StoreCell
from lightning_pipe.weights.store.store import Store
from lightning_pipe.weights.store.syncing import settle
from lightning_pipe.weights.transfer import broadcast


def close_stores(own: Store, tensors: Iterable[Tensor]) -> None:
    """Close this weight store, and remove the tensors from the stores of earlier runs' layouts. Collective."""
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


def enter(store: Store, tensor: Tensor, cell: StoreCell, slot: Hashable = None, path: tuple[Recipe, ...] = ()) -> None:
    """Register a tensor, and the script's views of it, under a storage of the store with one id on all ranks."""
    table = store.table
    if (handle := table.find(tensor)) is not None and handle.cell is not cell and not handle.path:
        old = handle.cell
        for view, shown in old.tensors():
            if view.slot is None:
                table.attach(shown, cell, view.path)
        table.cells.pop(old.key, None)
    table.cells[cell.key] = cell
    store.table.give_slot(table.attach(tensor, cell, path), slot)
    if not path:
        settle(store, cell, None if isinstance(tensor, Remote) else tensor.detach())


def replace_tensor(store: Store, old: Tensor, new: Tensor) -> None:
    """Register the tensor that a step has put in the place of another, such as a buffer, and drop the old one."""
    if (handle := store.table.find(old)) is not None and store.table.find(new) is None:
        store.table.give_slot(store.table.attach(new, handle.cell), handle.slot)
        handle.cell.data = None if isinstance(new, Remote) else new.detach()
        store.table.detach(handle)


def move_dependents(store: Store, wanted: Mapping[StoreCell, frozenset[int]]) -> None:
    """Move each copy of a weight where it is wanted, or else to that weight. Collective over the pipeline."""
    table, pipeline, own = store.table, store.topology.pipeline, {}
    for cell in list(table.cells.values()):
        if cell.data is None or cell.is_divided or any(handle.slot is not None for handle, _ in cell.tensors()):
            continue
        leader = table.slots.get(cell.leader)
        holders = wanted.get(cell) or (leader.cell.holders if leader else cell.holders)
        if holders != cell.holders and store.stage == min(cell.holders):
            own[cell.key] = TensorMeta.of(cell.data), store.stage, holders
    for key, (form, source, holders) in pipeline.reduce_object(own, or_, what="the copies of the weights").items():
        cell = table.cells.get(key) or StoreCell("", holders)
        device = form.device if form.device.type == "cpu" else store.topology.device
        is_new = cell.data is None and store.stage in holders
        data = (
            cell.data if cell.data is not None else torch.empty_like(form.meta(), device=device if is_new else "meta")
        )
        broadcast(data, pipeline, source, device)
        cell.holders = holders
        settle(store, cell, data if store.stage in holders else None)


def dependents(store: Store) -> dict[str, list[tuple[Tensor, StoreCell]]]:
    """The hooks' copies of weights that only some ranks hold, by names that are the same on all ranks."""
    found: dict[str, list[tuple[Tensor, StoreCell]]] = {}
    for handle in list(store.table.handles.values()):
        is_loose = handle.slot is None or handle.slot[0] != store.module_number  # type: ignore[index]
        if is_loose and handle.cell.key and handle.cell.holders != store.stages and (tensor := handle()) is not None:
            found.setdefault(f"{handle.cell.name} (copy {handle.ref()!r})", []).append((tensor, handle.cell))
    return found
