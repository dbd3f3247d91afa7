"""Four ranks have made five steps of 100 ms, and then the job has stopped, for one first cause."""

import json

import pytest

from tests.support.timelines import MS, Timeline, arguments, collective, opened, span
from ticktrace_schemas.rows import EventFlag

ONE_NS = 1e-6  # by which two conversions of one tick may differ
TIMEOUT = {"type": "RuntimeError", "stack": ["main (train.py:9)"], "kind": "timeout"}
LOST_PEER = TIMEOUT | {"kind": "connection"}
OWN_FAULT = {"type": "KeyError", "message": "'shard'", "stack": ["load (data.py:3)"]}


def observed(name, ms, **args):
    return opened(name, ms, 5, json.dumps(args), "ticktrace", flags=EventFlag.RANGE)


class Stopped:
    """Each rank is given the span that it stands in from 596 ms, and then its end."""

    def __init__(self, ranks=4):
        self.timeline = Timeline(ranks).train(5)
        self.heartbeats = {}

    def ends(self, ranks, inside, ms, state, *observations):
        for rank in ranks:
            flags = EventFlag.UNFINISHED if state == "dead" else 0
            for each in (inside, span("step", 500, ms, 5)):
                end = {"payload": round(ms * MS), "flags": flags}
                self.timeline.events[rank].append(each | end)
            self.heartbeats[rank] = {
                "state": state,
                "seen_ns": round(ms * MS),
                "open_spans": list(observations),
            }
        return self

    def raises(self, ranks, inside, ms, exception):
        return self.ends(ranks, inside, ms, "failed", end(ms, exception=exception))

    def is_signalled(self, ranks, inside, ms, signal, **more):
        return self.ends(ranks, inside, ms, "dead", end(ms + ONE_NS, signal=signal, **more))

    def handles_sigterm(self, ranks, inside, ms):
        caught = observed("caught signal", ms, signal="SIGTERM")
        return self.ends(ranks, inside, ms + 5, "finished", caught, end(ms + 5, exit_code=0))

    def stays(self, ranks, inside, ms, *observations):
        still_open = opened(inside["name"], 596, 5, inside.get("args", ""))
        for rank in ranks:
            spans = [opened("step", 500, 5), still_open, *observations]
            self.heartbeats[rank] = {"state": "running", "seen_ns": ms * MS, "open_spans": spans}
        return self

    def finding(self, silence=None):
        (found,) = self.timeline.findings(self.heartbeats, silence)
        return found

    def verdict(self, silence=None):
        found = self.finding(silence)
        return found.kind, found.cause, found.ranks


def end(ms, **args):
    return observed("process end", ms, **args)


def call(name="all_reduce", seq=5, group="world", ranks=None, **more):
    return collective(596, 596, 5, seq, name) | {"args": arguments(seq, group, ranks, **more)}


def within(name):
    return span(name, 596, 596, 5)


def ended(ending, waiting, culprit):
    """A hang of a minute, in which ranks wait in these calls, and rank 3 stands in this span."""
    job = Stopped()
    for rank, inside in enumerate([*waiting, culprit]):
        if ending == "live":
            job.stays([rank], inside, 60_000)
        elif ending == "timeout" and rank < 2:
            job.raises([rank], inside, 60_000 + rank, TIMEOUT if rank == 0 else LOST_PEER)
        elif ending == "timeout":
            job.is_signalled([rank], inside, 60_500, "SIGTERM", from_parent=True)
        elif ending.endswith("one by one") and rank > 0:  # Its call fails before the signal comes.
            job.ends([rank], inside, 60_010, "failed", end(60_020, signal=ending.split()[0]))
            job.heartbeats[rank] |= {"state": "dead", "seen_ns": 60_020 * MS}
        elif ending == "handled":
            job.handles_sigterm([rank], inside, 60_000)
        else:
            job.is_signalled([rank], inside, 60_000, ending.split()[0])
    return job


def pair(name, sender, receiver):
    return call(name, 0, f"world {sender}>{receiver}", sorted([sender, receiver]))


@pytest.mark.parametrize(
    "ending",
    [
        *("live", "timeout", "SIGTERM", "handled", "SIGKILL", "SIGABRT"),
        *("SIGTERM one by one", "SIGKILL one by one"),
    ],
)
@pytest.mark.parametrize(
    ("waiting", "culprit", "cause", "ranks"),
    [
        ([call()] * 3, within("forward"), "stuck_in_code", [3]),
        ([call()] * 3, within("data"), "loader_stuck", [3]),
        ([pair("recv", n + 1, n) for n in range(3)], within("forward"), "stuck_in_code", [3]),
        ([call("barrier")] * 3, call("broadcast"), "collective_mismatch", [3]),
        ([call("barrier")] * 2 + [call("broadcast")], call("broadcast"), "collective_mismatch", []),
        ([pair("send", n, n + 1) for n in range(3)], pair("send", 3, 0), "deadlock", []),
        ([call()] * 3, call(), "network", []),
    ],
    ids=["stuck", "loader", "pipeline", "mismatch", "even mismatch", "ring", "all have entered"],
)
def test_the_verdict_is_the_same_however_a_hang_ends(ending, waiting, culprit, cause, ranks):
    if ending == "SIGABRT":  # NCCL's watchdog ends those that wait, and the launcher the rest.
        job = ended("SIGABRT", waiting, culprit)
        job.heartbeats[3]["open_spans"] = [end(60_000, signal="SIGTERM", from_parent=True)]
    else:
        job = ended(ending, waiting, culprit)
    assert job.verdict() == ("hang", cause, ranks)


