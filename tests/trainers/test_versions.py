"""Both ends of what the extras allow. The other tests here run on the newest."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import processes
from tests.support.require import require
from tests.trainers.resuming import assert_resumes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
LINES = Path(__file__).with_name("oldest.txt").read_text().splitlines()
OLDEST = dict(line.split("==") for line in LINES if not line.startswith("#"))


def minor(text):
    return Version(text).release[:2]


def test_the_extras_allow_what_is_tested_and_no_more():
    from steadyrun.lightning import _private as lightning
    from steadyrun.transformers import _private as transformers

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    bounds = {
        one.name: {bound.operator: minor(bound.version) for bound in one.specifier}
        for one in map(Requirement, extras["lightning"] + extras["transformers"] + extras["test"])
    }
    assert bounds["accelerate"] == {">=": minor(OLDEST["accelerate"])}
    known = {"lightning": lightning, "pytorch-lightning": lightning, "transformers": transformers}
    for name, private in known.items():
        oldest, newest = minor(OLDEST[name]), minor(version(name))
        assert (oldest, newest) == private.TESTED, name
        assert bounds[name] == {">=": oldest, "<": (newest[0], newest[1] + 1)}, name


def resume_on(packages, root):
    """Returns the versions that it ran on."""
    sys.path.insert(0, packages)
    sys.modules["kernels"] = None  # the installed one needs a newer huggingface_hub
    import pytorch_lightning

    from tests.trainers import modules, test_lightning, test_transformers

    class Other(modules.Steps, pytorch_lightning.LightningModule):
        pass

    validation = {"max_epochs": 2, "val_check_interval": 2, "accumulate_grad_batches": 2}
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "gradient_accumulation_steps": 2}
    jobs = {
        "lightning": test_lightning.fitting(modules.Rich, modules.Data, **validation),
        "pytorch_lightning": test_lightning.fitting(Other, package=pytorch_lightning, max_steps=6),
        "transformers": test_transformers.training(max_steps=6, **evaluation),
    }
    for name, job in jobs.items():
        assert_resumes(job, root / name, [2, 5])
    return {name.replace("_", "-"): sys.modules[name].__version__ for name in (*jobs, "accelerate")}


@pytest.mark.slow
def test_the_oldest_resume_exactly(tmp_path):
    packages = ROOT / ".venv-oldest"
    require(packages.exists(), "`make test-slow` installs the oldest trainers")
    assert processes.start(resume_on, str(packages), tmp_path).result.items() <= OLDEST.items()
