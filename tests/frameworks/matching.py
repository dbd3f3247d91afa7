"""Matches the collectives of a job's ranks."""

from collections import defaultdict


def collectives(framework, job="train"):
    """By (group, seq): each rank's span. Every member has it, and has it in the same step."""
    found = defaultdict(dict)
    for span in framework.spans(job, "category = 'collective'"):
        assert found[span["group"], span["seq"]].setdefault(span["rank"], span) is span
    for spans in found.values():
        one = next(iter(spans.values()))
        assert sorted(spans) == (one["ranks"] or [0, 1, 2]), spans
        assert not any(span["unfinished"] for span in spans.values())
        assert len({(span["step"], span["bytes"]) for span in spans.values()}) == 1, spans
        assert len({span["name"] for span in spans.values()}) == 1 + (">" in one["group"])
    return found
