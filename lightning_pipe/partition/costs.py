"""Estimates of what a call costs, from the operations it runs. Nothing is timed, so every run plans alike."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lightning_pipe.compat import internals
from lightning_pipe.compat.internals import DispatchMode
from lightning_pipe.replay.structure import Arguments
from lightning_pipe.replay.weights import Weights
from lightning_pipe.schedule import StageCost


class Machine(NamedTuple):
    """Rough speeds, per second. Only their ratios matter."""

    flops: float
    attention_flops: float  # many small products, with a softmax between them
    memory_bytes: float
    operations: float
    link_bytes: float
    messages: float


def machine_of(device: torch.device) -> Machine:
    if device.type == "cpu":
        return Machine(8e10, 2.8e10, 1.2e10, 2e5, 1e9, 5e3)
    return Machine(2e14, 1e14, 1.5e12, 2e5, 2e10, 5e3)


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class Meter(DispatchMode):
    """Counts the work of one call, and the bytes that it saves for backward."""

    supports_higher_order_operators = True

    def __init__(self, weights: Weights, already_saved: dict[int, Tensor]) -> None:
        super().__init__()
        self._weights, self._already_saved = weights, already_saved
        self.weight_flops = self.other_flops = self.moved = self.operations = self.saved = 0
        self._first_flops = 0  # of the product whose input is the call's own

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(func, internals.OpOverload) and not func.is_view:
            self._count(func.overloadpacket, args, kwargs or {}, result)
        return result

    def _count(self, operation: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        name = operation.__name__
        self.operations += 1
        # Each output is written once and read about once.
        self.moved += 2 * sum(size_in_bytes(tensor) for tensor in Arguments((result,), {}).tensors)
        if "attention" in name and len(args) > 2 and isinstance(args[1], Tensor) and args[1].ndim == 4:
            self.other_flops += 4 * args[0].numel() * args[1].shape[-2]
        elif "rnn" in name:
            matrices = [tensor for tensor in Arguments(args[1:], {}).tensors if tensor.ndim == 2]
            self.weight_flops += 2 * sum(map(Tensor.numel, matrices)) * args[0].numel() // max(args[0].shape[-1], 1)
        elif operation in flop_registry:
            flops = flop_registry[operation](*args, **kwargs, out_val=result)
            if "bmm" in name:
                self.other_flops += flops
            else:
                self.weight_flops += flops
        self._first_flops = self._first_flops or self.weight_flops

    @contextmanager
    def measuring(self) -> Iterator[None]:
        checkpointed = internals.checkpoint_region() is not None
        hooks = nullcontext() if checkpointed else torch.autograd.graph.saved_tensors_hooks(self._save, lambda t: t)
        with hooks, self:
            yield

    def _save(self, tensor: Tensor) -> Tensor:
        # A new object, so that the graph does not make the original look kept.
        with internals.without_overrides():
            detached = tensor.detach()
            is_weight = id(internals.view_base(tensor)) in self._weights.names
            if not is_weight and tensor.layout is torch.strided and not tensor.is_nested:
                address = detached.untyped_storage().data_ptr() if type(detached) is Tensor else id(detached)
                if address not in self._already_saved:
                    self._already_saved[address] = detached
                    self.saved += size_in_bytes(tensor)
        return detached

    def cost(self, machine: Machine, trainable_bytes: int, has_gradient: bool, passes_gradient: bool) -> StageCost:
        launches, moving = self.operations / machine.operations, self.moved / machine.memory_bytes
        with_weights, others = self.weight_flops / machine.flops, self.other_flops / machine.attention_flops
        forward = launches + moving + with_weights + others
        if not has_gradient:
            return StageCost(forward, 0, 0, 0)
        input_grad = launches + moving + with_weights + 2.5 * others
        # A weight's gradient is written, and then added to the sum so far.
        weight_grad = launches + with_weights + 3 * trainable_bytes / machine.memory_bytes if trainable_bytes else 0
        if not passes_gradient:
            input_grad, weight_grad = 0, weight_grad + input_grad - launches - self._first_flops / machine.flops
        return StageCost(forward, input_grad, max(weight_grad, 0), self.saved)
