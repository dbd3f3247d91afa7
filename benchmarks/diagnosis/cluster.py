"""The hosts and containers that one job runs in."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager

from benchmarks.diagnosis.cgroups import ControlGroup
from benchmarks.diagnosis.network import network

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Cluster:
    """A job's network and control groups. Every process that it starts ends with it."""

    def __init__(self, job, stack):
        self._stack = stack
        self._processes = []
        stack.callback(self._reap)  # It runs after the groups have killed their members.
        self.network = stack.enter_context(network(job.hosts))
        self._parent = stack.enter_context(ControlGroup.own().child(f"diagnosis-{os.getpid()}"))
        count = len(job.ranks) // job.ranks_per_container
        self.containers = [self._group(f"container-{number}") for number in range(count)]
        for container in self.containers:
            container.write("memory.limit_in_bytes", job.memory_limit_bytes)

    def start(self, name, command, **options):
        """Starts a command in a group of its own. Returns the group and the process."""
        group = self._group(name)
        process = subprocess.Popen(group.command(*command), start_new_session=True, **options)
        self._processes.append(process)
        return group, process

    def _group(self, name):
        return self._stack.enter_context(self._parent.child(name))

    def _reap(self):
        for process in self._processes:
            process.kill()
            process.wait()


@contextmanager
def cluster_for(job):
    """Makes a job's cluster, and removes all of it at the end. A signal waits for that."""
    stack = ExitStack()
    try:
        yield Cluster(job, stack)
    finally:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            stack.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
