"""A rule or a source of evidence is one file and one line, and its faults are its own."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.sinks.test_findings import findings as live_findings
from tests.sinks.test_findings import pieces, slow
from tests.sinks.test_prometheus import Harness
from tests.support.batches import event
from tests.support.deployment import total
from tests.support.timelines import MS, Timeline, brief, report_of
from ticktrace_analysis import blind_spots, diagnosis, rules
from ticktrace_analysis.diagnosis import diagnose
from ticktrace_analysis.live import live_attempt
from ticktrace_analysis.model import evidence, history
from ticktrace_analysis.model.evidence.host_cpu import HostCpu
from ticktrace_analysis.model.evidence.probes import Probes
from ticktrace_analysis.rules.straggler import Straggler
from ticktrace_reports.report_lines import details

GUIDE = Path(__file__).parents[2] / "docs" / "rules.md"


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """Puts a file into a package, and its line into that package's registry."""
    added = []

    def add(package, registry, line, source):
        name = line.partition(":")[0]
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        monkeypatch.setattr(package, registry, (*getattr(package, registry), line))
        added.append(f"{package.__name__}.{name}")

    yield add
    for name in added:
        sys.modules.pop(name, None)
    rules.load.cache_clear()
    evidence._load.cache_clear()


def from_the_guide(file_name):
    return re.search(rf"```python\n# \S*{file_name}\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]


def straggling():
    return Timeline().train(40, slow(range(40)))


def spots(job):
    return [(spot.kind, spot.summary) for spot in blind_spots.find(job, diagnose(job))]


def test_the_guides_rule_gives_its_finding(add_module):
    add_module(rules, "RULES", "slow_optimizer", from_the_guide("slow_optimizer.py"))
    assert Timeline().train(30).findings() == []
    (finding,) = Timeline().train(30, lambda step, rank: {"optimizer": 100}).findings()
    assert (finding.kind, finding.severity, finding.steps) == ("slow_optimizer", "warning", (1, 29))
    assert finding.summary == "the optimizer takes 52% of each step"
    assert json.dumps(finding.evidence) == '{"share": 0.525}'
    assert finding.details == ["It was found with share 0.525."]
    assert "slow_optimizer" in rules.kinds()


def test_the_guides_source_gets_its_events(add_module):
    add_module(evidence, "SOURCES", "retries:Retries", from_the_guide("retries.py"))
    timeline = Timeline().train(3)
    timeline.events[1] += [event(name, MS, kind="mark") for name in ("retry", "other", "retry")]
    job = timeline.job()
    assert job.evidence(sys.modules[f"{evidence.__name__}.retries"].Retries).by_rank == {1: 2}


@pytest.mark.breaks_diagnosis
@pytest.mark.parametrize(
    "source",
    [
        "def detect(job): return 1 / 0",
        "def detect(job): yield 1 / 0",
        "1 / 0",
        """
from ticktrace_analysis.candidates import Candidate
class Broken(Candidate):
    kind = "broken"
    def summary(self, job): return 1 / 0
    def advice(self, job): return ""
def detect(job): yield Broken()
""",
    ],
    ids=["call", "generator", "import", "sentence"],
)
def test_a_rule_that_raises_is_a_blind_spot_and_the_others_go_on(add_module, caplog, source):
    add_module(rules, "RULES", "broken", source)
    job = straggling().job()
    assert brief(diagnose(job)) == [("straggler", [2], "forward")]
    ((kind, summary),) = spots(job)
    assert kind == "diagnosis_error"
    assert "`broken` failed" in summary
    assert "ZeroDivisionError" in summary
    assert caplog.text.count("broken has failed") == 1
    assert job.history.errors.take_counts() == {"broken": 2}


def rule_with(fields="", summary="'it is odd'", advice="''", evidence="{}"):
    return f"""
import numpy as np
from ticktrace_analysis.candidates import Candidate
class Odd(Candidate):
    kind = "odd"
    def summary(self, job): return {summary}
    def advice(self, job): return {advice}
    def evidence(self, job): return {evidence}
def detect(job): yield Odd({fields})
"""


def test_a_rule_may_give_numpys_values(add_module):
    fields = """
        ranks=np.array([0, 1]), witnesses=np.array([3]), hosts=np.array(["h0"]),
        steps=job.times.steps[[0, -1]], example=job.times.steps[[0, 4]],
        since_ns=np.int64(10**18), holds=np.False_, phase=np.str_("data"),
    """
    add_module(rules, "RULES", "odd", rule_with(fields, evidence="{'mean': np.float32('nan')}"))
    content = report_of(straggling().job()).to_dict()
    straggler, odd = json.loads(json.dumps(content["findings"], allow_nan=False))
    assert (straggler["ranks"], content["blind_spots"]) == ([2], [])
    assert (odd["ranks"], odd["hosts"], odd["steps"]) == ([0, 1], ["h0"], [1, 39])
    assert (odd["since"], odd["holds"], odd["phase"]) == ("2001-09-09T01:46:40Z", False, "data")
    assert odd["evidence"] == {"mean": "NaN"}
    assert "--ranks=0-1,3 --steps=1-5" in odd["export"]


@pytest.mark.parametrize(("stack", "shown"), [(["a", "b"], "a < b"), ("ab", "ab"), (3, "3")])
def test_a_stack_in_a_rules_evidence_is_shown_whatever_its_type(add_module, stack, shown):
    add_module(rules, "RULES", "odd", rule_with(evidence=repr({"stack": stack})))
    (finding,) = report_of(Timeline().train(30).job()).findings
    assert details(finding)["Stack"] == shown


@pytest.mark.breaks_diagnosis
@pytest.mark.parametrize(
    ("source", "named"),
    [
        (rule_with("ranks=1"), "ranks"),
        (rule_with("ranks=None"), "ranks"),
        (rule_with("witnesses=['one']"), "witnesses"),
        (rule_with("hosts='h1'"), "hosts"),
        (rule_with("steps=3"), "steps"),
        (rule_with("example=(1, 2, 3)"), "example"),
        (rule_with("since_ns='noon'"), "since_ns"),
        (rule_with("since_ns=10**30"), "since_ns"),
        (rule_with("phase=['data']"), "phase"),
        (rule_with("holds=np.array([True, False])"), "holds"),
        (rule_with("severity='fatal'"), "severity"),
        (rule_with(summary="None"), "summary"),
        (rule_with(advice="['Wait.']"), "advice"),
        (rule_with().replace('kind = "odd"', "kind = None"), "kind"),
        (rule_with().replace('kind = "odd"', 'kind = "odd"; tier = "low"'), "tier"),
        (rule_with().replace("yield Odd()", "yield Odd"), "Candidate"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_a_rule_that_gives_a_wrong_value_is_a_blind_spot_that_names_it(add_module, source, named):
    add_module(rules, "RULES", "odd", source)
    report = report_of(straggling().job())
    assert brief(report.findings) == [("straggler", [2], "forward")]
    (spot,) = report.blind_spots
    assert "`odd` failed" in spot.summary
    assert named in spot.summary


@pytest.mark.breaks_diagnosis
def test_a_rule_that_works_again_is_no_blind_spot(monkeypatch):
    job = straggling().job()
    with monkeypatch.context() as patch:
        patch.setattr(Straggler, "summary", lambda self, job: 1 / 0)
        assert (diagnose(job), len(spots(job))) == ([], 1)
    assert (len(diagnose(job)), spots(job)) == (1, [])


@pytest.mark.breaks_diagnosis
def test_a_source_that_raises_is_a_blind_spot_and_the_spans_are_still_read(monkeypatch):
    monkeypatch.setattr(Probes, "add", lambda self, rows: 1 / 0)
    timeline = straggling()
    timeline.events[0].append(event("loss", MS, kind="probe", step=0))
    job = timeline.job()
    assert brief(diagnose(job)) == [("straggler", [2], "forward")]
    ((kind, summary),) = spots(job)
    assert (kind, "`Probes`" in summary) == ("diagnosis_error", True)


@pytest.mark.breaks_diagnosis
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("class Retries(", "class Misspelt("),
        ("Counter[int]()", "1 / 0"),
        ('("kind", "mark")', '("no_such_column", "mark")'),
        ('("kind", "mark")', '"mark"'),
    ],
)
def test_a_source_that_cannot_be_set_up_is_a_blind_spot(add_module, right, wrong):
    source = from_the_guide("retries.py").replace(right, wrong)
    add_module(evidence, "SOURCES", "retries:Retries", source)
    job = straggling().job()
    assert brief(diagnose(job)) == [("straggler", [2], "forward")]
    ((kind, summary),) = spots(job)
    assert (kind, "`Retries`" in summary) == ("diagnosis_error", True)


@pytest.mark.breaks_diagnosis
def test_a_source_that_cannot_be_read_leaves_the_rest_of_the_report(monkeypatch):
    monkeypatch.setattr(HostCpu, "busy_percent", lambda *arguments, **keywords: 1 / 0)
    content = report_of(straggling().job()).to_dict()
    assert [finding["kind"] for finding in content["findings"]] == ["straggler"]
    assert content["cpu_busy_percent"] == {}
    assert any("`HostCpu`" in spot["summary"] for spot in content["blind_spots"])


@pytest.mark.breaks_diagnosis
@pytest.mark.parametrize(
    ("function", "name", "found"),
    [
        ("suppress", "suppress", []),
        ("add_cause", "explain", [("straggler", [2], "forward")]),
        ("add_costs", "cost", [("straggler", [2], "forward")]),
    ],
)
def test_a_pass_that_raises_is_named_and_costs_only_what_it_gives(
    monkeypatch, function, name, found
):
    job = straggling().job()
    with monkeypatch.context() as patch:
        patch.setattr(diagnosis, function, lambda *arguments: 1 / 0)
        assert brief(diagnose(job)) == found
        ((kind, summary),) = spots(job)
    assert (kind, f"`{name}` pass" in summary) == ("diagnosis_error", True)
    assert spots(job) == []


@pytest.mark.breaks_diagnosis
@pytest.mark.parametrize(
    ("owner", "function", "counted_as"),
    [
        (Straggler, "summary", "straggler"),
        (history, "Grid", "steps"),
        (live_attempt, "diagnose", "review"),
    ],
)
def test_an_exception_is_counted_and_leaves_a_live_jobs_history(
    monkeypatch, owner, function, counted_as
):
    harness = Harness()
    timeline = Timeline().train(50, slow(range(50)))
    assert live_findings(harness, pieces(timeline, 0, 40))
    with monkeypatch.context() as patch:
        patch.setattr(owner, function, lambda *arguments: 1 / 0)
        live_findings(harness, pieces(timeline, 40, 42))

    # Two more steps are far too few for a finding, had the earlier ones been forgotten.
    assert [each["rank"] for each in live_findings(harness, pieces(timeline, 42, 44))] == ["2"]
    samples = harness.feed()
    assert total(samples, "ticktrace_diagnosis_errors_total", rule=counted_as) == 1


def test_the_order_of_the_rules_does_not_change_what_is_found(monkeypatch):
    def faults(step, rank):
        return {"data": 40 * (rank == 1), "backward": 60 * (step >= 60), "gc": 30 * (step % 4 == 0)}

    job = Timeline().train(120, faults).job({3: {"state": "dead"}})
    in_order = sorted(finding.summary for finding in diagnose(job))
    monkeypatch.setattr(rules, "RULES", tuple(np.random.default_rng(0).permutation(rules.RULES)))
    assert sorted(finding.summary for finding in diagnose(job)) == in_order
    assert len(in_order) >= 3


def test_every_file_among_the_rules_and_the_sources_is_in_its_registry():
    def modules(package):
        return {path.stem for path in Path(package.__file__).parent.glob("[!_]*.py")}

    assert modules(rules) == set(rules.RULES)
    assert modules(evidence) - {"source"} == {line.partition(":")[0] for line in evidence.SOURCES}
