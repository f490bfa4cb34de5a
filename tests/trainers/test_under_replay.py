"""`steadyrun replay` with the two trainers."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import steadyrun as sr
from steadyrun import cli
from steadyrun._check import _family
from tests.support import processes

POISONED = 7


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        x = torch.randn(4).fill_(math.nan) if index == POISONED else torch.randn(4)
        return {"x": x, "labels": index % 2}


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 2))

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.net(x), labels)}


def script(library):
    with sr.Run("run", save_every=1, keep=3) as run:
        if library == "transformers":
            from tests.trainers import language

            options = {"max_steps": 5, "logging_steps": 1, "logging_nan_inf_filter": False}
            sr.transformers.train(run, language.trainer_for(Classifier(), Samples(), **options))
        else:
            from tests.trainers import modules

            class Module(modules.Plain):
                def loss(self, batch):
                    return super().loss((batch["x"], batch["labels"]))

            trainer = modules.trainer_for(max_epochs=1)
            sr.lightning.fit(run, trainer, Module(), DataLoader(Samples(), 2, shuffle=True))
        Path("after").touch()


@pytest.mark.slow
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_a_trainers_step_is_replayed(library, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert processes.start(script, library).wait() == 1
    step = next(row["step"] for row in sr.read_metrics("run") if any(map(math.isnan, row.values())))

    class Forked:
        def __init__(self, command, *, env, **_):
            self.child = processes.start(script, library, env=env)
            self.pid, self.wait = self.child.pid, self.child.wait

        def poll(self):
            return self.child.exit_code

    monkeypatch.setattr(_family, "Popen", Forked)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["replay", "run", "--json", "--", sys.executable])
    report = json.loads(capsys.readouterr().out)
    assert (report["step"], report["history"]["matches"]) == (step, True)
    assert POISONED in report["samples"][0]["indices"]
    assert [bad["samples"] for bad in report["bad_inputs"]] == [[POISONED]]
    assert report["module"]["name"] == "model.net.0"
    assert not Path("after").exists()
