"""`report` diagnoses Flight Recorder's dumps by the rules that it has for a running job."""

import json
import shutil

import pytest

from tests.support.flight_recorder import Dump


def findings(local, folder, job="hung"):
    local.command("import", f"--job={job}", folder)
    return json.loads(local.command("report", f"--job={job}", "--json").stdout)["findings"]


def dumps(folder, last_calls):
    """After three all-reduces, each rank has entered this call; None for none."""
    for rank, last_call in last_calls.items():
        dump = Dump(world_size=4)
        for _ in range(3):
            dump.add("all_reduce")
        if last_call is not None:
            dump.add(**{"name": "all_reduce", "completed": False} | last_call)
        dump.save(folder / "dumps" / f"trace_{rank}")
    return folder / "dumps"


@pytest.mark.parametrize(
    ("last_calls", "expected"),
    [
        ({0: None, 1: None, 2: None, 3: None}, []),
        ({0: {}, 1: {}, 2: None, 3: {}}, [("stuck_in_code", [2])]),
        ({0: {}, 2: None}, [("stuck_in_code", [2])]),
        ({0: {}, 1: {}, 3: {}}, [("unknown", [2])]),
        ({0: {}, 1: {}}, [("unknown", [])]),
        ({0: {}, 1: {}, 2: {}, 3: {}}, [("unknown", [])]),
        ({0: {}, 1: {"dtype": "Half"}, 3: {}}, [("collective_mismatch", [1])]),
    ],
    ids=["healthy", "one behind", "and two missing", "one missing", "two missing", "all", "dtype"],
)
def test_the_dumps_that_there_are_name_only_what_they_show(local, last_calls, expected):
    found = findings(local, dumps(local.folder, last_calls))
    assert [(each["cause"], each["ranks"]) for each in found] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause", "ranks"),
    [("gil-held", "stuck_in_code", [9, 14]), ("gpu-error", "device_errors", [12, 14])],
)
def test_real_dumps_give_their_planted_ranks_also_without_a_healthy_rank(
    local, real_traces, name, cause, ranks
):
    folder = shutil.copytree(real_traces.with_name("flight-recorder") / name, local.folder / name)
    (hang,) = findings(local, folder)
    assert (hang["kind"], hang["cause"], hang["ranks"]) == ("hang", cause, ranks)
    assert hang["since"] < "2026"
    (folder / "_dump_8").unlink()
    assert [each["ranks"] for each in findings(local, folder, "partial")] == [ranks]


@pytest.mark.slow
def test_one_rank_against_one_has_both_sides_and_no_culprit(local, real_traces):
    (hang,) = findings(local, real_traces.with_name("flight-recorder") / "gloo-mismatch")
    assert (hang["cause"], hang["ranks"]) == ("collective_mismatch", [])
    sides = hang["evidence"]["sides"]
    assert [(side["ranks"], side["operation"], side["call_site"]) for side in sides] == [
        ([0], "all_reduce", "<module> (train.py:17)"),
        ([1], "broadcast", "<module> (train.py:19)"),
    ]