@pytest.mark.parametrize("odd", [{"bytes": 8, "dtype": "float32"}, {"bytes": 4, "dtype": "int32"}])
def test_another_size_or_dtype_is_a_mismatch_with_both_sides(odd):
    usual = {"bytes": 4, "dtype": "float32"}
    found = ended("live", [call(**usual)] * 3, call(**odd)).finding()
    assert found.evidence["sides"] == [
        {"ranks": [3], "operation": "all_reduce", **odd},
        {"ranks": [0, 1, 2], "operation": "all_reduce", **usual},
    ]


def test_sizes_that_may_differ_are_no_mismatch():
    calls = [call("all_to_all", bytes=size, dtype="float32") for size in (4, 4, 4, 8)]
    assert ended("live", calls[:3], calls[3]).verdict() == ("hang", "network", [])


def test_a_checkpoint_is_excused_only_while_the_job_lives():
    saving = [call("barrier")] * 3, within("checkpoint")
    live = ended("live", *saving)
    assert live.timeline.findings(live.heartbeats) == []
    assert ended("timeout", *saving).verdict() == ("hang", "stuck_in_code", [3])


@pytest.mark.parametrize("timeout_ms", [4000, 60_000])
def test_a_rank_that_comes_when_the_others_have_timed_out_is_still_the_cause(timeout_ms):
    job = Stopped().raises([0, 1, 2], call(), timeout_ms, TIMEOUT)
    came_ms = timeout_ms + 3000
    job.timeline.events[3].append(span("forward", 501, came_ms, 5))
    job.raises([3], collective(came_ms, came_ms, 5, 5), came_ms + 1, LOST_PEER)
    assert job.verdict() == ("hang", "stuck_in_code", [3])


def test_ranks_that_time_out_on_the_store_are_not_said_to_be_in_their_last_collective():
    job = Stopped().raises([0, 1, 2], within("optimizer"), 60_000, TIMEOUT)
    found = job.is_signalled([3], within("forward"), 60_500, "SIGTERM", from_parent=True).finding()
    assert (found.ranks, "all_reduce" in found.summary) == ([3], False)


def test_equal_stacks_are_one_group_and_the_odd_one_is_first():
    job = Stopped()
    job.stays([0, 1, 3], call(), 60_000, observed("stack sample", 5000, stack=["sync (a.py:1)"]))
    job.stays([2], within("data"), 60_000, observed("stack sample", 5000, stack=["read (a.py:2)"]))
    assert job.finding().evidence["stacks"] == [
        {"ranks": [2], "stack": ["read (a.py:2)"]},
        {"ranks": [0, 1, 3], "stack": ["sync (a.py:1)"]},
    ]


def test_the_rank_with_a_fault_of_its_own_is_blamed_though_its_hosts_clock_is_late():
    job = Stopped().raises([0, 1, 3], call(), 700, LOST_PEER)
    found = job.raises([2], within("data"), 3000, OWN_FAULT).finding()
    assert (found.kind, found.cause, found.ranks) == ("dead", "exception", [2])
    assert "KeyError" in found.summary
    assert "at load (data.py:3): \"'shard'\"" in found.summary


@pytest.mark.parametrize("last_peer", ["raises", "is ended by the launcher"])
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("", "exception"),
        ("loader", "loader_died"),
        ("device", "device_errors"),
        ("out_of_memory", "out_of_memory"),
    ],
)
def test_peers_that_raise_the_same_type_in_the_same_line_share_no_blame(kind, cause, last_peer):
    job = Stopped().raises([2], within("backward"), 700, LOST_PEER | {"kind": kind})
    job.raises([0, 1], call(), 800, LOST_PEER)
    if last_peer == "raises":
        job.raises([3], call(), 900, LOST_PEER)
    else:
        job.is_signalled([3], call(), 900, "SIGTERM", from_parent=True)
    assert job.verdict() == ("dead", cause, [2])


def test_a_fault_that_every_rank_has_blames_none():
    job = Stopped().raises(range(4), within("data"), 700, OWN_FAULT)
    assert job.verdict() == ("dead", "exception", [])


