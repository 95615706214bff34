"""Measures one call's device memory, by tracking the storages that its operations allocate."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from lightning_pipe.compat import internals
from lightning_pipe.schedule import StageCost

# Their backward needs no operand, and hands its gradient on.
_PASSING = frozenset({"add", "add_", "sub", "neg", "cat", "clone", "copy_", "to_copy", "mean", "sum", "unsafe_view"})


class Usage(NamedTuple):
    """The time and the bytes that one call needs on one microbatch.

    Its inputs and outputs are listed by id, so that a tensor that several calls save is counted once.
    """

    cost: StageCost
    fixed_time: float = 0.0  # the part of the cost that fewer rows would not shorten
    inner: int = 0  # made and saved for backward, apart from results
    retained: int = 0  # made and left with an argument or a module
    casts: int = 0  # of weights, which all microbatches share
    forward: int = 0  # the most that the forward pass has made at any time
    backward: int = 0  # the most that the backward pass needs beyond what is saved
    deferred: int = 0  # what a split backward keeps for its second half
    trial: int = 0  # what it needed when it was run by itself in the first batch, whatever the microbatches
    is_recomputed: bool = False  # by a `checkpoint` around the call
    is_repeatable: bool = True  # nothing was seen that a second run would do twice, or differently
    is_opaque: bool = False  # it runs a kernel whose work had to be guessed
    is_share: bool = False  # of a sliced head
    given: tuple[Hashable, ...] = ()
    saved: tuple[Hashable, ...] = ()
    sizes: Mapping[Hashable, int] = {}  # of the keys that this call brings in
    made: tuple[Hashable, ...] = ()
    unit: str | None = None


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    with internals.without_overrides(), torch.no_grad():
        tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        return tensor.untyped_storage() if tensor.layout is torch.strided and not tensor.is_nested else None


def _storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    return {id(each): each for each in map(storage_of, tensors) if each is not None}


class MemoryTracker:
    """Tracks the memory of one call, from the storages that its operations allocate and that autograd saves."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[weakref.ref, int]] = {}  # those that are still alive
        self._saved: dict[int, UntypedStorage] = {}
        self._casts: set[int] = set()
        self._operands: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._unseen: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._live = self._peak = self._saved_bytes = self._deferred = self._unseen_bytes = 0
        self._need = self._most_needed = 0  # by the last operation's backward, and by any with all saved until then

    def save(self, tensor: Tensor) -> None:
        for key, storage in _storages([tensor]).items():
            if key not in self._saved and key not in self._casts:
                self._saved[key] = storage
                self._saved_bytes += storage.nbytes()
        self._most_needed = max(self._most_needed, self._need + self._saved_bytes)

    def note(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], is_cast: bool) -> None:
        """Record the memory that one operation allocates. `inputs` exclude weights; `is_cast` marks a weight's cast."""
        read = _storages(inputs)
        for key, storage in _storages(outputs).items():
            if key not in self._made and key not in read and not name.endswith("_"):
                self._made[key] = weakref.ref(storage, lambda _, key=key: self._free(key)), storage.nbytes()  # type: ignore[misc]
                self._live += storage.nbytes()
                self._casts |= {key} if is_cast else set()
        self._peak, self._need = max(self._peak, self._live), 0
        if name.lstrip("_") in _PASSING:
            return
        self._need = bytes_of(each for each in (*inputs, *outputs[:1]) if each.is_floating_point())
        self._most_needed = max(self._most_needed, self._need + self._saved_bytes)
        if internals.checkpoint_region() is not None or not torch.is_grad_enabled():
            # A checkpoint inside the call hides what its second run will save. That is about the operands.
            self._unseen_bytes += _add_new(self._unseen, [each for key, each in read.items() if key in self._made])

    def defer(self, operands: Sequence[Tensor], result: Tensor) -> None:
        """Count the bytes that a split backward would keep for its second half, for one matrix product with a weight.

        They are the product's other `operands`, and the gradient of its `result`.
        """
        self._deferred += _add_new(self._operands, _storages(operands).values()) + bytes_of([result])

    def _free(self, key: int) -> None:
        self._live -= self._made.pop(key)[1]
        self._casts.discard(key)

    def usage(self, cost: StageCost, given: Mapping[int, Tensor], results: Mapping[int, Tensor]) -> Usage:
        """Return the tracked call's memory use, with its `cost`. `given` and `results` are its tensors, by slot.

        Call it as soon as the tracked call returns, since it counts the storages that are still alive.
        """
        keyed: dict[Any, Tensor] = {**results, **given}
        shared, has_gradient = _storages(keyed.values()), cost.input_grad + cost.weight_grad > 0
        own = {key: size for key, (_, size) in self._made.copy().items() if key not in shared}
        casts = sum(size for key, size in own.items() if key in self._casts)
        inner = sum(size for key, size in own.items() if key in self._saved)
        saved = tuple(key for key, each in keyed.items() if id(storage_of(each)) in self._saved)
        backward = max(self._most_needed - self._saved_bytes, bytes_of(results.values())) + self._unseen_bytes
        self._saved.clear()
        return Usage(
            cost, 0.0, inner, sum(own.values()) - inner - casts, casts, self._peak - casts, backward * has_gradient,
            self._deferred * has_gradient, given=tuple(given), saved=saved,
        )  # fmt: skip


def bytes_of(tensors: Iterable[Tensor]) -> int:
    found = [(each, storage_of(each)) for each in tensors]
    return sum(min(each.numel() * each.itemsize, storage.nbytes()) for each, storage in found if storage is not None)


def in_bytes(amount: float, rounding: Callable[[float], int] = round) -> str:
    """A size as text with three digits, such as `1.50GiB`, in the form that `memory_limit` takes."""
    power = min(int(math.log2(max(amount, 1))) // 10, 4)
    digits = max(2 - int(math.log10(max(amount / 1024**power, 1))), 0) if power else 0
    number = rounding(amount / 1024**power * 10**digits) / 10**digits
    return f"{number:.{digits}f}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _add_new(known: weakref.WeakSet[UntypedStorage], storages: Iterable[UntypedStorage]) -> int:
    new = [each for each in storages if each not in known]
    known.update(new)
    return sum(each.nbytes() for each in new)
