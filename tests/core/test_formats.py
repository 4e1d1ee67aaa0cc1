import json
import os

import pytest

from jswarm.core.files import write_whole
from jswarm.core.formats import Format

THING = Format("jswarm-thing", 2, "a thing")


def test_a_header_is_read_as_json_or_as_text_fields():
    assert THING.read(json.dumps(THING.header(size=3)), "f") == {"format": "jswarm-thing", "version": 2, "size": 3}
    assert THING.read({"format": "jswarm-thing", "version": "1"}, "f")["version"] == 1


@pytest.mark.parametrize("key", ["format", "version"])
def test_a_first_version_without_a_name_is_read(key):
    assert Format("jswarm-thing", 2, "a thing", unnamed=key).read({key: 1}, "f")["version"] == 1
    with pytest.raises(ValueError, match="f is not a thing"):
        THING.read({key: 1}, "f")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (None, "f is not a thing"),
        ({"format": "jswarm-other", "version": 1}, "f is not a thing"),
        ({"format": "jswarm-thing", "version": 3}, "newer jswarm"),
        ({"format": "jswarm-thing"}, "damaged"),
        ({"format": "jswarm-thing", "version": "one"}, "damaged"),
        (b'{"format": "jsw', "damaged"),
        (b"\xff\xfe\xff", "damaged"),
        ("[1]", "damaged"),
    ],
)
def test_other_headers_are_refused(stored, message):
    with pytest.raises(ValueError, match=message):
        THING.read(stored, "f")


def test_a_write_clears_only_what_killed_writes_of_its_file_left(tmp_path):
    kept = [".other.0123abcd.partial", ".a[1].mine.partial"]
    for name in (".a[1].0123abcd.partial", *kept):
        (tmp_path / name).touch()
    write_whole(tmp_path / "a[1]", b"new")
    assert sorted(os.listdir(tmp_path)) == sorted(["a[1]", *kept])


def test_writes_that_overlap_leave_one_whole_file(tmp_path, monkeypatch):
    def overtake(_):
        monkeypatch.undo()
        write_whole(tmp_path / "a", b"second")

    monkeypatch.setattr(os, "fsync", overtake)
    write_whole(tmp_path / "a", b"first")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"second"]
