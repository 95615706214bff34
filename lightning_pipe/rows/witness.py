"""What the audit and the follower share: how a call of the glue, and each effect of the step, comes before them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pipe.comm import Group
from lightning_pipe.replay.call import Make
from lightning_pipe.replay.operations import Operation, declared_writes
from lightning_pipe.replay.run import Run
from lightning_pipe.replay.structure import take_apart
from lightning_pipe.replay.weights import Unit
from lightning_pipe.rows.doubt import Doubt, Doubted, Site, current_site, place_of
from lightning_pipe.rows.formulas import Given, Node, Op, op, walk
from lightning_pipe.rows.kept import Kept, apply_change
from lightning_pipe.rows.reading import ReadNumber, bare, reading_of
from lightning_pipe.rows.rules import Dims
from lightning_pipe.tree import Arguments, fields_of, rebuild, replace_tensors

_RIGID = "the step changes an array, a generator or a file of the script's, or state deep within other objects"
_FLAG_SETTERS = ("requires_grad_", "requires_grad=")


class Outlet(NamedTuple):
    """A method that is to be called once for the whole batch, however many microbatches call it."""

    target: Any
    name: str
    answers: bool = False  # with tensors
    is_refused: bool = False  # the step could not go on without its result
    # The position and the name of an argument whose formula the method takes too, as `formula`.
    explained: tuple[int, str] | None = None


class PutOff(NamedTuple):
    outlet: Outlet
    node: Op


@dataclass
class Effects:
    """All that one microbatch's step leaves, as formulas."""

    calls: list[PutOff]
    changes: list[Node]
    output: Node
    claims: list[tuple[Node, bool, Site]]  # branches that the whole batch must take the same way
    roots: list[Tensor]
    is_bent: bool  # the loss needs all rows before its backward pass

    def nodes(self) -> list[Node]:
        return [*(claim[0] for claim in self.claims), *(call.node for call in self.calls), *self.changes, self.output]


class Sight:
    """One call of the glue."""

    __slots__ = (
        "args", "function", "kwargs", "labels", "make", "name", "numbers", "objects", "operation", "settings", "site",
        "tensors", "unit", "written",
    )  # fmt: skip

    def __init__(self, kind: Operation | Unit | str, function: Callable, args: tuple, kwargs: dict, make: Make) -> None:
        self.name = kind if isinstance(kind, str) else kind.name
        self.operation = kind if isinstance(kind, Operation) else None
        self.unit = kind if isinstance(kind, Unit) else None
        self.function, self.args, self.kwargs, self.make = function, args, kwargs, make
        self.site = current_site()
        given = Arguments(args[:1] if self.name == "__deepcopy__" else args, kwargs)
        self.tensors, self.objects = given.tensors, given.objects
        self.numbers = [each for each in given.plain if isinstance(each, (int, float))]
        self.labels = tuple(each for each in given.plain if isinstance(each, str)) if self.operation else ()
        self.settings = [each for each in given.plain if type(each) in (str, float)] if self.unit else ()
        writes = self.operation and self.name not in _FLAG_SETTERS and declared_writes(self.operation, args, kwargs)
        self.written = Arguments(writes, {}).tensors if writes else []

    def perform(self) -> Any:
        return self.make(self.function, self.args, self.kwargs)

    def key(self, dims: tuple[Dims, ...], ndims: tuple[int, ...]) -> Hashable:
        return self.site, self.name, self.labels, dims, ndims

    def outputs(self, result: Any) -> list[Tensor]:
        if isinstance(result, Tensor):
            return [result]
        if self.operation is None:
            return take_apart(result, self.objects)[1]
        return Arguments((result,), {}).tensors or self.written


