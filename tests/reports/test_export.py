from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.support.batches import event, raw
from tests.support.deployment import Deployment
from ticktrace_schemas import codec
from ticktrace_schemas.errors import BadInput
from ticktrace_schemas.rows import EventFlag, StreamRole
from ticktrace_schemas.topics import Topic
from ticktrace_settings import notation
from ticktrace_transport.log import LogEntry

SECOND = 10**9
ORIGIN = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp()) * SECOND


def publish(deployment, *batches):
    with closing(deployment.settings.open_log()) as log:
        log.append([LogEntry(Topic.RAW, 0, v) for b in batches for v in codec.encode(Topic.RAW, b)])


def one_rank(rank):
    """Step n is second 10n to 10n+9. Its batch is made by a loader in the step before."""
    trainer, loader = [], []
    for n in range(1, 6):
        at, flow = 10 * n * SECOND, {"key": str(n), "flags": EventFlag.RANK_SCOPE}
        trainer += [
            event("step", at, at + 9 * SECOND, step=n),
            event("all_reduce", at + 5, at + 8, step=n, tid=2),
            event("batch", at + 1, kind="flow_end", payload=n - 1, step=n, **flow),
        ]
        loader += [event("load", at - 9, at - 2), event("batch", at - 3, kind="flow_start", **flow)]
    about = {"rank": rank, "origin_ns": ORIGIN}
    return raw(*trainer, stream=10 + rank, role=StreamRole.TRAINER, **about), raw(
        *loader, stream=20 + rank, **about
    )


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with closing(Deployment(tmp_path_factory.mktemp("export"))) as deployment:
        publish(deployment, *(batch for rank in range(3) for batch in one_rank(rank)))
        deployment.command("serve", "--drain")
        yield deployment


@pytest.mark.parametrize(
    ("arguments", "steps", "collectives", "loads", "flows"),
    [
        ("--no-align", 15, 15, 15, 15),
        ("--ranks 0,2", 10, 10, 10, 10),
        ("--ranks 1-1 --steps 2-3", 2, 2, 2, 2),
        ("--steps 1,5 --name step", 6, 0, 0, 0),
        ("--since 2026-01-01T00:00:49Z", 6, 3, 3, 3),
        ("--until 2026-01-01T01:00:10+01:00", 3, 0, 3, 0),
        ("--thread 2", 0, 15, 0, 0),
        ("--thread thread-1 --name load --name *tch", 0, 0, 15, 15),
        ("--ranks 7", 0, 0, 0, 0),
    ],
)
def test_export_selects(stored, arguments, steps, collectives, loads, flows):
    trace = stored.export("job", *arguments.split())
    found = [len(trace.phase("X", name)) for name in ("step", "all_reduce", "load")]
    assert [*found, len(trace.phase("s"))] == [steps, collectives, loads, flows]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--job nope -o t.json", 2, "there is no job 'nope'"),
        ("--job job --attempt 9 -o t.json", 2, "no attempt '9'; its latest are '#1'"),
        ("--job job -o t.txt", 2, "t.txt: expected a name that ends in .json"),
        ("--job job --ranks 3-1 -o t.json", 2, "--ranks has '3-1'"),
        ("--job job --since yesterday -o t.json", 2, "--since is 'yesterday'"),
        ("--job job --brokers http://x -o t.json", 2, "broker is 'http://x'"),
        ("--job job -o /dev/null/t.json", 1, "cannot write /dev/null/t.json"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(stored, arguments, code, message):
    assert message in stored.command("export", *arguments.split(), code=code).stderr
    assert not list(stored.folder.glob("t.*"))


@pytest.mark.slow
def test_a_view_joins_the_store_and_the_tail_and_warns_of_lag_and_loss(local):
    publish(local, raw(event("stored")))
    local.command("serve", "--drain")
    publish(local, raw(event("stored"), event("in the tail")), raw(event("after a gap"), first=5))
    local.command("process", "convert", "--drain")
    publish(local, raw(event("waiting"), first=6))
    errors = local.command("export", "--job", "job", "-o", "t.json.gz").stderr
    assert "convert lags by 1 records" in errors
    assert "3 events were lost" in errors
    assert local.export("job").names() == ["after a gap", "in the tail", "stored"]


def test_times_are_exact_and_ages_count_back_from_now(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: ORIGIN)
    assert notation.time_ns("--since", "2026-01-01t00:00:00.000000001z") == ORIGIN + 1
    assert notation.time_ns("--since", "1h1.5m250ms") == ORIGIN - 3_690_250_000_000
    for wrong in ("2026-01-01T00:00:00", "2026-13-01T00:00:00Z", "10", ""):
        with pytest.raises(BadInput, match="expected a time"):
            notation.time_ns("--since", wrong)
