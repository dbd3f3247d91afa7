import json
import sqlite3
from contextlib import closing

import pytest

from tests.frameworks.conftest import TORCH, Framework, inside
from tests.support.deployment import TICKTRACE, scrape
from tests.support.traces import assert_nested, load_trace

pytestmark = pytest.mark.frameworks

UNTIL_TOLD = """
    dist.init_process_group("gloo")
    model, optimizer = make()
    model, loader = DDP(model), batches(7, num_workers=1, persistent_workers=True)
    while True:
        for batch in loader:
            train(model, optimizer, batch)
            time.sleep(0.05)
        dist.broadcast(stop := torch.tensor(os.path.exists("stop")), 0)
        if stop: break
    """
OPERATORS = {
    "forward": "aten::linear",
    "backward": "AddmmBackward0",
    "optimizer": "aten::add_",
    "data": "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",
}


def test_a_capture_on_kafka_has_the_ranks_and_steps_asked_for_and_operators_in_their_phases(
    on_kafka, perfetto
):
    pytorch = Framework(on_kafka, "pytorch", TORCH)
    on_kafka.command("topics", "create", "--partitions", "2")
    serve = on_kafka.worker("serve", "--ring-dir", on_kafka.folder / "none")
    job = on_kafka.start([*TICKTRACE, "run", "--job=j", "--", *pytorch.command(UNTIL_TOLD, 3)])
    while not on_kafka.jobs():
        assert job.poll() is None, job.log.read_text()

    asked = "capture", "--job=j", "--ranks=0,2", "--record-shapes"
    told = on_kafka.command(*asked, "--steps=9", "-o", "t.json", "--export-type=text,db").stderr
    first = int(told.rpartition("for steps ")[2].partition("-")[0])
    on_kafka.command(*asked, "--steps=2", "--with-stack", "-o", "t.pftrace")
    (on_kafka.folder / "stop").touch()
    assert job.wait() == 0
    assert "ticktrace: " not in job.log.read_text()
    assert len(on_kafka.jobs("--all")) == 1

    trace = load_trace(on_kafka.folder / "t.json")
    assert_nested(trace)
    ranks = {e["pid"]: e["args"]["name"].split()[1] for e in trace.phase("M", "process_name")}
    assert set(ranks.values()) == {"0", "2"}
    wanted = {(rank, step) for rank in "02" for step in range(first, first + 9)}
    for phase, name in {"step": "step", **OPERATORS}.items():
        operators, phases = trace.phase("X", name), trace.phase("X", phase)
        assert {(ranks[e["pid"]], e["args"]["step"]) for e in operators} == wanted
        for e in operators if name != "aten::add_" else operators[-1:]:
            assert any(
                (p["pid"], p["tid"], p["args"]["step"]) == (e["pid"], e["tid"], e["args"]["step"])
                and p["ts"] <= e["ts"] <= e["ts"] + e["dur"] <= p["ts"] + p["dur"]
                for p in phases
            ), e
    assert trace.phase("X", "aten::linear")[0]["args"]["Input Dims"][0] == [4, 8]
    with closing(sqlite3.connect(on_kafka.folder / "t.db")) as database:
        sql = "SELECT count(*) FROM events WHERE name = 'aten::linear'"
        assert database.execute(sql).fetchone() == (2 * len(wanted),)

    parents, stacks = perfetto.query(
        on_kafka.folder / "t.pftrace",
        "select count(*) n from slice s where name = 'aten::linear'"
        " and exists (select 1 from ancestor_slice(s.id) where name = 'forward')",
        "select count(*) > 0 some from slice where category = 'python_function'",
    )
    assert (parents, stacks) == ([{"n": 2 * 2 * 2}], [{"some": 1}])
    assert not [s for s in scrape(serve.url) if "aten" in s.labels.get("name", "")]


