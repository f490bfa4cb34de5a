"""Q-learning with a replay buffer, a target network and no loader."""

import copy
import random
from collections import deque

import numpy as np
import torch
from torch import nn

import steadyrun as sr


class Corridor:
    """Walk right to the goal, on a slippery floor. Like Gymnasium's, it has its own generator."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.position = 0

    def observe(self):
        return np.eye(6, dtype=np.float32)[self.position]

    def step(self, action):
        slips = self.rng.random() < 0.1
        self.position = max(self.position + (1 if bool(action) != slips else -1), 0)
        done = self.position == 5
        if done:
            self.position = 0
        return float(done), done


with sr.Run("runs/dqn") as run:
    env = Corridor(seed=0)
    q = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2))
    target = copy.deepcopy(q)
    opt = torch.optim.Adam(q.parameters(), 3e-3)
    replay = deque(maxlen=500)
    episode = {"length": 0}  # a number can be restored only inside a container
    run.track(q=q, target=target, opt=opt, replay=replay, episode=episode)
    run.track(
        env_rng=env.rng,
        position=sr.state(lambda: env.position, lambda value: setattr(env, "position", value)),
    )

    for step in run.steps(steps=1000):
        seen = env.observe()
        explores = random.random() < max(0.1, 1 - step / 500)
        action = random.randrange(2) if explores else int(q(torch.from_numpy(seen)).argmax())
        reward, done = env.step(action)
        replay.append((seen, action, reward, env.observe(), done))
        episode["length"] += 1
        if done:
            run.log(episode_length=episode["length"])
            episode["length"] = 0

        if len(replay) >= 16:
            before, actions, rewards, after, ends = torch.utils.data.default_collate(
                random.sample(replay, 16)
            )
            with torch.no_grad():
                goal = rewards.float() + 0.9 * target(after).amax(dim=1) * ~ends
            loss = nn.functional.smooth_l1_loss(q(before)[range(16), actions], goal)
            loss.backward()
            opt.step()
            opt.zero_grad()
            run.log(loss=loss)
        if run.every(25):
            target.load_state_dict(q.state_dict())