class Witness(ABC):
    def __init__(self, run: Run, kept: Kept, late: list[Doubt]) -> None:
        self.run, self.kept, self._late = run, kept, late
        self.is_muted = False
        self.calls: list[PutOff] = []
        self._repeats: Counter[Hashable] = Counter()

    def doubt(self, reason: str | Doubt, site: Site | None = None, *, is_news: bool = False) -> None:
        """Halts the run, unless the executing rank has gone past this point: then only this rank runs that code."""
        doubt = reason if isinstance(reason, Doubt) else Doubt(reason, place_of(site or current_site()), is_news)
        if self.run.is_live:
            raise Doubted(replace(doubt, microbatch=self.run.microbatch))
        self._late.append(replace(doubt, reason="only some ranks run a part of the step", is_news=False))

    def doubt_later(self, reason: str) -> None:
        """For something that does not bear on the gradients."""
        self._late.append(Doubt(reason, place_of(current_site())))

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = before

    def occurrence(self, key: Hashable) -> Hashable:
        """Names the nth time that something happens, which is the same in every microbatch."""
        self._repeats[key] += 1
        return key, self._repeats[key]

    def see(self, kind: Operation | Unit | str, function: Callable, args: tuple, kwargs: dict, make: Make) -> Any:
        if self.is_muted:
            return make(function, args, kwargs)
        if isinstance(kind, Operation):
            if kind.asks_shape or kind.asks_device:
                if args:
                    self._measured(kind.name, args, kwargs)
                return make(function, args, kwargs)
            if kind.name in ("type_as", "to") and len(args) == 2 and isinstance(args[1], Tensor) and not kwargs:
                # The template lends only its type, and must not make a mask look as if it depended on the weights.
                device = make(Tensor.device.__get__, args[1:], {})
                kind, function, args = Operation("to"), Tensor.to, (args[0], device, args[1].dtype)
        sight = Sight(kind, function, args, kwargs, make)
        if sight.objects:
            sight = self._with_bare_numbers(sight, kind)
        result = self._see(sight)
        return reading_of(result, args[0]) if sight.name == "item" and sight.operation else result

    def _with_bare_numbers(self, sight: Sight, kind: Operation | Unit | str) -> Sight:
        if any(isinstance(each, Group) and each.size > 1 for each in sight.objects):
            self.doubt("the step exchanges tensors with other replicas", sight.site)
        if not any(isinstance(each, (ReadNumber, np.number)) for each in sight.objects):
            return sight

        def plain(number: Any) -> Any:
            if not isinstance(number, ReadNumber):
                return number.item()
            self._escapes(number.tensor, sight.site)
            return bare(number)

        args, kwargs = replace_tensors((sight.args, sight.kwargs), plain, (ReadNumber, np.number))
        return Sight(kind, sight.function, args, kwargs, sight.make)

    def put_off(self, outlet: Outlet, original: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.run.busy or outlet.is_refused:
            where = "inside a submodule that one rank runs" if self.run.busy else "in the step"
            self.doubt(f"`{type(outlet.target).__name__}.{outlet.name}` is called {where}")
            return None if self.run.busy else original(*args, **kwargs)
        code, instruction = site = current_site()
        path = self.occurrence((code.co_filename, code.co_firstlineno, instruction, outlet.name))
        with self.muted():
            frozen = tuple(self.freeze(each, (path, index), site) for index, each in enumerate(args))
            named = {name: self.freeze(each, (path, name), site) for name, each in kwargs.items()}
            node = Op(partial(call_outlet, outlet), frozen, named, [*frozen, *named.values()])
            node.with_grad = torch.is_grad_enabled()
            self.calls.append(PutOff(outlet, node))
            return self._answer(path, node, partial(original, *args, **kwargs), site) if outlet.answers else None

    def effects(self, output: Any, site: Site | None) -> tuple[list[Node], Node]:
        """What the step has changed, and what it returns. Call it muted."""
        changes: list[Node] = []
        for path, written, removed, before in self.kept.changes():
            if path in self.kept.rigid:
                self.doubt(_RIGID, site)
            container = self.kept.containers[path]
            self._keyed(path, tuple(written), site)
            items = [
                self.freeze(item, (path, key if key in before else position), site, before.get(key))
                for position, (key, item) in enumerate(written.items())
            ]
            changes.append(op(partial(_changed, container), Given((path, *written)), Given(tuple(removed)), *items))
        return changes, self.freeze(output, ("output",), site)

    def freeze(self, value: Any, path: tuple, site: Site | None, old: Any = None) -> Node:
        """The formula of a value that leaves the step. `old` is what it replaces."""
        if isinstance(value, ReadNumber):
            return op(Tensor.item, self._leaf(value.tensor, path, site, None))
        if self.kept.is_watched(value):
            return Given(value)
        if self._is_part_of_batch(value) or (fields := fields_of(value)) is None:
            return self._leaf(value, path, site, old)
        children = [self.freeze(child, (*path, key), site) for key, child in fields.items()]
        return op(partial(_rebuilt, _emptied(value, fields)), Given(tuple(fields)), *children)

    @abstractmethod
    def _see(self, sight: Sight) -> Any: ...

    @abstractmethod
    def _leaf(self, value: Any, path: tuple, site: Site | None, old: Any) -> Node: ...

    @abstractmethod
    def _answer(self, path: Hashable, node: Op, call: Callable[[], Any], site: Site) -> Any:
        """What the step gets from a call that was put off."""

    @abstractmethod
    def _is_part_of_batch(self, value: Any) -> bool: ...

    def _measured(self, name: str, args: tuple, kwargs: dict[str, Any]) -> None:  # noqa: B027
        """The step asks for a tensor's shape or device."""

    def _keyed(self, path: Hashable, keys: tuple, site: Site | None) -> None:  # noqa: B027
        """The step has written to a container under these keys."""

    def _escapes(self, tensor: Tensor, site: Site) -> None:  # noqa: B027
        """The tensor's value goes on as a Python number."""


def call_outlet(outlet: Outlet, /, *args: Any, **kwargs: Any) -> Any:
    method = outlet.target if outlet.name == "forward" else getattr(outlet.target, outlet.name)  # with its hooks
    return method(*args, **kwargs)


def calls_outlet(formula: Node) -> bool:
    return any(isinstance(each, Op) and getattr(each.function, "func", None) is call_outlet for each in walk([formula]))


def _emptied(container: Any, fields: dict[Any, Any]) -> Any:
    """A template that keeps no tensor alive."""
    return rebuild(container, dict.fromkeys(fields)) if isinstance(container, (dict, list)) else container


def _rebuilt(template: Any, keys: tuple, *children: Any) -> Any:
    return rebuild(template, dict(zip(keys, children)))


def _changed(container: Any, keys: tuple, removed: tuple, *items: Any) -> None:
    apply_change(container, dict(zip(keys[1:], items)), removed)


def fields_with_paths(batch: Any, whole: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any, Any]]:
    """Each part of a microbatch beside that part of the whole batch, down to those that were cut."""
    ours, theirs = fields_of(batch), fields_of(whole)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        yield path, batch, whole
    else:
        for key, child in ours.items():
            yield from fields_with_paths(child, theirs[key], (*path, key))
