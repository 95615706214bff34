"""A hook's torch call on weights: where it can run, and its backward pass if another rank has run it."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_pipe.comm.rpc import Unpicklable
from lightning_pipe.compat import internals
from lightning_pipe.operations import Operation, declared_writes, describe
from lightning_pipe.tree import Arguments, replace_tensors, swapped
from lightning_pipe.weights.remote import CONVERTING, Remote, TensorMeta, converted_metadata, unreadable
from lightning_pipe.weights.shards import distributed_like
from lightning_pipe.weights.store.cells import Recipe, StoreCell, portable, without_indices
from lightning_pipe.weights.store.outcomes import is_by_element
from lightning_pipe.weights.store.reading import Join
from lightning_pipe.weights.store.state import StoreState

_DEEPEST_RECIPE = 32
_PLUMBING = ("torch", "lightning_pipe", "copy")


class StoreCall:
    """One call of a torch function that has tensors of the store, such as weights, among its arguments.

    `tracked` are those tensors, `others` the remaining tensor arguments, and `targets` the tracked that it writes.
    """

    def __init__(self, store: StoreState, operation: Operation, function: Any, args: tuple, kwargs: dict) -> None:
        self.store, self.operation, self.function, self.args, self.kwargs = store, operation, function, args, kwargs
        self.tensors, known = Arguments(args, kwargs).tensors, store.table.handles
        self.tracked = [each for each in self.tensors if id(each) in known]
        self.others = [each for each in self.tensors if id(each) not in known]
        self.handles = [known[id(each)] for each in self.tracked]
        self.written = written_by(operation, args, kwargs)
        self.targets = [each for each in self.written if id(each) in known]
        self.holders = store.stages.intersection(*(each.cell.holders for each in self.handles))
        self.is_divided = any(each.cell.is_divided for each in self.handles)

    def make(self, swaps: dict[int, Tensor] | None = None) -> Any:
        args, kwargs = swapped((self.args, self.kwargs), swaps) if swaps else (self.args, self.kwargs)
        return self.function(*args, **kwargs)

    @cached_property
    def needs_no_exchange(self) -> bool:
        """Whether the call can run on each rank's own shards without communication, as an elementwise one can."""
        if not self.is_divided or any(isinstance(each, DTensor) for each in self.others):  # the program knows
            return True
        first, name = self.tracked[0], self.operation.name
        if (
            name in CONVERTING
            and converted_metadata(TensorMeta.of(first), name, self.args[1:], self.kwargs).device != first.device
        ):
            return False
        layouts = {(each.shape, getattr(each, "placements", None)) for each in self.tracked}
        is_alike = len(layouts) == 1 and all(each.cell.is_divided and not each.path for each in self.handles)
        is_summed = not any(each.is_partial() for _, placements in layouts for each in placements or ())
        is_plain = is_by_element(name) and not self.operation.random and not any(each.ndim for each in self.others)
        return (
            is_alike
            and is_summed
            and is_plain
            and all(any(one is each for each in self.tracked) for one in self.written)
        )

    def can_use(self, tensor: Tensor) -> bool:
        """Whether this tensor argument is whole on this rank, so that the call can use it without a fetch."""
        return self.store.is_local(tensor) and not isinstance(tensor, DTensor)

    @property
    def is_local(self) -> bool:
        return all(map(self.store.is_local, self.tracked)) and self.needs_no_exchange

    @property
    def is_known(self) -> bool:
        """Whether the call can go to a holder: one rank has all its weights, and it is read-only and not random."""
        is_fixed = not self.operation.random and not self.written
        return bool(self.holders) and is_fixed and all(each.cell.is_known for each in self.handles)

    @property
    def depth(self) -> int:
        return 1 + max((each.cell.recipe.depth for each in self.handles if each.cell.recipe), default=0)

    @cached_property
    def has_recipe(self) -> bool:
        """Whether the call can be kept as a recipe, for the weights' holder to compute when the result is read."""
        return (frozenset() < self.holders < self.store.stages or (bool(self.holders) and self.is_divided)) and (
            self.needs_no_exchange
            and not self.operation.random
            and all(each.cell.is_known for each in self.handles)
            and all(type(each) in (Tensor, nn.Parameter) for each in self.others)
            and self.depth < _DEEPEST_RECIPE
            and not torch.is_autocast_enabled(self.store.topology.device.type)
        )

    def arguments_for_holder(self, keep: Callable[[Tensor], Tensor]) -> tuple[tuple, dict[str, Any]]:
        """The call's arguments in a form to send to the weights' holder.

        Tensors of the store become references (`Ref`s), and any other tensor `t` becomes `keep(t)`, such as a copy.
        """
        refs = {id(each): handle.ref() for each, handle in zip(self.tracked, self.handles)}
        return without_indices(replace_tensors((self.args, self.kwargs), lambda each: refs.get(id(each)) or keep(each)))

    def recipe(self, index: int | None = None) -> Recipe:
        args, kwargs = self.arguments_for_holder(lambda each: each.detach().clone())
        return Recipe(portable(self.function), args, kwargs, index, bool(self.targets), self.depth, _site())


