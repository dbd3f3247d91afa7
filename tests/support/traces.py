"""Reads trace files strictly, and asks Perfetto's own trace processor about them."""

import gzip
import json
import subprocess
import sys
from decimal import Decimal


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def _unique(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


class ChromeTrace(dict):
    def phase(self, phase, name=None):
        return [e for e in self["traceEvents"] if e["ph"] == phase and name in (None, e["name"])]

    def names(self, phase="X"):
        return sorted(event["name"] for event in self.phase(phase))

    def ns(self, event):
        return self["baseTimeNanoseconds"] + int(event["ts"] * 1000)


def parse_trace(data):
    text = (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode()
    return ChromeTrace(
        json.loads(text, parse_float=Decimal, parse_constant=_refuse, object_pairs_hook=_unique)
    )


def load_trace(path):
    return parse_trace(path.read_bytes())


def assert_nested(trace):
    tracks = {}
    for event in trace.phase("X"):
        tracks.setdefault((event["pid"], event["tid"]), []).append((event["ts"], -event["dur"]))
    for spans in tracks.values():
        ends = []
        for start, negative_duration in sorted(spans):
            ends = [end for end in ends if end > start]
            assert all(start - negative_duration <= end for end in ends)
            ends.append(start - negative_duration)


class Perfetto:
    def __init__(self, program):
        self._program = program

    def query(self, path, *queries):
        """The rows of each query, once it is known that the file loads with no error."""
        problems = "select name, value from stats where value > 0 and severity != 'info'"
        command = [sys.executable, self._program, str(path), problems, *queries]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found, *results = map(json.loads, done.stdout.splitlines())
        assert found == [], found
        return results
