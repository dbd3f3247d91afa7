"""Today's commands on a store that the release wrote."""

import json
import shutil
import sys
from collections import Counter
from contextlib import closing

import pytest

from tests.compatibility import release, training
from tests.compatibility.changelog import assert_none_lost
from tests.support.deployment import Deployment
from tests.support.stores import age

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old_store(tmp_path_factory):
    with closing(Deployment(tmp_path_factory.mktemp("old"))) as deployment:
        training.train(deployment, release.PYTHON, "old", TICKTRACE_SHIPPER="external")
        release.Release(deployment).command("serve", "--drain")
        return deployment.store


@pytest.fixture
def upgraded(local, old_store):
    """It has the store but not the log, whose tail the commands would read too."""
    shutil.copytree(old_store, local.store)
    return local


def test_jobs_counts_every_event_of_an_old_store(upgraded):
    training.assert_stored_whole(upgraded, "old")


def test_report_has_every_rank_and_step_of_an_old_store_with_its_times(upgraded):
    report = json.loads(upgraded.command("report", "--job=old", "--json").stdout)
    assert (report["ranks"], report["steps"], report["step_range"]) == (2, 5, [0, 4])
    by_rank = [(row["rank"], row["host"], row["steps"]) for row in report["by_rank"]]
    assert by_rank == [(0, "host-0", 5), (1, "host-1", 5)]
    assert all(row["mean_ms"]["step"] > 0 for row in report["by_rank"])


def test_export_has_every_event_of_an_old_store_at_its_time(upgraded):
    trace = upgraded.export("old", "--no-align")
    spans = Counter((e["name"], trace.ns(e), int(e["dur"] * 1000)) for e in trace.phase("X"))
    rows = upgraded.query("SELECT name, start_ns, duration_ns FROM events WHERE kind = 'span'")
    assert spans == Counter(tuple(row.values()) for row in rows)
    assert spans.total() == 42
    assert trace.names("i") == ["batch"] * 10 + ["weights"] * 10
    assert trace.names("C") == ["loss"] * 10
    assert trace.names("s") == trace.names("f") == ["gradient"] * 5


def test_todays_sink_adds_to_an_old_store_in_columns_of_the_same_names_and_types(upgraded):
    training.train(upgraded, sys.executable, "new", TICKTRACE_SHIPPER="external")
    upgraded.command("serve", "--drain")

    def column_types(job):
        rows = upgraded.query(f"DESCRIBE FROM '{upgraded.store}/events/{job}/*.parquet'")
        return {row["column_name"]: row["column_type"] for row in rows}

    old_types = column_types("old")
    new_types = column_types("new")
    documented = release.table(release.page("schemas"), "Column", "Meaning")
    assert {name for names, _ in documented for name in release.code_spans(names)} == set(old_types)
    assert_none_lost(name for name in old_types if new_types.get(name) != old_types[name])
    training.assert_stored_whole(upgraded, "old")
    training.assert_stored_whole(upgraded, "new")


def test_todays_sink_goes_on_with_a_job_of_an_old_store_and_stores_no_event_twice(local, old):
    training.train(local, release.PYTHON, "old")
    shutil.copytree(local.rings, local.folder / "rings again")
    old.command("serve", "--drain")
    shutil.copytree(local.folder / "rings again", local.rings, dirs_exist_ok=True)
    identity = {"TICKTRACE_JOB": "old", "TICKTRACE_ATTEMPT": "second"}
    local.run(local.script("ticktrace.mark('upgraded')"), **identity)
    local.command("serve", "--drain")
    counts = local.query("SELECT attempt, count(*) AS n FROM events GROUP BY ALL ORDER BY ALL")
    assert counts == [
        {"attempt": "first", "n": len(training.expected_rows())},
        {"attempt": "second", "n": 1},
    ]


def test_an_old_store_is_merged_whole_and_what_the_release_has_expired_is_not_missing(local, old):
    for attempt in range(1, 10):
        (local.folder / "t.json").write_text(f'[{{"ph":"X","name":"a","ts":{attempt},"dur":1}}]')
        old.command("import", "--job=old", f"--attempt={attempt}", "t.json")
    age(local.store, "0000-00000001.parquet")
    old.command("sink", "traces", "--drain", "--retention=1d")
    query = "SELECT attempt, start_ns FROM events ORDER BY ALL"
    before = local.query(query)

    local.command("compact")
    assert (local.store / "events/old/0000-00000005-00000008.parquet").exists()
    assert (local.query(query), len(before)) == (before, 8)
    assert [row["missing"] for row in local.jobs("--all")] == [0] * 9
    assert local.export("old", "--attempt=6").names("X") == ["a"]
