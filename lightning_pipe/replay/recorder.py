"""The two sides of a tape entry: making a call and recording it, and answering the same call from the record."""

import operator
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from lightning_pipe.compat import internals
from lightning_pipe.compat.autograd import nodes_made
from lightning_pipe.errors import PipeError, portable_error
from lightning_pipe.replay.boundary import Boundary
from lightning_pipe.replay.call import BatchContext, Call
from lightning_pipe.replay.operations import declared_writes
from lightning_pipe.replay.placeholder import Spec, placeholder, spec_of
from lightning_pipe.replay.randomness import host_state, set_host_state
from lightning_pipe.replay.structure import Opaque, put_together, take_apart
from lightning_pipe.replay.tape import Entry, Key, Made, Rare, ValueId, Waypoint
from lightning_pipe.replay.values import Value
from lightning_pipe.replay.weights import RemoteWeightError
from lightning_pipe.replay.writes import record_writes, refuse_weight_writes, rejoin, replay_writes, window_of
from lightning_pipe.tree import replace_tensors

RECENT_SCALARS = 8


class Recorder:
    def __init__(self, context: BatchContext, microbatch: int, boundary: Boundary) -> None:
        self.context, self.microbatch, self.boundary = context, microbatch, boundary
        self.stage = 0
        self.next_key: Key = ("", 0, 0)
        self.entries: list[Entry] = []
        self.fresh: list[Value] = []  # made, changed or received in this stage
        self.loans: dict[str, Tensor] = {}
        self.last_size = 0  # the nodes that the last call has added to the graph
        # Kept until the step ends and then sent to all ranks, for code that prints or logs on rank 0 only.
        self.recent_scalars: deque[Tensor] = deque(maxlen=RECENT_SCALARS)
        self._split_regions = WeakSet[object]()  # a region holds the arguments of its `checkpoint`

    def new_id(self) -> ValueId:
        key = self.next_key
        self.next_key = (key[0], key[1], key[2] + 1)
        return self.microbatch, key

    def execute(self, call: Call, node: Waypoint | None, hidden_weights: tuple[str, ...]) -> Any:
        declared = declared_writes(call.operation, call.args, call.kwargs) if call.operation else None
        tensors = call.arguments.tensors
        if declared and call.values and (target := call.values[0]) is not None and target.view_of:
            rejoin(target, self.boundary.use(target.view_of[0], self.stage), self.stage)
        actual = list(map(self._actual, tensors, call.values))
        if declared:
            refuse_weight_writes(self.context, call, actual, declared)
        versions = list(map(internals.version, actual))
        draws = host_state() if self.context.watch_draws and call.operation is None else None
        nodes = nodes_made()
        try:
            result, cost, read_weights = self._invoke(call, actual)
        except RemoteWeightError:
            raise
        except Exception as error:
            # The step may catch it, and then every rank must.
            self.entries.append(Entry(call.signature, node, None, [], Rare(error=portable_error(error))))
            raise
        self.last_size = nodes_made() - nodes
        if node is not None:
            self.next_key = (*node, 0)
        writes = None
        if (now := list(map(internals.version, actual))) != versions or declared:
            is_declared = [any(tensor is each for each in declared or ()) for tensor in tensors]
            changed = [index for index, count in enumerate(now) if count != versions[index] or is_declared[index]]
            writes = record_writes(self, call, actual, changed)
        structure, outputs, result = self._record_result(call, actual, result)
        drawn = state if draws is not None and (state := host_state()) != draws else None
        if read_weights:
            hidden_weights += tuple(name for name in read_weights if name not in call.weights + hidden_weights)
        copies = self._copies(outputs) if self.context.route.copied else None
        is_rare = writes or drawn or hidden_weights or cost or copies
        rare = Rare(writes, None, drawn, hidden_weights, cost, copies) if is_rare else None
        self.entries.append(Entry(call.signature, node, structure, outputs, rare))
        return result

    def _copies(self, outputs: list[Made | int]) -> dict[ValueId, Tensor]:
        made = [output[0] for output in outputs if not isinstance(output, int)]
        values = [self.context.values.by_id[identity] for identity in made if identity[1] in self.context.route.copied]
        return {value.id: value.tensor.detach().to("cpu", copy=True) for value in values}

    def _actual(self, tensor: Tensor, value: Value | None) -> Tensor:
        if value is None:
            weight = self.context.weights.names.get(id(tensor))
            if weight is None and tensor.grad_fn is not None:
                raise PipeError(
                    "The step uses a tensor that a submodule left behind instead of returning it, which it did not do "
                    "in the first batch. Return the tensor from the submodule's forward, or use it from the start."
                )
            return self.loans.get(weight, tensor) if weight else tensor
        current, handle = self.boundary.use(value, self.stage), value()
        if tensor is handle:
            return current
        if current is handle:
            return tensor
        assert handle is not None
        # A view that was taken before its base came to depend on a stage.
        if current.stride() != handle.stride():
            current = torch.empty_strided(
                handle.shape, handle.stride(), dtype=handle.dtype, device=handle.device
            ).copy_(current)
        offset = tensor.storage_offset() - handle.storage_offset() + current.storage_offset()
        return current.as_strided(tensor.shape, tensor.stride(), offset)

    def _invoke(self, call: Call, actual: list[Tensor]) -> tuple[Any, Any, tuple[str, ...]]:
        args, kwargs, tensors = call.args, call.kwargs, call.arguments.tensors
        if not all(map(operator.is_, tensors, actual)):
            swaps = dict(zip(map(id, tensors), actual))
            args, kwargs = replace_tensors((args, kwargs), lambda tensor: swaps.get(id(tensor), tensor))
        if (program := self.boundary.program) is not None:
            if self.loans:
                program.refuse("a call borrows weights")
            # Only the probe's observer gives more than a result.
            return program.make(call, args, kwargs, lambda: self._perform(call, args, kwargs)[0]), None, ()
        return self._perform(call, args, kwargs)

    def _perform(self, call: Call, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any, tuple[str, ...]]:
        observer, region = self.context.observer, internals.checkpoint_region()
        if observer is None and region is None and not self.loans:
            return call.function(*args, **kwargs), None, ()
        with self._recomputation_guard(call, region), self._lent():
            return observer.execute(call, args, kwargs) if observer else (call.function(*args, **kwargs), None, ())

    def _recomputation_guard(self, call: Call, region: object) -> AbstractContextManager:
        """A `checkpoint` that spans a cut cannot be recomputed from its start, so its later part keeps activations."""
        if self.loans or any(_handle_is_outdated(value) for value in call.reads):
            self.note_split_region()
        if region is not None and region in self._split_regions:
            return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        return nullcontext()

    def note_split_region(self) -> None:
        if (region := internals.checkpoint_region()) is not None:
            self._split_regions.add(region)

    @contextmanager
    def _lent(self) -> Iterator[None]:
        remote = {name: self.context.weights.tensors[name] for name in self.loans}
        for name, tensor in remote.items():
            tensor.__dict__["loan"] = self.loans[name]
        try:
            yield
        finally:
            for tensor in remote.values():
                del tensor.__dict__["loan"]

    def _record_result(self, call: Call, actual: list[Tensor], result: Any) -> tuple[bytes | None, list, Any]:
        try:
            structure, tensors = take_apart(result, call.arguments.objects)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            if call.operation is None:
                raise PipeError(
                    f"`{call.name}` returns something that cannot be sent to other ranks ({error}). Return tensors in "
                    "tuples, dicts or classes defined at the top level of a file."
                ) from error
            return take_apart(Opaque())[0], [], result
        outputs: list[Made | int] = []
        handles, addresses = [], list(map(id, actual))
        for tensor in tensors:
            if id(tensor) in addresses:
                position = addresses.index(id(tensor))
                outputs.append(position)
                handles.append(call.arguments.tensors[position])
                continue
            if id(tensor) in self.context.values.by_address or id(tensor) in self.context.weights.names:
                source, tensor = tensor, _alias(tensor)
                if self.boundary.program is not None:
                    self.boundary.program.derived(_alias, source, tensor)
            shares = [internals.shares_storage(given, tensor) for given in actual]
            shared = shares.index(True) if True in shares else None
            window = None if shared is None else window_of(tensor, call.values[shared])
            made = (self.new_id(), spec_of(tensor), shared, window)
            self.fresh.append(self._register(call, tensor, made, self.stage, True))
            if not made[1][0] and tensor.is_floating_point():
                self.recent_scalars.append(tensor)
            outputs.append(made)
            handles.append(tensor)
        if not all(map(operator.is_, handles, tensors)):
            result = put_together(structure, handles, call.arguments.objects)
        return structure, outputs, result

    def replay(self, call: Call, entry: Entry, stage: int) -> Any:
        self.note_split_region()
        if (
            call.operation
            and call.operation.random
            and call.kwargs.get("generator")
            and not call.reads + [*call.weights]
        ):
            call.function(*call.args, **call.kwargs)  # only to keep the user's generator in step
        if (rare := entry.rare) is not None:
            if rare.error is not None:
                raise rare.error
            if rare.writes is not None:
                replay_writes(self, call, rare.writes, stage)
            if rare.host_state is not None:
                set_host_state(rare.host_state)
        given = call.arguments.tensors
        tensors = [
            given[each] if isinstance(each, int) else self._stand_in(call, each, stage) for each in entry.outputs
        ]
        if rare is not None and rare.copies:
            for identity, data in rare.copies.items():
                self.context.values.by_id[identity].copy = data
        return put_together(entry.structure, tensors, call.arguments.objects)

    def _stand_in(self, call: Call, made: Made, stage: int) -> Tensor:
        """Received data goes in here, where it was made, so that `checkpoint` saves it and not a placeholder."""
        identity, spec, *_ = made
        parcel = self.boundary.inbox.get(identity)
        if parcel is None or parcel.origin != stage or not _fits(parcel.tensor, spec):
            tensor = placeholder(spec, self.context.device)
            self._register(call, tensor, made, stage, real=False)
            return tensor
        tensor = self.boundary.arrive(self.boundary.inbox.pop(identity), self.stage)
        value = self._register(call, tensor, made, stage, real=True)
        value.exported, value.graph_stage = True, self.stage
        self.fresh.append(value)
        return tensor

    def _register(self, call: Call, tensor: Tensor, made: Made, stage: int, real: bool) -> Value:
        identity, spec, shared, window = made
        value = self.context.values.add(tensor, identity, stage, real)
        value.stale_gradient = spec[3] and self.has_stale_gradient(call)
        if shared is not None:
            if (source := call.values[shared]) is None:
                value.weight = self.context.weights.names.get(id(call.arguments.tensors[shared]))
            else:
                value.weight = source.weight
                value.aliases = source.aliases = source.aliases or [source]
                value.aliases.append(value)
                base = source.view_of[0] if source.view_of else source
                if window is not None and (handle := base()) is not None:
                    value.view_of = base, handle, window
        return value

    def has_stale_gradient(self, call: Call) -> bool:
        for value in call.reads:
            if value.stale_gradient or (value.microbatch != self.microbatch and value.tensor.requires_grad):
                return True
        return False


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _fits(tensor: Tensor, spec: Spec) -> bool:
    return tensor.shape == spec[0] and tensor.dtype == spec[1]


def _handle_is_outdated(value: Value) -> bool:
    handle = value()
    return value.override is not None and handle is not None and not internals.shares_storage(handle, value.override)
