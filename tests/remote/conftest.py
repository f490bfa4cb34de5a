import pytest

from tests.support.sshd import private_sshd


@pytest.fixture(scope="package")
def _server(tmp_path_factory):
    with private_sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def sshd(_server, monkeypatch):
    monkeypatch.setenv("RSYNC_RSH", _server.rsh)
    return _server
