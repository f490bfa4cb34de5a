import copy
import dataclasses
import enum
import errno
import json
import os
import pathlib
import pickle
import stat

import numpy as np
import pytest
import torch

from steadyrun import config, paths, viz
from steadyrun.errors import UsageError
from steadyrun.paths import Path
from tests.support import processes


def failing(number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    return fail


def test_write_json_converts_and_is_strict(tmp_path):
    data = {
        "tensor": torch.tensor([1.5, float("inf")], dtype=torch.bfloat16, requires_grad=True),
        "numpy": (np.float32("nan"), np.arange(2), np.bool_(True), np.float64("-inf")),
        "path": Path("a/b"),
        "enum": enum.Enum("Mode", {"FAST": "fast"}).FAST,
        np.int64(3): dataclasses.make_dataclass("Point", ["x"])(None),
    }
    paths.write_json(data, file := tmp_path / "new" / "results.json")
    assert json.loads(file.read_text(), parse_constant=pytest.fail) == {
        "tensor": [1.5, "Infinity"],
        "numpy": ["NaN", [0, 1], True, "-Infinity"],
        "path": "a/b",
        "enum": "fast",
        "3": {"x": None},
    }
    assert file.read_text().startswith('{\n  "tensor"')


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"a": [1, object()]}, TypeError, r"data\['a'\]\[1\] is a object"),
        ({1: "a", "1": "b"}, ValueError, "would both be '1'"),
    ],
)
def test_data_that_json_cannot_hold_leaves_the_earlier_file(tmp_path, data, error, message):
    paths.write_json(1, file := tmp_path / "a.json")
    with pytest.raises(error, match=message):
        paths.write_json(data, file)
    assert file.read_text() == "1\n"


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_leaves_the_earlier_file_and_no_debris(tmp_path, monkeypatch, call):
    paths.write_lines(file := tmp_path / "a.txt", ["old"])
    monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    with pytest.raises(OSError, match=r"No space left.*/a\.txt'"):
        paths.write_lines(file, ["new"])
    assert (os.listdir(tmp_path), file.read_text()) == (["a.txt"], "old\n")


