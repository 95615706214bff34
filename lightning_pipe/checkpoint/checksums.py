"""Combines the CRC-32 checksums of the bytes that each rank wrote into the one checksum that a zip entry needs.

The arithmetic is that of zlib's `crc32_combine`, which Python lacks.
"""

from collections.abc import Iterable
from functools import lru_cache

_POLYNOMIAL, _ONES = 0xEDB88320, 0xFFFFFFFF
_ONE = 1 << 31  # the bits of a polynomial are in reverse order


def _times(first: int, second: int) -> int:
    product = 0
    while first:
        if first & _ONE:
            product ^= second
        first = first << 1 & _ONES
        second = second >> 1 ^ _POLYNOMIAL if second & 1 else second >> 1
    return product


@lru_cache(maxsize=4096)
def _shift(count: int) -> int:
    """The polynomial by which appending `count` zero bytes multiplies a CRC-32."""
    if count < 2:
        return _ONE >> 8 * count
    half = _shift(count // 2)
    return _times(_times(half, half), _shift(count % 2))


def after_zeros(checksum: int, count: int) -> int:
    """Extend a CRC-32 by `count` zero bytes, as `zlib.crc32(bytes(count), checksum)` does, but in logarithmic time."""
    return _times(_shift(count), checksum ^ _ONES) ^ _ONES


def combined(size: int, spans: Iterable[tuple[int, int, int]]) -> int:
    """The CRC-32 of `size` bytes that several ranks wrote, from one (start, end, checksum) span for each write.

    Spans may interleave: a span's checksum counts the bytes that belong to other spans as zeros.
    """
    checksum = after_zeros(0, size)
    for start, end, own in spans:
        checksum ^= _times(_shift(size - end), own ^ after_zeros(0, end - start))
    return checksum
