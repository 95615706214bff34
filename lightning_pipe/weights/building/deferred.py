"""Deferred weights: tensors that record what a constructor does to them, and get data only on the ranks that need it.

They claim to be on the CPU, because libraries skip the initialisation of meta tensors. An operation that cannot be
recorded runs at once on replayed values, so the outcome is that of an ordinary build.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.compat.building import with_device_query
from lightning_pipe.compat.internals import become, make_subclass, rearm_gradient_hooks, without_subclass_overrides
from lightning_pipe.errors import PipeError
from lightning_pipe.operations import describe
from lightning_pipe.weights.building.draws import skip_fill
from lightning_pipe.weights.building.record import Extent, Memory, View, Write, geometry_of, replay, replay_together
from lightning_pipe.weights.digests import checksum

SMALL = 1024  # a tensor with fewer elements is cheaper to keep than to record
_MOST_REPLAYS = 64  # then it is allocated, or a loop that reads it row by row would take quadratic time
_CPU, _META = torch.device("cpu"), torch.device("meta")
_MEMORY = "deferred_memory"  # an attribute of the meta storage, which views and `.data` share

_RANDOM_FILLS = frozenset({"uniform_", "normal_"})
_FILLS = _RANDOM_FILLS | {"zero_", "fill_", "copy_", "bernoulli_", "random_", "exponential_", "log_normal_", "cauchy_"}
_EMPTY = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
# These bypass the dispatcher to read the data, or to get hold of the memory itself.
_READING = frozenset({"tolist", "__repr__", "__format__", "__reduce_ex__"})
_NEEDING_MEMORY = frozenset({
    "numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_",
    "set_", "resize_", "resize_as_", "apply_", "map_", "map2_", "view_as_complex",
})  # fmt: skip


class UnbuiltTensor(Tensor):
    """A deferred weight: it has no data yet, only a record of what the constructor did to it."""

    ordinary: Any = None  # the class that a subclass stands for

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        return dispatch(func, args, kwargs or {}, is_building=False)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, describe(func).name
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        if func is internals.can_set_data:
            return True
        if name == "data=" and not isinstance(args[1], UnbuiltTensor):
            return _become_real(args[0], args[1].detach())
        if name == "__deepcopy__":
            return _deep_copy(*args)
        if name in _READING:
            with internals.without_modes():
                real = make_subclass(ordinary_class(args[0]), value_of(args[0]), args[0].requires_grad)
                return repr(real) if name == "__repr__" else func(real, *args[1:], **kwargs)
        if name in ("new", "new_tensor") or (name == "type" and len(args) == 1 and not kwargs):
            args = (torch.empty(0, dtype=args[0].dtype, device=_CPU), *args[1:])  # they would answer for meta
        if name in _NEEDING_MEMORY:
            args = internals.map_only(UnbuiltTensor, allocate, args)
        with without_subclass_overrides():
            return func(*args, **kwargs)


def blank_like(tensor: Tensor) -> Tensor:
    """A deferred weight with this tensor's shape and dtype, and an empty record."""
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)
    setattr(meta.untyped_storage(), _MEMORY, Memory(Extent(meta.untyped_storage().nbytes())))
    return with_device_query(UnbuiltTensor, meta)


