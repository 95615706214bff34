"""In-place writes, which make their target and its views depend on the stage that wrote."""

from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeError
from lightning_pipe.replay.call import BatchContext, Call
from lightning_pipe.replay.operations import FREEZING, is_projection
from lightning_pipe.replay.placeholder import placeholder, spec_of
from lightning_pipe.replay.tape import ValueId, Window, Writes
from lightning_pipe.replay.values import Value


class Writer(Protocol):
    context: BatchContext
    microbatch: int
    stage: int
    fresh: list[Value]

    def new_id(self) -> ValueId: ...

    def has_stale_gradient(self, call: Call) -> bool: ...


def refuse_weight_writes(context: BatchContext, call: Call, actual: list[Tensor], targets: list[Any]) -> None:
    weights = context.weights
    for tensor, value, data in zip(call.arguments.tensors, call.values, actual):
        name = weights.names.get(id(tensor)) if value is None else value.weight
        if name is None or not any(tensor is target for target in targets):
            continue
        if call.name in FREEZING:  # of a view, since a weight's own flag is not on the tape
            continue
        if weights.is_parameter(name) and not is_projection(call.name):
            problem = "the step runs once per microbatch, so the write would be repeated"
        elif weights.holders[name] != {weights.rank} or not internals.shares_storage(data, weights.tensors[name]):
            problem = "other pipeline stages have copies that would not change"
        else:
            continue
        raise PipeError(
            f"The step changes `{name}` in place (`{call.name}`), but {problem}. Do it in a hook that runs once per "
            "batch, such as on_train_batch_end."
        )


def window_of(tensor: Tensor, source: Value | None) -> Window | None:
    """Where a new view of `source` lies in the tensor that all these views come from."""
    base = source.view_of[0] if source is not None and source.view_of else source
    if base is None or not base.real or tensor.layout is not torch.strided or tensor.dtype != base.tensor.dtype:
        return None
    if internals.view_base(tensor) is not internals.view_base(base.tensor):
        return None
    return tensor.stride(), int(tensor.storage_offset() - base.tensor.storage_offset()), base.tensor.stride()


def rejoin(view: Value, base: Tensor, stage: int) -> None:
    """Make a view that crossed a cut a view of its base again, so that `out[i] += block(x)` changes `out`."""
    assert view.view_of is not None
    strides, offset, base_strides = view.view_of[2]
    if base.stride() == base_strides and not (view.graph_stage == stage and _changes_with(view.tensor, base)):
        view.override = base.as_strided(view.tensor.shape, strides, base.storage_offset() + offset)
        view.graph_stage = stage


def record_writes(writer: Writer, call: Call, actual: list[Tensor], changed: list[int]) -> Writes | None:
    values = writer.context.values
    writes = Writes([], [], [])
    stale_gradient = writer.has_stale_gradient(call)
    for position in changed:
        tensor = call.arguments.tensors[position]
        value = values.find(tensor)
        if value is None:
            if id(tensor) in writer.context.weights.names:
                continue
            value = values.promote(tensor, writer.new_id(), writer.stage, real=True)
            writes.promoted.append((position, value.id))
        if value.aliases:
            value.aliases[:] = [alias for alias in value.aliases if alias() is not None]
        for alias in value.aliases or [value]:
            if alias is value or (alias.real and _changes_with(alias.tensor, actual[position])):
                _mark_written(alias, writer.microbatch, writer.stage, stale_gradient)
                alias.graph_stage, alias.exported = writer.stage, False
                writer.fresh.append(alias)
                writes.updated.append((alias.id, spec_of(alias.tensor)))
            else:
                alias.spoiled = True
                writes.spoiled.append(alias.id)
    return writes if writes.updated else None


def _changes_with(view: Tensor, target: Tensor) -> bool:
    if not internals.shares_storage(view, target):
        return False
    return not (view.requires_grad and target.requires_grad) or internals.view_base(view) is internals.view_base(target)


def _mark_written(value: Value, microbatch: int, stage: int, stale_gradient: bool) -> None:
    value.microbatch, value.origin = microbatch, stage
    value.stale_gradient, value.copy = stale_gradient, None


def replay_writes(writer: Writer, call: Call, writes: Writes, stage: int) -> None:
    values = writer.context.values
    stale_gradient = writer.has_stale_gradient(call)
    for position, identity in writes.promoted:
        values.promote(call.arguments.tensors[position], identity, stage, real=False)
    for identity, spec in writes.updated:
        if (value := values.by_id.get(identity)) is None:
            continue
        # Data that came from the writing stage already has the write in it.
        if not (value.real and value.origin == stage and value.microbatch == writer.microbatch):
            value.real, value.override = False, placeholder(spec, writer.context.device)
        _mark_written(value, writer.microbatch, stage, stale_gradient and spec[3])
    for identity in writes.spoiled:
        if (value := values.by_id.get(identity)) is not None:
            value.spoiled = True
