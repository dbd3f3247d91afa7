import json
import os
import pty
import select
import shlex
import signal
import subprocess
from html.parser import HTMLParser

import pytest

from tests.support.deployment import TICKTRACE, eventually
from tests.support.timelines import Timeline
from tests.support.traces import load_trace

JOB = "<script>\"a\x1b[31m' b"


def import_timeline(deployment, timeline, job="train", clock=lambda rank, us: us):
    for rank, events in timeline.events.items():
        spans = [
            {
                **{"ph": "X", "name": e["name"], "cat": e.get("category", ""), "pid": 1, "tid": 1},
                "ts": (start := clock(rank, e["start"] / 1000)),
                "dur": clock(rank, e["payload"] / 1000) - start,
                "args": json.loads(e.get("args", "{}")) | {"step": e["step"]},
            }
            for e in events
        ]
        about = {"host_name": f"<b>{rank}", "baseTimeNanoseconds": 1_800_000_000 * 10**9}
        (deployment.folder / f"rank-{rank}.json").write_text(
            json.dumps(about | {"traceEvents": spans})
        )
    deployment.command("import", "--job", job, *deployment.folder.glob("rank-*.json"))


def report(deployment, job, *arguments):
    return json.loads(deployment.command("report", "--job", job, "--json", *arguments).stdout)


@pytest.fixture
def slow_job(local):
    late = lambda step, rank: {"data": 15} if rank == 2 and step >= 30 else {}  # noqa: E731
    whole = Timeline().train(60, late)
    for steps in (
        range(40, 60),
        range(40),
    ):  # so that the store has them in two files, out of order
        part = Timeline()
        part.events |= {r: [e for e in es if e["step"] in steps] for r, es in whole.events.items()}
        import_timeline(local, part, JOB)
    return local


def test_the_report_has_its_contract_and_its_export_command_shows_the_finding(slow_job):
    found = report(slow_job, JOB)
    (finding,) = found["findings"]
    assert (found["job"], found["ranks"], found["steps"]) == (JOB, 4, 60)
    expected = {"kind": "straggler", "severity": "warning", "ranks": [2], "hosts": ["<b>2"]}
    expected |= {"steps": [30, 59], "phase": "data", "since": "2027-01-15T08:00:03Z"}
    assert {key: finding[key] for key in expected} == expected
    assert (finding["evidence"]["late_ms"], "workers" in finding["advice"]) == (15, True)
    slow_job.command(*shlex.split(finding["export"])[1:-1], "t.json")
    waits = load_trace(slow_job.folder / "t.json").phase("X", "data")
    assert sorted(wait["dur"] for wait in waits) == [1000] * 10 + [16_000] * 10

    assert report(slow_job, JOB, "--steps=0-29")["findings"] == []
    assert report(slow_job, JOB, "--last=25")["findings"][0]["steps"] == [35, 59]
    text = slow_job.command("report", "--job", JOB, "--fail-on=warning", code=1).stdout
    assert "WARNING straggler: rank 2 has been 13% late since step 30: its data loader" in text
    assert "\x1b" not in text
    slow_job.command("report", "--job", JOB, "--fail-on=critical")
    assert "no job 'other'" in slow_job.command("report", "--job=other", code=2).stderr


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_chromium_shows_the_page_with_names_as_text_and_it_needs_nothing_else(slow_job, browser):
    slow_job.command("report", "--job", JOB, "--html", "report.html")
    with browser.new_page() as tab:
        tab.goto((slow_job.folder / "report.html").as_uri())
        page = Page(tab.content())
    assert "<script>\"a\\x1b[31m' b" in page.text
    assert [
        t for t, a in page.tags if t == "script" or "src" in a or "//" in a.get("href", "")
    ] == []
    hot = [a["title"] for _, a in page.tags if a.get("class") == "l3" and "title" in a]
    assert hot == [f"rank 2, step {step}: 13% late" for step in range(30, 60)]
    assert sum(a.get("title", "").startswith("backward: 60.0 ms") for _, a in page.tags) == 4


def test_export_aligns_hosts_within_the_bound_that_it_states(local):
    offsets, rates = [0, 10e6, -10e6, 3e3], [1, 1 + 2e-4, 1 - 1e-4, 1]
    timeline = Timeline().train(100, lambda step, rank: {"forward": 3 * (step % 4 == rank)})
    import_timeline(local, timeline, clock=lambda rank, us: 20e6 + offsets[rank] + us * rates[rank])

    def spread(trace):
        ends = {}
        for step in trace.phase("X", "step"):
            ends.setdefault(step["args"]["step"], []).append(trace.ns(step))
        return max(max(each) - min(each) for each in ends.values())

    assert spread(local.export("train", "--no-align")) > 20e9
    trace = local.export("train", "--name=step")
    marks = sorted(
        (m["args"] for m in trace.phase("i", "clock alignment")), key=lambda m: m["offset_ns"]
    )
    assert [round(mark["offset_ns"] / 1e6) for mark in marks] == [-10_000, 0, 3, 10_000]
    assert [round(mark["drift_ppm"]) for mark in marks] == [-100, 0, 0, 200]
    assert spread(trace) < 10_000 < max(mark["error_bound_ns"] for mark in marks) < 10e6


