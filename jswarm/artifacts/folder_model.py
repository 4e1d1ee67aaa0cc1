"""What table and image models share: a network, what they know beside it, and a run folder that holds both."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

from jswarm.artifacts import run_folder, storage
from jswarm.models.network import Trained, Variables, unpack

_NETWORK = "model.safetensors"
_INPUTS = {"table": "tables", "images": "images"}


class FolderModel(ABC):
    """`about` is kept in the file `sidecar`, or, where that is None, in the network's own."""

    kind: ClassVar[str]
    sidecar: ClassVar[str | None] = None
    network: Any
    variables: Variables

    @abstractmethod
    def about(self) -> dict[str, Any]:
        """All but the network, as JSON values under a format's header."""

    @classmethod
    @abstractmethod
    def of(cls, network: Any, variables: Variables, about: Any, path: str | Path) -> Self:
        """The model from its parts, which were read from `path`."""

    @property
    def trained(self) -> Trained:
        """The bare network, which reads encoded inputs."""
        return unpack(self.network, self.variables)

    def write(self, folder: Path) -> None:
        """Put the model's files into a folder that `run_folder.writing` has opened."""
        storage.save(folder / _NETWORK, self.network, self.variables, None if self.sidecar else self.about())
        if self.sidecar:
            (folder / self.sidecar).write_text(json.dumps(self.about(), indent=2) + "\n")

    def save(self, folder: str | Path, *, replace: bool = False) -> None:
        """Write a folder for `jswarm predict`, `jswarm export` and `load`. It must be new, unless `replace` is set."""
        with run_folder.writing(Path(folder), self.kind, replace=replace) as staging:
            self.write(staging)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read a folder that `jswarm fit --out` or `save` wrote."""
        if (found := run_folder.kind_of(folder := Path(folder))) != cls.kind:
            raise ValueError(f"{folder} holds a model for {_INPUTS.get(found, found)}, not for {_INPUTS[cls.kind]}")
        network, variables, about = storage.load(folder / _NETWORK)
        path = folder / (cls.sidecar or _NETWORK)
        return cls.of(network, variables, path.read_bytes() if cls.sidecar else about, path)
