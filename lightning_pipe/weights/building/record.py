"""The record of a deferred weight, which is a graph of the writes to its storage, and the replay that computes it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_pipe.compat import internals
from lightning_pipe.weights.digests import digest_of


@dataclass(frozen=True, eq=False)
class Extent:
    """The identity and the size in bytes of a deferred weight's storage, without any data.

    Recorded operations refer to this, so that they do not keep the storage's data alive once it is allocated.
    """

    nbytes: int


@dataclass(eq=False)
class Memory:
    """The storage of a deferred weight and its views: the last recorded write to it, or the data once it has any."""

    extent: Extent
    last: "Write | None" = None
    data: UntypedStorage | None = None  # once it is allocated, operations run on it at once
    is_filled: bool = False
    was_read_unfilled: bool = False
    replays: int = 0


@dataclass(frozen=True, eq=False)
class View:
    """A deferred weight as a recorded operation saw it: its storage, shape and strides, and the last write so far."""

    extent: Extent
    after: "Write | None"
    dtype: torch.dtype
    geometry: tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape, strides

    def on(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)

    def fingerprint(self) -> str:
        return f"{self.after and self.after.fingerprint} {self.dtype} {self.geometry}"


@dataclass(eq=False, repr=False)
class Write:
    """One recorded operation of a constructor, such as `normal_`, with the generator's state to replay it exactly.

    Its tensor arguments are `View`s, or copies of small real tensors.
    """

    operator: Any
    arguments: tuple[tuple, dict[str, Any]]
    results: dict[int, View]  # the new memory among its outputs, by position
    draws_from: tuple[torch.Generator, Tensor] | None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    moment: int = field(default_factory=time.perf_counter_ns)

    def __post_init__(self) -> None:
        given = internals.leaves(self.arguments)
        self.views = [each for each in given if isinstance(each, View)]
        self.is_random: bool = self.draws_from is not None or any(
            each.after and each.after.is_random for each in self.views
        )
        # Whether a library's own operator, such as a quantizer, has a part in it.
        self.is_custom: bool = getattr(self.operator, "namespace", "aten") != "aten" or any(
            each.after and each.after.is_custom for each in self.views
        )
        parts = (
            str(self.operator),
            self.default_dtype,
            list(self.arguments[1]),
            self.draws_from and self.draws_from[1],
        )
        # Equal on two ranks if their replays would be, so that nothing needs to be compared or sent.
        self.fingerprint = digest_of([*parts, *map(_describe, given)])

    def run(self, live: dict[Extent, UntypedStorage]) -> None:
        for view in self.views:
            if view.extent not in live:
                live[view.extent] = _zeros(view.extent)
        args, kwargs = internals.map_only(View, lambda view: view.on(live[view.extent]), self.arguments)
        with self._as_recorded():
            outputs = internals.leaves(self.operator(*args, **kwargs))
        for position, view in self.results.items():
            output = outputs[position]
            storage = output.untyped_storage()
            if (output.dtype, geometry_of(output), storage.nbytes()) != (view.dtype, view.geometry, view.extent.nbytes):
                storage = _zeros(view.extent)  # the meta kernel chose other strides than the real one
                view.on(storage).copy_(output)
            live[view.extent] = storage

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        generator, state = self.draws_from or (torch.default_generator, torch.get_rng_state())
        outer_dtype, outer_state = torch.get_default_dtype(), generator.get_state()
        torch.set_default_dtype(self.default_dtype)
        generator.set_state(state)
        try:
            yield
        finally:
            torch.set_default_dtype(outer_dtype)
            generator.set_state(outer_state)


def geometry_of(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def _describe(argument: Any) -> Any:
    if isinstance(argument, View):
        return argument.fingerprint()
    return None if isinstance(argument, torch.Generator) else argument


def _zeros(extent: Extent) -> UntypedStorage:
    return torch.zeros(extent.nbytes, dtype=torch.uint8).untyped_storage()


def replay(view: View) -> UntypedStorage:
    return replay_together([view])[0]


def replay_together(views: Sequence[View]) -> list[UntypedStorage]:
    """Compute the storages of deferred weights, by running each recorded write that they depend on once.

    Each temporary is freed after its last use.
    """
    needed: set[Write] = set()
    pending, wanted = [view.after for view in views], {view.extent for view in views}
    while pending:
        if (write := pending.pop()) is not None and write not in needed:
            needed.add(write)
            pending += [each.after for each in write.views]
    writes = sorted(needed, key=lambda write: write.moment)
    last_use = {each.extent: write for write in writes for each in (*write.views, *write.results.values())}
    live: dict[Extent, UntypedStorage] = {}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for write in writes:
            write.run(live)
            for extent in [each for each in live if last_use[each] is write and each not in wanted]:
                del live[extent]
    return [live[view.extent] if view.extent in live else _zeros(view.extent) for view in views]
