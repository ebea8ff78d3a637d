"""Tunes glibc's allocator for a job that makes and drops many tensors. Others are left alone."""

import ctypes
import platform

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def release_large_blocks() -> None:
    """Makes glibc give each block of a megabyte or more back to the system when it is freed.

    By default it carves blocks of up to 32 MB from its heap. Small objects then settle in the
    gaps, so the next tensor does not fit, and the heap grows with every layer.
    """
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def reuse_freed_memory() -> None:
    """Keeps glibc from returning each freed activation, which takes a quarter of a pass's time."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**29)
        # Older versions refuse the larger value, and keep the smaller.
        for size in (2**25, 2**27):
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, size)


def return_freed_memory() -> None:
    """Gives the gaps in glibc's heap back to the system, so that layers do not add them up."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
