"""Estimates a call's time and memory from the operations that it runs. Nothing is timed, so results repeat exactly."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_pipe.capture.autograd_functions import autograd_functions_routed
from lightning_pipe.compat import internals
from lightning_pipe.compat.bitsandbytes import quantization_of
from lightning_pipe.compat.internals import DispatchMode
from lightning_pipe.plan.usage import MemoryTracker, Usage, storage_of
from lightning_pipe.schedule import StageCost
from lightning_pipe.tree import Arguments

# Those of torch's own operations that multiply matrices, but that its counter may have no formula for.
_PRODUCTS = re.compile("attention|encoder_layer|linear|mm|mv")
_SPLITTING = 1.5  # the Python that divides a backward pass, as a multiple of the launches of its forward pass


class Machine(NamedTuple):
    """A device's rough speeds per second, such as FLOPs and bandwidths, for cost estimates. Only ratios matter."""

    flops: float
    attention_flops: float  # many small products, with a softmax between them
    memory_bytes: float
    operations: float
    link_bytes: float
    messages: float
    tf32_slowdown: float = 1.0  # of a product, against one in 16 bits
    fp32_slowdown: float = 1.0
    fp64_slowdown: float = 1.0
    host_bytes: float = 0.0  # to or from pinned memory. Zero where the device is the host.

    def slowdown(self, dtype: torch.dtype, is_convolution: bool) -> float:
        if dtype == torch.float32:
            backend: Any = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
            return self.tf32_slowdown if backend.fp32_precision == "tf32" else self.fp32_slowdown
        return self.fp64_slowdown if dtype == torch.float64 else 1.0

    def transfer_time(self, size: float) -> float:
        """The seconds to send a message of `size` bytes to another rank."""
        return 1 / self.messages + size / self.link_bytes


def machine_of(device: torch.device) -> Machine:
    if device.type == "cpu":
        return Machine(8e10, 2.8e10, 1.2e10, 2e5, 1e9, 5e3, fp64_slowdown=2)
    return Machine(2e14, 1e14, 1.5e12, 2e5, 2e10, 5e3, 2, 16, 16, host_bytes=1.2e10)


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def time_factor(time: float, fixed_time: float, scale: float) -> float:
    """The factor by which `time` grows for a microbatch `scale` times as large, if `fixed_time` of it does not grow."""
    return scale + (1 - scale) * min(fixed_time / (time or 1), 1)


