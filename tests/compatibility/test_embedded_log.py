"""Today's workers on an embedded log that the release left undrained."""

import base64
import json
import sqlite3
from contextlib import closing

import pytest
import zstandard

from tests.compatibility import release, training

pytestmark = pytest.mark.slow


def execute(deployment, sql, *parameters):
    path = deployment.folder / "data" / "log" / "ticktrace.sqlite"
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(sql, parameters).fetchall()


def topics_with_unread_records(deployment):
    sql = """
        SELECT DISTINCT topic FROM records LEFT JOIN commits USING (topic, part)
        WHERE records.offset >= coalesce(commits.offset, 0)
        """
    return {topic for (topic,) in execute(deployment, sql)}


def test_records_that_wait_on_raw_halves_and_timeline_are_each_stored_once(local, old):
    training.train(local, release.PYTHON, "stored")
    old.command("serve", "--drain")
    training.train(local, release.PYTHON, "converted")
    old.command("ship", "--drain")
    old.command("process", "convert", "--drain")
    training.train(local, release.PYTHON, "shipped")
    old.command("ship", "--drain")
    assert topics_with_unread_records(local) >= {"raw", "halves", "timeline"}
    assert local.query("SELECT DISTINCT job FROM events") == [{"job": "stored"}]
    assert not list(local.rings.glob("*.ring"))

    local.command("serve", "--drain")
    for job in ("stored", "converted", "shipped"):
        training.assert_stored_whole(local, job)
    assert json.loads(local.command("dead-letters", "list", "--json").stdout) == []


def test_a_dead_letter_of_the_release_is_listed_with_its_record(local, old):
    local.run(old.script("ticktrace.mark('m')"))
    old.command("ship", "--drain")
    damaged = zstandard.compress(b"not Avro")
    execute(local, "UPDATE records SET zstd = ? WHERE topic = 'raw' AND offset = 0", damaged)
    old.command("process", "convert", "--drain")

    (letter,) = json.loads(local.command("dead-letters", "list", "--values").stdout)
    assert base64.b64decode(letter["value"]) == b"not Avro"
    (old_letter,) = old.json("dead-letters", "list", "--values")
    assert old_letter.items() <= letter.items()
