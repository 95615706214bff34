"""Wrappers for the private names of `torch.compile`. They import Dynamo only when called, since that takes seconds."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from types import FrameType
from typing import Any

from lightning_pipe.compat.python import frame_at
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.patching import replaced

_FRAMES = "torch._dynamo.eval_frame"
_WRAPPERS = ("compile_wrapper", "_fn")  # what `torch.compile` and `torch.compiler.disable` put around a function


def more_recompiles() -> AbstractContextManager:
    """A context that triples torch.compile's limit of recompilations, since microbatches add two more input sizes."""
    config: Any = import_module("torch._dynamo.config")
    return config.patch(recompile_limit=3 * config.recompile_limit)


def _context_of(frame: FrameType | None) -> Any:
    """Search the call stack for the innermost `torch.compile` wrapper, and return Dynamo's object with its options.

    Calling that object on another function compiles it with the same options.
    """
    while frame is not None and not (frame.f_code.co_name in _WRAPPERS and frame.f_globals["__name__"] == _FRAMES):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def compiled_like_caller(function: Callable[..., Any], name: str) -> Callable[..., Any] | None:
    """Compile a unit's function with the options of the `torch.compile` that the caller runs under, or return None.

    It gets a code object of its own, called `name`, so that units do not share one limit of recompilations.
    """
    context = _context_of(frame_at(1))
    if context is None or not context.callback:
        return None

    def unit(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # The compiler counts compilations for each code object, and changes of shape for each name.
    unit.__code__ = unit.__code__.replace(co_name=name)
    return context(unit)


def check_compiler_config(config: dict[str, Any] | None, name: str) -> None:
    """Refuse `torch.compile` with CUDA graphs, whose replay overwrites results that other microbatches still need."""
    if (config or {}).get("triton.cudagraphs"):
        raise PipeConfigError(
            f"`{name}` is compiled with CUDA graphs, as by mode='reduce-overhead' or 'max-autotune', which would "
            "overwrite the results of microbatches in flight. Use the default mode, or 'max-autotune-no-cudagraphs'."
        )


@contextmanager
def refusing_cuda_graphs(name: str, device: str) -> Iterator[None]:
    """A context in which calling a function that is compiled with CUDA graphs raises an error, naming the unit `name`.

    Their replay would overwrite results that other microbatches still need.
    """
    frames: Any = import_module(_FRAMES)
    choose = frames._callback_from_stance

    def checked(callback: Any) -> Any:
        if callback and device == "cuda" and (context := _context_of(frame_at(1))) is not None:
            is_backend = _backend_name(callback) == "cudagraphs"
            check_compiler_config({"triton.cudagraphs": True} if is_backend else context.compiler_config, name)
        return choose(callback)

    with replaced(frames, "_callback_from_stance", checked):
        yield


def _backend_name(callback: Any) -> str | None:
    while (inner := getattr(callback, "_torchdynamo_orig_backend", None)) is not None:
        callback = inner
    return getattr(callback, "compiler_name", None)
