"""Decides which submodules are units, and keeps their traces from step to step."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_pipe.capture import block_masks
from lightning_pipe.capture.calls import Callee
from lightning_pipe.capture.deferred import Deferred
from lightning_pipe.capture.shapes import Shapes
from lightning_pipe.compat import internals, module_hooks
from lightning_pipe.compat.compiler import compiled_like_caller
from lightning_pipe.graph.ir import Form


class Traces:
    """Says how capture treats each submodule, and caches the units' forms and traces from step to step."""

    def __init__(
        self,
        root: nn.Module,
        opened: Collection[nn.Module],
        opaque: Collection[nn.Module],
        recomputed: Collection[nn.Module],
        special: set[str],
        symbolic_forwards: Mapping[nn.Module, Callable[[Tensor], Tensor]],
    ) -> None:
        self.shapes, self.forms = Shapes(), dict[Hashable, Form]()
        self.opened = {root, *opened}  # never units
        self.opaque = set(opaque)  # units that are traced only if they have a symbolic forward
        self.recomputed = set(recomputed)  # they keep no activations
        self.special = special  # the names of divided or quantized weights, whose units are not traced
        self.names = {module: name for name, module in root.named_modules()}
        self._symbolic_forwards = symbolic_forwards  # substitutes for `forward` that work on deferred tensors
        self.callees: dict[Any, Callee | None] = {}
        self.opens_losses = False  # a unit that returns a scalar stays open, so that its reduction shows in each step
        self.splits_means = True  # into a sum and a count, which rounds otherwise in 16 bits
        self._hooks: frozenset[tuple[str, bool]] = frozenset()  # on any rank

    def own_hooks(self) -> frozenset[tuple[str, bool]]:
        """The names of the modules that have hooks on this rank, each with whether any are for the backward pass."""
        hooked = (each for each in self.names.items() if module_hooks.has_hooks(each[0]))
        return frozenset((name, module_hooks.has_backward_hooks(module)) for module, name in hooked)

    def expect_hooks(self, hooks: frozenset[tuple[str, bool]]) -> None:
        """Record which modules have hooks on any rank. Hooks change what becomes a node, and all ranks must agree."""
        if hooks != self._hooks:
            self._hooks = hooks
            self.callees.clear()

    def has_hooks(self, module: nn.Module) -> bool:
        is_expected = (self.names.get(module), False) in self._hooks
        return is_expected or module_hooks.has_forward_hooks(module) or self.has_backward_hooks(module)

    def has_backward_hooks(self, module: nn.Module) -> bool:
        return module_hooks.has_backward_hooks(module) or (self.names.get(module), True) in self._hooks

    def callee(self, module: nn.Module) -> Callee | None:
        if module not in self.names or module in self.opened:
            return None
        if module not in self.callees:
            is_opaque = module in self.opaque or isinstance(module, torch.jit.ScriptModule)
            is_unit = not isinstance(module, Metric) and next(module.parameters(), None) is not None
            function = _call_of(module, self.names[module], is_opaque)
            if module in self._symbolic_forwards:
                function = partial(_run_or_record, function, self._symbolic_forwards[module])
            self.callees[module] = Callee(self.names[module], function, module, is_opaque) if is_unit else None
        return self.callees[module]

    def has_symbolic_forward(self, module: nn.Module) -> bool:
        return module in self._symbolic_forwards and not self.has_hooks(module)

    def with_masks(self, callee: Callee) -> Callee:
        """A wrapper of the unit that rebuilds flex attention's block masks, which were passed as plain tensors."""
        if (found := self.callees.get(callee)) is None:
            function = partial(block_masks.call_with_masks, callee.function)
            found = self.callees[callee] = Callee(callee.label, function, callee.module, callee.is_opaque)
        return found

    def hooked_callee(self, module: nn.Module) -> Callee:
        """Wrap a module that has backward hooks as an untraced unit, so that they fire in its real backward pass."""
        if (callee := self.callees.get((module,))) is None:
            name = self.names.get(module, type(module).__name__)
            callee = self.callees[module,] = Callee(name, internals.current_call(module), module, True)
        return callee


def _call_of(module: nn.Module, name: str, with_hooks: bool) -> Callable[..., Any]:
    """The function that runs when a unit's node is evaluated: the module's `forward`, with or without its hooks.

    If the model around it is under `torch.compile`, the unit is compiled with the same settings.
    """
    if internals.compiled_call(module) is None and not isinstance(module, torch.jit.ScriptModule):
        plain = internals.eager_call(module) if with_hooks else lambda *args, **kwargs: module.forward(*args, **kwargs)
        if (compiled := compiled_like_caller(plain, name)) is not None:
            return compiled
    return internals.current_call(module) if with_hooks else partial(_forward, module)


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the module's `forward`, compiled or not, without its hooks: those have already run in the step."""
    compiled = internals.compiled_call(module)
    return (module.forward if compiled is None or module_hooks.has_forward_hooks(module) else compiled)(*args, **kwargs)


def _run_or_record(run: Callable[[Tensor], Tensor], record: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    return (record if type(input) is Deferred else run)(input)
