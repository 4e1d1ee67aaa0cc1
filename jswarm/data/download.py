"""A download that arrives whole and checked, or leaves nothing behind."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from jswarm.core.files import write_whole

_TIMEOUT_SECONDS = 30


def download(url: str, path: Path, *, size: int, sha256: str) -> None:
    """Save `url` as `path` if it has this size and checksum; raise OSError otherwise."""
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(size + 1)
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"could not download {url} ({getattr(error, 'reason', error)})") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise OSError(f"the download of {url} does not match its checksum")
    write_whole(path, content)
