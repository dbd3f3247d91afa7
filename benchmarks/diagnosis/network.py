"""A network namespace for each host, with a link from each to a switch in one more."""

import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

INTERFACE = "eth0"


def address_of(host):
    return f"192.0.2.{host + 1}"


class Namespace:
    """A network namespace. It has no name, so it is gone with its last process."""

    def __init__(self, pid):
        self.pid = pid
        self.path = f"/proc/{pid}/ns/net"

    def command(self, *command):
        """Returns a command that runs in the namespace."""
        return ["nsenter", f"--net={self.path}", *map(str, command)]

    def configure(self, program, *lines):
        """Gives commands to `ip` or `tc`."""
        command = self.command(program, "-batch", "-")
        subprocess.run(command, input="\n".join(lines), text=True, check=True)


class Network:
    """The hosts of one job."""

    def __init__(self, switch, hosts):
        self._switch = switch
        self.hosts = hosts

    def bytes_of(self, host):
        """Returns what a host has received or sent so far, whichever is more."""
        table = Path(f"/proc/{self.hosts[host].pid}/net/dev").read_text()
        columns = table.partition(f"{INTERFACE}:")[2].split()
        return max(int(columns[0]), int(columns[8]))

    def limit(self, host, bytes_per_second):
        """Limits a host's link in both directions. Its queue is too long to drop anything."""
        bucket = f"root tbf rate {round(8 * bytes_per_second)}bit burst 2kb limit 16mb"
        self.hosts[host].configure("tc", f"qdisc add dev {INTERFACE} {bucket}")
        self._switch.configure("tc", f"qdisc add dev port{host} {bucket}")


@contextmanager
def _namespace():
    holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise subprocess.CalledProcessError(process.wait(), holder)
        yield Namespace(process.pid)


@contextmanager
def network(host_count):
    """Makes a network of so many hosts, which reaches nothing else."""
    with ExitStack() as stack:
        switch, *hosts = (stack.enter_context(_namespace()) for _ in range(host_count + 1))
        switch.configure("ip", "link add name switch up type bridge")
        for number, host in enumerate(hosts):
            switch.configure(
                "ip",
                f"link add name port{number} type veth peer name {INTERFACE} netns {host.pid}",
                f"link set dev port{number} master switch up",
            )
            host.configure(
                "ip",
                f"address add {address_of(number)}/24 dev {INTERFACE}",
                f"link set dev {INTERFACE} up",
                "link set dev lo up",
            )
        yield Network(switch, hosts)
