import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.topics import Topic
from ticktrace_transport.embedded import EmbeddedLog
from ticktrace_transport.log import Checkpoint, LogEntry


@pytest.fixture
def log(tmp_path):
    with closing(EmbeddedLog(tmp_path, "t")) as log:
        log.append([LogEntry(Topic.RAW, 0, b"x")] * 5)
        yield log


def test_only_records_that_are_both_old_and_committed_are_deleted(log):
    log.query("UPDATE records SET time_ms = 0 WHERE offset IN (0, 1, 4)")
    log.commit("convert", Topic.RAW, {0: Checkpoint(3, 5)})
    assert [record.offset for record in log.fetch(Topic.RAW, 0, 0)] == [2, 3, 4]
    assert log.bounds(Topic.RAW) == [range(2, 5)]


def test_a_newer_format_is_refused_by_name(log):
    log.query("PRAGMA user_version = 2")
    log.close()
    with pytest.raises(BadInput, match=r"t\.sqlite: log format 2 needs a newer ticktrace"):
        log.bounds(Topic.RAW)


def test_a_writer_follows_the_log_when_its_folder_is_deleted(log, tmp_path):
    shutil.rmtree(tmp_path / "log")
    log.append([LogEntry(Topic.RAW, 0, b"new")])
    with closing(EmbeddedLog(tmp_path, "t")) as other:
        assert [record.value for record in other.fetch(Topic.RAW, 0, 0)] == [b"new"]


def test_a_process_that_exits_with_the_log_open_keeps_no_other_host_out(tmp_path):
    source = (
        "import pathlib, sys; from ticktrace_transport.embedded import EmbeddedLog;"
        " log = EmbeddedLog(pathlib.Path(sys.argv[1]), 't'); log.query('SELECT 1');"
        " assert list(log.path.parent.glob('hosts.v1/*'))"
    )
    subprocess.run([sys.executable, "-c", source, tmp_path], check=True)
    assert list(tmp_path.glob("log/hosts.v1/*")) == []
