"""State that is easy to lose: waiting gradients, replaced buffers, layouts and metrics."""

import pytest
import torch
from torch import nn

import steadyrun as sr
from steadyrun.errors import ChangeError
from tests.run.test_tracking import assert_exact, descend
from tests.run.training import column
from tests.support.bits import bits


def scalars(count):
    return nn.ParameterList(torch.rand(()) for _ in range(count))


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize(("count", "trains"), [(2, 0), (100, 2)])
def test_waiting_gradients_among_frozen_parameters(tmp_path, count, trains, to_none):
    def build():
        model = scalars(count).requires_grad_(False)
        weight = model[trains].requires_grad_()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(run):
            opt.step()
            opt.zero_grad(set_to_none=to_none)
            weight.square().backward()
            return weight.item()

        return {"model": model, "opt": opt}, step

    assert_exact(tmp_path, build, steps=3)


def test_gradients_that_pile_up_outside_the_optimizer(tmp_path):
    def build():
        model = scalars(2)
        opt = torch.optim.SGD([model[0]], lr=0.1)

        def step(run):
            (loss := model[0] * model[1]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
            opt.zero_grad()
            return loss

        return {"model": model, "opt": opt}, step

    assert_exact(tmp_path, build, steps=4)


@pytest.mark.parametrize(("count", "zeroes_all"), [(3, True), (3, False), (100, True)])
def test_a_second_backward_pass_that_reaches_few_parameters(tmp_path, count, zeroes_all):
    def build():
        model = scalars(count)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(run):
            for parameter in list(model)[2:] + list(model)[:1]:
                parameter.grad = None
            sum(model).square().backward()
            opt.step()
            if zeroes_all:
                opt.zero_grad()
            model[1].grad = None
            model[1].square().backward()
            return model[1].item()

        return {"model": model, "opt": opt}, step

    assert_exact(tmp_path, build, steps=3)


@pytest.mark.parametrize("at_top", [True, False])
@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("used", [slice(None), slice(-1), slice(2, 3)], ids=str)
def test_applied_gradients_are_not_stored(tmp_path, used, to_none, at_top):
    with sr.Run(tmp_path) as run:
        model = scalars(100)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model, opt=opt)
        for _ in run.steps(steps=2):
            if at_top:
                opt.zero_grad(set_to_none=to_none)
            sum(list(model)[used]).backward()
            opt.step()
            if not at_top:
                opt.zero_grad(set_to_none=to_none)
    stored = sr.checkpoint.load(sr.checkpoint.find(tmp_path))["steadyrun.gradients"]
    assert set(stored.values()) <= {"zero"}


def holding(**buffers):
    module = nn.Module()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module


UPDATES = {
    "int to float": (lambda: torch.tensor(0), lambda old: 0.9 * old + torch.rand(())),
    "to double": (lambda: torch.ones(()), lambda old: old + torch.rand((), dtype=torch.float64)),
    "scalar to vector": (lambda: torch.zeros(()), lambda old: old + torch.rand(3)),
    "growing": (lambda: torch.zeros(0), lambda old: torch.cat([old, torch.rand(2)])),
    "expanded": (lambda: torch.zeros(1).expand(3), lambda old: old + torch.rand(3)),
    "to none": (lambda: torch.ones(2), lambda old: torch.rand(2) if old is None else None),
    "from none": (lambda: None, lambda old: torch.rand(2) if old is None else None),
    "sparse": (lambda: torch.eye(2).to_sparse(), lambda old: old * 2),
}


@pytest.mark.parametrize("case", UPDATES)
def test_a_buffer_that_training_replaces(tmp_path, case):
    first, update = UPDATES[case]

    def build():
        inner = holding(value=first())

        def step(run):
            inner.value = update(inner.value)
            return 0 if inner.value is None else inner.value.sum()

        return {"model": nn.DataParallel(nn.Sequential(inner))}, step

    assert_exact(tmp_path, build, steps=4)


def test_buffers_that_stop_sharing_memory(tmp_path):
    def build():
        zeros, model = torch.zeros(2), nn.Linear(2, 1)
        one, other = holding(a=zeros, b=zeros), holding(c=zeros)
        model.register_buffer("average", average := model.weight.detach())

        def step(run):
            one.a, one.b, other.c = one.a + 1, one.b + 10, other.c + 100
            average.data = average + 1
            return (one.a * one.b + other.c + zeros + model.weight * model.average).sum()

        return {"one": one, "other": other, "model": model}, step

    assert_exact(tmp_path, build)


@pytest.mark.parametrize(("source", "target"), ["ab", "ba"])
def test_buffers_that_training_ties_and_registers(tmp_path, source, target):
    def build():
        model = holding(a=torch.zeros(2), b=torch.zeros(2))
        kept = getattr(model, source)

        def step(run):
            if run.step == 2:
                setattr(model, target, kept)
                model.register_buffer("late", torch.rand(2))
            kept.add_(1)
            return (model.a + model.b + getattr(model, "late", 0)).sum()

        return {"model": model}, step

    assert_exact(tmp_path, build)


def average(folder, first, steps):
    with sr.Run(folder) as run:
        run.track(model=(model := holding(mean=first)))
        for _ in run.steps(steps=steps):
            model.mean = model.mean + torch.rand(())
    return bits(model.mean)


def test_a_replaced_buffer_that_the_script_builds_in_another_shape_is_refused(tmp_path):
    average(tmp_path, torch.zeros(2), 1)
    with pytest.raises(ChangeError, match="size mismatch for mean"):
        average(tmp_path, torch.zeros(3), 2)


