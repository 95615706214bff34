"""Seeds and states of the random generators of torch, Python and NumPy."""

import ctypes
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from lightning_pipe.compat.internals import without_modes

# The states of torch's CPU and device generators. None leaves one as it is.
TorchState = tuple[bytes | None, bytes | None]
# The states of Python's and NumPy's generators.
HostState = tuple[Any, Any]
_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # odd, so that it maps seeds one to one onto 128 bits


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def seed_all(seed: int, device: torch.device) -> None:
    """Seed the generators of torch, Python and NumPy. Call it inside `private_generators`, which restores them."""
    seed_torch(seed, device)
    random.seed(seed)
    generator, start = get_bit_generator(), {"state": seed * _SPREAD % (1 << 128), "inc": seed << 1 | 1}
    generator.state = {"bit_generator": "PCG64", "state": start, "has_uint32": 0, "uinteger": 0}
    set_bit_generator(generator)  # forgets a spare normal deviate


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw the seed for a random node, such as dropout, from `generator` or else torch's global CPU generator.

    So a `torch.manual_seed` in the user's step also decides that node's random numbers.
    """
    with without_modes():
        return int(torch.randint(1 << 61, (), generator=generator, device=generator.device if generator else "cpu"))


def torch_state(device: torch.device) -> TorchState:
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return _bytes_of(torch.default_generator.get_state()), None if on_device is None else _bytes_of(on_device)


def _bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def set_torch_state(state: TorchState, device: torch.device) -> None:
    on_cpu, on_device = state
    if on_cpu is not None:
        torch.default_generator.set_state(torch.frombuffer(bytearray(on_cpu), dtype=torch.uint8))
    if on_device is not None:
        torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray(on_device), dtype=torch.uint8), device)


def host_state() -> HostState:
    return random.getstate(), np.random.get_state(legacy=False)


def set_host_state(state: HostState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


@contextmanager
def private_torch_generators(device: torch.device, is_needed: bool = True) -> Iterator[None]:
    state = torch_state(device) if is_needed else (None, None)
    try:
        yield
    finally:
        set_torch_state(state, device)


@contextmanager
def private_generators(device: torch.device) -> Iterator[None]:
    """A context that restores the random generators of torch, Python and NumPy at its end.

    A step's seeding and draws then do not change how the loaders shuffle. Inside it, NumPy has a temporary generator.
    """
    outer_torch, (python, numpy), generator = torch_state(device), host_state(), get_bit_generator()
    set_bit_generator(np.random.PCG64(0))  # a temporary one, so that the process's own need not be put back
    try:
        yield
    finally:
        set_bit_generator(generator)
        if numpy["has_gauss"]:  # a spare normal deviate, which is forgotten with a change of generator
            np.random.set_state(numpy)
        random.setstate(python)
        set_torch_state(outer_torch, device)
