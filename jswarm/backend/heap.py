"""The C heap of a command's own process."""

import ctypes
import platform

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Lets later threads reuse what XLA's compiler frees. glibc would give each its own, at 300 MB more in all."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