VALUES = """
    import os, sys, time, numpy as np
    fault = sys.argv[1]
    for rank in range(3):
        if not os.fork():
            ticktrace.init(rank=rank)
            for step in ticktrace.steps(range(5)):
                with ticktrace.span("forward"): time.sleep(0.03 if fault == "nan" else 0.001)
                loss, weights = np.ones(4) * rank, np.arange(4.0)
                if fault == "nan" and step == 3 and rank == 2: loss[1] = np.nan
                if fault == "nan" and step >= 3: weights[0] = np.nan
                if fault == "swap" and step >= 2 and rank == 1: weights = weights[::-1]
                ticktrace.probe("loss", loss)
                ticktrace.probe("model", {"w": weights}, checksum=True, replicated=True)
            sys.exit()
    for rank in range(3): os.wait()
    """


@pytest.mark.slow
def test_the_first_wrong_value_is_found_within_a_job_and_between_two(local):
    def values(job):
        findings = report(local, job)["findings"]
        return [
            (f["kind"], f["ranks"], f["steps"][0], f["evidence"]["name"])
            for f in findings
            if "name" in f["evidence"]
        ]

    for job, fault in (("good", "none"), ("good", "none"), ("nan", "nan"), ("swap", "swap")):
        ending = local.command("run", "--job", job, "--", *local.script(VALUES), fault).stderr
    assert "CRITICAL divergence: `model.w` on rank 1 differs" in ending
    assert values("good") == []
    assert values("nan") == [("non_finite", [2], 3, "loss")]
    assert values("swap") == [("divergence", [1], 2, "model.w")]

    assert "All 30 probes that both have agree." in local.command("compare", "good", "good").stdout
    assert "`model.w` on rank 1 in step 2" in local.command("compare", "good", "swap").stdout
    assert "agree" in local.command("compare", "good", "swap", "--rtol=0.01").stdout
    compared = json.loads(local.command("compare", "good", "nan", "--json").stdout)
    first = compared["probes"]["first"]
    assert (first["step"], first["rank"], first["name"], first["b"]["max"]) == (3, 2, "loss", "NaN")
    assert compared["b"]["median_ms"]["forward"] >= 30


def test_the_table_says_when_its_means_leave_the_first_step_out(slow_job):
    def heading(*flags):
        return slow_job.command("report", "--job", JOB, *flags).stdout.splitlines()[2]

    assert heading() == "Mean time in a step, of steps 0-59 without the first:"
    assert heading("--steps=10-20") == "Mean time in a step, of steps 10-20:"


def test_collections_are_traced_without_a_framework(local):
    script = local.script("""
        import gc
        kept = [[] for _ in range(1_000_000)]
        for step in ticktrace.steps(range(25)): gc.collect()
        """)
    assert (
        "CRITICAL gc_pauses" in local.command("run", "--", *script, TICKTRACE_HOOKS_OFF="").stderr
    )


@pytest.mark.slow
def test_top_draws_a_running_job_in_a_terminal_and_ends_at_ctrl_c(local):
    script = local.script("""
        import sys
        for step in ticktrace.steps(range(3)): ticktrace.probe("[red]loss", float("nan"))
        with ticktrace.step(), ticktrace.span("forward"): sys.stdin.read()
        """)
    assert "there is no log" in local.command("top", code=2).stderr
    local.start([*TICKTRACE, "run", "--job=j", "--", *script])
    eventually(local.jobs)
    ours, theirs = pty.openpty()
    variables = local.environment | {"TERM": "xterm", "COLUMNS": "150"}
    with subprocess.Popen([*TICKTRACE, "top"], env=variables, stdout=theirs) as top:
        shown = bytearray()

        def has_drawn():
            while select.select([ours], [], [], 0.1)[0]:
                shown.extend(os.read(ours, 65536))
            return b"`[red]loss` is the first" in shown and b"forward for" in shown

        try:
            eventually(has_drawn)
        finally:
            top.send_signal(signal.SIGINT)
    os.close(ours), os.close(theirs)
    assert top.returncode == 0
    assert "CRITICAL non_finite" in local.command("top", "--job=j").stdout
