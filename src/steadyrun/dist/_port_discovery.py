"""How srun's tasks find their meeting's host when nobody has named a port.

Slurm gives tasks no channel to agree on one, and any port computed from the job's number may be
taken. So the job step maps to a few ports. The host takes the first that is free, and tells each
caller the step's name and where its store listens. Callers send nothing, and believe only an
answer with their own step's name, so they neither disturb nor join what holds the other ports.
"""

import contextlib
import hashlib
import socket
import threading
import time
from collections.abc import Iterator

from steadyrun.errors import UsageError

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 30000)  # below those that Linux gives to outgoing connections
_CANDIDATES = 8


def candidate_ports(step: str) -> list[int]:
    digest = hashlib.sha256(step.encode()).digest()
    draws = (int.from_bytes(digest[4 * i : 4 * i + 4], "big") for i in range(_CANDIDATES))
    return [_PORTS[draw % len(_PORTS)] for draw in draws]


def _greeting(step: str) -> bytes:
    return f"steadyrun {step} ".encode()


@contextlib.contextmanager
def announcing(address: str, step: str, store_port: int) -> Iterator[None]:
    """On the host: answer callers until the block ends."""
    done = threading.Event()

    def answer(listener: socket.socket) -> None:
        while not done.is_set():
            with contextlib.suppress(OSError), listener.accept()[0] as caller:
                caller.sendall(_greeting(step) + b"%d\n" % store_port)

    with _listen(address, step) as listener:
        listener.settimeout(0.05)
        thread = threading.Thread(target=answer, args=(listener,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _listen(address: str, step: str) -> socket.socket:
    host = LOOPBACK if address == LOOPBACK else ""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    ports = candidate_ports(step)
    for port in ports:
        with contextlib.suppress(OSError):
            return socket.create_server(
                (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
            )
    raise UsageError(
        f"The ranks cannot meet on {address}: all of the ports {ports} are taken. "
        "Set MASTER_PORT to a free port."
    )


def find_store(address: str, step: str, deadline: float) -> int:
    """On the other ranks: wait for the host, and return its store's port."""
    greeting = _greeting(step)
    ports = candidate_ports(step)
    pause = 0.02
    while time.monotonic() < deadline:
        for port in ports:
            try:
                with socket.create_connection((address, port), timeout=1 + pause) as host:
                    line = host.recv(256)
            except socket.gaierror as error:
                if error.errno != socket.EAI_AGAIN:
                    raise UsageError(
                        f"Cannot look up the ranks' meeting place {address!r}: {error.strerror}. "
                        "Set MASTER_ADDR to an address of the job's first node."
                    ) from None
            except OSError:
                continue
            else:
                if line.startswith(greeting) and line.endswith(b"\n"):
                    return int(line.removeprefix(greeting))
        time.sleep(pause)
        pause = min(2 * pause, 1)
    raise UsageError(
        f"The first task on {address} did not answer in time, on any of the ports {ports}. Look for "
        "an error there. If a firewall is in the way, set MASTER_ADDR and MASTER_PORT."
    )
