"""A disk that is really full: a small tmpfs, in a mount namespace that ends with the test."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from steadyrun.checkpoint import _checkpoints
from steadyrun.errors import SteadyrunError
from tests.faults.job import train
from tests.support.bits import outcome
from tests.support.require import program, require

STEPS, PAGE = 5, 4096


def fill(path, leave):
    with open(path, "wb", buffering=0) as stream:
        with pytest.raises(OSError) as caught:
            while True:
                stream.write(bytes(PAGE))
        assert caught.value.errno == errno.ENOSPC
        stream.truncate(stream.tell() - leave)


def main(disk):
    """Fill the disk before the run or during it, leaving ever more room, until the run fits."""
    _checkpoints._RETRY_AFTER = (0, 0)
    run, ballast, refusals = disk / "run", disk / "ballast", 0
    train(run, STEPS)
    expected = outcome(run)
    for step in (0, 3):
        for pages in range(32):
            shutil.rmtree(run)

            def hook(run, step=step, pages=pages):
                if run.step == step:
                    run._entered.checkpoints.wait()
                    fill(ballast, pages * PAGE)

            if not step:
                fill(ballast, pages * PAGE)
            fits = False
            try:
                train(run, STEPS, hook=hook)
                fits = True
            except SteadyrunError as error:
                assert os.strerror(errno.ENOSPC) in str(error)
                refusals += 1
            with suppress(SteadyrunError):  # a rerun before anyone has made room
                train(run, STEPS)
            ballast.unlink()
            assert train(run, STEPS) >= step - 1
            assert outcome(run) == expected
            assert not list(run.rglob("*.tmp"))
            if fits:
                break
        assert fits
    print(refusals)


@pytest.mark.slow
def test_a_full_disk_is_explained_and_costs_no_checkpoint(tmp_path):
    private = [program("unshare"), "--map-root-user", "--mount"]
    mount = [program("mount"), "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    allowed = subprocess.run([*private, *mount], capture_output=True).returncode == 0
    require(allowed, "this user may not mount a tmpfs")
    script = '"$1" -t tmpfs -o size=256k tmpfs "$2" && exec "$3" -m "$4" "$2"'
    done = subprocess.run(
        [*private, "sh", "-c", script, "sh", mount[0], tmp_path, sys.executable, __name__],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 10


if __name__ == "__main__":
    main(Path(sys.argv[1]))
