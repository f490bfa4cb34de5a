"""moto's S3 server on a loopback port."""

import contextlib
import os
import subprocess
import sys
import urllib.request

from tests.support.processes import free_port, wait_until

BUCKET = "runs"


@contextlib.contextmanager
def private_s3(folder):
    """Yields the variables that send every S3 client to this server, and nowhere else."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    log = folder / "moto.log"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        open(log, "wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables) as moto,
    ):
        try:
            wait_until(lambda: "Running on" in log.read_text(), 60, explain=log.read_text)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(urllib.request.Request(f"{endpoint}/{BUCKET}", method="PUT")).close()
            yield variables
        finally:
            moto.terminate()
