"""Reads the 4-bit weights of bitsandbytes and their scales, without importing that optional library."""

import json
import sys
from typing import Any

from torch import Tensor, nn

SETTINGS = "quant_state.bitsandbytes__"  # begins the key of a weight's settings in a state dict
OFFSET = "nested_offset"  # the one scale that a state dict has among the settings


def is_4bit(kind: type) -> bool:
    """Whether this is bitsandbytes' `Params4bit` or a subclass: a weight that is quantized when moved to a device."""
    layers = sys.modules.get("bitsandbytes.nn")
    return layers is not None and issubclass(kind, getattr(layers, "Params4bit", ()))


def quantization_of(weight: Tensor) -> Any:
    """The `QuantState` of a 4-bit bitsandbytes weight, even a remote one, and None for any other tensor."""
    state = vars(weight).get("quant_state")
    return state if type(state).__module__.startswith("bitsandbytes.") else None


def scales_of(weight: Tensor) -> dict[str, Tensor]:
    """The scales and code books that dequantize a 4-bit weight, by their suffixes in a state dict, such as "absmax"."""
    if (state := quantization_of(weight)) is None:
        return {}
    scales = {"absmax": state.absmax, "quant_map": state.code}
    if state.nested:
        scales |= {"nested_absmax": state.state2.absmax, "nested_quant_map": state.state2.code, OFFSET: state.offset}
    return scales


def named_scales(module: nn.Module) -> dict[str, Tensor]:
    """The quantization scales of the module's 4-bit weights, by name. They are neither parameters nor buffers."""
    weights = module.named_parameters()
    return {f"{name}.{key}": scale for name, weight in weights for key, scale in scales_of(weight).items()}


def read_settings(saved: Tensor) -> dict[str, Any]:
    return json.loads(bytes(saved.tolist()))
