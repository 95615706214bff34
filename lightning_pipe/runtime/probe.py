"""Finds the shapes of a call that cannot be traced, by running it on the rank that holds its weights."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_pipe.capture.calls import DeferredCall
from lightning_pipe.capture.guards import Guard
from lightning_pipe.capture.tracing import Untraceable
from lightning_pipe.compat import internals, module_hooks
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.arguments import Tree, flatten, is_unchanged, passthroughs_of, portable
from lightning_pipe.graph.ir import Form, Spec, Value, digest
from lightning_pipe.graph.weights import RemoteWeightError
from lightning_pipe.runtime.trials import Trials, made_up, with_gradients
from lightning_pipe.weights.shards import local_of
from lightning_pipe.weights.tensor.agreement import end_trial

_FEW_ROWS = (2, 3)  # from which the shapes for all rows follow
_READS_OTHERS = "it reads a weight that is not its own. Pass that as an argument"
_LEAKS = (
    "a hook inside it, or a cache that is in use, keeps a tensor. Pass use_cache=False, leave it out of "
    "tensor_parallel_plan, or turn sequence_parallel off"
)
_SETTINGS = (bool, int, float, str, type(None))
_MOST_OUTLINES = 1 << 14


class Outline(NamedTuple):
    """The result of a probe: the shapes of a call's outputs, and its side effects.

    It is sent to other ranks, so devices are named only by their type.
    """

    result: Tree
    outs: list[tuple[tuple[int, ...], Any, torch.dtype, str]]
    grads: tuple[bool, ...]
    passthroughs: tuple[int | None, ...]
    written: tuple[int, ...]
    operations: tuple[str, ...]
    has_effects: bool
    problem: str | None  # why it cannot be one node
    distributed: tuple[int, ...]
    names: frozenset[str]  # in the code that ran


class ProbeKey(NamedTuple):
    """What a probe's result may depend on: the call's arguments, and the flags and numbers in its modules."""

    call: Hashable
    settings: list[tuple[str, str]]  # by name


class _Operations(internals.DispatchMode):
    """Records a probe's operations, and the writes to `weights` that bump no version, as through `.data`."""

    supports_higher_order_operators = True

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._weights = [(each, each.detach()) for each in weights if _is_dense(each)]
        self._overwritten: dict[int, tuple[Tensor, Tensor]] = {}
        self.names: set[str] = set()
        self.operands: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.names.add(str(op))
        self.operands.update(map(id, args))
        written = internals.written_slots(op, args, kwargs or {}) if isinstance(op, internals.OpOverload) else ()
        for target in filter(_is_dense, written):
            for _, data in self._weights:
                if id(data) not in self._overwritten and internals.shares_storage(data, target):
                    self._overwritten[id(data)] = data, data.clone()
        return op(*args, **(kwargs or {}))

    def undo_writes(self) -> bool:
        """Give the weights their earlier memory and contents again, and return whether any had changed."""
        rebound = [(weight, data) for weight, data in self._weights if not internals.shares_storage(weight, data)]
        for weight, data in rebound:
            weight.data = data
        for data, contents in self._overwritten.values():
            data.data.copy_(contents)
        return bool(rebound or self._overwritten)


