"""JAX's persistent compilation cache for the command line, where small jobs are mostly compile time."""

import os
import re
from pathlib import Path

import platformdirs

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")
_MOST_BYTES = 2**29


def enable() -> None:
    """Turn the cache on for a JAX that is yet to be imported. The user's own JAX settings win."""
    folder = platformdirs.user_cache_path("jswarm") / "compiled"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))


def absorb(warning: str) -> bool:
    """Deal with a warning if it is about the cache, and say whether it was.

    JAX compiles again when an entry is cut off, but never replaces it. Removing the entry as it warns lets
    this very run write a good one. A cache that cannot be written only costs time.
    """
    if unreadable := _UNREADABLE.match(warning):
        for entry in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{unreadable[1]}-*"):
            if os.access(entry.parent, os.W_OK):
                entry.unlink(missing_ok=True)
    return "persistent compilation cache" in warning
