"""Catches what the step's glue does (torch operations, unit calls, autograd functions) and hands it to its run."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_pipe.compat import internals
from lightning_pipe.patching import replaced
from lightning_pipe.replay.autograd_functions import autograd_functions_routed
from lightning_pipe.replay.call import Call
from lightning_pipe.replay.chains import Chain, Chained, run_chain, running_in_turn
from lightning_pipe.replay.operations import FREEZING, Operation, describe, refuse_if_unsupported
from lightning_pipe.replay.run import Run
from lightning_pipe.replay.weights import RemoteWeightError, Unit


def is_innermost(mode: TorchFunctionMode) -> bool:
    count = internals.function_mode_count()
    return count > 0 and internals.function_mode_at(count - 1) is mode


def is_in_glue() -> bool:
    """Whether this thread is running a step's own code, outside any unit or operation."""
    modes = map(internals.function_mode_at, range(internals.function_mode_count()))
    return any(isinstance(mode, Interceptor) and mode.run is not None and not mode.run.busy for mode in modes)


class Interceptor(TorchFunctionMode):
    """Entered by each run, as a function mode. `run` is the one that is executing now. Close it at the end."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.run: Run | None = None
        self._on_device = torch.empty(0, device=device)
        self._class_patches: ExitStack | None = None

    def close(self) -> None:
        patches, self._class_patches = self._class_patches, None
        if patches is not None:
            patches.close()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        run, kwargs = self.run, kwargs or {}
        if run is None or run.busy:
            return func(*args, **kwargs)
        run.busy = True
        try:
            return self._witnessed(run, func, args, kwargs)
        finally:
            run.busy = False

    @torch.compiler.disable
    def _witnessed(self, run: Run, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        def make(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
            return self._operate(run, operation if function is func else describe(function), function, args, kwargs)

        operation = describe(func)
        if run.witness is None or (operation.name in FREEZING and id(args[0]) in run.context.weights.names):
            return make(func, args, kwargs)
        return run.witness.see(operation, func, args, kwargs, make)

    @torch.compiler.disable  # compiled glue would trace the tape, whose tables change as tensors are collected
    def _operate(self, run: Run, operation: Operation, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        context = run.context
        if args and (operation.asks_shape or operation.asks_device or operation.name == "requires_grad"):
            subject = args[0]
            value = context.values.by_address.get(id(subject))
            if context.observer is not None and isinstance(subject, Tensor):
                context.observer.glue_reads(subject, None)
            if value is None:
                if operation.asks_device and id(subject) in context.weights.names:
                    subject = self._on_device
                return func(subject, *args[1:], **kwargs)
            if operation.name != "requires_grad":
                return func(subject if operation.name == "__hash__" else value.tensor, *args[1:], **kwargs)
        if operation.name in FREEZING and id(args[0]) in context.weights.names:  # every rank does it to its own
            context.scratch.freezing(args[0])
            return func(*args, **kwargs)
        call = Call(context, operation.name, func, args, kwargs, operation)
        if call.tracked:
            refuse_if_unsupported(func, operation.name, kwargs)
            return run.call(call)
        if (program := run.boundary.program) is None:
            result = func(*args, **kwargs)
        else:
            result = program.make(call, args, kwargs, partial(func, *args, **kwargs))
        if operation.name in ("data", "detach"):
            context.values.note_detached(result, args[0])
        return result

    def _call_whole(self, name: str, function: Callable, args: tuple, kwargs: dict, unit: Unit | None = None) -> Any:
        run = self.run
        if run is None or run.busy:
            return function(*args, **kwargs)
        # With the mode off, the inside runs at full speed, and compiled code does not see it.
        if on_top := is_innermost(self):
            internals.pop_function_mode()

        def make(function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
            return run.call(Call(run.context, name, function, args, kwargs, unit=unit))

        run.busy = True
        try:
            if run.witness is None:
                return make(function, args, kwargs)
            return run.witness.see(unit or name, function, args, kwargs, make)
        finally:
            run.busy = False
            if on_top:
                internals.push_function_mode(self)

    def _call_unit(self, unit: Unit, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        run = self.run
        # Inside another call, such as a reentrant checkpoint, which must then move to these weights or borrow them.
        if run is not None and run.busy and set(run.context.weights.elsewhere(unit.weights)) - {*run.recorder.loans}:
            raise RemoteWeightError(f"`{unit.name}` belongs to another pipeline stage.", unit.weights)
        return self._call_whole(unit.name, function, args, kwargs, unit)

    def _in_glue(self) -> bool:
        return self.run is not None and not self.run.busy

    def _apply_function(self, cls: type, apply: Callable, args: tuple, kwargs: dict) -> Any:
        return self._call_whole(f"{cls.__name__}.apply", apply, args, kwargs)

    def _call_script(self, name: str, script: Callable, args: tuple, kwargs: dict) -> Any:
        return self._call_whole(f"{name}.script", script, args, kwargs)

    def _assigning(self, assign: Callable[[nn.Module, str, Any], None]) -> Callable[[nn.Module, str, Any], None]:
        def noting(module: nn.Module, name: str, value: Any) -> None:
            if (
                (run := self.run) is not None
                and not run.busy
                and (run.context.observer is None or run.witness is not None)
                and not isinstance(value, (nn.Module, nn.Parameter, list, dict))
                and not isinstance(module, Metric)
            ):
                run.context.scratch.assigning(internals.attribute_holder(module, name), name)
            assign(module, name, value)

        return noting

    @contextmanager
    def installed(
        self, units: Iterable[Unit], opened: Iterable[nn.Module], chains: Mapping[nn.Module, Chained]
    ) -> Iterator[None]:
        """Catch units and autograd functions for one batch. The modules are as they were afterwards."""
        calls = {module: call for module in opened if (call := internals.uncompiled_call(module)) is not None}
        for module in calls:
            name = type(internals.compiled_original(module) or module).__name__
            warnings.warn(f"A compiled {name} is split up, so it runs uncompiled. Compile its blocks.", stacklevel=1)
        forwards = {module: list(map(self._call_of, chained.links)) for module, chained in chains.items()}
        for unit in units:
            calls[unit.module] = partial(self._call_unit, unit, internals.current_call(unit.module))
        self._patch_base_classes()
        with (
            internals.calls_replaced(calls),
            running_in_turn(forwards, chains),
            internals.scripts_routed(self._call_script),
            internals.legacy_variables_routed(self._call_whole),
            internals.inference_mode_as_no_grad(),
        ):
            yield

    def _call_of(self, link: Chain | nn.Module) -> Callable[[Any], Any]:
        if not isinstance(link, Chain):
            return link
        calls = list(map(internals.current_call, link.members))
        return partial(self._call_unit, link.unit, partial(run_chain, link.unit.name, calls))

    def _patch_base_classes(self) -> None:
        """These stay between batches, doing nothing: each change makes Python visit thousands of subclasses."""
        if self._class_patches is None:
            with ExitStack() as patches:
                patches.enter_context(autograd_functions_routed(self._apply_function, self._in_glue))
                patches.enter_context(replaced(nn.Module, "__setattr__", self._assigning(nn.Module.__setattr__)))
                self._class_patches = patches.pop_all()
