"""The header that names each stored file's format and version."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Format:
    """A kind of stored file.

    Attributes:
        name: Its name in the header, such as "jswarm-run".
        version: The version that is written. Every earlier one is read.
        what: What a user calls it, such as "a checkpoint".
        unnamed: If version 1 wrote no name, the key under which it wrote its number.
    """

    name: str
    version: int
    what: str
    unnamed: str | None = None

    def header(self, **fields: Any) -> dict[str, Any]:
        """`fields`, under this format's name and version."""
        return {"format": self.name, "version": self.version, **fields}

    def read(self, stored: Mapping[str, Any] | str | bytes | None, path: str | os.PathLike[str]) -> dict[str, Any]:
        """The fields of a header, given as JSON or as a mapping, once it is known to be ours and not too new."""
        with self.reading(path, ValueError):
            header = dict(json.loads(stored) if isinstance(stored, str | bytes) else stored or {})
            if self.unnamed in header and not isinstance(header.get("format"), str):
                header |= {"format": self.name, "version": header[self.unnamed]}
            version = int(header["version"]) if header.get("format") == self.name else 0
        if version < 1:
            raise ValueError(f"{path} is not {self.what} written by jswarm")
        if version > self.version:
            raise ValueError(
                f"{path} was written by a newer jswarm (format version {version}; this one reads up to "
                f"{self.version}): upgrade to open it"
            )
        return header | {"version": version}

    @contextmanager
    def reading(self, path: str | os.PathLike[str], *errors: type[Exception]) -> Iterator[None]:
        """Reports a missing or mistyped field, or one of a parser's `errors`, as damage to the file."""
        damage: tuple[type[Exception], ...] = (KeyError, TypeError, *errors)
        try:
            yield
        except damage as error:
            raise ValueError(f"{path} is damaged, or is not {self.what}: {type(error).__name__}: {error}") from None