class Meter(DispatchMode):
    """A dispatch mode that counts one call's FLOPs, memory traffic and saved activations, to estimate its cost."""

    supports_higher_order_operators = True

    def __init__(
        self, weights: Container[int], already_saved: MutableMapping[UntypedStorage, None], machine: Machine
    ) -> None:
        super().__init__()
        self._weights, self._already_saved, self._machine = weights, already_saved, machine
        self.moved = self.operations = self.saved = 0
        self.weight_flops = self.other_flops = 0.0  # each counted as often as its precision is slow
        self._first_flops = 0.0  # of the product whose input is the call's own
        self._cast_weights = WeakTensorKeyDictionary()
        self._in_kernel = self._has_own_generator = self._is_opaque = False
        self._memory, self._kept = MemoryTracker(), list[Tensor]()
        self._weight_bytes = 0  # that products read

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(func, internals.OpOverload):  # one of higher order, such as flex attention
            self._guess(args, kwargs or {})
        elif not func.is_view:
            self._count(func, args, kwargs or {}, result)
            with internals.without_overrides():
                self._note(func.overloadpacket.__name__, Arguments(args, kwargs or {}).tensors, result)
        return result

    def _note(self, name: str, tensors: list[Tensor], result: Any) -> None:
        outputs, weights = Arguments((result,), {}).tensors, list(filter(self._is_weight, tensors))
        inputs = [each for each in tensors if not self._is_weight(each)]
        self._memory.note(name, inputs, outputs, bool(weights) and name.endswith("to_copy"))
        if outputs and (_PRODUCTS.search(name) or "conv" in name):
            self._weight_bytes += sum(map(size_in_bytes, weights))
            if any(each.requires_grad for each in weights):
                self._memory.defer(inputs, outputs[0])

    def _count(self, func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        operation, name = func.overloadpacket, func.overloadpacket.__name__
        self.operations += 1
        self._has_own_generator |= kwargs.get("generator") is not None
        # Each output is written once and read about once.
        self.moved += 2 * sum(size_in_bytes(tensor) for tensor in Arguments((result,), {}).tensors)
        if "scaled_dot_product" in name and func.namespace == "aten" and args[1].ndim == 4:
            self._add(args[0], others=4 * args[0].numel() * args[1].shape[-2])
        elif "rnn" in name and func.namespace == "aten":
            matrices = [tensor for tensor in Arguments(args[1:], {}).tensors if tensor.ndim == 2]
            self._add(args[0], 2 * sum(map(Tensor.numel, matrices)) * args[0].numel() // max(args[0].shape[-1], 1))
        elif operation in flop_registry and "attention" not in name:  # whose formulas mistake some layouts
            flops = flop_registry[operation](*args, **kwargs, out_val=result)
            with_weights, others = (0, flops) if "bmm" in name else (flops, 0)
            self._add(Arguments(args, kwargs).tensors[0], with_weights, others, is_convolution="conv" in name)
        elif func.namespace != "aten" or _PRODUCTS.search(name):
            self._guess(args, kwargs)
        elif name.endswith("to_copy") and self._is_weight(args[0]):
            self._cast_weights[result] = None

    def _add(self, operand: Tensor, with_weights: float = 0, others: float = 0, is_convolution: bool = False) -> None:
        slowdown = self._machine.slowdown(operand.dtype, is_convolution)
        self.weight_flops += slowdown * with_weights
        self.other_flops += slowdown * others
        self._first_flops = self._first_flops or self.weight_flops

    def _is_weight(self, tensor: Tensor) -> bool:
        base = internals.view_base(tensor)
        return id(base) in self._weights or base in self._cast_weights

    def _guess(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Guess the FLOPs of an operation that torch has no formula for, from the shapes of its arguments.

        It counts as a matrix product with each weight that it is given, or without weights as attention.
        """
        self._is_opaque = True
        with internals.without_overrides():
            tensors = [each for each in internals.leaves((args, kwargs)) if isinstance(each, Tensor)]
            tensors = [each for each in tensors if not each.is_nested and each.numel()]
            matrices = [each for each in tensors if each.ndim > 1 and self._is_weight(each)]
            inputs = [each for each in tensors if each.is_floating_point() and not self._is_weight(each)]
            indices = [each for each in tensors if each.dtype in (torch.int32, torch.int64)]
            if inputs and matrices:
                self._add(inputs[0], sum(_product_flops(inputs[0], each, bool(indices)) for each in matrices))
            elif inputs:
                self._add(inputs[0], others=_attention_flops(inputs, indices))

    def run_kernel(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call a function that may launch kernels unseen by torch's dispatcher, as in Triton, and count its cost.

        If no FLOPs were counted during the call, they are guessed from its arguments' shapes.
        """
        before, self._in_kernel, self._is_opaque = (self.weight_flops, self.other_flops), True, True
        try:
            result = function(*args, **kwargs)
        finally:
            self._in_kernel = False
        if before == (self.weight_flops, self.other_flops):
            self._guess(args, kwargs)
        return result

    def watching_kernels(self) -> AbstractContextManager:
        return autograd_functions_routed(lambda _, *call: self.run_kernel(*call), lambda: not self._in_kernel)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._save, self._kept.__getitem__), self:
            yield

    def _save(self, tensor: Tensor) -> int:
        """Autograd's pack hook: count the bytes of a tensor saved for backward, and return an index in its place.

        The meter holds the tensor instead of autograd, so that it can free it once the call is measured.
        """
        with internals.without_overrides():
            self._kept.append(tensor.detach())
            is_weight = id(internals.view_base(tensor)) in self._weights
            if not is_weight and (storage := storage_of(self._kept[-1])) is not None:
                self._memory.save(self._kept[-1])
                if storage not in self._already_saved:
                    self._already_saved[storage] = None
                    self.saved += size_in_bytes(tensor)
        return len(self._kept) - 1

    def usage(
        self, cost: StageCost, trainable_bytes: int, given: Mapping[int, Tensor], results: Mapping[int, Tensor]
    ) -> Usage:
        """Finish measuring a call: return its `cost` with its memory use, and free what it saved for backward.

        `given` are its tensor arguments other than weights; they and its `results` are keyed by slot.
        `trainable_bytes`, the size of its trained weights, adds to the time that fewer rows would not shorten.
        """
        passes = sum(map(bool, (cost.forward, cost.input_grad, cost.weight_grad)))
        fixed = passes * (self.operations / self._machine.operations + self._weight_bytes / self._machine.memory_bytes)
        fixed += 3 * trainable_bytes / self._machine.memory_bytes
        usage = self._memory.usage(cost, given, results)
        self._kept.clear()
        return usage._replace(fixed_time=fixed, is_repeatable=not self._has_own_generator, is_opaque=self._is_opaque)

    def cost(self, trainable_bytes: int, has_gradient: bool, passes_gradient: bool) -> StageCost:
        machine = self._machine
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
        return StageCost(forward, input_grad, max(weight_grad, 0), self.saved, splitting=_SPLITTING * launches)


def _product_flops(rows: Tensor, matrix: Tensor, is_indexed: bool) -> int:
    """The FLOPs of `rows @ matrix`. If `is_indexed`, `matrix` is a stack of experts, of which each row uses one."""
    shape = matrix.shape[-2:] if is_indexed and matrix.ndim == 3 else matrix.shape
    if (packed := quantization_of(internals.view_base(matrix))) is not None:
        shape = torch.Size(packed.shape)
    width = next((size for size in reversed(rows.shape) if size > 1 and size in shape), rows.shape[-1:].numel())
    return 2 * rows.numel() // width * shape.numel()


def _attention_flops(inputs: list[Tensor], indices: list[Tensor]) -> int:
    """Guess an unknown kernel's FLOPs as attention's, if `inputs` are shaped like query, key and value. Otherwise 0.

    `indices` are its integer arguments, which may hold the offsets of packed sequences.
    """
    offsets = next((each for each in indices if each.ndim == 1 and len(each) > 1), None)
    query, key, value = ([each.shape for each in inputs] + [torch.Size()] * 2)[:3]
    for packed, dimension in ((5, 2), (4, 1))[: 1 + (offsets is not None)]:
        if len(query) == packed and query[dimension] == 3 and len(key) < 3:
            query = key = value = query[:dimension] + query[dimension + 1 :]
    if len(query) != len(key) or key[:-1] != value[:-1] or query[-1:] != key[-1:]:
        return 0
    if len(key) == 3 and offsets is not None:  # sequences end to end, which begin at the offsets
        return 4 * query.numel() * key[0] // (len(offsets) - 1)
    # Kernels differ on whether heads or positions come first. There are more positions.
    return 4 * query.numel() * max(key[1:3]) if len(key) == 4 and query[0] == key[0] else 0