def call_in(store: StoreState, func: Any, args: tuple, kwargs: dict[str, Any]) -> StoreCall:
    """Make the `StoreCall` for a torch function. Remote tensors of another Trainer's store are fetched first."""
    operation, foreign = describe(func), {}
    written = written_by(operation, args, kwargs)
    for tensor in Arguments(args, kwargs).tensors:
        if isinstance(tensor, Remote) and store.table.find(tensor) is None:
            if tensor.store is None or not tensor.store.is_open or any(tensor is each for each in written):
                raise unreadable([tensor], operation.name)
            foreign[id(tensor)] = tensor.store.value(tensor)
    return StoreCall(store, operation, func, *(swapped((args, kwargs), foreign) if foreign else (args, kwargs)))


def written_by(operation: Operation, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    if operation.name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return [args[1]]
    return Arguments(declared_writes(operation, args, kwargs), {}).tensors


def shard_combiner(call: StoreCall) -> Join | None:
    """For a sum, norm or other full reduction of a sharded weight, the function that combines the shards' results.

    None for any other call, which then needs the whole weight.
    """
    name, first = call.operation.name.removeprefix(internals.FOREACH).removeprefix("linalg_vector_"), call.tracked[0]
    named = {key: value for key, value in call.kwargs.items() if value is not None and value is not False}
    orders = [*call.args[1:], *(named.pop(key) for key in ("p", "ord") if key in named)]
    if len(call.tensors) > 1 or named or call.handles[0].path or len(orders) > (name == "norm") or not first.numel():
        return None
    order = 2 if not orders or orders[0] == "fro" else orders[0]
    if name == "norm" and isinstance(order, (int, float)) and order:
        combine = partial(torch.linalg.vector_norm, ord=order)
    elif name in ("sum", "max", "min", "amax", "amin", "all", "any"):
        combine = getattr(torch, name)
    else:
        return None

    def join(answers: list[Any], placement: Any) -> Any:
        if not placement.is_shard():
            raise Unpicklable
        if isinstance(answers[0], Tensor):
            return combine(torch.stack(answers))
        return [combine(torch.stack([each for (each,) in answers]))]

    return join


def _site() -> tuple[int, str]:
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_lineno, frame.f_code.co_name


def differentiable(call: StoreCall, make: Callable[[], Any]) -> Any:
    """Call `make`, which gets the call's result from another rank, and connect that result to autograd.

    A backward pass through it fetches the weights, and repeats the call on this rank.
    """
    inputs = [each for each in call.tensors if each.requires_grad] if torch.is_grad_enabled() else []
    with torch.no_grad():
        result = make()
    outputs = [each for each in Arguments((result,), {}).tensors if each.is_floating_point() or each.is_complex()]
    if not inputs or not outputs or call.operation.name.endswith("_like"):
        return result
    store, values = call.store, list[Callable[[], Tensor]]()
    for each in call.tensors:
        handle = store.table.find(each)
        if handle is not None and handle.cell.is_known and not call.can_use(each):
            values.append(partial(store.reader.compute, handle.ref()))
        else:
            values.append(store.value(each).detach)
    positions = {id(each): _Position(index) for index, each in enumerate(call.tensors)}
    again = _Recomputation(call, swapped((call.args, call.kwargs), positions), values)
    return swapped(result, dict(zip(map(id, outputs), _RemoteCall.apply(again, outputs, *call.tensors))))


class _Position(int):
    """A placeholder for a tensor in a call's saved arguments: its index among the call's tensors."""


class _Recomputation:
    """A hook's torch call that a weight's holder has run, saved so that backward can repeat it here on fetched data."""

    def __init__(self, call: StoreCall, arguments: Any, values: list[Callable[[], Tensor]]) -> None:
        self._store, self._function, self._arguments, self._values = call.store, call.function, arguments, values
        given = call.tensors
        self._devices = [each.device for each in given]
        self._divided = [each.detach() if isinstance(each, DTensor) else None for each in given]

    def gradients(self, needed: tuple[bool, ...], of_outputs: tuple[Tensor, ...]) -> list[Tensor | None]:
        with internals.without_subclass_overrides(), torch.enable_grad():
            given = [
                value().to(device).detach().requires_grad_(is_needed)
                for value, device, is_needed in zip(self._values, self._devices, needed)
            ]
            args, kwargs = replace_tensors(self._arguments, given.__getitem__, _Position)
            results = Arguments((self._function(*args, **kwargs),), {}).tensors
            outputs = [each for each in results if each.is_floating_point() or each.is_complex()]
            pairs = [(each, seed.to(each.dtype)) for each, seed in zip(outputs, of_outputs) if each.requires_grad]
            if pairs:
                torch.autograd.backward([each for each, _ in pairs], [seed for _, seed in pairs])
        return [
            each.grad if template is None or each.grad is None else self._own_shard(each.grad, template)
            for each, template in zip(given, self._divided)
        ]

    def _own_shard(self, whole: Tensor, template: Tensor) -> Tensor:
        """Cut this rank's shard from the gradient `whole` of a divided weight, as a DTensor laid out like `template`.

        The store keeps `whole` for later reads, since the other ranks may not have run this hook's backward pass.
        """
        shard = distributed_like(whole, template)
        cell = StoreCell("a gradient", frozenset({self._store.stage}), True, data=shard.detach(), private=whole.cpu())
        self._store.table.attach(shard, cell)
        return shard


class _RemoteCall(torch.autograd.Function):
    """The autograd node for a hook's call that a weight's holder has run. Its backward repeats the call locally."""

    @staticmethod
    def forward(ctx: Any, again: _Recomputation, outputs: list[Tensor], *given: Tensor) -> tuple[Tensor, ...]:
        ctx.again = again
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.again.gradients(ctx.needs_input_grad[2:], gradients)
