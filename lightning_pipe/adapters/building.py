"""The context in which `trainer.init_module` and `configure_model` build the module."""

from contextlib import AbstractContextManager

from lightning.pytorch.plugins import Precision


def building_context(precision: Precision, empty_init: bool | None) -> AbstractContextManager:
    """On the host, since the whole model need not fit on one device."""
    return precision.tensor_init_context()
