"""One random stream per microbatch, which follows the step from stage to stage."""

import ctypes
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# The states of torch's CPU and device generators. None leaves one as it is.
TorchState = tuple[bytes | None, bytes | None]
UNDRAWN: TorchState = None, None
# The states of Python's and NumPy's generators.
HostState = tuple[Any, Any]
_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # odd, so that it maps seeds one to one onto 128 bits


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def seed_all(seed: int, device: torch.device) -> None:
    """Call inside `private_generators`."""
    seed_torch(seed, device)
    HostStream(seed).enter()


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def draw_later_seed() -> int:
    """One to go on from within the same stream. It keeps the upper half of the stream's seed, for `is_seeded_anew`."""
    return torch.initial_seed() >> 32 << 32 | int(torch.randint(1 << 32, (), device="cpu"))


def is_seeded_anew(seed: int, device: torch.device) -> bool:
    """Whether the script has put a seed of its own in place of this one."""
    generators = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    return any(each.initial_seed() >> 32 != seed >> 32 for each in generators)


class TorchStream:
    """One microbatch's use of torch's generators. The CPU's state has 5 kB, so it travels only once drawn from."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.state = UNDRAWN  # as the last executing stage left it
        self.seed, self._device = seed, device
        self._seeded: TorchState | None = None

    def enter(self) -> None:
        seed_torch(self.seed, self._device)
        self._seeded = self._seeded or torch_state(self._device)
        set_torch_state(self.state, self._device)

    def leave(self) -> None:
        (on_cpu, on_device), seeded = torch_state(self._device), self._seeded or UNDRAWN
        self.state = None if on_cpu == seeded[0] else on_cpu, None if on_device == seeded[1] else on_device


class HostStream:
    """One microbatch's use of Python's and NumPy's generators. Their state is dear to copy, and seldom drawn from."""

    def __init__(self, seed: int) -> None:
        self.state: HostState | None = None  # None until something draws
        self._seed = seed
        self._numpy_start = {"state": seed * _SPREAD % (1 << 128), "inc": seed << 1 | 1}

    @cached_property
    def _first_word(self) -> int:
        return random.Random(self._seed).getrandbits(32)

    def enter(self) -> None:
        if self.state is not None:
            set_host_state(self.state)
            return
        random.seed(self._seed)
        generator = get_bit_generator()
        generator.state = {"bit_generator": "PCG64", "state": self._numpy_start, "has_uint32": 0, "uinteger": 0}
        set_bit_generator(generator)  # forgets a spare normal deviate

    def leave(self) -> None:
        word = random.getrandbits(32)
        if word == self._first_word and get_bit_generator().state["state"] == self._numpy_start:
            self.state = None
            return
        (version, words, spare), numpy = host_state()
        self.state = (version, (*words[:-1], words[-1] - 1), spare), numpy  # the position, before that look


class HostShadow:
    """Notices draws from Python's and NumPy's generators, by keeping twins of them in step. It spoils their streams."""

    def __init__(self) -> None:
        self._python = random.Random(0)
        self._numpy: np.random.BitGenerator = np.random.PCG64(0)

    def catch_up(self) -> None:
        if self.has_drawn():
            HostStream(0).enter()
            self._python.seed(0)
            self._numpy.state = get_bit_generator().state

    def has_drawn(self) -> bool:
        """Since the last call."""
        ours = self._python.getrandbits(64), self._numpy.random_raw()
        return ours != (random.getrandbits(64), get_bit_generator().random_raw())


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
