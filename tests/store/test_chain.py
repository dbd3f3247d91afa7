import json
import uuid

import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from tests.support.batches import converted, event
from ticktrace_schemas.errors import BadInput
from ticktrace_store import layout
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles


def events(first, last, **about):
    return converted(*(event(start=n) for n in range(first, last)), first=first, **about)


def stored(chain):
    return sorted(n for f in range(chain.newest()) for n in chain.read(f + 1)["index"].to_pylist())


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
    assert (chain.newest(), stored(chain)) == (2, list(range(25)))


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
    assert footer.pop("cover")["first"] == 1
    assert footer == {"version": 1, "offset": 17, "ranges": {f"{1:016x}": [0, 2, 5, 6]}}
    row = pq.read_table(path).to_pylist()[2]
    assert (
        row.items()
        >= {"job": "job", "index": 5, "kind": "span", "args": "{}", "step": None}.items()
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
    files.replace(chain.path(2), b"PAR1")
    assert chain.commit([events(0, 6)], 2)[:2] == (4, 3)
    assert "job/0000-00000002.parquet: not a ticktrace data file" in str(found[0])
