"""Two network namespaces joined by one cable: two hosts that share their files.

They live in a user namespace of their own, so this machine's network is left as it is.
"""

import contextlib
import subprocess
from dataclasses import dataclass

from tests.support.require import program, require


@dataclass(frozen=True)
class Host:
    prefix: list[str]  # put before a command to run it there
    address: str
    interface: str


@contextlib.contextmanager
def two_hosts():
    ip, nsenter, unshare = map(program, ["ip", "nsenter", "unshare"])
    with contextlib.ExitStack() as stack:

        def hold(*command):
            """Make a namespace, which lasts until its holder's input is closed."""
            argv = [*command, "--net", "sh", "-c", "echo ready; read _"]
            holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            require(holder.stdout.readline(), "this user may not make network namespaces")
            enter = [nsenter, f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
            return holder.pid, enter

        _, first = hold(unshare, "--map-root-user")
        pid, second = hold(*first, unshare)
        hosts = [Host(first, "192.0.2.1", "cable0"), Host(second, "192.0.2.2", "cable1")]

        def configure(host, command):
            subprocess.run([*host.prefix, ip, *command.split()], check=True)

        configure(hosts[0], f"link add cable0 type veth peer name cable1 netns {pid}")
        for host in hosts:
            configure(host, f"address add {host.address}/24 dev {host.interface}")
            configure(host, f"link set {host.interface} up")
            configure(host, "link set lo up")
        yield hosts
