"""Attempts, restarts and epochs, of real processes, as the commands show them."""

import json
import re
import shlex
from itertools import product

import pytest

from tests.reports.test_report import report
from tests.support.deployment import TICKTRACE, eventually, scrape, total
from tests.web.test_web import Server
from ticktrace_schemas.rows import HINTS

# Its arguments are a JSON object.
TRAINING = """
    import json, multiprocessing, os, sys, time
    plan = {"ranks": 2, "steps": 40, "epoch": 10**6, "ms": 3} | json.loads(sys.argv[1])

    def train(rank, meeting):
        sys.stderr = open(os.devnull, "w")  # A rank's death breaks the barrier for the others.
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(plan["ranks"])}
        for done in range(plan["steps"]):
            with ticktrace.step(done % plan["epoch"]):
                with ticktrace.span("forward"):
                    is_slow = rank == plan.get("slow") and done >= plan.get("from", 0)
                    time.sleep(plan["ms"] / 1000 + 0.03 * is_slow)
                    if [rank, done] == plan.get("kill"):
                        meeting.abort()
                        os.kill(os.getpid(), 9)
                    if [rank, done] == plan.get("stuck"):
                        time.sleep(100)
                with ticktrace.collective("all_reduce"):
                    meeting.wait()

    meeting = multiprocessing.Barrier(plan["ranks"])
    ranks = [multiprocessing.Process(target=train, args=(n, meeting)) for n in range(plan["ranks"])]
    for rank in ranks:
        rank.start()
    """


def training(deployment, **plan):
    if not hasattr(deployment, "training"):
        deployment.training = deployment.script(TRAINING)
    return [*deployment.training, json.dumps(plan)]


def kinds(found, *wanted):
    return [(each["kind"], each["ranks"]) for each in found["findings"] if each["kind"] in wanted]


def suggested_attempts(errors):
    commands = re.findall(r"^For its \w+: (.*)", errors, re.MULTILINE)
    return [
        dict(w.split("=", 1) for w in shlex.split(c) if "=" in w)["--attempt"] for c in commands
    ]


def test_a_run_reports_on_its_own_attempt_though_another_has_started_since(local):
    wait = f"{shlex.join(training(local, slow=1))}; echo trained; read line"
    first = local.start([*TICKTRACE, "run", "--", "sh", "-c", wait])
    assert first.stdout.readline() == "trained\n"
    second = local.command("run", "--", *training(local, ranks=3))
    first.stdin.close()
    first.wait()
    names = [row["attempt"] for row in local.jobs("--all")]
    assert "straggler: rank 1" in (own := first.log.read_text())
    assert suggested_attempts(own) + suggested_attempts(second.stderr) == names


@pytest.mark.slow
def test_a_second_training_in_one_run_is_an_attempt_that_tells_of_the_firsts_death(local):
    both = [training(local, ranks=3, kill=[2, 25]), training(local)]
    done = local.command("run", "--", "sh", "-c", "; ".join(map(shlex.join, both)))
    first, second = local.jobs("--all")
    assert (first["state"], first["ranks"], second["ranks"]) == ("dead", 3, 2)
    assert suggested_attempts(done.stderr) == [first["attempt"], second["attempt"]]
    assert "WARNING restart" in done.stderr

    (restart,) = (f for f in report(local, "train")["findings"] if f["kind"] == "restart")
    assert (restart["ranks"], restart["steps"]) == ([2], [25, 25])
    assert f"--attempt={first['attempt']} " in restart["export"]
    assert kinds(report(local, "train", "--attempt", first["attempt"]), "dead") == [("dead", [2])]
    local.command("report", "--job=train", "--fail-on=warning", code=1)
    assert "restart: an earlier attempt" in local.command("top", "--once").stdout
    assert b"rank 2 was killed" in Server(local).ask("report", job="train").body

    local.command("run", "--", *training(local))
    assert kinds(report(local, "train"), "restart") == []