def test_profile_follows_its_schedule_and_writes_both_kinds_of_file(pytorch):
    source = """
        model, optimizer = make()
        plan = ticktrace.schedule(wait=1, warmup=1, active=2, repeat=2, skip_first=1)
        ready = lambda profile: print(*map(os.path.relpath, profile.files))
        with ticktrace.profile(schedule=plan, on_trace_ready=ready, export_type=["text", "db"]):
            for batch in batches(12): train(model, optimizer, batch)
        """
    folders = [f"data/rank0_start{first}_stop{first + 1}" for first in (3, 7)]
    printed = pytorch.trace(source).stdout.splitlines()
    assert printed == [f"{folder}/trace_view.json {folder}/trace.db" for folder in folders]
    operators = pytorch.spans(where="name = 'aten::linear'")
    assert [operator["step"] for operator in operators] == [3, 3, 4, 4, 7, 7, 8, 8]
    forwards = {span["step"]: span for span in pytorch.spans(where="name = 'forward'")}
    assert list(forwards) == list(range(12))
    assert all(inside(operator, forwards[operator["step"]]) for operator in operators)

    folder = pytorch.deployment.folder / folders[1]
    trace = load_trace(folder / "trace_view.json")
    for name, stored in (("aten::linear", operators[4]), ("forward", forwards[7])):
        assert abs(trace.ns(trace.phase("X", name)[0]) - stored["start_ns"]) < 50_000
    with closing(sqlite3.connect(folder / "trace.db")) as database:
        sql = "SELECT step FROM events WHERE name IN ('step', 'aten::tanh') ORDER BY start_ns"
        assert database.execute(sql).fetchall() == [(7,), (7,), (8,), (8,)]


def test_a_token_range_records_those_forward_passes(pytorch):
    source = """
        model = nn.Linear(8, 8).eval()
        with torch.no_grad(), ticktrace.profile(token_range=[2, 3], record_shapes=True):
            for token in range(6): model(torch.ones(token, 8))
        """
    pytorch.trace(source)
    operators = pytorch.spans(where="name = 'aten::linear'")
    assert [json.loads(o["args"])["Input Dims"][0][0] for o in operators] == [2, 3]


def test_a_server_without_steps_gives_tokens_on_request(pytorch):
    source = """
        model = nn.Linear(8, 8).eval()
        while not os.path.exists("stop"):
            with torch.no_grad(): model(torch.ones(8)); time.sleep(0.05)
        """
    deployment = pytorch.deployment
    job = deployment.start([*TICKTRACE, "run", "--job=j", "--", *pytorch.command(source)])
    while not deployment.jobs():
        assert job.poll() is None, job.log.read_text()
    deployment.command("capture", "--job=j", "--token-range=1-3", "-o", "t.json")
    (deployment.folder / "stop").touch()
    names = load_trace(deployment.folder / "t.json").names()
    assert (names.count("aten::linear"), names.count("evaluation"), job.wait()) == (3, 3, 0)


def test_the_scripts_own_profiler_comes_first(pytorch):
    source = """
        model, optimizer = make()
        ours = ticktrace.profile()
        with torch.profiler.profile() as theirs:
            with ticktrace.profile(): train(model, optimizer, torch.ones(8))
        ours.stop()
        print(sum(event.name == "aten::linear" for event in theirs.events()))
        """
    done = pytorch.trace(source, warnings=1)
    assert (done.stdout, "its own profiler" in done.stderr) == ("2\n", True)
    assert pytorch.deployment.count("name LIKE 'aten%'") == 0


def test_a_range_that_outlives_a_cycle_does_not_write_into_freed_memory(pytorch):
    source = """
        model, optimizer = make()
        with ticktrace.profile(schedule=ticktrace.schedule(wait=0, active=1)):
            with torch.profiler.record_function("epoch"):
                for _ in range(6): optimizer.step(lambda: model(torch.ones(8)).backward())
        """
    pytorch.trace(source, MALLOC_MMAP_THRESHOLD_="65536")  # Freed events are then unmapped.
    steps = [span["step"] for span in pytorch.spans(where="name = 'aten::tanh'")]
    assert steps == list(range(6))


def test_names_with_quotes_survive_a_capture_its_file_and_pytorchs_own_profile(pytorch):
    names = ['say "hi"', '{"a": "b", "c": "d"}', '3.5" disk']
    source = f"""
        def work():
            for name in {names}:
                with torch.profiler.record_function(name): torch.ones(4).sum()
        with ticktrace.profile() as ours: work()
        with torch.profiler.profile() as theirs: work()
        theirs.export_chrome_trace("theirs.json")
        os.rename(ours.files[0], "ours.json")
        """
    pytorch.trace(source)
    deployment = pytorch.deployment
    deployment.command("import", "--job=theirs", "theirs.json")
    traces = [deployment.export(job) for job in ("train", "theirs")]
    for trace in (*traces, load_trace(deployment.folder / "ours.json")):
        assert set(names) <= set(trace.names())
