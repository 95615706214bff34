"""Trial runs of one call, on made-up activations and on the rank that holds its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_pipe.capture.capture import compute, is_computable
from lightning_pipe.comm import Topology
from lightning_pipe.comm.script_ranks import as_replica
from lightning_pipe.comm.together import together
from lightning_pipe.compat import modes
from lightning_pipe.compat.compiler import refusing_cuda_graphs
from lightning_pipe.gradient_hooks import hooked, silenced
from lightning_pipe.graph.ir import Call, Spec, Value, ancestors
from lightning_pipe.graph.weights import Weights
from lightning_pipe.randomness import private_generators
from lightning_pipe.weights.tensor.agreement import end_trial

T = TypeVar("T")


class Trials:
    """Runs trials: single calls on the rank that holds their weights, with no lasting effect. Each is collective."""

    has_weights = True  # if not, they are avoided wherever a guess will do

    def __init__(self, topology: Topology, weights: Callable[[], Weights]) -> None:
        self.topology, self.weights = topology, weights
        self.tried: set[str] = set()  # the labels of the calls that have run

    def on_owner(self, call: Call, ins: Sequence[Value], trial: Callable[[], T]) -> T:
        """Run a trial on the rank that holds the call's weights, and give all ranks its result or its error."""
        pipeline, weights = self.topology.pipeline, self.weights()
        self.tried.add(call.label)
        names = call.weights or tuple(each.weight for each in ins if each.weight)[:1]
        owner = min(weights.common_holders(names)) if names else pipeline.size - 1
        share = partial(pipeline.broadcast_object, src=owner, what=f"a trial of `{call.label}`")
        return together(partial(self._beside_tensor_ranks, call, trial) if pipeline.rank == owner else _nothing, share)

    def _beside_tensor_ranks(self, call: Call, trial: Callable[[], T]) -> T:
        """Run a trial on all tensor ranks of the stage that holds the call's weights, so that all fail if one does.

        Otherwise the error of one could leave the others waiting in a collective.
        """
        if (tensor := self.topology.tensor).size == 1:
            return self._isolated(call, trial)

        error: Exception | None = None
        try:
            result = self._isolated(call, trial)
        except Exception as raised:
            error = raised
        end_trial("call", error, tensor)
        tensor.together(partial(_raise, error), lambda _: None, what=f"a trial of `{call.label}`")
        return result

    def _isolated(self, call: Call, trial: Callable[[], T]) -> T:
        weights = self.weights()
        own = [weights.tensors[name] for name in call.weights]
        with (
            as_replica(self.topology),
            modes.profiled(False),
            private_generators(self.topology.device),
            torch.compiler.set_stance("force_eager"),  # or each of its shapes would be compiled
            refusing_cuda_graphs(call.label, self.topology.device.type),
            silenced(hooked([each for each in weights.tensors.values() if not each.is_meta])),
            _restoring([each for each in own if not isinstance(each, torch.nn.Parameter)]),
        ):
            return trial()

    def as_given(self, ins: Sequence[Value], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Wrap a trial's `tensors` as replicated DTensors where the call's real inputs, `ins`, are DTensors.

        A tensor-parallel module would mistake a plain tensor for one rank's share.
        """
        return [
            DTensor.from_local(tensor, self.topology.mesh["tensor_parallel"], [Replicate()], run_check=False)
            if _is_distributed(value) and not isinstance(tensor, DTensor)
            else tensor
            for value, tensor in zip(ins, tensors)
        ]

    def data_of(self, value: Value) -> Tensor | None:
        """The data of a value that this rank holds or can compute alone, such as a constant. Otherwise None."""
        if value.weight is not None:
            return None if value.kept is None or value.kept.is_meta else value.kept.detach()
        return compute([value])[0] if is_computable(value) else None


def _is_distributed(value: Value) -> bool:
    """Whether the value is a DTensor: the result of a call that returns one, or computed from that by glue."""
    if value.node is None or value.node.call is not None:
        return value.node is not None and value.node.outs.index(value) in value.node.form.distributed
    nodes = ancestors([value], lambda each: each.node is not None and each.node.call is not None)
    return any(_is_distributed(each) for node in nodes for each in node.ins if each.node and each.node.call)


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error


def _nothing() -> Any:
    return None


@contextmanager
def _restoring(buffers: Sequence[Tensor]) -> Iterator[None]:
    plain = [
        each for each in buffers if type(each) is Tensor and each.layout is torch.strided and 0 not in each.stride()
    ]
    copies = [each.clone() for each in plain]
    try:
        yield
    finally:
        for buffer, copy in zip(plain, copies):
            buffer.data.copy_(copy)


def made_up(spec: Spec, seed: int, is_positive: bool = False) -> Tensor:
    """A random tensor for a trial. Integers are 0 or 1, which are valid as indices, and booleans are all true.

    With `is_positive`, floats lie between 0 and 1, as a logarithm needs.
    """
    generator, tensor = torch.Generator(spec.device).manual_seed(seed), spec._replace(strides=None).empty()
    if spec.is_float:
        wide = tensor if spec.dtype.itemsize > 1 else tensor.float()
        drawn = wide.uniform_(0.1, 0.9, generator=generator) if is_positive else wide.normal_(generator=generator)
        return drawn.to(spec.dtype)
    return tensor.fill_(True) if spec.dtype == torch.bool else tensor.random_(0, 2, generator=generator)


def with_gradients(tensors: Sequence[Tensor], grads: Sequence[bool]) -> list[Tensor]:
    return [each.detach().requires_grad_(grad) for each, grad in zip(tensors, grads)]
