"""How single layers compute with their share of the weights. Each class here replaces a module's `forward`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from lightning_pipe.compat import internals
from lightning_pipe.graph import divided
from lightning_pipe.graph.divided import OnShares
from lightning_pipe.weights.tensor.axis import Axis

SEQUENCE = 1  # the dimension that sequence parallelism divides


class Forward:
    """The base of the tensor-parallel `forward`s. Building one sets it on the module, around any earlier one."""

    def __init__(self, module: Any, axis: Axis) -> None:
        self.module, self.axis = module, axis
        self.previous = vars(module).get("forward")
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run on this rank's shares within a step. In a hook, call the original `forward`, which sees whole weights."""
        return self.inner(*args, **kwargs) if self.axis.store.is_open else self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def inner(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


def restore_forward(module: nn.Module) -> None:
    """Remove any tensor-parallel `forward` from the module, so that it has its original one again."""
    original = current = vars(module).get("forward")
    while isinstance(original, Forward):
        original = original.previous
    if original is not current:
        del vars(module)["forward"]
        if original is not None:
            vars(module)["forward"] = original


@contextmanager
def substituted(table: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    before = {key: table[key] for key in values}
    table.update(values)
    try:
        yield
    finally:
        table.update(before)


def is_transposed(module: nn.Module) -> bool:
    """Whether it is a linear layer that keeps its weight as (inputs, outputs), as that of GPT-2 does."""
    weight = internals.tensor_slots(module)[0].get("weight")
    return weight is not None and tuple(weight.shape) == (getattr(module, "nx", None), getattr(module, "nf", None))


class _Linear(Forward):
    """The base of the colwise and rowwise linear layers.

    With `is_outside_whole`, a colwise layer gathers its output and a rowwise one splits its input.
    """

    def __init__(self, module: nn.Module, axis: Axis, is_outside_whole: bool, divides_sequence: bool) -> None:
        super().__init__(module, axis)
        self.is_outside_whole, self.divides_sequence = is_outside_whole, divides_sequence
        self.is_transposed = is_transposed(module)

    def operands(self, sum_bias_gradient: bool) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.axis.weight(self.module.weight), self.module.bias
        bias = None if bias is None else self.axis.weight(bias, sum_bias_gradient)
        return weight.t() if self.is_transposed else weight, bias


class Colwise(_Linear):
    """A column-parallel linear layer: each rank computes some of the output features."""

    def run(self, input: Tensor) -> Tensor:
        axis, (weight, bias) = self.axis, self.operands(False)
        if axis.is_undivided:
            return functional.linear(input, weight, bias)
        output = functional.linear(input if self.divides_sequence else axis.fan_out(input), weight, bias)
        return axis.join(output, -1, self.divides_sequence, is_even=True) if self.is_outside_whole else output

    def record(self, input: Tensor) -> Tensor:
        """During capture, record the layer's product and the gather of its output as separate nodes.

        A rewrite can then move the gather past the loss, so that no rank has all the logits.
        """
        axis, module, last = self.axis, self.module, input.ndim - 1
        weight = OnShares(divided.own_weight, axis, int(self.is_transposed)).record(module.weight)
        bias = None if module.bias is None else OnShares(divided.own_weight, axis, 0).record(module.bias)
        input = OnShares(divided.fan_out, axis, last).record(input)
        output = functional.linear(input, weight.t() if self.is_transposed else weight, bias)
        return OnShares(divided.join, axis, last).record(output)


def joining_layers(root: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Map each colwise layer that gathers its output, such as a head, to a stand-in for its `forward` during capture.

    That records the product and the gather as separate nodes, so that the gather can be moved past the loss.
    """
    forwards = {module: vars(module).get("forward") for module in root.modules()}
    return {
        module: each.record
        for module, each in forwards.items()
        if type(each) is Colwise and each.is_outside_whole and not each.divides_sequence
    }


class SharedHeads(Colwise):
    """A colwise projection with fewer heads than tensor ranks, as in grouped-query attention.

    Each rank returns the one whole head that its queries use.
    """

    def __init__(self, module: nn.Module, axis: Axis, heads: int, divides_sequence: bool) -> None:
        super().__init__(module, axis, False, divides_sequence)
        self.heads = heads

    def run(self, input: Tensor) -> Tensor:
        axis, output = self.axis, super().run(input)
        if axis.is_undivided:
            return output
        heads = axis.join(output, -1, sum_gradient=True, is_even=True).chunk(self.heads, -1)
        return heads[axis.group.rank * self.heads // axis.group.size].contiguous()


class LatentProjection(Forward):
    """The undivided key-value down-projection of multi-head latent attention, as in DeepSeek.

    Its last `key_width` outputs are a key that each rank's heads use, so their gradient is summed over the ranks.
    """

    def __init__(self, module: nn.Module, axis: Axis, key_width: int) -> None:
        super().__init__(module, axis)
        self.key_width = key_width

    def run(self, input: Tensor) -> Tensor:
        output = self.inner(input)
        latent, key = output.split([output.shape[-1] - self.key_width, self.key_width], -1)
        return torch.cat([latent, self.axis.fan_out(key)], -1)


class Rowwise(_Linear):
    """A row-parallel linear layer: each rank has some of the input features, and the outputs add up."""

    def run(self, input: Tensor) -> Tensor:
        axis, (weight, bias) = self.axis, self.operands(self.divides_sequence)
        if axis.is_undivided:
            return functional.linear(input, weight, bias)
        if self.is_outside_whole:
            group = axis.group
            input = input.chunk(group.size, -1)[group.rank] if self.divides_sequence else axis.split(input, -1)
        term = functional.linear(input, weight)
        output = axis.sum_and_split(term, SEQUENCE) if self.divides_sequence else axis.sum(term)
        return output if bias is None else output + bias.to(output.dtype)


class EmbeddingColwise(Forward):
    """An embedding of which each rank has some of the features of every token."""

    def run(self, input: Tensor) -> Tensor:
        with substituted(internals.tensor_slots(self.module)[0], {"weight": self.axis.weight(self.module.weight)}):
            output = self.inner(input)
        return output if self.axis.is_undivided else self.axis.join(output, -1, False, is_even=True)


class EmbeddingRowwise(Forward):
    """A vocabulary-parallel embedding: each rank has some of the tokens, and answers zero for the others."""

    def run(self, input: Tensor) -> Tensor:
        module, weight = self.module, self.axis.weight(self.module.weight)
        start, padding = 0 if self.axis.is_undivided else self.axis.group.rank * len(weight), module.padding_idx
        padding = padding - start if padding is not None and 0 <= padding - start < len(weight) else None
        # An id outside the vocabulary stays outside, so that it fails as it would on one device.
        is_valid = (input >= 0) & (input < len(module.weight))
        is_elsewhere = is_valid & ((input < start) | (input >= start + len(weight)))
        with (
            substituted(internals.tensor_slots(module)[0], {"weight": weight}),
            substituted(vars(module), {"padding_idx": padding}),
        ):
            output = self.inner(torch.where(is_elsewhere, 0, input - start))
        return output if self.axis.is_undivided else self.axis.sum(output.masked_fill(is_elsewhere[..., None], 0))


@contextmanager
def local_weights(modules: Iterable[nn.Module], axis: Axis) -> Iterator[None]:
    """A context that swaps the modules' DTensor parameters for their local tensors, for code that expects plain ones.

    The gradients of replicated parameters are summed over the tensor ranks.
    """
    with ExitStack() as stack:
        for table in (internals.tensor_slots(module)[0] for module in modules):
            local = {
                key: axis.weight(each, sum_gradient=each.placements[-1].is_replicate())
                for key, each in table.items()
                if isinstance(each, DTensor)
            }
            stack.enter_context(substituted(table, local))
        yield


class LocalWeights(Forward):
    """The `forward` of a module that runs its own code on the local tensors of its DTensor parameters.

    An example is a norm that sees only this rank's heads or positions.
    """

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with local_weights([self.module], self.axis):
            return self.inner(*args, **kwargs)
