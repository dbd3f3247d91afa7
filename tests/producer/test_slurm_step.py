"""Slurm kills the shipper when a step's last process has ended, so that process waits for it."""

import signal

import pytest

IN_A_STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
TRAINS = """
    import os, signal, sys
    for step in ticktrace.steps(range(3)): pass
    """


@pytest.mark.parametrize(
    ("writer", "ending", "code", "state"),
    [
        ("c", "", 0, "finished"),
        ("c", "1 / 0", 1, "failed"),
        ("c", "os._exit(3)", 3, "dead"),
        ("c", "os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, "dead"),
        ("c", "os.abort()", -signal.SIGABRT, "dead"),
        ("python", "", 0, "finished"),
    ],
)
def test_its_end_is_in_the_log_before_a_process_ends(local, writer, ending, code, state):
    local.run(local.script(TRAINS + ending), code, TICKTRACE_WRITER=writer, **IN_A_STEP)
    assert list(local.rings.glob("*.ring")) == []
    local.command("serve", "--drain")
    assert [job["state"] for job in local.jobs()] == [state]
    assert local.count("name = 'step'") == 3


@pytest.mark.slow
def test_it_does_not_wait_for_ever_for_a_shipper_that_hangs(local):
    shipper = local.worker("ship")
    shipper.send_signal(signal.SIGSTOP)
    local.run(local.script(TRAINS + "sys.exit(7)"), code=7, **IN_A_STEP)
    assert len(list(local.rings.glob("*.ring"))) == 1
