import psutil

from tests.support.traces import load_trace

BUSY = """
    import time
    ticktrace.init(rank=3)
    with ticktrace.step(): ticktrace.flush(60)
    with ticktrace.step():
        until = time.monotonic() + 2
        while time.monotonic() < until: pass
    """


def test_a_job_gets_its_hosts_samples_as_counters_of_a_process_of_their_own(local):
    local.command("run", "--host-seconds=0.3", "--", *local.script(BUSY))
    sql = "SELECT name, min(value) AS least, max(value) AS most, count(*) AS n FROM events"
    found = {r["name"]: r for r in local.query(f"{sql} WHERE category = 'host' GROUP BY name")}
    rates = ["network_receive", "network_send"]
    rates += ["disk_read", "disk_write"] if psutil.disk_io_counters() else []
    assert set(found) == {
        *("cpu_busy_percent", "cpu_iowait_percent", "memory_used_bytes", "memory_available_bytes"),
        *(f"{rate}_bytes_per_second" for rate in rates),
    }
    assert all(row["least"] >= 0 and row["n"] >= 2 for row in found.values())
    assert 50 / psutil.cpu_count() <= found["cpu_busy_percent"]["most"] <= 100
    assert found["memory_used_bytes"]["most"] < psutil.virtual_memory().total
    (job,) = local.jobs()
    assert (job["state"], job["ranks"], job["events"]) == ("finished", 1, local.count())

    local.command("export", "--job=train", "--steps=1", "-o", "t.json")
    trace = load_trace(local.folder / "t.json")
    names = sorted(e["args"]["name"].split()[0] for e in trace.phase("M", "process_name"))
    assert (names, trace["distributedInfo"]) == (["host", "rank"], {"rank": 3})
    assert set(trace.names("C")) == set(found)
