"""Runs the torch operations that a hook applies to weights while the store is open.

A view or copy of a remote weight is remote too, and costs no message. A smaller result, such as a norm, is computed by
the holder and sent back. A write is made by the holders, once all ranks have come to it.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pipe.comm.rpc import Unpicklable
from lightning_pipe.compat import internals
from lightning_pipe.compat.internals import PARAMETER_FLAG
from lightning_pipe.operations import Operation, describe, foreach_subset
from lightning_pipe.tree import replace_tensors, swapped
from lightning_pipe.weights.remote import HARMLESS, Remote, TensorMeta, local_class, user_attributes
from lightning_pipe.weights.store import writing
from lightning_pipe.weights.store.calls import StoreCall, call_in, differentiable, shard_combiner
from lightning_pipe.weights.store.cells import Recipe, Ref, StoreCell, portable
from lightning_pipe.weights.store.outcomes import (
    ALIASING,
    InferredResult,
    infer_outcomes,
    is_copy,
    outcome_of,
    results_of,
)
from lightning_pipe.weights.store.reading import Join
from lightning_pipe.weights.store.state import StoreState

_ADDRESSING = internals.ADDRESSING_OPERATIONS | {
    "data_ptr", "const_data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__", "is_pinned",
}  # fmt: skip
_AS_ANOTHER = {"view_as": Tensor.view, "reshape_as": Tensor.reshape, "expand_as": Tensor.expand}
_RANDOM_LIKE = frozenset({"rand_like", "randn_like", "randint_like"})
_SMALL_BYTES = 1 << 16


class Operations:
    """The `__torch_function__` handler for all tensors of an open store."""

    def __init__(self, store: StoreState) -> None:
        self._store, self._table = store, store.table

    @torch.compiler.disable
    def operate(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        with internals.without_subclass_overrides():
            operation = describe(func)
            if operation.asks_shape or (operation.name in HARMLESS and func is not internals.can_set_data):
                return func(*args, **kwargs)
            return self._operate(operation, func, args, kwargs)

    def _operate(self, operation: Operation, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        store, name = self._store, operation.name
        subject = args[0] if args else None
        if name == "is_meta":
            return isinstance(subject, Remote) and not _is_asked_by_layers()
        if func is internals.can_set_data:
            return True
        if operation.asks_device or func is torch.autograd.grad or func is torch.autograd.backward:
            return func(*args, **kwargs)
        if (handle := self._table.find(subject)) is not None:
            assert subject is not None
            if name == "grad":
                return store.gradient(subject, handle)
            if name in writing.ASSIGNMENTS:
                return writing.assign(store, name, subject, *args[1:], **kwargs)
            if name in ("__deepcopy__", "__reduce_ex__", "__repr__") or name in _ADDRESSING:
                return self._take_out(name, func, subject, args[1:], kwargs)
            if name in _RANDOM_LIKE or name.startswith("new_") or name == "new":
                size = subject.shape if name in _RANDOM_LIKE else 0
                args = (torch.empty(size, dtype=subject.dtype, device=subject.device), *args[1:])
        if name == "equal" and len(args) == 2 and args[0].shape != args[1].shape:
            return False
        if name in _AS_ANOTHER and len(args) == 2:
            func, args = _AS_ANOTHER[name], (subject, args[1].shape)
        elif name in ("type_as", "to") and len(args) == 2 and isinstance(args[1], Tensor):
            func, args = Tensor.to, (subject, args[1].device, args[1].dtype)
        if name.startswith(internals.FOREACH):
            return self._one_by_one(operation, func, args, kwargs)
        call = call_in(self._store, func, args, kwargs)
        if not call.tracked:
            return func(*call.args, **call.kwargs)
        return writing.write(store, [call]) if call.targets else self._read(call)

    def _one_by_one(self, operation: Operation, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run a `torch._foreach_*` operation on one tensor at a time, since different ranks may hold them."""
        calls = [call_in(self._store, func, foreach_subset(args, [index]), kwargs) for index in range(len(args[0]))]
        if operation.writes_first_argument:
            writing.write(self._store, calls)
            return args[0]
        if not operation.name.endswith(("_norm", "_max")):
            return tuple((self._read(call) if call.tracked else call.make())[0] for call in calls)
        # One request for each holder.
        groups, results = defaultdict(list), dict[int, Any]()
        for index, call in enumerate(calls):
            groups[index if call.is_divided or not call.is_known else call.holders, bool(call.tracked)].append(index)
        for indices in groups.values():
            call = call_in(self._store, func, ([args[0][index] for index in indices], *args[1:]), kwargs)
            results.update(zip(indices, call.make() if call.is_local else self._compute(call)))
        return tuple(results[index] for index in range(len(calls)))

    def _take_out(self, name: str, func: Any, tensor: Tensor, args: tuple, kwargs: dict[str, Any]) -> Any:
        store, handle = self._store, self._table.handles[id(tensor)]
        kind = handle.kind or local_class(tensor)
        if kind in (Tensor, DTensor) and isinstance(tensor, nn.Parameter):
            kind = nn.Parameter
        if name == "__deepcopy__":
            return self._duplicate(tensor, kind, *args)
        is_whole = store.is_local(tensor) and not handle.cell.is_divided
        data = tensor.detach() if is_whole else store.on_host(tensor)
        if name in _ADDRESSING:
            return func(data, *args, **kwargs)
        plain: Tensor = internals.make_subclass(Tensor if kind is DTensor else kind, data, tensor.requires_grad)
        vars(plain).update(user_attributes(tensor))
        return getattr(plain, name)(*args)

    def _duplicate(self, tensor: Tensor, kind: type[Tensor], memo: dict) -> Tensor:
        with torch.no_grad():
            twin = self._read(call_in(self._store, Tensor.clone, (tensor,), {}), as_dependent=True)
        if self._table.find(twin) is None and not isinstance(twin, DTensor):
            twin = internals.make_subclass(Tensor if kind is DTensor else kind, twin)
        elif isinstance(tensor, nn.Parameter):
            vars(twin)[PARAMETER_FLAG] = True
        if not isinstance(tensor, nn.Parameter):
            vars(twin).update(copy.deepcopy(user_attributes(tensor), memo))
        return twin.requires_grad_(tensor.requires_grad)

    def _read(self, call: StoreCall, as_dependent: bool = False) -> Any:
        """Run a call that only reads weights: here if this rank has them, else as a recipe or by asking their holder.

        With `as_dependent`, as for `deepcopy`, the result becomes a dependent whatever its size.
        """
        name = call.operation.name
        if name in ALIASING and isinstance(subject := call.args[0], Remote):
            return self._store.make_proxy(TensorMeta.of(subject), call.handles[0].cell, call.handles[0].path)
        if call.is_local or name in ALIASING:
            result = call.make()
            for index, each in enumerate(results_of(result)):
                outcome = InferredResult(TensorMeta.of(each), 0) if name in ALIASING else outcome_of(each, call.tensors)
                if not outcome.is_base and (origin := self._origin(call, outcome, result, index, as_dependent)):
                    self._table.attach(each, *origin)
                    if outcome.base is None:
                        origin[0].data = each.detach()
            return result
        if not call.operation.random and all(type(each) in (Tensor, nn.Parameter) for each in call.others):
            kind, outcomes = infer_outcomes(call.function, name, call.args, call.kwargs)
            origins = [self._origin(call, each, kind, index, as_dependent) for index, each in enumerate(outcomes)]
            if outcomes and all(origins):
                return self._proxies(call, kind, outcomes, origins)
        return self._compute(call)

    def _origin(
        self, call: StoreCall, outcome: InferredResult, result: Any, index: int | None, as_dependent: bool
    ) -> tuple[StoreCell, tuple[Recipe, ...]] | None:
        """Decide how the store tracks one result of a hook's call: as (cell, view operations), or not at all (None).

        A view gets its base's cell. A weight-sized result, or any with `as_dependent`, gets a new cell with a recipe.
        """
        index = None if result is None or isinstance(result, Tensor) else index
        if outcome.base is not None:
            base = call.tensors[outcome.base]
            if (handle := self._table.find(base)) is None:
                return None
            if outcome.is_base or call.operation.name in ALIASING:
                return handle.cell, handle.path
            args, kwargs = swapped((call.args, call.kwargs), {id(base): Ref(None)})
            return handle.cell, (*handle.path, Recipe(portable(call.function), args, kwargs, index))
        if not call.has_recipe or not (as_dependent or is_copy(outcome.metadata, call.tracked, call.others)):
            return None
        first = min((each.cell for each in call.handles), key=lambda cell: len(cell.holders))
        cell = StoreCell(first.name, call.holders, call.is_divided, first.leader, recipe=call.recipe(index))
        return self._table.add_fresh(cell), ()

    def _proxies(
        self, call: StoreCall, kind: type | None, outcomes: Sequence[InferredResult], origins: Sequence[Any]
    ) -> Any:
        if outcomes[0].is_base and kind is None:
            return call.tensors[outcomes[0].base]  # type: ignore[index]

        def make() -> Any:
            made = [self._store.make_proxy(each.metadata, *origin) for each, origin in zip(outcomes, origins)]
            return made[0] if kind is None else kind(made)

        return differentiable(call, make)

    def _compute(self, call: StoreCall) -> Any:
        sent, fetched = (sum(each.numel() * each.itemsize for each in part) for part in (call.others, call.tracked))
        is_plain = all(type(each) in (Tensor, nn.Parameter) for each in call.others)
        if call.is_known and is_plain and sent <= max(fetched, _SMALL_BYTES):
            with suppress(Unpicklable):
                if (join := shard_combiner(call) if call.is_divided else _only) is not None:
                    return differentiable(call, partial(self._send, call, join))
        return call.make({id(each): self._fetch(each) for each in call.tracked if not call.can_use(each)})

    def _send(self, call: StoreCall, join: Join) -> Any:
        if internals.dispatch_mode_count():  # such as a counter of operations, which would miss this one
            with suppress(Exception):
                args, kwargs = replace_tensors((call.args, call.kwargs), lambda each: TensorMeta.of(each).meta())
                call.function(*args, **kwargs)
        device = self._store.topology.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        recipe = Recipe(portable(call.function), *call.arguments_for_holder(lambda each: each.detach()))
        name = None if call.others or call.operation.random else (recipe.function, recipe.digest)
        return self._store.reader.gather(call.holders, Ref(recipe), join, name=name, autocast=autocast)

    def _fetch(self, tensor: Tensor) -> Tensor:
        identity = StoreCall(self._store, describe(Tensor.clone), Tensor.clone, (tensor,), {})
        make: Callable[[], Tensor] = partial(self._store.value, tensor)
        return differentiable(identity, make)


def _only(answers: list[Any], placement: Any) -> Any:
    raise Unpicklable  # from a weight that the user has divided


def _is_asked_by_layers() -> bool:
    """Whether the caller of `is_meta` is code in `torch.nn`, to which a remote weight answers False.

    `nn.init` would skip a meta weight, so that the ranks' generators drift apart, and `load_state_dict` would warn.
    """
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith(("lightning_pipe.", internals.COMPILER)):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("torch.nn.")
