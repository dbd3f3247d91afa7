"""`ticktrace.profile` without a framework. The tests with one are in tests/frameworks."""

import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ticktrace
from tests.support.traces import load_trace
from ticktrace._shared import selectors
from ticktrace._shared.capture_settings import CaptureSettings

READY = """
    import os
    def ready(profile): print(os.path.basename(os.path.dirname(profile.files[0])))
"""


def read(**given):
    said = []
    return CaptureSettings.read(given, lambda wrong, instead: said.append(wrong), said.append), said


@pytest.mark.parametrize(
    ("arguments", "actions"),
    [
        ((0, 0, 1, 0, 0), "SSSSSSSSSSSS"),
        ((2, 0, 3, 0, 0), "NNRRSNNRRSNN"),
        ((1, 1, 2, 2, 1), "NNWRSNWRSNNN"),
        ((0, 2, 1, 1, 3), "NNNWWSNNNNNN"),
    ],
)
def test_a_schedule_waits_warms_up_records_and_saves(arguments, actions):
    names = "wait", "warmup", "active", "repeat", "skip_first"
    plan = ticktrace.schedule(**dict(zip(names, arguments, strict=True)))
    assert "".join("NWRS"[plan(step)] for step in range(12)) == actions


@pytest.mark.parametrize(
    "given",
    [
        {"profiler_level": "Level3"},
        {"activities": ["CPU", "TPU"]},
        {"record_shapes": 1},
        {"schedule": {"wait": 1}},
        {"on_trace_ready": "print"},
        {"mstx_domain_include": ["a", ""]},
        {"ranks": "3-1"},
        {"steps": [True]},
        {"token_range": [3]},
        {"token_range": [3, 1]},
        {"first_step": -1},
        {"output_path": 5},
        {"recordshapes": True},
        {"timeline_limit": 500},
    ],
    ids=str,
)
def test_an_invalid_or_obsolete_value_is_named_and_the_default_is_used(given):
    settings, (said,) = read(**given)
    assert (settings, *given) == (CaptureSettings(), said.split()[0].strip("'"))


def test_settings_survive_a_request_but_for_paths_and_callbacks():
    given = {"ranks": [0, "4-7"], "steps": range(3, 6), "token_range": (1, 2), "host_sys": "CPU"}
    given |= {"schedule": ticktrace.schedule(wait=1, active=2), "profiler_level": "level_none"}
    given |= {"mstx": True, "mstx_domain_exclude": ["a"]}
    settings, said = read(**given, output_path="/etc", on_trace_ready=print)
    assert (said, settings.ranks, settings.steps) == ([], [(0, 0), (4, 7)], [(3, 5)])
    assert read(**json.loads(json.dumps(settings.to_request_values()))) == read(**given)


@given(st.sets(st.integers(0, 30), min_size=1))
def test_a_selector_that_is_spelt_selects_the_same(numbers):
    ranges = selectors.parse(selectors.format_ranges([(n, n) for n in numbers]))
    assert {n for n in range(32) if selectors.selects(ranges, n)} == numbers


@pytest.mark.parametrize(
    ("settings", "folders"),
    [
        ("", ["rank1_start100_stop105"]),
        ("ranks='0,2-3'", []),
        ("steps='101,103-104'", ["rank1_start101_stop101", "rank1_start103_stop104"]),
        ("steps=[7], first_step=5", ["rank1_start102_stop102"]),
        (
            "schedule=dict(wait=1, warmup=1, active=1)",
            [f"rank1_start{n}_stop{n}" for n in (102, 105)],
        ),
        ("schedule=dict(wait=0, active=3)", ["rank1_start100_stop102", "rank1_start103_stop105"]),
    ],
)
def test_it_saves_the_steps_that_are_selected(local, settings, folders):
    source = f"""
    with ticktrace.profile(on_trace_ready=ready, {settings}):
        for _ in ticktrace.steps(range(6)): pass
    """
    variables = {"RANK": "1", "TICKTRACE_FIRST_STEP": "100", "TICKTRACE_SHIPPER": "external"}
    done = local.run(local.script(READY + source), **variables)
    assert (done.stdout.split(), done.stderr) == (folders, "")


