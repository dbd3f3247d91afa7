"""Small files in the formats of MindSpore's profiler, MindData and msprobe."""

import json
import struct

ZERO_TICK, ZERO_NS, NO_FLOW = 5_000_000, 1_800_000_000_000_000_400, (1 << 64) - 1
CALIBRATION = {
    "host_start.log": f"[Host]\nclock_monotonic_raw: 7000400\ncntvct: {ZERO_TICK}\n",
    "start_info": '{"collectionTimeBegin": "1800000000000000", "clockMonotonicRaw": "7000000"}',
    "info.json": '{"CPU": [{"Id": 0, "Frequency": "50.000000"}]}',
}


def calibrate(folder, **changes):
    """A tick is 20 ns. A change of None leaves that file out."""
    (host := folder / "PROF_000001_1" / "host").mkdir(parents=True, exist_ok=True)
    for name, text in CALIBRATION.items():
        if (text := changes.get(name.partition(".")[0], text)) is not None:
            (host / name).write_bytes(text.encode() if isinstance(text, str) else text)


def op(start, end, name="op", flow=NO_FLOW, tid=7, indexes=(4, 4, 3), flags=(0, 0, 0), **tags):
    """Its times count from the calibration."""
    times = (tick and ZERO_TICK + tick for tick in (start, end))
    body = struct.pack("<5Qi3Hb3?", tid, flow, 3, *times, tid, *indexes, 0, *flags)
    texts = {13: name, 14: name} | {int(tag[1:]): text for tag, text in tags.items()}
    for tag, text in texts.items():
        body += struct.pack("<HI", tag, len(text.encode())) + text.encode()
    return struct.pack("<HI", 0, len(body)) + body


def queue(sizes, capacity=4):
    return "".join(
        f"0 0 {n} 3 {100 + 10 * n}\n1 {capacity} {n} {size} {100 + 10 * n}\n"
        for n, size in enumerate(sizes, 1)
    )


def pipeline(*sizes):
    """Of the queues of Batch, Map and Generator, which hold 10."""
    operators = [
        {"op_id": n, "op_type": f"{kind}Op", "num_workers": 2}
        | {"metrics": {"output_queue": {"length": 10, "size": [size, size]}}}
        | ({"children": [n + 1]} if n < 2 else {})
        for n, (kind, size) in enumerate(zip(("Batch", "Map", "Generator"), sizes, strict=True))
    ]
    return json.dumps({"op_info": operators, "sampling_interval": 50}, indent=1)


def cpu(*idle):
    stamps = [50 * n for n in range(len(idle) + 1)]
    return json.dumps({"device_info": {"idle_utilization": idle}, "time_stamp": stamps}, indent=1)


def tensor(top=5.0, **more):
    statistics = {"Max": top, "Min": 0.0, "Mean": top / 2, "Norm": top * 2}
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2, 3], **statistics, **more}


def dump(**data):
    return json.dumps({"task": "statistics", "level": "L1", "data": data}, indent=1)
