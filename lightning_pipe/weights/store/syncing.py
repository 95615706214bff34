"""Makes the ranks agree on the weights after a hook in which only some of them wrote, or each wrote random values."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from itertools import product
from operator import and_
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_pipe.comm.waits import user_code
from lightning_pipe.compat.distributed import local_tensor, set_local_tensor
from lightning_pipe.errors import PipeError
from lightning_pipe.weights.remote import Remote, TensorMeta, become_proxy, give_up, take_over
from lightning_pipe.weights.shards import distributed_like, local_of
from lightning_pipe.weights.store.cells import StoreCell, follow
from lightning_pipe.weights.store.changes import DATA, GRADIENT, KINDS, TRAINABLE, VALUES, History, WeightChange, record
from lightning_pipe.weights.store.state import StoreState

Coordinates = tuple[int, ...]  # a rank along each of the store's axes


def _winner(histories: Mapping[Any, History]) -> Any:
    """The rank whose version of a weight is kept if a hook's writes differ: the lowest of those with most writes."""
    return min(histories, key=lambda coordinates: (-histories[coordinates].length, coordinates))


def _are_alike(histories: Mapping[Any, History]) -> bool:
    checksums = {each.checksum for each in histories.values()} - {None}
    return len({each.digest for each in histories.values()}) == 1 and len(checksums) <= 1


def note_assigned_values(store: StoreState) -> None:
    """Log a digest of each value assigned to `.data` or `.grad`, to tell later whether all ranks assigned the same."""
    for kind, weight_id in list(store.changes):
        if (
            kind in (DATA, GRADIENT)
            and (handle := store.table.weights.get(weight_id))
            and (value := handle()) is not None
        ):
            if kind == GRADIENT:
                value = store.assigned.get(weight_id) if isinstance(value, Remote) else value.grad
            if (found := store.table.find(value)) is not None and found.cell.recipe is not None:
                record(store.changes, (kind, weight_id), found.cell.recipe.digest, False)
            elif kind == GRADIENT and value is not None and (found is None or found.cell.key is None):
                # It is each rank's own, so a rank may have written to it unseen.
                store.changes[kind, weight_id] = store.changes[kind, weight_id]._replace(
                    checksum=_checksum(store.value(value))
                )


def _checksum(value: Tensor) -> str | None:
    if isinstance(value, DTensor):
        return None
    return repr(value.sum(dtype=torch.promote_types(value.dtype, torch.float32)).item())


def sync_changes(store: StoreState) -> None:
    """At a hook's end, give a weight's holders the changes that only some ranks made to it.

    Collective over the ranks that close the store together.
    """
    handles, here = store.table.weights, tuple(axis.rank for axis in store.axes)
    grid = list(product(*(range(axis.size) for axis in store.axes)))
    _refuse_ties(store)
    own = {change: {here: (history, _binding(store, change))} for change, history in store.changes.items()}
    reports = store.combined(own, joined_reports, "the changes to the weights")
    weights = _still_there(store, reports, partial(store.combined, join=and_, what="the changed weights"))
    for change in sorted(reports, key=lambda change: (KINDS.index(change[0]), repr(change))):
        (kind, key), made = change, reports[change]
        if kind != VALUES and key not in weights:
            continue
        cell = store.cell(key) if kind == VALUES else handles[key].cell
        holders = {coordinates for coordinates in grid if coordinates[0] in cell.holders}
        is_everywhere = len(made) == len(grid)
        histories = {coordinates: history for coordinates, (history, _) in made.items()}
        may_differ, is_alike = any(each.may_differ for each in histories.values()), _are_alike(histories)
        is_done = is_alike and holders <= made.keys() and not (may_differ and len(holders) > 1)
        source = min(made.keys() & holders or made) if is_alike else _winner(histories)
        note_for_replicas(store, change, histories[source].digest, may_differ)
        if kind == TRAINABLE:
            if not (is_everywhere and is_alike):
                weights[key].requires_grad_(made[source][1])
        elif kind == DATA:
            bindings = {binding for _, binding in made.values()}
            if not is_everywhere or len(bindings) > 1 or None in bindings:
                _rebind(store, key, source, is_done)
        elif not is_done:
            _send(store, kind, key, source)
    for kind, key in reports:
        if kind == VALUES:
            store.cell(key).private = None


