"""Ends a step's capture: gives real data to the tensors that the script still holds, and frees the graph."""

import torch
from torch import Tensor

from lightning_pipe.capture.capture import Capture, compute
from lightning_pipe.capture.recorder import Recorder
from lightning_pipe.compat import internals


def fill_written(recorder: Recorder, goes_on: bool = False) -> None:
    """Carry out the step's postponed writes to ordinary tensors, such as `self.total += loss`.

    This rank must be able to compute them alone. `goes_on` means that the step has not ended: a written value that
    needs a gradient then also stays in the graph, for later operations to use.
    """
    found = list(recorder.written.items())
    recorder.written.clear()
    with torch.no_grad():
        for (storage, written), data in zip(found, compute([each.cell.value for _, each in found])):
            data.new_empty(0).set_(storage).copy_(data.reshape(-1))
            if goes_on and written.cell.value.grad:
                recorder.written[storage] = written
                continue
            for tensor in (each() for each in written.tensors):
                if tensor is not None and tensor.grad_fn is not None:
                    tensor.detach_()


def materialize(capture: Capture) -> None:
    """Turn the deferred tensors that the script still holds, such as the loss, into ordinary ones, in place.

    This rank must be able to compute their values alone.
    """
    recorder = capture.recorder
    tensors = recorder.alive()
    values = [recorder.current(each.cell) for each in tensors]
    taken: set[object] = set()
    for tensor, value, data in zip(tensors, values, compute(values)):
        # Equal operations are one node, but a later write to one result must not reach the other.
        is_own = value.holders is not None and data.layout is torch.strided and data.untyped_storage() not in taken
        taken.update([data.untyped_storage()] if is_own else ())
        reference, gradient = capture.functions.gradients.get(id(tensor), (None, None))
        vars(tensor).pop("cell"), vars(tensor).pop("owner")
        internals.become(tensor, (data if is_own else data.clone()).as_subclass(Tensor))
        if reference is not None and reference() is tensor:
            tensor.grad = gradient


def let_go(capture: Capture) -> None:
    """Free a step's graph by breaking its reference cycles, so that tensors do not wait for the garbage collector."""
    # After a failure. Lightning moves the logged values as it tears down, and an error there would hide the first.
    for tensor in (each for each in capture.recorder.alive() if not each.ndim and each.is_floating_point()):
        vars(tensor).clear()
        internals.become(tensor, torch.full((), torch.nan, dtype=tensor.dtype, device=tensor.device))
    for node in capture.recorder.nodes:
        for value in (*node.ins, *node.outs):
            value.data = value.hooks = None
            value.kept = value.kept if value.weight else None
    for node in capture.recorder.nodes:
        node.outs = []
    capture.recorder.clear()
    capture.end()
