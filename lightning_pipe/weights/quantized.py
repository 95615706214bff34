"""Supports the 4-bit weights of bitsandbytes: quantizes them before they are placed, and loads their scales."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.compat import bitsandbytes
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.building.pretrained import Pretrained
from lightning_pipe.weights.remote import local_class, take_over

_LOADS_SCALES = "loads_scales"  # marks a layer that has the hook


def prepare_4bit_layers(module: nn.Module, pretrained: Pretrained | None = None) -> None:
    """Quantize the bitsandbytes weights that are not quantized yet, as `module.to(device)` would on one device.

    A deferred weight only records the quantization. Each layer also gets a hook that loads its scales from checkpoints.
    """
    for name, weight in module.named_parameters():
        if not bitsandbytes.is_4bit(local_class(weight)):
            continue
        is_stored = pretrained is not None and name in pretrained.entries
        if bitsandbytes.quantization_of(weight) is None:
            if pretrained is not None and is_stored:
                take_over(weight, pretrained.read_later(name, weight.dtype))
            if weight.is_meta:
                raise PipeConfigError(
                    f"`{name}` is a 4-bit weight on the meta device. Build the module in `configure_model`, or name a "
                    "file that has the weight in pretrained_weights."
                )
            weight.to(weight.device)
        elif is_stored:
            raise PipeConfigError(
                f"`{name}` is packed into 4 bits already, so pretrained_weights cannot fill it. Leave that option out "
                "and call `from_pretrained` in `configure_model`, or leave the move to a device to the Trainer."
            )
        path, _, key = name.rpartition(".")
        if key == "weight" and not vars(layer := module.get_submodule(path)).get(_LOADS_SCALES):
            vars(layer)[_LOADS_SCALES] = True
            layer.register_load_state_dict_pre_hook(_load_scales)


def _load_scales(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *details: Any) -> None:
    """A `load_state_dict` hook that loads a 4-bit weight's scales, which bitsandbytes saves but does not load."""
    weight: Any = layer.weight
    start, errors = f"{prefix}weight.", details[-1]
    saved = {key.removeprefix(start): state_dict.pop(key) for key in list(state_dict) if key.startswith(start)}
    if not saved or (state := bitsandbytes.quantization_of(weight)) is None:
        return
    scales: dict[str, Tensor] = bitsandbytes.scales_of(weight)
    found = (value for key, value in saved.items() if key.startswith(bitsandbytes.SETTINGS))
    settings = next(map(bitsandbytes.read_settings, found), {})
    own = {"quant_type": state.quant_type, "blocksize": state.blocksize, "double quantization": state.nested}
    settings["double quantization"] = bitsandbytes.OFFSET in settings
    if other := [f"{key}={settings.get(key)}, not {value}" for key, value in own.items() if settings.get(key) != value]:
        errors.append(f"`{prefix}weight` was saved with {'; '.join(other)}. Quantize it as the run that saved it did.")
        return
    with torch.no_grad():
        for key, scale in scales.items():
            scale.fill_(settings[key]) if key == bitsandbytes.OFFSET else scale.copy_(saved[key])
