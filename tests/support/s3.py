"""SeaweedFS's S3 server on loopback, and a proxy that makes the way to it unreliable."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import wait_until
from tests.support.require import program

INSTALLED = Path(__file__).parents[2] / ".seaweedfs" / "bin" / "weed"  # by .ci/run
BUCKET = "runs"
KEY, SECRET = "dummy-key", "dummy-secret-0123456789"


def variables_for(port):
    """They send every S3 client to this port, and nowhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def client(port):
    """botocore's own, so that a test can look at the bucket without steadyrun."""
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(proxies={}, retries={"total_max_attempts": 1}),
    )


@contextlib.contextmanager
def private_s3(folder):
    """Yields the server's port. It checks signatures, and has one empty bucket."""
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    with contextlib.ExitStack() as probes:  # held together, so that no two are the same
        sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        ports = {name: each.getsockname()[1] for name, each in zip(names, sockets, strict=True)}
    login = {"accessKey": KEY, "secretKey": SECRET}
    users = {"identities": [{"name": "test", "credentials": [login], "actions": ["Admin"]}]}
    (folder / "users.json").write_text(json.dumps(users))
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 100,
        "volume.minFreeSpace": 0,
        "s3": "true",
        "s3.config": folder / "users.json",
        "s3.port.iceberg": 0,
    }
    weed = INSTALLED if INSTALLED.exists() else program("weed")
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    log, port = folder / "weed.log", ports["s3.port"]
    with (
        open(log, "wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, cwd=folder, env={}) as server,
        contextlib.closing(client(port)) as s3,
    ):

        def takes_objects():
            assert server.poll() is None, log.read_text()
            with contextlib.suppress(Exception):
                s3.create_bucket(Bucket=BUCKET)
            with contextlib.suppress(Exception):
                s3.put_object(Bucket=BUCKET, Key="first", Body=bytes(100_000))
                return s3.delete_object(Bucket=BUCKET, Key="first")

        try:
            wait_until(takes_objects, 120, interval=0.2, explain=log.read_text)
            yield port
        finally:
            server.kill()
            for number in ports.values():
                for part in ("filer", "s3", "master-grpc", "volume-grpc", "filer-grpc", "s3-grpc"):
                    with contextlib.suppress(OSError):
                        os.unlink(f"/tmp/seaweedfs-{part}-{number}.sock")


class Request(NamedTuple):
    method: str
    path: str
    size: int = 0  # of the answer


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may wait, and returns None or one of these:

    "503", "501"; "cut", before the server sees the request; "lost", after it has acted on it;
    "half", within the answer's body; and "flip", for a wrong bit in the request's body.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.port = upstream, self.server_address[1]
        self.fault = lambda request: None
        self.answered = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def handle_error(self, request, client_address):
        """A client that was killed."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path)
        fault = "cut" if len(body) < size else self.server.fault(request)
        self.close_connection = fault in ("cut", "lost", "half")
        if fault in ("503", "501"):
            code = "SlowDown" if fault == "503" else "NotImplemented"
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            return self.answer(int(fault), [("Content-Length", len(text))], text)
        if fault == "cut":
            return
        if fault == "flip":
            body = bytes([body[0] ^ 1]) + body[1:]
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        link = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        with contextlib.closing(link):
            link.request(self.command, self.path, body, headers)
            reply = link.getresponse()
            data, fields = reply.read(), reply.getheaders()
        self.server.answered.append(request._replace(size=len(data)))
        if reply.chunked:
            fields = [
                *(f for f in fields if f[0] != "Transfer-Encoding"),
                ("Content-Length", len(data)),
            ]
        if fault != "lost":
            self.answer(reply.status, fields, data[: len(data) // 2] if fault == "half" else data)

    def answer(self, status, fields, data):
        self.send_response_only(status)
        for name, value in fields:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *words):
        pass
