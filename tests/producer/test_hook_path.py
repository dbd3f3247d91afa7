import os
import sys

import pytest

from ticktrace_settings.settings import HOOK_PATH

THEIRS = "import builtins; builtins.ran = getattr(builtins, 'ran', 0) + 1"
SHOW = "import sys, sitecustomize as s; print(ran, s.__file__, 'ticktrace.integrations' in sys.modules)"  # noqa: E501


@pytest.fixture
def theirs(local):
    (folder := local.folder / "their site").mkdir()
    (folder / "sitecustomize.py").write_text(THEIRS)
    return folder


def test_run_and_hook_path_both_leave_an_existing_sitecustomize_running_once(local, theirs):
    command, expected = [sys.executable, "-c", SHOW], f"1 {theirs}/sitecustomize.py True\n"
    assert local.command("run", "--", *command, PYTHONPATH=str(theirs)).stdout == expected
    path = local.command("hook-path").stdout.strip()
    twice = os.pathsep.join([path, f"{path}/", str(theirs)])
    assert local.run(command, PYTHONPATH=twice).stdout == expected


def test_an_error_in_their_sitecustomize_shows_as_it_would_have(local, theirs):
    (theirs / "sitecustomize.py").write_text("import absent")
    command = [sys.executable, "-c", "pass"]
    errors = local.run(command, PYTHONPATH=f"{HOOK_PATH}:{theirs}").stderr
    assert errors == local.run(command, PYTHONPATH=str(theirs)).stderr != ""


def test_a_process_without_a_framework_gets_no_ring_and_loads_no_hook(local):
    source = "import sys; print([name for name in sys.modules if '.integrations.' in name])"
    done = local.run([sys.executable, "-c", source], PYTHONPATH=HOOK_PATH)
    assert (done.stdout, done.stderr, local.rings.exists()) == ("[]\n", "", False)


def test_a_framework_that_no_hook_fits_still_runs_with_one_warning_for_each(local):
    (local.folder / "torch.py").write_text("answer = 42")
    script = local.script("import torch; print(torch.answer, type(torch.__loader__).__name__)")
    done = local.run(script, PYTHONPATH=HOOK_PATH)
    assert done.stdout == "42 SourceFileLoader\n"
    assert [line.split()[2] for line in done.stderr.splitlines()] == [
        *("forward", "backward", "optimizer", "loss", "startup", "checkpoint")
    ]
    assert local.run(script, PYTHONPATH=HOOK_PATH, TICKTRACE_DISABLE="1").stderr == ""


def test_a_watchdogs_exception_is_not_taken_for_a_fault_of_a_hook(local):
    source = """
        import signal
        from ticktrace.integrations._hooks import Hook
        def bark(*given): raise TimeoutError
        signal.signal(signal.SIGALRM, bark)
        hook = Hook("PyTorch", "data")
        try: hook.wrap(print, lambda: signal.raise_signal(signal.SIGALRM))()
        except TimeoutError: print(hook.is_off)
        """
    done = local.run(local.script(source))
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.slow
def test_the_oldest_python_needs_nothing_installed_to_load_every_module(local, pythons):
    source = """
        import importlib, pkgutil
        for found in pkgutil.walk_packages(ticktrace.__path__, "ticktrace."):
            if not found.name.endswith(".mindspore"): importlib.import_module(found.name)
        with ticktrace.profile(export_type=["text", "db"]) as profile, ticktrace.step(): pass
        print(len(profile.files))
        """
    done = local.command("run", "--", pythons[0], local.script(source)[1])
    assert (done.stdout, "ticktrace: " in done.stderr, local.count()) == ("2\n", False, 2)