@pytest.mark.parametrize(
    ("kills", "cause"), [({}, "signal"), ({"cgroup": 1}, "out_of_memory")], ids=["none", "one"]
)
def test_a_sigkill_is_out_of_memory_only_with_a_kill_that_the_kernel_has_counted(kills, cause):
    job = Stopped().raises([0, 1, 3], call(), 800, LOST_PEER)
    found = job.is_signalled([2], within("data"), 700, "SIGKILL", oom_kills=kills).finding()
    assert (found.cause, found.ranks) == (cause, [2])
    assert ("memory" in found.summary + found.advice) == bool(kills)


def test_a_host_that_is_sent_sigterm_is_preempted_and_so_is_a_whole_job():
    job = Stopped().raises([0, 1, 3], call(), 800, LOST_PEER)
    assert job.is_signalled([2], within("data"), 700, "SIGTERM").verdict() == (
        "dead",
        "preempted",
        [2],
    )
    everyone = Stopped().handles_sigterm(range(4), within("forward"), 700).finding()
    assert (everyone.cause, everyone.ranks, everyone.severity) == ("preempted", [], "warning")


def test_a_rank_that_a_signal_ends_is_in_the_span_that_it_has_left_open():
    job = Stopped().raises([0, 1, 3], call(), 800, LOST_PEER)
    found = job.is_signalled([2], within("forward"), 700, "SIGTERM").finding()
    assert "rank 2 was ended by SIGTERM in `forward` of step 5" in found.summary


def test_a_host_whose_heartbeats_stopped_before_the_others_timed_out_is_lost():
    job = Stopped().raises([0, 1, 3], call(), 60_000, TIMEOUT).stays([2], within("forward"), 600)
    assert job.verdict(silence={2: 70}) == ("dead", "host_lost", [2])


def test_observations_that_make_no_sense_are_passed_over():
    job = Stopped().raises([0, 1, 3], call(), 800, LOST_PEER)
    job.ends([2], within("data"), 700, "dead", end(700, exception=5, signal=["x"]))
    assert job.verdict() == ("dead", "unknown", [2])


def in_a_slurm_step(job):
    for heartbeat in job.heartbeats.values():
        heartbeat["scheduler_step"] = "0"
    return job


def test_slurms_sigterm_blames_nobody_though_other_nodes_fail_before_it_reaches_them():
    job = Stopped().raises([0, 1, 3], call(), 705, LOST_PEER)
    job.is_signalled([2], within("data"), 700, "SIGTERM", from_parent=True)
    assert in_a_slurm_step(job).verdict() == ("dead", "preempted", [])


def test_one_of_a_nodes_ranks_that_is_sent_sigterm_is_named_under_slurm_too():
    job = Stopped().is_signalled([0, 1, 3], call(), 900, "SIGTERM", from_parent=True)
    job.is_signalled([2], within("data"), 700, "SIGTERM")
    job.heartbeats[3]["host"] = "h2"
    assert in_a_slurm_step(job).verdict() == ("dead", "signal", [2])


def test_ranks_that_sigterm_reaches_after_they_have_lost_a_peer_have_had_it_too():
    late = end(705, exception=LOST_PEER, signal="SIGTERM")
    job = Stopped().ends([0, 1, 3], call(), 705, "dead", late)
    job.is_signalled([2], within("data"), 700, "SIGTERM")
    assert job.verdict() == ("dead", "preempted", [])


@pytest.mark.parametrize("silent_seconds", [0, 10, 60])
def test_ranks_that_outlive_sigterm_do_not_leave_the_blame_to_those_that_obey(silent_seconds):
    caught = observed("caught signal", 700, signal="SIGTERM")
    job = Stopped().handles_sigterm([0, 1], within("forward"), 700)
    job.stays([2, 3], call(), 3000, caught)
    assert job.verdict(dict.fromkeys([2, 3], silent_seconds)) == ("dead", "preempted", [])


def test_a_job_that_falls_silent_after_sigterm_was_ended_by_it():
    caught = observed("caught signal", 700, signal="SIGTERM")
    job = Stopped().stays(range(4), within("forward"), 3000, caught)
    assert job.timeline.findings(job.heartbeats, dict.fromkeys(range(4), 10)) == []
    assert job.verdict(dict.fromkeys(range(4), 60)) == ("dead", "preempted", [])


def test_a_hang_that_outlives_sigterm_is_still_the_hang():
    caught = observed("caught signal", 60_000, signal="SIGTERM")
    job = Stopped().stays([0, 1, 2], call(), 90_000, caught)
    job.stays([3], within("forward"), 90_000, caught)
    for silent_seconds in (0, 10, 60):
        assert job.verdict(dict.fromkeys(range(4), silent_seconds)) == (
            "hang",
            "stuck_in_code",
            [3],
        )