def _still_there(
    store: StoreState, changes: Iterable[WeightChange], in_common: Callable[[set], set]
) -> dict[Hashable, Tensor]:
    """Of the weights that `changes` name, those not garbage-collected on any rank, by id.

    Ranks collect dropped weights at different times. `in_common` intersects a set over the ranks.
    """
    handles = {key: store.table.weights.get(key) for kind, key in changes if kind != VALUES}
    weights = {key: each for key, handle in handles.items() if handle and (each := handle()) is not None}
    return {key: weights[key] for key in in_common(set(weights))} if handles else {}


def _refuse_ties(store: StoreState) -> None:
    for weight_id, (cell, _) in store.tied.items():
        own = store.table.weights[weight_id].cell if weight_id in store.table.weights else cell
        if own.key is None and any(handle.weight_id is not None for handle in list(cell.handles.values())):
            raise PipeError(
                f"A hook has assigned the data of `{cell.name}` to that of `{own.name}`, but two ranks hold them. "
                "To tie them, assign the parameter itself, or do it before the run. To copy, use `copy_`."
            )


def joined_reports(one: dict[Any, dict], other: dict[Any, dict]) -> dict[Any, dict]:
    """Merge two dicts of the form `{subject: {rank: report}}`, as a step of a reduction over ranks."""
    return {change: one.get(change, {}) | other.get(change, {}) for change in one | other}


def _binding(store: StoreState, change: WeightChange) -> Hashable:
    kind, key = change
    if kind in (VALUES, GRADIENT) or (handle := store.table.weights.get(key)) is None:
        return None
    return handle().requires_grad if kind == TRAINABLE else handle.cell.key and repr(handle.ref())  # type: ignore[union-attr]


def broadcast_from(store: StoreState, source: Coordinates, make: Any) -> Any:
    """Call `make` on one rank, and return its result on all ranks that opened the store together. Collective.

    `source` is that rank's index in each of the store's groups: pipeline, tensor ranks and perhaps replicas.
    """
    here = tuple(axis.rank for axis in store.axes)
    value = make() if source == here else None
    for index, axis in enumerate(store.axes):
        if here[index + 1 :] == source[index + 1 :]:
            value = axis.broadcast_object(value, source[index], what="a changed weight")
    return value


