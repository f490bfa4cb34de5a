"""The real rsync, behind a stand-in with the limits of those that come with macOS."""

import os
import shlex

import pytest

from steadyrun._store import SshStore, _rsync, unwatched
from steadyrun.errors import CommandError
from steadyrun.remote import fetch
from tests.remote.runs import steadyrun, tree
from tests.support.require import program

pytestmark = pytest.mark.slow

# Both 2.6.9 and openrsync know these. --rsync-path is left out, since openrsync mangles it.
STAND_IN = """\
#!/bin/sh
for word; do
    case ${word%%=*} in
    --checksum | --chmod | --compare-dest | --copy-links | --files-from | --from0) ;;
    --ignore-times | --list-only | --omit-dir-times | --out-format | --recursive | --rsh) ;;
    --times) ;;
    -*) echo "rsync: $word: unknown option" >&2; exit 1 ;;
    esac
done
exec RSYNC --protocol=29 "$@"
"""


@pytest.fixture(autouse=True)
def _macos(tmp_path, monkeypatch):
    (tmp_path / "rsync").write_text(STAND_IN.replace("RSYNC", shlex.quote(program("rsync"))))
    (tmp_path / "rsync").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_push_pull_and_fetch(sshd, run, copy, tmp_path):
    far = tmp_path / "it's  far"
    assert steadyrun("push", run, f"{sshd.host}:{far}").status == 0
    assert steadyrun("pull", f"{sshd.host}:{far}", copy).status == 0
    assert tree(copy) == tree(run)
    fetched = fetch("run.json", far, tmp_path / "one", sshd.host)
    assert fetched.read_bytes() == (run / "run.json").read_bytes()


def test_a_missing_file_is_passed_over_and_no_other_failure(sshd, run, copy):
    store, names = SshStore(sshd.host, str(run)), ["gone", "gone too/a\nb", "run.json"]
    assert list(store.stat(names)) == ["run.json"] and not store.stat(["gone"])
    store.get(names, copy, unwatched)
    assert os.listdir(copy) == ["run.json"]
    (run / "loop").symlink_to("loop")
    with pytest.raises(CommandError, match="loop"):
        store.get([*names, "loop/file"], copy, unwatched)


def test_sizes_as_each_rsync_lists_them(monkeypatch):
    sizes = {"openrsync": "", "old": "1234567", "new": "1,234,567", "German": "1.234.567"}
    lines = [f"-rw-r--r-- {size:>11} 2024/01/02 03:04:05 {name}" for name, size in sizes.items()]
    monkeypatch.setattr(_rsync, "listing", lambda *arguments: lines)
    assert [stat.size for stat in SshStore("host", "run").files().values()] == [0, *3 * [1234567]]
