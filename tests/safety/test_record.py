import json
import os
import signal
import subprocess
import sys

import pytest

from coldaisle.config.errors import RunError
from coldaisle.safety.record import Record
from tests.support.disk import files_limited_to


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "record.json"


def test_entries_outlive_the_process_as_json_gives_them(path):
    with Record(path) as record:
        entry = {"found": (18.0, 19.0)}
        record.put("a", entry)
        entry["found"] = None
        record.put_many({"b": {}, "c": {"cap_w": 700}, "d": {}})
        record.drop("b")
        record.drop_many(["d", "never there"])
        held = record.entries
    with Record(path) as record:
        assert record.entries == held == {"a": {"found": [18.0, 19.0]}, "c": {"cap_w": 700}}


def test_an_unchanged_entry_costs_no_write(path):
    with Record(path) as record:
        record.put("a", {"x": 1})
        inode = path.stat().st_ino
        record.put("a", {"x": 1})
        assert path.stat().st_ino == inode


def test_a_second_holder_is_refused_until_the_first_lets_go(path):
    first = Record(path)
    with pytest.raises(RunError, match="in use by another coldaisle process"):
        Record(path)
    first.close()
    with pytest.raises(OSError, match="closed"):
        first.put("a", {})
    Record(path).close()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b'{"format": "coldaisle-record", "vers', "damaged"),
        (b"\xff\xfe\x00", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b'{"format": "other", "version": 1, "entries": {}}', "damaged"),
        (b'{"format": "coldaisle-record", "version": 1, "entries": {"a": 3}}', "damaged"),
        (b'{"format": "coldaisle-record", "version": 2}', "newer coldaisle"),
    ],
    ids=["empty", "cut", "binary", "deep", "foreign", "entry", "newer"],
)
def test_a_file_that_cannot_be_read_is_left_alone(path, content, message):
    path.parent.mkdir()
    path.write_bytes(content)
    for _ in range(2):
        with pytest.raises(RunError, match=message):
            Record(path)
    assert path.read_bytes() == content


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="cannot open the hand-back record"):
        Record(tmp_path / "file" / "record.json")


def test_changes_reuse_the_space_already_owned(path):
    with Record(path) as record:
        record.put("a", {"x": 0})
        files = path, path.with_name("record.json.draft")
        owned = {file.stat().st_ino for file in files}
        for x in range(1, 4):
            record.put("a", {"x": x})
            assert {file.stat().st_ino for file in files} == owned
            assert min(file.stat().st_size for file in files) > 32_000


def test_with_no_room_a_put_fails_and_the_record_stands(path):
    with Record(path) as record:
        record.put("a", {"x": 1})
        with files_limited_to(40_000):
            record.put("b", {"x": "y" * 20_000})
            with pytest.raises(OSError, match="too large"):
                record.put("c", {"x": "y" * 100_000})
            assert record.entries.keys() == {"a", "b"}
            assert json.loads(path.read_bytes())["entries"].keys() == {"a", "b"}
            record.drop("b")
    with Record(path) as record:
        assert record.entries == {"a": {"x": 1}}


_WRITER = """
import itertools, pathlib, sys
from coldaisle.safety.record import Record
from tests.support.disk import files_limited_to
record = Record(pathlib.Path(sys.argv[1]))
for n in itertools.count():
    record.put_many({"a": {"n": n}, "b": {"n": n, "pad": "x" * (n % 7 * 9000)}})
    print(n, flush=True)
"""


@pytest.mark.parametrize("puts", [1, 4, 9, 23])
def test_a_kill_loses_nothing_that_was_acknowledged(path, puts):
    with subprocess.Popen([sys.executable, "-c", _WRITER, path], stdout=subprocess.PIPE) as writer:
        seen = [writer.stdout.readline() for _ in range(puts)]
        os.kill(writer.pid, signal.SIGKILL)
        last = int((seen + writer.stdout.readlines())[-1])
    with Record(path) as record:
        assert record.entries["a"]["n"] == record.entries["b"]["n"] in (last, last + 1)
        record.put("c", {})
    with Record(path) as record:
        assert record.entries.keys() == {"a", "b", "c"}


def test_a_change_that_the_mirror_refuses_is_not_made_and_a_copy_needs_no_mirror(path):
    class Deposed:
        def leads(self):
            return False

        def store(self, entries):
            raise OSError("no longer the leader")

    with Record(path) as record:
        record.put("a", {})
        assert record.may_write()
        record.mirror = Deposed()
        with pytest.raises(OSError, match="no longer"):
            record.put("b", {})
        assert (record.may_write(), list(record.entries)) == (False, ["a"])
        record.adopt({"c": {}})
    with Record(path) as record:
        assert list(record.entries) == ["c"]
