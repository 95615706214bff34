"""Advances the CPU random generator past a deferred weight's random fill, without drawing all the numbers.

Later draws then equal those of an ordinary build. This is the Mersenne Twister's jump-ahead: the word n places on is
the XOR of those of the next 19937 words for which x^n, modulo the characteristic polynomial, has a term.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pipe.compat.building import twister_words

_WORDS, _MIDDLE, _LOW_BITS, _TWIST, _DEGREE = 624, 397, 31, 0x9908B0DF, 19937
# Whole blocks of the generator, and whole groups of the 16 values that torch makes normal together.
_STRIDE = _WORDS * 16
_WORTH_A_JUMP = 1 << 20


def skip_fill(operator: Any, target: Tensor, args: tuple, kwargs: dict[str, Any]) -> None:
    """Advance the random generator as `operator` (`uniform_` or `normal_`) would in filling `target`, left unfilled."""
    count = target.numel()
    if count < _WORTH_A_JUMP or not target.is_contiguous():
        operator(torch.empty_strided(target.shape, target.stride(), dtype=target.dtype), *args, **kwargs)
        return
    drawn = _STRIDE + count % _STRIDE
    operator(torch.empty(drawn, dtype=target.dtype), *args, **kwargs)
    generator = kwargs.get("generator") or torch.default_generator
    state = generator.get_state()
    words = twister_words(state)
    words[:] = _jump(words, (count - drawn) * (2 if target.dtype is torch.float64 else 1))
    generator.set_state(state)


def _jump(words: np.ndarray, distance: int) -> np.ndarray:
    twister = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words.astype(np.uint32), "pos": _WORDS}}
    blocks = []
    for _ in range(_DEGREE // _WORDS + 2):
        twister.random_raw(_WORDS)
        blocks.append(twister.state["state"]["key"])
    windows = np.lib.stride_tricks.sliding_window_view(np.concatenate(blocks), _WORDS)
    parts = np.array_split(_terms_of_power(distance - _WORDS), 64)  # small enough to stay in the cache
    return np.bitwise_xor.reduce([np.bitwise_xor.reduce(windows[part]) for part in parts])


@lru_cache(maxsize=64)
def _terms_of_power(exponent: int) -> np.ndarray:
    """The exponents of the terms of x^exponent modulo the Mersenne Twister's characteristic polynomial over GF(2).

    They say which states to XOR to skip `exponent` draws. A polynomial is kept as an int, with a bit for each term.
    """
    modulus = 1
    for bit in range(32):
        low = bit < _LOW_BITS
        modulus = modulus << (_WORDS - low) ^ modulus << (_MIDDLE - low) ^ _TWIST >> bit & 1
    shifts, power = _terms(modulus).tolist(), 1
    for digit in f"{exponent:b}":
        power = int(f"{power:b}", 4) << int(digit)  # squaring spreads the bits
        while excess := power >> _DEGREE:
            for shift in shifts:
                power ^= excess << shift
    return _terms(power)


def _terms(polynomial: int) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(f"{polynomial:b}"[::-1].encode(), np.uint8) == ord("1"))