def made_by(function: Callable[..., Tensor], args: tuple, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Make a deferred weight whose data will be `function(*args)`, such as a read from a file.

    Ranks compare the `repr` of the function and arguments in place of the data, so that must identify the value.
    """
    with internals.without_modes():
        meta = torch.empty(shape, dtype=dtype, device=_META)
        setattr(meta.untyped_storage(), _MEMORY, Memory(Extent(meta.untyped_storage().nbytes()), is_filled=True))
        _memory(meta).last = Write(function, (args, {}), {0: view_of(meta)}, None)
        return with_device_query(UnbuiltTensor, meta)


def memory_of(tensor: Tensor) -> Memory:
    with internals.without_modes():
        return _memory(tensor)


def ordinary_class(tensor: Tensor) -> type[Tensor]:
    """The class that a deferred weight will have once it has data, such as `nn.Parameter`. Any other tensor's own."""
    if not isinstance(tensor, UnbuiltTensor):
        return type(tensor)
    if (kind := type(tensor).ordinary) is not None:
        return kind
    return nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor


def value_of(tensor: Tensor) -> Tensor:
    """A tensor's data, detached. A deferred weight's is computed by replaying its record, and it stays deferred."""
    if not isinstance(tensor, UnbuiltTensor):
        return tensor.detach()
    with internals.without_modes():
        view, data = view_of(tensor), memory_of(tensor).data
        return view.on(replay(view) if data is None else data)


def fingerprint(tensor: Tensor) -> str | int:
    """A digest by which ranks compare a tensor: of a deferred weight's record, or else of the data.

    Equal digests mean equal values, but equal values may have different digests.
    """
    with internals.without_modes():
        if isinstance(tensor, UnbuiltTensor) and memory_of(tensor).data is None:
            return view_of(tensor).fingerprint()
        return checksum(value_of(tensor))


def allocate(tensor: Tensor) -> Tensor:
    """Turn a deferred weight into an ordinary tensor in place, by replaying its record. Its views share that memory."""
    if isinstance(tensor, UnbuiltTensor):
        with internals.without_modes():
            _materialize(memory_of(tensor), view_of(tensor))
            _become_real(tensor, value_of(tensor))
    return tensor


def compute_together(tensors: Iterable[Tensor]) -> None:
    """Compute and keep the data of several deferred weights in one replay, so that shared operations run once."""
    with internals.without_modes():
        waiting = [each for each in tensors if isinstance(each, UnbuiltTensor) and _memory(each).data is None]
        for tensor, data in zip(waiting, replay_together([view_of(each) for each in waiting])):
            _memory(tensor).data = data


def _become_real(tensor: Tensor, data: Tensor) -> None:
    with internals.without_modes():
        become(tensor, make_subclass(ordinary_class(tensor), data, tensor.requires_grad))
        vars(tensor).pop(internals.PARAMETER_FLAG, None)
        rearm_gradient_hooks(tensor)


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    clone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(clone, tensor.requires_grad)
    vars(clone).update(copy.deepcopy(vars(tensor), memo))
    return clone


def _memory(tensor: Tensor) -> Memory:
    return getattr(tensor.untyped_storage(), _MEMORY)


def view_of(tensor: Tensor) -> View:
    memory = _memory(tensor)
    return View(memory.extent, memory.last, tensor.dtype, geometry_of(tensor))


def _materialize(memory: Memory, view: View) -> None:
    if memory.data is None:
        memory.data = replay(view)


def dispatch(operator: Any, args: tuple, kwargs: dict[str, Any], is_building: bool) -> Any:
    """Handle an aten operation on deferred weights: record it if possible, or else replay its inputs and run it now.

    `is_building` is true inside `deferring`.
    """
    if operator is torch.ops.prim.device.default and isinstance(args[0], UnbuiltTensor):
        return _CPU
    given = internals.leaves((args, kwargs))
    tensors = [each for each in given if isinstance(each, Tensor)]
    on_host = all(each == _CPU for each in given if isinstance(each, torch.device))
    is_factory = on_host and not tensors and operator.namespace == "aten"
    if not is_factory and not any(isinstance(each, UnbuiltTensor) for each in tensors):
        return operator(*args, **kwargs)
    with internals.without_modes():
        call = _Call(operator, args, kwargs, tensors)
        if "c10d" in operator.namespace:  # a collective runs now or never, and does not declare what it writes
            call.written = tensors
            return call.run_now()
        outputs = call.on_meta() if on_host else None
        if outputs is not None and call.only_makes_views(outputs):
            return call.deferred(outputs)
        call.note_reads()
        if outputs is not None and call.can_wait(outputs, SMALL if is_building else 2):
            return call.record(outputs)
        return call.run_now()


class _Call:
    """One aten call that takes or may create deferred weights, with the means to record it or to run it now."""

    def __init__(self, operator: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor]) -> None:
        self.operator, self.arguments, self.name = operator, (args, kwargs), operator.overloadpacket.__name__
        self.real = [each for each in tensors if not isinstance(each, UnbuiltTensor)]
        self.views = {id(each): view_of(each) for each in tensors if isinstance(each, UnbuiltTensor)}
        self.memories = {id(each): _memory(each) for each in tensors if isinstance(each, UnbuiltTensor)}
        self.metas = {
            id(each): self.views[id(each)].on(each.untyped_storage()) for each in tensors if id(each) in self.views
        }
        self.written = [each for each in internals.written_arguments(operator, args, kwargs) if each is not None]
        self.overwritten = self._overwritten(args[0] if self.name in _FILLS else kwargs.get("out"))
        takes_only_shape = self.name.startswith("new_") or self.name.endswith("_like")
        self.unread = set(self.views) if takes_only_shape else {id(self.overwritten)} & self.views.keys()
        for key in self.unread:
            self.views[key] = replace(self.views[key], after=None)

    def _overwritten(self, target: Any) -> Tensor | None:
        """`target` if it is a deferred weight that the call overwrites wholly without reading it, or else None.

        A replay can then skip the earlier writes to it.
        """
        if not isinstance(target, UnbuiltTensor):
            return None
        memory = self.memories[id(target)]
        uses = [each for each in internals.leaves(self.arguments) if isinstance(each, UnbuiltTensor)]
        is_alone = sum(self.memories[id(each)] is memory for each in uses) == 1
        dense_strides = torch.empty_like(self.metas[id(target)]).stride()
        return (
            target if is_alone and target.nbytes == memory.extent.nbytes and target.stride() == dense_strides else None
        )

    def on_meta(self) -> Any:
        """Run the call on meta tensors to learn its outputs' shapes. None if that fails, as for `nonzero`."""
        if self.name in _RANDOM_FILLS or self.name == "zero_":  # their meta kernels are slow
            return self.metas[id(self.arguments[0][0])]
        if any(type(each) not in (Tensor, nn.Parameter) or not each.is_cpu for each in self.real):
            return None

        def to_meta(item: Any) -> Any:
            if isinstance(item, torch.device):
                return _META
            return self.metas[id(item)] if id(item) in self.metas else item.to(_META) if item.dim() else item.clone()

        try:
            args, kwargs = internals.map_only((Tensor, torch.device), to_meta, self.arguments)
            outputs = self.operator(*args, **(kwargs if self.views else kwargs | {"device": _META}))
        except Exception:  # if the call itself is wrong, running it says so
            return None
        found = internals.leaves(outputs)
        is_plain = all(isinstance(each, Tensor) and each.is_meta and each.layout is torch.strided for each in found)
        return outputs if found and is_plain else None

    def only_makes_views(self, outputs: Any) -> bool:
        if torch.Tag.inplace_view in self.operator.tags and isinstance(target := self.arguments[0][0], UnbuiltTensor):
            with internals.without_dispatch():
                target.as_strided_(outputs.shape, outputs.stride(), outputs.storage_offset())
            return True
        return not self.written and not _new_memory(outputs)

    def note_reads(self) -> None:
        for key, memory in self.memories.items():
            is_partly_filled = self.name in _FILLS and key == id(self.written[0])
            memory.was_read_unfilled |= not (memory.is_filled or key in self.unread or is_partly_filled)
        if self.overwritten is not None:
            self.memories[id(self.overwritten)].is_filled = True

    def can_wait(self, outputs: Any, small: int) -> bool:
        new = _new_memory(outputs).values()
        # Computing a quantizer's small statistics now would make every rank quantize every weight.
        is_costly = any(view.after and view.after.is_custom for view in self.views.values())
        return (
            all(isinstance(each, UnbuiltTensor) and each.shape == self.metas[id(each)].shape for each in self.written)
            and all(memory.data is None for memory in self.memories.values())
            and all(each.numel() < small for each in self.real)
            and not any(each.is_complex() for each in new)
            and (bool(self.written) or is_costly or any(each.numel() >= SMALL for each in new))
            and not self.arguments[1].get("pin_memory")
        )

    def record(self, outputs: Any) -> Any:
        new = _new_memory(outputs)
        for meta in new.values():
            storage = meta.untyped_storage()
            setattr(storage, _MEMORY, Memory(Extent(storage.nbytes()), is_filled=self.name not in _EMPTY))
        if self.name not in _EMPTY:
            arguments = internals.map_only(
                Tensor, lambda each: self.views.get(id(each)) or each.detach().clone(), self.arguments
            )
            results = {position: view_of(meta) for position, meta in new.items()}
            write = Write(self.operator, arguments, results, self._skip_draws(outputs))
            for tensor in (*new.values(), *self.written):
                _memory(tensor).last = write
        return self.deferred(outputs)

    def _skip_draws(self, outputs: Any) -> tuple[torch.Generator, Tensor] | None:
        """Advance the generator as this recorded random operation would, so that later draws match an ordinary build.

        Returns the generator and its state before that, for the replay, or None if the operation is not random.
        """
        if torch.Tag.nondeterministic_seeded not in self.operator.tags:
            return None
        args, kwargs = self.arguments
        given = (each for each in internals.leaves(self.arguments) if isinstance(each, torch.Generator))
        generator = next(given, torch.default_generator)
        state = generator.get_state()
        if self.name in _RANDOM_FILLS:
            skip_fill(self.operator, outputs, args[1:], kwargs)
        elif self.name in ("rand", "randn"):
            skip_fill(Tensor.uniform_ if self.name == "rand" else Tensor.normal_, outputs, (), {"generator": generator})
        else:
            self._run_on_values()
        return generator, state

    def deferred(self, outputs: Any) -> Any:
        originals = {id(self.metas[id(each)]): each for each in self.written}

        def wrap(meta: Tensor) -> Tensor:
            return originals[id(meta)] if id(meta) in originals else with_device_query(UnbuiltTensor, meta)

        return internals.map_only(Tensor, wrap, outputs)

    def run_now(self) -> Any:
        written = {id(each) for each in self.written}
        for key, view in self.views.items():
            memory = self.memories[key]
            memory.replays += key not in self.unread
            if key in written or memory.replays > _MOST_REPLAYS:
                _materialize(memory, view if key in written else replace(view, after=memory.last))
        return self._run_on_values()

    def _run_on_values(self) -> Any:
        storages = {memory.extent: memory.data for memory in self.memories.values()}
        values = {}
        for key, view in self.views.items():
            if (storage := storages[view.extent]) is None:
                storage = storages[view.extent] = replay(view)
            values[key] = view.on(storage)
        args, kwargs = internals.map_only(UnbuiltTensor, lambda each: values[id(each)], self.arguments)
        outputs = self.operator(*args, **kwargs)
        originals = {id(values[id(each)]): each for each in self.written if isinstance(each, UnbuiltTensor)}
        if any(each.shape != values[id(each)].shape for each in originals.values()):
            raise PipeError(
                f"`{self.name}` resized its `out` tensor while the model was built. Give it the right shape."
            )
        return internals.map_only(Tensor, lambda each: originals.get(id(each), each), outputs)


def _new_memory(outputs: Any) -> dict[int, Tensor]:
    found = enumerate(internals.leaves(outputs))
    return {position: each for position, each in found if not hasattr(each.untyped_storage(), _MEMORY)}
