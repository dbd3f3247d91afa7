"""A job that steps until it is told to stop, and what it answers to capture requests."""

import json

from tests.support.deployment import eventually

ENDLESS = """
    import os, time
    while not os.path.exists("stop"):
        with ticktrace.step():
            ticktrace.mstx.mark("captured")
            time.sleep(0.02)
    """


class Job:
    def __init__(self, deployment, ranks=2, **variables):
        (deployment.folder / "stop").unlink(missing_ok=True)
        self._deployment, script = deployment, deployment.script(ENDLESS)
        variables |= {"WORLD_SIZE": str(ranks), "TICKTRACE_SHIPPER": "external"}
        self.processes = [deployment.start(script, RANK=str(n), **variables) for n in range(ranks)]
        eventually(lambda: len(list(deployment.rings.glob("*.ring"))) >= ranks)

    def stop(self):
        (self._deployment.folder / "stop").touch()
        assert [(p.wait(), p.log.read_text()) for p in self.processes] == [(0, "")] * len(
            self.processes
        )

    def answers(self):
        """As (rank, state), with the processors caught up."""
        self._deployment.command("process", "convert", "--drain")
        self._deployment.command("sink", "traces", "--drain", "--files=none")
        if not list(self._deployment.store.glob("events/*/*.parquet")):
            return []
        sql = "SELECT rank, args FROM events WHERE name = 'capture request' ORDER BY rank, start_ns"
        return [(r["rank"], json.loads(r["args"])["state"]) for r in self._deployment.query(sql)]

    def captured(self):
        """By rank, the steps in which a capture with mstx was recording."""
        sql = "SELECT rank, list(step ORDER BY step) AS steps FROM events WHERE name = 'captured'"
        return {row["rank"]: row["steps"] for row in self._deployment.query(f"{sql} GROUP BY rank")}
