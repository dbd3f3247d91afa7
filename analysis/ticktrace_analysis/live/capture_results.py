"""What an automatic capture adds to its finding: the code that differs, as data and in words."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from ticktrace_analysis.findings import RenderedFinding
from ticktrace_analysis.live.self_times import Code
from ticktrace_analysis.wording import duration, listed, ms
from ticktrace_schemas.incident import CapturedCode, CaptureResult, Incident

_MAX_NAMED = 3
_MIN_SHARE_OF_STEP = 0.02
_MIN_SHARE_OF_LARGEST = 0.1
_MIN_RATIO = 1.2  # of the culprit's time to its peer's
_MAX_NAME_CHARACTERS = 160  # A kernel's may have thousands.


def compare(
    self_ns_by_rank: Mapping[int, Mapping[Code, int]], steps: tuple[int, int], step_ns: float
) -> str:
    """The result, as `Incident.capture` has it. It takes the culprit and then a peer, or one rank.

    Only what takes the culprit longer counts, as its peer has time to spare.
    """
    rank, *peers = self_ns_by_rank
    own_ns = self_ns_by_rank[rank]
    peers_ns = self_ns_by_rank[peers[0]] if peers else {}
    count = steps[1] - steps[0] + 1
    excess_ns = {
        code: ns - peers_ns.get(code, 0)
        for code, ns in own_ns.items()
        if ns >= _MIN_RATIO * peers_ns.get(code, 0)
    }
    least_ns = max(
        _MIN_SHARE_OF_STEP * step_ns * count,
        _MIN_SHARE_OF_LARGEST * max(excess_ns.values(), default=0),
    )
    largest = sorted(excess_ns, key=lambda code: (-excess_ns[code], code))[:_MAX_NAMED]
    named = [
        CapturedCode(
            kind=code.kind,
            name=_shortened(code.name),
            self_ms=ms(own_ns[code] / count),
            peer_self_ms=ms(peers_ns.get(code, 0) / count) if peers else None,
        )
        for code in largest
        if excess_ns[code] >= least_ns
    ]
    result = CaptureResult(steps, rank, peers[0] if peers else None, named)
    return msgspec.json.encode(result).decode()


def with_capture(finding: RenderedFinding, incident: Incident) -> RenderedFinding:
    """The finding with what its incident's capture has shown, if it has had one."""
    if not incident.capture:
        return finding
    result = msgspec.json.decode(incident.capture, type=CaptureResult)
    return replace(
        finding,
        details=[*finding.details, _describe(result)],
        evidence=finding.evidence | {"capture": msgspec.json.decode(incident.capture)},
    )


def _describe(result: CaptureResult) -> str:
    first, last = result.steps
    capture = (
        f"a capture of step {first}" if first == last else f"a capture of steps {first}-{last}"
    )
    rank = f"rank {result.rank}"
    if result.peer is None:
        if not result.code:
            return f"In {capture}, no single operator or frame takes much of {rank}'s time."
        times = [f"`{each.name}` ({duration(each.self_ms * 1e6)})" for each in result.code]
        return (
            f"In {capture}, {rank} spends the most time of a step in {listed(times)}; there is no"
            " capture from before, so these need not be what has grown."
        )
    peer = f"rank {result.peer}"
    if not result.code:
        return f"In {capture}, no single operator or frame takes {rank} much longer than {peer}."
    times = [
        f"`{each.name}` ({duration(each.self_ms * 1e6)} against"
        f" {duration((each.peer_self_ms or 0) * 1e6)})"
        for each in result.code
    ]
    return f"In {capture}, {rank} spends more of each step than {peer} in {listed(times)}."


def _shortened(name: str) -> str:
    """Keeps both ends: a frame's name ends with its function, and a kernel's begins with it."""
    name = name.encode(errors="replace").decode()
    if len(name) <= _MAX_NAME_CHARACTERS:
        return name
    half = _MAX_NAME_CHARACTERS // 2
    return f"{name[:half]}...{name[-half:]}"
