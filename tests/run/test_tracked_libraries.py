"""Accelerate's wrappers, and Gymnasium's environments."""

import numpy as np
import pytest
import torch
from torch import nn

import steadyrun as sr
from steadyrun.errors import ChangeError, StateError
from tests.run.test_tracking import assert_exact
from tests.run.training import column

accelerate = pytest.importorskip("accelerate")
gym = pytest.importorskip("gymnasium")


@pytest.fixture
def accelerator():
    def reset():
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()

    yield lambda **options: reset() or accelerate.Accelerator(cpu=True, **options)
    reset()


@pytest.mark.parametrize("tracked", [("model", "opt", "sched"), ("acc",), ("acc", "opt", "model")])
def test_accelerate_goes_on_within_a_group(tmp_path, accelerator, tracked):
    def build():
        acc, model = accelerator(gradient_accumulation_steps=3), nn.Linear(2, 1)
        acc.scaler = torch.amp.GradScaler("cpu", growth_interval=1)  # as with fp16 on a GPU
        opt = torch.optim.Adam(model.parameters(), lr=0.1)
        model, opt, sched = acc.prepare(model, opt, torch.optim.lr_scheduler.StepLR(opt, 1))

        def step(run):
            with acc.accumulate(model):
                acc.backward(model(torch.randn(2)).square().sum())
                opt.step()
                sched.step()
                opt.zero_grad()
            run.log(scale=acc.scaler.get_scale())
            return model.weight.sum()

        objects = {"acc": acc, "model": model, "opt": opt, "sched": sched}
        return {name: objects[name] for name in tracked}, step

    assert_exact(tmp_path, build, steps=6)
    assert len(set(column(tmp_path / "b", "scale"))) == 3


def test_a_new_rate_and_order_reach_through_accelerates_wrappers(tmp_path, accelerator):
    def job(folder, steps, lr, order=1):
        with sr.Run(tmp_path / folder, {"rate": lr}, allow_change="rate") as run:
            acc, model = accelerator(gradient_accumulation_steps=2), nn.Linear(1, 1)
            opt = torch.optim.Adam([*model.parameters()][::order], lr)
            opt, sched = acc.prepare(opt, torch.optim.lr_scheduler.StepLR(opt, 1, 0.5))
            run.track(model=model, opt=opt, sched=sched)
            for _ in run.steps(steps=steps):
                with acc.accumulate(model):
                    acc.backward(model.weight.sum() + 3 * model.bias.sum())
                    opt.step()
                    sched.step()
                    opt.zero_grad()
        return sr.optim.get_lr(opt), opt.state[model.bias]["exp_avg"].item()

    job("b", 3, 1.0)
    assert job("b", 6, 0.25, order=-1) == job("a", 6, 0.25)


class Coin:
    def __init__(self, value):
        self.value = value


class Collector(gym.Env):
    """Makes objects as it goes, holds one of them twice, and refers back to itself."""

    action_space, observation_space = gym.spaces.Discrete(2), gym.spaces.Box(0, 99)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.action_space, self.coins, self.me = gym.spaces.Discrete(2), [], self
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if len(self.coins) < 2:
            self.held = Coin(self.np_random.random())
            self.coins.append(self.held)
        self.me.held.value += action
        return np.float32([sum(coin.value for coin in self.coins)]), 0.0, False, False, {}


def wrapped():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1", max_episode_steps=2))
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))
    return gym.wrappers.Autoreset(gym.wrappers.FrameStackObservation(env, 3))


def vector():
    envs = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=2)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    return gym.wrappers.vector.NormalizeObservation(envs)


ENVS = {
    "wrapped": wrapped,
    "vector": vector,
    "natively vector": lambda: gym.make_vec("CartPole-v1", 2, max_episode_steps=2),
    "cards": lambda: gym.wrappers.Autoreset(gym.make("Blackjack-v1")),
    "grid": lambda: gym.wrappers.Autoreset(gym.make("FrozenLake-v1")),
    "one's own": Collector,
}


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_an_environment_goes_on_as_it_would_have(tmp_path, make):
    def build():
        env = make()
        env.reset(seed=0)
        env.action_space.seed(0)

        def step(run):
            seen, reward, *_, info = env.step(env.action_space.sample())
            return float(
                np.sum(seen) + np.sum(reward) + np.sum(info.get("episode", {}).get("r", 0))
            )

        return {"env": env}, step

    assert_exact(tmp_path, build, steps=4)


def test_a_new_time_limit_is_a_setting_and_an_unseeded_reset_is_not(tmp_path):
    def truncations(steps, limit, **options):
        with sr.Run(tmp_path, **options) as run:
            env = gym.make("Pendulum-v1", max_episode_steps=limit)
            env.reset()
            run.track(env=env)
            return [env.step(np.float32([0]))[3] for _ in run.steps(steps=steps)]

    assert truncations(1, 9) + truncations(2, 9) == [False, False]
    with pytest.raises(ChangeError, match=r":\n  env\._max_episode_steps: 9 -> 3\nPut"):
        truncations(3, 3)
    assert truncations(3, 3, allow_change="env") == [True]


def test_what_cannot_be_captured_is_refused_and_the_repair_works(tmp_path):
    class Counter(gym.Env):
        def __init__(self):
            self.engine = bytearray(1)
            self.view = memoryview(self.engine)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            self.view[0] += 1
            return self.view[0], 0.0, False, False, {}

    class Repaired(Counter):
        def state_dict(self):
            return self.view[0]

        def load_state_dict(self, state):
            self.view[0] = state

    def build(kind=Repaired):
        (env := gym.wrappers.TimeLimit(kind(), 2)).reset()
        return {"env": env}, lambda run: sum(env.step(0)[::3])

    with pytest.raises(StateError, match=r"env\.env\.view is a builtins\.memoryview.*state_dict"):
        assert_exact(tmp_path / "refused", lambda: build(Counter))
    assert_exact(tmp_path, build, steps=3)


def test_environments_in_other_processes_are_refused(tmp_path):
    envs = gym.make_vec("CartPole-v1", 1, "async")
    with pytest.raises(StateError, match="SyncVectorEnv"), sr.Run(tmp_path) as run:
        run.track(envs=envs)
    envs.close()
