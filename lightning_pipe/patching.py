"""Replacing an attribute, a context variable or the body of a function, for the length of a `with` block."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from types import FunctionType
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    had, own = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if had:
            setattr(owner, name, own)
        else:
            delattr(owner, name)


@contextmanager
def assigned(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


_signature = lru_cache(maxsize=256)(inspect.signature)


def _forward(*args: Any, _target: Callable[..., Any], **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


@contextmanager
def redirected(function: Callable[..., Any], replacement: Callable[..., Any]) -> Iterator[None]:
    """A context in which calls of a Python function go to `replacement(original, *args, **kwargs)`.

    It swaps the function's code, so that it also works where the function was imported under another name.
    """
    inner = inspect.unwrap(function)
    code, keywords = inner.__code__, inner.__kwdefaults__
    original = FunctionType(code, inner.__globals__, argdefs=inner.__defaults__)
    original.__kwdefaults__ = keywords
    with replaced(inner, "__signature__", _signature(inner)):
        inner.__code__, inner.__kwdefaults__ = _forward.__code__, {"_target": partial(replacement, original)}
        try:
            yield
        finally:
            inner.__code__, inner.__kwdefaults__ = code, keywords
