"""On the CPU, keeps the memory that one microbatch frees for the next, as the CUDA allocator does."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for them
_MOST_KEPT, _LARGEST_KEPT = 1 << 30, 32 << 20


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory, so that each microbatch does not pay for the same page faults again."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        set_option = ctypes.CDLL(None).mallopt
        set_option(_TRIM_THRESHOLD, _MOST_KEPT)
        set_option(_MMAP_THRESHOLD, _LARGEST_KEPT)
