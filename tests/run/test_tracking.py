"""Whatever real training holds comes back."""

import inspect
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR, AveragedModel

import steadyrun as sr
from steadyrun.errors import ChangeError, StateError, UsageError
from tests.run.training import column, crash, net, saved_steps, stumble
from tests.support.bits import bits, contents, outcome


def assert_exact(tmp_path, build, steps=5):
    """`build()` returns the objects to track, and a function that does one step with `run`."""

    def job(folder, hook):
        with sr.Run(folder, save_every=1) as run:
            objects, step = build()
            run.track(**objects)
            for _ in run.steps(steps=steps):
                run.log(result=step(run))
                hook(run)

    job(tmp_path / "a", lambda run: None)
    stumble(job, tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def descend(model, opt, x):
    def closure():
        opt.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return opt.step(closure)


def subclasses(module, base):
    found = inspect.getmembers(module, lambda c: inspect.isclass(c) and issubclass(c, base))
    return {name for name, kind in found if kind is not base and not name.startswith("_")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", sorted(subclasses(torch.optim, torch.optim.Optimizer)))
def test_every_optimizer(tmp_path, name, dtype):
    def build():
        model = nn.Embedding(5, 4, sparse=name == "SparseAdam").to(dtype)
        options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
        options |= {"max_iter": 2, "lr": 0.1} if name == "LBFGS" else {}
        opt = getattr(torch.optim, name)(model.parameters(), **options)
        return {"model": model, "opt": opt}, lambda run: descend(model, opt, torch.randint(5, (4,)))

    assert_exact(tmp_path, build, steps=4)


def test_sparse_momentum(tmp_path):
    def build():
        model = nn.Embedding(5, 4, sparse=True)
        opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return {"model": model, "opt": opt}, lambda run: descend(model, opt, torch.randint(5, (4,)))

    assert_exact(tmp_path, build)


SCHEDULERS = {
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o), schedulers.ExponentialLR(o, 0.9)]
    ),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=2),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 5, eta_min=1e-3),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, o.defaults["lr"], 1, 2, mode="triangular2"),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "LinearLR": schedulers.LinearLR,
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3, 3]),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, o.defaults["lr"], total_steps=9),
    "PolynomialLR": schedulers.PolynomialLR,
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [2]
    ),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "SWALR": lambda o: SWALR(o, 0.01, 3),
}


def test_the_list_of_schedulers_is_complete():
    assert subclasses(schedulers, schedulers.LRScheduler) <= SCHEDULERS.keys()


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler(tmp_path, name):
    def build():
        model = net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        schedule = SCHEDULERS[name](opt)

        def step(run):
            descend(model, opt, torch.randn(4, 3))
            schedule.step(*[run.step] * (name == "ReduceLROnPlateau"))
            return sr.optim.get_lr(opt)

        return {"schedule": schedule, "model": model, "opt": opt}, step

    assert_exact(tmp_path, build)


def test_a_grad_scaler_with_skipped_steps(tmp_path):
    def build():
        model = net()
        opt = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=3)

        def step(run):
            opt.zero_grad()
            loss = model(torch.randn(4, 3)).sum() * (torch.inf if run.step in (1, 6) else 1)
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            return scaler.get_scale()

        return {"model": model, "opt": opt, "scaler": scaler}, step

    assert_exact(tmp_path, build, steps=9)
    assert column(tmp_path / "b", "result") == [4, 4, 4, 8, 8, 4, 4, 4, 8]


def test_tied_channels_last_and_lazy_layers(tmp_path):
    def build():
        first, second = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        second.weight = first.weight
        convs = nn.Sequential(first, nn.BatchNorm2d(2), second).to(
            memory_format=torch.channels_last
        )
        model = nn.Sequential(convs, nn.Flatten(), nn.LazyLinear(2))
        opt = torch.optim.Adam(model.parameters(), foreach=True)

        def step(run):
            loss = descend(model, opt, torch.randn(3, 2, 4, 4))
            assert opt.state[first.weight]["exp_avg"].stride() == first.weight.stride()
            assert second.weight is first.weight
            return loss

        return {"model": model, "opt": opt}, step

    assert_exact(tmp_path, build)


