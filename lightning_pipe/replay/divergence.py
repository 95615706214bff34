"""Calls that the tape cannot answer: harmless ones are made locally, and the rest are errors."""

from typing import Any

import torch
from torch import Tensor

from lightning_pipe.errors import PipeError
from lightning_pipe.replay.call import Call
from lightning_pipe.replay.operations import declared_writes
from lightning_pipe.replay.recorder import Recorder
from lightning_pipe.replay.tape import Tape
from lightning_pipe.replay.values import Value
from lightning_pipe.tree import Arguments, replace_tensors

ASIDE = "<aside>"  # names the results of calls that are not on the tape


def diverged(what: str) -> PipeError:
    return PipeError(
        f"The ranks of a pipeline ran the step differently: {what}. Every rank runs the whole step, so it must not "
        "depend on the rank, the clock, or state that it changes late and reads early. Move such code to a hook like "
        "on_train_batch_end, and return from the step the tensors that it needs; or set num_microbatches=1 if the "
        "step reads what the microbatch before it left."
    )


def check_readable(call: Call, microbatch: int) -> None:
    for value in call.reads:
        if value.microbatch > microbatch:
            raise PipeError(
                f"`{call.name}` in microbatch {microbatch} reads a tensor that microbatch {value.microbatch} wrote. "
                "Microbatches overlap, so keep what the step passes around in local variables or in attributes of "
                "the module, not in globals; or set num_microbatches=1."
            )
        if value.spoiled:
            raise PipeError(
                f"`{call.name}` reads a tensor that was changed in place through another view of it, on the other "
                "side of a stage boundary. Make that write out of place, or move the boundary with split_points."
            )


def _data(value: Value) -> Tensor:
    return value.tensor if value.real or value.copy is None else value.copy.to(value.tensor.device)


def run_aside(recorder: Recorder, call: Call, tape: Tape) -> Any:
    """Make a call that the executing rank did not, such as `loss.item()` for a logger that only rank 0 has.

    Its results get ids of this rank alone, so that they cannot reach a unit or the loss unnoticed.
    """
    context = recorder.context
    if recorder.boundary.program is not None:
        recorder.boundary.program.refuse(f"only some ranks call `{call.name}`")
    recorder.fresh += recorder.boundary.deliver(recorder.stage) if tape.end is not None else []
    writes = call.operation and declared_writes(call.operation, call.args, call.kwargs)
    if call.unit is not None or writes:
        raise diverged(f"this rank calls `{call.name}`, which the executing rank did not, or not with these arguments")
    if context.observer is not None:
        # Recent scalars reach every rank anyway, and without a copy to the host.
        wanted = [value for value in call.reads if value.tensor.ndim or not value.real]
        context.observer.read_aside.update(value.id[1] for value in wanted if value.id[1][0] != ASIDE)
    if not all(value.real or value.copy is not None for value in call.reads):
        raise diverged(f"only this rank calls `{call.name}`, on a tensor that another stage has")
    data = {id(value()): _data(value) for value in call.reads}
    args, kwargs = replace_tensors((call.args, call.kwargs), lambda tensor: data.get(id(tensor), tensor))
    with torch.no_grad():
        result = call.function(*args, **kwargs)
    for tensor in Arguments((result,), {}).tensors:
        if context.values.find(tensor) is None and id(tensor) not in context.weights.names:
            identity = recorder.microbatch, (ASIDE, context.weights.rank, id(tensor))
            context.values.add(tensor, identity, recorder.stage, real=True)
    return result
