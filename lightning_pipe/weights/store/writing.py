"""Carries out a hook's writes to weights: in-place calls, and assignments to `data`, `grad` and `requires_grad`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.compat.distributed import collectives_begun
from lightning_pipe.weights.remote import Remote, TensorMeta, become_proxy
from lightning_pipe.weights.shards import distributed_like, local_of
from lightning_pipe.weights.store.calls import StoreCall, call_in
from lightning_pipe.weights.store.cells import StoreCell, follow
from lightning_pipe.weights.store.changes import DATA, GRADIENT, STATE, TRAINABLE, VALUES, record
from lightning_pipe.weights.store.state import StoreState
from lightning_pipe.weights.store.syncing import note_for_replicas, set_data

ASSIGNMENTS = frozenset({"data=", "grad=", "requires_grad=", "requires_grad_"})


def write(store: StoreState, calls: Sequence[StoreCall]) -> Any:
    """Run in-place calls on the weights' holders, once all ranks have reached them. Returns the last call's result."""
    shared = []
    for call in calls:
        if _extends_recipe(call):
            result = call.make() if call.is_local else _result(call)
            cell = store.table.handles[id(call.targets[0])].cell
            cell.recipe, cell.fetched = call.recipe(), None
        else:
            shared.append(_Write(call))
    if not shared:
        return result
    if not (purpose := tuple(each.purpose for each in shared if each.purpose)):
        return [each.make() for each in shared][-1]
    with store.writing(purpose):
        return [each.make() for each in shared][-1]


def _extends_recipe(call: StoreCall) -> bool:
    """Whether an in-place call changes only a dependent that is still a recipe, as in `w.clone().mul_(2)`.

    It is then appended to that recipe, and need not wait for the other ranks.
    """
    if len(call.written) != 1 or not call.targets or not _writes_first(call) or not call.has_recipe:
        return False
    handle = call.handles[0]
    is_small = all(each.numel() < call.targets[0].numel() for each in call.others)
    return handle.cell.recipe is not None and not handle.path and call.holders == handle.cell.holders and is_small


def _writes_first(call: StoreCall) -> bool:
    return call.operation.writes_first_argument and isinstance(call.args[0], Tensor) if call.args else False


def _result(call: StoreCall) -> Any:
    if call.operation.name == "__setitem__":
        return None
    return call.kwargs["out"] if "out" in call.kwargs else call.args[0] if call.args else call.kwargs["tensor"]


class _Write:
    """One in-place call on weights. Building it fetches the remote operands, before any holder has changed them."""

    def __init__(self, call: StoreCall) -> None:
        self._call, self._store = call, call.store
        self._cells = list(
            {handle.cell: None for handle in map(call.store.table.handles.get, map(id, call.targets)) if handle}
        )
        names = [cell.key or cell.recipe.digest for cell in self._cells if cell.key or cell.recipe]  # type: ignore[union-attr]
        numbers = [each for each in (*call.args, *call.kwargs.values()) if type(each) in (int, float)]
        self._what = f"{call.operation.name}{numbers}"
        self.purpose = (self._what, *names) if names else None
        gives_more = not (call.operation.writes_first_argument or "out" in call.kwargs or "inplace" in call.kwargs)
        is_held = any(cell.data is not None for cell in self._cells) or Remote not in map(type, call.targets)
        self._swaps: dict[int, Tensor] | None = None
        self._wholes: dict[StoreCell, Tensor] = {}
        if is_held or gives_more or len(call.targets) < len(call.written):
            self._fetch()

    @property
    def _needs_wholes(self) -> bool:
        """Whether a divided weight must be gathered for this write, as other ranks with a share may not make it."""
        return self._store.has_diverged and any(cell.is_divided for cell in self._cells)

    def _fetch(self) -> None:
        call, store, self._swaps = self._call, self._store, {}
        for tensor in () if call.is_local and not self._needs_wholes else call.tracked:
            if (handle := store.table.find(tensor)) is None or call.can_use(tensor):
                continue
            if (cell := handle.cell) not in self._cells:
                self._swaps[id(tensor)] = store.value(tensor)
                continue
            if cell not in self._wholes:
                self._wholes[cell] = store.reader.whole(cell, tensor.numel() * tensor.itemsize).to(tensor.device)
            self._swaps[id(tensor)] = follow(handle.path, self._wholes[cell])

    def make(self) -> Any:
        call, store = self._call, self._store
        # The rendezvous may have made a dependent an ordinary tensor.
        if any(store.table.find(each) is None for each in call.tracked):
            self._call = call = StoreCall(store, call.operation, call.function, call.args, call.kwargs)
            self._cells = [cell for cell in self._cells if cell.handles]
            if self._swaps is None or len(call.targets) < len(call.written) or call.is_divided:
                self._wholes.clear()
                self._fetch()
        is_own = store.has_diverged or any(cell.key is None for cell in self._cells)
        if (self._swaps is None and is_own) or (self._needs_wholes and not self._swaps):
            self._fetch()
        if self._swaps is None:
            if call.operation.random:  # the generator moves on as it does on the holder
                call.make(
                    {id(each): torch.ones(each.shape, dtype=each.dtype, device=each.device) for each in call.tracked}
                )
            result = _result(call)
            for target in call.targets:
                torch.autograd.graph.increment_version(target)
        else:
            result = self._apply(self._swaps)
        self._report()
        return result

    def _apply(self, swaps: dict[int, Tensor]) -> Any:
        store = self._store
        with store.server.writing:
            for cell in self._cells:
                if store.has_diverged and cell.key is not None and cell.data is not None and cell.before is None:
                    cell.before = collectives_begun(), local_of(cell.data).to("cpu", copy=True)
            result = self._call.make(swaps)
            for cell, whole in self._wholes.items():
                if cell.data is not None:
                    local_of(cell.data).copy_(local_of(distributed_like(whole, cell.data)))
                if store.has_diverged or cell.key is None:
                    cell.private = whole.detach().cpu()
        originals = {id(swaps[id(each)]): each for each in self._call.targets if id(each) in swaps}
        return originals.get(id(result), result)

    def _report(self) -> None:
        call, store = self._call, self._store
        may_differ = call.operation.random or any(each.numel() > 1 for each in call.others)
        for cell in self._cells:
            cell.fetched = None
            if cell.key is None:
                continue
            has_copies = len(cell.holders) > 1 or store.topology.tensor.size > 1
            if store.has_diverged or (may_differ and has_copies):
                record(store.changes, (VALUES, cell.key), self._what, may_differ)
            note_for_replicas(store, (VALUES, cell.key), self._what, may_differ)


def assign(store: StoreState, name: str, tensor: Tensor, value: Any = True, **kwargs: Any) -> Any:
    """Set a weight's `data`, `grad` or `requires_grad` in a hook, and log that for the other ranks.

    It does not wait for them, since it overwrites no memory that they may be reading.
    """
    handle = store.table.handles[id(tensor)]
    if name == "data=":
        if value is not tensor:
            _assign_data(store, tensor, value)
    elif name != "grad=":
        if tensor.requires_grad != (value := kwargs.get("requires_grad", value)):
            tensor.requires_grad_(value)
            _note(store, TRAINABLE, handle.weight_id, value, False)
        return tensor if name == "requires_grad_" else None
    else:
        if isinstance(tensor, Remote):
            tensor.grad, store.assigned[handle.weight_id] = None, value
        else:
            tensor.grad = own = None if value is None else _for_holder(store, value, tensor)
            if own is not None and own is not value and local_of(own) is not own:
                # One rank alone may write to it next, and the others' shards must follow.
                cell = store.table.add_fresh(StoreCell(f"{handle.cell.name}.grad", handle.cell.holders, True))
                cell.private, cell.data = _whole(store, value).cpu(), own.detach()
                store.table.attach(own, cell)
        _note(store, GRADIENT, handle.weight_id, value is None, value is not None and store.table.find(value) is None)
    return None


def _note(store: StoreState, kind: str, weight_id: Any, what: Any, may_differ: bool) -> None:
    if weight_id is not None:
        record(store.changes, (kind, weight_id), what, may_differ)


def _for_holder(store: StoreState, value: Tensor, weight: Tensor) -> Tensor:
    if store.is_local(value) and (local_of(value) is value) == (local_of(weight) is weight):
        return value
    whole = _whole(store, value)
    return whole if local_of(weight) is weight else distributed_like(whole, weight)


def _whole(store: StoreState, value: Tensor) -> Tensor:
    return (value.store if isinstance(value, Remote) else store).value(value)


def _assign_data(store: StoreState, tensor: Tensor, value: Tensor) -> None:
    table = store.table
    handle, source = table.handles[id(tensor)], table.find(value)
    old = handle.cell
    if old.key is not None and old.key[0] in (GRADIENT, STATE):  # such a tensor does not outlive its line
        with torch.no_grad():
            write(store, [call_in(store, Tensor.copy_, (tensor, value), {})])
        return
    if handle.weight_id is not None:
        store.bound.setdefault(handle.weight_id, (old, handle.path))
        store.tied.pop(handle.weight_id, None)
    fits = source is not None and (source.cell.holders, source.cell.is_divided) == (old.holders, old.is_divided)
    if source is not None and fits and isinstance(value, Remote) == isinstance(tensor, Remote):
        cell, path = source.cell, source.path
    else:
        cell, path = table.add_fresh(StoreCell(old.name, old.holders, old.is_divided, old.leader)), ()
        if source is not None and handle.weight_id is not None:
            store.tied[handle.weight_id] = source.cell, source.path
        whole = _whole(store, value)
        cell.private = whole.cpu() if isinstance(tensor, Remote) or old.is_divided else None
        value = whole if isinstance(tensor, Remote) else _for_holder(store, whole, tensor)
        cell.data = None if isinstance(tensor, Remote) else value.detach()
    if isinstance(tensor, Remote):
        become_proxy(tensor, TensorMeta.of(value))
    else:
        set_data(tensor, value.detach())
    table.attach(tensor, cell, path)
    _note(store, DATA, handle.weight_id, None, cell.recipe is None and cell.key is None)
    if store.bound.get(handle.weight_id) == (cell, path):  # it has been put back
        del store.changes[DATA, handle.weight_id]
