"""A user's folder on the cluster: what they submit from it, and what they then see."""

import json
import re
import shutil
from pathlib import Path

from tests.support import store_sql
from tests.support.deployment import eventually


class Project:
    def __init__(self, cluster, name):
        self._cluster = cluster
        self.name = name
        self.folder = cluster.disk / name
        self.folder.mkdir()
        shutil.copy(Path(__file__).with_name("train.py"), self.folder)
        self.exports = "true"

    def shell(self, script, code=0):
        return self._cluster.shell(f"cd {self.name}; {self.exports}; {script}", code)

    def submit(self, script, options="--nodes 2 --ntasks-per-node 2", name="llama"):
        """Returns the job's id."""
        options += f" --job-name {name} --output %j.out --open-mode append"
        (self.folder / "job.sh").write_text(f"#!/bin/bash\n#SBATCH {options}\n{script}\n")
        return self.shell("sbatch --parsable job.sh").strip()

    def wait(self, job_id):
        """Returns the job's state and exit code, once its nodes are free."""
        self.shell(f'while [ -n "$(squeue --noheader --jobs {job_id})" ]; do sleep 0.3; done')
        shown = self.shell(f"scontrol show job {job_id}")
        return re.search(r"JobState=(\w+).* ExitCode=(\S+)", shown, re.DOTALL).groups()

    def output(self, job_id):
        return (self.folder / f"{job_id}.out").read_text()

    def steps_made(self, training):
        """By rank, as `train.py` has counted them itself."""
        files = self.folder.glob(f"steps/{training}.*")
        return {int(file.suffix[1:]): file.stat().st_size for file in files}

    def wait_for_steps(self, training, count=30):
        eventually(lambda: self.steps_made(training).get(0, 0) >= count)

    def steps_stored(self, attempt):
        """By rank, finished or not. `attempt` is the name that the processes have recorded."""
        sql = "SELECT rank, count(*) n FROM events WHERE name = 'step' AND attempt = ? GROUP BY 1"
        rows = store_sql.query(self.folder / "ticktrace-data/store", "events", sql, attempt)
        return {row["rank"]: row["n"] for row in rows}

    def has_every_step(self, training, attempt):
        """A rank may have begun one more step than it has counted."""
        made = self.steps_made(training)
        stored = self.steps_stored(attempt)
        return made.keys() == stored.keys() and all(0 <= stored[n] - made[n] <= 1 for n in made)

    def attempts(self):
        """The rows of `jobs --all`, none of which may have lost an event."""
        rows = json.loads(self.shell("ticktrace jobs --all --json"))
        assert {(row["dropped"], row["missing"]) for row in rows} <= {(0, 0)}
        return [(row["job"], row["attempt"], row["state"], row["ranks"]) for row in rows]

    def findings(self, attempt, job="llama"):
        """Those that a busy test machine cannot bring about."""
        report = json.loads(self.shell(f"ticktrace report --json --job {job} --attempt {attempt}"))
        return [
            (each["kind"], each["cause"], each["ranks"], each["hosts"])
            for each in report["findings"]
            if each["kind"] in ("dead", "hang", "restart", "data_loss")
        ]
