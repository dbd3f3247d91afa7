"""Chrome's JSON trace format."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import BinaryIO

from ticktrace_store.traces.arguments import to_json
from ticktrace_store.traces.tracks import Trace


def write(trace: Trace, file: BinaryIO) -> None:
    # A double cannot hold epoch microseconds to the nanosecond, so times count from a base.
    base_ns, ranks = trace.base_ns, trace.ranks
    file.write(b'{"baseTimeNanoseconds":%d,' % base_ns)
    if len(ranks) == 1:
        # Holistic Trace Analysis looks for the space.
        file.write(b'"distributedInfo":{"rank": %d},' % ranks[0])
    file.write(b'"traceEvents":[')
    events, separator = _events(trace, base_ns), "\n"
    while chunk := list(islice(events, 8192)):
        file.write((separator + ",\n".join(chunk)).encode(errors="replace"))
        separator = ",\n"
    file.write(b"\n]}\n")


def _events(trace: Trace, base_ns: int) -> Iterator[str]:
    described: set[int] = set()
    starts: list[str] = []
    ends: list[str] = []
    for process, track in trace.tracks():
        where = f'"pid":{process.pid},"tid":{track.tid}'
        if process.pid not in described:
            described.add(process.pid)
            yield from _metadata("process", where, process.name, process.order)
        yield from _metadata("thread", where, track.name, track.order)
        for ns, duration, name, category, args in track.slices:
            phase = '"i","s":"t"' if duration is None else f'"X","dur":{_us(duration)}'
            yield (
                f'{{"ph":{phase},"ts":{_us(ns - base_ns)},{where},{_named(name, category)},'
                f'"args":{args}}}'
            )
        for ns, name, category, value in track.counters:
            yield (
                f'{{"ph":"C","ts":{_us(ns - base_ns)},{where},{_named(name, category)},'
                f'"args":{{"value":{value!r}}}}}'
            )
        for is_end, flow, ns, name, category in track.flow_points:
            phase = '"f","bp":"e"' if is_end else '"s"'
            (ends if is_end else starts).append(
                f'{{"ph":{phase},"id":{flow},"ts":{_us(ns - base_ns)},{where},'
                f"{_named(name, category)}}}"
            )
    # At equal times a viewer keeps the file's order: slices, then starts, then ends.
    yield from starts
    yield from ends


def _metadata(what: str, where: str, name: str, order: int) -> Iterator[str]:
    yield f'{{"ph":"M",{where},"name":"{what}_name","args":{{"name":{to_json(name)}}}}}'
    yield f'{{"ph":"M",{where},"name":"{what}_sort_index","args":{{"sort_index":{order}}}}}'


@lru_cache(maxsize=4096)
def _named(name: str, category: str) -> str:
    return f'"name":{to_json(name)},"cat":{to_json(category)}'


def _us(ns: int) -> str:
    return f"{ns // 1000}.{ns % 1000:03d}"
