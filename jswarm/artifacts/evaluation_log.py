"""The checkpoint of a plain Python loss: a line of JSON for each evaluation, added as soon as it is in."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jswarm.artifacts.run_identity import another_run, first_difference
from jswarm.core.files import write_whole
from jswarm.core.formats import Format
from jswarm.swarm.ledger import Evaluation

FORMAT = Format("jswarm-evaluations", 1, "the checkpoint of a run with workers")


def is_log(path: Path) -> bool:
    with path.open("rb") as file:
        return FORMAT.name.encode() in file.read(40)


class EvaluationLog:
    """A search is a function of its key and its losses, so it resumes by running again on the stored ones.

    Args:
        path: The file. One that holds another run is refused and left as it is.
        identity: Digests of what makes it this run, by name.
        plan: What may change on resuming, such as the budget. The search keeps to the first run's.
    """

    def __init__(self, path: Path, identity: Mapping[str, str], plan: dict[str, Any]) -> None:
        self._path, self.plan = path, plan
        self.stored: dict[str, Evaluation] = {}
        first = json.dumps(FORMAT.header(identity=identity, plan=plan)).encode() + b"\n"
        if path.exists():
            self._read(identity)
        # A run in which nothing worked holds no work, so the mended loss may have its file.
        if not self.stored:
            self.plan = plan
            write_whole(path, first)

    def _read(self, identity: Mapping[str, str]) -> None:
        first, _, rest = (content := self._path.read_bytes()).partition(b"\n")
        header, (*lines, cut_off) = FORMAT.read(first, self._path), rest.split(b"\n")
        with FORMAT.reading(self._path, ValueError):
            rows = [json.loads(line) for line in lines]
            stored = {row["name"]: Evaluation(*(row[field] for field in Evaluation._fields)) for row in rows}
            differing = first_difference(header["identity"], identity)
            self.plan = dict(header["plan"])
        if all(evaluation.error for evaluation in stored.values()):
            return
        if differing:
            raise self.refuse(f"its {differing} differs")
        self.stored = stored
        os.truncate(self._path, len(content) - len(cut_off))

    def add(self, name: str, point: Mapping[str, Any], evaluation: Evaluation) -> None:
        line = json.dumps({"name": name, "params": point, **evaluation._asdict()}, default=repr)
        with self._path.open("a") as file:
            file.write(line + "\n")
            file.flush()
            os.fsync(file.fileno())

    def refuse(self, why: str) -> ValueError:
        return another_run(self._path, why)
