"""What is interrupted. Each scenario works below `root`, and has four parts:

- `prepare` makes the folder that it starts from.
- `act` is what the fault strikes.
- `safe` is a number for how much has been promised so far, which no fault may take back.
- `recover` does the same again, checks that promise, and returns what came of it.
"""

import re
import shutil
from contextlib import suppress
from unittest import mock

import torch

import steadyrun as sr
from steadyrun._format import _manifest
from steadyrun._format._manifest import read_manifest
from steadyrun._format._verify import verify_checkpoint
from steadyrun.cli._rollback import rollback
from steadyrun.errors import CheckpointError
from tests.faults.job import train
from tests.remote.faults import pull
from tests.run.training import crash, record, saved_steps
from tests.support.bits import bits, contents, flip_bit, outcome


def _is_intact(folder):
    with suppress(CheckpointError):
        verify_checkpoint(read_manifest(folder))
        return True
    return False


def _names(folder):
    """All but what a fault may change: the log, what is set aside, and tensor files' names."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return sorted(n for n in names if not re.search(r"damaged-|log\.txt|\.safetensors", n))


class Scenario:
    is_exposed = True  # while it is not, faults pass it by


class FirstStart(Scenario):
    steps, done = 1, 0

    def __init__(self, root):
        self.root, self.run = root, root / "runs/job"
        self.options = {}

    def prepare(self):
        if self.done:
            crash(train, self.run, self.done + 1, self.done + 1, **self.options)

    def act(self):
        return train(self.run, self.steps, **self.options)

    def safe(self):
        if not (self.run / "run.json").exists():
            return 0
        recorded = record(self.run)["checkpoint"] or 0
        steps = [step for step in saved_steps(self.run) if step <= recorded]
        return max((s for s in steps if _is_intact(self._checkpoint(s))), default=0)

    def recover(self, safe):
        first = train(self.run, self.steps, **self.options)
        assert first >= safe, f"step {safe} was safe, and the rerun began at {first}"
        assert all(_is_intact(self._checkpoint(step)) for step in saved_steps(self.run))
        facts = {k: v for k, v in record(self.run).items() if k not in ("id", "attempts")}
        return outcome(self.run), facts, _names(self.run), (self.run / "config.yaml").read_text()

    def _checkpoint(self, step):
        return self.run / f"checkpoints/step-{step:08d}"


class Save(FirstStart):
    """The only checkpoint is replaced."""

    steps, done = 2, 1

    def __init__(self, root):
        super().__init__(root)
        self.options = {"keep": 1}


class Prune(FirstStart):
    """The third save links to a file of the first, which is then deleted."""

    steps, is_exposed = 3, False  # until the third step: the others show what comes before

    def act(self):
        train(self.run, self.steps, hook=lambda run: setattr(self, "is_exposed", run.step == 3))


class Resume(FirstStart):
    """A finished run whose best checkpoint is an old one."""

    steps = 3

    def __init__(self, root):
        super().__init__(root)
        self.options = {"keep": 1, "best": "min:age"}

    def prepare(self):
        self.act()


class Score(FirstStart):
    """A value that is logged after the loop goes into the last manifest."""

    def __init__(self, root):
        super().__init__(root)
        self.options = {"score": 0.5}

    def prepare(self):
        train(self.run, self.steps)


class Fallback(FirstStart):
    steps, done = 2, 2

    def prepare(self):
        super().prepare()
        flip_bit(min(self._checkpoint(2).glob("*.safetensors")))


class Misread(FirstStart):
    """A fallback from a checkpoint that the next attempt can read after all."""

    steps, done = 2, 2

    def act(self):
        errors = [_manifest.damaged(self._checkpoint(2), "it cannot be read"), None]
        with mock.patch("steadyrun.checkpoint._recovery.verify_checkpoint", side_effect=errors):
            super().act()

    def safe(self):
        return 1


class Fork(FirstStart):
    steps = 2

    def __init__(self, root):
        super().__init__(root)
        self.options = {"fork_from": root / "parent/checkpoints/step-00000002"}

    def prepare(self):
        train(self.root / "parent", 2, keep=1)


class Heal(FirstStart):
    """The script's third step asks to go back past the checkpoint of the second."""

    steps, done = 4, 2

    def __init__(self, root):
        super().__init__(root)
        self.options = {"hook": lambda run: run.step == 3 and run.rollback(steps=2)}

    def prepare(self):
        crash(train, self.run, 3, 3)

    def safe(self):
        return 1

    def recover(self, safe):
        train(self.run, self.steps, **self.options)
        [entry] = record(self.run)["rollbacks"]
        aside = self.run / entry["abandoned"]
        assert any(map(_is_intact, aside.glob("step-00000002*")))
        return outcome(self.run), entry["skipped"], saved_steps(self.run)


class RollBack(Heal):
    """The same by the command, which is given again if it was cut off."""

    def __init__(self, root):
        super().__init__(root)
        self.options = {}

    def act(self):
        rollback(self.run, ["2-3"])

    def recover(self, safe):
        self.act()
        assert [row["step"] for row in sr.read_metrics(self.run / "abandoned/1")] == [2]
        return super().recover(safe)


class Pull(FirstStart):
    steps = 2

    def prepare(self):
        train(self.root / "far", 2, keep=1)

    def act(self):
        pull(self.root / "far", self.run)

    def safe(self):
        return 0

    def recover(self, safe):
        self.act()
        return contents(self.run), _names(self.run)


class Export(Scenario):
    """Into a new folder. Whatever loads afterwards is one whole export, never a mix of two."""

    old_shard_bytes, shard_bytes = None, 1000

    def __init__(self, root):
        self.root, self.target = root, root / "exports/model"
        self.weights = [{name: torch.full([4], n) for name in "ab"} for n in (1.0, 2.0)]
        self._is_done = False

    def prepare(self):
        if self.old_shard_bytes:
            sr.checkpoint.save(self.root / "old", self.weights[0])
            sr.checkpoint.export(self.root / "old", self.target, shard_bytes=self.old_shard_bytes)
            shutil.rmtree(self.root / "old")
        sr.checkpoint.save(self.root / "new", self.weights[1])

    def act(self):
        self._export()
        self._is_done = True

    def safe(self):
        """0 for nothing, 1 for either export, and 2 for the new one."""
        in_place = self.old_shard_bytes == self.shard_bytes  # new shards take the old ones' names
        return 2 if self._is_done else int(bool(self.old_shard_bytes) and not in_place)

    def recover(self, safe):
        try:
            found = 1 + list(map(bits, self.weights)).index(bits(sr.load_weights(self.target)))
        except (CheckpointError, FileNotFoundError):
            found = 0
        assert found >= safe, f"export {safe} was safe, and {found} is there"
        self._export()
        return bits(sr.load_weights(self.target)), sorted(p.name for p in self.target.iterdir())

    def _export(self):
        sr.checkpoint.export(self.root / "new", self.target, shard_bytes=self.shard_bytes)


class ExportOverShards(Export):
    old_shard_bytes = 16


class ExportShardsOverOneFile(Export):
    old_shard_bytes, shard_bytes = 1000, 16


class ExportShardsOverShards(Export):
    old_shard_bytes, shard_bytes = 16, 16


class Replace(Export):
    """`sr.checkpoint.save` over an earlier checkpoint."""

    def prepare(self):
        sr.checkpoint.save(self.target, self.weights[0])

    def safe(self):
        return 1 + self._is_done

    def recover(self, safe):
        weights, names = super().recover(safe)
        return weights, len(names)  # the names count the saves

    def _export(self):
        sr.checkpoint.save(self.target, self.weights[1])
