"""A real GPU's evidence, beside what nvidia-ml-py and PyTorch tell the script itself."""

import unittest

from tests.cuda.harness import run

DEVICE = 32
UNREAD_DEVICE = 128
SOURCE = """
    import glob, struct, pynvml
    from ticktrace._shared import layout, posts
    from ticktrace._stream import process

    model, batch = nn.Linear(4096, 4096).cuda(), torch.ones(4096, 4096).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def train_for(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            train(model, optimizer, batch)
            torch.cuda.synchronize()

    def reader_cpu_seconds():
        for folder in glob.glob("/proc/[0-9]*"):
            try:
                if process.stream.ring.path in open(f"{folder}/cmdline").read():
                    return time.clock_gettime((~int(folder[6:]) << 3) | 2)
            except OSError:
                pass

    def samples():
        ring = open(process.stream.ring.path, "rb").read()
        header = process.stream.ring.header
        texts_at = layout.file_size(header[layout.CAPACITY], 0)
        names = {offset: name for name, offset in process.stream.name_refs.items()}
        by_step = {}
        for index in range(header[layout.HEAD]):
            event = layout.EVENT.unpack_from(ring, layout.EVENTS_AT + index * layout.EVENT_SIZE)
            _, bits, step, name, category, _, text_at, text_size, _, _ = event
            if names.get(category) == "resources":
                values = by_step.setdefault(step, {})
                (values[names[name]],) = struct.unpack("=d", struct.pack("=Q", bits))
                values.update(json.loads(ring[texts_at + text_at :][:text_size] or "{}"))
        return [values for values in by_step.values() if "sampled_ns" in values]

    train_for(8)
    before = samples()[-1]
    ballast = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    cpu_seconds, pulse = reader_cpu_seconds(), process.stream.ring.header[posts.DEVICE_PULSE]
    train_for(12)
    cost = {"readings": process.stream.ring.header[posts.DEVICE_PULSE] - pulse}
    if cpu_seconds is not None:
        cost["percent of a core"] = (reader_cpu_seconds() - cpu_seconds) / 12 * 100
    began = time.perf_counter()
    torch.cuda.memory_stats_as_nested_dict(0)
    cost["us for the allocator"] = (time.perf_counter() - began) * 1e6

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    expected = {
        "total": pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
        "max_clock": pynvml.nvmlDeviceGetMaxClockInfo(gpu, pynvml.NVML_CLOCK_SM),
        "temperature": pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    }
    print(json.dumps([before, samples()[-1], expected, cost]))
    """


class DeviceEvidence(unittest.TestCase):
    def test_a_step_has_the_memory_the_clock_and_the_temperature_of_its_gpu(self):
        (rank,) = run(SOURCE, TICKTRACE_RING_EVENTS="1000000")
        before, after, expected, cost = rank.output
        print(f"\nThe last sample: {after}\nThe reader, in 12 s: {cost}")
        assert after["sources"] & (DEVICE | UNREAD_DEVICE) == DEVICE
        assert after["device_memory_limit_bytes"] == expected["total"]
        assert 0 < after["device_clock_mhz"] <= after["device_max_clock_mhz"]
        assert after["device_max_clock_mhz"] == expected["max_clock"]
        assert abs(after["device_temperature_celsius"] - expected["temperature"]) <= 15
        for name in ("device_memory_bytes", "device_allocated_bytes"):
            assert 0.9 < (after[name] - before[name]) / (1 << 30) < 1.3, (name, before)
        assert after["input_elements"] == 4096 * 4096