def test_modes_and_requires_grad(tmp_path):
    def build():
        model = net()
        model[0].requires_grad_(False)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(run):
            if run.step == 2:
                model[2].eval()
                model[0].requires_grad_(True)
                model[3].requires_grad_(False)
            return descend(model, opt, torch.randn(4, 3))

        return {"model": model, "opt": opt}, step

    assert_exact(tmp_path, build)


def test_gradients_that_wait_across_steps(tmp_path):
    def build():
        model = net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(run):
            model(loss_input := torch.randn(4, 3)).sum().backward()
            if run.every(3):
                opt.step()
                opt.zero_grad()
            return model(loss_input).sum()

        return {"model": model, "opt": opt}, step

    assert_exact(tmp_path, build, steps=7)


def test_averages_even_while_they_are_swapped_in(tmp_path):
    def job(folder, hook):
        with sr.Run(folder, save_every=1) as run:
            model = nn.Sequential(net(), nn.BatchNorm1d(1))
            opt = torch.optim.SGD(model.parameters(), lr=0.1)
            ema, swa = sr.optim.EMA(model, 0.9, warmup=True), AveragedModel(model)
            run.track(model=model, opt=opt, ema=ema, swa=swa)
            for _ in run.steps(steps=4):
                descend(model, opt, torch.randn(4, 3))
                ema.update()
                swa.update_parameters(model)
                with ema.applied():
                    hook(run)

    job(tmp_path / "a", lambda run: None)
    stumble(job, tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_a_checkpoint_taken_while_the_ema_is_applied_has_the_live_weights(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    ema = sr.optim.EMA(model, 0.5)
    with sr.Run(tmp_path) as run:
        run.track(model=model, ema=ema)
        nn.init.ones_(model.weight)
        ema.update()
        with ema.applied():
            list(run.steps(steps=1))
    assert sr.load_weights(tmp_path)["weight"].item() == 1
    assert sr.load_weights(tmp_path, name="ema")["weight"].item() == 0.5


def test_generators_containers_and_tensors_are_restored_in_place(tmp_path):
    def build():
        generators = {
            "torch": torch.Generator(),
            "numpy": np.random.default_rng(0),
            "legacy": np.random.RandomState(0),
            "python": random.Random(0),
        }
        draws = [
            lambda: torch.rand((), generator=generators["torch"]).item(),
            generators["numpy"].random,
            generators["legacy"].standard_normal,
            generators["python"].random,
        ]
        total, array, recent, constant = (
            torch.zeros(()),
            np.zeros(2),
            deque(maxlen=2),
            torch.ones(()),
        )
        inner, weight = [], nn.Parameter(torch.zeros(()))
        state = {"inner": inner, "pair": (weight, 1), "previous": constant, "gone": 0}
        hidden = {"count": 0}

        def step(run):
            draw = sum(draw() for draw in draws)
            total.add_(draw)
            array[:] += draw
            recent.append((np.full(2, draw), draw))
            inner.append(draw)
            weight.data += draw
            state["previous"] = state["previous"] + draw
            state.pop("gone", None)
            hidden["count"] += 1
            return total + array.sum() + recent[0][1] + sum(inner) + weight + constant

        count = sr.state(lambda: hidden["count"], lambda value: hidden.update(count=value))
        values = {"total": total, "array": array, "recent": recent, "state": state, "count": count}
        return generators | values, step

    assert_exact(tmp_path, build)


def test_trainable_stores_only_what_trains(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.BatchNorm1d(3), net())
        opt = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(run):
            model[2].requires_grad_(run.step < 3)
            return descend(model, opt, torch.randn(4, 3))

        return {"model": sr.trainable(model), "opt": opt}, step

    assert_exact(tmp_path, build)
    keys = sr.load_weights(tmp_path / "a").keys()
    assert {"1.running_mean", "1.weight", "2.0.weight"} <= keys
    assert "0.weight" not in keys


class HasAChildNamedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(2, 2)


def compile_inside(model):
    model.module = torch.compile(model.module)
    return model


WRAPPERS = [lambda m: m, nn.DataParallel, torch.compile, compile_inside]
WRAPPERS.append(lambda m: torch.compile(nn.DataParallel(m)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
@pytest.mark.parametrize("first", WRAPPERS)
def test_wrappers_may_come_and_go(tmp_path, first):
    with sr.Run(tmp_path) as run:
        saved = HasAChildNamedModule()
        run.track(model=first(saved))
        list(run.steps(steps=1))
    assert list(sr.load_weights(tmp_path)) == ["module.weight", "module.bias"]
    for second in WRAPPERS:
        model = HasAChildNamedModule()
        with sr.Run(tmp_path) as run:
            run.track(model=second(model))
            run.restore()
        assert bits(list(model.parameters())) == bits(list(saved.parameters()))


def test_objects_are_restored_in_order_and_once(tmp_path):
    for _ in range(2):
        restored = []
        with sr.Run(tmp_path) as run:
            run.track(**{n: sr.state(lambda n=n: n, restored.append) for n in ("z", "a", "m")})
            run.restore()
            step_after_restore = run.step
            list(run.steps(steps=2))
    assert (restored, step_after_restore, run.resumed) == (["z", "a", "m"], 2, True)


def test_state_that_cannot_be_stored_is_named_before_step_1(tmp_path):
    with pytest.raises(StateError, match=r"extra\['hooks'\]\[1\] is a builtins.function"):
        with sr.Run(tmp_path) as run:
            run.track(extra={"hooks": [1, lambda: 2]})
    state = {}
    with pytest.raises(StateError, match=r"late\['x'\]"), sr.Run(tmp_path) as run:
        run.track(late=state)
        state["x"] = object()
        run.steps(steps=1)
    assert run.step == 0


def test_a_number_cannot_be_tracked(tmp_path):
    with pytest.raises(StateError, match="Keep it in a dict"), sr.Run(tmp_path) as run:
        run.track(count=0)


def test_track_after_the_loop_began(tmp_path):
    with pytest.raises(UsageError, match="Track before the loop"), sr.Run(tmp_path) as run:
        for _ in run.steps(steps=1):
            run.track(late={})


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"model": nn.Linear(2, 4)}, r"weight had shape \[3, 2\], and now has \[4, 2\]"),
        ({"model": nn.Linear(2, 3, bias=False)}, "bias is only in the checkpoint"),
        ({"model": nn.Linear(2, 3).double()}, "was torch.float32, and now is torch.float64"),
        ({}, "model is in the checkpoint, but not tracked"),
        ({"model": nn.Linear(2, 3), "ema": {}}, "ema is tracked, but not in the checkpoint"),
        ({"model": {}}, "tracked as a 'module', and now as a 'value'"),
    ],
)
def test_objects_that_do_not_fit_are_refused_and_nothing_is_harmed(tmp_path, objects, message):
    def job(folder, objects, hook=None):
        with sr.Run(folder, save_every=1) as run:
            run.track(**objects)
            for step in run.steps(steps=4):
                run.log(step_again=step)
                hook(run)

    crash(job, tmp_path, 3, {"model": nn.Linear(2, 3)})
    before = contents(tmp_path)
    with pytest.raises(ChangeError, match=message):
        job(tmp_path, objects)
    changed = {name for name, digest in contents(tmp_path).items() if before.get(name) != digest}
    assert changed <= {"run.json", "log.txt"}
    assert saved_steps(tmp_path) == [1, 2]


