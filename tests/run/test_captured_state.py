"""What training changed and a tracked object can reach comes back, whatever state_dict() says."""

import dataclasses

import pytest
import torch
from torch import nn

import steadyrun as sr
from steadyrun.errors import ChangeError
from tests.run.test_tracking import assert_exact, descend


class Tagged(torch.Tensor):
    pass


class Adapted(nn.Module):
    """As in loralib: eval() adds the adapter to the frozen weight, and train() takes it out."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3), requires_grad=False)
        self.delta, self.merged = nn.Parameter(torch.randn(3, 3)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.delta.detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.merged else self.weight + self.delta)


@pytest.mark.parametrize("wrap", [lambda model: model, sr.trainable], ids=["whole", "trainable"])
def test_a_layer_that_merges_in_eval_mode(tmp_path, wrap):
    def build():
        model = nn.DataParallel(nn.Sequential(Adapted()))
        opt = torch.optim.SGD(model.parameters(), lr=0.01)

        def step(run):
            loss = descend(model.train(), opt, torch.randn(4, 3))
            model.train(not run.every(2))
            return loss

        return {"model": wrap(model), "opt": opt}, step

    assert_exact(tmp_path, build)


def test_trainable_stores_a_frozen_weight_once_one_value_has_changed(tmp_path):
    def build():
        model = nn.ParameterDict({name: torch.zeros(99, 99) for name in ("edited", "left")})

        def step(run):
            model.edited.data[37, 41] += run.step > 1
            return model.edited.sum()

        return {"model": sr.trainable(model.requires_grad_(False))}, step

    assert_exact(tmp_path, build, steps=3)
    assert list(sr.load_weights(tmp_path / "b")) == ["edited"]


def test_trainable_refuses_other_frozen_weights_until_they_are_named(tmp_path):
    def job(steps, value, **options):
        with sr.Run(tmp_path, **options) as run:
            model = nn.Linear(99, 99)
            model.weight.requires_grad_(False)[37, 41] = value
            run.track(model=sr.trainable(model))
            return list(run.steps(steps=steps))

    job(1, 0.0)
    with pytest.raises(ChangeError, match=r"other frozen weights: model\.weight\. "):
        job(2, 1.0, allow_change="*")
    assert job(2, 0.0) + job(3, 1.0, allow_change="model.weight") + job(4, 1.0) == [2, 3, 4]


@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, lambda t: t.as_subclass(Tagged), torch.t])
def test_frozen_weights_are_compared_in_any_form(tmp_path, form):
    def job(value):
        with sr.Run(tmp_path) as run:
            weight = nn.Parameter(form(torch.eye(3) * value), requires_grad=False)
            run.track(model=sr.trainable(nn.ParameterList([weight])))
            return list(run.steps(steps=1))

    assert job(1) + job(1) == [1]
    with pytest.raises(ChangeError, match="other frozen weights"):
        job(2)


def test_parameters_that_only_the_optimizer_holds(tmp_path):
    def build():
        model, temperature = nn.Linear(3, 3).bfloat16(), nn.Parameter(torch.tensor(1.0))
        master = model.weight.detach().float()
        opt = torch.optim.Adam([master, model.bias, temperature], lr=0.01)

        def step(run):
            (loss := model(torch.randn(4, 3).bfloat16()).square().mean() / temperature).backward()
            master.grad, model.weight.grad = model.weight.grad.float(), None
            opt.step()
            opt.zero_grad()
            model.weight.data.copy_(master)
            return loss + master.sum()

        return {"opt": opt, "model": model}, step

    assert_exact(tmp_path, build)


def test_non_persistent_buffers_and_plain_attributes(tmp_path):
    def build():
        model = nn.Sequential(nn.Dropout(0.1), nn.GRU(2, 2))
        for name, value in (("centre", torch.zeros(2)), ("queue", torch.zeros(0)), ("last", None)):
            model.register_buffer(name, value, persistent=False)
        model.calls, model.hidden, model.rng = 0, None, torch.Generator()
        history, centre = vars(model).setdefault("history", []), model.centre

        def step(run):
            output, hidden = model[1](model[0](torch.rand(3, 2, generator=model.rng)), model.hidden)
            model.hidden, model.calls, model[0].p = hidden.detach(), model.calls + 1, run.step / 9
            model.centre.data.add_(output[0].detach())
            model.queue = torch.cat([model.queue, centre])
            if run.step == 2:
                model.last = centre + 1
                model.register_buffer("late", centre + 2, persistent=False)
            history.append(sum(b.sum() for b in model.buffers()).item())
            return sum(history) + model.calls

        return {"model": model}, step

    assert_exact(tmp_path, build)
    assert all(key.startswith("1.") for key in sr.load_weights(tmp_path / "b"))


def test_what_training_left_alone_follows_the_script(tmp_path):
    for steps in (1, 2):
        with sr.Run(tmp_path) as run:
            run.track(model=(model := nn.Dropout(steps / 10)))
            model.register_buffer("table", torch.arange(steps), persistent=False)
            list(run.steps(steps=steps))
    assert (model.p, model.table.tolist()) == (0.2, [0, 1])


def test_an_attribute_that_training_moved_is_listed_until_it_is_named(tmp_path, capsys):
    def job(steps, p, **options):
        with sr.Run(tmp_path, **options) as run:
            run.track(model=(model := nn.Dropout(p)))
            for _ in run.steps(steps=steps):
                model.p /= 2
        return model.p

    assert (job(1, 0.5), job(2, 1.0)) == (0.25, 0.125)
    assert "model.p: 0.5 -> 1.0" in capsys.readouterr().err
    assert [job(steps, 1.0, allow_change="model.p") for steps in (3, 4)] == [0.5, 0.25]


@pytest.mark.parametrize("builds", ["a hook", "a function"])
def test_a_flag_that_guards_what_cannot_be_stored_does_not_come_back(tmp_path, builds):
    def build():
        model = nn.Sequential(nn.Identity())

        def step(run):
            if not getattr(model, "is_ready", False):
                model.is_ready = True
                if builds == "a hook":
                    model[0].register_forward_hook(lambda module, x, y: 2 * y)
                else:
                    model.double_it = lambda x: 2 * x
            return getattr(model, "double_it", model)(1)

        return {"model": model}, step

    assert_exact(tmp_path, build, steps=2)


def test_torchmetrics_wrappers(tmp_path):
    tm = pytest.importorskip("torchmetrics")

    def build():
        model = nn.Module()
        model.tracker = tm.wrappers.MetricTracker(tm.MeanMetric(), maximize=True)
        running = tm.wrappers.Running(tm.SumMetric(), window=2)
        extremes = tm.wrappers.MinMaxMetric(tm.MeanMetric())

        def step(run):
            if run.step % 2:
                model.tracker.increment()
            for metric in (model.tracker, running, extremes):
                metric.update(torch.rand(()))
            return (
                model.tracker.compute_all().sum()
                + running.compute()
                + sum(extremes.compute().values())
            )

        return {"model": model, "running": running, "extremes": extremes}, step

    assert_exact(tmp_path, build)


@pytest.mark.parametrize("cleared", ["never", "every third step", "all but one"])
def test_gradients_that_are_applied_and_not_cleared(tmp_path, cleared):
    def build():
        model = nn.ParameterList(torch.rand(()) for _ in range(70))
        opt = torch.optim.SGD(model.parameters(), lr=0.001)

        def step(run):
            if cleared == "every third step" and run.step % 3 == 2:
                opt.zero_grad()
            for index, parameter in enumerate(model if cleared == "all but one" else ()):
                parameter.grad = parameter.grad if index == 1 else None
            sum(model).square().backward()
            opt.step()
            return sum(model)

        return {"model": model, "opt": opt}, step

    assert_exact(tmp_path, build)


def test_a_list_that_training_puts_in_a_second_place_is_still_the_scripts(tmp_path):
    def build():
        state = {"all": [], "first": (first := [])}
        other, current = {}, {}

        def step(run):
            if run.step == 1:
                state["all"].append((first,))
                other["first"], other["new"] = first, current.setdefault("new", [])
            first.append(run.step)
            current["new"].append(run.step)
            return sum(state["all"][0][0] + other["first"] + other["new"])

        return {"other": other, "state": state, "current": current}, step

    assert_exact(tmp_path, build, steps=3)


@dataclasses.dataclass
class Progress:
    losses: list
    count: int = 0


def test_a_dataclass_is_restored_in_place(tmp_path):
    for steps in (2, 4):
        with sr.Run(tmp_path) as run:
            run.track(progress=(progress := Progress(losses := [])))
            for step in run.steps(steps=steps):
                losses.append(step)
                progress.count += 1
    assert progress == Progress([1, 2, 3, 4], 4)


class Normalizer:
    def __init__(self):
        self.mean = torch.zeros(3)


def test_the_objects_that_a_module_holds(tmp_path):
    def build():
        model = nn.Linear(3, 3)
        model.normalizer, model.teachers = Normalizer(), [nn.Linear(3, 3).requires_grad_(False)]
        model.opt = torch.optim.Adam(model.parameters(), lr=0.1)
        model.schedule = torch.optim.lr_scheduler.ExponentialLR(model.opt, 0.5)
        model.calls = 0

        def step(run):
            x, teacher = torch.randn(4, 3), model.teachers[0]
            model.normalizer.mean = model.normalizer.mean.lerp(x.mean(0), 0.5)
            model.calls += 1
            model.last_output = torch.distributions.Normal(x, 1.0)
            loss = descend(model, model.opt, teacher(x - model.normalizer.mean) / model.calls)
            teacher.weight.data = teacher.weight.lerp(model.weight.data, 0.5)
            model.schedule.step()
            return loss

        return {"model": model}, step

    assert_exact(tmp_path, build)
    assert list(sr.load_weights(tmp_path / "b")) == ["weight", "bias"]


def test_a_held_object_that_registers_its_hook_once_does_so_again(tmp_path):
    def build():
        model = nn.Linear(3, 3)
        model.doubler = doubler = Normalizer()
        doubler.is_attached = False

        def step(run):
            if not doubler.is_attached:
                doubler.is_attached = True
                model.register_forward_hook(lambda layer, inputs, output: 2 * output)
            return model(torch.ones(3)).sum()

        return {"model": model}, step

    assert_exact(tmp_path, build)


class Wrapping(torch.optim.Optimizer):
    """As SAM and Lookahead: its `state_dict` has either its own state or the inner optimizer's."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner, self.count = torch.optim.Adam(self.param_groups), 0

    def step(self, closure):
        loss = self.inner.step(closure)
        self.count += 1
        for p in self.param_groups[0]["params"]:
            slow = self.state[p].setdefault("slow", p.detach().clone())
            p.data.copy_(slow.lerp_(p.data, 1 / self.count))
        return loss


class Delegating(Wrapping):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("kind", [Wrapping, Delegating])
def test_an_optimizer_around_another(tmp_path, kind):
    def build():
        model = nn.Linear(3, 3)
        opt = kind(model.parameters())
        return {"model": model, "opt": opt}, lambda run: descend(model, opt, torch.randn(4, 3))

    assert_exact(tmp_path, build)
