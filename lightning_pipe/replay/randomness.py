"""One random stream per microbatch, which follows the step from stage to stage."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# The states of torch's CPU and device generators.
TorchState = tuple[bytes, bytes | None]
# The states of Python's and NumPy's generators.
HostState = tuple[Any, Any]


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_all(seed: int, device: torch.device) -> None:
    """Call inside `private_generators`."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    random.seed(seed)
    stream = {"state": derive_seed(seed) << 64 | seed, "inc": seed << 1 | 1}
    np.random.set_state({"bit_generator": "PCG64", "state": stream, "has_uint32": 0, "uinteger": 0})


def torch_state(device: torch.device) -> TorchState:
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return torch.get_rng_state().numpy().tobytes(), None if on_device is None else on_device.numpy().tobytes()


def set_torch_state(state: TorchState, device: torch.device) -> None:
    on_cpu, on_device = state
    torch.set_rng_state(torch.frombuffer(bytearray(on_cpu), dtype=torch.uint8))
    if on_device is not None:
        torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray(on_device), dtype=torch.uint8), device)


def host_state() -> HostState:
    return random.getstate(), np.random.get_state(legacy=False)


def set_host_state(state: HostState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


@contextmanager
def private_generators(device: torch.device) -> Iterator[None]:
    """Leave the process's own random streams as they were, so that loaders shuffle as on one device."""
    outer_torch, outer_host, outer_numpy = torch_state(device), host_state(), get_bit_generator()
    # Its state is 40 times quicker to copy than that of NumPy's default generator.
    set_bit_generator(np.random.PCG64(0))
    try:
        yield
    finally:
        set_bit_generator(outer_numpy)
        set_host_state(outer_host)
        set_torch_state(outer_torch, device)
