"""Every private name of torch that checkpoints rely on. tests/checkpoint/test_internals.py pins them."""

from collections.abc import Mapping
from typing import Any

# The child in which the wrapper from `torch.compile` keeps the module.
COMPILED = "_orig_mod"


def is_extra_state(name: Any) -> bool:
    """Whether this entry of a state dict comes from a module's `get_extra_state`."""
    return isinstance(name, str) and name.rpartition(".")[2] == "_extra_state"


def module_versions(state_dict: Mapping[str, Any]) -> dict[str, Any] | None:
    """By the name of each module. Torch keeps them in an attribute of the dict."""
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: Mapping[str, Any], versions: dict[str, Any]) -> None:
    vars(state_dict)["_metadata"] = versions