def test_zeroed_gradients_are_not_the_same_as_none(tmp_path):
    def build():
        experts = nn.ModuleList([net(), net()])
        opt = torch.optim.AdamW(experts.parameters())

        def step(run):
            opt.zero_grad(set_to_none=False)
            (loss := experts[run.step % 2](torch.randn(4, 3)).sum()).backward()
            opt.step()
            return loss

        return {"experts": experts, "opt": opt}, step

    assert_exact(tmp_path, build)
    stored = sr.checkpoint.load(sr.checkpoint.find(tmp_path / "a"))["steadyrun.gradients"]
    assert set(stored.values()) == {"zero"}


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_gradients_from_after_the_update(tmp_path, with_optimizer):
    def build():
        model = net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(run):
            model(torch.randn(4, 3)).sum().backward()
            opt.step()
            opt.zero_grad()
            (loss := model(torch.randn(4, 3)).sum()).backward()
            return loss

        return {"model": model} | ({"opt": opt} if with_optimizer else {}), step

    assert_exact(tmp_path, build)


def test_groups_and_buffers_that_training_adds(tmp_path):
    def build():
        model = net()
        model[0].requires_grad_(False)
        model.register_buffer("center", None)
        opt = torch.optim.Adam(model[1:].parameters())

        def step(run):
            if run.step == 2:
                opt.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
                model.center = torch.randn(3)
            return descend(model, opt, torch.randn(4, 3) - (0 if run.step < 2 else model.center))

        return {"model": model, "opt": opt}, step

    assert_exact(tmp_path, build)