def test_steps_by_hand_drive_the_schedule_and_nothing_is_overwritten(trainer):
    source = """
    with ticktrace.profile(on_trace_ready=ready, schedule=dict(wait=1, active=1, repeat=2)) as profile:
        for n in range(6):
            with ticktrace.span("work", n=n, text="é\\n"): ticktrace.counter("loss", n)
            profile.step()
    """  # noqa: E501
    assert trainer.run(trainer.script(READY + source)).stdout.split() == ["rank0", "rank0_2"]
    trace = load_trace(trainer.folder / "data" / "rank0_2" / "trace_view.json")
    assert [event["args"] for event in trace["traceEvents"]] == [
        {"value": 3},
        {"n": 3, "text": "é\n"},
    ]


def test_its_trace_has_the_arguments_of_collectives_wherever_the_rings_text_wraps(local):
    source = """
    for n in range(30):
        with ticktrace.profile():
            for seq in range(20):
                with ticktrace.collective("send", "pair", ranks=[1, 0], seq=seq, pad="x" * 999):
                    pass
            with ticktrace.collective("barrier", bytes=8):
                pass
        ticktrace.flush()
    """
    assert local.run(local.script(source), TICKTRACE_RING_EVENTS="1024").stderr == ""
    sends = [{"group": "pair", "ranks": [0, 1], "seq": seq, "pad": "x" * 999} for seq in range(20)]
    paths = list(local.folder.glob("data/*/trace_view.json"))
    assert len(paths) == 30
    for path in paths:
        *found, barrier = (span["args"] for span in load_trace(path).phase("X"))
        assert (found, barrier["group"], barrier["bytes"]) == (sends, "world", 8)


def test_its_trace_spells_a_last_backslash_as_perfetto_needs(local):
    source = r"""
    with ticktrace.profile(), ticktrace.span("load\\", folder="a\\b\\"): pass
    """
    local.run(local.script(source), TICKTRACE_SHIPPER="external")
    path = local.folder / "data" / "rank0" / "trace_view.json"
    (span,) = load_trace(path).phase("X")
    assert (span["name"], span["args"]) == ("load\\", {"folder": "a\\b\\"})
    assert '\\"' not in path.read_text()


def test_mstx_is_recorded_during_a_capture_only_and_by_domain(local):
    source = """
        from ticktrace import mstx
        def work(name):
            mstx.mark(name); mstx.mark("", domain="a"); ticktrace.mark("always", "b")
            for domain in "ab": mstx.range_end(mstx.range_start(name, None, domain), domain)
        work("outside")
        for name, settings in {
            "off": {}, "all": dict(mstx=True), "include": dict(mstx=True, mstx_domain_include=["a"]),
            "exclude": dict(mstx=True, mstx_domain_exclude=["a"], export_type="db"),
        }.items():
            with ticktrace.profile(**settings): work(name)
        """  # noqa: E501
    local.command("run", "--", *local.script(source))
    rows = local.query("SELECT name, args ->> 'domain' AS d FROM events WHERE category = 'mstx'")
    assert sorted(f"{row['name']} {row['d']}" for row in rows) == [
        *("all a", "all b", "all default", "exclude b", "exclude default", "include a")
    ]
    assert local.count("name = 'always'") == 5
    with closing(sqlite3.connect(local.folder / "data" / "rank0_4" / "trace.db")) as database:
        found = database.execute("SELECT kind, name FROM events ORDER BY start_ns").fetchall()
    assert found == [("mark", "exclude"), ("mark", "always"), ("span", "exclude")]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("output_path='train.py'", "FileExistsError"),
        ("on_trace_ready=lambda profile: 1 / 0", "ZeroDivisionError"),
        ("schedule=lambda step: 'soon'", "ValueError"),
        (
            "with_stack='yes'",
            "with_stack is 'yes', expected true or false; using the default, False",
        ),
        ("pcie=True", "pcie is deprecated; use sys_interconnection"),
    ],
)
def test_no_setting_harms_the_job_or_its_always_on_trace(local, settings, cause):
    source = f"with ticktrace.profile({settings}):\n for _ in ticktrace.steps(range(3)): pass"
    errors = local.command("run", "--", *local.script(source), PYTHONWARNINGS="error::UserWarning")
    assert (errors.stderr.count("ticktrace: "), cause in errors.stderr) == (1, True)
    assert local.count("name = 'step'") == 3
