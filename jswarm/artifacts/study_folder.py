"""The report beside a study's runs. A file is replaced or deleted only if it is, to the byte, what was written."""

import hashlib
import itertools
import json
from collections.abc import Mapping

from jswarm.core.formats import Format
from jswarm.sweeps.store import SweepFolder

FORMAT = Format("jswarm-study-report", 1, "the list of a study's report")
_LIST = "chunks/_report.json"
# jswarm 0.2.0 kept no list. Every report of its had these files.
_FIRST_REPORT = {"runs.csv", "summary.md", "summary.tex"}


class StudyFolder(SweepFolder):
    """A sweep's folder, with tables and pictures."""

    def check(self) -> None:
        """Refuses a folder of other work."""
        others = [name for name in self.names() + self.names("chunks") if name != "chunks" and name[0] != "."]
        if self.files.isfile(self.root) or (others and not self.holds_runs()):
            raise FileExistsError(f"{self.name} exists and was not written by `jswarm sweep`; give --out a new folder")

    def publish(self, contents: Mapping[str, bytes]) -> dict[str, str]:
        """Writes a report in place of the last. Returns the names that the user's files had, and those used instead."""
        present, written = set(self.names()), self._written()
        ours = {name for name in present & written.keys() if _hash(self.get(name)) in written[name]}
        if not written and present >= _FIRST_REPORT and self.holds_runs(version=1):
            ours = present & contents.keys()
        places = {name: _free_name(name, present - ours) for name in contents}
        hashes = {places[name]: _hash(content) for name, content in contents.items()}
        # The list comes first and has both versions, so that after a kill either is known.
        listed = {name: [hashes.get(name), name in ours and _hash(self.get(name))] for name in ours | hashes.keys()}
        self.put(_LIST, json.dumps(FORMAT.header(files=listed)).encode())
        for name, content in contents.items():
            self.put(places[name], content)
        # A table left from an earlier grid would pass for one of this grid.
        for name in ours - hashes.keys():
            self.files.rm_file(f"{self.root}/{name}")
        return {name: place for name, place in places.items() if place != name}

    def _written(self) -> dict[str, list[str]]:
        try:
            return FORMAT.read(self.get(_LIST), _LIST)["files"]
        except (FileNotFoundError, ValueError):
            return {}


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _free_name(name: str, taken: set[str]) -> str:
    stem, _, suffix = name.rpartition(".")
    names = itertools.chain([name], (f"{stem}-{number}.{suffix}" for number in itertools.count(2)))
    return next(other for other in names if other not in taken)
