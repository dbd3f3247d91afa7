"""Lets jobs take turns, through two named pipes each: a launcher may not pass standard input on."""

import contextlib
import os
import select
import subprocess
import tempfile
from pathlib import Path

_TIMEOUT_SECONDS = 300


@contextlib.contextmanager
def started(command, variables):
    """Starts a job, and yields a function that has it run a round and returns its measurement."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.mkfifo(folder / "requests")
        os.mkfifo(folder / "answers")
        # Opening both ends does not wait for the job.
        requests = os.open(folder / "requests", os.O_RDWR)
        answers = os.open(folder / "answers", os.O_RDWR)
        log = folder / "log"

        def run_round(request):
            os.write(requests, f"{request}\n".encode())
            is_answered, _, _ = select.select([answers], [], [], _TIMEOUT_SECONDS)
            assert is_answered, log.read_text()
            return float(os.read(answers, 64))

        with log.open("w") as output:
            environment = variables | {"TURNS": name}
            job = subprocess.Popen(
                command, env=environment, cwd=folder, stdout=output, stderr=subprocess.STDOUT
            )
        try:
            yield run_round
        finally:
            os.close(requests)  # The job ends when its requests do.
            exit_code = job.wait(_TIMEOUT_SECONDS)
            os.close(answers)
        assert exit_code == 0, log.read_text()
        run_round.log = log.read_text()
