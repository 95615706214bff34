"""Intercepts calls of custom `autograd.Function`s during capture, since torch's modes do not see `apply`.

This includes an `apply` that was saved before the step, as in `my_op = MyFunction.apply`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import function as autograd

from lightning_pipe.compat.autograd import (
    BIND_ARGUMENTS,
    CALL_TRANSFORMED,
    FunctionBase,
    feign_transforms,
    function_of,
    transforms_active,
)
from lightning_pipe.compat.pytorch import APPLY_IS_NATIVE, INPUT_SAVER, save_inputs_unseen
from lightning_pipe.errors import PipeError
from lightning_pipe.patching import assigned, replaced

_Handler = Callable[[type, Callable[..., Any], tuple, dict], Any]

_IS_PASSING = ContextVar("is_passing", default=False)  # in a native `apply`, which would be diverted again
_NO_SETUP = FunctionBase.setup_context


@contextmanager
def autograd_functions_routed(route: _Handler, wanted: Callable[[], bool]) -> Iterator[None]:
    """A context in which each `autograd.Function.apply` calls `route(cls, apply, args, kwargs)`, if `wanted()`."""
    router = _Router(route, lambda: wanted() and not _IS_PASSING.get())
    # An `apply` that is written in Python ends in this one, and so do the functions that functorch generates.
    with (
        assigned(_IS_PASSING, False),
        replaced(FunctionBase, "apply", router),
        router.diverting_native_calls() if APPLY_IS_NATIVE else nullcontext(),
    ):
        yield


def native_apply(function: Any) -> Callable[..., Any]:
    """The original `apply` of an autograd function, which really runs it, unseen by capture.

    The returned function also skips torch's checks for functorch and `setup_context`.
    """
    apply = super(FunctionBase, function).apply
    return assigned(_IS_PASSING, True)(apply) if APPLY_IS_NATIVE else apply


class _Diverted(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]


class _ClaimedSetup:
    """Replaces `Function.setup_context`, so that every autograd function seems to override that method.

    torch's C++ `apply` then calls back into Python, where capture can intercept the call.
    """

    def __init__(self, wanted: Callable[[], bool]) -> None:
        self._wanted = wanted

    def __get__(self, instance: object, owner: type) -> object:
        return self if self._wanted() and owner is not FunctionBase and not transforms_active() else _NO_SETUP

    def __eq__(self, other: object) -> bool:
        return other is self or other is _NO_SETUP


class _Router:
    """A descriptor that replaces `autograd.Function.apply`, to send calls to the capture. It is never compiled."""

    def __init__(self, route: _Handler, wanted: Callable[[], bool]) -> None:
        self._route, self._wanted = route, wanted

    def __get__(self, instance: object, cls: Any) -> Callable[..., Any]:
        """Look up `SomeFunction.apply`: the intercepting version while capturing, and otherwise torch's own."""
        return partial(self._apply, cls) if self._wanted() else native_apply(cls)

    @torch.compiler.disable
    def _apply(self, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if cls is INPUT_SAVER:
            return save_inputs_unseen(native_apply(cls), *args)
        return self._route(cls, native_apply(cls), args, kwargs)

    @contextmanager
    def diverting_native_calls(self) -> Iterator[None]:
        """A context that also intercepts a C++ `apply` that was saved earlier, as in `my_op = MyFunction.apply`.

        That object cannot be patched. But it hands the call to Python if the class has a `setup_context` and a
        functorch transform is active, so both conditions are faked for that moment.
        """
        bind, transform = BIND_ARGUMENTS, CALL_TRANSFORMED
        with (
            replaced(FunctionBase, "setup_context", _ClaimedSetup(self._wanted)),
            replaced(autograd, bind, partial(self._feign_transform, getattr(autograd, bind))),
            replaced(autograd, transform, partial(self._take_over, getattr(autograd, transform))),
            replaced(autograd.BackwardCFunction, "__init__", lambda node: self._refuse_if_missed(node)),
        ):
            yield

    @torch.compiler.disable
    def _feign_transform(self, bind: Callable, forward: Callable, args: tuple, kwargs: dict | None) -> Any:
        if not self._wanted() or transforms_active():
            return bind(forward, args, kwargs)
        feign_transforms(True)
        return (_Diverted(args, kwargs or {}),), {}

    @torch.compiler.disable
    def _take_over(self, transform: Callable, cls: Any, args: tuple, kwargs: dict | None) -> Any:
        if not args or type(args[0]) is not _Diverted:
            return transform(cls, args, kwargs)
        feign_transforms(False)
        return self._route(cls, native_apply(cls), *args[0])

    def _refuse_if_missed(self, node: Any) -> None:
        if self._wanted():
            raise PipeError(
                f"The pipeline cannot follow `{function_of(node).__name__}.apply` with this version of torch. "
                "Call it inside the forward of a submodule."
            )
