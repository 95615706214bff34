"""Catches `autograd.Function.apply`, which function modes do not see, even under a name that was bound earlier."""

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
    """Send calls through `route(cls, apply, args, kwargs)` while `wanted()`."""
    router = _Router(route, lambda: wanted() and not _IS_PASSING.get())
    # An `apply` that is written in Python ends in this one, and so do the functions that functorch generates.
    with (
        assigned(_IS_PASSING, False),
        replaced(FunctionBase, "apply", router),
        router.diverting_native_calls() if APPLY_IS_NATIVE else nullcontext(),
    ):
        yield


def native_apply(function: Any) -> Callable[..., Any]:
    """The function's `apply`, never routed, and without the checks for functorch and `setup_context`."""
    apply = super(FunctionBase, function).apply
    return assigned(_IS_PASSING, True)(apply) if APPLY_IS_NATIVE else apply


class _Diverted(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]


class _ClaimedSetup:
    """A stand-in for `Function.setup_context` that torch's C++ takes for an override, so that it calls into Python."""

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
        """The `apply` of an autograd function: one that capture sees, or torch's own when capture does not want it."""
        return partial(self._apply, cls) if self._wanted() else native_apply(cls)

    @torch.compiler.disable
    def _apply(self, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if cls is INPUT_SAVER:
            return save_inputs_unseen(native_apply(cls), *args)
        return self._route(cls, native_apply(cls), args, kwargs)

    @contextmanager
    def diverting_native_calls(self) -> Iterator[None]:
        """A context in which the capture also sees calls of an autograd function's C++ `apply` that was bound earlier.

        That cannot be replaced. But for a class with a `setup_context` it has Python bind the arguments, and if a
        functorch transform is then active, it hands the call to Python and returns the result untouched. Both
        conditions are feigned for that moment.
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
