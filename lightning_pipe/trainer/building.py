"""The context in which `trainer.init_module` and `configure_model` build the module."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning_pipe.compat.lightning import Precision
from lightning_pipe.weights.building.context import deferring
from lightning_pipe.weights.building.files import reading_later


@contextmanager
def building_context(precision: Precision, empty_init: bool | None) -> Iterator[None]:
    """A context for building the module without allocating its weights, or on the host if `empty_init` is False."""
    with precision.tensor_init_context(), ExitStack() as stack:
        if empty_init is not False:
            stack.enter_context(deferring())
            stack.enter_context(reading_later())
        yield
