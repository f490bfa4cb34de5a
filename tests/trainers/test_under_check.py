"""What `steadyrun check` needs of the two trainers."""

import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
from lightning.pytorch.loggers import CSVLogger

import steadyrun as sr
from steadyrun._check._probe import _lookahead
from steadyrun._session import OBSERVER_VARIABLE, Observer
from tests.trainers import language, modules


class Rehearsal(Observer):
    def redirect(self, options):
        return replace(options, is_rehearsal=True)


def test_a_rehearsal_writes_only_to_its_own_folder(monkeypatch):
    monkeypatch.setenv(OBSERVER_VARIABLE, f"{__name__}:Rehearsal")
    trainer = modules.trainer_for(max_steps=2, logger=CSVLogger("logs"), enable_checkpointing=True)
    sr.lightning.fit(sr.Run("scratch/a"), trainer, modules.Plain(), modules.loader())
    trainer = language.trainer_for(max_steps=2, save_strategy="epoch", report_to=["tensorboard"])
    sr.transformers.train(sr.Run("scratch/b"), trainer)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert {path.parts[0] for path in files} == {"scratch"}
    assert {path.suffix for path in files} >= {".ckpt", ".pt"}


@pytest.mark.parametrize(
    ("later", "is_a_loop"),
    [
        ("sr.lightning.fit(run, trainer, model)", True),
        ("sr.transformers.train(run, trainer)", True),
        ("fit_again(run, trainer, model)", True),
        ("model.train(); scaler.fit(x)", False),
    ],
)
def test_a_later_call_is_seen_as_another_phase(later, is_a_loop, tmp_path, monkeypatch):
    script = ModuleType("a_script")
    script.__file__ = str(tmp_path / "a_script.py")
    lines = ["from steadyrun.lightning import fit as fit_again", "with sr.Run('run') as run:"]
    Path(script.__file__).write_text("\n".join([*lines, "    first()", f"    {later}", ""]))
    monkeypatch.setitem(sys.modules, "a_script", script)
    monkeypatch.setattr(_lookahead, "is_users", lambda name: name == "a_script")
    _lookahead._looping_names.cache_clear()
    try:
        assert _lookahead._may_loop(script.__file__, 3, 2, True) is is_a_loop
    finally:
        _lookahead._looping_names.cache_clear()
        _lookahead._users_modules.cache_clear()