def _current(store: StoreState, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else store.value(tensor).cpu()


def _send(store: StoreState, kind: str, key: Any, source: Coordinates) -> None:
    if kind == VALUES:
        cell = store.cell(key)
        is_plain = cell.private is None and not cell.is_divided
        value = broadcast_from(store, source, lambda: cell.data.cpu() if is_plain else store.reader.whole(cell))  # type: ignore[union-attr]
        if cell.data is not None and 0 not in cell.data.stride():
            cell.before = None
            local_of(cell.data).copy_(local_of(distributed_like(value, cell.data)))
        return
    handle = store.table.weights[key]
    weight: Any = handle()
    value = broadcast_from(store, source, lambda: _current(store, store.gradient(weight, handle)))
    if not isinstance(weight, Remote):
        weight.grad = None if value is None else distributed_like(value, weight)


def _rebind(store: StoreState, weight_id: Hashable, source: Coordinates, is_done: bool) -> None:
    """At a hook's end, make a weight's `.data` the same on all ranks, if they did not all assign it the same tensor.

    It gets the value on rank `source`, and a new cell. With `is_done` its holders have that value, and none is sent.
    """
    handle = store.table.weights[weight_id]
    weight: Any = handle()
    old = handle.cell
    value = broadcast_from(store, source, lambda: TensorMeta.of(weight) if is_done else _current(store, weight))
    if isinstance(weight, Remote):
        become_proxy(weight, (value if is_done else TensorMeta.of(value))._replace(device=weight.device))
    elif not is_done:
        set_data(weight, distributed_like(value, weight))
    cell = StoreCell(old.name, old.holders, old.is_divided, weight_id, (DATA, weight_id, store.server.clock[0]))
    store.table.cells[cell.key] = cell
    store.table.attach(weight, cell)
    if old.key is None and old.handles:
        store.localize(old)
    # A copy on another rank whose data was assigned comes along, since the two now share their memory.
    lender, path = store.tied.get(weight_id, (old, True))
    key = broadcast_from(store, source, lambda: None if path or lender.is_divided or old.is_divided else lender.key)
    if key in store.table.cells:
        for view, shown in store.table.cells[key].tensors():
            store.table.attach(shown, cell, view.path)
        rebind_views(store, cell, None if isinstance(weight, Remote) else weight.detach())


def rebind_views(store: StoreState, cell: StoreCell, data: Tensor | None) -> None:
    """After a storage (`cell`) has changed holders, make the script's views and copies of it follow.

    They get `data` if this rank now holds it, and become remote if that is None. The module's own tensors are skipped.
    """
    shown = cell.tensors()
    for handle, tensor in shown:
        if handle.weight_id is not None:
            continue
        if data is None:
            store.table.unwatch(handle, tensor)  # or closing the store would take the proxy's class away
            give_up(tensor, cell.name, store.owner(cell.holders))
            store.table.attach(tensor, cell, handle.path)
        elif isinstance(tensor, Remote) and not cell.is_divided:
            take_over(tensor, follow(handle.path, data))
    cell.data = None if any(handle.weight_id is not None for handle, _ in shown) else data


def set_data(weight: Tensor, data: Tensor) -> None:
    if not isinstance(weight, DTensor):
        weight.data = data
    elif (data.shape, data.dtype) == (weight.shape, weight.dtype):
        set_local_tensor(weight, local_tensor(data).detach())
    else:
        raise PipeError(
            f"The code {user_code()} changes the shape or dtype of a weight that is divided among tensor ranks. Do "
            "that before the run."
        )


@torch.no_grad()
def align_replicas(store: StoreState, with_gradients: bool, has_changed: bool) -> bool:
    """Give all replicas the changes to weights that hooks made on only some. Collective, with the store closed.

    `has_changed` says that a hook replaced a submodule or tensor on this replica. Returns whether one did on any.
    """
    replicas = store.topology.replicas
    own, store.unaligned = store.unaligned, {}
    own_reports = {
        change: {replicas.rank: each} for change, each in own.items() if with_gradients or change[0] != GRADIENT
    }
    reports, has_changed = replicas.reduce_object((own_reports, has_changed), _pooled, what="the end of the hooks")
    sources = {
        change: _winner(made)
        for change, made in reports.items()
        if len(made) < replicas.size or not _are_alike(made) or any(each.may_differ for each in made.values())
    }
    weights = _still_there(store, sources, partial(replicas.reduce_object, combine=and_, what="the changed weights"))
    for (kind, weight_id), source in sorted(sources.items(), key=repr):
        if (weight := weights.get(weight_id)) is None:
            continue
        if kind == TRAINABLE:
            weight.requires_grad_(replicas.broadcast_object(weight.requires_grad, source))
        elif isinstance(weight, Remote):
            continue
        elif kind == DATA and 0 not in weight.stride():
            _refuse_other_shapes(store, weight)
            replicas.broadcast(local_of(weight.detach()), source)
        elif kind == GRADIENT and replicas.broadcast_object(weight.grad is None, source):
            weight.grad = None
        elif kind == GRADIENT:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            replicas.broadcast(local_of(weight.grad), source)
    return has_changed


def _refuse_other_shapes(store: StoreState, weight: Tensor) -> None:
    kinds = store.topology.replicas.distinct(f"{tuple(weight.shape)} {weight.dtype}", what="the changed weights")
    if len(kinds) > 1:
        raise PipeError(
            f"A hook has left `{store.table.handles[id(weight)].cell.name}` as {' and as '.join(kinds)} on different "
            "replicas. Change its shape or dtype on every rank."
        )


def _pooled(one: tuple, other: tuple) -> tuple:
    return joined_reports(one[0], other[0]), one[1] or other[1]


def note_for_replicas(store: StoreState, change: WeightChange, what: Any, may_differ: bool) -> None:
    kind, key = change
    if store.spans_replicas or store.topology.replicas.size == 1:
        return
    if kind != VALUES:
        changes = [change]
    elif key[0] == GRADIENT:
        changes = [key]
    else:
        changes = [
            (DATA, handle.weight_id)
            for handle in list(store.cell(key).handles.values())
            if handle.weight_id is not None
        ]
    for each in changes:
        record(store.unaligned, each, what, may_differ)