def _is_dense(tensor: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and tensor.numel() > 0


class Probe:
    """Finds and caches the result shapes of calls that cannot be traced, by running them on their weights' holder.

    All ranks of a pipeline keep the same cache, so they agree on when a run is needed.
    """

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._outlines: dict[Hashable, Outline | str] = {}
        self._names: dict[Hashable, dict[frozenset[str], None]] = {}  # of each call's outlines

    def key(self, call: DeferredCall, tree: Tree, ins: Sequence[Value]) -> ProbeKey:
        specs = [(each.spec.shape, each.spec.dtype) for each in ins]
        arguments = portable(tree), call.modes, call.grads, *specs, *call.sources(ins)
        return ProbeKey((call.label, tuple(call.variant.trainable), *arguments), _settings_of(call))

    def knows(self, key: ProbeKey) -> bool:
        return self._known(key) is not None

    def _known(self, key: ProbeKey) -> Outline | str | None:
        found = (self._outlines.get(_narrowed(key, names)) for names in self._names.get(key.call, ()))
        return next((each for each in found if each is not None), None)

    def form(
        self, call: DeferredCall, tree: Tree, ins: Sequence[Value], reason: Untraceable, key: ProbeKey
    ) -> Form | None:
        """The form of a call that cannot be traced, from the cache or a probe. None if the unit must be opened.

        `tree` describes its arguments, `ins` are their tensors, and `reason` says why tracing failed. Collective over
        the pipeline, unless `key` is in the cache.
        """
        if (outline := self._known(key)) is None:
            if len(self._outlines) >= _MOST_OUTLINES:
                self._outlines.clear()
                self._names.clear()
            own = self._trials.on_owner(call, ins, partial(self._outline, call, tree, ins, reason))
            # The tensor ranks must give it the same kind, though uneven shares take other operations.
            first = self._trials.topology.tensor.broadcast_object(own, what=f"a trial of `{call.label}`")
            if isinstance(own, Outline) and isinstance(first, Outline):
                own = own._replace(operations=first.operations, names=first.names)
            names = own.names if isinstance(own, Outline) else frozenset[str]()
            self._names.setdefault(key.call, {})[names] = None
            outline = self._outlines[_narrowed(key, names)] = own
        may_open = call.module is not None and not call.callee.is_opaque
        if problem := outline if isinstance(outline, str) else outline.problem:
            if may_open:
                return None
            raise PipeError(f"`{call.label}` must run whole on one rank, but {problem}.")
        assert isinstance(outline, Outline)
        if outline.has_effects and may_open:
            return None
        obstacle = reason.obstacle or ("it changes the script's state" if outline.has_effects else None)
        return replace(
            self._form(call, tree, ins, outline), obstacle=obstacle, is_shaped_by_data=reason.is_shaped_by_data
        )

    def _form(self, call: DeferredCall, tree: Tree, ins: Sequence[Value], outline: Outline) -> Form:
        devices = {"cpu": torch.device("cpu"), self._trials.topology.device.type: self._trials.topology.device}
        outs = tuple(Spec(shape, strides, dtype, devices[device]) for shape, strides, dtype, device in outline.outs)
        sizes = [tuple(each.shape) for each in call.variant.tensors.values()]
        owner = call.label if call.module is None else type(call.module).__qualname__
        kind = f"{digest((owner, *sizes, *outline.operations)):x}"
        return Form(
            None, "call", tree, tuple(each.spec for each in ins), outs, outline.result, outline.written, True, kind,
            None, outline.grads, outline.passthroughs, distributed=outline.distributed,
        )  # fmt: skip

    def _outline(self, call: DeferredCall, tree: Tree, ins: Sequence[Value], reason: Untraceable) -> Outline | str:
        """Run an untraceable call to find its results' shapes and its side effects, or return as text why that fails.

        `tree` describes its arguments, `ins` are their tensors, and `reason` says why it could not be traced.
        """
        try:
            return self._try_sizes(call, tree, ins, reason)
        except RemoteWeightError:
            return _READS_OTHERS

    def _try_sizes(self, call: DeferredCall, tree: Tree, ins: Sequence[Value], reason: Untraceable) -> Outline | str:
        """Find a call's result shapes by extrapolating from runs on a few rows, or else by a run on all of them."""
        rows = next((each.spec.shape[0] for each in ins if each.spec.shape and not each.weights), 0)
        if rows > max(_FEW_ROWS) and reason.obstacle is None:
            try:
                few, more = (self._run(call, tree, ins, rows, size, seed) for seed, size in enumerate(_FEW_ROWS))
            except (PipeError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # the guess at its rows was wrong, or the run on all of them fails too
                end_trial("few rows", error, self._trials.topology.tensor)
            else:
                end_trial("few rows", None, self._trials.topology.tensor)
                if (outline := _extrapolated(few, more, rows)) is not None:
                    return outline
        first = self._run(call, tree, ins, rows, rows, 0)
        is_steady = not reason.is_shaped_by_data or self._run(call, tree, ins, rows, rows, 1).outs == first.outs
        return first if is_steady else "its shapes depend on its data. Return padded tensors"

    def _run(self, call: DeferredCall, tree: Tree, ins: Sequence[Value], rows: int, size: int, seed: int) -> Outline:
        inputs = self._trials.as_given(ins, [self._input(each, rows, size, seed) for each in ins])
        leaves = with_gradients(inputs, call.grads)
        with call.as_it_was():
            given = [each if value.weight else each.clone() for each, value in zip(leaves, ins)]
            args, kwargs = call.arguments(tree, given)
            inside = [] if call.module is None else list(call.module.modules())
            guard = Guard(inside, [])
            hooks = [hook for each in inside if call.callee.is_opaque for hook in module_hooks.forward_hooks(each)]
            outlets = [*hooks, *call.variant.references] if not call.variant.is_traceable else []
            of_outlets = Guard([], outlets)
            versions = [internals.version(each) for each in call.variant.tensors.values()]
            operations = _Operations(call.variant.tensors.values() if call.variant.is_traceable else ())
            try:
                with operations, (guard if call.variant.is_traceable else of_outlets).watching():
                    result = call.callee.function(*args, **kwargs)
                is_pure, leaks = guard.is_complete and guard.holds(), bool(outlets) and of_outlets.has_new_tensors()
                if not is_pure and not call.variant.is_traceable:  # a quantized layer sets itself up at its first call
                    again = Guard(inside, [])
                    more, named = call.arguments(tree, [each.clone() for each in leaves])
                    call.callee.function(*more, **named)
                    is_pure = again.holds()
            finally:
                guard.undo()
                has_written = operations.undo_writes()
                if outlets:
                    of_outlets.undo()
        is_pure &= not has_written and versions == [internals.version(each) for each in call.variant.tensors.values()]
        shape = flatten(result, returned := list[Tensor](), objects := list[Any]())
        passthroughs = passthroughs_of(returned, given)
        written = tuple(slot for slot, (now, before) in enumerate(zip(given, leaves)) if _differs(now, before))
        outs = [each for each, source in zip(returned, passthroughs) if source is None]
        outs += [given[slot] for slot in written]
        specs = [(spec.shape, spec.strides, spec.dtype, spec.device.type) for spec in map(Spec.of, outs)]
        grads, names = tuple(each.requires_grad for each in outs), tuple(sorted(operations.names))
        problem = "its result has objects other than tensors. Return tensors" if objects else None
        if not is_unchanged((args, kwargs), tree, given):
            problem = "it changes a list or a dict that it is given. Return the new items"
        if leaks:
            problem = _LEAKS
        weights = self._trials.weights().names
        if any(weights[each] not in call.weights for each in operations.operands & weights.keys()):
            problem = _READS_OTHERS
        distributed = tuple(index for index, each in enumerate(outs) if isinstance(each, DTensor))
        return Outline(
            shape, specs, grads, passthroughs, written, names, not is_pure, problem, distributed, guard.names
        )

    def _input(self, value: Value, rows: int, size: int, seed: int) -> Tensor:
        spec, is_cut = value.spec, value.spec.shape[:1] == (rows,) and not value.weights and size < rows
        if (data := self._trials.data_of(value)) is not None:
            return data[:size] if is_cut else data
        return made_up(spec.resized((size, *spec.shape[1:])) if is_cut else spec, seed)


def _narrowed(key: ProbeKey, names: frozenset[str]) -> Hashable:
    """The key with only the settings that the probed code has `names` for, since ranks may differ in the others."""
    return key.call, names, *[each for each in key.settings if each[0] in names or each[0] == "training"]


def _settings_of(call: DeferredCall) -> list[tuple[str, str]]:
    """The flags, numbers and strings in a unit's attributes. When one changes, its call may take another path."""
    modules = call.module.modules() if call.module is not None and call.variant.is_traceable else ()
    return [(name, repr(each)) for module in modules for name, each in vars(module).items() if type(each) in _SETTINGS]


def _differs(now: Tensor, before: Tensor) -> bool:
    """Whether a probed call has written to an input. Contents count too, as a custom kernel may not bump versions."""
    if now is before or now.layout is not torch.strided:
        return False
    # DTensors would be compared over the whole job.
    first, second = (local_of(each.detach()).nan_to_num() for each in (now, before))
    return internals.version(now) > 0 or not torch.equal(first, second)


def _extrapolated(few: Outline, more: Outline, rows: int) -> Outline | None:
    """A call's result shapes for `rows` rows, from its probes on two rows (`few`) and on three (`more`).

    None unless each size is fixed, or proportional to the rows.
    """
    if (few.result, few.passthroughs, few.written) != (more.result, more.passthroughs, more.written):
        return None
    outs = []
    for (small, *_), (large, strides, dtype, device) in zip(few.outs, more.outs):
        pairs = list(zip(small, large))
        if len(small) != len(large) or any(a != b and a * _FEW_ROWS[1] != b * _FEW_ROWS[0] for a, b in pairs):
            return None
        spec = Spec(large, strides, dtype, torch.device("cpu")).resized(
            [a if a == b else (b - a) * rows for a, b in pairs]
        )
        outs.append((spec.shape, spec.strides, dtype, device))
    operations = tuple(sorted({*few.operations, *more.operations}))
    has_effects, names = few.has_effects or more.has_effects, few.names | more.names
    return more._replace(outs=outs, operations=operations, has_effects=has_effects, names=names)
