import json
import math
import struct

from tests.support.batches import event
from tests.support.timelines import Timeline
from ticktrace_analysis.comparison import compare_probes
from ticktrace_analysis.model.evidence.probes import Probe


def findings(steps, values):
    """`values` gives a rank's probes in a step, in order."""
    timeline = Timeline(3)
    for step in range(steps):
        for rank in range(3):
            for at, (name, value) in enumerate(values(step, rank).items()):
                about = dict.fromkeys(("max", "min", "mean", "norm"), value if value < 9 else "NaN")
                args = json.dumps(about | {"replicated": name == "w"}, separators=(",", ":"))
                (bits,) = struct.unpack("<Q", struct.pack("<d", value))
                made = event(name, 10 * step + at, kind="probe", step=step, payload=bits, args=args)
                timeline.events[rank].append(made)
    return [
        (f.kind, f.severity, f.ranks, f.steps[0], f.evidence["name"]) for f in timeline.findings()
    ]


def test_an_early_overflow_hides_no_later_fault():
    def values(step, rank, fault):
        is_hit = step >= 500 and rank == 2
        loss = math.nan if is_hit and fault == "nan" else 1
        return {
            "loss": loss,
            "grad": math.inf if step == 2 else 1,
            "w": 1 + (is_hit and fault == "w"),
        }

    overflow = ("non_finite", "warning", [0, 1, 2], 2, "grad")
    assert findings(510, lambda *at: values(*at, None)) == [overflow]
    assert findings(510, lambda *at: values(*at, "nan")) == [
        ("non_finite", "critical", [2], 500, "loss")
    ]
    assert findings(510, lambda *at: values(*at, "w")) == [
        ("divergence", "critical", [2], 500, "w"),
        overflow,
    ]


def test_a_rank_with_more_probes_still_comes_first():
    def values(step, rank):
        extra = dict.fromkeys("abc" if rank == 2 else "", 1)
        return extra | {"loss": math.nan if rank == 2 else 1, "grad": math.nan}

    assert findings(1, values) == [("non_finite", "critical", [2], 0, "loss")]


def test_the_first_probe_that_differs_is_in_the_first_epoch_that_has_one():
    def probes(differing):
        values = (json.dumps({"crc32": at in differing, "shape": []}) for at in range(20))
        return [Probe(0, at % 10, at, "w", 1.0, args) for at, args in enumerate(values)]

    found = compare_probes(probes(()), probes(range(7, 20)), 0)
    assert (found.compared, found.differing, found.first[0].step) == (20, 13, 7)
