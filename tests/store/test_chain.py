import json
import uuid

import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from tests.support.stores import events, spans_of, stored
from ticktrace_schemas.errors import BadInput
from ticktrace_store import layout
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles


@pytest.fixture(params=["folder", "fsspec"])
def files(request, tmp_path):
    return StoreFiles(
        str(tmp_path) if request.param == "folder" else f"memory://{uuid.uuid4().hex}"
    )


def test_resends_are_dropped_and_late_events_fill_their_holes(files):
    assert (
        FileChain(files, "job", 0).commit([events(0, 5), events(0, 8), events(20, 22)], 3).rows
        == 10
    )
    assert FileChain(files, "job", 0).commit([events(3, 8)], 4).rows == 0
    assert FileChain(files, "job", 0).commit([events(6, 25)], 5).rows == 15
    chain = FileChain(files, "job", 0)
    assert (len(spans_of(files)), stored(chain)) == (2, list(range(25)))


def test_a_writer_that_loses_the_race_stores_only_what_the_winner_lacks(files, monkeypatch):
    create = files.create

    def overtaken(path, data):
        monkeypatch.undo()
        assert FileChain(files, "job", 0).commit([events(0, 6)], 1).rows == 6
        return create(path, data)

    monkeypatch.setattr(files, "create", overtaken)
    chain = FileChain(files, "job", 0)
    assert chain.commit([events(0, 10)], 2).rows == 4
    assert stored(chain) == list(range(10))


def test_a_data_file_is_plain_parquet_whose_footer_has_the_version_offset_and_ranges(tmp_path):
    FileChain(StoreFiles(str(tmp_path)), "job", 3).commit([events(0, 2), events(5, 6)], 17)
    (path,) = (tmp_path / "events").rglob("*.*")
    assert path.relative_to(tmp_path).as_posix() == "events/job/0003-00000001.parquet"
    footer = json.loads(pq.read_metadata(path).metadata[b"ticktrace"])
    assert (footer.pop("cover")["first"], footer.pop("earlier_covers")) == (1, [])
    assert footer == {"version": 1, "offset": 17, "ranges": {f"{1:016x}": [0, 2, 5, 6]}}
    row = pq.read_table(path).to_pylist()[2]
    assert (
        row.items()
        >= {"job": "job", "index": 5, "kind": "span", "args": "{}", "step": None}.items()
    )


def test_a_commit_does_not_list_its_folder_and_opens_one_file(files, monkeypatch):
    for first in range(31):
        FileChain(files, "job", 0).commit([events(first, first + 1)], 1)
    calls = []
    for name in ("list_names", "list_files", "open"):
        call = getattr(files, name)
        monkeypatch.setattr(files, name, lambda path, call=call: calls.append(path) or call(path))
    assert FileChain(files, "job", 0).commit([events(30, 33)], 1).rows == 2
    assert [path for path in calls if path != "heads/job"] == ["events/job/0000-00000031.parquet"]


@pytest.mark.parametrize("head", [None, 1, 9])
def test_a_head_that_is_lost_behind_or_ahead_loses_and_doubles_nothing(files, head):
    chain = FileChain(files, "job", 0)
    for first in range(3):
        chain.commit([events(first, first + 1)], 1)
    files.remove_folder("heads")
    if head:
        files.create(f"heads/job/events-0000-{head:08d}", b"")
    assert chain.commit([events(0, 5)], 1)[:2] == (2, 4)
    assert (stored(chain), files.list_names("heads/job")) == (
        list(range(5)),
        ["events-0000-00000004"],
    )


def test_any_job_name_is_one_folder_that_pyarrow_reads(tmp_path):
    jobs = ["../x", ".", "..", "_hidden", "a/b", "a%2Fb", "rank=1", "*", "名" * 300, "名" * 301]
    for job in jobs:
        FileChain(StoreFiles(str(tmp_path / "store")), job, 0).commit([events(0, 1, job=job)], 1)
    assert len(list((tmp_path / "store" / "events").iterdir())) == len(jobs)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    table = pyarrow.dataset.dataset(tmp_path / "store" / "events").to_table()
    assert sorted(table["job"].to_pylist()) == sorted(jobs)
    assert layout.job_folder("../x") == "%2E%2E%2Fx"


def test_a_newer_file_is_refused_by_name(files, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr(layout, "FORMAT_VERSION", 2)
        FileChain(files, "new", 0).commit([events(0, 1)], 1)
    with pytest.raises(BadInput, match=r"new/0000-00000001\.parquet: store format 2 needs"):
        FileChain(files, "new", 0).commit([events(1, 2)], 2)


def test_the_chain_goes_on_past_a_damaged_file_whose_events_can_be_sent_again(files):
    chain = FileChain(files, "job", 0, (found := []).append)
    for first in (0, 2):
        chain.commit([events(first, first + 2)], 1)
    files.remove(chain.path_of_commit(2))
    files.create(chain.path_of_commit(2), b"PAR1")
    assert chain.commit([events(0, 6)], 2)[:2] == (4, 3)
    assert "job/0000-00000002.parquet: not a ticktrace data file" in str(found[0])