@pytest.mark.parametrize("launcher", [{"SLURM_JOB_ID": "8", "SLURM_STEP_ID": "0"}, {}])
def test_ranks_that_have_a_run_each_are_one_attempt_whose_flows_pair(local, launcher):
    command = local.script("""
        import os, pathlib, time
        rank = int(os.environ["RANK"])
        for step in ticktrace.steps(range(3)):
            pathlib.Path(f"{rank}").touch()
            while not os.path.exists(f"{1 - rank}"):
                time.sleep(0.01)
            (ticktrace.flow_end if rank else ticktrace.flow_start)(step)
        """)
    run = [*TICKTRACE, "run", "--", *command]
    ranks = [local.start(run, RANK=str(rank), WORLD_SIZE="2", **launcher) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    (row,) = local.jobs("--all")
    assert (row["ranks"], local.count("kind = 'flow'")) == (2, 3)


def without_hints(deployment):
    """Makes the store what it would be had its producers sent none."""
    for path in deployment.store.glob("streams/*/*.json"):
        content = json.loads(path.read_text())
        for stream, hint in product(content["streams"], [*HINTS.names, "logged_ns"]):
            del stream[hint]
        path.write_text(json.dumps(content))


def test_two_tries_in_one_allocation_are_not_compared_also_in_a_store_without_hints(local):
    tries = [training(local, ranks=4, ms=1, kill=[3, 30]), training(local, ms=20)]
    script = "; ".join(map(shlex.join, tries))
    local.command("run", "--", "sh", "-c", script, SLURM_JOB_ID="5")
    for _ in range(2):
        assert [(row["attempt"], row["ranks"]) for row in local.jobs("--all")] == [
            ("5", 4),
            ("5#2", 2),
        ]
        found = report(local, "train")
        assert (kinds(found, "restart"), len(found["by_rank"])) == ([("restart", [3])], 2)
        if '"launch"' in next(local.store.glob("streams/*/*.json")).read_text():
            without_hints(local)


def test_epochs_are_different_steps_and_the_suggested_export_has_one_of_them(local):
    # It begins inside the epoch: on a busy machine, a step before it can be as late by chance.
    local.command("run", "--", *training(local, steps=120, epoch=30, slow=1, **{"from": 95}))
    found = report(local, "train")
    finding = found["findings"][0]
    assert (found["steps"], finding["ranks"], finding["evidence"]["pass"]) == (120, [1], 4)
    assert found["blind_spots"] == []
    local.command(*shlex.split(finding["export"])[1:-1], "t.json")
    events = json.loads((local.folder / "t.json").read_text())["traceEvents"]
    assert sum(event["name"] == "step" for event in events) == 20

    last = report(local, "train", "--last=25")
    assert (last["steps"], last["step_range"]) == (25, [5, 29])
    assert last["by_rank"][1]["mean_ms"]["forward"] > 30
    assert report(local, "train", "--steps=0-4")["steps"] == 20


@pytest.mark.slow
def test_two_people_who_run_one_script_do_not_hide_each_others_hang(on_kafka):
    on_kafka.command("topics", "create")
    server = on_kafka.worker("serve")
    plans = {"a": {"stuck": [1, 5]}, "b": {"steps": 10**4, "ms": 50}}
    runs = {}
    for host, plan in plans.items():
        variables = {"TICKTRACE_HOST": host, "TICKTRACE_RING_DIR": str(on_kafka.folder / host)}
        stop = f"setsid {shlex.join(training(on_kafka, **plan))} & read line; kill -9 -$!"
        runs[host] = on_kafka.start([*TICKTRACE, "run", "--", "sh", "-c", stop], **variables)
        eventually(lambda: len(on_kafka.jobs("--all")) == len(runs))
    try:
        hang = {"kind": "hang", "rank": "1", "host": "a"}
        eventually(lambda: total(scrape(server.url), "ticktrace_finding", **hang))
        first, second = (row["attempt"] for row in on_kafka.jobs())
        assert kinds(report(on_kafka, "train", "--attempt", first), "hang") == [("hang", [1])]
        assert f"hang of train, attempt {first}: rank 1" in on_kafka.command("top").stdout
        latest = on_kafka.command("report", "--job=train")
        assert (f"attempt {second}" in latest.stdout, repr(first) in latest.stderr) == (True, True)
    finally:
        for run in runs.values():
            run.stdin.close()
            run.wait()
    assert suggested_attempts(runs["a"].log.read_text()) == [first, first]
