import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from dataclasses import replace

import pytest

from tests.remote.runs import train
from tests.support.processes import wait_until
from tests.support.s3 import BUCKET, Proxy, private_s3, variables_for
from tests.support.sshd import private_sshd


@pytest.fixture(scope="package")
def _server(tmp_path_factory):
    """With one shared connection, as the docs advise: a push logs in dozens of times."""
    with (
        private_sshd(tmp_path_factory.mktemp("sshd")) as server,
        tempfile.TemporaryDirectory() as short,  # a socket's path has at most 107 bytes
    ):
        rsh = [*shlex.split(server.rsh), "-S", f"{short}/ssh"]
        with subprocess.Popen([*rsh, "-M", "-N", server.host], stdin=subprocess.DEVNULL) as shared:
            try:
                wait_until(lambda: os.listdir(short), 30)
                yield replace(server, rsh=shlex.join(rsh))
            finally:
                shared.terminate()


@pytest.fixture
def sshd(_server, monkeypatch):
    monkeypatch.setenv("RSYNC_RSH", _server.rsh)
    return _server


@pytest.fixture(scope="package")
def s3_port(tmp_path_factory):
    with private_s3(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """An empty place in the bucket."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in variables_for(s3_port).items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(s3, s3_port, monkeypatch):
    """From here on, the way to `s3` leads through it."""
    with Proxy(s3_port) as server:
        for name, value in variables_for(server.port).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(
    params=["folder", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("ssh", "s3"))]
)
def far(request, tmp_path):
    """The address of a place that is not there yet, in each kind of store."""
    if request.param == "s3":
        return request.getfixturevalue("s3")
    host = f"{request.getfixturevalue('sshd').host}:" if request.param == "ssh" else ""
    return f"{host}{tmp_path}/far/run"


@pytest.fixture(params=["folder", pytest.param("ssh", marks=pytest.mark.slow)])
def via(request):
    """What goes before a path here, to reach it as a folder and over ssh."""
    return f"{request.getfixturevalue('sshd').host}:" if request.param == "ssh" else ""


@pytest.fixture(scope="package")
def _trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    train(root / "stopped", stop_at=8)
    return root / "stopped", train(root / "whole")


@pytest.fixture
def run(_trained, tmp_path):
    """A run that stopped at step 8 of 16, with checkpoints at steps 3 (the best), 6 and 8."""
    return shutil.copytree(_trained[0], tmp_path / "run")


@pytest.fixture
def uninterrupted(_trained):
    """What `train` returns for a run that nothing disturbs."""
    return _trained[1]


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"
