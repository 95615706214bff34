"""Wrappers for the private names of torch that capture needs to intercept a thread's operations, and to pause that."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _python_dispatch

from lightning_pipe.compat.internals import CALL_OVERRIDE, top_saved_tensor_hooks
from lightning_pipe.patching import assigned, replaced

_IS_PROFILED = ContextVar("is_profiled", default=True)  # torch has no way to read this flag of its own


class ThreadState(NamedTuple):
    """A snapshot of torch's thread-local state: dispatch keys, mode stacks, saved tensor hooks and grad mode."""

    included: Any
    excluded: Any
    function_modes: int
    dispatch_modes: int
    saved_tensor_hooks: Any
    grad: bool
    is_profiled: bool

    @classmethod
    def now(cls) -> "ThreadState":
        keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        depths = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return cls(*keys, *depths, top_saved_tensor_hooks(), torch.is_grad_enabled(), _IS_PROFILED.get())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A context that puts the thread back in this saved state, leaving the torch modes entered since then."""
        with ExitStack() as stack:
            while torch._C._len_torch_function_stack() > self.function_modes:
                stack.callback(torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack())
            while torch._C._len_torch_dispatch_stack() > self.dispatch_modes:
                stack.callback(_python_dispatch._push_mode, _python_dispatch._pop_mode())
            while (hooks := top_saved_tensor_hooks()) is not None and hooks != self.saved_tensor_hooks:
                torch._C._autograd._pop_saved_tensors_default_hooks()
                stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
            stack.enter_context(torch._C._ForceDispatchKeyGuard(self.included, self.excluded))
            stack.enter_context(torch._C._EnableTorchFunction())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(profiled(self.is_profiled))
            yield


@contextmanager
def profiled(is_on: bool) -> Iterator[None]:
    """A context that shows this thread's operations to torch's profiler if `is_on`, and otherwise hides them.

    Capture hides them: a profiler's weak references would keep deferred tensors from becoming real ones in place.
    """
    torch._C._autograd._enable_record_function(is_on)
    try:
        with assigned(_IS_PROFILED, is_on):
            yield
    finally:
        torch._C._autograd._enable_record_function(_IS_PROFILED.get())


def _forget(tensor: Any) -> None:
    pass


def saving_nothing() -> AbstractContextManager:
    return torch.autograd.graph.saved_tensors_hooks(_forget, _forget)  # type: ignore[arg-type]


def module_calls_routed(route: Callable[..., Any], is_wanted: Callable[[], bool]) -> AbstractContextManager:
    """A context in which calling any module goes to `route(module, *args, **kwargs)`, while `is_wanted()`."""

    def get(module: nn.Module) -> Any:
        return partial(route, module) if is_wanted() else vars(module).get(CALL_OVERRIDE)

    return replaced(
        nn.Module, CALL_OVERRIDE, property(get, lambda module, call: vars(module).__setitem__(CALL_OVERRIDE, call))
    )


@contextmanager
def without_device_syncs() -> Iterator[None]:
    """A context in which device syncs do nothing: for a trace, which has started no work to wait for."""
    with replaced(torch.cuda, "synchronize", _skip), replaced(torch.accelerator, "synchronize", _skip):
        yield


def _skip(device: Any = None) -> None:
    pass


@contextmanager
def compilers_off() -> Iterator[None]:
    """A context for capture that turns off torch.compile, the JIT's optimizer and autocast's cache of cast weights.

    Dynamo would never again compile a function that it met during capture, and the cache would keep deferred tensors.
    """
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager"), torch.jit.optimized_execution(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
