import os

import pytest

from steadyrun.errors import CommandError
from steadyrun.remote import fetch

pytestmark = pytest.mark.slow


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def read(root):
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


@pytest.fixture
def here(tmp_path):
    return tmp_path / "here"


@pytest.fixture
def there(tmp_path):
    return write(tmp_path / "there", {"run/log.txt": "log", "run/other.txt": "other"})


@pytest.mark.parametrize("form", ["relative", "local", "remote"])
def test_a_file_keeps_its_path(sshd, here, there, form):
    path = {"relative": "", "local": f"{here}/", "remote": f"{there}/"}[form] + "run/log.txt"
    assert fetch(path, there, here, sshd.host) == here / "run/log.txt"
    assert read(here) == {"run/log.txt": "log"}
    assert os.listdir(here) == ["run"]


def test_a_checkpoints_manifest_arrives_last(sshd, here, there, monkeypatch):
    files = {f"step-1/{name}": name for name in ("a", "manifest.json", "z", "sub/b")}
    write(there, files)
    arrivals, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: (arrivals.append(b.name), replace(a, b)))
    fetch("step-1/", there, here, sshd.host)
    assert read(here) == files
    assert arrivals[3:] == ["manifest.json"]


@pytest.mark.parametrize(
    "name",
    [
        "two  words ",
        """it's "quoted\"""",
        "; echo a",
        "$(echo b) `echo c` $HOME",
        "--version",
        "a*",
        "[a]?",
        "back\\slash",
        "back\\slash*",
        "{a,b}",
        "# hash",
        "line\nbreak",
        "colon:é",
    ],
)
def test_names_are_plain_text(sshd, tmp_path, monkeypatch, name):
    for folder in ("ab", name):  # "ab" is what the patterns would match
        write(tmp_path / "there" / folder, {f"{name}/{name}": folder, "ab/ab": "decoy"})
    monkeypatch.chdir(tmp_path)
    fetch(f"{name}/{name}", tmp_path / "there" / name, name, sshd.host)
    assert read(tmp_path / name) == {f"{name}/{name}": name}


def test_tilde_is_the_remote_home(sshd, here):
    write(sshd.home, {"my runs/~": "a", "b": "b"})
    assert fetch("~", "~/my runs", here, sshd.host).read_text() == "a"
    assert fetch("b", "~", here, sshd.host).read_text() == "b"


def test_a_symlink_brings_its_content(sshd, here, there):
    (there / "last").symlink_to("run/log.txt")
    assert fetch("last", there, here, sshd.host).read_text() == "log"


def test_fetching_again_mends_only_what_differs(sshd, here, there):
    run = fetch("run", there, here, sshd.host)
    intact, damaged = (run / "other.txt").stat(), (run / "log.txt").stat()
    write(run, {"log.txt": "lOg", "mine.txt": "mine"})
    os.utime(run / "log.txt", ns=(damaged.st_atime_ns, damaged.st_mtime_ns))
    fetch("run", there, here, sshd.host)
    assert read(run) == {"log.txt": "log", "other.txt": "other", "mine.txt": "mine"}
    assert (run / "other.txt").stat().st_ino == intact.st_ino


def test_a_transfer_that_fails_half_way_changes_nothing(sshd, here, there):
    write(here, {"run/log.txt": "old"})
    (there / "run/broken").symlink_to("nowhere")
    with pytest.raises(CommandError, match="broken"):
        fetch("run", there, here, sshd.host)
    assert read(here) == {"run/log.txt": "old"}


@pytest.mark.parametrize(("path", "folder"), [("absent", ""), ("run", "absent")])
def test_what_is_missing_is_named(sshd, here, there, path, folder):
    with pytest.raises(CommandError, match=r"(?s)Cannot fetch.*absent\W+(failed: )?No such file"):
        fetch(path, there / folder, here, sshd.host)
    assert os.listdir(here) == []


@pytest.mark.parametrize("host", ["", "-V", "me@-V", "a b", "cluster:", "a/b", None])
def test_bad_hosts(sshd, here, there, host):
    with pytest.raises(ValueError, match="is not a host"):
        fetch("run", there, here, host)
    assert not here.exists()


@pytest.mark.parametrize("path", ["", ".", "../there/run", "run/../..", "/elsewhere", "a\0b"])
def test_bad_paths(sshd, here, there, path):
    with pytest.raises(ValueError, match="must name something inside"):
        fetch(path, there, here, sshd.host)