def test_moments_follow_their_parameters_in_another_order(tmp_path):
    def job(folder, steps, order):
        with sr.Run(folder) as run:
            model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
            opt = torch.optim.Adam(list(model.parameters())[::order])
            run.track(model=model, opt=opt)
            for _ in run.steps(steps=steps):
                descend(model, opt, torch.randn(4, 3))
        return bits(model.state_dict())

    job(tmp_path / "b", 2, 1)
    assert job(tmp_path / "b", 4, -1) == job(tmp_path / "a", 4, 1)


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_what_a_script_holds_of_its_optimizer_outlives_a_resume(tmp_path, rate):
    def job(folder, hook=lambda run: None):
        with sr.Run(folder, save_every=1) as run:
            model, lr = nn.Linear(2, 2), rate(0.1)
            groups = [{"params": [model.weight]}, {"params": [model.bias]}]
            opt = torch.optim.AdamW(groups, lr=lr)
            model(torch.ones(2)).sum().backward()
            opt.step()  # a warm-up, as before capturing a CUDA graph
            moment, gradient = opt.state[model.bias]["exp_avg"], model.bias.grad
            run.track(model=model, opt=opt)
            for step in run.steps(steps=5):
                groups[0]["eps"] = 0.1 * step
                if rate is not float:
                    lr *= 0.5
                opt.zero_grad(set_to_none=False)
                model(torch.rand(2)).square().sum().backward()
                opt.step()
                run.log(moment=moment.sum(), gradient=gradient.sum())
                hook(run)

    job(tmp_path / "a")
    stumble(job, tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_the_gradients_of_a_trial_pass_count_only_in_the_first_step(tmp_path):
    def job(folder, hook=lambda run: None):
        with sr.Run(folder, save_every=1) as run:
            model = nn.Linear(2, 2)
            opt = torch.optim.SGD(model.parameters(), lr=0.1)
            model(torch.ones(2)).sum().backward()
            run.track(model=model, opt=opt)
            for _ in run.steps(steps=3):
                model(torch.rand(2)).sum().backward()
                opt.step()
                opt.zero_grad()
                run.log(bias=model.bias.sum())
                hook(run)

    job(tmp_path / "a")
    stumble(job, tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_a_strided_tensor_is_filled_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("steadyrun._tensors._fill._BUFFER_BYTES", 30)
    saved = [torch.randn(3, 7).T, torch.randn(20, 2).T, torch.randn(40)[::2]]
    restored = [torch.zeros(3, 7).T, torch.zeros(20, 2).T, torch.zeros(40)[::2]]
    for tensors in (saved, restored):
        with sr.Run(tmp_path) as run:
            run.track(tensors=tensors)
            list(run.steps(steps=1))
    assert bits(restored) == bits(saved)
