"""Nested loops restore one checkpoint twice, and phases restore one after another."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import steadyrun as sr
from steadyrun._changes import Change
from steadyrun._format import read_manifest
from steadyrun._tensors import History
from steadyrun._tracking import Registry
from steadyrun.checkpoint import Reader, commit
from steadyrun.dist import Team
from tests.run.test_captured_state import Adapted
from tests.run.test_tracking import descend
from tests.support.bits import bits


class Script:
    def __init__(self, lr=0.1, patience=3):
        torch.manual_seed(0)
        self.model = nn.Sequential(Adapted(), nn.Linear(3, 1).requires_grad_(False))
        self.model.register_buffer("seen", torch.zeros(0))
        self.opt = torch.optim.Adam(self.model[0].parameters(), lr)
        self.sched = schedulers.CosineAnnealingLR(self.opt, 9)
        self.state = {"losses": [], "patience": patience}

    def objects(self):
        return {**vars(self), "model": sr.trainable(self.model)}

    def step(self):
        self.state["losses"].append(descend(self.model.train(), self.opt, torch.ones(3)).item())
        self.model.seen = torch.cat([self.model.seen, torch.ones(1)])
        self.sched.step()

    def next_phase(self):
        self.model[1].requires_grad_()
        self.opt = torch.optim.SGD(self.model[1].parameters(), 0.01, momentum=0.9)
        self.sched = schedulers.StepLR(self.opt, 1, 0.5)
        self.state["losses"] = []
        return {"opt": self.opt, "sched": self.sched}

    def bits(self):
        flags = [(m.training, getattr(m, "merged", None)) for m in self.model.modules()]
        flags += [p.requires_grad for p in self.model.parameters()]
        states = [part.state_dict() for part in (self.model, self.opt, self.sched)]
        return bits([flags, states, self.state])


def stored(folder, script, steps, *, ends_in_eval=False):
    with sr.Run(folder) as run:
        run.track(**script.objects())
        for _ in run.steps(steps=steps):
            script.step()
            script.model.train(not ends_in_eval)
    return Reader(read_manifest(sr.checkpoint.find(folder)))


@contextlib.contextmanager
def registry_of(script):
    with contextlib.closing(Registry(Team(), torch.device("cpu"), lambda: 0)) as registry:
        for name, obj in script.objects().items():
            registry.add(name, obj)
        registry.note_as_built()
        yield registry


@pytest.mark.parametrize("lr", [0.1, 0.05])
def test_a_second_restore_undoes_what_ran_in_between(tmp_path, lr):
    reader = stored(tmp_path, Script(), 3, ends_in_eval=True)
    script, arguments = Script(lr, 5), ([Change("lr", 0.1, lr)], ["state.patience"])
    with registry_of(script) as registry:
        changes, first = registry.restore(reader, *arguments), script.bits()
        script.step()
        script.model.requires_grad_()
        script.state["patience"] = 0
        registry.note_as_built()
        assert registry.restore(reader, *arguments) == changes
    assert script.bits() == first
    assert {change.name for change in changes} == {"state.patience", *["opt.lr"] * (lr != 0.1)}
    assert script.opt.param_groups[0]["lr"] == pytest.approx(0.75 * lr)


def test_the_code_between_two_restores_may_add_its_group_again(tmp_path):
    def unfreeze(script):
        script.opt.add_param_group({"params": script.model[1].requires_grad_().parameters()})

    with sr.Run(tmp_path) as run:
        run.track(**(original := Script()).objects())
        for _ in run.steps(steps=1):
            unfreeze(original)
            descend(original.model, original.opt, torch.ones(3))
    reader = Reader(read_manifest(sr.checkpoint.find(tmp_path)))
    with registry_of(script := Script()) as registry:
        registry.restore(reader, [], [])
        unfreeze(script)
        registry.note_as_built()
        registry.restore(reader, [], [])
        assert script.bits() == original.bits()
        with pytest.raises(ValueError, match="more than one parameter group"):
            unfreeze(script)


def test_one_phase_after_another(tmp_path):
    first = stored(tmp_path / "first", original := Script(), 2)
    script = Script()
    with registry_of(script) as registry:
        assert registry.restore(first, [], []) == []
        old = weakref.ref(script.opt)
        for name, obj in script.next_phase().items():
            registry.add(name, obj)
        assert not getattr(old(), "_optimizer_step_post_hooks", None)
        registry.note_as_built()
        script.step()
        original.next_phase()
        original.step()
        assert script.bits() == original.bits()
        with registry.snapshot({"steadyrun.more": 1}) as snapshot:
            commit(tmp_path / "second", snapshot, first.manifest.meta, Team(), History())

    script = Script()
    with registry_of(script) as registry:
        registry.restore(first, [], [])
        for name, obj in script.next_phase().items():
            registry.add(name, obj)
        losses = script.state["losses"]
        registry.note_as_built()
        assert registry.restore(Reader(read_manifest(tmp_path / "second")), [], []) == []
    assert script.bits() == original.bits()
    assert script.state["losses"] is losses


@pytest.mark.parametrize(("tracked_again", "changes"), [(False, []), (True, ["opt.lr"])])
def test_a_rate_set_between_phases_is_a_setting_once_tracked_again(
    tmp_path, tracked_again, changes
):
    first = stored(tmp_path / "first", Script(), 1)
    for lr in (0.5, 0.25):
        with registry_of(script := Script()) as registry:
            registry.restore(first, [], [])
            script.opt.param_groups[0]["lr"] = lr
            if tracked_again:
                registry.add("opt", script.opt)
                registry.add("sched", script.sched)
            registry.note_as_built()
            if lr == 0.5:
                with registry.snapshot({}) as snapshot:
                    commit(tmp_path / "second", snapshot, first.manifest.meta, Team(), History())
            found = registry.restore(Reader(read_manifest(tmp_path / "second")), [], ["lr"])
    assert [change.name for change in found] == changes
    assert script.opt.param_groups[0]["lr"] == (0.25 if tracked_again else 0.5)


def test_weights_are_the_live_ones_even_while_an_average_is_applied():
    script = Script()
    script.ema = sr.optim.EMA(script.model[0], 0.5)
    script.theirs = sr.state(lambda: {"shadow_params": [torch.ones(1)]}, print)
    with registry_of(script) as registry:
        script.step()
        script.model[1].bias.data += 1
        live = script.model[0].delta.detach().clone()
        with script.ema.applied():
            weights = registry.weights()
            assert torch.equal(weights["model"]["0.delta"], live)
            assert not torch.equal(script.model[0].delta, live)
    assert list(weights) == ["model", "ema", "theirs"]
    assert list(weights["model"]) == ["seen", "0.delta", "1.bias"]
