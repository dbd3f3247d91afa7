import random

import pytest

from tests.support.batches import converted, event
from ticktrace_schemas import status
from ticktrace_store import datafile
from ticktrace_store.chain import FileChain
from ticktrace_store.files import StoreFiles
from ticktrace_store.reader import JobReader, Query


def store(folder, steps):
    """A file for each step, with one event."""
    files = StoreFiles(str(folder))
    for n, step in enumerate(steps):
        batch = converted(event(start=step, step=step), first=n)
        FileChain(files, "job", 0).commit([batch], n + 1)
    return files, [*status.reports(batch)]


@pytest.mark.parametrize("expired", [0, 5])
def test_a_search_finds_what_reading_every_file_finds(tmp_path, expired):
    chance = random.Random(1)
    steps = [chance.randrange(40) if chance.random() < 0.2 else n for n in range(37)]
    files, streams = store(tmp_path, steps)
    for number in range(1, expired + 1):
        files.remove(FileChain(files, "job", 0).path_of_commit(number))
    reader = JobReader(files, "job", [])
    for first in range(40):
        expected = [step for step in steps[expired:] if first <= step <= first + 2]
        by_step = Query(streams, steps=[(first, first + 2)])
        for query in (by_step, Query(streams, since_ns=first, until_ns=first + 2)):
            assert reader.read(query)["step"].to_pylist() == expected


def test_a_search_opens_few_of_many_files(tmp_path, monkeypatch):
    files, streams = store(tmp_path, range(128))
    opened, open_file = set(), datafile.open_file
    monkeypatch.setattr(datafile, "open_file", lambda f, p: opened.add(p) or open_file(f, p))
    assert len(JobReader(files, "job", []).read(Query(streams, steps=[(70, 70)]))) == 1
    assert len(opened) <= 128 / 4


def test_the_latest_ends_are_found_in_whichever_files_they_are(tmp_path):
    steps = random.Random(1).sample(range(40), 40)
    files, streams = store(tmp_path, steps)
    reader = JobReader(files, "job", [])
    assert reader.latest_ends_ns(Query(streams), 3).tolist() == [37, 38, 39]
    assert reader.latest_ends_ns(Query(streams, until_ns=20), 3).tolist() == [18, 19, 20]
    assert reader.latest_ends_ns(Query(streams, since_ns=38), 3).tolist() == [38, 39]


def test_a_damaged_older_file_does_not_stop_the_next_commit(tmp_path):
    chain = FileChain(store(tmp_path, range(3))[0], "job", 0)
    data = (damaged := tmp_path / chain.path_of_commit(2)).read_bytes()
    footer = -8 - int.from_bytes(data[-8:-4], "little")
    damaged.write_bytes(data[:footer] + b"\xff" * 64 + data[footer + 64 :])
    assert chain.commit([converted(event(), first=3)], 4).rows == 1


@pytest.mark.slow
def test_no_changed_bit_of_a_footer_gives_wrong_rows_or_an_error(tmp_path):
    files, streams = store(tmp_path, range(3))
    data = (path := tmp_path / FileChain(files, "job", 0).path_of_commit(2)).read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    chance = random.Random(1)
    for place in chance.sample(range(footer, len(data)), 300):
        changed = data[place] ^ 1 << chance.randrange(8)
        path.write_bytes(data[:place] + bytes([changed]) + data[place + 1 :])
        reader = JobReader(files, "job", [])
        steps = reader.read(Query(streams))["step"].to_pylist()
        assert (steps, reader.count_missing(streams[0])) in (([0, 2], 1), ([0, 1, 2], 0))