def test_the_file_is_synced_before_it_appears_and_its_folder_after(tmp_path, monkeypatch):
    file, syncs = tmp_path / ("é" * 127), []
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append((os.fstat(fd).st_ino, file.exists())))
    paths.atomic_write(file, b"x")
    assert syncs == [(file.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_symlink_and_a_pipe_are_written_through_and_stay(tmp_path):
    (link := tmp_path / "link").symlink_to("real")
    paths.write_lines(link, ["a"])
    assert (link.is_symlink(), (tmp_path / "real").read_text()) == (True, "a\n")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        paths.write_lines(pipe, ["b"])
        assert (pipe.is_fifo(), reader.read()) == (True, "b\n")
    with pytest.raises(IsADirectoryError):
        paths.write_lines(tmp_path, [])


def test_the_mode_follows_the_umask(tmp_path):
    previous = os.umask(0o002)
    try:
        paths.atomic_write(tmp_path / "a", "x")
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o664


@pytest.mark.parametrize("mode", [0o600, 0o755, 0o444])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    (file := tmp_path / "secrets.yaml").write_text("token: a\n")
    file.chmod(mode)
    config.rewrite(file, file, ["token=b"])
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("token: b\n", mode)


def test_sync_dir_forgives_only_a_file_system_that_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    paths.sync_dir(tmp_path)
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        paths.sync_dir(tmp_path)


def test_write_lines(tmp_path):
    paths.write_lines(file := tmp_path / "a", iter(["é", 2]))
    with pytest.raises(ValueError, match=r"Item 1 .* line break"):
        paths.write_lines(file, ["a", "b\nc"])
    with pytest.raises(TypeError, match="list of lines"):
        paths.write_lines(file, "abc")
    assert file.read_bytes() == "é\n2\n".encode()


def test_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths.ensure_parent("bare.txt").touch()
    assert paths.ensure_dir("a/b") == paths.ensure_dir("a/b") == Path("a/b")
    assert paths.absolute("a/../c") == tmp_path / "c"
    with pytest.raises(FileExistsError, match=r"where a file is.*bare\.txt"):
        paths.ensure_dir("bare.txt")


def test_path_stays_a_path(tmp_path):
    path = Path("/a/b") / "c.YML"
    assert path == pathlib.Path("/a/b/c.YML")
    for other in (path.parent, path + "_x", path - "/a", copy.deepcopy(path)):
        assert type(other) is Path
    assert pickle.loads(pickle.dumps(path)) == path
    assert (path.is_yaml(), path.is_json(), Path("a.json").is_json()) == (True, False, True)
    assert (f"{path}", f"{path:>11}", f"{path:last9}") == (str(path), f" {path}", str(path))
    with pytest.raises(ValueError, match="no format 'lnk'"):
        f"{path:lnk}"
    config.save({"path": path}, tmp_path / "c.yaml")
    assert (tmp_path / "c.yaml").read_text() == "path: /a/b/c.YML\n"


def test_links(tmp_path):
    folder = paths.ensure_dir(tmp_path / "a #1")
    uri = f"{tmp_path.as_uri()}/a%20%231"
    assert f"{folder:link}" == f"{folder:exists}" == uri
    for index in range(25):
        (folder / f"{index:02}").touch()
    text = f"{folder / 'x' / 'y':link}"
    assert text.startswith(f"{uri}/x/y does not exist; {uri} holds '00', '01'")
    assert text.endswith("'09' and 15 more")


def test_new_version_follows_the_highest_number(tmp_path):
    for name in ("version_2", "version_10", "version_99_old"):
        (tmp_path / name).mkdir()
    assert paths.new_version(tmp_path) == tmp_path / "version_11"


def claim_when_told(root, signal):
    processes.wait_until(signal.exists, interval=0.02)
    return [paths.new_version(root).name for _ in range(5)]


def test_32_processes_claim_different_folders(tmp_path):
    jobs = [processes.start(claim_when_told, tmp_path / "a/b", tmp_path / "go") for _ in range(32)]
    (tmp_path / "go").touch()
    names = [name for claimed in processes.results(jobs) for name in claimed]
    assert sorted(names) == sorted(f"version_{number}" for number in range(160))


def claim_on_a_rank(root):
    folder = paths.new_version(root / f"as-rank-{os.environ['RANK']}-names-it")
    with pytest.raises(NotADirectoryError):
        paths.new_version(root / "file" / "runs")
    return folder


def test_rank_zero_settles_the_folder_or_the_error_for_all(tmp_path):
    (tmp_path / "file").touch()
    folders = processes.run_ranks(2, claim_on_a_rank, tmp_path)
    assert folders == [tmp_path / "as-rank-0-names-it" / "version_0"] * 2
    assert sorted(os.listdir(tmp_path)) == ["as-rank-0-names-it", "file"]


def test_a_rank_that_lightning_launched_gets_an_error_and_no_hang(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=r"in setup\(\)"):
        paths.new_version(tmp_path)


@pytest.mark.parametrize(
    "write",
    [
        paths.ensure_dir,
        paths.new_version,
        lambda path: paths.ensure_parent(path).touch(),
        lambda path: paths.write_json({}, path),
        lambda path: paths.write_lines(path, []),
        lambda path: config.save({}, path),
        lambda path: viz.save_grid(torch.zeros(2, 2), path).stat(),
    ],
)
def test_a_leading_tilde_means_home(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write("~/new/out.png")
    assert (tmp_path / "home/new/out.png").exists()
    assert not (tmp_path / "~").exists()


def test_lines_from_a_tensor_are_plain_numbers(tmp_path):
    paths.write_lines(tmp_path / "ids.txt", torch.tensor([3, 5]))
    assert (tmp_path / "ids.txt").read_text() == "3\n5\n"