def convolve(folder, steps, layout, *, converts_late=False):
    """With gradients that wait for the next step."""
    with sr.Run(folder) as run:
        model = nn.Conv2d(3, 4, 3, bias=False)
        model.to(memory_format=torch.contiguous_format if converts_late else layout)
        opt = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        run.track(model=model, opt=opt)
        run.restore()
        model.weight.data = model.weight.data.contiguous(memory_format=layout)
        for _ in run.steps(steps=steps):
            opt.step()
            opt.zero_grad()
            (model.weight * torch.randn(4, 3, 3, 3)).sum().backward()
    return model.weight.detach()


LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize(("then", "now"), [LAYOUTS, LAYOUTS[::-1]], ids=str)
def test_moments_and_gradients_follow_a_new_layout(tmp_path, then, now):
    convolve(tmp_path / "b", 3, then)
    torch.testing.assert_close(convolve(tmp_path / "b", 6, now), convolve(tmp_path / "a", 6, then))


def test_moments_keep_their_layout_if_the_script_is_the_same(tmp_path):
    def job(folder, steps):
        with sr.Run(tmp_path / folder) as run:
            model = nn.Conv2d(3, 4, 3)
            opt = torch.optim.AdamW(model.parameters(), fused=True)
            run.track(model=model, opt=opt)
            run.restore()
            model.to(memory_format=torch.channels_last)
            for _ in run.steps(steps=steps):
                descend(model, opt, torch.randn(2, 3, 5, 5))
        return bits(model.state_dict())

    job("b", 2)
    assert job("b", 4) == job("a", 4)


def optimize(folder, steps, name, edit=lambda group: None, **options):
    with sr.Run(folder, {"name": name, **options}, allow_change=["*"]) as run:
        model = nn.Linear(3, 1)
        opt = getattr(torch.optim, name)(model.parameters(), lr=0.1, **options)
        run.track(model=model, opt=opt, schedule=torch.optim.lr_scheduler.StepLR(opt, 9))
        for _ in run.steps(steps=steps):
            descend(model, opt, torch.randn(4, 3))
            if run.step == steps:
                edit(opt.param_groups[0])
    return run.step


@pytest.mark.parametrize(("then", "now"), [("SGD", "AdamW"), ("AdamW", "SGD"), ("Adam", "Adamax")])
def test_another_optimizer_is_refused(tmp_path, then, now):
    optimize(tmp_path, 2, then)
    with pytest.raises(ChangeError, match=f"opt was {then}, and now is {now}.*new folder"):
        optimize(tmp_path, 4, now)
    assert optimize(tmp_path, 4, then) == 4


@pytest.mark.parametrize(("then", "now"), [("Adam", "AdamW"), ("AdamW", "Adam")])
def test_a_relative_takes_over_even_from_another_torch(tmp_path, then, now):
    optimize(tmp_path, 2, then, lambda group: group.update(newer=group.pop("maximize")))
    assert optimize(tmp_path, 4, now) == 4


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("AdamW", "amsgrad", True), ("RMSprop", "centered", True), ("RMSprop", "momentum", 0.9)],
)
def test_an_option_whose_state_is_missing_is_refused(tmp_path, name, option, value):
    optimize(tmp_path, 2, name)
    with pytest.raises(ChangeError, match=f"opt had {option} off, and now has it on"):
        optimize(tmp_path, 4, name, **{option: value})


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("call", ["update", "forward"])
def test_torchmetrics(tmp_path, call, persistent):
    tm = pytest.importorskip("torchmetrics")

    def build():
        model, seen = nn.Linear(1, 1), tm.CatMetric()
        model.mean = tm.MeanMetric()
        # The two recalls agree on some batches, but not on the first.
        recalls = {f"r{n}": tm.Recall("binary", threshold=n / 10) for n in (4, 6)}
        scores = tm.MetricCollection(recalls | {"p": tm.Precision("binary", threshold=0.4)})
        for metric in (model.mean, seen, scores):
            metric.persistent(persistent)

        def step(run):
            for metric in (model.mean, seen):
                getattr(metric, call)(torch.rand(2))
            guesses = torch.full((9,), 0.5) if run.step % 3 == 1 else torch.rand(9).round()
            getattr(scores, call)(guesses, torch.randint(2, (9,)))
            result = model.mean.compute() + seen.compute().sum() + sum(scores.compute().values())
            if run.step == 2:
                scores.reset()
            return result + seen.update_count

        return {"model": model, "seen": seen, "scores": scores}, step

    assert_exact(tmp_path, build)
    if not persistent:
        assert list(sr.load_weights(tmp_path / "b", name="model")) == ["weight", "bias"]


def test_a_metric_that_is_built_differently_starts_afresh_once_allowed(tmp_path):
    tm = pytest.importorskip("torchmetrics")

    def count(classes, **options):
        with sr.Run(tmp_path, **options) as run:
            run.track(matrix=(matrix := tm.ConfusionMatrix("multiclass", num_classes=classes)))
            for _ in run.steps(steps=classes):
                matrix.update(torch.tensor([1]), torch.tensor([1]))
                run.log(count=matrix.compute().sum())

    count(2)
    with pytest.raises(sr.errors.ChangeError, match=r"matrix: .*\[2, 2\].* -> .*\[3, 3\]"):
        count(3)
    count(3, allow_change=["matrix"])
    assert column(tmp_path, "count") == [1, 2, 1]
    assert "The metric matrix is not built as it was" in (tmp_path / "log.txt").read_text()
